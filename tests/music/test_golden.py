"""Agreement with musicautobot's own output, and with an independent reading of the same files."""

import numpy as np

from fastbunch.core.data.groups import groups_of
from fastbunch.music import MusicDataBunch, MusicItem, MusicVocab, batch_position_tfm, read_music
from helpers import quietly, reasons


def as_golden(item):
    return {"ids": item.ids.tolist(), "pos": item.positions.tolist()}


def test_vocabulary(golden):
    assert MusicVocab().itos == golden["vocab"]


def test_ids_and_positions_of_every_file(golden, locate):
    expected = {str(locate(name)): entry["recommended"] for name, entry in golden["files"].items()}
    with quietly():
        one_by_one = {path: as_golden(MusicItem.from_file(path)) for path in expected}
        items = read_music(list(expected))
    assert len(expected) == 52 and one_by_one == expected
    assert {item.source: as_golden(item) for item in items} == {p: e for p, e in expected.items() if len(e["ids"]) > 2}
    assert set(reasons(items.report.skipped)) == {"drums_only.mid", "no_notes.mid"}


def test_loader_batches(golden, locate):
    loader = golden["loader"]
    options = {"bs": loader["bs"], "bptt": loader["bptt"], "shuffle": False, "transpose_range": None, "valid_pct": 0}
    dls = MusicDataBunch.from_files(map(locate, loader["pieces"]), dl_tfms=batch_position_tfm, **options)
    assert [{"x": x["x"].tolist(), "pos": x["pos"].tolist(), "y": y.tolist()} for x, y in dls.train] == loader[
        "batches"
    ]


def test_every_npy_form_is_the_same_piece(locate):
    ode = MusicItem.from_file(locate("public_domain/ode_to_joy.mid"))
    assert list(read_music(locate("npy"))) == [ode] * 5


def test_melody_and_chords_are_musicautobots(locate):
    path = locate("npy/ode_to_joy.melody_chords_object.npy")
    expected = [part.tolist() for part in np.load(path, allow_pickle=True)]
    for source in (path, locate("public_domain/ode_to_joy.mid")):
        assert [item.to_npenc().tolist() for item in read_music(source, part="both")] == expected


def test_all_of_nottingham_is_read_and_survives_a_round_trip(locate, tmp_path):
    with quietly():
        items = read_music(locate("nottingham"))
    assert len(items) == 1034 and not items.report.skipped and len(set(groups_of(items))) <= 1029
    assert all(MusicItem.from_file(item.to_midi(tmp_path / "tune.mid")) == item for item in items[::20])
