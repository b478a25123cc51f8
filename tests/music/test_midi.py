import io
import os
import struct

import mido
import numpy as np
import pytest
import symusic
from hypothesis import given
from hypothesis import strategies as st

from fastbunch import DataError, DataWarning
from fastbunch.music import MusicItem, read_music
from fastbunch.music.formats import pieces
from fastbunch.music.formats.midi import parse_midi
from fastbunch.music.formats.score import Score, as_table
from fastbunch.music.formats.writing import write_midi
from fastbunch.music.readers import read_scores
from helpers import quietly, reasons
from music.making import body, in_steps, midi, raw_midi, tune

TWO_NOTES = [(0, 60, 4), (4, 62, 4)]


def read(data):
    """The tokens of a file, and what was mended."""
    with quietly():
        items = read_music(data, n_workers=0)
    return body(items[0]), [entry.reason for entry in items.report.repaired]


def with_division(data, division):
    return data[:12] + struct.pack(">H", division) + data[14:]


def riff(data):
    chunks = b"RMID" + b"DISP" + struct.pack("<I", 3) + b"abc\0" + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(chunks)) + chunks


@pytest.mark.parametrize(
    ("data", "tokens", "mended"),
    [
        pytest.param(midi([(12, 60, 8)]), "xxsep d12 n60 d8", [], id="notes stay whole over bar lines"),
        pytest.param(
            midi([(0, 36, 1, 9), *TWO_NOTES, (4, 38, 1, 9)], kind=0),
            "n60 d4 xxsep d4 n62 d4",
            ["dropped 2 notes of drums"],
            id="melody that coincides with drums",
        ),
        pytest.param(
            midi([(0, 60, 5), (480, 62, 0)], ticks_per_beat=480), "n60 d1 xxsep d4 n62 d1", [], id="very short notes"
        ),
        pytest.param(
            midi([(1, 60, 3), (3, 62, 5)], ticks_per_beat=8), "n60 d1 xxsep d1 n62 d2", [], id="halves round down"
        ),
        pytest.param(
            midi([(0, pitch, 4) for pitch in (20, 21, 108, 109)]),
            "n108 d4 n21 d4",
            ["dropped 2 notes outside the piano's range"],
            id="the piano's outer keys",
        ),
        pytest.param(midi([(0, 60, 4), (160, 62, 4)]), "n60 d4 xxsep d160 n62 d4", [], id="gap of 160"),
        pytest.param(midi([(0, 60, 4), (161, 62, 4)]), "n60 d4 xxsep d160 xxsep d1 n62 d4", [], id="gap of 161"),
        pytest.param(midi([(0, 60, 4), (320, 62, 4)]), "n60 d4 xxsep d160 xxsep d160 n62 d4", [], id="gap of 320"),
        pytest.param(midi([(0, 60, 129)]), "n60 d128", ["clipped 1 note to 128 sixteenths"], id="long note"),
        pytest.param(midi([(0, 60, 2)], [(0, 60, 8)]), "n60 d2 n60 d8", [], id="unison of two tracks"),
        pytest.param(
            midi([(0, 60, 2), (0, 60, 8)]),
            "n60 d8",
            ["dropped 1 note doubled at the same pitch and time in one track"],
            id="unison in one track",
        ),
        pytest.param(
            midi([(0, 60, 4), (4, 62, None)]), "n60 d4", ["dropped 1 note with no note-off"], id="never released"
        ),
        pytest.param(
            midi([(0, 60, 4)]).replace(b"\x3c\x50", b"\x3c\xff"),
            "n60 d4",
            ["lowered data bytes above 127"],
            id="velocity 255",
        ),
    ],
)
def test_reading(data, tokens, mended):
    assert read(data) == (tokens, mended)


def with_length(data, change):
    """`data` with another length stated for its first track."""
    return data[:18] + (int.from_bytes(data[18:22]) + change).to_bytes(4) + data[22:]


TWO_TRACKS = midi(TWO_NOTES[:1], TWO_NOTES[1:])
LENGTH = "mended the stated length of 1 track"


