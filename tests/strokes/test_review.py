"""The review list."""

import json
import shutil

import numpy as np
import pytest

from fastbunch import DataError, DataWarning
from fastbunch.strokes import StrokeDataBunch, read_strokes, reject_strokes
from strokes.making import canvas, drawing, line, word, write_json, write_lines


def texts(source, **options):
    return [item.text for item in read_strokes(source, n_workers=0, **options)]


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = write_lines(tmp_path / "project", ["one", "two"])
    for text in ("at", "be"):
        write_json(root / "collected" / f"{text}.json", canvas(text))
    monkeypatch.chdir(root)
    return root


def review(root, ids):
    return write_json(root / "rejected_review.json", ids)


@pytest.mark.parametrize("listed", ["collected", "collected/", "./collected", "{root}/collected", "D:\\old\\collected"])
def test_the_spelling_of_the_folder_does_not_matter(root, listed):
    review(root, [f"{listed.format(root=root)}:at.json", "iam:0"])
    (root.parent / "link").symlink_to(root / "collected")
    for given in ("collected", "collected/", "./collected", root / "collected", "../link"):
        assert texts(["strokes.npy", given]) == ["two", "be"]
    assert texts("collected") == ["be"] and texts(root) == ["be", "two"]


def test_a_folder_of_the_same_name_is_another_folder(root):
    shutil.copytree(root / "collected", root / "friend" / "collected")
    review(root, ["collected:at.json"])
    assert texts(["collected", "friend"]) == ["be", "at", "be"]


@pytest.mark.parametrize("content", ["", " \n", "[]", "\ufeff[]"])
def test_a_blank_list_rejects_nothing(root, content):
    (root / "rejected_review.json").write_bytes(content.encode())
    assert len(texts(root)) == len(texts(root, review="absent.json")) == 4


def test_a_list_can_be_named_or_ignored(root):
    review(root, ["iam:0"])
    assert texts("strokes.npy", review=False) == ["one", "two"]
    assert texts("strokes.npy", review=write_json(root / "mine.json", ["iam:1"])) == ["one"]


@pytest.mark.parametrize(
    ("ids", "reason"),
    [
        (["iam:2"], "'iam:2' is stale"),
        (["collected:gone.json"], "is stale"),
        (["colected:at.json"], "is stale"),
        (["at.json"], "is stale"),
        ([1], "not a string"),
        ({"iam:0": True}, "must be a JSON list"),
    ],
)
def test_what_cannot_be_applied_is_reported(root, ids, reason):
    path = review(root, ids)
    with pytest.warns(DataWarning, match=reason):
        items = read_strokes(root, n_workers=0)
    assert len(items) == 4 and [entry.source for entry in items.report.skipped] == [str(path)]
    with pytest.raises(DataError, match=reason):
        texts(root, errors="raise")


def test_rejected_lines_shape_nothing_and_raise_nothing(tmp_path):
    good = line("ab")
    write_lines(tmp_path, ["ab", "ab", "ab", "a§"], [good, good * [1, 999, 1], good * [1, np.nan, 1], good])
    review(tmp_path, ["iam:1", "iam:2", "iam:3"])
    dls = StrokeDataBunch.from_source(tmp_path, valid_pct=0, errors="raise")
    assert dls.vocab == "ab" and dls.std == pytest.approx(good[:, 1:].std()) and len(dls.train.items.rejected) == 3


def test_rejecting_items_of_every_kind(root):
    (root / "d.ndjson").write_text(f"{json.dumps(drawing('x'))}\n{json.dumps(drawing('y'))}")
    write_json(root / "collected" / "10:30.json", canvas("ten"))
    items = read_strokes(root, n_workers=0)
    unwanted = items[[item.text in ("ten", "y", "two") for item in items]]
    assert reject_strokes(unwanted, root) == ["collected:10:30.json", ".:d.ndjson#2", "iam:1"]
    assert reject_strokes(unwanted[0], root) == []
    assert texts(shutil.copytree(root, root.with_name("moved"))) == ["at", "be", "x", "one"]
    reject_strokes(items, root)
    with pytest.raises(DataError, match="every sample is rejected"):
        texts(root)


def test_rejecting_never_harms_the_list(root):
    path = review(root, {"my": "notes"})
    with pytest.raises(DataError, match="rejected_review.json: a review list must be"):
        reject_strokes("collected/at.json", path)
    assert json.loads(path.read_text()) == {"my": "notes"}
    with pytest.raises(DataError, match="not from a file"):
        reject_strokes(word("ab"), root / "other.json")
