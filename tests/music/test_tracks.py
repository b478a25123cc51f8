"""`read_scores`, the choice of tracks, tables of files, and near copies."""

import gzip
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import symusic

from fastbunch import DataError, DataWarning, mix
from fastbunch.core.data.groups import similar_sets
from fastbunch.core.io.sources import Source
from fastbunch.music import MusicItem, MusicItemList, read_music
from fastbunch.music.lists import ScoreItemList, pack_scores
from fastbunch.music.readers import read_scores
from fastbunch.music.score_item import ScoreItem
from helpers import npy, quietly, reasons
from music.making import SCORES, body, in_steps, midi, raw_midi, tune

READERS = pytest.mark.parametrize("read", [read_music, read_scores])
WALTZ = raw_midi(
    "00 ff5103 0f4240  00 ff5804 03021808",
    "00 ff0305 466c757465  00 c049  00 904864  04 804800  00 e00050",
    "00 ff0304 48617270  00 c12e  00 b1407f  00 913c40  00 4041  08 3c00  00 4000  04 b14000",
    "00 c220  00 922430  0c 822400",
    "00 992a20  01 892a00",
)


def test_a_score_keeps_everything(tmp_path):
    (item,) = items = read_scores(WALTZ)
    assert item.notes.tolist() == [
        [0, 4, 72, 100, 0], [0, 8, 60, 64, 1], [0, 8, 64, 65, 1], [0, 12, 36, 48, 2], [0, 1, 42, 32, 3]
    ]  # fmt: skip
    assert item.program.tolist() == [73, 46, 46, 32, 0] and item.is_drum.tolist() == [False] * 4 + [True]
    assert (item.ticks_per_quarter, item.names) == (4, ("Flute", "Harp", "", ""))
    assert (item.tempos.tolist(), item.metres.tolist()) == ([[0, 1_000_000]], [[0, 3, 4]])
    assert (item.pedals.tolist(), item.bends.tolist()) == ([[0, 12, 1]], [[4, 2048, 0]])
    items.save(tmp_path / "list.npz")
    copies = [ScoreItemList.load(tmp_path / "list.npz")[0], pack_scores([item])[0], read_scores([item])[0]]
    copies += [ScoreItem.from_file(item.to_midi(tmp_path / "out.mid")), ScoreItem.from_symusic(item.to_symusic())]
    assert copies == [item] * 5 and item != item.transpose(1)


def test_a_pedal_from_notation_is_written_to_midi(tmp_path):
    item = ScoreItem.from_file(WALTZ)
    bare = replace(item, controls=item.controls[:0])
    assert ScoreItem.from_file(bare.to_midi(tmp_path / "out.mid")).pedals.tolist() == [[0, 12, 1]]


def test_sound_files_are_read_as_symusic_reads_them(reference_data):
    with quietly():
        items = read_scores(reference_data / "music" / "freedoom.tar.xz")
    assert len(items) == 112 and items.lengths.sum() == 446_669
    for item in items[::4]:
        theirs = ScoreItem.from_symusic(symusic.Score.from_midi(Source(item.source).read()))
        names = ["notes", "tracks", "tempos", "metres", "bends", "controls"]
        if item.source.endswith("d_fdmrdm.mid"):  # symusic drops the controls of a track without notes
            assert set(map(tuple, theirs.controls.tolist())) < set(map(tuple, item.controls.tolist()))
            names.remove("controls")
        for name in names:
            assert np.array_equal(getattr(item, name), getattr(theirs, name)), (item.source, name)


def test_every_format_gives_a_score(tmp_path):
    for suffix, text in SCORES.items():
        (tmp_path / f"a.{suffix}").write_text(text, encoding="utf-8")
    (tmp_path / "a.npy").write_bytes(npy(np.array([[60, 24], [-1, 24], [66, 8]])))
    pieces = read_music(tmp_path, n_workers=0)
    items = [*read_scores(tmp_path, n_workers=0), *read_scores([pieces[0], pieces[0].to_stream()])]
    assert [in_steps(item) for item in items] == [[(0, 60, 24), (24, 66, 8)]] * 6
    assert list(read_music(items)) == [pieces[0]] * 6


