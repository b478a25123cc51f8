"""Resuming: from every step, with fastai's callbacks, and after everything that can go wrong with the files."""

import os
import random
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner
from fastai.optimizer import SGD, OptimWrapper

from core.line import PointCollator, line_learner
from fastbunch import CheckpointCallback, DataError, DataWaitCallback
from fastbunch.core.train.callbacks import ProgressCallback
from processes import in_processes
from runs import Kill, Seen, identical, outcome


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(folder="run"):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


class Drift(Callback):
    """Has state, uses every global generator, and changes the weights when an epoch starts."""

    def before_fit(self):
        self.total = 0.0

    def before_epoch(self):
        self.model[0].bias.data *= 0.9

    def after_loss(self):
        if self.training:
            self.total += random.random() + np.random.rand()
            self.learn.loss_grad = self.loss_grad * (1 + self.total / 10)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class CpuScaling(MixedPrecision):
    def before_fit(self):
        super().before_fit()
        self.learn.scaler = torch.amp.GradScaler("cpu", growth_interval=2)


class KeepEach(Callback):
    order = 1000

    def after_batch(self):
        if self.training:
            shutil.copytree(".", f"../{Path.cwd().name}-{self.train_iter}")


SETUPS = {
    "own state": (lambda: [Drift()], {}),
    "accumulation": (lambda: [GradientAccumulation(18)], {}),
    "trackers": (
        lambda: [SaveModelCallback(), ReduceLROnPlateau(min_delta=9), EarlyStoppingCallback(min_delta=9, patience=2)],
        {},
    ),
    "scaler": (lambda: [CpuScaling()], {}),
    "torch's optimiser": (lambda: [], {"opt_func": partial(OptimWrapper, opt=torch.optim.AdamW)}),
}


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.parametrize("setup", SETUPS)
def test_resuming_from_every_step(setup, tmp_path, monkeypatch):
    def run(folder, seed, *more):
        monkeypatch.chdir(tmp_path / folder)
        callbacks, options = SETUPS[setup]
        learn, seen = line_learner(learner_options=options), Seen()
        random.seed(seed), np.random.seed(seed)
        fit = learn.fit if setup == "trackers" else learn.fit_one_cycle
        fit(4, 0.05, cbs=[*callbacks(), CheckpointCallback("run", every_steps=1), seen, *more])
        scaler = saved()["state"]["scaler"]
        return outcome(learn), seen.rows, (learn.recorder.lrs, learn.recorder.losses, scaler)

    (tmp_path / "whole").mkdir()
    whole, rows, curves = run("whole", 0, KeepEach())
    assert len(rows) == (15 if setup == "trackers" else 20) and bool(curves[2]) == (setup == "scaler")
    for step in range(1, len(rows) + 1):
        resumed, later_rows, later_curves = run(f"whole-{step}", 1)
        assert identical(resumed, whole) and later_rows == rows[step:] and later_curves == curves


def test_skipped_batches_are_not_built(monkeypatch):
    with pytest.raises(SystemExit):
        line_learner().fit(2, cbs=[CheckpointCallback("run"), Kill(7, signal.SIGTERM)])
    learn, built, build = line_learner(), [], PointCollator.build
    monkeypatch.setattr(
        PointCollator, "build", lambda own, *a: (a[0].run.training and built.append(a[1].step), build(own, *a))[1]
    )
    learn.fit(2, cbs=CheckpointCallback("run"))
    assert built == [3, 4]


@pytest.mark.parametrize(
    ("steps", "event", "place"),
    [(7, "before_batch", (1, 3)), (10, "before_validate", (1, 5)), (5, "after_validate", (1, 0))],
)
def test_sigterm_saves_and_exits(steps, event, place):
    whole, handler = line_learner(), signal.getsignal(signal.SIGTERM)
    whole.fit_one_cycle(3)
    with pytest.raises(SystemExit) as ended:
        line_learner().fit_one_cycle(3, cbs=[CheckpointCallback("run"), Kill(steps, signal.SIGTERM, event)])
    assert ended.value.code == 143 and (saved()["epoch"], saved()["step"]) == place
    assert signal.getsignal(signal.SIGTERM) == handler
    learn = line_learner()
    learn.fit_one_cycle(3, cbs=[CheckpointCallback("run"), CSVLogger()])
    assert identical(outcome(learn), outcome(whole)) and len(Path("history.csv").read_text().splitlines()) == 4


