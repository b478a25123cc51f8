"""Detection: the recipe at 640×640 for speed; boxes on BCCD, masks on nuclei and keypoints on a mouse for learning."""

import json
import os
import random
import shutil
import tarfile
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import cv2
import numpy as np
import torch
from fastai.callback.core import Callback, CancelFitException, CancelValidException
from matplotlib.font_manager import findfont
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from benchmarks.harness import compare, one_core, verdict
from fastbunch.core.data.loading.runtime import send
from fastbunch.detection import (
    DetectionDataBunch,
    DetectionItem,
    DetectionItemList,
    deim_schedule,
    detection_learner,
    read_detection,
)

BS, SIZE = 16, 640
SMALL = 192, 256
PRETRAINED = "facebook/detr-resnet-50"
FROZEN = {"seconds": 300, "backbone": "resnet18", "size": SMALL, "bs": 4}
BOXES = FROZEN | {"backbone": "mobilenetv3_large_100.ra_in1k", "rates": [2e-3, 2e-3, 1e-2], "size": (240, 320)}
MASKS = {"epochs": 6, "masks": True, "size": 256, "bs": 4}
KEYPOINTS = {"epochs": 20, "keypoints": True, "size": 128, "bs": 4}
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


def offline_ultralytics(scratch: Path) -> None:
    """Imports it offline, with its reporting off and its settings in the scratch folder."""
    (config := scratch / "config/Ultralytics").mkdir(parents=True)
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
    os.environ["YOLO_CONFIG_DIR"] = str(config.parent)
    (config / "settings.json").write_text(json.dumps({"sync": False}))
    for font in ("Arial.ttf", "Arial.Unicode.ttf"):  # Or it would download them
        shutil.copy(findfont("DejaVu Sans"), config / font)
    unpatched = Image.open, torch.save
    from ultralytics import settings

    settings.update({"sync": False})
    Image.open, torch.save = unpatched


def _repeated(items: DetectionItemList) -> DetectionItemList:
    """Each photo four times. Even without its cache ultralytics keeps the latest 128, which is nothing on COCO."""
    return items[np.tile(np.arange(len(items)), 4)]


def _ultralytics(items: DetectionItemList, vocab: list[str], scratch: Path) -> list[Iterable[Any]]:
    """Its own mosaic, scaling, colour and flip, at this recipe's rates, from its RAM cache and without one."""
    offline_ultralytics(scratch)
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    data, loaders = {"names": dict(enumerate(vocab)), "nc": len(vocab), "channels": 3}, []
    for cache, some in (("ram", items), (False, _repeated(items))):
        some.export(folder := scratch / f"yolo-{cache}", "yolo")
        config = get_cfg(overrides={"imgsz": SIZE, "cache": cache, "mosaic": 0.5})
        dataset = build_yolo_dataset(config, str(folder / "images"), BS, data)
        loaders.append(DataLoader(dataset, BS, shuffle=True, drop_last=True, collate_fn=dataset.collate_fn))
    return loaders


