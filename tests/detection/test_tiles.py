"""Windows of large photos: in training, in validation and in `detect`."""

import numpy as np
import pytest
import torch
from fastai.learner import Learner, load_learner
from fasttransform import Transform
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

import simdevice
from detection.making import COLORS, painted, with_extras, write_voc
from detection.test_block import CHANNELS, bunch
from detection.test_caching import counted, read
from detection.test_learner import ColorFinder, NoLoss
from fastbunch import CheckpointCallback
from fastbunch.detection import CenterNet, DetectionItem, coco_metrics, deim_schedule, detection_learner, images
from fastbunch.detection.augment.tiles import Tiling, boxes_in, corners_in, parts_in
from fastbunch.detection.geometry import corners_of, rectangles_of
from fastbunch.detection.seams import Tile, stitched
from helpers import quietly, same_batches
from processes import in_processes


def wall(seed, columns=4, rows=3):
    "Painted scenes side by side, under a bar that is longer than any window."
    pixels, boxes, names = np.full((48 * rows + 16, 56 * columns, 3), 30 + seed, np.uint8), [], []
    for number in range(columns * rows):
        part, x, y = painted(100 * seed + number, (56, 48)), number % columns * 56, number // columns * 48 + 16
        pixels[y : y + 48, x : x + 56] = part.image
        boxes, names = [*boxes, *part.boxes + [x, y, x, y]], [*names, *part.names]
    pixels[3:13, 5:-9] = COLORS["red"]
    return DetectionItem(pixels, [*boxes, [5, 3, 56 * columns - 9, 13]], [*names, "red"], source=f"wall{seed}.png")


WALLS = [wall(0), wall(1, 3, 2), wall(2, 1, 1), wall(3)]
TILED = {"tile": 80, "size": 80, "bs": 8, "group_similar": False, "vocab": list(COLORS)}


def finder(dls, **options):
    return detection_learner(dls, ColorFinder(), loss_func=NoLoss(), **options)


def validated(items=WALLS, **options):
    return bunch(items, splitter=lambda _: ([0], list(range(1, len(items)))), **TILED | options)


def in_order(item):
    return item.select(np.lexsort(item.boxes.round().T))


@given(
    st.tuples(*[st.integers(1, 300)] * 2), st.tuples(*[st.integers(8, 90)] * 2), st.floats(0.2, 0.5), st.integers(0, 9)
)
def test_windows_cover_the_photo(photo, size, overlap, seed):
    tiling, boxes = Tiling(size, overlap), np.array([[0, 0, 1, 1]] * seed).reshape(-1, 4)
    grid = tiling.grid(photo)
    for windows in (grid, tiling.drawn(photo, boxes, np.random.default_rng(seed))):
        is_seen = np.zeros(photo, bool)
        for left, top, right, bottom in windows:
            is_seen[left:right, top:bottom] = True
        assert is_seen.all() and (windows[:, 2:] - windows[:, :2] == size).all()
        assert windows.min() == 0 and (windows[:, 2:] <= np.maximum(photo, size)).all()
    assert all(np.diff(np.unique(grid[:, axis])).max(initial=0) <= size[axis] * (1 - overlap) + 1 for axis in (0, 1))


def test_training_favours_the_objects_and_epochs_differ():
    cars = [[30 + 150 * i, 300, 40 + 150 * i, 310] for i in range(4)]
    dls = bunch([DetectionItem(np.zeros((500, 600, 3), np.uint8), cars, ["car"] * 4)], tile=80, augment=False, bs=100)
    (first,), (second,), (grid,) = dls.train, dls.train, dls.test_dl(dls.train.items)
    with_cars = [(batch[2] >= 0).any(1).sum() for batch in (first, grid)]
    assert len(first[0]) == len(second[0]) == len(grid[0]) + 8 and with_cars[0] >= with_cars[1] + 4
    assert not torch.equal(first[-1].unique(dim=0), second[-1].unique(dim=0))


