"""The original's outputs, and real data in each format."""

import json

import numpy as np
import pytest
import torch

from fastbunch.strokes import StrokeDataBunch, original_layout, read_strokes, stroke_learner
from helpers import quietly, reasons


@pytest.fixture
def data(reference_data):
    return reference_data / "strokes"


def test_canvas_conversion(data):
    expected, rows = json.loads((data / "canvas_golden.json").read_text()), np.load(data / "canvas_golden.npz")
    with quietly():
        items = read_strokes(data / "canvas")
    found = {item.source.rpartition("/")[2]: item for item in items}
    skipped = {name for name, facts in expected["files"].items() if facts is None}
    assert set(reasons(items.report.skipped)) == skipped - {"edge-unit_coordinates.json", "edge-one_char.json"}
    for name in set(expected["files"]) - skipped:
        assert found[name].text == expected["files"][name]["text"]
        scaled = found[name].offsets / [expected["std"], expected["std"], 1]
        np.testing.assert_allclose(scaled, rows[name.removesuffix(".json")], atol=1e-6)
    assert len(found["edge-unit_coordinates.json"]) == len(found["edge-no_final_pen_up.json"])


def test_batches(data):
    golden = np.load(data / "lines" / "batch_golden.npz")
    options = {"vocab": str(golden["vocab"]), "std": golden["std"], "max_len": 400, "cut": "proportional"}
    with quietly():
        dls = StrokeDataBunch.from_source([data / "lines", data / "canvas"], valid_pct=0, device="cpu", **options)
        lost = ("edge-unit_coordinates.json", "edge-one_char.json")  # By the original
        items = dls.train.items[[not source.endswith(lost) for source in dls.train.items.sources]]
        _, _, c_mask, _, mask = dls.test_dl(items, bs=200).one_batch()
        batch = dls.test_dl(items[golden["idx"]]).one_batch()
    assert len(items) == len(dls.train.items) - 2
    assert list(reasons(dls.report.skipped)) == ["edge-non_ascii.json"]
    assert mask.sum(1).tolist() == golden["lengths"].tolist()
    assert c_mask.sum(1).tolist() == golden["text_lengths"].tolist()
    for name, tensor in zip(["x", "y", "mask", "c", "c_mask"], original_layout(batch), strict=True):
        torch.testing.assert_close(tensor, torch.tensor(golden[name]), atol=1e-6, rtol=1e-6)


def test_the_statistics_of_all_lines_are_the_originals(data):
    golden = np.load(data / "lines" / "batch_golden.npz")
    dls = StrokeDataBunch.from_source(data / "lines" / "strokes.npy", review=False, valid_pct=0)
    assert dls.vocab == golden["vocab"] and dls.std == pytest.approx(golden["std"], rel=1e-6)


def test_every_format_in_one_call(data):
    counts = {"iam_layout": 7, "inkml": 2, "sketchrnn_omniglot.npz": 380, "omniglot_latin.ndjson": 520}
    items = read_strokes([data / name for name in [*counts, "quickdraw_raw.ndjson"]])
    texts = {name: [item.text for item in items if name in item.source] for name in [*counts, "quickdraw"]}
    assert {name: len(texts[name]) for name in counts} == counts
    assert texts["iam_layout"][2:4] == ["what little other", "joy when their"] and texts["inkml"] == ["$a b x$", "xyz"]
    assert set(texts["quickdraw"]) == {"cat", "fish", "house"}


def test_it_learns_real_letters(data):
    torch.manual_seed(0)
    learn = stroke_learner(StrokeDataBunch.from_source(data / "omniglot_latin.ndjson", bs=16, device="cpu"))
    assert len(set(learn.dls.valid.items.writers)) == 2
    with learn.no_bar(), learn.no_logging():
        before = learn.validate()[0]
        learn.fit_one_cycle(1)
    assert learn.final_record[1] < before - 1