def _hosts_share(loader: Any, device: str) -> int:
    """Builds an epoch's batches as for `device`, and sends none. Counts the images."""
    planned = loader.batcher.plan(replace(loader._next_pass(), device=device))
    epochs = loader.batcher.prepare(planned)
    return sum(len(loader.batcher.batch(planned, epochs, step)[0]) for step in range(len(planned.plan)))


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
    floats, uncached, deim, threaded, untouched = (
        DetectionDataBunch.from_source(items, **options, **{"as_float": False, **each})
        for each in (
            {"as_float": True},
            {"cache_gb": 0},
            {"augment": "deim"},
            {"num_threads": 2},
            {"item_tfms": lambda item: item},
        )
    )
    uncached.train = uncached.train.new(_repeated(dls.train.items))
    pillow = _torchvision(dls.train.items, dls.vocab)
    yolo, uncached_yolo = _ultralytics(dls.train.items, dls.vocab, scratch)
    images = dls.one_batch()[0]
    copy, title, peer = torch.empty_like(images), f"BCCD, batches of {BS} at {SIZE}×{SIZE}", "ultralytics, RAM cache"

    def beside(what: str, ours: Any, name: str, theirs: Any, least: float | None, **more: Any) -> list[bool]:
        as_float = ours is floats
        contenders = {"fastbunch": lambda: _count(ours.train, target), name: lambda: _count(theirs, target, as_float)}
        return compare(f"{title}, {what}", "images", contenders | more, {name: least} if least else {}, rounds)

    met = beside("the default recipe, to uint8", dls, peer, yolo, 7, copying=lambda: len(copy.copy_(images)))
    met += beside("the same without the image cache", uncached, "ultralytics, no cache", uncached_yolo, 2.5)
    shares = {
        "fastbunch": partial(_hosts_share, dls.train, "cuda"),
        "on the host": partial(_hosts_share, dls.train, "cpu"),
    }
    met += compare(f"{title}, the host's work when a device paints", "images", shares, {"on the host": 2}, rounds)
    met += beside("the default recipe, to float32", floats, peer, yolo, None)
    met += beside("DEIM's recipe, to uint8", deim, "Pillow and torchvision v2", pillow, 12)
    met += beside("with an item transform that does nothing", untouched, "without it", dls.train, 1 / 1.3)
    return [*met, two_threads(dls, threaded, target, rounds)]


def two_threads(one: Any, two: Any, device: torch.device, rounds: int) -> bool:
    def seconds(dls: Any) -> float:
        started = time.perf_counter()
        _count(dls.train, device)
        return time.perf_counter() - started

    ratios = sorted(seconds(one) / seconds(two) for _ in range(rounds))
    is_met = median(ratios) >= 1.6
    print(
        f"\nTwo threads against one: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
        f"target 1.6: {verdict(is_met)}"
    )
    return is_met


class Budget(Callback):
    """Skips validation and, given `seconds`, spreads one cycle over that much CPU time."""

    order, run_valid = -1, False  # Before the scheduler reads `pct_train`

    def __init__(self, seconds: float | None) -> None:
        self.seconds, self.started = seconds, time.process_time()

    def before_batch(self) -> None:
        if self.seconds:
            self.learn.pct_train = min((time.process_time() - self.started) / self.seconds, 1.0)
            if self.pct_train == 1:
                raise CancelFitException

    def before_validate(self) -> None:
        raise CancelValidException


def trial(
    items: DetectionItemList,
    split: str,
    seed: int,
    *,
    seconds: float | None = None,
    epochs: int = 10_000,
    backbone: Any = None,
    rates: list[float] | None = None,  # One for each group of weights, which are then all trained
    **options: Any,
) -> dict[str, float]:
    """The metrics on `split`, which is first seen after training. For "test", training has "val" too."""
    torch.manual_seed(seed)
    with one_core():
        dls = DetectionDataBunch.from_source(items, seed=seed, valid_pct=0 if split == "test" else 0.1, **options)
        learn = detection_learner(dls, backbone=backbone)
        if rates:
            learn.unfreeze()
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(epochs, rates, cbs=Budget(seconds))
            values = learn.validate(dl=dls.test_dl(items.split(split)))[1:]
    return {metric.name: value for metric, value in zip(learn.metrics, values, strict=True)}


def three_seeds(title: str, targets: dict[str, float], *arguments: Any, **options: Any) -> tuple[float, list[bool]]:
    """Prints the mean and the range of each metric. Gives the mean AP, and whether each target was met."""
    runs, met = [trial(*arguments, seed, **options) for seed in range(3)], []
    print(f"\n{title}")
    for name in runs[0]:
        values = [run[name] for run in runs]
        line = f"  {name} {mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"
        if name in targets:
            met.append(mean(values) >= targets[name])
            line += f"   target {targets[name]}: {verdict(met[-1])}"
        print(line, flush=True)
    return mean(run["AP"] for run in runs), met


