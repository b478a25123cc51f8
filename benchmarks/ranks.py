"""Validation shared between two ranks, beside one process. Each has one core."""

import os
import socket
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from fastai.callback.core import Callback

from benchmarks.harness import verdict
from fastbunch.text import MaskedTextDataBunch, demo_items, mlm_learner


class Clock(Callback):
    order = 1000

    def before_validate(self) -> None:
        self.started = time.perf_counter()

    def after_validate(self) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def _validate(rank: int, n_ranks: int, port: int, rounds: int, results: Any) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(n_ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    dls = MaskedTextDataBunch.from_source(demo_items(), bs=8, valid_pct=0.5, vocab_size=1000, n=40, device="cpu")
    learn, clock = mlm_learner(dls), Clock()
    clock.seconds = []
    with learn.no_bar(), learn.no_logging():
        learn.fit(rounds, cbs=clock)
    if rank == 0:
        results.put(median(clock.seconds))


def prepare(data: Path, scratch: Path) -> None:
    pass


def speed(data: None, device: str, rounds: int) -> list[bool]:
    results, seconds = torch.multiprocessing.get_context("spawn").SimpleQueue(), []
    for n_ranks in (1, 2):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torch.multiprocessing.spawn(_validate, (n_ranks, port, rounds, results), n_ranks)
        seconds.append(results.get())
    is_met = seconds[0] / seconds[1] >= 1.6
    print(f"\nValidation: one process {seconds[0]:.2f} s, two ranks {seconds[1]:.2f} s   target 1.6: {verdict(is_met)}")
    return [is_met]


def learning(data: None, device: str) -> list[bool]:
    return []