def test_a_row_is_its_window_with_its_masks_and_keypoints():
    items = [with_extras(each) for each in WALLS]
    items[0] = items[0].replace(masks=items[0].masks)  # As runs
    dls = bunch(items, augment=False, as_float=False, masks=True, keypoints=True, **TILED)
    for batch in dls.train:
        tensors = dls.train.named(batch)
        rows = zip(
            dls.decode_batch(batch), *(tensors[name].tolist() for name in ("index", "window", "size")), strict=True
        )
        for (_, shown), index, (left, top, right, bottom), size in rows:
            photo = dls.train.items[index]
            padded = np.pad(photo.image, [(0, 80), (0, 80), (0, 0)])
            assert np.array_equal(shown.image, padded[top:bottom, left:right]) and tuple(size) == photo.size
            for name, box, mask, points in zip(
                shown.names, shown.boxes.round().astype(int), shown.masks, shown.keypoints, strict=True
            ):
                plane = shown.image[..., CHANNELS[name]] == 255
                assert plane[mask].all() and mask[box[1] : box[3], box[0] : box[2]].all()
                assert all(plane[min(int(y), 79), min(int(x), 79)] for x, y, is_seen in points if is_seen)


def test_augmented_windows_keep_their_labels():
    for more in ({"mosaic": 1}, {"item_tfms": v2.RandomVerticalFlip()}):
        dls = bunch(WALLS, color=0, **TILED, **more)
        shown = [item for batch in dls.train for _, item in dls.decode_batch(batch)]
        boxes = [
            (item, name, box.round().astype(int))
            for item in shown
            for name, box in zip(item.names, item.boxes, strict=True)
        ]
        inner = [
            item.image[top + 1 : bottom - 1, left + 1 : right - 1, CHANNELS[name]]
            for item, name, (left, top, right, bottom) in boxes
        ]
        assert len(boxes) > 100 and all(each.min(initial=255) > 200 for each in inner)


