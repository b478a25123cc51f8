"""Ordinary files that are easy to misread, and the formats of labelling tools and of the hub."""

import base64
import io
import json
import math
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from detection.making import write
from fastbunch import DataError
from fastbunch.detection import DetectionDataBunch, read_detection
from helpers import quietly

BOX, OTHER = [8, 6, 32, 30], [34, 6, 60, 30]
HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
LINE = "0 0.3125 0.375 0.375 0.5"  # BOX, for YOLO


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def photo(seed):
    return png(np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8))


@pytest.fixture
def read(tmp_path):
    """Writes `files`, where None is a photo of 64×48, and reads `source` below them."""

    def read(files, source="", **options):
        for seed, (name, content) in enumerate(files.items()):
            content = json.dumps(content) if isinstance(content, dict | list) else content
            write(tmp_path / "set" / name, photo(seed) if content is None else content)
        with quietly():
            return read_detection(tmp_path / "set" / source, n_workers=0, **options)

    return read


def objects(item):
    return list(zip(item.names, item.boxes.round(2).tolist(), strict=True))


def places(items):
    return {item.source.partition("/set/")[2]: item.split for item in items}


def said(items):
    return " | ".join(entry.reason for entry in items.report.skipped + items.report.repaired)


def coco(*annotations, names=("a.png",), categories=({"id": 1, "name": "cat"},)):
    return {
        "images": [{"id": i, "file_name": name, "width": 64, "height": 48} for i, name in enumerate(names)],
        "annotations": [{"image_id": 0, "category_id": 1, **each} for each in annotations],
        "categories": categories,
    }


def voc(inner, filename="a.png"):
    return f"<annotation><filename>{filename}</filename><object><name>cat</name>{inner}</object></annotation>"


def bndbox(*sides):
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*sides)


def studio(*values, image="/data/upload/1/a.png"):
    results = [{"original_width": 64, "original_height": 48, "value": value} for value in values]
    return {"data": {"image": image}, "annotations": [{"result": results}]}


def cvat(inner):
    return f'<annotations><image name="a.png" width="64" height="48">{inner}</image></annotations>'


PERCENT = {"x": 12.5, "y": 12.5, "width": 37.5, "height": 50}
RECTANGLE = {"label": "cat", "points": [[32, 30], [8, 6]], "shape_type": "rectangle"}
PLAIN = {
    "labels.csv": "image,labels,xmin,ymin,xmax,ymax\na.png,cat,8,6,32,30",
    "prefixed.csv": "filename,width,height,class,bbox_x,bbox_y,bbox_w,bbox_h\na.png,64,48,cat,8,6,24,24",
    "zero.csv": "name,category,x0,y0,x1,y1\na.png,cat,8,6,32,30",
    "cell.csv": 'image_id,width,height,bbox,class\na,64,48,"[8, 6, 24, 24]",cat',
    "rows.jsonl": json.dumps({"image": "a.png", "label": "cat", "bbox": [8, 6, 24, 24]}),
    "metadata.jsonl": json.dumps({"file_name": "a.png", "objects": {"bbox": [[8, 6, 24, 24]], "category": ["cat"]}}),
    "listed.json": [{"file_name": "a.png", "objects": [{"bbox": [8, 6, 24, 24], "label": "cat"}]}],
    "columns.json": [{"image": "a.png", "bboxes": [[8, 6, 24, 24]], "labels": ["cat"]}],
    "mode.json": coco({"bbox": BOX, "bbox_mode": 0}),
    "polygon.json": coco({"bbox": [], "segmentation": [[8, 6, 32, 6, 20, 30]]}),
    "a.json": {"imagePath": "..\\photos\\a.png", "shapes": [RECTANGLE]},
    "cvat.xml": cvat('<box label="cat" xtl="8" ytl="6" xbr="32" ybr="30"/>'),
    "studio.json": [studio({**PERCENT, "rectanglelabels": ["cat"]}, image="/data/upload/3/0f3a2b1c-a.png")],
    "min.json": [
        {"image": "https://x.test/a.png?v=1", "label": [{**PERCENT, "original_width": 64, "labels": ["cat"]}]}
    ],
}


@pytest.mark.parametrize("name", PLAIN)
def test_the_true_box_and_nothing_to_report(read, name):
    items = read({"a.png": None, name: PLAIN[name]})
    assert ([objects(item) for item in items], said(items)) == ([[("cat", BOX)]], "")


