"""Data sets and detections that are written for other tools, and read back."""

import json
import math

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from detection.making import IDS, painted, with_extras, write, write_coco
from detection.test_learner import ColorFinder, NoLoss, bunch
from fastbunch import DataError, DataWarning
from fastbunch.detection import DetectionItem, detection_learner, read_detection
from fastbunch.detection.formats.writing import one_polygon
from fastbunch.detection.masks import draw_outline
from helpers import quietly

FORMATS = ["coco", "yolo", "voc"]
SCENES = [painted(seed, n_boxes=seed % 5, split=["train", "val", "test"][seed % 3]) for seed in range(9)]


def read(source):
    return read_detection(source, n_workers=0, errors="raise")


def round_trip(items, folder, format):
    """Each item beside what came back of it. Neither the writer nor the reader may have anything to say."""
    items = read(items)
    assert not items.export(folder, format=format) and not (back := read(folder)).report
    by_pixels = {item.image.tobytes(): item for item in back}
    assert len(back) == len(items)
    pairs = [(item, by_pixels[item.image.tobytes()]) for item in items]
    for item, other in pairs:
        assert (item.names, item.split) == (other.names, other.split) and item.meta.items() <= other.meta.items()
        assert np.allclose(item.boxes, other.boxes, atol=0.011)
    return [pair for pair in pairs if pair[0].names]


def turned(item):
    cos, sin = math.cos(0.3), math.sin(0.3)
    shape = np.array([[-6, -2], [6, -2], [6, 2], [-6, 2]]) @ [[cos, sin], [-sin, cos]]
    return item.replace(corners=(item.boxes[:, None, :2] + item.boxes[:, None, 2:]) / 2 + shape)


@pytest.mark.parametrize("format", FORMATS)
def test_boxes_splits_odd_names_and_metadata_come_back(tmp_path, format):
    odd = {"blue": "no", "green": "<a & b>: 'é'", "red": "007"}
    items = [item.replace(names=[odd[name] for name in item.names], boxes=item.boxes + 0.25) for item in SCENES]
    items = [item.replace(source=f"camera{i}/{'classes' if i else 'A'}.png") for i, item in enumerate(items)]
    for i, item in enumerate(items):
        item.meta = {"site": f"site {i % 2}", "depth": i}
    round_trip(items, tmp_path / "out", format)


@pytest.mark.parametrize("format", FORMATS)
def test_rotated_boxes_come_back(tmp_path, format):
    for item, other in round_trip(map(turned, SCENES), tmp_path, format):
        assert np.allclose(np.sort(item.corners, 1), np.sort(other.corners, 1), atol=0.011)


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_masks_with_holes_and_in_parts_come_back_pixel_for_pixel(tmp_path, format):
    def masked(item):
        masks = with_extras(item).masks if item.names else []
        for mask, (left, top, right, _) in zip(masks, item.boxes.astype(int), strict=True):
            mask[top + 2 : top + 4, left + 2 : left + 4] = mask[:, right - 3] = False
        return item.replace(masks=masks)

    for item, other in round_trip(map(masked, SCENES), tmp_path, format):
        assert np.array_equal(item.masks, other.masks)


@pytest.mark.parametrize("seed", range(5))
def test_any_mask_is_one_polygon(seed):
    mask = (np.random.default_rng(seed).random((20, 30)) < 0.2 + 0.15 * seed).astype(np.uint8)
    assert np.array_equal(draw_outline([one_polygon(mask).ravel().tolist()], (30, 20)), mask)


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_keypoints_and_their_pairing_come_back(tmp_path, format):
    for item, other in round_trip([with_extras(item).replace(masks=None) for item in SCENES], tmp_path, format):
        assert np.allclose(item.keypoints, other.keypoints, atol=0.011) and other.flip_idx == (0, 2, 1)