def joined(items: DetectionItemList, side: int = 6) -> list[DetectionItem]:
    """Photos of one size as large ones of `side` by `side`. Any that are left over are left out."""
    (width, height), large = items[0].size, []
    for start in range(0, len(items) - side**2 + 1, side**2):
        pixels, boxes, names = np.zeros((side * height, side * width, 3), np.uint8), [], []
        for number, item in enumerate(items[start : start + side**2]):
            left, top = number % side * width, number // side * height
            pixels[top : top + height, left : left + width] = item.image
            boxes, names = [*boxes, *item.boxes + [left, top, left, top]], [*names, *item.names]
        large.append(DetectionItem(pixels, boxes, names, split=items[0].split))
    return large


def tiles(items: DetectionItemList, device: str, seconds: float = 30) -> bool:
    """The same photos one by one and joined, at the same scale and for the same time."""
    large = read_detection([*joined(items.split("train", "val")), *joined(items.split("test"))])
    options = {"seconds": seconds, "size": SMALL, "bs": 8, "device": device}
    single, _ = three_seeds(f"BCCD's test, from scratch for {seconds} s", {}, items, "test", **options)
    tiled, _ = three_seeds("The same joined 6×6, in tiles", {}, large, "test", tile=640, **options)
    print(f"Tiled AP within 0.05 of the single photos': {verdict(tiled >= single - 0.05)}")
    return tiled >= single - 0.05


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


def pretrained_detector(items: DetectionItemList, device: str, scratch: Path) -> list[bool]:
    """Whether the default rates improve a detector that has already been trained on the same classes."""
    torch.manual_seed(0)
    dls = DetectionDataBunch.from_source(items, bs=8, size=SMALL, device=device)
    first, met = detection_learner(dls, PRETRAINED), []
    with one_core(), first.no_bar(), first.no_logging():
        first.fit_one_cycle(2)
        before = first.validate()[1]
    first.model.network.save_pretrained(scratch / "detector")
    print(f"\n{PRETRAINED} after 2 epochs on BCCD: AP {before:.3f}")
    for verb in ("fine_tune", "fit_one_cycle"):
        learn = detection_learner(dls, scratch / "detector")
        with one_core(), learn.no_bar(), learn.no_logging():
            getattr(learn, verb)(1)
            after = learn.validate()[1]
        met.append(after > before)
        print(f"  then {verb}(1): {after:.3f}; target, higher: {verdict(met[-1])}")
    return met


def learning(data: Data, device: str) -> list[bool]:
    (bccd, scratch), sets = data, {}
    for name in ("nuclei", "mouse"):
        with tarfile.open(bccd.with_name(f"{name}.tar")) as archive:
            archive.extractall(scratch, filter="data")
        sets[name] = read_detection(scratch / name)
    items, scores = read_detection(bccd), {}
    for augment in ("flip", True, "deim"):
        options = {"epochs": 12, "size": SMALL, "bs": 8, "augment": augment, "device": device}
        scores[augment], _ = three_seeds(
            f"BCCD's val, from scratch, 12 epochs, augment={augment!r}", {}, items, "val", **options
        )
    met = [scores[True] >= scores["flip"]]
    print(f"The default recipe does no worse than flips: {verdict(met[0])}")
    for title, targets, source, split, options in [
        ("BCCD's test, training all of MobileNetV3", {"AP": 0.6, "AP50": 0.9}, items, "test", BOXES),
        ("BCCD's test, on a frozen ResNet-18", {}, items, "test", FROZEN),
        ("Masks of nuclei, from scratch", {"mask_AP50": 0.6}, sets["nuclei"], "val", MASKS),
        ("Keypoints of a mouse, from scratch", {"keypoint_AP50": 0.7}, sets["mouse"], "val", KEYPOINTS),
    ]:
        met += three_seeds(f"{title}: {options}", targets, source, split, device=device, **options)[1]
    return [*met, tiles(items, device), small_d_fine(items, device), *pretrained_detector(items, device, scratch)]