@pytest.mark.parametrize("sides", ["1.020;6,5;1.032,25;30", "1,020;6.5;1,032.25;30", "1\xa0020;6,5;1 032,25;30"])
def test_thousands_as_spreadsheets_write_them(read, sides):
    items = read(
        {"a.png": png(np.zeros((40, 1100), np.uint8)), "a.csv": f"{HEADER.replace(',', ';')}a.png;cat\0;{sides}"}
    )
    assert (objects(items[0]), said(items)) == ([("cat", [1020, 6.5, 1032.25, 30])], "")


def test_an_empty_list_of_classes_is_reported(read):
    assert "go by their numbers" in said(read({"a.png": None, "a.txt": LINE, "classes.txt": ""}))


TURNED = {  # Each is 40 long and 8 thick, and stands upright in the middle of the photo
    "cvat.json": coco({"bbox": [12, 20, 40, 8], "attributes": {"rotation": 90}}),
    "five.json": coco({"bbox": [32, 24, 40, 8, -90]}),
    "a.xml": voc(f"<robndbox><cx>32</cx><cy>24</cy><w>40</w><h>8</h><angle>{math.pi / 2}</angle></robndbox>"),
    "b.xml": voc(
        bndbox(12, 20, 52, 28)
        + "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    ),
    "cvat.xml": cvat('<box label="cat" xtl="12" ytl="20" xbr="52" ybr="28" rotation="270"/>'),
    "degrees.csv": "image,class,cx,cy,w,h,angle\na.png,cat,32,24,40,8,90",
    "fractions.csv": f"image,class,cx,cy,w,h,angle\na.png,cat,0.5,0.5,0.625,{8 / 48},{math.pi / 2}",
    "corners.csv": "image,class,x1,y1,x2,y2,x3,y3,x4,y4\na.png,cat,32,4,36,24,32,44,28,24",
    "studio.json": [
        studio({"x": 56.25, "y": 400 / 48, "width": 62.5, "height": 800 / 48, "rotation": 90, "labels": ["cat"]})
    ],
    "a.json": {"shapes": [{**RECTANGLE, "shape_type": "rotation", "points": [[32, 4], [36, 24], [32, 44], [28, 24]]}]},
}


@pytest.mark.parametrize("name", TURNED)
def test_a_rotated_box_has_corners_and_upright_bounds(read, name):
    items = read({"a.png": None, name: TURNED[name]})
    assert objects(items[0]) == [("cat", [28, 4, 36, 44])]
    (corners,), is_rhombus = items[0].corners, name in ("corners.csv", "a.json")
    sides = np.hypot(*(corners - np.roll(corners, 1, 0)).T)
    assert corners.mean(0) == pytest.approx([32, 24], abs=0.01)
    assert sorted(sides) == pytest.approx([7.84, 7.84, 39.22, 39.22] if is_rhombus else [8, 8, 40, 40], abs=0.02)


SLANTED = [[20, 10], [36, 22], [30, 30], [14, 18]]  # 20 by 10, turned by the angle of a 3-4-5 triangle
DEGREES, WORDS = math.degrees(math.atan2(3, 4)), " ".join(str(value) for point in SLANTED for value in point)
SLANTS = {
    "cvat.xml": cvat(f'<box label="cat" xtl="15" ytl="15" xbr="35" ybr="25" rotation="{DEGREES}"/>'),
    "studio.json": [
        studio(
            {"x": 31.25, "y": 1000 / 48, "width": 31.25, "height": 1000 / 48, "rotation": DEGREES, "labels": ["cat"]}
        )
    ],
    "labels/a.txt": f"0 {' '.join(map(str, np.divide(SLANTED, [64, 48]).ravel()))}",
    "labelTxt/a.txt": f"imagesource:drawn\ngsd:0.5\n{WORDS} cat 0\n",
    "annfiles/a.txt": f"{WORDS} cat",
}


@pytest.mark.parametrize("name", SLANTS)
def test_the_true_corners_and_nothing_to_report(read, name):
    items = read({"images/a.png": None, name: SLANTS[name]})
    assert np.allclose(items[0].corners, [SLANTED], atol=0.011) and said(items) == ""
    assert np.allclose(read_detection([items[0]])[0].corners, [SLANTED], atol=0.011)


def test_dotas_splits_difficult_objects_and_bad_lines(read):
    lines = f"{WORDS} small-vehicle 0\n{WORDS} ship 1\n1 2 3 ship 0\n5 5 9 9 9 9 5 5 ship 0\n-4 9 0 5 9 14 5 18 7 0"
    files = {"train/images/a.png": None, "train/labelTxt/a.txt": lines, "val/images/b.png": None}
    items = read(files | {"val/labelTxt/b.txt": "gsd:null\n"})
    assert places(items) == {"train/images/a.png": "train", "val/images/b.png": "val"}
    assert (items[0].names, items[0].crowd.tolist()) == (["small-vehicle", "ship", "7"], [False, True, False])
    assert items[0].corners[2, 0].tolist() == [-4, 9] and items[0].boxes[2].tolist() == [0, 5, 9, 18]
    assert "not a usable number" in said(items) and "dropped 1 of 4" in said(items)


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.json", coco({"bbox": [0.125, 0.125, 0.375, 0.5], "area": 0.1875})),
        ("a.json", coco({"bbox": [0.125, 0.125, 0.375, 0.5], "area": 576, "segmentation": [[8, 6, 32, 6, 32, 30]]})),
        ("a.xml", voc(bndbox(0.125, 0.125, 0.5, 0.625))),
    ],
)
def test_fractions_where_pixels_belong(read, name, content):
    items = read({"a.png": None, name: content})
    assert (objects(items[0]), items[0].areas.tolist()) == ([("cat", BOX)], [576]) and "fractions" in said(items)
    assert items[0].outlines in (None, [[[8, 6, 32, 6, 32, 30]]])


