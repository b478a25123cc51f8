"""What c5ce270 exported with other options, tokenizers and learners, and a run that it began with its defaults."""

import json
import shutil

import pytest
from fastai.learner import load_learner

from fastbunch import CheckpointCallback
from fastbunch.cli import main
from fastbunch.qa import QADataBunch, QAModel, qa_learner, read_qa
from qa.making import bunch, coqa, rows_of, squad, tokenizer, write_json
from release import STORED, Steps, figures

FOLDER = STORED / "c5ce270-more" / "qa"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("name", ["wordpiece", "default_stride", "stock", "transformed"])
def test_an_export_gives_the_rows_and_figures_that_it_gave(name):
    learn, items, expected = load_learner(FOLDER / f"{name}.pkl"), read_qa(coqa()), EXPECTED[name]
    assert json.loads(json.dumps(rows_of(learn.dls.test_dl(items)))) == expected["rows"]
    assert figures(learn, items) == pytest.approx(expected["figures"], rel=1e-3)
    if name != "stock":
        assert [answer.text for answer in learn.answer_all(items)] == expected["answers"]


def test_a_run_keeps_the_default_stride_that_it_began_with(tmp_path):
    shutil.copy(FOLDER / "narrow_stride.pt", tmp_path / "checkpoint.pt")
    items = read_qa([squad(range(3)), coqa()])
    dls, steps = bunch(items, max_length=150, stride=None), Steps()
    learn = qa_learner(dls, QAModel.untrained(len(dls.tokenizer), max_length=150, width=16, depth=1, kinds=True))
    assert dls.stride == 50
    with learn.no_bar():
        learn.fit_one_cycle(2, cbs=[CheckpointCallback(tmp_path), steps])
    assert 0 < steps.taken < 2 * len(dls.train)
    assert figures(learn, items) == pytest.approx(EXPECTED["narrow_stride"], rel=1e-3)


def test_a_run_keeps_the_default_batch_size_that_it_began_with(tmp_path):
    shutil.copy(FOLDER / "large_batches.pt", tmp_path / "checkpoint.pt")
    items, steps = read_qa(squad(range(110))), Steps()
    dls = QADataBunch.from_source(items, tokenizer=tokenizer(), max_length=64, stride=16)
    learn = qa_learner(dls, QAModel.untrained(len(dls.tokenizer), max_length=64, width=16, depth=1, kinds=True))
    with learn.no_bar():
        learn.fit_one_cycle(2, cbs=[CheckpointCallback(tmp_path), steps])
    assert 0 < steps.taken < 2 * len(dls.train)
    assert figures(learn, items) == pytest.approx(EXPECTED["large_batches"], rel=1e-3)


def test_a_run_of_the_command_line_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    shutil.copy(FOLDER / "command.pt", tmp_path / "run" / "checkpoint.pt")
    write_json(tmp_path / "data.json", squad(range(20)))
    assert main(["train", "qa", "data.json", "--out", "run", "--width", "16", "--depth", "1", "--resume"]) == 0
    assert figures(load_learner("run/model.pkl"), read_qa("data.json")) == pytest.approx(EXPECTED["command"], rel=1e-3)