def test_kern_and_streams_play_repeats_out(tmp_path):
    (tmp_path / "a.krn").write_text("**kern\n*M2/4\n=1\n2c\n=2:|!\n2d\n==\n*-\n")
    assert [ScoreItem.from_file(tmp_path / "a.krn", repeats=each).pitch.tolist() for each in (False, True)] == [
        [60, 62],
        [60, 60, 62],
    ]


@pytest.mark.parametrize(
    ("tracks", "pitches"),
    [
        (0, [72]),
        ("-2", [36]),
        ("harp", [60, 64]),
        ("fl*", [72]),
        ("program:32", [36]),
        (["program:32-47", "drums"], [60, 64, 36, 42]),
    ],
)
def test_choosing_tracks(tracks, pitches):
    item = read_scores(WALTZ, tracks=tracks)[0]
    assert item.pitch.tolist() == pitches and item == ScoreItem.from_file(WALTZ).select(tracks)
    assert item.track.max() == len(item.tracks) - 1 and len(item.pedals) == (60 in pitches)


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"melody": "Flute"}, ["n72 d4", "n64 d8 n60 d8 n36 d12"]),
        ({"chords": 1}, ["n72 d4 n36 d12", "n64 d8 n60 d8"]),
        ({"melody": "program:32", "chords": "Harp"}, ["n36 d12", "n64 d8 n60 d8"]),
        ({"tracks": [0, 2]}, ["n72 d4", "n36 d12"]),
        ({"tracks": [1, 2], "melody": 2}, ["n36 d12", "n64 d8 n60 d8"]),
    ],
)
def test_choosing_melody_and_chords(options, parts):
    with quietly():
        assert [body(item) for item in read_music(WALTZ, part="both", **options)] == parts