def test_one_bad_box_does_not_turn_fractions_into_pixels(read):
    rows = "a.png,cat,0.125,0.125,0.5,0.625\na.png,dog,0,0,1,1\nb.png,cat,0.1,0.1,5,0.5"
    items = read({"a.png": None, "b.png": None, "l.csv": HEADER + rows})
    assert [objects(item) for item in items] == [[("cat", BOX), ("dog", [0, 0, 64, 48])]]
    assert "the box 0.1, 0.1, 5, 0.5 is not in fractions" in said(items)


@pytest.mark.parametrize(
    "columns, cells, name, entry",
    [
        ("animal", "cat", "cat", "taken from the column 'animal'"),
        ("sign_type,annotator", "3,ann", "3", "taken from the column 'sign_type'"),
        ("animal,colour", "cat,red", "object", "'animal', 'colour' are not read"),
        ("class,subclass", "pet,cat", "pet", "'subclass' is not read"),
        ("source", "farm", "object", ""),
    ],
)
def test_class_columns_under_other_names(read, columns, cells, name, entry):
    rows = f"a.png,8,6,32,30,{cells}\na.png,34,6,60,30,{cells.replace('cat', 'dog')}"
    items = read({"a.png": None, "l.csv": f"image,xmin,ymin,xmax,ymax,{columns}\n{rows}"}, errors="raise")
    assert items[0].names[0] == name and entry in said(items) and bool(entry) == bool(items.report)


def test_names_of_splits(read):
    words = ["TRAIN", "VALIDATE", "eval", "holdout", "Fold3", "UNASSIGNED"]
    rows = "".join(f"{i}.png,cat,8,6,32,30,{word}\n" for i, word in enumerate(words))
    items = read({**{f"{i}.png": None for i in range(6)}, "l.csv": HEADER.replace("\n", ",split\n") + rows})
    assert items.splits.tolist() == ["train", "val", "val", "test", "fold3", ""]
    assert said(items).count("'fold3' is unknown") == 1


def test_only_folders_below_the_source_name_a_split(read):
    files = {f"test/{split}/cam/{name}": text for split in ("dev", "x") for name, text in [("a.png", None)]}
    files |= {f"test/{split}/cam/a.xml": voc(bndbox(*BOX)) for split in ("dev", "x")}
    assert read({**files, "test/b.png": None, "test/b.xml": voc(bndbox(*BOX))}, "test").splits.tolist() == [
        "",
        "val",
        "",
    ]


@pytest.mark.parametrize(
    "written, present",
    [
        ("cam2/0001.png", "cam1/0001.png"),
        ("night/0001.png", "day/0001.png"),
        ("tuesday/left/0001.png", "monday/left/0001.png"),
        ("D:\\shots\\cam2\\0001.png", "cam1/0001.png"),
        ("images/val/0001.png", "images/train/0001.png"),
    ],
)
def test_boxes_do_not_land_on_a_photo_in_another_folder(read, written, present):
    with pytest.raises(DataError, match="0001.png' is missing"):
        read({present: None, "a.json": coco({"bbox": [8, 6, 24, 24]}, names=[written])})


