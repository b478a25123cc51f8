"""Batches: the recipe, alignment, the cache and the layouts."""

import numpy as np
import pytest
import torch
from fastai.data.core import Datasets
from fastai.data.transforms import Normalize
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from detection.making import COLORS, painted, with_extras, write_coco, write_voc
from fastbunch import DataError, DataWarning, mix
from fastbunch.detection import (
    AugmentDetection,
    DetectionDataBunch,
    DetectionItem,
    EncodeDetection,
    ToDetectionItem,
    original_layout,
    read_detection,
)
from fastbunch.detection.augment.encoding import to_corners
from fastbunch.detection.augment.pixels import paint, sketch
from fastbunch.detection.augment.pyramids import pyramid
from fastbunch.detection.augment.recipe import Recipe, _iou_crop, draw_scene
from fastbunch.detection.callbacks.batches import mix_batch, resize_batch
from helpers import same_batches

CHANNELS = {name: color.index(255) for name, color in COLORS.items()}
CHANCES = st.sampled_from([0, 0.5, 1])


def bunch(items, **options):
    return DetectionDataBunch.from_source(items, **{"bs": 4, "size": 64, "valid_pct": 0, "device": "cpu", **options})


@pytest.fixture(scope="module")
def scenes():
    """Each box's area is a code for its colour, and the last box of each image with three or more is a crowd."""
    items = [with_extras(painted(seed)) for seed in range(8)]
    items = [item.replace(areas=[CHANNELS[name] for name in item.names]) for item in items]
    return read_detection([item.replace(crowd=np.arange(len(item.names)) == 2) for item in items])


@settings(max_examples=40)
@given(
    chances=st.fixed_dictionaries(dict.fromkeys(["mosaic", "zoom_out", "crop", "flip"], CHANCES)),
    fit=st.sampled_from(["stretch", "letterbox"]),
    size=st.sampled_from([96, (64, 128)]),
    shape=st.sampled_from([None, (64, 96), (128, 128)]),
    ratio=st.sampled_from([None, 0.45]),
    seed=st.integers(0, 10_000),
    augment=st.sampled_from([True, "deim"]),
)
@example(  # A box of 8 pixels that is resampled three times
    chances={"mosaic": 1, "zoom_out": 1, "crop": 0, "flip": 0},
    fit="letterbox",
    size=96,
    shape=(128, 128),
    ratio=0.45,
    seed=4850,
    augment="deim",
)
def test_painted_boxes_are_found_under_their_labels(scenes, chances, fit, size, shape, ratio, seed, augment):
    extras = {"masks": True, "keypoints": True, "areas": True}
    dls = bunch(scenes, size=size, fit=fit, color=0, seed=seed, augment=augment, **extras, **chances)
    batch = dls.one_batch()
    batch = mix_batch(batch, ratio) if ratio else batch
    images, boxes, labels, weights, _, _, masks, keypoints, areas = resize_batch(batch, shape) if shape else batch
    size, n_checked = (images.shape[3], images.shape[2]), 0
    for row, column in (labels >= 0).nonzero().tolist():
        channel, box = CHANNELS[dls.vocab[labels[row, column]]], to_corners(boxes[row].numpy(), size)[column]
        plane, mask, weight = images[row, channel].numpy(), masks[row, column].numpy() > 0, weights[row, column].item()
        assert areas[row, column] == channel and (box > -1e-3).all() and (box[2:] < np.add(size, 1e-3)).all()
        if (box[2:] - box[:2]).min() < 8:
            continue
        ys, xs = mask.nonzero()
        assert (
            np.abs([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1] - box).max() <= 0.15 * (box[2:] - box[:2]).max() + 3
        )
        # Resampling blurs an edge, but leaves it half bright where it was, and the inside as bright as before.
        inside = ndimage.binary_erosion(mask)
        assert np.mean(plane[mask] > 0.5 * weight) > 0.8 and np.median(plane[inside]) > 0.9 * weight
        x, y, is_seen = keypoints[row, column, 0].numpy() * [*size, 1]
        at = min(int(y), size[1] - 1), min(int(x), size[0] - 1)
        assert not is_seen or plane[at] > (0.8 if inside[at] else 0.5) * weight
        if (box[2:] - box[:2]).min() >= 11:  # A smaller box had 8 pixels or fewer before resizing, and is mostly edge
            assert np.median(plane[mask]) > 0.9 * weight and (not is_seen or plane[at] > 0.8 * weight)
        n_checked += 1
    assume(n_checked)  # Hypothesis draws again, and fails the test if it seldom finds a box that is large enough


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
@pytest.mark.parametrize("recipe", [{"augment": "deim"}, {"mosaic": 0}], ids=["deim", "gentle"])
def test_nothing_painted_lies_outside_a_box_and_boxes_are_tight(fit, recipe):
    dls = bunch([painted(seed) for seed in range(16)], size=128, fit=fit, color=0, crop=0, fill=0, **recipe)
    for images, boxes, labels, *_ in dls.train:
        for image, own, names in zip(images.numpy(), boxes.numpy(), labels.tolist(), strict=True):
            is_painted = image > 0.7
            for box, label in zip(to_corners(own, (128, 128)), names, strict=True):
                if label >= 0:
                    left, top, right, bottom = (box + [-1, -1, 2, 2]).clip(0).astype(int)
                    channel = CHANNELS[dls.vocab[label]]
                    is_painted[channel, top:bottom, left:right] = False
                    inside = image[channel, top:bottom, left:right] > 0.5
                    if min(inside.shape) > 8:  # The tip of a sliver is too faint to see
                        assert inside.any(0).sum() >= right - left - 7 and inside.any(1).sum() >= bottom - top - 7
            assert is_painted.sum() < 20  # Slivers under a pixel wide have no box