@pytest.mark.parametrize(
    ("data", "mended"),
    [
        *(pytest.param(with_length(TWO_TRACKS, n), LENGTH, id=f"length {n:+}") for n in (-12, -1, 3, 20, 9999)),
        *(pytest.param(with_length(midi(TWO_NOTES), n), LENGTH, id=f"last length {n:+}") for n in (-9, 50)),
        *(pytest.param(TWO_TRACKS[:-n], LENGTH, id=f"{n} bytes short") for n in (1, 2, 3, 4)),
        pytest.param(TWO_TRACKS.replace(b"\0\1\0\2", b"\0\1\0\3", 1), "has only 2 of the 3 tracks", id="count"),
        pytest.param(raw_midi("00 903c40 8080808004 3c00 00 3e40 04 3e00"), "more than four bytes", id="long delay"),
        pytest.param(raw_midi("00 903c40 04 3c00 00 3e40 04 3e00 00 ff0140"), "1 event cut off", id="cut event"),
    ],
)
def test_mendable_files_give_all_their_notes_to_both_readers(data, mended):
    tokens, (reason,) = read(data)
    assert tokens == "n60 d4 xxsep d4 n62 d4" and mended in reason
    with pytest.raises(DataError, match=mended):
        read_scores(data, errors="raise")


def test_a_missing_note_off_costs_only_its_note():
    data = midi([(0, 60, 2), (4, 60, None), (8, 60, 4), (10, 60, 6), (40, 60, 1)])
    tokens = "n60 d2 xxsep d8 n60 d4 xxsep d2 n60 d6 xxsep d30 n60 d1"
    assert read(data) == (tokens, ["dropped 1 note with no note-off"])


XG_ON, GS_RESET, GM2_ON = "00 f008 43104c00007e00f7", "00 f00a 41104212 40007f00 41f7", "00 f005 7e7f0903f7"


@pytest.mark.parametrize(
    ("setup", "channel", "drums"),
    [
        pytest.param("00 f00a 41104212 401a1502 0ff7", 10, [True, True], id="GS part 11"),
        pytest.param("00 f00a 41104212 40111501 19f7", 0, [True, True], id="GS part 1"),
        pytest.param("00 f00a 41104212 40101500 1bf7", 9, [False, False], id="GS part 10 pitched"),
        pytest.param("04 f00a 41104212 401a1502 0ff7", 10, [False, True], id="GS midway"),
        pytest.param("00 f00a 41104212 401a1502 0ff7 00 ba0000", 10, [True, True], id="GS and bank 0"),
        pytest.param("00 ff210101 00 f00a 41104212 401a1502 0ff7", 10, [False, False], id="another port"),
        pytest.param(f"{GS_RESET} 00 b2007f", 2, [False, False], id="GS bank 127"),
        pytest.param(f"{XG_ON} 00 f008 43104c08030702f7", 3, [True, True], id="XG part"),
        pytest.param(f"{XG_ON} 00 b2007f 04 b20000", 2, [True, False], id="XG bank and back"),
        pytest.param(f"{XG_ON} 00 b90000", 9, [True, True], id="bank 0 on channel 10"),
        pytest.param(f"{GM2_ON} 00 ba0078", 10, [True, True], id="GM2 bank"),
    ],
)
def test_drum_channels(setup, channel, drums):
    item = read_scores(raw_midi(setup, f"00 9{channel:x}2440 02 2400 02 2640 02 2600"))[0]
    assert item.is_drum[item.time.argsort()].tolist() == drums


PLAY = "00 923c40 04 3c00 00 3e40 04 3e00"


@pytest.mark.parametrize(
    ("chunks", "programs"),
    [
        pytest.param(["00 c228", PLAY], [40, 40], id="a chunk for the setup"),
        pytest.param([PLAY, "00 c228"], [40, 40], id="a later chunk"),
        pytest.param(["04 c228", f"00 c205 {PLAY}"], [5, 40], id="midway"),
        pytest.param(["00 c328", PLAY], [0, 0], id="another channel"),
        pytest.param(["00 ff210101 00 c228", PLAY], [0, 0], id="another port"),
        pytest.param(["00 ff090141 00 c228", f"00 ff090142 {PLAY}"], [0, 0], id="another device"),
        pytest.param([f"00 c228 {PLAY}", f"00 c205 {PLAY}"], [40, 40, 5, 5], id="each its own at one tick"),
    ],
)
def test_a_program_belongs_to_its_channel(chunks, programs):
    assert parse_midi(raw_midi(*chunks)).program.tolist() == programs


def test_pedals_and_bends_belong_to_their_channel():
    score = parse_midi(raw_midi("00 b2407f 02 e20050 04 b24000", PLAY, "00 923040 08 3000"))
    assert score.pedals.tolist() == [[0, 6, 0], [0, 6, 1]] and score.bends.tolist() == [[2, 2048, 0]]


