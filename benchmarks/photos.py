"""Reading photos: what a small change costs, and how well near-duplicates are found."""

import io
import json
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import one_core, verdict
from fastbunch.core.data.groups import similar_sets
from fastbunch.detection import DetectionItemList, demo_items, read_detection
from fastbunch.detection.augment.pyramids import Pyramids

N_PHOTOS, SIZE, N_COPIES = 2000, 320, 90


def prepare(data: Path, scratch: Path) -> tuple[Path, Path]:
    return data / "detection", scratch


def _seconds(folder: Path) -> float:
    start = time.perf_counter()
    Pyramids(read_detection(folder, n_workers=0), (SIZE, SIZE), "stretch", 4 * 10**9)
    return time.perf_counter() - start


def _write_coco(items: DetectionItemList, folder: Path, changed: range) -> None:
    """BCCD over and over, each file made distinct by bytes after its end. The `changed` lose a box and gain a byte."""
    folder.mkdir(exist_ok=True)
    images, annotations, originals = [], [], list(items)
    for number in range(N_PHOTOS):
        item, path = originals[number % len(originals)], folder / f"{number}.jpg"
        if number in changed or not path.exists():
            mark = f"{number}{'!' * (number in changed)}".encode()
            path.write_bytes(Path(item.source).read_bytes() + mark + b"\xff\xd9")
        images.append({"id": number, "file_name": path.name})
        for name, (left, top, right, bottom) in list(zip(item.names, item.boxes, strict=True))[number in changed :]:
            annotations.append(
                {"image_id": number, "category_id": name, "bbox": [left, top, right - left, bottom - top]}
            )
    (folder / "boxes.json").write_text(json.dumps({"images": images, "annotations": annotations}))


def speed(data: tuple[Path, Path], device: str, rounds: int) -> list[bool]:
    items, folder = read_detection(data[0] / "bccd"), data[1] / "coco"
    with one_core():
        _write_coco(items, folder, range(0))
        cold, warm = _seconds(folder), _seconds(folder)
        _write_coco(items, folder, range(0, N_PHOTOS, 100))
        again = _seconds(folder)
    print(f"\n{N_PHOTOS:,} photos in one COCO file, read and resized to {SIZE}: cold {cold:.1f} s, warm {warm:.2f} s")
    print(f"After 1% changed: {again:.2f} s, {again / cold:.1%} of cold   target 15%: {verdict(again <= 0.15 * cold)}")
    return [again <= 0.15 * cold]


def _copy(pixels: np.ndarray, rng: np.random.Generator) -> bytes:
    relit = (pixels[:, :: rng.choice([1, -1])] * rng.uniform(0.75, 1.25)).clip(0, 255).astype(np.uint8)
    image, file, scale = Image.fromarray(relit), io.BytesIO(), rng.uniform(0.3, 1.2)
    image = image.resize((int(image.width * scale), int(image.height * scale)), int(rng.integers(4)))
    image.save(file, "JPEG", quality=int(rng.integers(40, 95)))
    return file.getvalue()


def learning(data: tuple[Path, Path], device: str) -> list[bool]:
    """Nothing is learnt here; this is the other half that measures quality and not time."""
    print(f"\nNear-duplicates, with {N_COPIES} resized, relit and resaved copies in each set, half of them mirrored")
    sets = {name: read_detection(data[0] / name) for name in ("bccd", "nuclei.tar", "mouse.tar")}
    met, rng = [], np.random.default_rng(1)
    for name, items in {**sets, "synthetic digits": demo_items(300)}.items():
        n, copies = len(items), [_copy(item.image, rng) for item in items[-N_COPIES:]]
        both = read_detection([*(item.replace(split="", masks=None) for item in items), *copies])
        pairs = np.sort(both.similar_pairs(), axis=1)
        found = (pairs[:, 1] - pairs[:, 0] == N_COPIES) & (pairs[:, 1] >= n)
        others = pairs[pairs[:, 1] < n]
        met.append(
            found.sum() >= 0.95 * N_COPIES and np.unique(similar_sets(items), return_counts=True)[1].max() < 0.05 * n
        )
        named = "; ".join(" ~ ".join(Path(items[i].source).stem for i in pair) for pair in others[:3])
        print(f"{name:18}{found.sum():4} found, {len(others)} pairs among {n} originals {named}   {verdict(met[-1])}")
    return met
