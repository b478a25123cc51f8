"""Backbones, masks and keypoints, and what a trained detector offers."""

import json
import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import timm
import torch
from fastai.data.transforms import Normalize
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn

from detection.making import painted, with_extras, write, write_coco
from detection.test_learner import ColorFinder, NoLoss, bunch
from fastbunch import CheckpointCallback, DataError, DataWarning
from fastbunch.detection import CenterNet, DetectionItem, detection_learner, read_detection
from fastbunch.detection.models.backbones import Backbone
from fastbunch.detection.models.inference import mirrored
from fastbunch.detection.models.metrics import CocoAP
from fastbunch.detection.models.model import PyramidNet
from helpers import ROOT
from runs import identical, outcome

SCENES = [painted(seed, n_boxes=4) for seed in range(8)]


def tiny_resnet():
    return timm.create_model("resnet10t", channels=(8, 8, 16, 16), stem_width=8)


def tiny(kind):
    import torchvision
    import transformers as hf

    vit = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return {
        "timm": tiny_resnet,
        "timm features": lambda: timm.create_model("test_resnet", features_only=True),
        "timm vit": lambda: timm.create_model("test_vit", dynamic_img_size=True),
        "torchvision": torchvision.models.mobilenet_v3_small,
        "sequential": lambda: nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Conv2d(4, 4, 4, 4)),
        "hf resnet": lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 3, depths=[1] * 3)),
        "hf vit": lambda: hf.ViTModel(hf.ViTConfig(**vit)),
        "hf dino": lambda: hf.Dinov2Model(hf.Dinov2Config(**vit)),
    }[kind]()


@pytest.mark.parametrize(
    "kind", ["timm", "timm features", "timm vit", "torchvision", "sequential", "hf resnet", "hf vit", "hf dino"]
)
def test_any_kind_of_module_is_a_backbone_at_any_size(kind):
    model = PyramidNet(2, Backbone(tiny(kind)), width=8)
    out = model(torch.rand(2, 3, 48, 80))
    out.sum().backward()
    assert pickle.loads(pickle.dumps(model))(torch.rand(2, 3, 48, 80)).shape == out.shape
    assert out.shape == (2, 6, 10, 6) and max(model.backbone.strides) >= 16
    assert next(model.backbone.parameters()).grad.any() and all(weight.grad is not None for weight in model.groups()[2])


def test_backbones_load_from_folders_with_their_normalisation(tmp_path):
    saved = timm.create_model("test_resnet")
    saved.pretrained_cfg["mean"] = (0.1, 0.2, 0.3)
    timm.models._hub.save_for_hf(saved, tmp_path / "timm", safe_serialization=True)
    loaded = Backbone(tmp_path / "timm")
    assert torch.equal(loaded.network.layer1[0].conv1.weight, saved.layer1[0].conv1.weight)
    assert loaded.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
    tiny("hf resnet").save_pretrained(tmp_path / "hf")
    write(tmp_path / "hf/preprocessor_config.json", json.dumps({"image_std": [0.5] * 3}))
    assert (Backbone(tmp_path / "hf").std == 0.5).all()
    normal = bunch(SCENES, batch_tfms=Normalize.from_stats([0.5] * 3, [0.25] * 3, cuda=False))
    assert (detection_learner(normal, backbone=tmp_path / "hf").model.backbone.std == 1).all()
    for folder in ("timm", "hf"):
        assert str(tmp_path).encode() not in pickle.dumps(Backbone(tmp_path / folder))
    for options, message in [
        ({"backbone": "no_such_net"}, "Cannot load the backbone"),
        ({"backbone": tmp_path / "none"}, "no such file"),
        ({"backbone": "resnet18", "model": "detr"}, "either"),
        ({"max_detections": 0}, "max_detections"),
        ({"sigmas": [0.1, 0.2]}, "sigmas"),
    ]:
        with pytest.raises(ValueError, match=message):
            detection_learner(normal, **options)


def test_a_backbone_starts_frozen_is_fine_tuned_and_is_exported_whole(tmp_path):
    network = tiny_resnet()
    network(torch.rand(2, 3, 32, 32))  # Gives its batch normalisation statistics
    learn = detection_learner(bunch(SCENES, size=32), backbone=network)

    def changed():
        return {name for name, value in learn.model.backbone.state_dict().items() if not value.equal(before[name])}

    before = {name: value.clone() for name, value in learn.model.backbone.state_dict().items()}
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1)
        assert not changed()
        learn.fine_tune(1)
    rates = [hypers["lr"] for hypers in learn.opt.hypers]
    assert "network.conv1.0.weight" in changed() and not any("running" in name for name in changed())
    assert rates[0] < rates[1] < rates[2]
    learn.export(tmp_path / "model.pkl")
    assert load_learner(tmp_path / "model.pkl").detect(SCENES[0], threshold=0) == learn.detect(SCENES[0], threshold=0)