@pytest.mark.parametrize(
    ("chunks", "notes"),
    [
        *(
            pytest.param([f"00 903c40 00 4040 04 b0{n:x}00"], [(0, 60, 4), (0, 64, 4)], id=str(n))
            for n in (120, 123, 127)
        ),
        pytest.param(["00 903c40 04 b07b00 00 903c40 02 3c00"], [(0, 60, 4), (4, 60, 2)], id="struck again"),
        pytest.param(["00 903c40 08 3c00", "00 b07b00 04 7b00"], [(0, 60, 4)], id="from another chunk"),
        pytest.param(["00 903c40 04 b17b00 00 b07900 04 803c00"], [(0, 60, 8)], id="other channel or control"),
    ],
)
def test_all_notes_off_ends_notes(chunks, notes):
    score = parse_midi(raw_midi(*chunks))
    assert in_steps(score) == notes and not score.changes


@pytest.mark.parametrize("n_pitched", [15, 17, 40])
def test_each_written_program_has_its_own_port_and_channel(n_pitched):
    tracks = [[0, 1], *([program, 0] for program in range(n_pitched)), [16, 1]]
    band = Score(as_table([[n, 200, 40 + n, 80, n] for n in range(len(tracks))], 5), as_table(tracks, 2), 96)
    data, programs = write_midi(band), {}
    for chunk in mido.MidiFile(file=io.BytesIO(data)).tracks[1:]:
        (port,) = (each.port for each in chunk if each.type == "midi_port")
        (change,) = (each for each in chunk if each.type == "program_change")
        assert {each.channel for each in chunk if each.type == "note_on"} == {change.channel}
        programs[port, change.channel] = [change.program, change.channel == 9]
    assert list(programs.values()) == tracks
    assert parse_midi(data).notes.tolist() == band.notes.tolist() and parse_midi(data).tracks.tolist() == tracks


def test_names_are_decoded_as_the_reader_was_told():
    data = raw_midi(f"00 ff0305 {'Flûte'.encode('cp1252').hex()} {PLAY}")
    assert read_scores(data, encoding="cp1252")[0].names == ("Flûte",)
    with pytest.warns(DataWarning, match="replaced 1 damaged"):
        assert read_scores(data, errors="raise")[0].names == ("Fl\ufffdte",)


def test_merged_onsets_are_reported_but_a_loose_chord_is_not():
    run = midi([(60 * n, 60 + n, 60) for n in range(4)], ticks_per_beat=480)
    with pytest.warns(DataWarning, match="moved 2 notes onto an earlier onset"):
        read_music(run, errors="raise")
    assert read(midi([(0, 60, 480), (20, 64, 480)], ticks_per_beat=480)) == ("n64 d4 n60 d4", [])


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(midi(TWO_NOTES, kind=0), id="type 0"),
        pytest.param(midi(TWO_NOTES, tempos=[(0, 50), (4, 200)]), id="tempo changes"),
        pytest.param(raw_midi("00 f0024310 00 f70200f7 00 903c40 04 3c00 00 3e40 04 3e00"), id="F7 packets"),
        pytest.param(raw_midi("00 903c40 04 3c00 00 f0027ef7 00 3e40 00 ff0100 04 3e00"), id="running status"),
        pytest.param(riff(midi(TWO_NOTES)), id="RIFF"),
        pytest.param(midi(TWO_NOTES) + b"\x1a" * 40, id="padding"),
        pytest.param(midi(TWO_NOTES).replace(b"MTrk", b"XFIH\0\0\0\2abMTrk"), id="unknown chunk"),
        pytest.param(
            midi(TWO_NOTES[:1], TWO_NOTES[1:]).replace(b"\0\1\0\2", b"\0\1\0\1", 1), id="too few tracks declared"
        ),
        pytest.param(with_division(midi([(0, 60, 500), (500, 62, 500)]), 0xE728), id="SMPTE at 25 fps"),
        pytest.param(
            with_division(midi([(0, 60, 1000), (1000, 62, 250)], tempos=[(0, 60), (1000, 240)]), 0xE728),
            id="SMPTE with tempos",
        ),
        pytest.param(with_division(midi([(0, 60, 1199), (1199, 62, 1199)]), 0xE350), id="SMPTE at 29.97 fps"),
        pytest.param(symusic.Score.from_midi(midi(TWO_NOTES)).to("quarter"), id="symusic score"),
    ],
)
def test_every_container_gives_the_same_notes(data):
    assert read(data) == ("n60 d4 xxsep d4 n62 d4", [])