def test_coco_keeps_everything_and_pycocotools_opens_it(tmp_path):
    given = [with_extras(item).replace(crowd=np.arange(len(item.names)) == 2) for item in SCENES]
    items = read(write_coco(tmp_path / "in", given))
    for item, other in round_trip(items, tmp_path / "out", "coco"):
        assert item == other and (item.image_id, item.areas.tolist()) == (other.image_id, other.areas.tolist())
    coco = COCO(tmp_path / "out/annotations/instances_val.json")
    assert {each["name"]: each["id"] for each in coco.cats.values()} == IDS
    assert coco.cats[3]["keypoints"] == ["middle", "left", "right"]
    for item in items.split("val"):
        rows, file = coco.imgToAnns[item.image_id], coco.imgs[item.image_id]["file_name"]
        assert np.array_equal([coco.annToMask(row) for row in rows], item.masks)
        assert (tmp_path / "out/images/val" / file).read_bytes() == (tmp_path / "in/val2017" / file).read_bytes()


@pytest.mark.parametrize("format, lost", [("yolo", ["masks", "crowds"]), ("voc", ["keypoints", "masks"])])
def test_what_a_format_cannot_hold_is_reported(tmp_path, format, lost):
    items = read([with_extras(item).replace(crowd=np.arange(len(item.names)) == 2) for item in SCENES])
    with pytest.raises(DataError, match="cannot hold"):
        items.export(tmp_path, format, errors="raise")
    assert not any(tmp_path.iterdir())
    with pytest.warns(DataWarning):
        report = items.export(tmp_path, format)
    assert [entry.source.split()[1] for entry in report.skipped] == lost
    assert read(tmp_path).class_counts() == items.class_counts()


@pytest.mark.parametrize("format", FORMATS)
def test_no_image_is_lost_or_trained_on_for_its_splits_name(tmp_path, format):
    with quietly():
        read_detection([SCENES[1].replace(split=""), SCENES[2].replace(split="../night")]).export(
            tmp_path / "out", format
        )
        back = read_detection(tmp_path / "out", n_workers=0)
    expected = {"coco": ["", "../night"], "yolo": ["test", "train"], "voc": ["", "test"]}[format]
    assert sorted(back.splits.tolist()) == expected and len(list(tmp_path.iterdir())) == 1


def test_a_folder_with_files_and_an_unknown_format_are_refused(tmp_path):
    write(tmp_path / "notes.txt", "mine")
    with pytest.raises(FileExistsError, match="not empty"):
        read(SCENES).export(tmp_path)
    with pytest.raises(ValueError, match="'yolo'"):
        read(SCENES).export(tmp_path / "out", "darknet")


def test_a_turned_photo_is_copied_and_a_gif_becomes_a_png(tmp_path):
    exif, item = Image.Exif(), SCENES[1]
    exif[0x112] = 6
    Image.fromarray(np.rot90(item.image)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(SCENES[2].image).save(tmp_path / "old.gif")
    items = read([DetectionItem(tmp_path / name, item.boxes / 2, item.names) for name in ("turned.png", "old.gif")])
    with pytest.warns(DataWarning, match="EXIF"):
        items.export(tmp_path / "out")
    assert list(read(tmp_path / "out")) == list(items) and (tmp_path / "out/images/old.png").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_detections_are_written_to_be_corrected(tmp_path, format):
    learn = detection_learner(bunch(SCENES, vocab=IDS), ColorFinder(), loss_func=NoLoss())
    found = learn.detect([SCENES[1].image, SCENES[0].image], threshold=0.4)
    with quietly():
        found.export(tmp_path, format)
    back = read(tmp_path)
    assert [item.names for item in back] == [SCENES[1].names, []]
    assert np.allclose(back[0].boxes, found[0].boxes, atol=0.011)
    if format == "coco":
        (row,) = json.loads((tmp_path / "annotations/instances.json").read_text())["annotations"]
        assert (row["score"], row["category_id"]) == (found[0].scores[0], IDS[found[0].names[0]])
    if format == "yolo":
        assert yaml.safe_load((tmp_path / "data.yaml").read_text())["names"] == dict(enumerate(learn.dls.vocab))
