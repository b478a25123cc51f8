import numpy as np
import torch

from contract.case import Case
from detection.making import WRITERS, painted, write, write_voc
from fastbunch.detection import (
    CenterNet,
    DetectionBlock,
    DetectionDataBunch,
    DetectionItemList,
    deim_schedule,
    detection_learner,
    read_detection,
)


class DetectionCase(Case):
    name = "detection"
    read, list_type = staticmethod(read_detection), DetectionItemList
    block_type, bunch_type = DetectionBlock, DetectionDataBunch
    block_options = {"size": (32, 48)}
    files_are_items = can_be_a_target = False

    def write(self, folder, n_items):
        write_voc(folder, [painted(seed) for seed in range(n_items)])

    def write_files(self, folder, n_items):
        rng = np.random.default_rng(list(f"{folder.parent.name}/{folder.name}".encode()))
        for number in range(n_items):
            write(folder / f"{number}.png", rng.integers(256, size=(24, 32, 3), dtype=np.uint8))

    def write_bad(self, folder):
        return write(folder / "page.xml", "<html>404</html>")

    def formats(self, folder):
        folders = [writer(folder / name, [painted(1), painted(2)]) for name, writer in WRITERS.items()]
        for path in folder.rglob("*"):
            if path.suffix in (".json", ".xml", ".yaml", ".csv"):
                path.write_text(path.read_text(encoding="utf-8").replace("green", "grün"), encoding="utf-8")
        return folders

    def learner(self, dls, **options):
        torch.manual_seed(0)
        return detection_learner(dls, CenterNet(len(dls.vocab), width=8), **options)

    def long_run_callbacks(self):
        return deim_schedule(stages=(0, 1, 2), mixup_prob=0.7, base_size_repeat=1)

    @staticmethod
    def change(item):
        return item.replace(image=255 - item.image, boxes=item.boxes / 2)

    def expected_targets(self, dls, items):
        corners = np.concatenate([item.boxes / [*item.size, *item.size] for item in items])
        boxes = np.c_[(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
        labels = [dls.vocab.index(name) for item in items for name in item.names]
        return torch.tensor(np.c_[boxes, labels], dtype=torch.float32).ravel()

    def scored_targets(self, targets):
        boxes, labels = targets[:2]
        return torch.cat([boxes, labels[..., None]], -1)[labels != -100].ravel()

    def use(self, learn):
        found = learn.detect(painted(99).image, threshold=0)
        return found.boxes.tolist(), found.names, found.scores.tolist()

    def predict_inputs(self, folder):
        return [str(folder / "JPEGImages" / "scene000.png"), "--draw"]

    def fitted(self, dls):
        return dls.vocab, dls.category_ids


CASE = DetectionCase
