"""The four formats, images as they really come, the audit, splits and limits."""

import io
import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from detection.making import COLORS, IDS, WRITERS, coco_of, painted, voc_of, with_extras, write, write_voc
from fastbunch import DataError, Limits
from fastbunch.detection import DetectionDataBunch, DetectionItem
from fastbunch.detection import read_detection as read_in_workers
from helpers import quietly, reasons

SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"]
ITEMS = [painted(seed, n_boxes=0 if seed == 2 else None, split=split) for seed, split in enumerate(SPLITS)]


def read(source, **options):
    return read_in_workers(source, n_workers=0, **options)


def read_quietly(source, **options):
    with quietly():
        return read(source, **options)


def by_name(items):
    return sorted(items, key=lambda item: item.source.rpartition("/")[2].lower())


def annotation_files(folder):
    return [path for path in folder.rglob("*") if path.suffix in (".json", ".xml", ".txt", ".yaml", ".csv")]


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_items_and_splits(tmp_path, kind):
    items = read(WRITERS[kind](tmp_path, ITEMS))
    assert by_name(items) == ITEMS and [item.split for item in by_name(items)] == SPLITS
    dls = DetectionDataBunch.from_source(items, bs=2, size=32)
    assert (by_name(dls.train.items), by_name(dls.valid.items), dls.vocab) == (ITEMS[:4], ITEMS[4:6], list(COLORS))
    assert dls.category_ids == {"coco": IDS, "yolo": {"blue": 0, "green": 1, "red": 2}}.get(
        kind, {"blue": 1, "green": 2, "red": 3}
    )


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(tmp_path, kind, encoding):
    WRITERS[kind](tmp_path, ITEMS)
    for path in annotation_files(tmp_path):
        text = path.read_text().replace("green", "grün").replace("\n", "\r\n").replace("images/", "images\\")
        text = text.replace(",", ";").replace(".0;", ",0;") if kind == "csv" else text
        path.unlink()
        write(path.with_suffix(path.suffix.upper()), text.encode(encoding))
        write(path.with_name(f"._{path.name}"), b"\0\5\26\7")
    for path in list(tmp_path.rglob("*.png")):
        path.rename(path.with_suffix(".PNG"))
    expected = [item.replace(names=[name.replace("green", "grün") for name in item.names]) for item in ITEMS]
    if encoding == "cp1252":
        with pytest.raises(DataError, match="`encoding=`"):
            read(tmp_path, errors="raise")
    items = by_name(read(tmp_path, encoding=encoding if encoding == "cp1252" else None))
    assert items == expected and [item.split for item in items] == SPLITS


@pytest.mark.parametrize("kind", WRITERS)
def test_changes_are_noticed_and_a_missing_image_is_reported(tmp_path, kind):
    folder = WRITERS[kind](tmp_path / "data", ITEMS)
    assert len(read(folder)) == 7
    edited = [ITEMS[0].replace(image=255 - ITEMS[0].image).select([]), *ITEMS[1:]]
    WRITERS[kind](folder, edited)
    (folder / "labels/train/scene000.txt").unlink(missing_ok=True)
    assert by_name(read(folder)) == edited
    next(folder.rglob("scene001.png")).unlink()
    items = read_quietly(folder)
    assert len(items) == 6 and ["missing" in entry.reason for entry in items.report.skipped] == [True]


def test_a_folder_in_two_formats_gives_each_image_once(tmp_path):
    write_voc(tmp_path, [painted(0), painted(1)])
    write(tmp_path / "all.json", json.dumps(coco_of([painted(0), painted(1).select([0])])))
    items = read_quietly(tmp_path)
    assert list(items) == [painted(0), painted(1)]
    assert ["already has annotations" in entry.reason for entry in items.report.skipped] == [True]


def test_images_elsewhere_and_a_coco_dict(tmp_path):
    item = with_extras(painted(3))
    write(tmp_path / "photos" / item.source, item.image)
    file = write(tmp_path / "project" / "export.json", json.dumps(coco_of([item])))
    with pytest.raises(DataError, match="scene003.png' is missing"):
        read(file)
    for source in (file, coco_of([item])):
        items = read(source, images=tmp_path / "photos")
        assert list(items) == [item] and items[0].image_id == 100 and items.mirror == [0, 2, 1]


