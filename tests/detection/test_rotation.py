"""Vertical flips, turns and rotated boxes, from the item to the batch and back."""

import cv2
import numpy as np
import pytest
import torch

from detection.making import painted, with_extras
from detection.test_block import bunch
from fastbunch import DataError, DataWarning
from fastbunch.detection import DetectionItem, original_layout, read_detection
from fastbunch.detection.callbacks.batches import mix_batch
from fastbunch.detection.geometry import corners_of, cut_rectangles, hulls_of, rectangles_of
from fastbunch.detection.layout import named
from fastbunch.detection.lists import pack_detection


def drawn(corners, size):
    "The pixels whose centres lie in a convex polygon."
    centres = np.indices(size[::-1])[::-1].transpose(1, 2, 0)[:, :, None] + 0.5 - corners
    edges = np.roll(corners, -1, 0) - corners
    sides = centres[..., 0] * edges[:, 1] - centres[..., 1] * edges[:, 0]
    return (sides >= 0).all(2) | (sides <= 0).all(2)


def ship(seed, size=(160, 120)):
    "One white rectangle, at any angle."
    rng = np.random.default_rng(seed)
    corners = corners_of(np.array([[*rng.uniform(0.4, 0.6, 2) * size, 70, 24, rng.uniform(0, np.pi)]]))
    return DetectionItem(
        np.where(drawn(corners[0], size), 255, 9 + seed).astype(np.uint8), names=["ship"], corners=corners
    )


SHIPS = [ship(seed) for seed in range(8)]


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
@pytest.mark.parametrize(
    "recipe",
    [
        {"augment": False},
        {"mosaic": 0, "flip_vert": 0.5},
        {"mosaic": 1, "max_rotate": 180},
        {"augment": "deim", "crop": 0, "flip_vert": 0.5},
        {"augment": "flip", "max_rotate": 45},
    ],
    ids=str,
)
def test_the_angle_survives_every_augmentation(fit, recipe):
    dls = bunch(pack_detection(SHIPS), size=(128, 144), fit=fit, color=0, fill=0, rotated=True, **recipe)
    n_checked = 0
    for batch in dls.train:
        assert batch[6].shape == (*batch[2].shape, 1) and batch[6].abs().max() <= np.pi / 4 + 1e-6
        for _, item in dls.decode_batch(batch):
            is_white, is_in_view = item.image[..., 0] > 127, item.image.any((1, 2))[:, None] & item.image.any((0, 2))
            for corners in item.corners:
                if (inside := drawn(corners, item.size) & is_in_view).sum() > 200:
                    assert is_white[inside].mean() > 0.85
                    n_checked += 1
            if len(item.names) == 1 and not recipe.get("mosaic") and recipe.get("augment") != "deim":
                assert is_white[~inside].sum() < 0.1 * is_white.sum()
    assert n_checked >= 4


def test_a_stretch_is_undone_and_an_upright_box_is_as_it_was():
    items = pack_detection([*SHIPS[:3], painted(3)])
    dls = bunch(items, size=(48, 96), rotated=True, areas=True, augment=False, shuffle=False)
    tensors = {name: part.numpy() for name, part in named(dls.one_batch()).items()}
    for row, item in enumerate(SHIPS[:3]):
        back = dls.encoder.original_corners(tensors["boxes"][row, :1], tensors["angles"][row, :1], item.size)
        assert np.allclose(rectangles_of(back), rectangles_of(item.corners), atol=1e-3)
    with pytest.warns(DataWarning, match="`rotated=True` keeps their angles"):
        upright = bunch(items, size=(48, 96), augment=False, shuffle=False).one_batch()[1]
    assert np.allclose(tensors["boxes"][3], upright[3]) and np.allclose(tensors["angles"][3], 0)
    mixed = original_layout(mix_batch(dls.one_batch(), 0.5))[1][1]
    assert mixed["angles"][:, 0].tolist() == tensors["angles"][[1, 0], 0, 0].tolist()


