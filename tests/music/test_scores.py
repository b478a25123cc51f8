import zipfile

import pytest
from music21 import chord, converter, corpus, harmony, instrument, note, stream, tie

from fastbunch import DataError, DataWarning
from fastbunch.music import MusicItem, read_music
from helpers import quietly, reasons
from music.making import SCORES, body

TOKENS = "n60 d24 xxsep d24 n66 d8"
SAVED = {
    "plain": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines around": lambda text: f"\n\n{text}\n\n".encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def read_text(tmp_path, suffix, text):
    (tmp_path / f"score.{suffix}").write_text(text, encoding="utf-8")
    with quietly():
        return read_music(tmp_path / f"score.{suffix}", n_workers=0)


@pytest.mark.parametrize("suffix", SCORES)
def test_a_score_reads_the_same_however_it_was_saved(tmp_path, suffix):
    for name, save in SAVED.items():
        (tmp_path / f"{name}.{suffix.upper()}").write_bytes(save(SCORES[suffix]))
    is_refused = suffix == "musicxml"  # It declares UTF-8; in the others only a title is lost
    fault = "1 skipped.*\n.*Windows-1252.*not UTF-8" if is_refused else "1 repaired\n.*Windows-1252.*replaced 1 damaged"
    with pytest.warns(DataWarning, match=fault):
        items = read_music(tmp_path, errors="warn" if is_refused else "raise")
    assert [body(item) for item in items] == [TOKENS] * (len(SAVED) - is_refused)


def test_compressed_musicxml(tmp_path):
    with zipfile.ZipFile(tmp_path / "score.MXL", "w") as archive:
        archive.writestr(
            "META-INF/container.xml", '<container><rootfiles><rootfile full-path="a/b.xml"/></rootfiles></container>'
        )
        archive.writestr("a/b.xml", SCORES["musicxml"])
    assert body(read_music(tmp_path)[0]) == TOKENS


@pytest.mark.parametrize(
    ("suffix", "text", "reason"),
    [
        ("xml", "<annotation/>", "its root is <annotation>"),
        ("xml", SCORES["musicxml"][:300], "not valid XML"),
        ("xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "entities"),
        ("abc", "<html>a bad page</html>", "no K: line"),
        ("krn", "<html></html>", "not a kern file"),
        ("krn", SCORES["krn"][:-8], "cut off"),
        ("pdf", "%PDF", "not a music file"),
    ],
)
def test_bad_scores(tmp_path, suffix, text, reason):
    with pytest.raises(DataError, match=f"score.{suffix}: .*{reason}"):
        read_text(tmp_path, suffix, text)


def test_a_bad_tune_costs_only_itself(tmp_path):
    items = read_text(tmp_path, "abc", f"{SCORES['abc']}\nX:2\nT:No key\n\n{SCORES['abc']}")
    assert [item.source[-2:] for item in items] == ["#1", "#3"] and list(reasons(items.report.skipped)) == [
        "score.abc#2"
    ]
    with pytest.raises(DataError, match="holds 3 pieces"):
        MusicItem.from_file(tmp_path / "score.abc")


@pytest.mark.parametrize(
    ("music", "tokens"),
    [
        pytest.param('"G7"C2 "Am"D2|', "n60 d8 xxsep d8 n62 d8", id="chord symbols are silent"),
        pytest.param(
            "^C C D2|C4|", "n61 d4 xxsep d4 n61 d4 xxsep d4 n62 d8 xxsep d8 n60 d16", id="accidentals last a bar"
        ),
        pytest.param("[CE]4-|[CE]4|", "n64 d32 n60 d32", id="tied chords"),
        pytest.param("[C-E]4|[CE]4|", "n64 d16 n60 d32 xxsep d16 n64 d16", id="one tied note of a chord"),
        pytest.param("^C4-|C4-|C4|", "n61 d48", id="an accidental tied over bar lines"),
        pytest.param("C4|\n\nA dance, bad and faded.", "n60 d16", id="prose after the tune"),
        pytest.param("V:1\nc4|d4|\nV:2\nC4|D4|", "n72 d16 n60 d16 xxsep d16 n74 d16 n62 d16", id="voices"),
    ],
)
def test_abc(tmp_path, music, tokens):
    assert body(read_text(tmp_path, "abc", f"X:1\nM:4/4\nL:1/4\nK:C\n{music}\n")[0]) == tokens


def test_a_partly_tied_chord():
    first, second = chord.Chord([60, 64]), chord.Chord([60, 64])
    first.notes[0].tie, second.notes[0].tie = tie.Tie("start"), tie.Tie("stop")
    assert body(MusicItem.from_file(stream.Stream([first, second]))) == "n64 d4 n60 d8 xxsep d4 n64 d4"


def test_streams_give_sounding_pitches_and_stay_unchanged():
    part = stream.Part()
    part.atSoundingPitch = False
    part.append([instrument.Clarinet(), harmony.ChordSymbol("C"), note.Note("D4"), note.Unpitched()])
    with quietly():
        items = read_music(stream.Score([part]))
    assert body(items[0]) == "n60 d4" and part[note.Note].first().name == "D"
    assert items.report.repaired[0].reason == "dropped 1 note of drums"


def test_an_opus_gives_each_of_its_scores():
    opus = converter.parse("X:1\nL:1/4\nK:C\nC4|\n\nX:2\nL:1/4\nK:C\nD4|\n", format="abc")
    assert [body(item) for item in read_music(opus)] == ["n60 d16", "n62 d16"]


def test_a_chorale_has_the_notes_that_music21_finds():
    score = corpus.parse("bach/bwv66.6", forceSource=True)
    expected = sorted(
        (n.offset * 4, n.pitch.midi, n.quarterLength * 4) for p in score.parts for n in p.stripTies().flatten().notes
    )
    piece = read_music(corpus.getWork("bach/bwv66.6"))[0]
    rows = zip(piece.positions[2::2], *piece.to_npenc().T, strict=True)
    assert sorted(row for row in rows if row[1] >= 0) == expected
