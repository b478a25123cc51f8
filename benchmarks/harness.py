"""Interleaved timing on one core, and the lines that report it."""

import gc
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch

Work = Callable[[], int]  # Does the work once, and returns how many units that was


@contextmanager
def one_core() -> Iterator[None]:
    """One torch thread and, where the system allows, one core for this process and its children."""
    threads, cores = torch.get_num_threads(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    torch.set_num_threads(1)
    if cores:
        os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if cores:
            os.sched_setaffinity(0, cores)


def _rate(work: Work, least_seconds: float) -> float:
    gc.collect()
    units, start = 0, time.perf_counter()
    while not units or time.perf_counter() - start < least_seconds:
        units += work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return units / (time.perf_counter() - start)


def compare(title: str, unit: str, contenders: dict[str, Work], targets: dict[str, float], rounds: int) -> list[bool]:
    """Times each contender in turn, round after round. The first is ours. Returns whether each target was met.

    Every contender runs once beforehand, so imports and compilation are not timed.
    """
    with one_core():
        for work in contenders.values():
            work()
        rates = [[_rate(work, 0.5) for work in contenders.values()] for _ in range(rounds)]
    print(f"\n{title}\n{'':44}{unit + '/s':>16}{'ours ÷ this':>14}{'range':>22}")
    met = []
    for column, name in enumerate(contenders):
        ratios = [row[0] / row[column] for row in rates]
        line = f"{name:44}{median(row[column] for row in rates):16,.0f}"
        if column:
            line += f"{median(ratios):14.3g}{f'{min(ratios):.3g} to {max(ratios):.3g}':>22}"
        if name in targets:
            met.append(median(ratios) >= targets[name])
            line += f"   target {targets[name]:g}: {verdict(met[-1])}"
        print(line, flush=True)
    return met


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def count_elements(batches: Iterable[Any]) -> int:
    """Runs through `batches`, and counts the elements of each one's first tensor."""
    return sum(batch[0].numel() for batch in batches)


def fit_for(learn: Any, seconds: float) -> tuple[float, float]:
    """Trains for one cycle that lasts `seconds` on this machine. Returns the epochs done and the validation loss."""
    from fastai.callback.core import Callback, CancelFitException, CancelValidException

    class Clock(Callback):
        order, run_valid = -1, False  # Before the scheduler reads `pct_train`

        def before_fit(self) -> None:
            self.started = time.perf_counter()

        def before_batch(self) -> None:
            self.learn.pct_train = min((time.perf_counter() - self.started) / seconds, 1.0)
            if self.pct_train == 1:
                raise CancelFitException

        def before_validate(self) -> None:
            raise CancelValidException

    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(10_000, cbs=Clock())
        epochs = learn.train_iter / len(learn.dls.train)
        return epochs, learn.validate()[0]
