"""With default settings, nothing in the data is dropped or falsified."""

import inspect
import json

import cv2
import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from PIL import Image

from detection.making import painted, write, write_voc
from detection.test_formats import BOX, LINE, PERCENT, bndbox, coco, objects, places, read, said, voc  # noqa: F401
from fastbunch import DataWarning
from fastbunch.detection import (
    DetectionBlock,
    DetectionDataBunch,
    DetectionItem,
    commands,
    detection_learner,
    read_detection,
)
from fastbunch.detection.formats.annotations import mirror_of
from helpers import quietly


def bunch(source, **options):
    defaults = {"bs": 2, "valid_pct": 0, "device": "cpu", "as_float": False, "shuffle": False, "n_workers": 0}
    return DetectionDataBunch.from_source(source, **defaults | options)


@pytest.mark.parametrize(
    "pair",
    [
        "left_eye right_eye",
        "L_Eye R_Eye",
        "LShoulder RShoulder",
        "eye_l eye_r",
        "earL earR",
        "lkne rkne",
        "LF_paw RF_paw",
    ]
    + ["topLeft topRight", "hand.L hand.R", "L-ELBOW R-ELBOW"],
)
def test_the_usual_spellings_of_left_and_right(pair):
    assert mirror_of(["Root", *pair.split(), "collar", "upright"]) == [0, 2, 1, 3, 4]


@pytest.mark.parametrize("names", ["1 2", "head tail", "left_eye nose", "L_Eye R_Eye paw1LH paw4RH", "links rechts"])
def test_other_names_leave_the_pairing_unknown(names):
    assert mirror_of(names.split()) == []


def flipped_points(source, **options):
    dls = bunch(source, size=64, keypoints=True, augment="flip", flip=1, **options)
    return (dls.one_batch()[-1][0, 0, :, :2] * 100).round().tolist()