@pytest.mark.parametrize("bs", [3, 8])
def test_a_photo_is_decoded_once_an_epoch(tmp_path, monkeypatch, bs):
    items = read(write_voc(tmp_path, [wall(seed, 3, 2) for seed in range(20)]))  # More than one group
    dls = bunch(items, cache_gb=0, **TILED | {"bs": bs, "size": 40, "valid_pct": 0.1})
    learn, decodings = finder(dls), counted(monkeypatch, images, "to_rgb")
    batches = list(dls.train)
    assert len(decodings) == 18 and len(list(dls.valid)) > 1 and len(decodings) == 20
    learn.detect(items[:1], threshold=0.5)
    assert len(decodings) == 21
    options = TILED | {"bs": bs, "size": 40, "valid_pct": 0.1, "num_workers": bs // 8}
    cached = bunch(items, **options).train
    cached.set_epoch(0, step=7)
    assert same_batches(batches[7:], cached)


def shifted(item):
    return item.replace(image=np.pad(item.image, [(7, 0), (0, 0), (0, 0)]), boxes=item.boxes + [0, 7, 0, 7])


@pytest.mark.parametrize("options", [{}, {"bs": 5, "size": 160}, {"item_tfms": shifted}], ids=",".join)
def test_a_perfect_model_finds_each_object_once_and_whole(options):
    learn = finder(validated(**options))
    with quietly(), learn.no_bar(), learn.no_logging():
        assert learn.validate()[1:] == [1, 1] and learn.class_ap()["AP"].tolist() == [1] * 3
    assert learn.class_ap()["objects"].sum() == sum(len(each.names) for each in WALLS[1:])
    for photo, found in zip(WALLS, learn.detect(WALLS, threshold=0), strict=True):
        found, photo = in_order(found), in_order(photo)
        assert found.names == photo.names and np.allclose(found.boxes, photo.boxes, atol=1e-3)
    assert learn.predict(WALLS[0])[0] == learn.detect(WALLS[0])


def test_whole_photos_are_scored_under_a_stock_learner_and_a_cap():
    learn = Learner(validated(), ColorFinder(), loss_func=NoLoss(), metrics=coco_metrics())
    capped = finder(validated(), max_detections=10)
    with learn.no_bar(), learn.no_logging(), capped.no_bar(), capped.no_logging():
        assert learn.validate()[1] == 1 and capped.validate()[1] < 0.7
    assert len(capped.detect(WALLS[0], threshold=0).names) == 10


def shared_validation():
    learn = detection_learner(validated(bs=3), ColorFinder(0.05), loss_func=NoLoss())
    with learn.no_bar(), learn.no_logging():
        return list(learn.validate()[1:])


def test_ranks_that_share_a_photo_score_it_as_one_process_does():
    alone = shared_validation()
    assert 0 < alone[0] < 1 and in_processes(shared_validation, ranks=2) == ([0, 0], [alone] * 2)


def test_masks_keypoints_and_rotated_boxes_are_joined():
    corners = corners_of(np.array([[110, 50, 170, 14, 0.3], [75, 85, 20, 8, -0.6], [88, 94, 20, 8, -0.6]]))
    photo = DetectionItem(
        np.zeros((110, 220, 3), np.uint8), names="abb", corners=corners, masks=corners.reshape(3, 1, 8).tolist()
    )
    photo = photo.replace(
        masks=photo.masks, keypoints=np.c_[corners[:, ::2], np.ones((3, 2, 1))], scores=[0.9, 0.8, 0.7]
    )
    tiles = []
    for window in Tiling((80, 80), 0.3).grid(photo.size).tolist():
        seen = photo.select(boxes_in(photo.boxes, window)[0])
        cut = corners_in(seen.corners, window)
        tiles.append(Tile(window, parts_in(seen, window).replace(corners=cut).select(rectangles_of(cut)[:, 2] > 0)))
    result = stitched(photo, tiles)
    assert result.names == photo.names and np.array_equal(result.masks, photo.masks)
    assert np.allclose(result.corners, corners, atol=0.01) and np.allclose(result.keypoints, photo.keypoints)


def test_two_windows_that_name_an_object_differently_report_it_once():
    def seen(x, name, score):
        return Tile(
            (x, 0, x + 80, 80), DetectionItem(b"", [[60 - x, 9, 72 - x, 20]], [name], scores=[score], size=(80, 80))
        )

    photo, tiles = DetectionItem(b"", size=(130, 80)), [seen(0, "six", 0.5), seen(50, "nine", 0.6)]
    assert stitched(photo, tiles).names == ["nine"] and stitched(photo, tiles, multi_label=True).names == [
        "nine",
        "six",
    ]
    assert stitched(photo, [Tile(window, found.select([])) for window, found in tiles]).names == []


def test_tiles_are_chosen_where_shrinking_would_lose_the_objects():
    def chosen(side, **options):
        boxes = [[200 + 250 * i, 100, 200 + 250 * i + side, 100 + side] for i in range(10)]
        dls = bunch([DetectionItem(np.zeros((700, 3000, 3), np.uint8), boxes, ["car"] * 10)], cache_gb=0, **options)
        return dls.tile, dls.encoder.size

    assert chosen(14, size=None) == (640, (640, 640)) and chosen(100, size=None) == (None, (640, 160))
    assert chosen(14, size=None, tile=False) == (None, (1728, 384)) and chosen(100, size=None, tile=320) == (
        320,
        (320, 320),
    )
    assert chosen(14, size=(64, 256)) == (256, (256, 64)) and chosen(100, size=(64, 256)) == (None, (256, 64))


def test_what_cannot_work_on_tiles_is_refused():
    with pytest.raises(TypeError, match="would get shrunken photos"):
        bunch(WALLS, item_tfms=Transform(lambda item: item, order=15), **TILED)
    for bad in (0, True, 2.5):
        with pytest.raises((ValueError, TypeError), match="tile"):
            bunch(WALLS, tile=bad)


def test_tiles_train_show_and_export_on_a_device(sim, tmp_path):
    dls = validated([with_extras(each) for each in WALLS[:3]], size=32, masks=True, keypoints=True, device=sim)
    torch.manual_seed(0)
    model = CenterNet(3, width=4, masks=True, n_keypoints=3)
    learn = detection_learner(dls, model, max_detections=12)
    with quietly(), learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=[steps := simdevice.StepWaits(), *deim_schedule(stages=(0, 1, 1), mixup_prob=1)])
        assert steps.found == [] and np.isfinite(learn.final_record).all()
        learn.show_results(max_n=1)
        learn.show_worst(1)
        assert len(learn.get_preds()[0]) == sum(len(batch[0]) for batch in dls.valid)
    learn.export(tmp_path / "model.pkl")
    found, again = (each.detect(WALLS[1].image, threshold=0) for each in (learn, load_learner(tmp_path / "model.pkl")))
    assert 0 < len(found.names) <= 12 and found.masks.shape[1:] == WALLS[1].size[::-1]
    assert np.allclose(found.boxes, again.boxes, atol=1e-3)


def test_a_run_that_began_without_tiles_goes_on_without(tmp_path):
    def fit(**options):
        torch.manual_seed(0)
        learn = detection_learner(bunch(photos, size=16, bs=2, **options), CenterNet(1, width=4))
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, cbs=CheckpointCallback(tmp_path))
        return learn

    photos = [DetectionItem(np.full((32, 320, 3), grey, np.uint8), [[8, 8, 16, 16]], ["car"]) for grey in (0, 99)]
    with quietly():
        assert bunch(photos, size=16).tile and fit(tile=False).dls.tile is fit().dls.tile is None