def test_a_cut_rectangle_is_the_tightest_at_its_angle():
    rng, view = np.random.default_rng(0), (0, 0, 40, 30)
    rectangles = rng.uniform([-10, -10, 5, 5, -3], [50, 40, 70, 20, 3], (200, 5))
    frame = np.float32([[0, 0], [40, 0], [40, 30], [0, 30]])
    for whole, corners, cut in zip(rectangles, corners_of(rectangles), cut_rectangles(rectangles, view), strict=True):
        area, shared = cv2.intersectConvexConvex(np.float32(corners), frame)
        cos, sin = np.cos(whole[4]), np.sin(whole[4])
        sides = np.ptp(shared[:, 0] @ [[cos, -sin], [sin, cos]], axis=0) if area > 0 else [0, 0]
        assert np.allclose(cut[2:], [*sides, whole[4]], atol=1e-3)


@pytest.mark.parametrize("augment", [True, "flip", "deim"])
def test_one_flip_swaps_keypoints_and_two_do_not(augment):
    item = with_extras(painted(3, (64, 64)))
    still = {"mosaic": 0, "color": 0, "zoom_out": 0, "crop": 0, "augment": augment, "as_float": False}
    for flip, order in [(0, [0, 2, 1]), (1, [0, 1, 2])]:
        batch = bunch([item], flip=flip, flip_vert=1, masks=True, keypoints=True, **still).one_batch()
        axes = (0, 1)[: 1 + flip]
        assert np.array_equal(batch[0][0].permute(1, 2, 0), np.flip(item.image, axes))
        assert np.array_equal(batch[6][0] > 0, np.flip(item.masks, np.add(axes, 1)))
        points = item.keypoints[:, order, :2] / 64
        assert np.allclose(batch[7][0, ..., :2], np.where([flip, 1], 1 - points, points))


@pytest.mark.parametrize("augment", [True, "flip"])
def test_a_turn_moves_boxes_masks_and_keypoints_with_the_pixels(augment):
    items = [with_extras(painted(seed, (96, 64), 1)) for seed in range(8)]
    options = {"mosaic": 0, "color": 0, "max_rotate": 180, "masks": True, "keypoints": True, "augment": augment}
    dls = bunch(items, size=96, bs=8, **options)
    shown = [item for _, item in dls.decode_batch(dls.one_batch()) if item.names]
    for item in shown:
        is_painted, (x, y, is_seen) = item.image.max(2) > 200, item.keypoints[0, 0]
        ys, xs = is_painted.nonzero()
        assert np.abs(item.boxes[0] - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).max() < 3
        assert (item.masks[0] != is_painted).sum() < 0.15 * len(xs) and (not is_seen or is_painted[int(y), int(x)])
    assert len(shown) > 4 and min(item.masks.sum() / item.areas[0] for item in shown) < 0.7


def test_corners_that_are_left_behind_are_refused():
    def moved(item, **more):
        return item.replace(image=item.image[:, 20:], boxes=item.boxes - [20, 0, 20, 0], **more)

    options = {"rotated": True, "augment": False}
    with pytest.raises(DataError, match="moved without its corners"):
        bunch(pack_detection(SHIPS), item_tfms=moved, **options).one_batch()
    dls = bunch(pack_detection(SHIPS), item_tfms=lambda item: moved(item, corners=item.corners - [20, 0]), **options)
    assert torch.equal(dls.one_batch()[5], torch.tensor([[140, 120]] * 4))


def test_a_saved_list_keeps_corners(tmp_path):
    pack_detection([SHIPS[0], painted(0)]).save(tmp_path / "list.npz")
    first, second = read_detection(tmp_path / "list.npz")
    assert first == SHIPS[0] and second.corners is None and np.array_equal(first.boxes, hulls_of(first.corners))


@pytest.mark.parametrize(
    "bad", [{"rotated": True}, {"flip_vert": 2}, {"max_rotate": -1}, {"max_rotate": 9, "augment": False}], ids=str
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        bunch([painted(0)], **bad)


def test_fewer_boxes_take_their_other_fields_along():
    item = with_extras(painted(3)).replace(names="abca", scores=[0.1, 0.2, 0.3, 0.4], crowd=[0, 0, 1, 0])
    assert item.replace(boxes=item.boxes[[3, 0]]) == item.select([3, 0])
    cropped = item.replace(boxes=item.boxes[2:] - 1, names="ca")
    assert cropped == item.select([2, 3]).replace(boxes=item.boxes[2:] - 1)
    with pytest.raises(DataError, match="`select` them first, or give their masks and keypoints and crowd"):
        item.replace(boxes=item.boxes[:1] - 1, names="a")