def test_two_claims_on_one_photo(read):
    both = coco({"bbox": [1, 1, 5, 5]}, {"bbox": [8, 6, 24, 24], "image_id": 1}, names=["cam2/1.png", "1.png"])
    items = read({"flat/1.png": None, "flat/a.json": both}, "flat")
    assert [objects(item) for item in items] == [[("cat", BOX)]] and "'cam2/1.png' is missing" in said(items)

    files = {"b.png": None, "a.xml": voc(bndbox(*OTHER), "b.png"), "b.xml": voc(bndbox(*BOX), "b.png")}
    items = read({f"stale/{name}": text for name, text in files.items()}, "stale")
    assert [objects(item) for item in items] == [[("cat", BOX)]] and "'a.png' is missing" in said(items)

    files = {"val/1.png": None, "train.json": coco({"bbox": [1, 1, 5, 5]}, names=["1.png"])}
    files["val.json"] = coco({"bbox": [8, 6, 24, 24]}, names=["1.png"])
    items = read({f"split/{name}": text for name, text in files.items()}, "split")
    assert [objects(item) for item in items] == [[("cat", BOX)]] and "'1.png' is missing" in said(items)

    with pytest.raises(DataError, match="is missing"):
        read({"voc/JPEGImages/cam1/a.png": None, "voc/Annotations/cam2/a.xml": voc(bndbox(*BOX))}, "voc")


def test_an_image_that_is_listed_twice_is_one_item(read, tmp_path):
    a, b = "a.png,cat,8,6,32,30\n", "b.png,cat,8,6,32,30\n"
    files = {f"data/{name}_labels.csv": HEADER + rows for name, rows in [("all", a + b), ("train", a), ("test", b)]}
    items = read({"images/a.png": None, "images/b.png": None, **files}, images=tmp_path / "set/images")
    assert (places(items), said(items)) == ({"images/a.png": "train", "images/b.png": "test"}, "")
    with pytest.raises(DataError, match="images="):
        read({})

    twice = coco({"bbox": [8, 6, 24, 24]}, {"bbox": [34, 6, 26, 24], "image_id": 1}, names=["a.png", "./a.png"])
    items = read({"images/twice.json": twice}, "images/twice.json")
    assert [objects(item) for item in items] == [[("cat", BOX), ("cat", OTHER)]] and "more than once" in said(items)


def test_a_parent_category_is_no_class(read):
    categories = [{"id": 0, "name": "pets", "supercategory": "none"}, {"id": 2, "name": "dog", "supercategory": "dog"}]
    categories.append({"id": 1, "name": "cat", "supercategory": "pets"})
    items = read({"a.png": None, "a.json": coco({"bbox": [8, 6, 24, 24]}, categories=categories)})
    with pytest.warns(UserWarning, match="Nothing is held out"):
        assert sorted(DetectionDataBunch.from_source(items, size=32).vocab) == ["cat", "dog"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "0 20 18 24 24", "b.txt": LINE, "classes.txt": "cat"},
        {"a.xml": voc("<bndbox/>"), "b.xml": voc(bndbox(*BOX), "b.png")},
        {"l.csv": HEADER + "a.png,cat,8,six,32,30\nb.png,cat,8,6,32,30"},
        {"l.csv": HEADER + "a.png,cat,80,60,320,300\nb.png,cat,8,6,32,30"},
        {"l.json": coco({"bbox": BOX, "category_id": 9}, {"bbox": BOX, "image_id": 1}, names=["a.png", "b.png"])},
        {"a.json": {"shapes": [{**RECTANGLE, "shape_type": "line"}]}, "b.json": {"shapes": [RECTANGLE]}},
        {"l.json": [studio({"rle": [0], "brushlabels": ["cat"]}), studio(image="b.png")]},
        {"l.json": [{**studio(), "annotations": [{"was_cancelled": True}]}, studio(image="b.png")]},
    ],
    ids=range(8),
)
def test_an_image_whose_labels_were_all_refused_is_no_background(read, files):
    items = read({"a.png": None, "b.png": None, **files})
    assert list(places(items)) == ["b.png"] and items.report.skipped


