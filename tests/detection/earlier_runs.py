"""Runs whose defaults have changed. An earlier release began each, and stored its checkpoint and its last loss."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from detection.making import painted
from fastbunch import CheckpointCallback
from fastbunch.detection import CenterNet, DetectionDataBunch, DetectionItem, detection_learner


def _bunch(items, **options):
    return DetectionDataBunch.from_source(items, bs=2, valid_pct=0.25, device="cpu", **options)


def _with_parts(item):
    masks = [[[left, top, right, top, right, bottom]] for left, top, right, bottom in item.boxes.tolist()]
    return item.replace(masks=masks, keypoints=[[[*box[:2], 2], [*box[2:], 2]] for box in item.boxes.tolist()])


def default_size():
    return detection_learner(_bunch([painted(seed) for seed in range(8)]), CenterNet(3, width=2))


def unpaired_keypoints_and_specks():
    items = [painted(seed) for seed in range(8)]
    items = [item.replace(boxes=[*item.boxes, [1, 1, 2, 2]], names=[*item.names, "red"], crowd=None) for item in items]
    dls = _bunch([_with_parts(item) for item in items], size=32, keypoints=True)
    return detection_learner(dls, CenterNet(3, width=4, n_keypoints=2))


def deep_files():
    items = [painted(seed) for seed in range(8)]
    for item in items:
        Image.fromarray(item.image.sum(2).astype(np.uint16) * 40).save(item.source)
    return detection_learner(
        _bunch([DetectionItem(item.source, item.boxes, item.names) for item in items], size=32), CenterNet(3, width=4)
    )


def first_loss_on_a_backbone(**options):
    from fastbunch.detection.models.backbones import Backbone
    from fastbunch.detection.models.model import PyramidNet

    model = PyramidNet(3, Backbone(nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Conv2d(4, 4, 4, 4))), width=8)
    return detection_learner(_bunch([painted(seed) for seed in range(8)], size=32), model, **options)


def masks_before_their_head(**parts):
    dls = _bunch([_with_parts(painted(seed)) for seed in range(8)], size=32, masks=True)
    return detection_learner(dls, CenterNet(3, width=4, **parts))


def last_loss(make, folder, **options):
    """The validation loss after two epochs. The run resumes if `folder` has a checkpoint."""
    torch.manual_seed(0)
    learn = make(**options)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, cbs=CheckpointCallback(folder, every_steps=len(learn.dls.train) + 1))
    return learn.final_record[1]
