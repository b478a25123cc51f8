"""Several processes on loopback: what they agree on, who writes, and how a run ends."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.learner import load_learner
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from core.line import line_learner
from fastbunch import CheckpointCallback
from fastbunch.cli import main
from helpers import ROOT
from music.case import MusicCase
from processes import free_port, in_processes
from runs import Kill, identical, outcome


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def place():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def close(first, second):
    torch.testing.assert_close(first["weights"], second["weights"], rtol=1e-3, atol=1e-4)
    return sum(first["values"], []) == pytest.approx(sum(second["values"], []), rel=1e-4)


def fit_line(folder, noisy, *more):
    size = place()[1]
    learn = line_learner(bs=6 // size, noisy=noisy)
    learn.fit_one_cycle(3, 0.05, cbs=[CheckpointCallback(folder), GradientAccumulation(12 // size), *more])
    return outcome(learn)


@pytest.mark.parametrize("step", [6, 7])  # One of them lies between two updates
def test_sigterm_on_one_rank_stops_all_at_one_step_and_they_resume_exactly(step):
    _, whole = in_processes(fit_line, "whole", True, ranks=2)
    assert in_processes(fit_line, "run", True, Kill(step, signal.SIGTERM, rank=1), ranks=2)[0] == [143, 143]
    _, resumed = in_processes(fit_line, "run", True, ranks=2)
    assert all(identical(each, whole[0]) for each in [whole[1], *resumed])


def exchanges():
    class Count(Callback):
        def before_fit(self):
            self.steps = []
            self.fitting.parallel.register_comm_hook(None, self.exchange)

        def exchange(self, state, bucket):
            self.steps.append(self.train_iter)
            return allreduce_hook(state, bucket)

    line_learner(bs=3).fit(2, cbs=[count := Count(), GradientAccumulation(9)])
    return count.steps


def test_gradients_are_exchanged_only_before_an_update():
    assert in_processes(exchanges, ranks=2)[1] == [[2, 5, 8]] * 2


@pytest.mark.parametrize(("before", "after", "step"), [(2, 3, 6), (2, 3, 7), (2, 1, 6), (1, 2, 6)])
def test_resuming_on_another_number_of_ranks(before, after, step):
    assert in_processes(fit_line, "run", False, Kill(step, signal.SIGTERM), ranks=before)[0] == [143] * before
    assert close(in_processes(fit_line, "run", False, ranks=after)[1][0], fit_line("whole", False))


def fit_music(folder, *more):
    case = MusicCase()
    learn = case.learner(case.loaders("midi", bs=4 // place()[1]))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 1e-3, cbs=[CheckpointCallback(folder), *more])
    return outcome(learn)


def test_a_models_memory_follows_its_rows_to_other_ranks():
    os.mkdir("midi")
    MusicCase().write(Path("midi"), 12)
    assert in_processes(fit_music, "run", Kill(2, signal.SIGTERM), ranks=2)[0] == [143, 143]
    assert close(fit_music("run"), fit_music("whole"))


def fit_and_write():
    import fastai.distributed  # noqa: F401

    rank = place()[0]
    os.mkdir(str(rank))
    os.chdir(str(rank))
    learn, logged = line_learner(bs=3), []
    learn.logger = logged.append
    with learn.distrib_ctx():
        learn.fit(1, cbs=[CSVLogger(), CheckpointCallback("run"), SaveModelCallback(at_end=True)])
        learn.fit(1)
    learn.export()
    files = sorted(str(path) for path in Path().rglob("*.*"))
    return files, len(logged), len(learn.get_preds(ds_idx=0)[0])


def test_only_rank_0_writes_and_the_learner_is_ordinary_afterwards():
    written = ["export.pkl", "history.csv", "models/model.pth", "run/checkpoint.pt"]
    assert in_processes(fit_and_write, ranks=2) == ([0, 0], [(written, 2, 30), ([], 0, 30)])
    assert load_learner("0/export.pkl").dls.train.world_size == 1


def fail_on_rank_1(event):
    class Fail(Callback):
        def __call__(self, name):
            if name == event and place()[0] == 1:
                raise ZeroDivisionError("on purpose")

    line_learner(bs=3).fit(2, cbs=Fail())


@pytest.mark.parametrize("event", ["before_batch", "before_backward", "before_validate"])
def test_an_error_on_one_rank_ends_all(event):
    codes, errors = in_processes(fail_on_rank_1, event, ranks=2)
    assert all(codes) and errors[1] == "ZeroDivisionError: on purpose"


def misuse(kind):
    options = {"data": {"slope": place()[0]}, "uneven": {"bs": 9, "drop_last": False, "n": 38}}.get(kind, {})
    learn = line_learner(**options)
    learn.lr_find() if kind == "lr_find" else learn.fit(1, cbs=GradientAccumulation(18))


@pytest.mark.parametrize(
    ("kind", "message"),
    [("data", "Rank 1 differs from rank 0: the training data"), ("uneven", "drop_last"), ("lr_find", "single process")],
)
def test_what_would_go_wrong_silently_is_refused_on_every_rank(kind, message):
    assert all(message in error for error in in_processes(misuse, kind, ranks=2)[1])


@pytest.mark.whole
def test_two_torchrun_nodes_with_their_own_files_and_caches(tmp_path):
    flags, port, nodes = ["--epochs", "1", *MusicCase.train_flags], free_port(), []
    for node in ("0", "1"):
        os.makedirs(f"{node}/midi")
        MusicCase().write(Path(node, "midi"), 12)
        where = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command = [sys.executable, "-m", "torch.distributed.run", *where, "--local-addr=127.0.0.1", "-m", "fastbunch"]
        environment = {**os.environ, "FASTBUNCH_CACHE": str(tmp_path / node / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
        command += ["train", "music", "midi", "--bs", "2", "--device", "cpu", *flags]
        nodes.append(subprocess.Popen(command, cwd=node, env=environment, stdout=subprocess.PIPE, text=True))
    printed = [node.communicate(timeout=400)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0] and "Wrote" in printed[0] and "Wrote" not in printed[1]
    assert sorted(os.listdir("1")) == ["cache", "midi"] and list(Path("1/cache").glob("music-*/*.npz"))

    assert main(["train", "music", "0/midi", "--bs", "4", "--device", "cpu", *flags]) == 0
    alone, shared = (torch.load(Path(folder, "runs/music/checkpoint.pt"))["rows"][0][:-1] for folder in (".", "0"))
    assert shared == pytest.approx(alone, rel=1e-2)


@pytest.mark.whole
def test_accelerate_launch():
    script = (
        "import os, core.test_ranks as t; open(os.environ['RANK'], 'w').write(repr(t.fit_line('run', False)['values']))"
    )
    Path("script.py").write_text(script)
    where = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    paths = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *where, "script.py"],
        env=environment,
        check=True,
        timeout=400,
    )
    alone = sum(fit_line("whole", False)["values"], [])
    assert all(sum(eval(Path(rank).read_text()), []) == pytest.approx(alone, rel=1e-4) for rank in "01")