def test_a_run_on_a_backbone_resumes(tmp_path):
    def fit():
        torch.manual_seed(0)
        learn = detection_learner(bunch(SCENES, size=32), backbone=tiny_resnet())
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(2, cbs=CheckpointCallback(tmp_path, every_steps=len(learn.dls.train) + 1))
        return outcome(learn)

    unbroken = fit()
    (tmp_path / "checkpoint.previous.pt").replace(tmp_path / "checkpoint.pt")
    assert identical(fit(), unbroken)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that has learnt something of boxes, masks and keypoints, and the file of its validation items."""
    items = [with_extras(painted(seed, split="val" if seed >= 16 else "train")) for seed in range(26)]
    items = [item.replace(crowd=np.arange(len(item.names)) == 3) for item in items]
    folder = write_coco(tmp_path_factory.mktemp("parts"), items)
    dls = bunch(folder, size=(40, 48), fit="letterbox", augment="flip", masks=True, keypoints=True, n_workers=0)
    torch.manual_seed(0)
    model = CenterNet(3, width=16, masks=True, n_keypoints=3)
    learn = detection_learner(dls, model, sigmas=[0.1, 0.05, 0.08], max_detections=12, lr=0.02)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(12)
    return learn, folder / "annotations/instances_val2017.json"


def test_mask_and_keypoint_ap_equal_pycocotools(trained, tmp_path):
    learn, file = trained
    results = learn.save_coco(learn.detect(learn.dls.valid.items, threshold=0), tmp_path / "results.json")
    expected, table = [], learn.class_ap()
    for kind, name in {"bbox": "AP", "segm": "mask_AP", "keypoints": "keypoint_AP"}.items():
        truth = COCO(file)
        for annotation in truth.anns.values():
            annotation["num_keypoints"] = 3
        scorer = COCOeval(truth, truth.loadRes(str(results)), kind)
        scorer.params.kpt_oks_sigmas = np.array([0.1, 0.05, 0.08])
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        expected += scorer.stats[:2].tolist()
        by_class = scorer.eval["precision"][..., 0, -1].mean((0, 1))
        assert table[name].tolist() == pytest.approx(
            [by_class[sorted(truth.cats).index(i)] for i in learn.dls.category_ids.values()]
        )
    assert min(expected[1::2]) > 0.3 and max(expected[::2]) < 1
    assert list(learn.validate()[1:]) == pytest.approx(expected, abs=1e-9)


def test_ranks_merge_their_shares_into_the_same_figures(trained):
    learn, _ = trained
    whole, shares, metric = learn.validate()[1:], [], CocoAP(learn.metrics[0].sigmas)
    for rows in ([], range(0, 10, 2), range(1, 10, 2)):
        metric.reset()
        learn.dl = learn.dls.valid
        for batch in learn.dl.new(bs=1):
            if batch[4].item() in rows:
                with learn.evaluating() as model:
                    learn.pred, learn.yb = model(batch[0]), batch[1:]
                metric.accumulate(learn)
        shares.append(pickle.loads(pickle.dumps(metric.share())))
    metric.reset()
    metric.merge(shares)
    assert [*metric.both(), *metric.both("mask_"), *metric.both("keypoint_")] == pytest.approx(list(whole), abs=1e-6)


def test_tta_mirrors_boxes_masks_and_keypoints_back(trained):
    learn, _ = trained
    found, targets = learn.tta()
    assert found.shape == (10, 12, 6 + 9 + 784) and targets[3].tolist() == list(range(10))
    assert torch.allclose(mirrored(mirrored(found, [0, 2, 1], 3), [0, 2, 1], 3), found, atol=1e-6)
    row = torch.cat([torch.tensor([0.25, 0.5, 0.2, 0.2, 1, 0, 0.1, 0.3, 1, 0.4, 0.6, 0.5]), torch.eye(28).flatten()])
    other = mirrored(row[None, None], [1, 0], 2)[0, 0]
    assert other[:12].tolist() == pytest.approx([0.75, 0.5, 0.2, 0.2, 1, 0, 0.6, 0.6, 0.5, 0.9, 0.3, 1])
    assert other[12 + 27] == 1 and other[12] == 0
    finder = detection_learner(bunch(SCENES, size=128), ColorFinder(), loss_func=NoLoss())
    plain, merged = (finder.detect(SCENES[0], threshold=0.4, tta=tta) for tta in (False, True))
    assert len(merged.names) == 4 and np.allclose(np.sort(merged.boxes, 0), np.sort(plain.boxes, 0), atol=1e-3)


def test_the_threshold_is_the_best_on_validation_and_is_exported(trained, tmp_path):
    learn, _ = trained
    items = learn.dls.valid.items
    everything = learn.detect(items, threshold=0)
    assert type(learn.threshold) is float and 0 < learn.threshold < 1
    assert learn.detect(items) == [each.select(each.scores >= learn.threshold) for each in everything]
    learn.export(tmp_path / "model.pkl")
    loaded = load_learner(tmp_path / "model.pkl")
    assert loaded.threshold == learn.threshold
    loaded.threshold = 1
    assert not loaded.detect(items[0]).names and loaded.detect(items[0], threshold=0.3).names


def test_the_worst_images_are_drawn_beside_their_truth(trained):
    items = [SCENES[0], SCENES[1].replace(boxes=SCENES[1].boxes / 9), SCENES[2].select([0, 1, 2])]
    detection_learner(bunch(SCENES), ColorFinder(), loss_func=NoLoss()).show_worst(2, read_detection(items))
    titles = ["scene001.png", "4 missed, 4 false", "scene002.png", "0 missed, 1 false"]
    assert [ax.get_title() for ax in plt.gcf().axes] == titles
    Interpretation.from_learner(trained[0]).plot_top_losses(1)
    assert [ax.get_title()[:10] for ax in plt.gcf().axes] == ["target", "prediction"]
    plt.close("all")


@pytest.mark.whole
def test_onnxruntime_finds_the_same_objects(trained, tmp_path):
    import onnxruntime

    learn, _ = trained
    images, wanted = learn.dls.valid.one_batch()[0][:3], learn.get_preds(with_decoded=True)[2][:3].numpy()
    torch.export.export(learn.model.eval(), (images.as_subclass(torch.Tensor),))
    session = onnxruntime.InferenceSession(learn.export_onnx(tmp_path / "model.onnx"))
    assert str(Path(torch.__file__).parent).encode() not in (written := (tmp_path / "model.onnx").read_bytes())
    assert str(ROOT).encode() not in written
    (found,), is_sure = session.run(None, {"images": images.numpy()}), wanted[..., 4] > 0.05
    assert is_sure.any() and np.allclose(found[is_sure], wanted[is_sure], atol=1e-3)


def test_more_than_a_hundred_objects_can_be_found():
    corners = np.mgrid[:20, :15].reshape(2, -1).T * 3.0
    boxes = np.c_[corners, corners + 2]
    rows = torch.tensor(np.c_[(corners + 1) / 64, np.full((300, 2), 2 / 64), np.ones(300)], dtype=torch.float32)

    class Perfect(nn.Linear):
        def forward(self, images):
            return rows.expand(len(images), -1, -1)

    shelves = read_detection([DetectionItem(np.full((64, 64, 3), i, np.uint8), boxes, ["a"] * 300) for i in range(2)])
    learners = [
        detection_learner(bunch(shelves), Perfect(1, 1), loss_func=NoLoss(), max_detections=n) for n in (100, 300, None)
    ]
    assert [learn.validate()[1] for learn in learners] == pytest.approx([34 / 101, 1, 1])
    assert len(learners[2].detect(shelves[0]).names) == 300 and learners[2].class_ap()["AP"].tolist() == pytest.approx(
        [1]
    )

    sparse = detection_learner(bunch([item.select([0]) for item in shelves]), Perfect(1, 1), loss_func=NoLoss())
    assert sparse.loss_func.max_detections == 100
    assert sparse.validate(dl=sparse.dls.test_dl(shelves))[1] == pytest.approx(1)


def test_a_bad_file_costs_only_itself_and_namesakes_get_their_own_ids(tmp_path):
    learn = detection_learner(bunch(SCENES), ColorFinder(), loss_func=NoLoss())
    paths = [write(tmp_path / "in" / name, SCENES[i].image) for i, name in enumerate(["a/1.png", "b/1.png", "b/2.png"])]
    write(tmp_path / "in/empty.jpg", b"")
    write(tmp_path / "in/short.png", paths[0].read_bytes()[:120])
    with pytest.warns(DataWarning, match="2 skipped"):
        results = learn.detect(tmp_path / "in")
    assert [entry.source for entry in results.report.skipped] == [
        str(tmp_path / "in" / name) for name in ("empty.jpg", "short.png")
    ]
    assert [each.image_id for each in results] == ["a/1.png", "b/1.png", "2"]
    for each in (results, [learn.detect(path) for path in paths]):
        rows = json.loads(learn.save_coco(each, tmp_path / "results.json").read_text())
        assert {row["image_id"]: row["file_name"] for row in rows} == {
            "a/1.png": "a/1.png",
            "b/1.png": "b/1.png",
            "2": "2.png",
        }
    for images, options in [(tmp_path / "in", {"errors": "raise"}), ([tmp_path / "in/empty.jpg"], {})]:
        with pytest.raises(DataError, match="empty.jpg"):
            learn.detect(images, **options)
