"""No command replaces a result, and a failed write changes nothing."""

import os
import signal
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.learner import load_learner

from core.line import line_learner
from fastbunch import CheckpointCallback
from fastbunch.cli import main
from fastbunch.core.train.results import RunFolder
from fastbunch.core.train.run import Run
from fastbunch.text import read_text
from text.making import document

TRAIN = "train text . --steps 3 --width 16 --depth 1 --vocab-size 280 --bs 2 --block-size 16".split()


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("\n\n".join(document(number) for number in range(12)))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("."))
    parts = {path.relative_to(folder): path for path in files}
    return {name: path.read_bytes() for name, path in parts.items() if not name.parts[0].startswith(("earl", "unfin"))}


def test_earlier_runs_are_kept_whole_and_are_not_read_as_data(capsys):
    results = []
    for more in ([], ["--model", "runs/text/encoder"], ["--seed", "2"]):
        assert main([*TRAIN, *more]) == 0
        results.append(contents("runs/text"))
    assert [contents(f"runs/text/earlier-{number}") for number in (1, 2)] == results[:2]
    assert results[2].keys() == results[0].keys() and results[2] != results[0]
    printed = capsys.readouterr().out
    assert "An earlier run is now in runs/text/earlier-2" in printed and "unfinished" not in printed
    assert len(read_text(".")) == 12 and str(Path.cwd()).encode() not in results[1][Path("model.pkl")]


def test_a_run_that_diverges_fails_and_leaves_the_good_one(capsys):
    assert main(TRAIN) == 0
    good = contents("runs/text")
    assert main([*TRAIN, "--lr", "1e30"]) == 1 and "has diverged" in capsys.readouterr().err
    assert contents("runs/text") == good
    assert main([*TRAIN, "--resume"]) == 0 and contents("runs/text") == good


def test_ctrl_c_saves_and_says_how_to_resume(capsys, monkeypatch):
    class Press(Callback):
        def after_step(self):
            os.kill(os.getpid(), signal.SIGINT)

    def fit_until_pressed(run, learn, *args, **options):
        return fit(run, learn.add_cb(Press()), *args, **options)

    assert main([*TRAIN, "--out", "whole"]) == main([*TRAIN, "--seed", "1"]) == 0
    fit, good, handler = Run.fit, contents("runs/text"), signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "fit", fit_until_pressed)
        status = main(TRAIN)
    signal.signal(signal.SIGINT, handler)
    assert status == 130 and "add --resume" in capsys.readouterr().err and contents("runs/text") == good
    assert main([*TRAIN, "--resume"]) == 0 and contents("runs/text/earlier-1") == good
    whole, resumed = (load_learner(f"{folder}/model.pkl").model.parameters() for folder in ("whole", "runs/text"))
    assert all(map(torch.equal, whole, resumed))


def test_a_folder_in_use_is_refused(capsys):
    other = RunFolder(Path("runs/text"), resume=False)
    assert main(TRAIN) == 1 and "in use by another run" in capsys.readouterr().err
    other.close(has_trained=False)


def test_another_normaliser_is_not_resumed_with(capsys):
    from tokenizers import Tokenizer, normalizers

    assert main(TRAIN) == main(command := [*TRAIN, "--tokenizer", "runs/text/encoder", "--out", "run"]) == 0
    tokenizer = Tokenizer.from_file("runs/text/encoder/tokenizer.json")
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save("runs/text/encoder/tokenizer.json")
    assert main([*command, "--resume"]) == 1 and "tokenizer.normalizer is" in capsys.readouterr().err


def test_a_full_disk_is_one_line_that_names_the_place(capsys):
    resource = pytest.importorskip("resource")
    assert main(TRAIN) == 0
    good, before = contents("runs/text"), resource.getrlimit(resource.RLIMIT_FSIZE)
    capsys.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        status = main([*TRAIN, "--resume"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 1 and "Cannot write runs/text" in line and contents("runs/text") == good


def test_an_export_after_a_logger_works_and_a_failed_one_changes_nothing():
    learn = line_learner().add_cb(CSVLogger())
    learn.fit(1)
    learn.export("model.pkl")
    good, dls, optimiser = Path("model.pkl").read_bytes(), learn.dls, learn.opt
    learn.unpicklable = (number for number in [1])
    with pytest.raises(TypeError, match="generator"):
        learn.export("model.pkl")
    assert Path("model.pkl").read_bytes() == good and learn.dls is dls and learn.opt is optimiser
    assert not list(Path().glob(".*.part")) and load_learner("model.pkl").dls.n_inp == 1


def test_each_fresh_start_keeps_the_checkpoint_before_it():
    for _ in range(3):
        line_learner().fit(1, cbs=CheckpointCallback("run", resume=False))
    assert len(list(Path("run").glob("checkpoint.earlier-run*.pt"))) == 2


def test_prepare_does_not_hide_a_users_files(capsys):
    assert main(["prepare", "text", ".", "--out", "."]) == 1 and "holds other files" in capsys.readouterr().err
    assert main(["prepare", "text", ".", "--out", "set"]) == 0 and len(read_text(".")) == 12


def test_odd_names_reach_the_terminal_and_the_preview_spelt_out(capsys):
    for name, content in {"\x1b[31m.txt": "", os.fsdecode(b"0caf\xe9.txt"): "some words"}.items():
        Path(name).write_text(content)
    assert main(["check", "text", ".", "--preview", "preview.png"]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and r"\x1b[31m.txt" in printed


def test_an_export_does_not_say_where_the_users_functions_were_written(tmp_path):
    learn = line_learner(learner_options={"splitter": lambda model: list(model.parameters())})
    learn.export(tmp_path / "model.pkl")
    assert str(Path(__file__).parent).encode() not in (tmp_path / "model.pkl").read_bytes()
    assert load_learner(tmp_path / "model.pkl").splitter(learn.model) == list(learn.model.parameters())