def test_colour_changes_pixels_but_no_target_and_no_black_bar(scenes):
    options = {"fit": "letterbox", "size": (32, 128), "augment": "deim"}
    plain, colored = (bunch(scenes, color=p, **options).one_batch() for p in (0, 1))
    assert same_batches([plain[1:]], [colored[1:]]) and (plain[0] != colored[0]).flatten(1).any(1).all()
    assert not colored[0][..., 0].any()


def test_crops_keep_to_the_recipe():
    rng, boxes, shares = np.random.default_rng(0), np.array([[10.0, 10, 60, 60], [70, 70, 90, 95]]), []
    for _ in range(300):
        window, kept = _iou_crop(np.array([0.0, 0, 100, 100]), boxes, rng)
        (width, height), centres = window[2:] - window[:2], (boxes[:, :2] + boxes[:, 2:]) / 2
        assert 30 <= min(width, height) and 0.5 <= width / height <= 2 and window.min() >= 0 and window.max() <= 100
        assert kept.any() and (kept == ((window[:2] < centres) & (centres < window[2:])).all(1)).all()
        shares.append(width < 100)
    assert 0.6 < np.mean(shares) < 0.9


def test_zooming_out_is_one_to_four_times_and_mosaics_skip_it():
    rng, box = np.random.default_rng(0), np.array([[0.0, 0, 100, 100]])
    scales = [
        draw_scene([(100, 100)], [box], Recipe(zoom_out=1), (100, 100), "stretch", rng).matrices[0, 0, 0]
        for _ in range(200)
    ]
    assert 0.25 <= min(scales) < 0.27 and 0.9 < max(scales) <= 1
    for _ in range(50):
        scene = draw_scene([(100, 100)] * 4, [box] * 4, Recipe(1, 0, 1, 1), (200, 200), "stretch", rng)
        cos, sin = scene.matrices[0, :2, 0]
        assert 0.5 <= np.hypot(cos, sin) <= 1.5 and abs(np.degrees(np.arctan2(sin, cos))) <= 10


def test_a_flip_swaps_left_and_right_keypoints(tmp_path):
    source = write_coco(tmp_path, [with_extras(painted(3))])
    for flip in (0, 1):
        batch = bunch(source, mosaic=0, zoom_out=0, crop=0, flip=flip, keypoints=True).one_batch()
        middle, left, right = batch[6][0, :, :, 0].T
        assert torch.allclose(middle, batch[1][0, :, 0]) and (left < middle).all() and (middle < right).all()


