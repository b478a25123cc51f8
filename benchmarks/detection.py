"""Detection on BCCD: DEIM's recipe at 640×640 for speed, and the default model and a small D-FINE for learning."""

import json
import os
import random
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from benchmarks.harness import compare, one_core, verdict
from fastbunch.core.data.loading.runtime import send
from fastbunch.detection import (
    DetectionDataBunch,
    DetectionItemList,
    deim_schedule,
    detection_learner,
    read_detection,
)

BS, SIZE = 16, 640
EPOCHS, SMALL, SECONDS = 40, (192, 256), 120
Data = tuple[Path, Path]  # BCCD, and a scratch folder


def prepare(reference: Path, scratch: Path) -> Data:
    cv2.setNumThreads(0)
    return reference / "detection" / "bccd", scratch


class TorchvisionRecipe(Dataset):
    """The same steps on Pillow images, one after another, as DEIM runs them."""

    def __init__(self, items: DetectionItemList, vocab: list[str]) -> None:
        self.samples = [(item.source, item.boxes, [vocab.index(name) for name in item.names]) for item in items]
        self.shrink, self.affine = v2.Resize(SIZE // 2), v2.RandomAffine(10, (0.1, 0.1), (0.5, 1.5))
        self.color, sanitize = v2.RandomPhotometricDistort(p=0.5), v2.SanitizeBoundingBoxes()
        self.geometry = v2.Compose([v2.RandomZoomOut(p=0.5), v2.RandomApply([v2.RandomIoUCrop()], 0.8)])
        self.finish = v2.Compose(
            [sanitize, v2.RandomHorizontalFlip(), v2.Resize((SIZE, SIZE)), sanitize, v2.PILToTensor()]
        )

    def __len__(self) -> int:
        return len(self.samples)

    def load(self, index: int) -> tuple[Image.Image, dict[str, Any]]:
        path, boxes, labels = self.samples[index]
        image = Image.open(path).convert("RGB")
        boxes = BoundingBoxes(boxes.astype(np.float32), format="XYXY", canvas_size=image.size[::-1])
        return image, {"boxes": boxes, "labels": torch.tensor(labels)}

    def mosaic(self, index: int) -> tuple[Image.Image, dict[str, Any]]:
        tiles = [self.shrink(*self.load(i)) for i in [index, *random.choices(range(len(self)), k=3)]]
        width, height = (max(image.size[axis] for image, _ in tiles) for axis in (0, 1))
        canvas, boxes = Image.new("RGB", (2 * width, 2 * height)), []
        for i, (image, target) in enumerate(tiles):
            canvas.paste(image, corner := (i % 2 * width, i // 2 * height))
            boxes.append(target["boxes"] + torch.tensor(corner * 2))
        merged = BoundingBoxes(torch.cat(boxes), format="XYXY", canvas_size=canvas.size[::-1])
        return self.affine(canvas, {"boxes": merged, "labels": torch.cat([target["labels"] for _, target in tiles])})

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, Any]]:
        if random.random() < 0.5:
            return self.finish(*self.color(*self.mosaic(index)))
        return self.finish(*self.geometry(*self.color(*self.load(index))))


def _torchvision(items: DetectionItemList, vocab: list[str]) -> Iterable[Any]:
    def collate(samples: list[Any]) -> tuple[torch.Tensor, list[Any]]:
        return torch.stack([image for image, _ in samples]), [target for _, target in samples]

    return DataLoader(TorchvisionRecipe(items, vocab), BS, shuffle=True, drop_last=True, collate_fn=collate)


def _ultralytics(items: DetectionItemList, vocab: list[str], scratch: Path) -> Iterable[Any]:
    """Its own mosaic, affine, colour and flip, at this recipe's rates, from its RAM cache."""
    # Offline, with its reporting off and its settings in the scratch folder.
    for folder in ("images", "labels", "config/Ultralytics"):
        (scratch / folder).mkdir(parents=True)
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
    os.environ["YOLO_CONFIG_DIR"] = str(scratch / "config")
    (scratch / "config/Ultralytics/settings.json").write_text(json.dumps({"sync": False}))
    unpatched = Image.open, torch.save
    from ultralytics import settings
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    settings.update({"sync": False})
    Image.open, torch.save = unpatched
    for item in items:
        path = Path(item.source)
        (scratch / "images" / path.name).write_bytes(path.read_bytes())
        boxes = np.c_[(item.boxes[:, :2] + item.boxes[:, 2:]) / 2, item.boxes[:, 2:] - item.boxes[:, :2]]
        rows = np.c_[[vocab.index(name) for name in item.names], boxes / [*item.size, *item.size]]
        np.savetxt(scratch / "labels" / f"{path.stem}.txt", rows, "%g")
    config = get_cfg(overrides={"imgsz": SIZE, "cache": "ram", "mosaic": 0.5, "degrees": 10.0})
    data = {"names": dict(enumerate(vocab)), "nc": len(vocab), "channels": 3}
    dataset = build_yolo_dataset(config, str(scratch / "images"), BS, data)
    return DataLoader(dataset, BS, shuffle=True, drop_last=True, collate_fn=dataset.collate_fn)


def _count(batches: Iterable[Any], device: torch.device, as_float: bool = False) -> int:
    """Runs through `batches`, whose images must arrive on the device, and counts the images."""
    n = 0
    for batch in batches:
        images = send(batch["img"] if isinstance(batch, dict) else batch[0], device)
        n += len(images.float().div_(255) if as_float else images)
    return n


def speed(data: Data, device: str, rounds: int) -> list[bool]:
    (bccd, scratch), target = data, torch.device(device)
    options = {"bs": BS, "size": SIZE, "valid_pct": 0, "device": target}
    for state in ("cold", "warm"):
        with one_core():
            started = time.perf_counter()
            items = read_detection(bccd, n_workers=0)
            dls = DetectionDataBunch.from_source(items, as_float=False, **options)
            dls.one_batch()
        print(f"\nBCCD to a first batch, {state} cache: {time.perf_counter() - started:.2f} s", end="")
    floats, uncached = (
        DetectionDataBunch.from_source(items, **options, **each) for each in ({}, {"as_float": False, "cache_gb": 0})
    )
    pillow, yolo = _torchvision(dls.train.items, dls.vocab), _ultralytics(dls.train.items, dls.vocab, scratch)
    images = dls.one_batch()[0]
    copy = torch.empty_like(images)
    names = "Pillow and torchvision v2", "ultralytics, RAM cache"
    contenders = {
        "fastbunch": lambda: _count(dls.train, target),
        "fastbunch, decoding every time": lambda: _count(uncached.train, target),
        names[0]: lambda: _count(pillow, target),
        names[1]: lambda: _count(yolo, target),
        "a copy of the bytes": lambda: len(copy.copy_(images)),
    }
    title = f"BCCD, batches of {BS} at {SIZE}×{SIZE}, the whole recipe"
    met = compare(f"{title}, to uint8", "images", contenders, dict(zip(names, (12, 2), strict=True)), rounds)
    contenders = {
        "fastbunch": lambda: _count(floats.train, target),
        names[0]: lambda: _count(pillow, target, as_float=True),
        names[1]: lambda: _count(yolo, target, as_float=True),
    }
    compare(f"{title}, to float32", "images", contenders, {}, rounds)
    return met


def trial(items: DetectionItemList, seed: int, device: str, callbacks: bool, augment: bool | str) -> list[float]:
    """AP, AP50 and CPU seconds. The test split is first seen after training, so no epoch is chosen by it."""
    torch.manual_seed(seed)
    options = {"bs": 8, "size": SMALL, "valid_pct": 0, "seed": seed, "augment": augment, "device": device}
    with one_core():
        started = time.process_time()
        dls = DetectionDataBunch.from_source(items, **options)
        learn = detection_learner(dls, cbs=deim_schedule() if callbacks else None)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(EPOCHS)
            seconds = time.process_time() - started
            return [*learn.validate(dl=dls.test_dl(items.split("test")))[1:], seconds]


def small_d_fine(items: DetectionItemList, device: str) -> bool:
    torch.manual_seed(0)
    dls = DetectionDataBunch.from_source(items, bs=4, size=(128, 160), device=device)
    learn = detection_learner(dls, "d_fine", cbs=deim_schedule(), lr=2e-3)
    with one_core(), learn.no_bar(), learn.no_logging():
        before = learn.validate()[0]
        learn.fit(3)
    losses, after = [float(loss) for loss in learn.recorder.losses], learn.final_record[1]
    is_met = after < before and losses[-1] < losses[0]
    print(f"\nA small D-FINE, 3 epochs: training loss {losses[0]:.1f} to {losses[-1]:.1f}")
    print(f"Validation loss {before:.2f} to {after:.2f}; target, both fall: {verdict(is_met)}")
    return is_met


def learning(data: Data, device: str) -> list[bool]:
    items, met = read_detection(data[0]), []
    print(f"\nThe default model, {EPOCHS} epochs on BCCD's trainval at {SMALL[1]}×{SMALL[0]}, scored on its test split")
    for name, callbacks, augment in [
        ("The callbacks, with flips", True, "flip"),
        ("No callbacks, with flips", False, "flip"),
        ("The callbacks, with the block's whole recipe", True, True),
    ]:
        runs = [trial(items, seed, device, callbacks, augment) for seed in range(3)]
        ap, ap50, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{a:.3f}/{b:.3f}" for a, b in zip(ap, ap50, strict=True))
        print(
            f"{name}: AP {mean(ap):.3f}, AP50 {mean(ap50):.3f} ({each}), at most {max(seconds):.0f} s of CPU",
            flush=True,
        )
        if not met:
            met = [mean(ap) >= 0.52, mean(ap50) >= 0.87, max(seconds) <= SECONDS]
            print(
                "Targets AP 0.52: {}; AP50 0.87: {}; {} s: {}".format(*map(verdict, met[:2]), SECONDS, verdict(met[2]))
            )
    return [*met, small_d_fine(items, device)]