def test_coco_masks_of_every_kind(tmp_path):
    coco_mask = pytest.importorskip("pycocotools.mask")
    item = painted(3, size=(48, 40))
    write(tmp_path / item.source, item.image)
    mask = np.asfortranarray(np.random.default_rng(0).random((40, 48)) < 0.1, np.uint8)
    polygon = [[3.5, 4, 30, 7.2, 22, 33]]
    runs = {"size": [40, 48], "counts": [45, 10, 40 * 48 - 55]}
    data = coco_of([item])
    compressed = {"size": [40, 48], "counts": coco_mask.encode(mask)["counts"].decode()}
    for annotation, each in zip(data["annotations"], [compressed, polygon, runs, {**runs, "counts": [9]}], strict=True):
        annotation["segmentation"] = each
    items = read_quietly(write(tmp_path / "a.json", json.dumps(data)))
    others = [coco_mask.decode(coco_mask.frPyObjects(each, 40, 48)).reshape(40, 48) for each in (polygon, runs)]
    assert np.array_equal(items[0].masks, [mask, *others, 0 * mask])
    assert "is dropped" in items.report.repaired[0].reason


def test_yolo_polygons_keypoints_lists_and_bad_lines(tmp_path):
    for name in "ab":
        write(tmp_path / f"train/images/{name}.png", painted(ord(name), size=(40, 20)).image)
    write(tmp_path / "train/labels/a.txt", "0 0.25 0.5 0.75 0.5 0.75 1\n5 .5 .5 .1 .1\n0 20 10 4 4\n0 .5 .5\n")
    write(tmp_path / "train/labels/b.txt", "")
    write(tmp_path / "data.yaml", "train: ../train/images\nval: ../train/images\nnames: {0: no}\ndownload: rm -r .")
    items = read_quietly(tmp_path)
    assert (items[0].names, items[0].boxes.tolist(), items[1].names) == (["no"], [[10, 10, 30, 20]], [])
    assert items[0].masks.sum() == pytest.approx(100, abs=10)
    assert list(reasons(items.report.skipped)) == ["data.yaml#val", "a.txt#2", "a.txt#3", "a.txt#4"]

    write(tmp_path / "train/labels/a.txt", "0 .5 .5 .5 .5 .25 .5 0 0")
    write(tmp_path / "train.txt", "./train/images/a.png\n")
    write(tmp_path / "data.yaml", "train: train.txt\nnames: [hand]\nkpt_shape: [2, 2]\nflip_idx: [1, 0]")
    items = read(tmp_path / "data.yaml")
    assert len(items) == 1 and items[0].keypoints.tolist() == [[[10, 10, 2], [0, 0, 0]]] and items.mirror == [1, 0]


def test_yolo_with_only_a_list_of_classes(tmp_path):
    WRITERS["yolo"](tmp_path, ITEMS)
    (tmp_path / "data.yaml").unlink()
    write(tmp_path / "classes.txt", "\n".join(COLORS))
    items = by_name(read(tmp_path))
    assert items == ITEMS and [item.split for item in items] == SPLITS


