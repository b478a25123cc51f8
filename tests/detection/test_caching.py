"""What a change costs, prepared sets, joined lists, decoding and near-duplicates."""

import io
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from detection.making import IDS, WRITERS, coco_of, painted, with_extras, write, write_coco
from fastbunch import DataError, mix
from fastbunch.cli import main
from fastbunch.core.train import preparing
from fastbunch.detection import DetectionDataBunch, DetectionItem, read_detection
from fastbunch.detection.augment import pyramids
from fastbunch.detection.augment.pyramids import Pyramids
from fastbunch.detection.formats import parsing
from fastbunch.detection.images import load_pixels
from helpers import quietly

ITEMS = [painted(seed, split="train") for seed in range(20)]


def read(source, **options):
    return read_detection(source, n_workers=0, **options)


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def levels(items, budget, detail=1.0):
    cache = Pyramids(items, (32, 32), "stretch", budget, detail)
    return [[level.tolist() for level in cache[i]] for i in range(len(items))]


def jpeg(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", WRITERS)
def test_a_change_costs_only_its_own_images(tmp_path, monkeypatch, kind):
    folder = WRITERS[kind](tmp_path / "data", ITEMS)
    levels(read(folder), 10**9)
    changed = [ITEMS[0].replace(boxes=ITEMS[0].boxes + 1), ITEMS[1].replace(image=255 - ITEMS[1].image), *ITEMS[2:]]
    other = WRITERS[kind](tmp_path / "other", [*changed, painted(20, split="train")])
    for path in (path for path in other.rglob("*") if path.is_file()):
        if not (own := folder / path.relative_to(other)).exists() or own.read_bytes() != path.read_bytes():
            write(own, path.read_bytes())
    checks, decodings = counted(monkeypatch, parsing, "_inspect"), counted(monkeypatch, pyramids, "load_sizes")
    cached = levels(items := read(folder), 10**9)
    assert (len(checks), len(decodings), list(items[:20])) == (3, 2, changed)
    assert cached == levels(items, 0)


def test_the_front_level_leaves_the_others_alone_and_shares_the_budget(tmp_path, cache):
    items = read(write_coco(tmp_path, ITEMS))
    detailed = levels(items, 100_000, 1.25)
    assert [each[1:] for each in detailed] == levels(items, 0) and detailed == levels(items, 0, 1.25)
    assert 95_000 < sum(np.load(file)["pixels"].nbytes for file in cache.glob("detection-pixels*/*.npz")) <= 100_000


@pytest.mark.parametrize("size", [(96, 64), (48, 32), (24, 16), (12, 8), (40, 30)])
def test_a_jpeg_has_pillows_pixels_at_any_size_and_in_any_thread(size):
    data = jpeg(painted(3, (96, 64)).image)
    image = Image.open(io.BytesIO(data))
    drafted = image.draft(None, size)
    expected = np.asarray(image.resize(size, Image.Resampling.BILINEAR, drafted[1]))
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(each, expected) for each in pool.map(load_pixels, [data] * 16, [size] * 16))
    with pytest.raises(DataError):
        DetectionItem(data[:-200]).image  # noqa: B018


def test_preparing_divides_by_image_and_keeps_classes_pixels_and_splits(tmp_path, monkeypatch, cache):
    given = [with_extras(item) for item in ITEMS[:8]] + [ITEMS[0].replace(source="copy.png", split="val")]
    with quietly():
        expected = read(write_coco(tmp_path / "data", given))
    wanted = [item.replace(image=item.image) for item in expected]
    monkeypatch.setattr(preparing, "divide", lambda found, *_: [[each] for each in found])
    monkeypatch.setattr("fastbunch.core.data.reading.default_workers", lambda: 0)
    checks = counted(monkeypatch, parsing, "_inspect")
    arguments = ["prepare", "detection", str(tmp_path / "data"), "--out", str(tmp_path / "set"), "--size", "48x32"]
    assert main([*arguments, "--shard", "0/3"]) == 0 and len(checks) == 3
    assert main(arguments) == 0 and len(checks) == 9
    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(cache)
    decodings = counted(monkeypatch, pyramids, "load_sizes")
    with quietly():
        items = read(tmp_path / "set")
    assert (list(items), items.categories, items.mirror) == (wanted, IDS, [0, 2, 1])
    assert "a duplicate of" in items.report.skipped[0].reason and len(items) == 8
    dls = DetectionDataBunch.from_source(items, size=(32, 48), bs=4)
    assert len(list(dls.train) + list(dls.valid)) == 2 and not decodings


def test_joined_lists_keep_their_names(tmp_path):
    first = [item.replace(names=["ant"] * len(item.names)) for item in ITEMS[:2]]
    for item in ITEMS[2:5]:
        write(tmp_path / item.source, item.image)
    joined = mix([read(first), read(write(tmp_path / "a.json", json.dumps(coco_of(ITEMS[2:5]))))[::-1]])
    assert (list(joined), joined.categories) == ([*first, *ITEMS[2:5][::-1]], IDS)


def test_resized_and_resaved_photos_are_found():
    rng = np.random.default_rng(0)
    coarse = [Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8)) for _ in range(60)]
    photos = [image.resize((160, 120), Image.Resampling.BICUBIC) for image in coarse]
    copies = [jpeg(np.asarray(each.resize(rng.integers(60, 200, 2).tolist())), quality=50) for each in photos[:40]]
    flat = [np.full((20, 20, 3), value, np.uint8) for value in (0, 90)]
    pairs = read([*photos, *copies, *flat]).similar_pairs()
    assert sorted(map(sorted, pairs.tolist())) == [[i, 60 + i] for i in range(40)]


class Pickling(ThreadPoolExecutor):
    n_calls = 0

    def submit(self, call):
        self.n_calls += 1
        return super().submit(pickle.loads(pickle.dumps(call)))


def test_checking_and_resizing_run_on_an_executor(tmp_path):
    with Pickling(1) as pool:
        items = read(write_coco(tmp_path, ITEMS[:4]), executor=pool)
        assert list(items) == ITEMS[:4] and pool.n_calls == 1 + 4
        with items.deriving_on(pool):
            assert levels(items, 10**9) == levels(items, 0) and pool.n_calls == 1 + 4 + 4
