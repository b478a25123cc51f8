"""Faults that only a GPU would show, made to show without one."""

import numba
import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import AvgMetric, ValueMetric
from fastai.metrics import rmse
from fasttransform import ItemTransform, Transform

from core.line import line_learner
from fastbunch.core.data import kernels
from fastbunch.core.data.loading import loader as loader_module
from fastbunch.core.data.loading import runtime
from processes import in_processes
from simdevice import StepWaits


def test_a_rank_takes_its_own_gpu_before_anything_is_sent(monkeypatch):
    chosen = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    learn = line_learner(device=torch.device("cuda", 0))
    assert {*chosen, *(loader.device for loader in learn.dls.loaders)} == {torch.device("cuda", 3)}

    monkeypatch.setattr("fastai.learner.load_model", lambda *_, device, **__: chosen.append(str(device)))
    monkeypatch.setattr(learn.model, "to", lambda device: chosen.append(str(device)))
    learn.load("model")
    assert chosen[-2:] == ["cuda:3", "cuda:3"]


def test_a_batch_that_was_pinned_into_a_list_still_meets_typed_transforms(monkeypatch):
    class Double(Transform):
        def encodes(self, part: torch.Tensor):
            return part * 2

    loader = line_learner(shuffle=False).dls.train
    expected = loader.one_batch()[0] * 2
    loader.after_batch.add(Double())
    monkeypatch.setattr(
        loader_module, "map_steps", lambda build, steps, *_, **__: (list(build(step)) for step in steps)
    )
    batch = next(iter(loader))
    assert type(batch) is tuple and torch.equal(batch[0], expected)


def test_a_copy_to_apples_gpus_blocks(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: non_blocking)
    assert runtime.send(torch.ones(2), torch.device("mps")) is False


def test_the_seed_reaches_the_devices_generator(monkeypatch, sim):
    generator, drawn = torch.Generator().manual_seed(9), []
    monkeypatch.setattr(runtime, "_generators_on", lambda device: [generator] * (device == sim))

    class Draw(ItemTransform):
        def encodes(self, batch):
            drawn.append(torch.rand((), generator=generator).item())
            return batch

    before = generator.get_state()
    for seed in (0, 0, 1):
        loader = line_learner(device=sim, seed=seed).dls.train
        loader.after_batch.add(Draw())
        loader.one_batch()
    assert drawn[0] == drawn[1] != drawn[2] and torch.equal(generator.get_state(), before)


def test_no_step_reads_its_loss(sim):
    learn = line_learner(device=sim)
    with learn.no_bar():
        learn.fit(1, cbs=(steps := StepWaits()))
    assert steps.found == [] and [loss.is_cpu for loss in learn.recorder.losses] == [True] * 5


def validate_shared(n_ranks):
    class Count(Callback):
        rows = 0

        def after_batch(self):
            self.rows += 0 if self.training else len(self.yb[0])

    results = []
    for more in ([], [ValueMetric(lambda: 1.0, "own")]):
        metrics = [AvgMetric(torch.nn.functional.l1_loss), rmse, *more]
        learn = line_learner(n=52, bs=6 // n_ranks, noisy=False, learner_options={"metrics": metrics})
        learn.fit(1, cbs=(count := Count()))
        results.append((count.rows, list(learn.final_record)))
    return results


def test_ranks_share_validation_unless_a_metric_cannot_be_merged():
    (n_rows, expected), _ = validate_shared(1)
    _, ranks = in_processes(validate_shared, 2, ranks=2)
    assert n_rows == 13 and [[rows for rows, _ in results] for results in ranks] == [[7, 13], [6, 13]]
    assert all(figures[:4] == pytest.approx(expected, rel=1e-4) for results in ranks for _, figures in results)


def test_a_kernel_runs_where_nothing_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(lambda: 1)
    assert kernels.kernel(lambda: 7)() == 7