def terminate_with_workers():
    class FromOutside(Callback):
        def before_batch(self):
            if self.train_iter == 2 and not os.fork():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                os.killpg(0, signal.SIGTERM)
                os._exit(0)
            time.sleep(0.5 * (self.train_iter == 2))

    os.setpgid(0, 0)
    line_learner(num_workers=1).fit(1, cbs=[CheckpointCallback("run"), FromOutside()])


def test_sigterm_to_the_workers_too_still_saves():
    assert in_processes(terminate_with_workers)[0] == [143] and saved()["step"] == 3


def test_saving_by_the_clock():
    line_learner().fit(1, cbs=CheckpointCallback("rarely"))
    line_learner().fit(1, cbs=CheckpointCallback("often", every_minutes=1e-9))
    assert os.listdir("rarely") == ["checkpoint.pt"]
    assert sorted(os.listdir("often")) == ["checkpoint.previous.pt", "checkpoint.pt"]


def test_a_script_with_several_fits():
    def script(folder, *more):
        learn, seen = line_learner(), Seen()
        learn.add_cbs([CheckpointCallback(folder), seen])
        learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
        seen.rows.clear()
        learn.fit_one_cycle(1)
        learn.validate()
        learn.fit(2, cbs=more)
        return outcome(learn), len(seen.rows)

    whole, _ = script("whole")
    with pytest.raises(SystemExit):
        script("run", Kill(6, signal.SIGTERM))
    resumed, steps = script("run")
    assert identical(resumed, whole) and steps == 3
    finished, steps = script("run")
    assert identical(finished, whole) and steps == 0


@pytest.mark.parametrize(
    ("options", "fit_options", "named"),
    [
        ({"slope": 3}, {}, "the training data set is 30 items with checksum"),
        ({"bs": 5}, {}, "the global batch size is 5 instead of 6"),
        ({"seed": 1}, {}, "seed is 1 instead of 0"),
        ({"width": 4}, {}, "the number of weights is 21 instead of 41"),
        ({"learner_options": {"opt_func": SGD}}, {}, "the optimiser is"),
        ({}, {"n_epoch": 3}, "the number of epochs is 3 instead of 2"),
        ({}, {"lr_max": 0.1}, "lr is"),
        ({}, {"pct_start": 0.5}, "lr is"),
        ({}, {"wd": 0.5}, "wd is"),
        ({"learner_options": {"cbs": Drift()}}, {}, "the callbacks with state is"),
    ],
)
def test_a_change_is_refused_by_name(options, fit_options, named):
    line_learner().fit_one_cycle(2, cbs=CheckpointCallback("run"))
    before = Path("run/checkpoint.pt").read_bytes()
    with pytest.raises(ValueError, match=f"Cannot resume from run: .*{named}"):
        line_learner(**options).fit_one_cycle(**{"n_epoch": 2, **fit_options}, cbs=CheckpointCallback("run"))
    assert Path("run/checkpoint.pt").read_bytes() == before


def test_starting_afresh_keeps_the_old_checkpoint():
    line_learner().fit(1, cbs=CheckpointCallback("run"))
    before = Path("run/checkpoint.pt").read_bytes()
    line_learner().fit(2, cbs=CheckpointCallback("run", resume=False))
    assert Path("run/checkpoint.earlier-run.pt").read_bytes() == before and saved()["epoch"] == 2


@pytest.mark.parametrize("what", ["loss", "loss_grad"])
def test_a_non_finite_run_never_overwrites_a_checkpoint(what):
    class Diverge(Callback):
        def after_loss(self):
            if self.train_iter >= 3:
                setattr(self.learn, what, getattr(self.learn, what) * float("nan"))

    with pytest.warns(UserWarning, match="not finite"):
        line_learner().fit(2, cbs=[CheckpointCallback("run", every_steps=1), Diverge()])
    assert (saved()["epoch"], saved()["step"]) == (0, 3)