def test_keypoints_are_flipped_only_with_their_pairing(read):  # noqa: F811
    files = {"images/a.png": None, "labels/a.txt": "0 .5 .5 .8 .8 .2 .3 2 .7 .6 2"}
    settings, unflipped, swapped = (
        "train: images\nnames: [face]\nkpt_shape: [2, 3]\n",
        [[20, 30], [70, 60]],
        [[30, 60], [80, 30]],
    )
    paired = read({**files, "data.yaml": settings + "flip_idx: [1, 0]"})
    assert flipped_points(paired) == flipped_points(list(paired)) == swapped
    assert flipped_points(paired, item_tfms=lambda item: item.replace(image=item.image // 2)) == swapped
    for more in ("", "flip_idx: [1, 0, 2]"):
        unpaired = read({"data.yaml": settings + more})
        with pytest.warns(DataWarning, match="no image is flipped"):
            learn = detection_learner(bunch(unpaired, size=64, keypoints=True))
            assert flipped_points(unpaired) == unflipped
        assert flipped_points(unpaired, flip_idx=[1, 0]) == swapped and ("flip_idx" in said(unpaired)) == bool(more)
        with pytest.raises(ValueError, match="flip_idx"):
            learn.detect(unpaired[0], tta=True)
    boxes_only, plain = (bunch(unpaired, size=64, augment=each, flip=1).one_batch()[0] for each in ("flip", False))
    assert torch.equal(boxes_only, plain.flip(3))


@pytest.mark.parametrize("shape, points", [("[2, 2]", ".25 .5 -1 -1"), ("[2, 3]", ".25 .5 2 -1 -1 2")])
def test_yolos_missing_keypoint(read, shape, points):  # noqa: F811
    items = read(
        {"a.png": None, "a.txt": f"{LINE} {points}", "data.yaml": f"train: .\nnames: [cat]\nkpt_shape: {shape}"}
    )
    assert items[0].keypoints.tolist() == [[[16, 24, 2], [0, 0, 0]]]


def spot(low, high, dtype, channels=()):
    values = np.full((32, 32, *channels), low, dtype)
    values[8:16, 8:16] = high
    return values


@pytest.mark.parametrize(
    "name, low, span, dtype, channels",
    [
        ("a.png", 0, 4080, np.uint16, ()),
        ("a.png", 0, 4080, np.uint16, (3,)),
        ("a.tif", 100, 1020, np.uint16, (3,)),
        ("a.tif", 7900, 204, np.uint16, ()),
        ("a.tif", 280, 40, np.float32, ()),
        ("a.tif", -0.002, 0.004, np.float32, ()),
    ],
)
def test_deep_images_share_the_training_range_and_an_export_keeps_it(tmp_path, name, low, span, dtype, channels):
    paths, shares = [str(tmp_path / f"{number}{name}") for number in range(3)], [1, 1 / 3, 3]
    for path, share in zip(paths, shares, strict=True):
        cv2.imwrite(path, spot(low, low + share * span, dtype, channels))
    splits = zip(paths, ["train", "train", "val"], strict=True)
    items = read_detection(
        [DetectionItem(path, [[8, 8, 16, 16]], ["spot"], split=split) for path, split in splits], n_workers=0
    )
    assert [(item.image.min(), item.image.max()) for item in items] == [(0, 255)] * 3
    dls = bunch(items, size=32, augment=False, valid_pct=0.1, group_similar=False)
    assert dls.one_batch()[0][:, 0, [0, 12], [0, 12]].tolist() == [[0, 255], [0, 85]]
    detection_learner(dls).export(tmp_path / "model.pkl")
    for again in (paths[1], spot(low, low + span / 3, dtype, channels)):
        assert load_learner(tmp_path / "model.pkl").dls.test_dl([again]).one_batch()[0].max() == 85


def test_images_without_a_common_scale_keep_their_own_and_gaps_do_not_count(tmp_path):
    gaps = spot(280, 320, np.float32)
    gaps[:4], gaps[-4:] = np.nan, -9999
    Image.fromarray(gaps).save(tmp_path / "a.tif", tiffinfo={42113: "-9999"})
    pictures = [tmp_path / "a.tif", spot(7900, 8100, np.uint16)]
    images = bunch(
        [DetectionItem(each, [[8, 8, 16, 16]], ["spot"]) for each in pictures], size=32, augment=False
    ).one_batch()[0]
    assert images[:, 0, [6, 12], [6, 12]].tolist() == [[0, 255]] * 2


def test_a_fourth_band_is_no_alpha(tmp_path):
    water = np.full((8, 8, 4), (20, 40, 90, 10), np.uint8)
    with pytest.warns(DataWarning, match="not its fourth"):
        (item,) = read_detection(write(tmp_path / "a.tif", water), n_workers=0)
    assert item.image[0, 0].tolist() == DetectionItem(water).image[0, 0].tolist() == [20, 40, 90]


def test_the_size_follows_the_objects_and_small_ones_are_never_dropped():
    cars = [[50 + 150 * i, 60 + 40 * i, 60 + 150 * i, 70 + 40 * i] for i in range(10)]
    aerial = read_detection(
        [DetectionItem(np.full((500, 1600, 3), 90 + i, np.uint8), cars, ["car"] * 10) for i in range(2)]
    )
    large = [item.replace(boxes=[[0, 0, 300, 300]], names=["lake"]) for item in aerial]
    assert [bunch(each, cache_gb=0).encoder.size for each in (aerial, large)] == [(1280, 384), (640, 192)]
    for options in ({"augment": "flip"}, {"mosaic": 0, "crop": 0}):
        with pytest.warns(DataWarning, match=r"without `size=` it is \(384, 1280\)"):
            assert (bunch(aerial, size=64, tile=False, **options).one_batch()[2] >= 0).sum() == 20


def test_the_command_line_has_pythons_defaults():
    def defaults(function):
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}

    flags = defaults(commands.train)
    python = defaults(DetectionBlock) | defaults(DetectionDataBunch.from_source) | defaults(detection_learner)
    shared = flags.keys() & python.keys() - {"flip"}
    assert {"size", "bs", "max_detections"} <= shared and all(flags[name] == python[name] for name in shared)
    assert flags["recipe"] and flags["flip"] and not flags["deim"] and not flags["schedule"]


def test_label_studios_csv_and_its_cleaned_names(read):  # noqa: F811
    cell = json.dumps([{**PERCENT, "rectanglelabels": ["cat"], "original_width": 64}]).replace('"', '""')
    rows = f'1,1,/data/upload/1/0a1b2c3d-my_photo_1.png,"{cell}"\n2,1,/data/upload/1/b.png,'
    items = read(
        {"my photo (1).png": None, "b.png": None, "export.csv": f"annotation_id,annotator,image,label\n{rows}"}
    )
    assert ([objects(item) for item in items], said(items)) == ([[("cat", BOX)], []], "")


def test_cvats_videos_have_their_own_sizes_and_keep_their_empty_frames(read):  # noqa: F811
    size = "<original_size><width>{}</width><height>{}</height></original_size>"
    tasks = [
        f"<task><id>{id}</id><size>2</size>{size.format(*sides)}</task>"
        for id, sides in [(4, (128, 96)), (9, (64, 48))]
    ]
    track = '<track label="cat" task_id="{}"><box frame="{}" xtl="8" ytl="6" xbr="32" ybr="30"/></track>'
    meta = f"<meta><project><tasks>{''.join(tasks)}</tasks></project></meta>"
    text = f"<annotations>{meta}{track.format(4, 1)}{track.format(9, 2)}</annotations>"
    items = read({"annotations.xml": text, **{f"images/frame_{frame:06}.PNG": None for frame in range(4)}})
    assert [objects(item) for item in items] == [[], [("cat", [4, 3, 16, 15])], [("cat", BOX)], []]
    assert not items.report.skipped


def test_lvis_names_its_images_by_their_addresses(read):  # noqa: F811
    data = coco({"bbox": [8, 6, 24, 24]}) | {"images": [{"id": 0, "coco_url": "http://127.0.0.1/train2017/01.png"}]}
    items = read({"train2017/01.png": None, "lvis_v1_val.json": data})
    assert (places(items), objects(items[0])) == ({"train2017/01.png": "val"}, [("cat", BOX)])


def test_a_repeated_yolo_row_is_one_box(read):  # noqa: F811
    items = read(
        {
            "a.png": None,
            "a.txt": f"{LINE}\n1{LINE[1:]}\n{LINE}",
            "b.png": None,
            "b.txt": LINE,
            "classes.txt": "cat\ndog",
        }
    )
    assert [item.names for item in items] == [["cat", "dog"], ["cat"]]


@pytest.mark.parametrize(
    "written, box", [((9, 9, 9, 9), [8, 8, 9, 9]), ((64, 6, 64, 30), [63, 6, 64, 30]), ((0, 6, 0, 30), [0, 6, 1, 30])]
)
def test_vocs_box_of_one_pixel(read, written, box):  # noqa: F811
    items = read({"a.png": None, "a.xml": voc(bndbox(*written))})
    assert (objects(items[0]), said(items)) == ([("cat", box)], "")


def test_a_missing_split_is_not_taken_from_next_door(read):  # noqa: F811
    files = {
        "mine/train/images/p.png": None,
        "mine/train/labels/p.txt": LINE,
        "valid/images/q.png": None,
        "valid/labels/q.txt": LINE,
    }
    items = read({**files, "mine/data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [boat]"}, "mine")
    assert places(items) == {"mine/train/images/p.png": "train"} and "'../valid/images' is missing" in said(items)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_table_of_metadata_gives_splits_and_columns(tmp_path, is_given):
    folder = write_voc(tmp_path / "set", [painted(seed) for seed in range(3)])
    table = "file_name,split,site\nscene000.png,train,north\nscene001.png,test,south\nscene002.png,train,south"
    path = write(tmp_path / "sites.csv" if is_given else folder / "metadata.csv", table)
    items = read_detection(folder, metadata=path if is_given else None, n_workers=0)
    assert [(item.split, item["site"]) for item in items] == [("train", "north"), ("test", "south"), ("train", "south")]
    with quietly():
        assert not any(item.meta for item in read_detection(folder, metadata=False, n_workers=0))