@pytest.mark.parametrize(
    "table",
    [
        "image,label,x,y,width,height\na.png,cat,10,5,20,10",
        "Boxes\n\nImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.25,0.75,0.25,0.75",
        "file_name\tcategory\tx_center\ty_center\tw\th\nD:\\old\\A.PNG\t cat \t20\t10\t20,0\t10",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,10,5,20,10,a.png,40,20",
    ],
)
def test_kinds_of_table(tmp_path, table):
    write(tmp_path / "a.png", np.zeros((20, 40, 3), np.uint8))
    (item,) = read(write(tmp_path / "boxes.csv", table))
    assert (item.names, item.boxes.tolist()) == (["cat"], [[10, 5, 30, 15]])


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "a.png,1,2,3,4,cat\na.png,1,2,3,5,cat", "needs the columns"),
        ("a.csv", 'image,xmin,ymin,xmax,ymax\na.png,1,2,"1,234",4', "thousands or decimals"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY x SYSTEM "other.xml">]><annotation>&x;</annotation>', "not expanded"),
        ("a.json", "[" * 100_000, "a.json"),
        ("a.json", '{"images": [], "annotations": [{"caption": ""}]}', "bbox"),
        ("a.yaml", "names: !!python/object/apply:os.getcwd []", "not a YOLO data set"),
        ("a.doc", "text", "neither an image"),
    ],
    ids=range(7),
)
def test_unusable_files_name_the_cause(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path / name, text))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [2, 3, 5, 6, 7, 8])
def test_exif_orientation(tmp_path, suffix, orientation):
    item = painted(3, size=(64, 40), source=f"a{suffix}")
    exif = Image.Exif()
    exif[0x112] = {6: 8, 8: 6}.get(orientation, orientation)  # The inverse
    undo = Image.fromarray(item.image)
    undo.info["exif"] = exif.tobytes()
    exif[0x112] = orientation
    Image.fromarray(np.asarray(ImageOps.exif_transpose(undo))).save(tmp_path / item.source, exif=exif)
    items = read(write(tmp_path / "a.xml", voc_of(item)))
    assert items[0].size == (64, 40) and np.array_equal(items[0].boxes, item.boxes)
    assert np.abs(items[0].image.astype(int) - item.image).mean() < 18
    small = DetectionDataBunch.from_source(items, size=(10, 16), augment=False, as_float=False).one_batch()[0][0]
    expected = np.asarray(Image.fromarray(item.image).resize((16, 10), Image.Resampling.BILINEAR), int)
    assert np.abs(small.permute(1, 2, 0).numpy() - expected).mean() < 20


def test_boxes_that_ignore_the_orientation_are_turned(tmp_path):
    stored, exif = with_extras(painted(3, size=(64, 40))), Image.Exif()
    stored = stored.replace(masks=[stored.masks[0], *stored.outlines[1:]])
    exif[0x112] = 6
    Image.fromarray(stored.image).save(tmp_path / stored.source, exif=exif)
    items = read_quietly(write(tmp_path / "a.json", json.dumps(coco_of([stored]))))
    item = items[0]
    assert "EXIF" in items.report.repaired[0].reason and item.size == (40, 64)
    for (left, top, right, bottom), name, mask, points in zip(
        item.boxes.astype(int), item.names, item.masks, item.keypoints, strict=True
    ):
        assert (item.image[top:bottom, left:right] == COLORS[name]).all() and mask[top:bottom, left:right].all()
        assert points[0].tolist() == [(left + right) / 2, (top + bottom) / 2, 2]