def test_a_mosaic_has_one_size_and_one_id_for_each_image(scenes):
    batch = bunch(scenes, mosaic=1, augment="deim").one_batch()
    assert batch[5].tolist() == scenes[batch[4].numpy()].sizes.tolist() and (batch[2] >= 0).sum(1).max() > 4
    assert all(each["orig_size"].shape == (2,) and each["image_id"].shape == (1,) for each in original_layout(batch)[1])


def test_shrinking_keeps_thin_lines():
    lines = np.zeros((256, 256, 3), np.uint8)
    lines[:, 4::8] = 255
    item = DetectionItem(lines, [[0, 0, 256, 256]], ["lines"])
    for _ in range(8):
        shown = AugmentDetection(256, augment="deim", color=0, zoom_out=1, crop=0)(item, split_idx=0)
        left, top, right, bottom = shown.boxes[0].round().astype(int)
        row = shown.image[(top + bottom) // 2, left:right, 0].astype(int)
        assert np.convolve(row, np.ones(-(-len(row) // 32) + 1), "valid")[1:-1].min() > 20


def test_images_without_boxes_and_classes_outside_the_vocabulary():
    empty = bunch([painted(0, n_boxes=0), painted(1, n_boxes=0)], vocab=["red"], mosaic=1).one_batch()
    assert empty[2].tolist() == [[-100], [-100]] and original_layout(empty)[1][0]["boxes"].shape == (0, 4)
    with pytest.raises(DataError, match="no training item has a box"):
        bunch([painted(0, n_boxes=0)])
    with pytest.warns(DataWarning, match="class 'blue': not in the vocabulary"):
        dls = bunch([painted(3)], vocab={"red": "r1", "green": 5}, augment=False)
    assert dls.one_batch()[2].shape == (1, 2) and dls.category_ids == {"red": "r1", "green": 5}


@pytest.mark.parametrize("budget", [0, 3e-5, 1])
def test_the_cache_keeps_to_its_budget_and_changes_nothing(tmp_path, cache, budget):
    items = read_detection(write_voc(tmp_path, [painted(seed) for seed in range(8)]), n_workers=0)
    dls = bunch(items, size=48, augment="deim", cache_gb=budget)
    batches = list(dls.train)
    files = list(cache.glob("detection-pixels*/*.npz"))
    assert len(files) == bool(budget) and sum(np.load(file)["pixels"].nbytes for file in files) <= budget * 1e9
    assert same_batches(batches, bunch(items, size=48, augment="deim", cache_gb=0).train)
    assert same_batches(bunch(items, size=24, cache_gb=budget).train, bunch(items, size=24, cache_gb=0).train)
    (tmp_path / "JPEGImages/scene007.png").unlink()
    if budget == 1:
        assert len(list(dls.train)) == 2
    else:
        with pytest.raises(DataError, match="scene007.png: no such file"):
            list(dls.train)


def test_large_batches_that_are_kept_are_never_overwritten(scenes):
    for as_float in (False, True):
        dls = bunch(scenes, size=320, as_float=as_float)
        kept = [(batch[0][1, :, 100:].numpy(), batch[0][1, :, 100:].clone()) for _ in range(3) for batch in dls.train]
        assert all(np.array_equal(view, copy) for view, copy in kept)
        dls.train.set_epoch(0)
        assert all(torch.equal(batch[0][1, :, 100:], copy) for batch, (_, copy) in zip(dls.train, kept, strict=False))


def test_a_worker_can_draw_after_this_process_has(scenes):
    assert same_batches(list(bunch(scenes, size=512).train), bunch(scenes, size=512, num_workers=1, timeout=60).train)


def test_rows_do_not_depend_on_the_batch_size(scenes):
    first, second = (torch.cat([batch[0] for batch in bunch(scenes, bs=bs).train]) for bs in (2, 8))
    assert torch.equal(first, second)


def test_the_layouts(tmp_path):
    items = read_detection(
        write_coco(tmp_path, [with_extras(painted(seed, (60, 40))) for seed in range(4)]), n_workers=0
    )
    dls = bunch(items, augment=False, shuffle=False, as_float=False, masks=True, keypoints=True)
    images, targets = original_layout(dls.one_batch(), items=dls.train.items)
    assert images.dtype == torch.float32 and images.is_contiguous() and images.max() == 1
    for number, (item, target) in enumerate(zip(items, targets, strict=True)):
        assert "mixup" not in target and [dls.vocab[label] for label in target["labels"]] == item.names
        assert np.allclose(target["area"], item.areas) and target["orig_size"].tolist() == [60, 40]
        assert (target["image_id"].item(), target["idx"].item(), target["masks"].dtype) == (
            100 + number,
            number,
            torch.bool,
        )
    for target in original_layout(mix_batch(dls.one_batch(), 0.5), style="transformers")[1]:
        assert len({len(target[key]) for key in "boxes class_labels area iscrowd masks keypoints mixup".split()}) == 1
        assert (target["orig_size"].tolist(), target["size"].tolist()) == ([40, 60], [64, 64])


def test_the_transforms_give_the_loaders_tensors_in_stock_datasets(scenes):
    datasets = Datasets(list(scenes), [[ToDetectionItem(), EncodeDetection((32, 48), fit="letterbox")]])
    batch = bunch(scenes, size=(32, 48), fit="letterbox", augment=False, shuffle=False, as_float=False).one_batch()
    for row in range(4):
        is_real = batch[2][row] >= 0
        assert same_batches([datasets[row][0]], [(batch[0][row], batch[1][row, is_real], batch[2][row, is_real])])


def test_fastais_transforms_take_effect_or_are_refused(scenes):
    from fastai.vision.augment import Flip, Resize
    from torchvision.transforms import RandomVerticalFlip, v2

    plain, normal = bunch(scenes), bunch(scenes, batch_tfms=Normalize.from_stats([0.5] * 3, [0.25] * 3, cuda=False))
    assert same_batches([((plain.one_batch()[0] - 0.5) / 0.25, *plain.one_batch()[1:])], [normal.one_batch()])
    assert normal.decode_batch(normal.one_batch())[0][0] == plain.decode_batch(plain.one_batch())[0][0]
    refused = {"batch_tfms": [Flip(), v2.RandomVerticalFlip(1)], "item_tfms": [Resize(32), RandomVerticalFlip(1)]}
    for options in ({name: each} for name, transforms in refused.items() for each in transforms):
        with pytest.raises(TypeError, match="does not know these boxes"):
            bunch(scenes, **options).one_batch()


@pytest.mark.parametrize(
    "bad",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"fit": "pad"},
        {"crop": 2},
        {"fill": 256},
        {"fill": "red"},
        {"balance": 2},
        {"cache_gb": -1},
        {"value_range": (5, 1)},
        {"flip_idx": [1, 0]},
        {"vocab": "ab"},
        {"masks": True},
        {"keypoints": True},
    ],
    ids=str,
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        bunch([painted(0)], **bad)


def flat(color, name="a", size=48):
    return DetectionItem(np.full((size, size, 3), color, np.uint8), [[8, 8, 20, 20]], [name])


@pytest.mark.parametrize("augment", [True, "deim"])
def test_the_fill_covers_the_canvas_and_the_bars(augment):
    def colors(**options):
        items = [flat((200, 100, 50))] * 8
        images = bunch(items, bs=8, color=0, zoom_out=1, augment=augment, as_float=False, **options).one_batch()[0]
        return set(map(tuple, images.permute(0, 2, 3, 1).reshape(-1, 3).tolist()))

    bars = {"fit": "letterbox", "size": (32, 96)}
    assert ((0, 0, 0) in colors()) == (augment == "deim") and (0, 0, 0) in colors(fill="black") & colors(**bars)
    assert colors(fill="mean", **bars) == {(200, 100, 50)}
    assert (1, 2, 3) in colors(fill=(1, 2, 3)) and (0, 0, 0) not in colors(fill=114, **bars)


def test_the_gentle_recipe_keeps_scales_and_drops_only_slivers():
    rng, boxes = np.random.default_rng(0), np.array([[0.0, 0, 30, 30], [40, 40, 60, 60], [80, 50, 100, 70]])
    fates, owners = set(), set()
    for n in [1, 4] * 100:
        scene = draw_scene([(100, 100)] * n, [boxes] * n, Recipe(1, 0, 0.5, 0.8, 0, True), (100, 100), "stretch", rng)
        scales = scene.matrices[:, [0, 1], [0, 1]]
        assert 1 / 1.301 < scales.min() and scales.max() < 1.301
        whole = (boxes.reshape(3, 2, 2) * scales[:, None, None] + scene.matrices[:, None, None, :2, 2]).reshape(
            -1, 2, 2
        )
        visible = np.diff(whole.clip(0, 100), axis=1).prod(2)[:, 0] / np.diff(whole, axis=1).prod(2)[:, 0]
        assert scene.kept.tolist() == np.flatnonzero(visible >= 0.25).tolist()
        fates |= set(np.digitize(visible, [1e-6, 0.25, 0.999]))
        owners |= set(scene.owners)
    assert fates == owners == {0, 1, 2, 3}


def test_upright_tiles_are_drawn_as_any_other_image_is():
    rng = np.random.default_rng(0)
    for size in [(64, 48), (31, 50), (2, 1)] * 8:
        levels = pyramid(rng.integers(64, 192, (*size[::-1], 3), dtype=np.uint8), [size] * 3)
        scene = draw_scene([size], [np.empty((0, 4))], Recipe(0, 1, 1, 1, 0.5, True), (70, 50), "stretch", rng)
        ours, theirs = np.empty((2, 50, 70, 3), np.uint8)
        paint(sketch(scene, [levels], [size], (9, 9, 9)), ours)
        paint(sketch(scene._replace(is_gentle=False), [levels], [size], (9, 9, 9)), theirs)
        assert np.abs(ours.astype(int) - theirs).max() <= 3


def test_a_crop_is_made_from_more_detail_than_the_output_has(monkeypatch):
    stripes = np.zeros((400, 400, 3), np.uint8)
    stripes[:, np.arange(400) % 14 < 7] = 255  # A pair is 2.2 pixels wide at the output's size

    def contrast():
        items = [DetectionItem(stripes, [[0, 0, 400, 400]], ["a"])] * 8
        return bunch(items, bs=8, crop=1, color=0, mosaic=0, zoom_out=0).one_batch()[0].std(3).max()

    detailed = contrast()
    monkeypatch.setattr(Recipe, "detail", 1.0)
    assert detailed > 1.2 * contrast()


@pytest.mark.parametrize("slow", [False, True])
def test_a_mixture_gives_the_datasets_index_and_partners_that_it_draws(slow):
    lists = [
        read_detection([flat(first + i, name) for i in range(4)]) for first, name in [(10, "a"), (50, "b"), (90, "c")]
    ]
    options = {"color": 0, "as_float": False, "item_tfms": (lambda item: item) if slow else None}
    dls = bunch(mix(lists, [3, 1, 0]), mosaic=0, **options)
    rows = [(image[0, 32, 32], i) for batch in dls.train for image, i in zip(batch[0], batch[4].tolist(), strict=True)]
    assert all(grey == dls.train.items[i].image[0, 0, 0] for grey, i in rows) and sum(i < 4 for _, i in rows) == 9
    assert all(batch[0].max() < 90 for batch in bunch(mix(lists, [3, 1, 0]), mosaic=1, **options).train)


def test_rare_classes_are_repeated_in_training_only():
    items = read_detection([flat(i, "rare" if i == 0 else "common", 24) for i in range(16)])
    dls = bunch(items, bs=1, size=16, balance=9 / 16, augment=False)
    assert np.bincount([batch[4].item() for batch in dls.train]).tolist() == [3] + [1] * 15
    assert len(dls.test_dl(items)) == 16
    mixed = bunch(mix([items[:8], items[8:]]), bs=1, size=16, balance=9 / 16, augment=False)
    counts = np.bincount([batch[4].item() for _ in range(5) for batch in mixed.train])
    assert counts[0] == pytest.approx(12, abs=1) and counts[8:].sum() == pytest.approx(40, abs=1)


def test_threads_build_the_same_batches(scenes):
    options = {"bs": 2, "size": 96, "masks": True, "keypoints": True}
    assert same_batches(list(bunch(scenes, **options).train), bunch(scenes, num_threads=3, **options).train)
