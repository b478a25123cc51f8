"""ABC 2.1, rule by rule. Times are in sixteenths."""

import shutil
from itertools import islice

import numpy as np
import pytest

from fastbunch import DataError, Limits
from fastbunch.music.formats.abc import parse_abc
from fastbunch.music.readers import read_music, read_scores
from helpers import quietly, reasons
from music.making import in_steps


def score(music, header="M:2/4\nL:1/4\nK:C", **options):
    return parse_abc(f"X:1\nT:t\n{header}\n{music}\n", **options)


def letters(music, header="L:1/4\nK:C"):
    return "".join("C.D.EF.G.A.B"[pitch % 12] for pitch in score(music, header, repeats=True).pitch)


@pytest.mark.parametrize(
    ("music", "pitches"),
    [
        ("C, C c c' C,' ^^C __E", [48, 60, 72, 84, 60, 62, 62]),
        ("^C C c|C", [61, 61, 73, 60]),
        ("[^CE] C|^F [FA]", [61, 64, 61, 66, 66, 69]),
        ("%%propagate-accidentals octave\n^C C c", [61, 61, 72]),
        ("I:propagate-accidentals not\n^C C", [61, 60]),
        ("CF|[K:D]CF|\nK:F\nB [K:clef=bass] B", [60, 65, 61, 66, 70, 70]),
        ("[K:D exp _b ^f] BFC [K:E Phrygian ^g] FG [K:none] G", [70, 66, 60, 65, 68, 67]),
        ("[K:C# minor] DA [K:Bbm] G [K:HP] CFG", [63, 69, 66, 61, 66, 67]),
        ("[K:C transpose=-2] C [K:transpose=0 octave=1] C [K:C octave=0 treble-8] C", [58, 72, 48]),
        ("CHD ~E .F uG vA TB Lc", [60, 62, 64, 65, 67, 69, 71, 72]),
        ("+fermata+C +ff+D !accent!E !D.C.!F", [60, 62, 64, 65]),
        ("CD|!EF|!GA !\nB", [60, 62, 64, 65, 67, 69, 71]),
        ("I:linebreak !\nC!D!E", [60, 62, 64]),
        ('"Am7"C "^a bad face"D [r:add a G] E % F\nw: a b c\ns: !f!\nW:fade', [60, 62, 64]),
        ("C\\\n%%begintext\nbad\n\nface\n%%endtext\nD$E`F y2 G", [60, 62, 64, 65, 67]),
        ("CD|\nE:|\nG:|", [60, 62, 64, 67]),
        ("m: ~n2 = n/o/n\n~B2", [71, 72, 71]),
        ("C|\n\nA dance, bad and faded.", [60]),
    ],
)
def test_pitches(music, pitches):
    assert score(music).pitch.tolist() == pitches and not score(music).changes


