"""The default detector beside ultralytics' smallest at equal CPU time, and on rotated boxes."""

import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import cv2
import numpy as np
import torch

from benchmarks.detection import Budget, offline_ultralytics, trial
from benchmarks.harness import one_core, verdict
from fastbunch.detection import DetectionDataBunch, DetectionItem, DetectionItemList, detection_learner, read_detection
from fastbunch.detection.models.metrics import compare, mean_precisions

SECONDS, BS, SIDE, MOST = 150, 8, 256, 300
Data = tuple[dict[str, DetectionItemList], Path]  # The data sets, and a scratch folder


def prepare(reference: Path, scratch: Path) -> Data:
    cv2.setNumThreads(0)
    files = {"BCCD": "bccd", "nuclei": "nuclei.tar"}
    return {name: read_detection(reference / "detection" / file, n_workers=0) for name, file in files.items()}, scratch


def speed(data: Data, device: str, rounds: int) -> list[bool]:
    return []


def ours(items: DetectionItemList, device: str) -> list[DetectionItem]:
    """What the default model finds in the validation split, after `SECONDS` of training."""
    torch.manual_seed(0)
    width, height = items[0].size
    dls = DetectionDataBunch.from_source(items, size=(SIDE * height // width, SIDE), bs=BS, device=device)
    learn = detection_learner(dls, max_detections=MOST)
    dls.one_batch()
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(10_000, cbs=Budget(SECONDS))
    return learn.detect(items.split("val"), threshold=0)


def theirs(items: DetectionItemList, device: str, folder: Path) -> list[DetectionItem]:
    """The same for YOLO26n with its own recipe, a step for each batch, and no time spent on validating or saving."""
    from ultralytics import YOLO
    from ultralytics.models.yolo.detect import DetectionTrainer

    class Trainer(DetectionTrainer):
        def validate(self) -> tuple[dict[str, float], None]:
            return {}, None

        def save_model(self) -> None:
            pass

        final_eval = save_model

    read_detection([item.replace(masks=None) for item in items.split("train", "val")]).export(folder, "yolo")
    settings = {"model": "yolo26n.yaml", "data": str(folder / "data.yaml"), "project": str(folder), "device": device}
    settings |= {"imgsz": SIDE, "batch": BS, "nbs": BS, "cache": "ram", "workers": 0, "time": SECONDS / 3600}
    trainer = Trainer(overrides=settings | {"pretrained": False, "amp": False, "plots": False, "val": False})
    torch.set_num_threads(1)
    with patch("ultralytics.engine.trainer.time", SimpleNamespace(time=time.process_time)):
        trainer.train()
    print(f"  ultralytics trained for {trainer.epoch + 1} epochs")
    yolo, results = YOLO("yolo26n.yaml"), []
    yolo.model = trainer.ema.ema
    for item in items.split("val"):
        found = yolo.predict(item.image[..., ::-1].copy(), imgsz=SIDE, conf=0.001, max_det=MOST, device=device)[0]
        boxes, names = found.boxes.cpu().numpy(), trainer.data["names"]
        results.append(DetectionItem(item.image, boxes.xyxy, [names[int(i)] for i in boxes.cls], scores=boxes.conf))
    return results


def scored(title: str, items: DetectionItemList, results: list[DetectionItem]) -> float:
    pairs = zip(items.split("val"), results, strict=True)
    images = [compare(item, result, items.classes)[""] for item, result in pairs]
    ap, ap50 = mean_precisions(images, "", len(items.classes), MOST)
    print(f"  {title:12} AP {ap:.3f}, AP50 {ap50:.3f}", flush=True)
    return ap


def with_rectangles(item: DetectionItem) -> DetectionItem:
    """`item` with the smallest rectangle around the pixels of each mask."""
    around = [[0, 0], [1, 0], [1, 1], [0, 1]]
    points = [(np.argwhere(mask)[:, None, ::-1] + around).reshape(-1, 2).astype(np.float32) for mask in item.masks]
    return item.replace(corners=[cv2.boxPoints(cv2.minAreaRect(each)) for each in points], masks=None)


def rotated(nuclei: DetectionItemList, device: str) -> bool:
    items = read_detection([with_rectangles(item) for item in nuclei])
    figures = trial(items, "val", 0, seconds=SECONDS, rotated=True, size=SIDE, bs=BS, device=device)
    print(f"\nThe nuclei's smallest rectangles, {SECONDS} s of CPU from random weights")
    print(
        f"  rotated AP {figures['AP']:.3f}, AP50 {figures['AP50']:.3f}   target 0.7: {verdict(figures['AP50'] >= 0.7)}"
    )
    return figures["AP50"] >= 0.7


def learning(data: Data, device: str) -> list[bool]:
    (sets, scratch), met = data, []
    offline_ultralytics(scratch)
    for name, items in sets.items():
        print(f"\n{name}, {SECONDS} s of CPU each, from random weights")
        with one_core():
            own = scored("fastbunch", items, ours(items, device))
            met.append(own >= scored("YOLO26n", items, theirs(items, device, scratch / name)))
        print(f"  target, at least level: {verdict(met[-1])}")
    return [*met, rotated(sets["nuclei"], device)]
