"""What c5ce270 stored under other options than those of `test_stored.py`."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
from fastai.learner import load_learner

from fastbunch import CheckpointCallback
from fastbunch.cli import main
from fastbunch.music import MusicDataBunch
from helpers import ROOT, quietly
from music.earlier_runs import COMMAND, EXPORTS, RUNS, final_losses, last_losses, prediction, tiny, write_band
from release import Steps

STORED = ROOT / "tests" / "stored" / "c5ce270-more" / "music"
EXPECTED = json.loads((STORED / "expected.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_predicts_as_it_did_also_when_it_is_exported_again(name):
    learn = load_learner(STORED / f"{name}.pkl")
    assert prediction(name, learn) == pytest.approx(EXPECTED["exports"][name], rel=1e-3)
    learn.export("again.pkl")
    assert prediction(name, load_learner("again.pkl")) == prediction(name, learn)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_ends_as_it_would_have_also_after_a_second_resume(name):
    shutil.copy(STORED / f"{name}.pt", "run/checkpoint.pt")
    with quietly():
        losses = final_losses(name, [CheckpointCallback("run", every_steps=2), steps := Steps()])
        assert losses == pytest.approx(EXPECTED["runs"][name], rel=1e-5) and steps.taken
        if name != "fine_tune":  # Whose last checkpoints are of its second fit
            shutil.move("run/checkpoint.previous.pt", "run/checkpoint.pt")
            assert final_losses(name, CheckpointCallback("run")) == pytest.approx(losses, rel=1e-5)


def test_the_command_line_goes_on_with_the_312_ids_of_a_band():
    write_band()
    Path("run/checkpoint.pt").write_bytes(lzma.decompress((STORED / "command.pt.xz").read_bytes()))
    for _ in range(2):
        with quietly():
            assert main([*COMMAND, "--resume"]) == 0
        assert last_losses() == pytest.approx(EXPECTED["command"], rel=1e-4)


def test_a_program_is_told_how_to_go_on_with_them():
    write_band()
    Path("run/checkpoint.pt").write_bytes(lzma.decompress((STORED / "command.pt.xz").read_bytes()))
    with pytest.raises(ValueError, match='add tokenizer="musicautobot"'):
        tiny(MusicDataBunch.from_source("band")).fit(1, cbs=CheckpointCallback("run"))
