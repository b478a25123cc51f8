"""What c5ce270 stored with other options than those of test_stored.py. `earlier.py` wrote the files."""

import json
import shutil
from pathlib import Path

import pytest
from fastai.learner import load_learner

from fastbunch import CheckpointCallback
from fastbunch.cli import main
from fastbunch.text import MaskTokens
from release import STORED, Steps
from text.earlier import RUNS, TEXT, TRAIN, Stop, figures, weights, write_corpus

FOLDER = STORED / "c5ce270-more" / "text"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def run_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()


@pytest.mark.parametrize("name", ["isolated", "stock"])
def test_an_export_predicts_as_it_did(name):
    assert figures(load_learner(FOLDER / f"{name}.pkl")) == pytest.approx(EXPECTED[name], rel=1e-4)


def test_the_transforms_of_a_stock_dataset_keep_their_options():
    pipeline = load_learner(FOLDER / "transforms.pkl").dls.valid_ds.tls[0].tfms
    masker, stacked = pipeline.fs[-1], pipeline(TEXT)
    assert type(masker) is MaskTokens and (masker.masking_prob, masker.mask_share) == (1, 0.9)
    assert (stacked[1, 1:-1] != -100).all() and pipeline.decode(stacked).text == TEXT


@pytest.mark.parametrize("stops_again", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_end(name, stops_again):
    shutil.copy(FOLDER / f"{name}.pt", "run/checkpoint.pt")
    if stops_again:
        with pytest.raises(KeyboardInterrupt):
            RUNS[name]([CheckpointCallback("run", every_steps=1), Stop(4)])
    learn = RUNS[name]([CheckpointCallback("run"), steps := Steps()])
    assert steps.taken and weights(learn) == pytest.approx(EXPECTED[name], rel=1e-4, abs=1e-4)


def test_the_command_line_resumes_under_the_defaults_that_it_had():
    write_corpus()
    shutil.copy(FOLDER / "command.pt", "run/checkpoint.pt")
    assert main([*TRAIN, "--resume"]) == 0
    assert weights(load_learner("run/model.pkl")) == pytest.approx(EXPECTED["command"], rel=1e-4, abs=1e-4)
