"""Exports and a run that c5ce270 made with other options, from `demo_items(48, letters="ab")` and synthetic words."""

import json
import shutil

import numpy as np
import pytest
import torch
from fastai.learner import load_learner

from fastbunch import CheckpointCallback
from fastbunch.strokes import StrokeCTC, StrokeDataBunch, demo_items, recognition_learner
from helpers import quietly
from release import STORED, Steps

FOLDER = STORED / "c5ce270-more" / "strokes"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("name", ["writer", "reader", "stock", "classifier"])
def test_an_export_predicts_as_it_did(name):
    learn, expected, items = load_learner(FOLDER / f"{name}.pkl"), EXPECTED[name], demo_items(3, letters="ab")
    with quietly():
        loader = learn.dls.test_dl(items, with_labels=True)
    assert [part.float().abs().sum() for part in loader.one_batch()] == pytest.approx(expected["batch"], rel=1e-4)
    if name == "classifier":
        assert list(learn.dls.vocab) == expected["vocab"]
        return
    with learn.no_bar():
        assert learn.validate(dl=loader)[0] == pytest.approx(expected["loss"], rel=1e-3)
    if name == "writer":
        np.testing.assert_allclose(learn.write("ab", seed=0).offsets, expected["written"], atol=2e-3)
    if name == "reader":
        assert learn.read(items) == expected["read"]


@pytest.mark.filterwarnings("ignore:.*relatives")
def test_a_run_gets_back_its_batch_size_its_split_and_its_validation_items(tmp_path):
    shutil.copy(FOLDER / "reader-run.pt", tmp_path / "checkpoint.pt")
    vocab = torch.load(tmp_path / "checkpoint.pt")["facts"]["encoder.vocab"].strip("'")  # Another split has others
    torch.manual_seed(0)
    with quietly():
        dls = StrokeDataBunch.from_source(
            FOLDER / "words.json", target="text", valid_pct=0.2, vocab=vocab, device="cpu"
        )
        learn, steps = recognition_learner(dls, StrokeCTC(dls.vocab, width=8, depth=1)), Steps()
        with learn.no_bar(), learn.no_logging():
            learn.fit(3, cbs=[CheckpointCallback(tmp_path, every_steps=2), steps])
    assert 0 < steps.taken < 3 and list(learn.final_record) == pytest.approx(EXPECTED["reader-run"], rel=1e-3)
