"""Promises 5 and 6: a killed run resumes, and ranks agree. Also what can be shown of a GPU without one."""

import shutil
import signal

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.optimizer import SGD

from fastbunch import CheckpointCallback
from fastbunch.cli import main
from helpers import same_batches
from processes import in_processes
from runs import Kill, Seen, identical, outcome, without_dropout


def fit_with_checkpoints(case, source, folder, kill):
    learn, seen = case.learner(case.loaders(source)), Seen()
    steps = len(learn.dls.train)
    callbacks = [CheckpointCallback(folder, every_steps=steps + 1), seen, *case.long_run_callbacks()]
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(3, cbs=callbacks + [Kill(steps + 3)] * kill)
    return outcome(learn), seen.rows, steps


def test_a_killed_run_ends_with_the_same_weights(case, source, tmp_path):
    _, [(unbroken, all_rows, steps)] = in_processes(fit_with_checkpoints, case, source, "unbroken", False)
    assert in_processes(fit_with_checkpoints, case, source, "killed", True)[0] == [-signal.SIGKILL]
    moved = shutil.move(source, tmp_path / "elsewhere")
    _, [(resumed, rows, _)] = in_processes(fit_with_checkpoints, case, moved, "killed", False)
    assert steps > 2 and rows == all_rows[steps + 1 :] and identical(resumed, unbroken)


def fit_shared(case, source, bs):
    case.block_options = case.block_options | case.drawn_by_rank
    learn, seen = case.learner(case.loaders(source, bs=bs, val_bs=3), opt_func=SGD), Seen()
    without_dropout(learn.model)
    for module in learn.model.modules():  # Statistics of a rank's own rows are not those of the whole batch
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.eval().train = lambda *_: None
    with learn.no_bar(), learn.no_logging():
        before = learn.validate()
        learn.fit(2, lr=0.01, cbs=seen)
    return seen.rows, list(before), outcome(learn)


def test_two_ranks_see_and_report_what_one_process_does(case, source):
    rows, before, alone = fit_shared(case, source, 4)
    codes, ranks = in_processes(fit_shared, case, source, 2, ranks=2)
    assert codes == [0, 0] and identical(ranks[0][2], ranks[1][2])
    for rank, (own_rows, own_before, shared) in enumerate(ranks):
        assert own_rows == [step[rank::2] for step in rows] and own_before == before
        assert sum(shared["values"], []) == pytest.approx(sum(alone["values"], []), rel=case.rank_tolerance, abs=1e-6)


def test_the_command_line_resumes(case, commands, source, capsys, tmp_path):
    command = ["train", case.name, str(source), "--out", "run", "--epochs", "2", "--bs", "4", *case.train_flags]
    assert main([*command, "--checkpoint-minutes", "1e-9"]) == 0
    finished = torch.load("run/checkpoint.pt", weights_only=True)
    shutil.move("run/checkpoint.previous.pt", "run/checkpoint.pt")
    assert main([*command, "--resume", "--seed", "1"]) == 1 and "seed is 1 instead of 0" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    resumed = torch.load("run/checkpoint.pt", weights_only=True)
    assert [row[:-1] for row in resumed["rows"]] == [row[:-1] for row in finished["rows"]]
    assert len((tmp_path / "run" / "metrics.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize("options", [{"prefetch": True}, {"num_threads": 3}], ids=str)
def test_threads_build_the_same_batches(case, source, dls, options):
    ahead = case.loaders(source, **options)
    assert all(same_batches(first, second) for first, second in zip(ahead.loaders * 2, dls.loaders * 2, strict=True))


def test_gradients_accumulate_over_rows(learn):
    class Steps(Callback):
        taken = 0

        def after_step(self):
            self.taken += 1

    learn.fit(2, cbs=[GradientAccumulation(8), steps := Steps(), seen := Seen()])
    assert steps.taken == len(seen.rows) // 2 > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_losses_are_float32_under_autocast(learn, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its LSTM needs a CPU with 16-bit arithmetic
    batch, n_inp = learn.dls.one_batch(), learn.dls.n_inp
    exact = learn.loss_func(learn.model.eval()(*batch[:n_inp]), *batch[n_inp:])
    with torch.autocast("cpu", dtype):
        loss = learn.loss_func(learn.model(*batch[:n_inp]), *batch[n_inp:])
    loss.backward()
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(exact.item(), rel=0.05)
    assert all(each.grad.isfinite().all() for each in learn.model.parameters() if each.grad is not None)


@pytest.mark.whole
def test_a_compiled_model_trains_and_exports(case, source):
    losses = []
    for is_compiled in (False, True):
        learn = case.learner(case.loaders(source))
        without_dropout(learn.model)
        if is_compiled:
            learn.model.compile(backend="eager")
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, cbs=ShortEpochCallback(0.01))
        losses.append(learn.recorder.losses[-1].item())
    learn.export("model.pkl")
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["to_fp32", "to_bf16", "to_fp16"])
def test_a_run_resumes_on_a_gpu(case, source, dls, precision):
    on_gpu = case.loaders(source, device="cuda")
    assert all(part.is_cuda for part in on_gpu.one_batch())
    for first, second in zip(on_gpu.valid, dls.valid, strict=True):
        torch.testing.assert_close([part.cpu() for part in first], list(second))
    ends = []
    for _ in range(2):
        learn = getattr(case.learner(case.loaders(source, device="cuda")), precision)()
        learn.fit(2, cbs=CheckpointCallback("run", every_steps=1))
        ends.append(list(learn.recorder.values[-1]))
        shutil.move("run/checkpoint.previous.pt", "run/checkpoint.pt")
    assert ends[1] == pytest.approx(ends[0], rel=1e-2)
