"""Synthetic images with painted boxes, and the four formats to write them in."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from fastbunch.detection import DetectionItem

COLORS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}
IDS = {"blue": 7, "green": 90, "red": 3}


def painted(seed, size=None, n_boxes=None, **options):
    """Up to four boxes, each in its own quarter and filled with the colour that it is named after."""
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(40, 80, 2).tolist()
    pixels, boxes, names = np.full((height, width, 3), 40 + seed % 50, np.uint8), [], []
    for quarter in rng.permutation(4)[: 1 + seed % 4 if n_boxes is None else n_boxes]:
        corner = np.array([quarter % 2 * (width // 2), quarter // 2 * (height // 2)])
        low = corner + rng.integers(1, [width // 8, height // 8])
        high = corner + [width // 2, height // 2] - rng.integers(1, [width // 8, height // 8])
        names.append(list(COLORS)[(seed + quarter) % 3])
        boxes.append([*low, *high])
        pixels[low[1] : high[1], low[0] : high[0]] = COLORS[names[-1]]
    return DetectionItem(pixels, boxes, names, **{"source": f"scene{seed:03}.png", **options})


def with_extras(item):
    """Each box gets its own area as a mask, and keypoints at its centre, left and right."""
    masks = [[[left, top, right, top, right, bottom, left, bottom]] for left, top, right, bottom in item.boxes.tolist()]
    points = [
        [[left + share * (right - left), (top + bottom) / 2, 2] for share in (0.5, 0.25, 0.75)]
        for left, top, right, bottom in item.boxes.tolist()
    ]
    return item.replace(masks=masks, keypoints=points, flip_idx=[0, 2, 1])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def by_split(items):
    return {split: [item for item in items if item.split == split] for split in {item.split: 0 for item in items}}


def coco_of(items):
    images, annotations = [], []
    for number, item in enumerate(items):
        images.append({"id": 100 + number, "file_name": item.source, "width": item.size[0], "height": item.size[1]})
        for i, (left, top, right, bottom) in enumerate(item.boxes.tolist()):
            annotation = {"id": len(annotations) + 1, "image_id": 100 + number, "category_id": IDS[item.names[i]]}
            annotation |= {"bbox": [left, top, right - left, bottom - top], "area": item.areas[i]}
            annotation |= {"iscrowd": int(item.crowd[i])}
            annotation |= {"segmentation": item.outlines[i]} if item.outlines else {}
            annotation |= {} if item.keypoints is None else {"keypoints": item.keypoints[i].ravel().tolist()}
            annotations.append(annotation)
    categories = [{"id": i, "name": name, "keypoints": ["middle", "left", "right"]} for name, i in IDS.items()]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(folder, items):
    for split, part in by_split(items).items():
        for item in part:
            write(folder / (f"{split}2017" if split else "images") / item.source, item.image)
        write(folder / "annotations" / f"instances_{split}2017.json", json.dumps(coco_of(part)))
    return folder


def voc_of(item, size=None):
    sides = "<xmin>{:g}</xmin><ymin>{:g}</ymin><xmax>{:g}</xmax><ymax>{:g}</ymax>"
    objects = [
        f"<object><name>{name}</name><difficult>{crowd:d}</difficult><bndbox>{sides.format(*box)}</bndbox></object>\n"
        for name, box, crowd in zip(item.names, item.boxes.tolist(), item.crowd.tolist(), strict=True)
    ]
    claimed = "<size><width>{}</width><height>{}</height></size>".format(*size or item.size)
    return f"<annotation>\n<filename>{item.source}</filename>{claimed}\n{''.join(objects)}</annotation>\n"


def write_voc(folder, items):
    for item in items:
        write(folder / "JPEGImages" / item.source, item.image)
        write(folder / "Annotations" / f"{Path(item.source).stem}.xml", voc_of(item))
    for split, part in by_split(items).items():
        if split:
            write(folder / "ImageSets/Main" / f"{split}.txt", "\n".join(Path(item.source).stem for item in part))
    return folder


def write_yolo(folder, items):
    for item in items:
        write(folder / "images" / (item.split or "train") / item.source, item.image)
        boxes = np.c_[(item.boxes[:, :2] + item.boxes[:, 2:]) / 2, item.boxes[:, 2:] - item.boxes[:, :2]]
        rows = zip(item.names, boxes / [*item.size, *item.size], strict=True)
        lines = [f"{list(COLORS).index(name)} {' '.join(f'{value:.6f}' for value in box)}\n" for name, box in rows]
        if lines:
            write(folder / "labels" / (item.split or "train") / f"{Path(item.source).stem}.txt", "".join(lines))
    splits = "".join(f"{split or 'train'}: images/{split or 'train'}\n" for split in by_split(items))
    write(folder / "data.yaml", f"{splits}names: [{', '.join(COLORS)}]\n")
    return folder


def write_csv(folder, items):
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax,split"]
    for item in items:
        write(folder / "images" / item.source, item.image)
        cells = [f"{name},{','.join(map(str, box))}" for name, box in zip(item.names, item.boxes.tolist(), strict=True)]
        lines += [
            f"images/{item.source},{item.size[0]},{item.size[1]},{each},{item.split}" for each in cells or [",,,,"]
        ]
    write(folder / "boxes.csv", "\n".join(lines) + "\n")
    return folder


WRITERS = {"coco": write_coco, "voc": write_voc, "yolo": write_yolo, "csv": write_csv}
