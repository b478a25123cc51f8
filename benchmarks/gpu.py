"""Each pipeline's reference model, trained briefly in bf16 on its built-in data. `make gpu-check` runs this.

It is fed once by our loader and once by PyTorch's `DataLoader`. That one gets the rows of our batches ready-made, so it
only collates, pins and sends them: no loader of the usual kind could be faster.
"""

import argparse
import math
import resource
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from importlib import import_module, metadata
from itertools import islice
from typing import Any, NamedTuple

import torch
from fastai.callback.core import Callback, CancelFitException, CancelValidException
from fastai.data.core import DataLoaders

from fastbunch import DataWarning
from fastbunch.core.data.loading.runtime import Batch

# The names of each pipeline's shortcut and of its learner
PIPELINES = {
    "music": ("MusicDataBunch", "music_learner"),
    "strokes": ("StrokeDataBunch", "stroke_learner"),
    "text": ("MaskedTextDataBunch", "mlm_learner"),
    "qa": ("QADataBunch", "qa_learner"),
    "rendered": ("RenderedTextDataBunch", "rendered_learner"),
    "detection": ("DetectionDataBunch", "detection_learner"),
}


class Effort(NamedTuple):
    bs: int
    n_items: int | None  # Of the built-in data; None for all
    warm_up: int  # Steps that are not timed
    seconds: float


EFFORTS = {"cuda": Effort(64, None, 10, 5.0), "cpu": Effort(4, 200, 1, 0.5)}


class PlainLoader:
    """PyTorch's loader over the rows of `batches`, with a clock like that of ours."""

    def __init__(self, batches: list[Batch], n_inp: int, device: torch.device) -> None:
        rows: Any = []
        places = []
        for batch in batches:
            places.append(range(len(rows), len(rows) + len(batch[0])))
            rows += zip(*(part.cpu() for part in batch), strict=True)
        options: Any = {"num_workers": 2, "persistent_workers": True, "pin_memory": True}
        self.loader = torch.utils.data.DataLoader(
            rows, batch_sampler=places, **options if device.type == "cuda" else {}
        )
        self.n_inp, self.device, self.seconds_waited = n_inp, device, 0.0

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        asked = time.perf_counter()
        for parts in self.loader:
            batch = tuple(part.to(self.device, non_blocking=True) for part in parts)
            self.seconds_waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()


class CpuBf16(Callback):
    """fastai's mixed precision is for CUDA only."""

    def before_batch(self) -> None:
        self.autocast = torch.autocast("cpu", torch.bfloat16)
        self.autocast.__enter__()

    def after_loss(self) -> None:
        self.autocast.__exit__(None, None, None)


class Stopwatch(Callback):
    """Ends a fit once its steps have been timed for long enough, and never validates."""

    order, run_valid = 1000, False

    def __init__(self, effort: Effort) -> None:
        self.effort = effort

    def _clocks(self) -> tuple[float, float]:
        self.last_loss = self.loss.item()  # Waits for all that the device has been given
        return time.perf_counter(), self.dl.seconds_waited

    def after_batch(self) -> None:
        n_steps = self.train_iter - self.effort.warm_up
        if n_steps == 0:
            self.started, self.waited_before = self._clocks()
        elif n_steps > 0 and time.perf_counter() - self.started > self.effort.seconds:
            now, waited = self._clocks()
            self.rate = n_steps / (now - self.started)
            self.data_wait = (waited - self.waited_before) / (now - self.started)
            raise CancelFitException

    def before_validate(self) -> None:
        raise CancelValidException


def measure(learn: Any, device: torch.device, effort: Effort) -> str:
    """Trains `learn`, and gives its three cells of the table."""
    watch, is_gpu = Stopwatch(effort), device.type == "cuda"
    if is_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        learn.to_bf16()
    with learn.no_bar(), learn.no_logging():
        learn.fit(100_000, lr=1e-4, cbs=[watch] if is_gpu else [watch, CpuBf16()])
    if not math.isfinite(watch.last_loss):
        raise ValueError(f"The loss is {watch.last_loss}")
    peak = (
        torch.cuda.max_memory_allocated(device) if is_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    )
    return f"{watch.rate:12.1f}{watch.data_wait:11.1%}{peak / 1e6:10,.0f}"


def row_of(name: str, device: torch.device) -> str:
    module, effort = import_module(f"fastbunch.{name}"), EFFORTS[device.type]
    bunch_type, make_learner = (getattr(module, each) for each in PIPELINES[name])
    dls = bunch_type.from_source(module.demo_items()[: effort.n_items], bs=effort.bs, device=device)
    torch.manual_seed(0)
    ours = measure(make_learner(dls), device, effort)

    torch.manual_seed(0)
    learn = make_learner(dls)
    learn.dls = DataLoaders(PlainLoader(list(islice(dls.train, 100)), dls.n_inp, device), dls.valid)
    return f"{name:10}{ours}{measure(learn, device, effort)}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    device = parser.parse_args().device
    if device.type not in EFFORTS:
        parser.error(f"the device must be a CUDA device or the CPU, not {device}")
    warnings.filterwarnings("ignore", ".*torch.jit.script")
    warnings.simplefilter("ignore", DataWarning)

    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU (memory is the process's so far)"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "fastai"))
    print(f"\n{where}, {versions}; bf16, batches of {EFFORTS[device.type].bs}")
    print(f"{'':10}{'fastbunch':>33}{'PyTorch, ready-made rows':>33}")
    print(f"{'':10}" + f"{'steps/s':>12}{'data_wait':>11}{'peak MB':>10}" * 2, flush=True)
    n_failed = 0
    for name in PIPELINES:
        try:
            print(row_of(name, device), flush=True)
        except Exception:  # Time on a GPU is scarce, so one run should show every fault
            n_failed += 1
            print(f"{name:10}FAILED\n{traceback.format_exc()}", flush=True)
    return 1 if n_failed else 0


if __name__ == "__main__":
    sys.exit(main())