def test_choices_that_fail():
    with pytest.raises(DataError, match="3 tracks with notes; choose among them with `melody=`"):
        read_music(WALTZ, part="melody")
    with pytest.raises(DataError, match=r"has no track 'oboe'; its tracks are 0 'Flute' \(program:73\)"):
        read_scores(WALTZ, tracks="Oboe")
    with pytest.warns(DataWarning, match="has no track 'oboe'"):
        read_scores(WALTZ, tracks=["Oboe", 0], errors="raise")
    for options in ({"tracks": []}, {"tracks": 1.5}, {"tracks": "program:128"}, {"melody": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            read_music(WALTZ, **options)


def test_a_piece_is_played_back_in_its_own_tempo_and_metre(tmp_path):
    with quietly():
        items = read_music(WALTZ)
    prompt = items[0].transpose(2).trim_to_beat(1)
    for options, microseconds in [({}, 1_000_000), ({"bpm": 120}, 500_000)]:
        saved = ScoreItem.from_file(prompt.to_midi(tmp_path / "out.mid", **options))
        assert (saved.tempos.tolist(), saved.metres.tolist()) == ([[0, microseconds]], [[0, 3, 4]])
    again = MusicItem.from_file(prompt.to_stream())
    assert (again.bpm, again.metre) == (60, (3, 4))
    assert read_music([MusicItem(items[0].ids)]).checksum() == items.checksum()


def test_a_list_without_tempos_joins_one_that_has_them():
    new = read_music([MusicItem([0, 1, 69, 141], bpm=60)])
    columns = {name: column for name, column in new._store.columns.items() if name != "timing"}
    old = MusicItemList(type(new._store)(columns, new._store.meta))
    assert [item.bpm for item in mix([old, new])] == [120, 60]


@READERS
def test_tables_of_files(tmp_path, read):
    files = [midi(tune(seed)) for seed in range(3)]
    table = pd.DataFrame({"music": ["a", "b", "c", "d"], "content": [*files, None], "split": ["train", "test"] * 2})
    table.to_parquet(tmp_path / "a.parquet")
    table.assign(content=[{"bytes": each, "path": "x"} for each in [*files, b"?"]]).to_feather(tmp_path / "a.arrow")
    for source in (table, tmp_path / "a.parquet", tmp_path / "a.arrow"):
        with pytest.warns(DataWarning, match="#3: the row holds no MIDI file"):
            items = read(source, n_workers=0)
        assert list(items) == list(read(files)) and items.splits.tolist() == ["train", "test", "train"]
    assert len(read(pd.DataFrame({"tune": list(SCORES.values())}))) == 3


@READERS
def test_archives_and_what_is_passed_over(tmp_path, read):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.abc.gz", gzip.compress(SCORES["abc"].encode()))
        archive.writestr("b.mid", midi([(0, 60, 24), (24, 66, 8)]))
        archive.writestr("c.mscz", "?")
        archive.writestr("meta.parquet", pd.DataFrame({"title": ["a"]}).to_parquet())
    with quietly():
        items = read(tmp_path / "set.zip", errors="raise", n_workers=0)
    assert len(items) == 2 and set(reasons(items.report.skipped)) == {"c.mscz", "meta.parquet"}


@READERS
def test_re_exported_pieces_are_found(read):
    rng, originals = np.random.default_rng(0), [(tune(seed, 60), tune(seed + 500, 30)) for seed in range(60)]

    def exported(tracks):
        """In another resolution, key and order of tracks, after a silent bar, loosely played, and with a slip."""
        shift, slip = int(rng.integers(-5, 6)), rng.integers(60)
        moved = [
            [(120 * (16 + at) + int(rng.integers(-9, 10)), pitch + shift + (n == slip), 100 * length)
             for n, (at, pitch, length) in enumerate(notes)]
            for notes in tracks[::-1]
        ]  # fmt: skip
        return midi(*moved, ticks_per_beat=480)

    pairs = read([midi(*each) for each in originals] + [exported(each) for each in originals[:40]]).similar_pairs()
    is_planted = pairs[:, 1] - pairs[:, 0] == 60
    assert is_planted.sum() >= 38 and is_planted.all()


def performance(seed, take):
    """A tune over chords, in its own tempo and key, with rubato, spread chords and a slip or two."""
    notes = np.array(tune(seed, 150))
    roots = np.random.default_rng(seed).integers(28, 38, len(notes))
    chords = [[at, root + step, 4] for (at, _, _), root in zip(notes[::2], roots, strict=False) for step in (0, 4, 7)]
    onsets, pitches, lengths = np.r_[notes + [0, 15, 0], chords].T
    rng = np.random.default_rng([seed, take])
    clock = (rng.uniform(60, 240) * np.exp(rng.normal(0, 0.15, onsets.max() + 1))).cumsum()
    times = clock[onsets] + rng.normal(0, 0.1, len(onsets)) * clock[-1] / len(clock)
    pitches = pitches + rng.integers(-3, 4) + (rng.random(len(pitches)) < 0.02)
    played = zip(times.clip(0).astype(int).tolist(), pitches.tolist(), (lengths * 40).tolist(), strict=True)
    return midi(list(played), ticks_per_beat=480)


@READERS
@pytest.mark.parametrize(("n_pieces", "n_takes"), [(4, 22), (30, 2)])
def test_performances_of_one_piece_are_one_set(read, n_pieces, n_takes):
    with quietly():
        items = read([performance(seed, take) for seed in range(n_pieces) for take in range(n_takes)])
    sets = similar_sets(items).reshape(n_pieces, n_takes)
    assert (sets == sets[:, :1]).all() and len(set(sets[:, 0])) == n_pieces
    assert "signature" in items._store.columns


def test_real_tunes_are_not_chained_and_real_performances_are_found_again(reference_data, locate):
    with quietly():
        tunes, pieces = read_music(locate("nottingham")), list(read_scores(reference_data / "music" / "maestro"))
    assert np.unique(similar_sets(tunes), return_counts=True)[1].max() <= 6
    rng, again = np.random.default_rng(0), []
    for piece in pieces:
        notes, spread = piece.notes.copy(), piece.ticks_per_quarter / 100  # 5 ms, at the files' 120 bpm
        knots = np.arange(0, piece.time.max() + 2000, 1000)
        warped = np.interp(piece.time, knots, (1300 * np.exp(rng.normal(0, 0.1, len(knots)))).cumsum())
        notes[:, 0] = warped + rng.normal(0, spread, len(notes))
        again.append(replace(piece, notes=notes).transpose(1))
    assert pack_scores(pieces + again).similar_pairs().tolist() == [[number, number + 10] for number in range(10)]