@pytest.mark.parametrize(
    ("music", "notes"),
    [
        ("C/ C// C3/2 C/4", [(0, 60, 2), (2, 60, 1), (3, 60, 6), (9, 60, 1)]),
        ("C[L:1/8]D|\nL:1/16\nE", [(0, 60, 4), (4, 62, 2), (6, 64, 1)]),
        ("xC|Z2|[M:3/4]X|z/D", [(4, 60, 4), (38, 62, 4)]),
        ("C>(D|E)<F", [(0, 60, 6), (6, 62, 2), (8, 64, 2), (10, 65, 6)]),
        ('(C)>>"G"!p!D z>E', [(0, 60, 7), (7, 62, 1), (14, 64, 2)]),
        ("[CE]>[DF]", [(0, 60, 6), (0, 64, 6), (6, 62, 2), (6, 65, 2)]),
        ("C>|D", [(0, 60, 6), (6, 62, 2)]),
        ("C{g}>D", [(0, 60, 6), (6, 62, 2), (6, 79, 0.5)]),
        ("C{ga}D", [(0, 60, 4), (3, 79, 0.5), (3.5, 81, 0.5), (4, 62, 4)]),
        ("(3C3/2z3/2E3/2 F", [(0, 60, 4), (8, 64, 4), (12, 65, 4)]),
        ("(3:2:2C3D3/2 (2EF", [(0, 60, 8), (8, 62, 4), (12, 64, 6), (18, 65, 6)]),
        ("[M:6/8](5::1C5 [M:3/4](5::1D5", [(0, 60, 12), (12, 62, 8)]),
        ("[C2E2]3/2 [D2F]G", [(0, 60, 12), (0, 64, 12), (12, 62, 8), (12, 65, 8), (20, 67, 4)]),
        ("+CE+ [D\nF]", [(0, 60, 4), (0, 64, 4), (4, 62, 4), (4, 65, 4)]),
        ("^C2-|C C|", [(0, 61, 12), (12, 60, 4)]),
        ("C -C-D", [(0, 60, 8), (8, 62, 4)]),
        ("[C-E][CE]-|[CE]", [(0, 60, 12), (0, 64, 4), (4, 64, 8)]),
        ("cd&CD|e", [(0, 60, 4), (0, 72, 4), (4, 62, 4), (4, 74, 4), (8, 76, 4)]),
        ("z2|c2&E2&C|e", [(8, 60, 4), (8, 64, 8), (8, 72, 8), (16, 76, 4)]),
        ("V:S\nc2|\nV:B\nC2|\nV:S\nd2|\nV:B\nD2|", [(0, 60, 8), (0, 72, 8), (8, 62, 8), (8, 74, 8)]),
        ("[V:1][K:G][L:1/8]f[V:2]F[V:1]f", [(0, 65, 4), (0, 78, 2), (2, 78, 2)]),
        ("|:C|1D:|2E|]", [(0, 60, 4), (4, 62, 4), (8, 64, 4)]),
    ],
)
def test_times(music, notes):
    assert in_steps(score(music)) == notes


@pytest.mark.parametrize(("metre", "length"), [("M:2/4", 1), ("M:3/4", 2), ("M:C|", 2), ("M:none", 2), ("T:u", 2)])
def test_the_unit_follows_the_headers_metre(metre, length):
    assert in_steps(score("[M:6/8]C", f"{metre}\nK:C")) == [(0, 60, length)]


@pytest.mark.parametrize(
    ("music", "played"),
    [
        ("C|:D|E:|F", "CDEDEF"),
        ("C:|D:|", "CCDD"),
        ("C||D:|", "CDD"),
        ("|:C||D:|", "CDCD"),
        ("|:C::D:|:E:||:F:|", "CCDDEEFF"),
        ("|::C::|D", "CCCD"),
        ("|:C|1D:|2E||F|[1G:|\n[2A|]", "CDCEFGFA"),
        ("|:C[1,3D:|[2E:|[4F|]", "CDCECDCF"),
        ("|:C[1-2D|E:|[3F|]", "CDECDECF"),
        ("|:C|1D:|E", "CDCE"),
        ("|:C:|D!fine!|E!D.C.!|]", "CCDECD"),
        ("C|SD!dacoda!|E!D.S.!||OF|]", "CDEDF"),
        ("C!coda!|D!D.C.!||!coda!E|]", "CDCE"),
        ("V:1\nC|1D:|2E|\nV:2\nF|G|A|", "CDCEFGFA"),
    ],
)
def test_repeats(music, played):
    assert letters(music) == played


def test_parts_are_played_in_the_headers_order():
    assert letters("G|\nP:A\nC:|\nP:B\nD|", "P:(AB)2A\nL:1/4\nK:C") == "GCCDCCDCC"


def test_a_repeat_restores_the_tempo_and_ties_into_both_endings():
    played = score("|:C2-|1[Q:1/4=120]C2:|2C2|]", "M:2/4\nL:1/4\nQ:1/4=60\nK:C", repeats=True)
    assert in_steps(played) == [(0, 60, 16), (16, 60, 16)]
    assert played.tempos.tolist() == [[0, 1_000_000], [960, 500_000], [1920, 1_000_000]]


def test_a_transposed_voice_has_the_key_that_sounds():
    assert score("[V:a] D", "V:a transpose=-2\nK:D").key_signatures.tolist() == [[0, 0, 0]]


