"""The head that predicts angles, and suppression and AP by rotated overlap."""

import json
import math

import cv2
import numpy as np
import pytest
import torch
from fastai.learner import Learner

import simdevice
from detection.test_learner import NoLoss, bunch
from fastbunch import load_pretrained
from fastbunch.detection import CenterLoss, CenterNet, DetectionItem, deim_schedule, detection_learner
from fastbunch.detection.geometry import box_corners, corners_of, rectangles_of
from fastbunch.detection.models.merging import merge_boxes
from fastbunch.detection.models.metrics import compare, mean_precisions
from fastbunch.detection.overlap import ious
from helpers import quietly


def ship(seed, size=(64, 48)):
    """One bright bar of 28 by 8 at any angle, which is also its own mask."""
    rng, pixels = np.random.default_rng(seed), np.full((*size[::-1], 3), seed % 40, np.uint8)
    corners = corners_of(np.array([[*rng.uniform(16, np.subtract(size, 16)), 28, 8, rng.uniform(0, math.pi)]]))
    cv2.fillPoly(pixels, ((corners - 0.5) * 16).round().astype(np.int32), (255, 255, 255), cv2.LINE_AA, 4)
    return DetectionItem(pixels, names=["ship"], corners=corners, masks=[corners.reshape(1, 8).tolist()])


def ships(n, **options):
    return bunch([ship(seed) for seed in range(n)], **{"rotated": True, "size": (48, 64), "augment": "flip"} | options)


