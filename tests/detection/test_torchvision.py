"""torchvision's detectors in `detection_learner`, and the callbacks on fastai's own boxes."""

import math

import numpy as np
import pytest
import torch
from fastai.data.block import DataBlock
from fastai.learner import load_learner
from torch import nn
from torchvision.models import detection as tv
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

from detection.making import painted, with_extras
from detection.test_callbacks import watch
from detection.test_learner import bunch
from fastbunch import CheckpointCallback, load_pretrained
from fastbunch.detection import DetectionMixUp, MultiScale, SaveMixedBatches, detection_learner
from fastbunch.detection.callbacks.batches import mix_batch, resize_batch
from runs import identical, outcome

SCENES = [with_extras(painted(seed, n_boxes=(1 + seed) % 5)) for seed in range(8)]
PARTS = {"mask": {"masks": True}, "keypoint": {"keypoints": True}}


def tiny(kind, n=4, **options):
    body = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1))
    body.out_channels, anchors = (
        [32] if kind == "ssd" else 32,
        AnchorGenerator(((8 if kind == "fcos" else 24,),), ((1.0,),)),
    )
    if kind == "ssd":
        return tv.ssd.SSD(body, DefaultBoxGenerator([[2]], scales=[0.3, 0.5]), (48, 48), n, **options)
    if kind in ("retina", "fcos"):
        return {"retina": tv.RetinaNet, "fcos": tv.FCOS}[kind](
            body, n, anchor_generator=anchors, score_thresh=0, **options
        )
    pool = MultiScaleRoIAlign(["0"], 4, 1)
    options |= {"rpn_anchor_generator": anchors, "box_roi_pool": pool, "box_head": tv.faster_rcnn.TwoMLPHead(512, 32)}
    options |= {"box_predictor": tv.faster_rcnn.FastRCNNPredictor(32, n), "box_detections_per_img": 20}
    if kind == "mask":
        head = {"mask_head": nn.Identity(), "mask_predictor": tv.mask_rcnn.MaskRCNNPredictor(32, 8, n)}
        return tv.MaskRCNN(body, mask_roi_pool=pool, **head, **options)
    if kind == "keypoint":
        head = {"keypoint_head": nn.Identity(), "keypoint_predictor": tv.keypoint_rcnn.KeypointRCNNPredictor(32, 3)}
        return tv.KeypointRCNN(body, keypoint_roi_pool=pool, **head, **options)
    return tv.FasterRCNN(body, **options)


@pytest.mark.parametrize("kind", ["faster", "mask", "keypoint", "retina", "fcos", "ssd"])
def test_each_trains_is_scored_resumes_and_exports(tmp_path, kind):
    def fit():
        torch.manual_seed(0)
        learn = detection_learner(bunch(SCENES, bs=3, **PARTS.get(kind, {})), tiny(kind), cbs=DetectionMixUp())
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(2, cbs=[MultiScale(), CheckpointCallback(tmp_path, every_steps=3)])
        return learn

    unbroken = outcome(fit())
    (tmp_path / "checkpoint.previous.pt").replace(tmp_path / "checkpoint.pt")
    assert identical(outcome(learn := fit()), unbroken)
    assert len(learn.final_record) == 4 + 2 * (kind in PARTS) and all(map(math.isfinite, learn.final_record))
    assert learn.validate(dl=learn.dls.valid.new(bs=1))[0] == pytest.approx(learn.validate()[0], rel=1e-3)
    assert learn.get_preds(with_loss=True)[2].shape == (2,)
    learn.export(tmp_path / "model.pkl")
    found = learn.detect(SCENES[0], threshold=0)
    assert found.names and load_learner(tmp_path / "model.pkl").detect(SCENES[0], threshold=0) == found
    learn.save_pretrained(tmp_path / "folder")
    assert load_pretrained(tmp_path / "folder").detect(SCENES[0], threshold=0) == found


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_targets_that_come_back_as_detections_score_1(kind, monkeypatch):
    """The network gets pixels and labels from 1, and what it gives in those terms is read rightly."""
    dls, network = bunch(SCENES[:3] * 2, size=(128, 160), valid_pct=0, **PARTS[kind]), tiny(kind)
    learn, loader, given = detection_learner(dls, network), dls.test_dl(SCENES[:3]), []

    def echo(images, targets=None):
        given.extend(targets or ())
        for each in given:
            each["scores"] = torch.ones(len(each["labels"]))
            each |= {"keypoints_scores": torch.ones(len(each["labels"]), 3)} if "keypoints" in each else {}
        return (
            {} if targets else [each | ({"masks": each["masks"][:, None]} if "masks" in each else {}) for each in given]
        )

    monkeypatch.setattr(network, "forward", echo)
    learn.model.train()(*loader.one_batch())
    assert given[0]["labels"].tolist() == [1 + dls.vocab.index(name) for name in SCENES[0].names]
    assert np.allclose(
        given[0]["boxes"], SCENES[0].boxes * np.tile(np.divide((160, 128), SCENES[0].size), 2), atol=1e-3
    )
    assert list(learn.validate(dl=loader)) == pytest.approx([0, 1, 1, 1, 1], abs=0.04)