YOLO = {"data/images/train/a.png": None, "data/images/val/b.png": None}
YOLO |= {"data/labels/train/a.txt": LINE, "data/labels/val/b.txt": LINE}
SPLITS = "train: images/train\nval: images/val\n"
BOTH = {"data/images/train/a.png": "train", "data/images/val/b.png": "val"}


@pytest.mark.parametrize(
    "name, text, entry",
    [
        ("project/data.yaml", "path: ../data\n" + SPLITS, ""),
        ("cfg/data.yaml", "path: set/data\n" + SPLITS, ""),  # From the working directory
        ("data/data.yaml", "path: .\n" + SPLITS, ""),
        ("data/data.yaml", "train: ../images/train\nvalidation: [../images/val]\n", ""),
        ("data/data.yaml", "path: ../datasets/pets\n" + SPLITS, "own folder is used"),
        ("data/data.yaml", "train: /content/pets/images/train\nval: D:\\pets\\images\\val\n", "is taken to be"),
        ("data/data.yaml", SPLITS + "test: ../test/images\n", "'../test/images' is missing"),
        ("data/data.yaml", SPLITS + "test: /content/extra/images\n", "'/content/extra/images' is missing"),
    ],
)
def test_the_paths_of_a_data_yaml(read, tmp_path, monkeypatch, name, text, entry):
    monkeypatch.chdir(tmp_path)
    items = read({**YOLO, "project/train/notes.md": "x", name: text + "names: [cat]"}, name)
    assert places(items) == BOTH and entry in said(items) and bool(entry) == bool(items.report)


def test_a_missing_split_takes_no_other_images(read):
    items = read({**YOLO, "data/data.yaml": "train: images/train\nval: valid/images\nnc: 1"})
    assert places(items) == {"data/images/train/a.png": "train"} and "'valid/images' is missing" in said(items)
    assert (objects(items[0]), items.categories) == ([("0", BOX)], {"0": 0})


def test_yolo_backgrounds_and_an_unlabelled_split(read):
    files = {**YOLO, "data/images/train/empty/c.png": None, "data/images/test/d.png": None}
    items = read({**files, "data/data.yaml": SPLITS + "test: images/test\nnames: [cat]"})
    assert places(items) == {**BOTH, "data/images/train/empty/c.png": "train"}
    assert said(items) == "none of its 1 images has a label file"


def test_yolo_without_classes_and_darknets_lists(read):
    items = read(YOLO)
    assert (places(items), objects(items[0]), said(items)) == (BOTH, [("0", BOX)], "")
    files = {"obj.names": "cat", "obj.data": "train = data/one.txt\n", "one.txt": "data/x/t.png", "x/t.png": None}
    files |= {"valid.txt": "data/y/v.png", "y/v.png": None, "x/t.txt": LINE, "y/v.txt": LINE}
    items = read({f"cvat/{name}": text for name, text in files.items()}, "cvat")
    assert (places(items), said(items)) == ({"cvat/x/t.png": "train", "cvat/y/v.png": "val"}, "")


@pytest.mark.parametrize("points", ["0.2 0.2 0.4 0.4", "0.2 0.2 2 0.4 0.4 2", "0.2 0.2 2 0.4 0.4 1 0 0 0"])
def test_yolo_keypoints_without_their_shape(read, points):
    items = read({"a.png": None, "a.txt": f"{LINE} {points}", "classes.txt": "cat"})
    assert objects(items[0]) == [("cat", BOX)] and "kpt_shape" in said(items)
    assert items[0].keypoints[0, 1, :2].tolist() == pytest.approx([25.6, 19.2])


def test_yolos_rotated_boxes(read):
    items = read(
        {"a.png": None, "a.txt": "0 0.5 0.25 0.75 0.5 0.5 0.75 0.25 0.5", "classes.txt": "cat"}, errors="raise"
    )
    assert objects(items[0]) == [("cat", [16, 12, 48, 36])] and items[0].corners.shape == (1, 4, 2)