@pytest.mark.parametrize(
    "image, name, expected",
    [
        (Image.new("L", (4, 4), 90), "a.png", (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "a.png", (255, 255, 255)),
        (Image.new("RGB", (4, 4), (255, 0, 51)).convert("P"), "a.gif", (255, 0, 51)),
        (Image.new("RGBA", (4, 4), (0, 0, 200, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "a.png", (127, 127, 127)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "a.jpg", (0, 255, 255)),
        (Image.new("I;16", (4, 4), 100 * 257), "a.png", (100, 100, 100)),
        (Image.new("I;16B", (4, 4), 100 * 257), "a.tif", (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), "a.tif", (51, 51, 51)),
    ],
    ids=lambda each: getattr(each, "mode", ""),
)
def test_image_modes(tmp_path, image, name, expected):
    image.save(tmp_path / name)
    for source in (tmp_path / name, image, (tmp_path / name).read_bytes()):
        assert np.array_equal(read(source)[0].image, np.full((4, 4, 3), expected))


def test_the_audit(tmp_path):
    write_voc(tmp_path, [painted(seed, size=(40, 40)) for seed in range(5)])
    boxes = [[-5, 10, 20, 50], [7.5, 7, 7.5, 9], [30, 30, 20, 35], [50, 0, 60, 9], [1, 2, 3, 4]]
    write(
        tmp_path / "Annotations/scene000.xml",
        voc_of(painted(0, (40, 40)).replace(boxes=boxes, names="abcde", crowd=None)),
    )
    write(tmp_path / "Annotations/scene001.xml", voc_of(painted(1, (40, 40)), size=(80, 80)))
    write(tmp_path / "Annotations/scene002.xml", voc_of(painted(2, (40, 40)), size=(80, 40)))
    jpeg = io.BytesIO()
    Image.fromarray(painted(3, (400, 400)).image).save(jpeg, "JPEG")
    write(tmp_path / "JPEGImages/scene003.png", jpeg.getvalue()[:-900])
    write(tmp_path / "JPEGImages/forgotten.png", painted(9).image)
    items = read_quietly(tmp_path)
    assert (items[0].names, items[0].boxes.tolist()) == (["a", "e"], [[0, 10, 20, 40], [1, 2, 3, 4]])
    assert np.array_equal(items[1].boxes, painted(1, (40, 40)).boxes / 2) and items[2] == painted(2, (40, 40))
    repaired, skipped = reasons(items.report.repaired), reasons(items.report.skipped)
    assert "clipped 1 of 5" in repaired["scene000.png"] and "dropped 3 of 5" in repaired["scene000.png"]
    assert "are scaled" in repaired["scene001.png"] and "say 80×40, but the image is 40×40" in repaired["scene002.png"]
    assert len(items) == 4 and "damaged" in skipped["scene003.png"] and "no annotation" in skipped["forgotten.png"]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_copy_of_a_held_out_picture_is_not_trained_on(tmp_path, kind):
    items = read_quietly(WRITERS[kind](tmp_path, [*ITEMS, ITEMS[4].replace(source="copy.png", split="train")]))
    assert by_name(items) == ITEMS and "scene004.png in val" in reasons(items.report.skipped)["copy.png"]


@pytest.mark.parametrize(
    "splits, options, sizes",
    [
        ("train " * 8 + "test test", {"valid_pct": 0.25}, (6, 2)),
        ("test " * 8, {"valid_pct": 0.25}, (6, 2)),
        ("val " * 8 + "test", {"valid_pct": 0.25}, (6, 2)),
        ("train train val test", {"valid_pct": 0}, (3, 0)),
        ("train train val test", {"valid": "test"}, (3, 1)),
    ],
)
def test_which_splits_are_used(splits, options, sizes):
    items = [painted(seed, n_boxes=4, split=split) for seed, split in enumerate(splits.split())]
    dls = DetectionDataBunch.from_source(items, bs=2, size=32, group_similar=False, **options)
    assert (len(dls.train_ds), len(dls.valid_ds)) == sizes
    with pytest.raises(ValueError, match="spare"):
        DetectionDataBunch.from_source(items, valid="spare")


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    small = write(tmp_path / "small.png", np.zeros((10, 10, 3), np.uint8))
    data = bytearray(small.read_bytes())
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    huge = write(tmp_path / "huge.png", bytes(data))
    with pytest.raises(DataError, match="huge.png: 100000×100000 is .* over the limit max_pixels"):
        read(huge)
    with pytest.raises(DataError, match="huge.png.*max_pixels"):
        DetectionItem(huge)
    for source in (small, small.read_bytes(), np.zeros((10, 10, 3), np.uint8)):
        assert len(read(source, limits=Limits(max_pixels=100))) == 1
        with pytest.raises(DataError, match="max_pixels=99"):
            read(source, limits=Limits(max_pixels=99))


def test_max_pixels_takes_the_place_of_pillows_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert (
        read(write(tmp_path / "a.png", np.ones((10, 10, 3), np.uint8)))[0].image.all() and Image.MAX_IMAGE_PIXELS == 10
    )


@pytest.mark.parametrize("limit, most", [("max_boxes", 4), ("max_keypoints", 3)])
def test_limits_on_annotations(limit, most):
    assert len(read(with_extras(painted(3)), limits=Limits(**{limit: most}))) == 1
    with pytest.raises(DataError, match=f"{limit}={most - 1}"):
        read(with_extras(painted(3)), limits=Limits(**{limit: most - 1}))


def test_a_moved_data_set_has_the_same_checksum(tmp_path):
    first = WRITERS["coco"](tmp_path / "first", ITEMS)
    assert read(first).checksum() == read(shutil.copytree(first, tmp_path / "second")).checksum()


def test_bccd(reference_data):
    items = read_quietly(reference_data / "detection" / "bccd")
    assert [len(items.split(name)) for name in ("train", "val", "test")] == [205, 87, 72]
    assert items.split("test").class_counts() == {"Platelets": 69, "RBC": 805, "WBC": 71}
    assert sum(items.class_counts().values()) == 4888 and not items.report
