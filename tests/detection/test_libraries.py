"""torchvision's v2 transforms and albumentations' among a block's item_tfms."""

import os
import pickle

import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from fasttransform import Transform
from torchvision.transforms import v2

from detection.making import painted, with_extras
from detection.test_block import CHANNELS, bunch
from detection.test_rotation import SHIPS, drawn
from fastbunch import load_pretrained
from fastbunch.detection import CenterNet, detection_learner
from fastbunch.detection.lists import pack_detection
from helpers import same_batches

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for news
A = pytest.importorskip("albumentations")
needs_points = pytest.mark.skipif(not hasattr(v2, "SanitizeKeyPoints"), reason="needs torchvision 0.24")
ITEMS = [with_extras(painted(seed, (96, 80), 4)) for seed in range(8)]
PARTS = {"masks": True, "keypoints": True, "size": 96}


def yolo_compose(*steps, **filters):
    return A.Compose(list(steps), A.BboxParams("yolo", label_fields=["classes"], **filters))


MOVING = {
    "v2 crop": v2.Compose([v2.RandomCrop(60), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(min_size=9)]),
    "v2 list": [v2.RandomZoomOut(side_range=(1, 1.5)), v2.RandomIoUCrop(), v2.ToDtype(torch.float32, True)],
    "v2 turn": v2.RandomAffine(20, (0.2, 0.2)),
    "A crop": yolo_compose(A.RandomCrop(60, 60), A.HorizontalFlip(), min_visibility=0.3),
    "A list": [A.Affine(rotate=(-20, 20), p=1), A.OneOf([A.VerticalFlip(), A.HorizontalFlip()], p=0.7)],
}


@needs_points
@pytest.mark.parametrize("name", MOVING)
def test_boxes_masks_and_keypoints_move_with_the_pixels_in_training_only(name):
    options = {"augment": False, "valid_pct": 0.25, "group_similar": False, "bs": 6, **PARTS}
    dls, plain = bunch(ITEMS, item_tfms=MOVING[name], **options), bunch(ITEMS, **options)
    assert same_batches(dls.valid, plain.valid) and not same_batches([dls.one_batch()], [plain.one_batch()])
    n_checked = 0
    for _, item in dls.decode_batch(dls.one_batch()):
        for label, box, mask, points in zip(item.names, item.boxes, item.masks, item.keypoints, strict=True):
            if mask.sum() > 150:
                plane, (ys, xs) = item.image[..., CHANNELS[label]], mask.nonzero()
                assert np.median(plane[mask]) > 250
                assert (box[:2] <= [xs.min() + 3, ys.min() + 3]).all() and (
                    box[2:] >= [xs.max() - 2, ys.max() - 2]
                ).all()
                assert mask.sum() > 0.3 * np.prod(box[2:] - box[:2])
                assert all(plane[min(int(y), 95), min(int(x), 95)] > 200 for x, y, is_seen in points if is_seen)
                n_checked += 1
    assert n_checked >= 6


@needs_points
@pytest.mark.parametrize("flip", [v2.RandomHorizontalFlip(1), A.HorizontalFlip(p=1)], ids=["v2", "A"])
def test_a_flip_is_the_blocks_own_and_needs_the_pairing(flip):
    theirs = bunch(ITEMS, item_tfms=flip, augment=False, size=(80, 96), masks=True, keypoints=True).one_batch()
    ours = bunch(ITEMS, augment="flip", flip=1, size=(80, 96), masks=True, keypoints=True).one_batch()
    assert all(np.allclose(first, second, atol=1e-5) for first, second in zip(theirs, ours, strict=True))
    with pytest.raises(ValueError, match="give flip_idx"):
        bunch([item.replace(flip_idx=()) for item in ITEMS], item_tfms=flip, augment=False, **PARTS).one_batch()


