"""Whatever is done to a file, reading gives sound items, a report entry or a `DataError`."""

import io
import json
import os
import re

import numpy as np
import pytest
from PIL import Image

from detection.making import WRITERS, painted, with_extras, write
from detection.test_formats import PLAIN, photo
from fastbunch import DataError, Limits
from fastbunch.detection import DetectionDataBunch, read_detection
from fastbunch.detection.lists import pack_detection
from helpers import quietly

N_MUTATIONS = int(os.environ.get("FASTBUNCH_MUTATIONS", 20))
SOUND = with_extras(painted(7))
TOKENS = [
    b"",
    b"-1",
    b"0",
    b"1e400",
    b"1e14",
    b"NaN",
    b"null",
    b"[]",
    b"{}",
    b'"x"',
    b"[[1]]",
    b"true",
    b"\0",
    b"9" * 30,
]
TOKENS += [b'"\\ud800"', b'"\\u0000"', b"&a;", b"*a", b"\xff", b"..", b"0.5", b'{"a": 1}']


def mutated(data, rng):
    for _ in range(rng.integers(1, 4)):
        start, kind = int(rng.integers(len(data) + 1)), rng.integers(6)
        stop, new = start + int(rng.integers(1, 20)), b""
        if kind < 3 and (values := list(re.finditer(rb'\[[^][{}]*\]|"[^"]*"|[\w.]+', data))):
            (start, stop), new = values[rng.integers(len(values))].span(), TOKENS[rng.integers(len(TOKENS))]
        elif kind == 3:
            stop, new = start + 1, rng.bytes(1)
        elif kind == 4:
            new = data[start:stop] * 2
        data = data[:start] + new + data[stop:]
    return data


def check(source):
    """Whether `source` was read. If so its items are sound, and if not the error names a file."""
    try:
        with quietly():
            items = read_detection(source, n_workers=0, limits=Limits(max_pixels=10**6))
    except DataError as error:
        assert str(source) in str(error) and str(error).replace("\n", "").isprintable()
        return False
    json.dumps(items.report.to_dict())
    for item in items:
        assert item.image.shape == (item.size[1], item.size[0], 3)
        assert (item.boxes >= 0).all() and (item.boxes[:, 2:] <= item.size).all()
        assert (item.boxes[:, 2:] > item.boxes[:, :2]).all() and np.isfinite(item.areas).all()
        assert item.masks is None or len(item.masks) == len(item.names)
    # The sound item gives every batch a class, a mask and keypoints, whatever is left of the others.
    both = [*items, SOUND]
    options = {"splitter": lambda each: (range(len(each)), []), "masks": True, "keypoints": True}
    with quietly():
        dls = DetectionDataBunch.from_source(pack_detection(both), size=16, cache_gb=0, **options)
    assert all(part.isfinite().all() for part in dls.one_batch())
    return True


def check_mutations(path, source, n):
    original = path.read_bytes()
    assert check(source)
    outcomes = []
    for seed in range(n):
        path.write_bytes(mutated(original, np.random.default_rng(seed)))
        outcomes.append(check(source))
    return outcomes


@pytest.mark.parametrize(
    "kind, pattern",
    [("coco", "*.json"), ("voc", "*.xml"), ("voc", "*.txt"), ("yolo", "*.yaml"), ("yolo", "*.txt"), ("csv", "*.csv")],
)
def test_mutated_annotations(tmp_path, kind, pattern):
    first = with_extras(painted(1, split="train"))
    WRITERS[kind](tmp_path, [first.replace(masks=[first.masks[0], first.outlines[1]]), painted(4, split="train")])
    n = N_MUTATIONS * {"*.json": 2, "*.yaml": 4}.get(pattern, 1)  # Few mutations leave those two readable
    assert any(check_mutations(min(tmp_path.rglob(pattern)), tmp_path, n))


@pytest.mark.parametrize("name", ["a.json", "cvat.xml", "studio.json", "metadata.jsonl"])
def test_mutated_exports(tmp_path, name):
    write(tmp_path / "a.png", photo(0))
    text = PLAIN[name] if isinstance(PLAIN[name], str) else json.dumps(PLAIN[name])
    assert not all(check_mutations(write(tmp_path / name, text), tmp_path, N_MUTATIONS))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, of damaged metadata
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "GIF", "WEBP", "BMP", "PPM"])
@pytest.mark.workers
def test_mutated_images(tmp_path, kind):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x112] = 6
    Image.fromarray(painted(0).image[:12, :16]).save(file, kind, exif=exif)
    check_mutations(path := write(tmp_path / "a.jpg", file.getvalue()), path, N_MUTATIONS // 2)
