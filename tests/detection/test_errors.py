"""One class for an object, the confusion matrix, precision and recall, and AP by size."""

import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detection.making import coco_of, painted, write_coco
from detection.test_learner import ColorFinder, NoLoss, bunch
from fastbunch import CheckpointCallback
from fastbunch.detection import CenterLoss, ContrastLoss, DetectionItem, detection_learner, read_detection
from fastbunch.detection.models.losses import detections_of
from helpers import quietly


class Fixed(torch.nn.Linear):
    """Gives each of `rows`, which is a box in 64×64 pixels and each class's score, for every image."""

    def __init__(self, *rows):
        super().__init__(1, 1)
        low, high, scores = torch.tensor(rows).split([2, 2, len(rows[0]) - 4], 1)
        self.rows = torch.cat([(low + high) / 128, (high - low) / 64, scores.logit()], 1)

    def forward(self, images):
        return self.rows.expand(len(images), -1, -1)


def scenes(boxes, names, **options):
    return [DetectionItem(np.full((64, 64, 3), i, np.uint8), boxes, names, **options) for i in range(4)]


CARD, NEARLY, RIDER = [8, 8, 32, 40], [9, 8, 33, 40], [8, 8, 32, 24]


@pytest.mark.parametrize("tta", [False, True])
def test_an_object_has_one_class_unless_the_datas_have_more(tta):
    model = Fixed([*CARD, 0.9, 0.8], [*NEARLY, 0, 0.7], [*RIDER, 0, 0.6])

    def names(truth, **options):
        learn = detection_learner(bunch(scenes(truth, "ab")), model, loss_func=NoLoss(), **options)
        return learn.detect(np.zeros((64, 64, 3), np.uint8), threshold=0, tta=tta).names.count("b") // (1 + tta)

    assert names([CARD, RIDER]) == names([CARD, CARD], multi_label=False) == 1
    assert names([CARD, CARD]) == names([CARD, RIDER], multi_label=True) == 3 - tta


@pytest.mark.parametrize("loss", [CenterLoss(), ContrastLoss()])
def test_peaks_of_two_classes_in_different_cells_are_one_object(loss):
    out = torch.cat([torch.tensor([0.5, 0.5, 0.6, 0.6]).expand(1, 8, 8, 4), torch.full((1, 8, 8, 2), -torch.inf)], -1)
    out[0, 3, 2, 4], out[0, 4, 5, 5] = 1, 2
    found = detections_of(out, loss)[0]
    assert found[found[:, 4] > 0, 5].tolist() == [1]


def test_the_confusion_matrix_and_the_curves_count_every_object_once():
    boxes, names = [[x, y, x + 14, y + 14] for y in (0, 16, 32) for x in (0, 16, 32)], ["$a$", "_b^$"]
    rows = [[0, 0.9, 0], [0, 0.5, 0], [1, 0, 0.8], [3, 0.7, 0], [4, 0, 0.7], [6, 0, 0.6], [2, 0, 0.2]]
    model = Fixed(*([*boxes[place], *scores] for place, *scores in rows))
    learn = detection_learner(bunch(scenes(boxes[:2], names), vocab=names), model, loss_func=NoLoss())
    learn.threshold = 0.3
    test = read_detection(scenes(boxes[:5], [names[0], names[0], names[1], names[0], "new"], crowd=[0, 0, 0, 1, 0])[:1])
    with quietly():
        table, curves = learn.confusion_matrix(test), learn.pr_curves(test)
        assert learn.confusion_matrix(test, threshold=0.1).loc[names[1], names[1]] == 1
        learn.plot_confusion_matrix(test), learn.plot_pr_curves(test)
    assert list(table.index) == list(table.columns) == [*names, "new", "background"]
    assert table.to_numpy().tolist() == [[1, 1, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0], [1, 1, 0, 0]]
    assert curves[["precision", "recall"]].to_numpy().tolist() == [[1, 0.5], [0.5, 0.5], *[[0, 0]] * 3, [0.25, 1]]
    assert [(text.get_text(), text.get_parse_math()) for text in plt.gca().get_legend().get_texts()] == [
        (name, False) for name in names
    ]
    plt.close("all")


def test_a_model_that_finds_nothing_has_tables_too():
    learn = detection_learner(bunch(scenes([CARD], "a")), Fixed([*CARD, 0.0]), loss_func=NoLoss())
    assert learn.confusion_matrix().to_numpy().tolist() == [[0, 1], [0, 0]] and learn.pr_curves().empty
    assert learn.size_ap()["AP"].tolist() == pytest.approx([0, np.nan, np.nan], nan_ok=True)
    learn.plot_pr_curves()
    plt.close("all")
    with pytest.raises(ValueError, match="iou"):
        learn.pr_curves(iou=50)


def test_ap_by_size_equals_pycocotools(tmp_path):
    items = [painted(i, size=(60 + 20 * i,) * 2, n_boxes=4, split="val" if i > 0 else "train") for i in range(14)]
    items = [item.replace(areas=item.areas * 0.8) for item in items]
    file, data = write_coco(tmp_path, items) / "annotations/instances_val2017.json", coco_of(items[1:])
    data["annotations"][0]["bbox"][2] += 90
    file.write_text(json.dumps(data))
    with quietly():
        learn = detection_learner(bunch(tmp_path, bs=1, n_workers=0), ColorFinder(0.06), loss_func=NoLoss())
    truth, results = COCO(file), learn.save_coco(learn.detect(learn.dls.valid.items, threshold=0), tmp_path / "r.json")
    scorer = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    table = learn.size_ap()
    assert table["AP"].tolist() == pytest.approx(scorer.stats[3:6].tolist()) and 0 < table["AP"].min()
    assert table["objects"].sum() == 52


def test_the_default_finds_objects_in_neighbouring_cells():
    loss = detection_learner(bunch(scenes([CARD], "a"))).loss_func
    out = torch.cat([torch.zeros(1, 8, 8, 4), torch.full((1, 8, 8, 1), -torch.inf)], -1)
    out[0, 3, 2:4] = torch.tensor([[0.3, 0.45, 0.1, 0.1, 2], [0.42, 0.45, 0.1, 0.1, 1]])
    assert torch.allclose(detections_of(out, loss)[0, :2, :4], out[0, 3, 2:4, :4])


def test_a_resumed_run_keeps_the_loss_that_it_began_with(tmp_path):
    def fit(folder, **options):
        learn = detection_learner(bunch(scenes([CARD], "a"), bs=2), **options)
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, cbs=CheckpointCallback(tmp_path / folder))
        return type(learn.loss_func), learn.loss_func.multi_label

    assert fit("earlier", loss_func=CenterLoss(multi_label=True)) == fit("earlier") == (CenterLoss, True)
    assert fit("new") == fit("new") == (ContrastLoss, False)