def test_an_upbeat_has_its_own_metre_also_when_it_is_repeated():
    for repeats in (False, True):
        assert score("G/|c2|c3/2:|", repeats=repeats).metres.tolist() == [[0, 1, 8], [240, 2, 4]]


def test_voices_keep_their_names_instruments_and_dynamics():
    header = 'M:6/8\nQ:3/8=40\nV:a name="Fife" octave=1\n%%MIDI program 72\nV:b clef=perc\nK:Em'
    band = score("[V:b] C\n[V:a] C !pp!D", header)
    assert band.names == ("Fife", "b") and band.tracks.tolist() == [[72, 0], [0, 1]]
    assert band.notes[:, 2:].tolist() == [[72, 90, 0], [74, 45, 0], [60, 90, 1]]
    assert [table.tolist() for table in (band.tempos, band.metres, band.key_signatures)] == [
        [[0, 1_000_000]],
        [[0, 6, 8]],
        [[0, 1, 1]],
    ]


@pytest.mark.parametrize(
    ("music", "pitches", "remark"),
    [
        ("C é D", [60, 62], "not ABC 2.1: 'é'"),
        ("[CE|D", [60, 64, 62], "not ABC 2.1: '['"),
        ("C|\n\nD|", [60, 62], "read on after an empty line"),
        ("C|\n\nSome play |ABc| in the last bar", [60], "passed over text with bar lines"),
    ],
)
def test_guesses_are_reported(music, pitches, remark):
    found = score(music)
    assert found.pitch.tolist() == pitches and remark in found.changes[0]


@pytest.mark.parametrize(
    ("header", "music"),
    [("", "C3000000"), ("", "C" + "9" * 5000), ("", "Z999999|C"), ("P:((A999)999)999\n", "P:A\nC")],
    ids=["note", "digits", "rest", "parts"],
)
def test_what_is_past_the_limit_is_refused(tmp_path, header, music):
    (tmp_path / "long.abc").write_text(f"X:1\n{header}K:C\n{music}|\n")
    for read in (read_music, read_scores):
        with pytest.raises(DataError, match="long.abc: .*max_piece_steps"):
            read(tmp_path, repeats=True, n_workers=0)


def test_the_limit_counts_repeats(tmp_path):
    (tmp_path / "a.abc").write_text("X:1\nL:1/1\nK:C\nCD:|\n")
    options = {"limits": Limits(max_piece_steps=40), "n_workers": 0}
    assert len(read_scores(tmp_path, **options)[0]) == 2
    with pytest.raises(DataError, match="with its repeats.*max_piece_steps=40"):
        read_scores(tmp_path, repeats=True, **options)


def test_a_book_shares_its_header_and_survives_mutated_tunes(tmp_path):
    rng, signs = np.random.default_rng(0), list('CDcz^_,/2301|:[]{}()<>-&!+"\n VK=')
    tunes = ["CD|", *("".join(rng.choice(signs, 30)) for _ in range(300))]
    (tmp_path / "book.abc").write_text("L:1/2\n\n" + "".join(f"X:1\nK:C\n{tune}\n\n" for tune in tunes))
    with quietly():
        items = read_scores(tmp_path, repeats=True, n_workers=0)
    assert in_steps(items[0]) == [(0, 60, 8), (8, 62, 8)] and len(items) + len(items.report.skipped) == 301
    assert not [reason for reason in reasons(items.report.skipped).values() if "could not be parsed" in reason]


@pytest.mark.skipif(not shutil.which("abc2midi"), reason="needs abc2midi, from Debian's abcmidi")
def test_a_sample_of_music21s_corpus_agrees_with_abc2midi(tmp_path):
    from benchmarks.abc_agreement import agree, corpus, kind_of, ours, theirs

    tunes = {name: tune for name, tune in islice(corpus(), 0, None, 150) if kind_of(tune) == "plain"}
    assert len(tunes) > 50
    assert [name for name, tune in tunes.items() if not agree(ours(tune), theirs(tune, tmp_path))] == []
