"""Every format, and what goes wrong with each."""

import json
import os
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastbunch import DataError
from fastbunch.strokes import StrokeItem, StrokeItemList, read_strokes
from helpers import quietly, reasons
from strokes.making import canvas, drawing, inkml, line, objects, word, write_iam, write_json, write_lines


def read(source, **options):
    with quietly():
        return read_strokes(source, n_workers=0, **options)


def texts(items):
    return [item.text for item in items]


def test_all_formats_mix_and_agree(tmp_path):
    write_json(tmp_path / "a" / "sample.json", canvas("bell", writer="me"))
    write_iam(tmp_path / "b", "a01-000u", ["bell", "to be"])
    write_lines(tmp_path / "c", [" one ", "two"])
    (tmp_path / "d.ndjson").write_text(json.dumps(drawing("cat", writer=0)) + "\n\n")
    (tmp_path / "e.inkml").write_text(
        inkml(",".join(f"{x} {y}" for x, y in zip(*s, strict=True)) for s in drawing("cat")["drawing"])
    )
    np.savez(tmp_path / "fox.full.npz", train=objects([np.int16(word("cat").offsets * [1, -1, 1])]), test=objects([]))
    items = read_strokes(tmp_path)
    assert texts(items) == ["bell", "bell", "to be", " one ", "two", "cat", "x", "fox"]
    assert items.writers == ["me", "a01-000u", "a01-000u", "", "", "0", "", ""]
    np.testing.assert_allclose(items[0].offsets, items[1].offsets, atol=1e-5)
    np.testing.assert_allclose(items[5].offsets, items[7].offsets, atol=1e-5)
    assert items[4] == word("two")
    assert list(read([tmp_path / "a", drawing("cat"), word("two")])) == list(items[[0, 5, 4]])


def test_normalize_off_keeps_the_devices_points():
    for sample in (canvas("bell", unit=1), drawing("bell")):
        offsets = read(sample, normalize=False)[0].offsets
        unit = 3 if "word" in sample else 1
        assert np.array_equal(offsets, word("bell").offsets * [unit, unit, 1])


@given(st.floats(-6, 6), st.integers(0, 99))
def test_the_unit_changes_nothing(power, seed):
    usual, scaled = read([canvas("hello", 1, seed), canvas("hello", 10**power, seed)])
    np.testing.assert_allclose(usual.offsets, scaled.offsets, atol=1e-5)


def test_a_new_file_is_picked_up_and_the_folder_may_be_oddly_named(tmp_path):
    folder = tmp_path / "c[1]"
    write_json(folder / "b.json", canvas("be"))
    assert texts(read(folder)) == texts(read(str(folder))) == ["be"]
    write_json(folder / "a.json", canvas("at"))
    write_json(folder / "old" / "c.json", canvas("cut"))
    assert texts(read(folder)) == ["at", "be", "cut"] and texts(read(folder, recurse=False)) == ["at", "be"]