@needs_points
@pytest.mark.parametrize("turn", [v2.RandomRotation(90), A.Rotate(90, p=1)], ids=["v2", "A"])
def test_rotated_boxes_turn(turn):
    dls = bunch(pack_detection(SHIPS), item_tfms=turn, augment=False, rotated=True, size=(120, 160))
    for _, item in dls.decode_batch(dls.one_batch()):
        is_white = item.image[..., 0] > 127
        assert (drawn(item.corners[0], item.size) != is_white).sum() < 0.1 * is_white.sum()


def test_a_composition_is_not_taken_apart():
    def share_flipped(transforms):
        dls = bunch([ITEMS[0]] * 24, item_tfms=transforms, augment=False, bs=24, size=(80, 96), as_float=False)
        return np.mean([(image.permute(1, 2, 0).numpy() != ITEMS[0].image).any() for image in dls.one_batch()[0]])

    flip = A.HorizontalFlip(p=1)
    assert 0.2 < share_flipped(A.Compose([flip], p=0.5)) < 0.8
    assert share_flipped(A.OneOf([flip, A.VerticalFlip(p=1)], p=0)) == share_flipped([flip, A.HorizontalFlip(p=1)]) == 0
    assert share_flipped([v2.RandomVerticalFlip(1), v2.RandomVerticalFlip(1)]) == 0


@pytest.mark.parametrize("options", [{}, {"tile": 64, "size": 32}], ids=["photos", "tiles"])
@pytest.mark.parametrize("name", ["v2 turn", "A list"])
def test_the_seed_decides_with_any_workers(name, options):
    items = [*ITEMS[:3], painted(9, (96, 80), 0)]
    alone, helped, plain = (
        bunch(items, **options, **more).train
        for more in ({"item_tfms": MOVING[name]}, {"item_tfms": MOVING[name], "num_workers": 1}, {})
    )
    copied, first = pickle.loads(pickle.dumps(alone)), list(alone)
    assert same_batches(first, helped) and same_batches(first, copied)
    assert not same_batches(first, alone) and not same_batches(first, plain)


@pytest.mark.parametrize(
    "normalize",
    [v2.Compose([v2.ToDtype(torch.float32, True), v2.Normalize([0.5] * 3, [0.2] * 3)]), A.Normalize()],
    ids=["v2", "A"],
)
def test_normalising_in_training_alone_is_refused(normalize):
    with pytest.raises(ValueError, match="fastai's Normalize"):
        bunch(ITEMS, item_tfms=normalize).one_batch()


def test_detect_and_an_export_are_not_augmented(tmp_path):
    learn = detection_learner(bunch(ITEMS, item_tfms=[MOVING["v2 turn"], MOVING["A crop"]]), CenterNet(3, width=4))
    found = detection_learner(bunch(ITEMS), learn.model).detect(ITEMS[0], threshold=0)
    learn.export(tmp_path / "model.pkl")
    assert (
        found
        == learn.detect(ITEMS[0], threshold=0)
        == load_learner(tmp_path / "model.pkl").detect(ITEMS[0], threshold=0)
    )


@pytest.mark.parametrize("name", ["v2 crop", "A crop"])
def test_a_models_folder_keeps_its_tiles_and_needs_no_augmentation(tmp_path, name):
    dls = bunch(pack_detection(SHIPS), item_tfms=MOVING[name], tile=96, size=64, rotated=True)
    learn = detection_learner(dls)
    loaded = load_pretrained(learn.save_pretrained(tmp_path / "model"))
    found = loaded.detect(SHIPS[0], threshold=0)
    assert loaded.dls.tile == 96 and found == learn.detect(SHIPS[0], threshold=0) and len(found.corners)


def test_one_that_is_added_to_a_loader_is_refused():
    dls = bunch(ITEMS)
    dls.add_tfms([Transform(v2.RandomVerticalFlip(1))], "after_item")
    with pytest.raises(TypeError, match="in item_tfms"):
        dls.one_batch()