def test_labelme_shapes_groups_and_its_own_image(read):
    halves = [[[x, 6], [x + 4, 6], [x + 4, 30], [x, 30]] for x in (8, 28)]
    shapes = [{"label": "cat", "points": points, "group_id": 0} for points in halves]
    shapes += [{"label": "ball", "points": [[50, 20], [53, 24]], "shape_type": "circle"}]
    patch = base64.b64encode(png(np.eye(3, dtype=np.uint8))).decode()
    shapes += [{"label": "dot", "points": [[1, 2], [3, 4]], "shape_type": "mask", "mask": patch}]
    shapes += [{"label": "nose", "points": [[9, 9]], "shape_type": "point"}]
    data = {"imageWidth": 64, "imageHeight": 48, "imageData": base64.b64encode(photo(5)).decode()}
    items = read({"a.json": {**data, "imagePath": "a.png", "shapes": shapes}})
    assert objects(items[0]) == [("cat", BOX), ("ball", [45, 15, 55, 25]), ("dot", [1, 2, 4, 5])]
    assert items[0].masks.sum((1, 2)).tolist() == pytest.approx([192, 78, 3], rel=0.05) and items[0].picture == photo(5)
    assert "'point' are not read" in said(items)


def test_cvat_shapes_skeletons_subsets_and_tracks(read):
    labels = "<label><name>cat</name></label><label><name>dog</name></label>"
    labels += "".join(f"<label><name>{side}</name><parent>cat</parent></label>" for side in ("left", "right"))
    shapes = """<box label="cat" group_id="1" xtl="8" ytl="6" xbr="32" ybr="30"/><skeleton label="cat" group_id="1">
    <points label="right" points="20,9" occluded="1"/><points label="left" points="10,9" outside="1"/></skeleton>
    <ellipse label="dog" cx="50" cy="20" rx="8" ry="4" rotation="90"/><polygon label="dog" points="1,1;5,1;5,5"/>
    <mask label="dog" left="40" top="40" width="3" height="2" rle="1, 2, 3"/><tag label="indoors"/>"""
    images = f'<image name="a.png" subset="Train" width="64" height="48">{shapes}</image>'
    images += '<image name="a.png" subset="Test"/>'
    text = f"<annotations><meta><project><labels>{labels}</labels></project></meta>{images}</annotations>"
    items = read({"p/annotations.xml": text, "p/images/Train/a.png": None, "p/images/Test/a.png": None}, errors="raise")
    assert places(items) == {"p/images/Train/a.png": "train", "p/images/Test/a.png": "test"}
    assert items[0].boxes.tolist() == [BOX, [46, 12, 54, 28], [1, 1, 5, 5], [40, 40, 43, 42]]
    assert items[0].keypoints[0].tolist() == [[0, 0, 0], [20, 9, 1]] and items.mirror == [1, 0]
    assert np.argwhere(items[0].masks[3]).tolist() == [[40, 41], [40, 42]] and items.categories == {"cat": 1, "dog": 2}

    frames = "".join(f'<box frame="{i}" outside="{i}" xtl="8" ytl="6" xbr="32" ybr="30"/>' for i in range(2))
    text = f'<annotations><track label="cat">{frames}</track></annotations>'
    (item,) = read({"v/annotations.xml": text, "v/images/frame_000000.PNG": None}, "v")
    assert objects(item) == [("cat", BOX)]


def test_label_studio_regions_and_annotations(read):
    polygon = {"points": [[12.5, 12.5], [50, 12.5], [50, 62.5]], "polygonlabels": ["dog"]}
    task = studio(PERCENT, {**PERCENT, "labels": ["cat"]}, polygon, image="/data/local-files/?d=pets/a%201.png")
    for result in task["annotations"][0]["result"][:2]:
        result["id"] = "one region"
    task["annotations"] = [{**task["annotations"][0], "ground_truth": True}, {"result": []}]
    items = read({"pets/a 1.png": None, "export.json": [{**task, "predictions": studio(PERCENT)["annotations"]}]})
    assert (objects(items[0]), said(items)) == ([("cat", BOX), ("dog", BOX)], "")


def test_hugging_face_data_sets_in_every_form(tmp_path):
    datasets = pytest.importorskip("datasets")
    fields = {"bbox": [[8.0, 6, 24, 24]], "category": [1]}
    rows = [{"image": {"bytes": photo(i), "path": None}, "objects": fields} for i in range(3)]
    rows[2]["objects"] = {"bbox": [], "category": []}
    kinds = {"bbox": datasets.List(datasets.Value("float32")), "category": datasets.ClassLabel(names=["dog", "cat"])}
    features = datasets.Features({"image": datasets.Image(), "objects": datasets.Sequence(kinds)})
    data = datasets.Dataset.from_list(rows, features)
    data.to_parquet(write(tmp_path / "repo/data/validation-00000-of-00001.parquet", ""))
    datasets.DatasetDict(validation=data).save_to_disk(tmp_path / "saved")
    for source in datasets.DatasetDict(validation=data), tmp_path / "repo", tmp_path / "saved":
        items = read_detection(source, n_workers=0)
        assert [objects(item) for item in items] == [[("cat", BOX)], [("cat", BOX)], []]
        assert (items.categories, set(items.splits), items[1].picture) == ({"dog": 0, "cat": 1}, {"val"}, photo(1))
        assert len({item.image_id for item in items}) == 3
    assert objects(read_detection(data.to_iterable_dataset())[0]) == [("cat", BOX)]


