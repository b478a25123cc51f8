"""The smallest pipeline that trains: points near a line, and a model with dropout and batch statistics."""

import numpy as np
import torch
from fastai.data.block import DataBlock
from fastai.data.transforms import EndSplitter
from torch import nn

from fastbunch import Block, BunchLearner, Collator, ItemList


class PointList(ItemList):
    def to_item(self, record):
        return record["xy"]


def pack_points(points):
    return PointList.from_records({"xy": np.array(point, np.float32)} for point in points)


class PointCollator(Collator):
    list_type, pack = PointList, staticmethod(pack_points)

    def build(self, epoch, rows):
        points = np.stack(list(epoch.pack[rows.slots]))
        return points[:, :1].copy(), points[:, 1:].copy()


class PointBlock(Block):
    collator_type = PointCollator


def line_learner(*, n=40, slope=2, width=8, noisy=True, learner_type=BunchLearner, learner_options=None, **options):
    """It has 5 steps an epoch, at a global batch of 6."""
    points = pack_points([x, slope * x] for x in np.random.default_rng(0).normal(size=n))
    dblock = DataBlock(blocks=PointBlock, splitter=EndSplitter(0.25))
    dls = dblock.dataloaders(points, **{"bs": 6, "device": "cpu", **options})
    torch.manual_seed(0)
    noise = [nn.BatchNorm1d(width), nn.Dropout(0.3)] if noisy else []
    model = nn.Sequential(nn.Linear(1, width), *noise, nn.Tanh(), nn.Linear(width, 1))
    learn = learner_type(dls, model, loss_func=nn.MSELoss(), **learner_options or {})
    learn.remove_cb(learn.progress)
    learn.logger = lambda row: None
    return learn
