"""Humdrum's kern, rule by rule. `;` stands for a line end and `,` for a tab, and times are in sixteenths."""

import pytest

from fastbunch import DataError
from fastbunch.music.formats.kern import parse_kern, split_kern
from fastbunch.music.readers import read_scores
from music.making import in_steps


def score(lines, head="**kern", **options):
    text = f"{head};{lines};{head.replace('**kern', '*-').replace('**dynam', '*-').replace('**text', '*-')}"
    rows = [row if row.startswith("*>") else row.replace(",", "\t") for row in text.split(";")]
    (piece,) = split_kern("\n".join(rows))
    return parse_kern(piece, **options)


def test_pitches():
    found = score("*k[f#];4CC;4C;4c;4cc;4f;4f#;4B--;(4e-'/L;4ddr;4gnT")
    assert found.pitch.tolist() == [36, 48, 60, 72, 65, 66, 57, 63, 67] and not found.changes


@pytest.mark.parametrize(
    ("lines", "notes"),
    [
        pytest.param("4..c;16d;0e;00f", [(0, 60, 7), (7, 62, 1), (8, 64, 32), (40, 65, 64)], id="dots and breves"),
        pytest.param("10%3.c;10%3d;2.e", [(0, 60, 7.2), (7.2, 62, 4.8), (12, 64, 12)], id="dotted ratio"),
        pytest.param("4c e 2g;4d", [(0, 60, 4), (0, 64, 4), (0, 67, 8), (4, 62, 4)], id="chord"),
        pytest.param("[4c 4e;=2;4c_ 4e;4c]", [(0, 60, 12), (0, 64, 4), (4, 64, 4)], id="ties"),
        pytest.param("4c;8eq;fq;4d", [(0, 60, 4), (3, 64, 0.5), (3.5, 65, 0.5), (4, 62, 4)], id="grace notes"),
        pytest.param(
            "*^;*,*^;4C,4e,4g;4D,4f,4a;*v,*v,*v;2c",
            [(0, 48, 4), (0, 64, 4), (0, 67, 4), (4, 50, 4), (4, 65, 4), (4, 69, 4), (8, 60, 8)],
            id="nested splits",
        ),
        pytest.param(
            "*^;2C,4e;*,*^;.,4f,4a;*,*v,*v;*v,*v;4c",
            [(0, 48, 8), (0, 64, 4), (4, 65, 4), (4, 69, 4), (8, 60, 4)],
            id="a split under a held note",
        ),
    ],
)
def test_times(lines, notes):
    found = score(lines)
    assert in_steps(found) == notes and not found.changes


def test_staves_keep_their_notes_when_spines_are_exchanged_added_and_ended():
    found = score("4C,4c;*x,*x;4d,4D;*+,*;*,**kern,*;4e,4g,4E;*,*-,*;4f,4F", "**kern,**kern")
    assert [found.pitch[found.track == n].tolist() for n in range(3)] == [[67], [60, 62, 64, 65], [48, 50, 52, 53]]
    assert found.time[0] == 960


ENDINGS = "*>A;=1-;2c;=2;*>A1;2d;=3:|!;*>A2;2e;=="


@pytest.mark.parametrize(
    ("lines", "played"),
    [
        pytest.param(f"*>[A,A1,A,A2];*>norep[A,A2];{ENDINGS}", "CDCE", id="list"),
        pytest.param(f"*>[A,A2,A,A1,A1];{ENDINGS}", "CECDD", id="the list wins"),
        pytest.param(ENDINGS, "CDCE", id="labels alone"),
        pytest.param("*>[A,A];2f;*>A;2c", "FCC", id="before the first section"),
        pytest.param("2c;=2!|:;2d;=3:|!|:;2e;=4:|!;2f", "CDDEEF", id="signs"),
    ],
)
def test_repeats(lines, played):
    assert "".join("C.D.EF"[pitch - 60] for pitch in score(lines, repeats=True).pitch) == played
    assert len(score(lines).notes) == len(set(played))


def test_instruments_dynamics_and_marks():
    lines = '*Icello,*,*Iflt,*,*;*,*,*I"Solo,*,*;*M3/4,*,*M3/4,*,*;*MM60,*,*MM60,*,*;*k[b-],*,*k[b-],*,*;*d:,*,*d:,*,*'
    lines += ";4C,p,4c,ff,a;=1,=1,=1,=1,=1;*ped,*,*,*,*;2.D,.,2.d,mp <,4b;*Xped,*,*,*,*"
    found = score(lines, "**kern,**dynam,**kern,**dynam,**text")
    assert found.names == ("Solo", "Violoncello") and found.program.tolist() == [73, 73, 42, 42]
    assert found.velocity.tolist() == [120, 75, 60, 60] and found.pedals.tolist() == [[480, 1440, 1]]
    assert found.tempos.tolist() == [[0, 1_000_000]] and found.key_signatures.tolist() == [[0, -1, 1]]
    assert found.metres.tolist() == [[0, 1, 4], [480, 3, 4]]


@pytest.mark.parametrize(
    ("lines", "change", "notes"),
    [
        ("4c,4r;4?,4r;4d,4r", "such as '4?'", [(0, 60, 4), (8, 62, 4)]),
        ("4c,2e;4d,4f", "do not add up", [(0, 60, 4), (0, 64, 8), (4, 62, 4), (4, 65, 4)]),
    ],
)
def test_faults_are_reported(lines, change, notes):
    found = score(lines, "**kern,**kern")
    assert change in found.changes[0] and in_steps(found) == notes


@pytest.mark.parametrize(("lines", "reason"), [("4c,4e", "one token for each"), ("0" * 99 + "c", "max_piece_steps")])
def test_bad_scores(lines, reason):
    with pytest.raises(DataError, match=reason):
        score(lines)


def test_each_piece_of_a_file_is_an_item(tmp_path):
    (tmp_path / "a.krn").write_text("**kern\n4c\n*-\n!!!!SEGMENT: b\n**kern\t**kern\n4d\t4f\n*-\t*-\n")
    assert [item.pitch.tolist() for item in read_scores(tmp_path, n_workers=0)] == [[60], [65, 62]]


@pytest.mark.parametrize("name", ["chopin/mazurka06-2.krn", "beethoven/opus18no1/movement3.krn"])
def test_real_scores_agree_with_verovio(name):
    pytest.importorskip("verovio")
    from benchmarks.kern_agreement import corpus, n_agreeing, ours, plain, theirs

    text = plain(next(text for found, text in corpus() if found == name))
    for repeats in (False, True):
        first, second = ours(text, repeats), theirs(text, repeats)
        assert n_agreeing(first, second) == len(first) == len(second) > 700