def test_two_corners_in_a_bbox(read, tmp_path):
    rows = [{"image": photo(i), "objects": [{"bbox": OTHER, "category": "cat"}]} for i in range(3)]
    pq.write_table(pa.Table.from_pylist(rows), write(tmp_path / "set/a.parquet", ""))
    items = read({})
    assert objects(items[0]) == [("cat", OTHER)] and "two corners" in said(items)
    assert not read({}, box_format="xyxy").report
    assert objects(read({}, box_format="cxcywh")[0]) == [("cat", [4, 0, 64, 21])]


def test_a_data_frame(tmp_path):
    paths = [write(tmp_path / f"{i}.png", photo(i)) for i in range(2)]
    boxes = pd.DataFrame(
        [[paths[0], 3, *BOX], [paths[1], *[None] * 5]], columns=["Image", "Label", "xmin", "ymin", "xmax", "ymax"]
    )
    assert [objects(item) for item in read_detection(boxes, n_workers=0)] == [[("3", BOX)], []]
    whole = pd.DataFrame({"image": ["0.png"], "objects": [{"bbox": np.array([[8, 6, 24, 24]]), "category": ["cat"]}]})
    assert objects(read_detection(whole, images=tmp_path, n_workers=0)[0]) == [("cat", BOX)]


def test_a_log_in_the_folder_is_named_but_is_no_error(read):
    items = read({"a.png": None, "a.xml": voc(bndbox(*BOX)), "log.jsonl": '{"loss": 1}\n{"loss": 0}'}, errors="raise")
    assert len(items) == 1 and "this has loss" in said(items)


def test_coco_as_it_is_downloaded_and_a_roboflow_zip(read, tmp_path):
    files = {"coco/annotations/instances_val2017.json": coco({"bbox": [8, 6, 24, 24]}), "coco/val2017/a.png": None}
    files |= {"flow/data.yaml": "train: ../train/images\nnames: [cat]", "flow/train/labels/a.txt": LINE}
    read({**files, "flow/train/images/a.png": None}, "flow")
    zips = [
        shutil.make_archive(tmp_path / "zips" / name, "zip", tmp_path / "set/coco", name)
        for name in ("annotations", "val2017")
    ]
    flow = shutil.make_archive(tmp_path / "flow", "zip", tmp_path / "set/flow")
    shutil.rmtree(tmp_path / "set")
    for source, images in [(tmp_path / "zips", None), (zips, None), (zips[0], zips[1]), (flow, None)]:
        (item,) = read_detection(source, images=images, n_workers=0)
        assert (objects(item), item.split) == ([("cat", BOX)], "train" if source == flow else "val")
        assert isinstance(item.picture, bytes)


def test_results_and_attributes_are_named_and_not_read(read):
    results = [{"image_id": "a", "category_id": 1, "bbox": [1, 1, 2, 2], "score": 0.4}]
    truth = coco({"bbox": [8, 6, 24, 24], "angle": 3, "attributes": {"occluded": False, "Species": "lynx"}})
    items = read({"a.png": None, "detections.json": results, "truth.json": truth})
    assert objects(items[0]) == [("cat", BOX)]
    assert "a detector's results" in said(items) and "'angle', 'species' are not read" in said(items)


def test_a_neighbouring_data_set_is_left_alone(read):
    other = {"other/b.png": None, "other/b.txt": LINE}
    own = {"cat_labels/a.png": None, "cat_labels/a.txt": LINE, "cat_labels/classes.txt": "cat"}
    items = read({**other, **own, "cat_labels/b.xml": voc(bndbox(*BOX), "b.png")}, "cat_labels")
    assert list(places(items)) == ["cat_labels/a.png"] and "'b.png' is missing" in said(items)