def test_the_blocks_size_holds_unless_the_model_has_its_own():
    default, seen = tiny("retina", 3), []
    for network, size in [(default, (64, 96)), (default, (32, 32)), (tiny("retina", min_size=128), (64, 96))]:
        hook = network.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[2:]))
        detection_learner(bunch(SCENES, size=size), network).detect(SCENES[0])
        hook.remove()
    assert seen == [(64, 96), (32, 32), (128, 192)]


def test_spare_classes_are_never_reported():
    learn = detection_learner(bunch(SCENES), network := tiny("retina", 6))
    network.head.classification_head.cls_logits.bias.data = torch.tensor([9.0, -200, 0, -200, 9, 9])
    network.detections_per_img = 1000
    assert set(learn.detect(SCENES[0], threshold=0).names) == {learn.dls.vocab[1]}


def test_models_that_do_not_fit_the_data_are_refused(tmp_path):
    for network, message in [
        (tiny("faster", 3), "num_classes=4"),
        (tiny("fcos", 2), "num_classes=4"),
        (tiny("mask"), "masks=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            detection_learner(bunch(SCENES), network)
    with pytest.raises(TypeError, match="network"):
        detection_learner(bunch(SCENES), tiny("ssd")).export_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize("add_na", [True, False])
def test_mixup_and_multi_scale_on_fastais_own_boxes(tmp_path, add_na):
    from fastai.vision.augment import Resize
    from fastai.vision.data import BBoxBlock, BBoxLblBlock, ImageBlock

    getters = [lambda i: SCENES[i].image.copy(), lambda i: SCENES[i].boxes, lambda i: SCENES[i].names]
    blocks = ImageBlock, BBoxBlock, BBoxLblBlock(add_na=add_na)
    dblock = DataBlock(
        blocks, n_inp=1, getters=getters, splitter=lambda _: ([0, 1, 2, 3], []), item_tfms=Resize(64, "squish")
    )
    dls = dblock.dataloaders(range(4), bs=4, shuffle=False, num_workers=0, device="cpu")
    images, boxes, labels = before = dls.one_batch()
    resize = MultiScale((1.5, 1.5), base_size_repeat=0)
    ((_, after, _),) = watch(dls, [DetectionMixUp(1, ratio=(0.6, 0.6)), resize, SaveMixedBatches(tmp_path)])
    resized = resize_batch(mix_batch(before, 0.6), (96, 128))
    assert list(map(type, resized)) == list(map(type, before)) and resized[1].img_size == (128, 96)
    assert len(list(tmp_path.iterdir())) == 4
    mixed = torch.nn.functional.interpolate(0.6 * images + 0.4 * images.roll(1, 0), 96, mode="bilinear")
    assert torch.allclose(after[0], mixed, atol=1e-5)
    for i in range(4):
        own, other = i + 1, (i - 1) % 4 + 1
        for got, had in zip(after[1:], (boxes, labels), strict=True):
            assert got[i, : own + other].tolist() == had[i, :own].tolist() + had[i - 1, :other].tolist()
            assert not got[i, own + other :].any()