def test_names_as_people_give_them(tmp_path):
    for name in ["a.MID", "b.Midi", "c.KAR", "d.rmi", "Frère [1].mid", "._a.mid", "readme.txt"]:
        (tmp_path / name).write_bytes(midi(TWO_NOTES))
    assert len(read_music(tmp_path)) == 5
    assert body(read_music(tmp_path / "readme.txt")[0]) == "n60 d4 xxsep d4 n62 d4"


def test_bad_files_among_good_ones_are_skipped_by_name(tmp_path):
    good, two_tracks = midi(tune(0)), midi(tune(0), tune(1))
    bad = {
        "page.mid": (b"\n<!DOCTYPE html><html>404</html>", "web page"),
        "noise.mid": (bytes(range(200)), "no MThd header"),
        "empty.mid": (b"", "empty"),
        "header.mid": (good[:9], "cut off"),
        "cut.mid": (good[:-9], "cut off in track 1"),
        "second cut.mid": (two_tracks[: len(good) + 6], "cut off in track 2"),
        "no status.mid": (raw_midi("00 3c40"), "track 1 is damaged"),
        "cut.rmi": (riff(good)[:-9], "cut off"),
        "drums.mid": (midi([(0, 36, 1, 9)]), "no notes; dropped 1 note of drums"),
        "silent.mid": (midi([]), "no notes"),
        "zero.mid": (with_division(good, 0), "zero ticks per quarter"),
        "smpte.mid": (with_division(good, 0xE700), "0 ticks a frame"),
        "type2.mid": (midi(TWO_NOTES, TWO_NOTES, kind=2), "type 2"),
        "endless.mid": (midi([(2**28 - 1, 60, 1)], ticks_per_beat=1), "beyond"),
    }
    for name, data in {"a.mid": good, "z.mid": good, **{name: data for name, (data, _) in bad.items()}}.items():
        (tmp_path / name).write_bytes(data)
    with pytest.warns(DataWarning, match=f"{len(bad)} skipped"):
        items = read_music(tmp_path)
    skipped = reasons(items.report.skipped)
    assert len(items) == 2 and set(skipped) == set(bad)
    for name, (_, reason) in bad.items():
        assert reason in skipped[name]


def test_a_file_that_kills_the_native_parser_costs_only_itself(tmp_path, monkeypatch):
    fatal, parse = midi([(0, 77, 7)]), pieces.parse_midi
    monkeypatch.setattr(pieces, "parse_midi", lambda data, **kw: os._exit(139) if data == fatal else parse(data, **kw))
    for seed in range(20):
        (tmp_path / f"{seed:02}.mid").write_bytes(fatal if seed == 7 else midi(tune(seed)))
    with quietly():
        items = read_music(tmp_path, n_workers=1)
    assert len(items) == 19 and reasons(items.report.skipped) == {"07.mid": "the parser crashed on it"}


def test_mutated_files_give_pieces_or_entries():
    rng, good = np.random.default_rng(0), np.frombuffer(midi(tune(0), tune(1), ticks_per_beat=96), np.uint8)
    files = [
        np.where(rng.random(len(good)) < 0.01, rng.integers(0, 256, len(good), np.uint8), good).tobytes()
        for _ in range(300)
    ]
    with quietly():
        items = read_music(files)
    assert len(items) + len(items.report.skipped) == 300 and 0 < len(items) < 300
    assert all(len(item.to_npenc()) for item in items)


def test_one_file_warns_of_lost_notes_and_names_itself_in_errors(tmp_path):
    (tmp_path / "high.mid").write_bytes(midi([(0, 120, 4)]))
    with pytest.warns(DataWarning, match="high.mid: dropped 1 note"):
        assert MusicItem.from_file(tmp_path / "high.mid").to_text() == "xxbos xxpad"
    with pytest.raises(DataError, match="gone.mid: no such file"):
        MusicItem.from_file(tmp_path / "gone.mid")


notes = st.tuples(st.integers(0, 400) | st.integers(0, 6), st.sampled_from([21, 60, 61, 108]), st.integers(1, 128))


@given(st.lists(notes, min_size=1, max_size=12))
def test_any_piece_survives_midi_and_music21(tmp_path, notes):
    piece = MusicItem.from_file(midi(*([note] for note in notes)))
    assert np.count_nonzero(piece.to_npenc()[:, 0] >= 0) == len(notes)
    assert MusicItem.from_file(piece.to_midi(tmp_path / "out.mid")) == piece
    assert MusicItem.from_file(piece.to_stream()) == piece