def fit_ten_steps(*more):
    learn = line_learner()
    learn.fit(2, cbs=[CheckpointCallback("run", every_steps=2), *more])
    return outcome(learn)


def die_while_saving(n_calls):
    """Dies at one of the calls that put the second checkpoint in place."""
    calls = iter(range(100))

    def dying(function):
        return lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == n_calls else function(*a)

    os.fsync, Path.replace = dying(os.fsync), dying(Path.replace)
    fit_ten_steps()


@pytest.mark.parametrize("n_calls", range(3, 7))
def test_a_kill_while_saving_leaves_a_good_checkpoint(n_calls):
    whole = fit_ten_steps()
    shutil.rmtree("run")
    assert in_processes(die_while_saving, n_calls)[0] == [-signal.SIGKILL]
    assert identical(fit_ten_steps(seen := Seen()), whole) and len(seen.rows) == 8
    assert sorted(os.listdir("run")) == ["checkpoint.previous.pt", "checkpoint.pt"]


def fill_the_disk():
    class Fill(Callback):
        def before_batch(self):
            if self.train_iter == 3:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    fit_ten_steps(Fill())


def test_a_full_disk_is_a_clear_error():
    _, (error,) = in_processes(fill_the_disk)
    assert "Cannot write a checkpoint in run: File too large" in error
    assert os.listdir("run") == ["checkpoint.pt"] and saved()["step"] == 2


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    weights = torch.load(path, weights_only=True)["state"]["model"]["0.weight"].numpy().tobytes()
    data[data.index(weights)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_weight, lambda path: path.write_bytes(path.read_bytes()[:999])])
def test_a_damaged_checkpoint_gives_way_to_the_previous(damage):
    whole = fit_ten_steps()
    damage(Path("run/checkpoint.pt"))
    with pytest.warns(UserWarning, match="checkpoint.pt: .*Resuming from the checkpoint before it"):
        assert identical(fit_ten_steps(), whole)
    for name in ("checkpoint.pt", "checkpoint.previous.pt"):
        damage(Path("run", name))
    with pytest.raises(DataError, match="No checkpoint can be read: run/checkpoint.pt"):
        fit_ten_steps()


def test_a_later_format_and_a_pickle_with_code_are_refused():
    fit_ten_steps()
    contents = saved()
    os.remove("run/checkpoint.previous.pt")
    for change, message in [({"version": 3}, "later fastbunch"), ({"rows": Seen()}, "No checkpoint can be read")]:
        torch.save(contents | change, "run/checkpoint.pt")
        with pytest.raises(DataError, match=message):
            fit_ten_steps()


def test_a_stock_learner_is_told_what_to_use():
    with pytest.raises(TypeError, match="fastbunch.BunchLearner"):
        line_learner(learner_type=Learner).fit(1, cbs=CheckpointCallback("run"))


@pytest.mark.parametrize("slow", ["loader", "model"])
def test_the_share_of_time_spent_waiting(slow, monkeypatch):
    clock, build, learn = [0.0], PointCollator.build, line_learner()

    def tick(seconds):
        clock[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(PointCollator, "build", lambda *a: tick(3 if slow == "loader" else 1) or build(*a))
    learn.model.register_forward_hook(lambda *_: tick(3 if slow == "model" else 1))
    learn.fit(2, cbs=DataWaitCallback())
    assert learn.recorder.metric_names[-2] == "data_wait" and not learn.metrics
    assert [row[-1] for row in learn.recorder.values] == [0.75 if slow == "loader" else 0.25] * 2


def test_a_later_epoch_resumes_under_the_progress_bar():
    class PowerCut(Callback):
        def before_train(self):
            if self.epoch == 2:
                raise InterruptedError("the power is cut")

    with pytest.raises(InterruptedError):
        line_learner().fit(3, cbs=[CheckpointCallback("run", every_steps=2), PowerCut()])
    learn = line_learner().add_cb(ProgressCallback())
    learn.fit(3, cbs=CheckpointCallback("run"))
    assert len(learn.recorder.values) == 3
