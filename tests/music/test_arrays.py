"""musicautobot's .npy forms, and the reader's options."""

import numpy as np
import pytest

from fastbunch import DataError
from fastbunch.music import MusicDataBunch, MusicItem, MusicItemList, MusicVocab, read_music
from helpers import quietly
from music.making import body, item, midi, tune

PIECE = item("n72 d4 n64 d8 n60 d8 xxsep d4 n74 d4")
MELODY, CHORDS = np.array([[72, 4], [-1, 4], [74, 4]]), np.array([[64, 8], [60, 8]])


def objects(*arrays):
    return np.fromiter(arrays, object)


def read_saved(tmp_path, array, **options):
    np.save(tmp_path / "piece.npy", array)
    return read_music(tmp_path / "piece.npy", n_workers=0, **options)


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(PIECE.to_npenc(), id="npenc"),
        pytest.param(PIECE.to_npenc().astype(float), id="npenc of floats"),
        pytest.param(np.asfortranarray(PIECE.to_npenc().astype(">i2")), id="npenc, big-endian, by column"),
        pytest.param(PIECE.ids, id="ids"),
        pytest.param(PIECE.pad_to(30).ids, id="padded ids"),
        pytest.param(np.stack([PIECE.ids, PIECE.positions]), id="ids and positions"),
        pytest.param(np.stack([PIECE.ids, PIECE.positions]).astype(object), id="the same as objects"),
        pytest.param(objects(PIECE.ids, PIECE.positions), id="two vectors"),
        pytest.param(objects(MELODY, CHORDS), id="melody and chords"),
    ],
)
def test_every_form_in_a_file_and_in_memory(tmp_path, array):
    assert read_saved(tmp_path, array)[0] == read_music(array)[0] == PIECE


def test_a_two_row_npenc_is_not_taken_for_ids(tmp_path):
    assert body(read_saved(tmp_path, CHORDS)[0]) == "n64 d8 n60 d8"


def test_parts_of_equal_length_which_numpy_stacks(tmp_path):
    assert (
        body(read_saved(tmp_path, np.array([MELODY, MELODY - [[12, 0], [0, 0], [12, 0]]]), part="chords")[0])
        == "n60 d4 xxsep d4 n62 d4"
    )


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.zeros((3, 3), int), r"shape \(3, 3\)"),
        (np.array(5), r"shape \(\)"),
        (np.array([[60.5, 4]]), "whole numbers"),
        (np.array([[np.nan, 4]]), "whole numbers"),
        (np.array(["n60"]), "not numbers"),
        (np.array([[60, -4]]), "row 0"),
        (np.array([0, 1, 69, 312]), "id 312 at index 3"),
        (np.array([0, 1, 141, 69]), "token 2 is d4"),
        (np.array([0, 1, 69]), "no duration"),
        (np.array([0, 1]), "no notes"),
        (np.array([], int), "no notes"),
        (objects(PIECE.ids, PIECE.positions[1:]), "12 ids but 11 positions"),
        (objects({"a": 1}, PIECE.ids), "only arrays"),
    ],
)
def test_bad_arrays(tmp_path, array, reason):
    with pytest.raises(DataError, match=f"piece.npy: .*{reason}"):
        read_saved(tmp_path, array)


@pytest.mark.parametrize(
    ("array", "reason"),
    [(np.stack([PIECE.ids, PIECE.ids]), "replaced positions"), (PIECE.ids[2:], "added the missing xxbos")],
)
def test_mended_arrays(tmp_path, array, reason):
    with quietly():
        items = read_saved(tmp_path, array)
    assert items[0] == PIECE and reason in items.report.repaired[0].reason


def test_masked_items_keep_their_positions():
    for masked in (PIECE.mask_duration(), PIECE.mask_pitch()):
        assert read_music(masked)[0] == masked


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(objects(MELODY, CHORDS), id="ragged array"),
        pytest.param(midi([(0, 72, 4), (4, 74, 4)], [(0, 64, 8), (0, 60, 8)]), id="two tracks"),
        pytest.param(midi([(0, 72, 4), (4, 74, 4), (0, 64, 8), (0, 60, 8)]), id="one track"),
        pytest.param(PIECE, id="tokens"),
        pytest.param(PIECE.to_npenc(), id="npenc"),
    ],
)
def test_melody_and_chords_of_unequal_length(source):
    melody, chords = read_music(source, part="both")
    assert (melody.to_text(), chords.to_text()) == ("xxmseq xxpad n72 d4 xxsep d4 n74 d4", "xxcseq xxpad n64 d8 n60 d8")
    assert read_music(source, part="melody")[0] == melody and melody.source.endswith("#melody")


def test_a_unison_in_an_npenc_is_not_a_second_track():
    melody, chords = read_music(np.array([[72, 4], [60, 8], [60, 8]]), part="both")
    assert (body(melody), body(chords)) == ("n72 d4", "n60 d8 n60 d8")


def test_three_tracks_are_not_melody_and_chords():
    with pytest.raises(DataError, match="has 3 tracks"):
        MusicItem.from_file(midi(tune(0), tune(1), tune(2)), part="melody")


def test_the_parts_of_a_piece_stay_on_one_side():
    files = [midi(tune(seed), tune(seed + 50)) for seed in range(10)]
    dls = MusicDataBunch.from_source(files, part="both", valid_pct=0.3, n_workers=0)
    train, valid = ({piece.source.split("#")[0] for piece in ds.items} for ds in (dls.train_ds, dls.valid_ds))
    assert len(valid) == 3 and not train & valid


def test_cleaning():
    run = [(step, 60, 1) for step in range(16)]
    padded = [(onset + start, pitch, length) for start in (35, 35 + 16 + 70) for onset, pitch, length in run]
    piece = read_music(midi(padded), clean=True)[0]
    assert piece.positions[piece.ids == 69].tolist() == [*range(3, 19), *range(19 + 34, 19 + 34 + 16)]
    with pytest.raises(DataError, match="too short: 31 rows"):
        read_music(midi(run), clean=True)
    with pytest.raises(DataError, match="gap of 163"):
        read_music(midi([*run, (16, 60, 128), (16 + 128 + 35, 60, 1)]), clean=True)


def test_each_option_reaches_the_cache(tmp_path):
    (tmp_path / "a.mid").write_bytes(midi([(onset + 32, *rest) for onset, *rest in tune(0, 20)], [(32, 48, 4)]))
    options = [
        {},
        {"add_eos": True},
        {"part": "melody"},
        {"clean": True},
        {"vocab": MusicVocab(MusicVocab().itos[::-1])},
    ]
    assert len({tuple(read_music(tmp_path, **each)[0].ids) for each in options}) == len(options)


def test_a_users_own_tokens_are_kept_and_saved(tmp_path):
    vocab = MusicVocab(["xxjig", *MusicVocab().itos])
    jig = MusicItem.from_text("xxbos xxpad xxjig n60 d4", vocab=vocab)
    read_saved(tmp_path, jig.ids, vocab=vocab).save(tmp_path / "items.npz")
    assert MusicItemList.load(tmp_path / "items.npz")[0] == read_music([jig])[0] == jig
    with pytest.raises(DataError, match="no token 'xxjig'"):
        read_music(jig, vocab=MusicVocab())