def test_overlaps_are_those_of_the_drawn_shapes():
    rng = np.random.default_rng(0)
    rectangles = rng.uniform([24, 24, 4, 4, -3], [40, 40, 30, 30, 3], (12, 5))
    rectangles[8:] = rectangles[0] + [[0] * 5, [1e-4, 0, 0, 0, 1e-6], [0, 0, -2, 0, 0], [0, 0, 0, 0, math.pi]]
    points = (np.indices((640, 640)).reshape(2, -1).T + 0.5) / 10
    inside = []
    for x, y, width, height, angle in rectangles:
        along = (points - [x, y]) @ [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
        inside.append((np.abs(along) < [width / 2, height / 2]).all(1))
    shared = np.float32(inside) @ np.float32(inside).T
    expected = shared / (shared.diagonal()[:, None] + shared.diagonal() - shared)
    corners = corners_of(rectangles) + 20_000
    assert np.allclose(ious(corners, corners), expected, atol=0.005)
    assert np.array_equal(ious(corners, corners, least=0.5) > 0.5, ious(corners, corners) > 0.5)


@pytest.mark.parametrize("scale", [0.1, 1, 300])
def test_overlaps_of_boxes_whose_edges_lie_on_one_line(scale):
    low, sides = np.random.default_rng(0).integers(1, 5, (2, 100, 2))
    shared = (np.minimum((low + sides)[:, None], low + sides) - np.maximum(low[:, None], low)).clip(0).prod(2)
    corners = box_corners(np.c_[low, low + sides]) @ [[0.8, 0.6], [-0.6, 0.8]] * scale
    assert np.allclose(ious(corners, corners), shared / (sides.prod(1)[:, None] + sides.prod(1) - shared), atol=1e-3)


def test_crossing_boxes_are_kept_and_one_box_under_two_angles_is_merged():
    rows = [
        [0.5, 0.5, 0.4, 0.2, 0.9, 0, 0.78],
        [0.5, 0.5, 0.4, 0.2, 0.8, 0, -0.78],
        [0.5, 0.5, 0.1, 0.8, 0.7, 0, -0.78],
    ]
    merged = merge_boxes(torch.tensor([rows]), 3, (200, 100))[0]
    assert torch.allclose(merged[:2], torch.tensor(rows[:2])) and merged[2, 4] == 0


def test_ap_goes_by_rotated_overlap():
    def figures(angle, length=28):
        corners = [corners_of(np.array([[32, 24, *each]])) for each in ([28, 4, math.pi / 4], [length, 4, angle])]
        item, result = (ship(0).replace(corners=each, masks=None, scores=[1]) for each in corners)
        return mean_precisions([compare(item, result, ["ship"])[""]], "", 1, 100)

    assert figures(math.pi / 4) == pytest.approx((1, 1)) and figures(-math.pi / 4) == (0, 0)
    assert figures(math.pi / 4, 28 * 0.72) == pytest.approx((0.5, 1))


@pytest.mark.parametrize("options", [{"size": 96}, {"size": 96, "fit": "letterbox"}, {"item_tfms": lambda item: item}])
def test_the_targets_as_detections_score_1_and_lie_in_the_photos_pixels(options):
    class Finished(NoLoss):
        activation = decodes = staticmethod(lambda out: out)

    class Oracle(torch.nn.Linear):
        def forward(self, images):
            return torch.cat([boxes, torch.ones_like(angles), 0 * angles, angles], -1)

    dls = ships(8, **options)
    _, boxes, *_, angles = dls.valid.one_batch()
    learn = detection_learner(dls, Oracle(1, 1), loss_func=Finished())
    assert learn.validate()[1] == pytest.approx(1)
    for found, item in zip(learn.detect(dls.valid.items), dls.valid.items, strict=True):
        assert np.allclose(rectangles_of(found.corners), rectangles_of(item.corners), atol=0.01)


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    learn = detection_learner(ships(96, masks=True, bs=8), CenterNet(1, width=16, masks=True, rotated=True))
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(16, 0.02)
    return learn


@pytest.mark.parametrize("tta", [False, True])
def test_the_default_head_learns_every_angle(trained, tta):
    items = trained.dls.valid.items
    for found, item in zip(trained.detect(items, threshold=0, tta=tta), items, strict=True):
        assert ious(found.corners[:1], item.corners).item() > 0.5
        assert (found.masks[0] & item.masks[0]).sum() > 0.5 * (found.masks[0] | item.masks[0]).sum()


@pytest.mark.whole
def test_results_and_onnx_carry_the_angle(trained, tmp_path):
    import onnxruntime

    found = trained.detect(ship(200))
    (row,) = json.loads(trained.save_coco(found, tmp_path / "results.json").read_text())
    assert row["corners"] == found.corners.ravel().tolist()
    trained.save_pretrained(tmp_path / "folder")
    assert load_pretrained(tmp_path / "folder").detect(ship(200)) == found
    assert trained.confusion_matrix().loc["ship", "ship"] == 24
    images, wanted = trained.dls.valid.one_batch()[0], trained.get_preds(with_decoded=True)[2][:8, 0, :7]
    (rows,) = onnxruntime.InferenceSession(trained.export_onnx(tmp_path / "a.onnx")).run(
        None, {"images": images.numpy()}
    )
    assert np.allclose(rows[:, 0, 4:7], wanted[:, 4:], atol=1e-3) and np.allclose(
        rows[:, 0, :4], wanted[:, :4], atol=0.06
    )


def test_a_step_does_not_wait_for_the_device(sim):
    learn = detection_learner(ships(12, device=sim), cbs=deim_schedule(stages=(0, 1, 1), mixup_prob=1))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=(steps := simdevice.StepWaits()))
    assert steps.found == [] and math.isfinite(learn.final_record[1])


def test_a_model_and_a_block_that_disagree_are_refused():
    with quietly():
        upright = ships(8, rotated=False)
    for dls, model in [(ships(8), CenterNet(1)), (ships(8, size=64), "d_fine"), (upright, CenterNet(1, rotated=True))]:
        with pytest.raises(ValueError, match="both the block and the model"):
            detection_learner(dls, model)
    with pytest.raises(ValueError, match="both the block and the model"):
        Learner(ships(8), CenterNet(1), loss_func=CenterLoss()).validate()
