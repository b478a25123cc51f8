"""Callbacks and comparisons for the tests of long runs."""

import os
import signal

import torch
from fastai.callback.core import Callback


class Kill(Callback):
    """Sends this process a signal when `event` comes after so many training steps."""

    order = 1000

    def __init__(self, steps, how=signal.SIGKILL, event="before_batch", rank=None):
        self.steps, self.how, self.event, self.only_rank = steps, how, event, rank

    def __call__(self, event):
        is_mine = self.only_rank in (None, int(os.environ.get("RANK", 0)))
        if is_mine and event == self.event and self.train_iter == self.steps:
            os.kill(os.getpid(), self.how)


class Seen(Callback):
    """Notes the numbers of the rows of each training step."""

    def __init__(self):
        self.rows = []

    def before_batch(self):
        if self.training:
            self.rows.append(self.dl.latest_rows().numbers.tolist())


def outcome(learn):
    """What a fit leaves behind."""
    weights = {name: value.clone() for name, value in learn.model.state_dict().items()}
    return {"weights": weights, "values": [list(row) for row in learn.recorder.values]}


def identical(first, second):
    same_weights = all(torch.equal(value, second["weights"][name]) for name, value in first["weights"].items())
    return same_weights and first["values"] == second["values"]


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model