def test_an_edited_transcript_is_read_again(tmp_path):
    write_lines(tmp_path, ["one"])
    transcript = write_iam(tmp_path, "a01-000", ["two"])
    sources = [tmp_path / "strokes.npy", tmp_path / "lineStrokes"]
    assert texts(read(sources)) == ["one", "two"]
    (tmp_path / "sentences.txt").write_text("ONE")
    assert texts(read(sources)) == ["ONE", "two"]
    transcript.write_text("CSR:\nTWO")
    assert texts(read(sources)) == ["ONE", "TWO"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n\r\n", ""])
def test_transcripts_as_editors_save_them(tmp_path, encoding, end):
    write_lines(tmp_path, ["ne", "be"])
    (tmp_path / "sentences.txt").write_bytes(f"né\r\nbe{end}".encode(encoding))
    items = read(tmp_path)
    assert texts(items) == ["né", "be"] and not items.report


def test_files_as_people_rename_and_reformat_them(tmp_path):
    write_lines(tmp_path, ["one"])
    (tmp_path / "sentences.txt").rename(tmp_path / "Sentences.TXT")
    (tmp_path / "array.ndjson").write_text(json.dumps([drawing("a"), drawing("b")], indent=2))
    assert texts(read_strokes(tmp_path, n_workers=0)) == ["a", "b", "one"]


def test_the_encoding_option(tmp_path):
    write_lines(tmp_path, ["da"])
    (tmp_path / "sentences.txt").write_bytes("да".encode("koi8-r"))
    assert texts(read(tmp_path, encoding="koi8-r")) == ["да"]
    with pytest.raises(DataError, match="sentences.txt: line 1: the byte 0xc4 is not UTF-8.*encoding="):
        read(tmp_path)
    with pytest.raises(DataError, match="sentences.txt: replaced 2 damaged"):
        read(tmp_path, encoding="utf-8", errors="raise")
    with pytest.raises(ValueError, match="no encoding called 'utf-9'"):
        read(tmp_path, encoding="utf-9")


def test_decomposed_accents_are_composed():
    assert texts(read(canvas("ne", text=unicodedata.normalize("NFD", "né")))) == ["né"]


def test_only_line_breaks_end_a_transcript(tmp_path):
    odd = ["a\x0cb", "c\x85d", "e\u2028f"]
    assert texts(read(write_lines(tmp_path, odd, [line("ab")] * 3))) == odd
    with pytest.raises(DataError, match="2 lines of ink, but sentences.txt has 3"):
        read(write_lines(tmp_path, odd, [line("ab")] * 2))
    (tmp_path / "sentences.txt").unlink()
    with pytest.raises(DataError, match="sentences.txt: no such file"):
        read(tmp_path)


def test_a_pickled_payload_does_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_lines(tmp_path, ["ab"], [Payload()])
    np.savez(tmp_path / "cat.npz", train=objects([Payload()]))
    items = read([tmp_path, word("ok")])
    assert [entry.reason.endswith("only arrays are loaded") for entry in items.report.skipped] == [True, True]
    assert not (tmp_path / "ran").exists()


def test_columns_in_the_other_order_are_detected(tmp_path):
    items = read(write_lines(tmp_path, ["one", "two"], [word("one").offsets, word("two").offsets]))
    assert list(items) == [word("one"), word("two")]
    assert "(dx, dy, pen_up), not" in reasons(items.report.repaired)["strokes.npy"]


def test_a_bad_line_costs_only_itself(tmp_path):
    good = line("ab")
    lines = [good, good[:0], good, good * [1, np.nan, 1], good * 27, good[:, :2]]
    items = read(write_lines(tmp_path, ["ab", "ab", " ", "ab", "ab", "ab"], lines))
    assert len(items) == 1 and list(reasons(items.report.skipped).items()) == [
        ("strokes.npy#1", "there is no ink"),
        ("strokes.npy#2", "the text is empty"),
        ("strokes.npy#3", "point 0 has a missing or infinite coordinate"),
        ("strokes.npy#4", "pen_up must be 0 or 1"),
        ("strokes.npy#5", f"the points have shape ({len(good)}, 2), not (n, 3)"),
    ]


def points(*pairs, **keys):
    return [{"x": x, "y": y, "pen_up": 0, **keys} for x, y in pairs]


BAD_FILES = [
    ("json", '{"text": "hi", "points": [', "not valid JSON"),
    ("json", "[1, 2]", "not handwriting"),
    ("json", {"points": points((0, 0), (9, 9))}, "there is no text"),
    ("json", {"text": 7, "points": points((0, 0), (9, 9))}, "must be a string"),
    ("json", {"text": "hi", "points": []}, "there is no ink"),
    ("json", {"text": "hi", "points": [0, 0, 1]}, "list of objects"),
    ("json", {"text": "hi", "points": [[0, 0, 17], [9, 9, 18]]}, "the pen's state"),
    ("json", {"text": "hi", "strokes": [[0, 0]]}, "a list of (x, y) points"),
    ("json", {"text": "hi", "points": [{"x": 0, "y": 0}]}, "no point has a pen_up"),
    ("json", {"text": "hi", "points": points((0, 0), (None, 9))}, "point 1 has a missing"),
    ("json", {"text": "hi", "points": points((0, 0), ("far", 9))}, "not a number"),
    ("json", {"text": "hi", "points": points((0, 0), (9, 9), pen_up=2)}, "pen_up must be"),
    ("json", {"text": "hi", "points": points((0, 0))}, "2 points"),
    ("json", {"text": "hi", "points": points((0, 0), (900, 9))}, "too flat"),
    ("json", {"text": "a long text", "points": points((0, 0), (0, 9))}, "too little ink"),
    ("ndjson", {"word": "a", "drawing": [[[0, 1], [0]]]}, "equal lengths"),
    ("ndjson", "\n", "holds no ink"),
    ("inkml", inkml(["0 0, 1 1"], head=""), "there is no text"),
    ("inkml", inkml(["0 0, 1"]), "only one coordinate"),
    ("inkml", "<ink>", "not valid XML"),
    ("xml", "<html/>", "neither InkML nor IAM-OnDB"),
    ("xml", "<a><StrokeSet/></a>", "FORM-NUMBER"),
    ("npy", "text", "not a NumPy array file"),
    ("svg", "<svg/>", "not one of"),
]


@pytest.mark.parametrize(("suffix", "content", "reason"), BAD_FILES, ids=[each[2] for each in BAD_FILES])
def test_a_bad_file_is_named_with_its_cause(tmp_path, suffix, content, reason):
    path = tmp_path / f"bad.{suffix}"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    (entry,) = read([path, word("ok")]).report.skipped
    assert entry.source.startswith(str(path)) and reason in entry.reason


def test_a_bad_record_costs_only_itself(tmp_path):
    (tmp_path / "a.ndjson").write_text(f"{json.dumps(drawing('a'))}\n{{\n{json.dumps(drawing('b'))}")
    write_json(tmp_path / "b.json", [canvas("cd"), {}])
    items = read(tmp_path)
    assert texts(items) == ["a", "b", "cd"] and list(reasons(items.report.skipped)) == ["a.ndjson#2", "b.json#1"]


@pytest.mark.parametrize(
    ("traces", "channels", "n_repairs"),
    [
        (["0 0, 3 4,"], "", 0),
        (["0 0 7, 3e-3 4e-3 8"], "XYT", 0),
        (["7 0 0, 8 4 3"], "TYX", 0),
        (["5 5, '3'4", ""], "XY", 0),
        (["0 0, 3 4"], "XYF", 1),
    ],
)
def test_inkml_channels(tmp_path, traces, channels, n_repairs):
    head = '<traceGroup><annotation type="truth">part</annotation></traceGroup><annotation type="label">x</annotation>'
    (tmp_path / "x.inkml").write_text(inkml(traces, head, channels))
    items = read(tmp_path)
    assert texts(items) == ["x"] and len(items.report.repaired) == n_repairs
    np.testing.assert_allclose(items[0].offsets[:, :2].sum(0), [0.75 * 17.4, -17.4], rtol=1e-5)


@pytest.mark.parametrize(("declared", "saved"), [("koi8-r", "koi8-r"), ("ISO-8859-1", "utf-8"), ("UTF-8", "utf-16")])
def test_xml_encodings(tmp_path, declared, saved):
    document = inkml(["0 0, 1 1"], '<annotation type="truth">д</annotation>')
    (tmp_path / "x.inkml").write_bytes(f'<?xml version="1.0" encoding="{declared}"?>{document}'.encode(saved))
    assert texts(read(tmp_path)) == ["д"]


def test_a_dot_and_a_dash_are_valid_figures():
    items = read_strokes([{"word": ".", "drawing": [[[4], [4]]]}, {"word": "-", "drawing": [[[0, 0.1], [4, 4]]]}])
    assert items.lengths.tolist() == [1, 10]


def test_iam_lines_find_their_own_text(tmp_path):
    write_iam(tmp_path, "a01-000", ["one", "two", "three"]).write_text("CSR:\none\ntwo")
    write_iam(tmp_path, "a01-000u", ["four"])
    write_iam(tmp_path, "a01-000x", ["five"]).unlink()
    (tmp_path / "lineStrokes/a01/a01-000/a01-000-01.xml").unlink()
    for kind in ("lineStrokes", "ascii"):
        (tmp_path / f"{kind}-all").mkdir()
        (tmp_path / kind).rename(tmp_path / f"{kind}-all" / kind)
    items = read(tmp_path)
    found = reasons(items.report.skipped)
    assert texts(items) == ["two", "four"] and "transcript has 2" in found["a01-000-03.xml"]
    assert "a01-000x.txt: no such file" in found["a01-000x-01.xml"]


def test_a_saved_list_keeps_text_and_writers(tmp_path):
    items = read(StrokeItem(word("ab").offsets, "𝑥\0é", writer="me"))
    items.save(tmp_path / "items.npz")
    loaded = StrokeItemList.load(tmp_path / "items.npz")
    assert (texts(loaded), loaded.writers) == (["𝑥\0é"], ["me"])


def test_spaces_around_a_canvas_text_are_no_part_of_it():
    plain, spaced = (read_strokes(canvas("be", text=text))[0] for text in ("be", " be "))
    assert plain == spaced
