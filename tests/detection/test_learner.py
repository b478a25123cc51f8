"""AP against pycocotools, detections in the photos' own pixels, and transformers' models."""

import json
import math

import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage

from detection.making import COLORS, coco_of, painted, write, write_coco
from fastbunch import DataError
from fastbunch.detection import DetectionDataBunch, MultiScale, SaveMixedBatches, deim_schedule, detection_learner
from fastbunch.detection.models.losses import CenterLoss, DetectionLoss
from fastbunch.detection.models.pretrained import small_config
from helpers import quietly


class NoLoss(DetectionLoss):
    def forward(self, out, *targets):
        return out.sum() * 0


class ColorFinder(torch.nn.Module):
    """Finds the painted boxes by their colour. With `noise` it also guesses, and is a little off."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.noise = torch.nn.Parameter(torch.tensor(noise))

    def forward(self, images):
        out = torch.full((len(images), 40, 7), -math.inf)
        for image, rows in zip(images.numpy(), out, strict=True):
            rng, (height, width), found = np.random.default_rng(int(image.sum())), image.shape[1:], []
            for label, color in enumerate(COLORS.values()):
                for ys, xs in ndimage.find_objects(ndimage.label(image[color.index(255)] > 0.6)[0]):
                    box = [(xs.start + xs.stop) / 2, (ys.start + ys.stop) / 2, xs.stop - xs.start, ys.stop - ys.start]
                    found += [(np.divide(box, [width, height] * 2), label)] * (3 if self.noise else 1)
            rows[:, :4] = 0
            for row, (box, label) in zip(rows, found, strict=False):
                row[:4] = torch.tensor(box * (1 + self.noise.item() * rng.normal(size=4)))
                row[4 + label] = round(rng.uniform(0, 3), 1)  # So that some scores are equal
        return out


def bunch(source, **options):
    return DetectionDataBunch.from_source(
        source, **{"bs": 4, "size": 64, "device": "cpu", "valid_pct": 0.25, **options}
    )


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
@pytest.mark.parametrize("slow", [False, True])
def test_ap_equals_pycocotools_on_the_original_annotations(tmp_path, fit, slow):
    items = [painted(seed, n_boxes=seed % 5, split="val" if seed > 3 else "train") for seed in range(24)]
    items = [item.replace(crowd=np.arange(len(item.names)) == 2) for item in items]
    file, data = write_coco(tmp_path, items) / "annotations/instances_val2017.json", coco_of(items[4:])
    data["annotations"][0]["bbox"][2] += 60
    data["annotations"][1]["bbox"][3] = 0
    file.write_text(json.dumps(data))
    with quietly():
        dls = bunch(tmp_path, fit=fit, n_workers=0, item_tfms=(lambda item: item) if slow else None)
    learn = detection_learner(dls, ColorFinder(0.06), loss_func=NoLoss())
    truth = COCO(file)
    results = learn.save_coco(learn.detect(dls.valid.items, threshold=0), tmp_path / "results.json")
    scorer = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert 0.1 < scorer.stats[0] < scorer.stats[1] < 1
    for loader in (dls.valid, dls.valid.new(bs=3, shuffle=True)):
        assert list(learn.validate(dl=loader)[1:]) == pytest.approx(scorer.stats[:2].tolist(), abs=1e-9)


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
def test_detect_gives_the_photos_own_pixels(tmp_path, fit):
    dls = bunch([painted(seed, n_boxes=4) for seed in range(4)], size=(128, 160), fit=fit)
    learn, photo = detection_learner(dls, ColorFinder(), loss_func=NoLoss()), painted(3, size=(200, 380))
    exif, path = Image.Exif(), tmp_path / "photo.png"
    exif[0x112] = 6
    Image.fromarray(np.rot90(photo.image)).save(path, exif=exif)
    results = [learn.detect(each) for each in (path, photo.image, Image.open(path), photo)]
    for found in [*results, *learn.detect(tmp_path), *learn.detect([str(path)]), learn.predict(path)[0]]:
        nearest = np.abs(found.boxes[:, None] - photo.boxes).max(2).argmin(0)
        assert len(found.names) == 4 and [found.names[i] for i in nearest] == photo.names
        assert np.abs(found.boxes[nearest] - photo.boxes).max() < 3 and (np.diff(found.scores) <= 0).all()
    assert learn.detect([]) == [] and learn.detect(photo, threshold=1).names == []
    with pytest.raises(DataError, match="notes.png: not an image"):
        learn.detect(write(tmp_path / "notes.png", "text"))


def test_the_loss_ignores_padding_and_mixup_weights():
    _, boxes, labels, weights, *_ = bunch([painted(seed) for seed in range(4)], valid_pct=0).one_batch()
    out, loss = torch.rand(4, 8, 8, 7), CenterLoss()
    padded = torch.cat([boxes, torch.rand(4, 3, 4)], 1), torch.cat([labels, torch.full((4, 3), -100)], 1)
    assert loss(out, boxes, labels, weights) == loss(out, *padded, weights / 2)
    assert 0 < loss(out, boxes, torch.full_like(labels, -100)) < math.inf


@pytest.mark.parametrize("family", ["d_fine", "deimv2", "rt_detr", "detr", "rf_detr", "lw_detr"])
def test_transformers_models_train_and_export(tmp_path, family):
    torch.manual_seed(0)
    dls = bunch([painted(seed, n_boxes=(1 + seed) % 5) for seed in range(8)], bs=5, valid_pct=0.375)
    learn = detection_learner(dls, family, cbs=deim_schedule(stages=(0, 1, 1), mixup_prob=1, scale_range=(1, 1.5)))
    before = [weight.clone() for weight in learn.model.parameters()]
    with learn.no_bar(), learn.no_logging():
        learn.fit(2)
        assert all(map(math.isfinite, learn.final_record))
        assert learn.validate(dl=dls.valid.new(bs=1))[0] == pytest.approx(learn.validate()[0], rel=1e-3)
        assert learn.get_preds(with_loss=True)[0].shape == (3, 60, 7)
    assert np.mean([not torch.equal(a, b) for a, b in zip(before, learn.model.parameters(), strict=True)]) > 0.8
    learn.export(tmp_path / "model.pkl")
    assert load_learner(tmp_path / "model.pkl").detect(painted(9), threshold=0) == learn.detect(painted(9), threshold=0)


def test_a_saved_model_gets_a_head_for_the_new_classes(tmp_path):
    from transformers import AutoConfig

    items = [painted(seed, n_boxes=4) for seed in range(4)]
    old = detection_learner(bunch(items, vocab=[*COLORS, "pink"]), small_config("d_fine")).model.network
    old.save_pretrained(tmp_path)
    write(tmp_path / "preprocessor_config.json", json.dumps({"do_normalize": True, "image_mean": [0.5] * 3}))
    learn = detection_learner(bunch(items), tmp_path)
    new, first = learn.model.network, "model.backbone.model.embedder.stem1.convolution.weight"
    assert torch.equal(new.get_parameter(first), old.get_parameter(first)) and (learn.model.mean == 0.5).all()
    assert list(new.config.id2label.values()) == list(COLORS)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1)
    assert learn.opt.hypers[0]["lr"] == pytest.approx(learn.opt.hypers[1]["lr"] / 20)
    learn.add_cb(SaveMixedBatches(tmp_path / "pictures")).export(tmp_path / "model.pkl")
    assert str(tmp_path).encode() not in (tmp_path / "model.pkl").read_bytes()
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(4)
    assert max(learn.recorder.lrs) <= 5e-4 and learn.opt.hypers[0]["lr"] == pytest.approx(
        learn.opt.hypers[1]["lr"] / 20
    )
    for model, message in [
        (old, "has 4 classes"),
        (tmp_path / "none", "Cannot load"),
        (AutoConfig.for_model("bert"), "families"),
    ]:
        with pytest.raises(ValueError, match=message):
            detection_learner(bunch(items), model)


def test_sizes_that_a_model_cannot_take():
    items = [painted(seed, n_boxes=4) for seed in range(4)]
    fixed = small_config("rt_detr")
    fixed.anchor_image_size = [96, 96]
    cases = [
        (None, 60, "multiples of 8"),
        ("d_fine", 80, "multiples of 32"),
        ("deimv2", 32, "too few"),
        ("rf_detr", 72, "multiples of 16"),
        (fixed, 64, "anchor"),
    ]
    for model, size, message in cases:
        with pytest.raises(ValueError, match=message):
            detection_learner(bunch(items, size=size), model)
    with pytest.raises(ValueError, match="min_size"):
        detection_learner(bunch(items), "d_fine").fit(1, cbs=MultiScale(base_size_repeat=1000))


@pytest.mark.cuda
@pytest.mark.parametrize("model", [None, "d_fine"])
@pytest.mark.parametrize("as_float", [True, False])
def test_the_whole_schedule_on_a_gpu(tmp_path, model, as_float):
    dls = bunch([painted(seed) for seed in range(16)], size=128, device="cuda", as_float=as_float)
    learn = detection_learner(
        dls, model, cbs=deim_schedule(stages=(0, 1, 2), mixup_prob=1, vis_save=tmp_path)
    ).to_bf16()
    learn.fit(3)
    assert math.isfinite(learn.final_record[1]) and learn.detect(painted(0), threshold=0).names


@pytest.mark.whole
@pytest.mark.parametrize("family", ["rt_detr_v2", "d_fine"])
def test_transformers_models_export_to_onnx(tmp_path, family):
    import onnxruntime

    config = small_config(family)
    config.num_queries = 84  # Every cell, so that no tie decides which become queries
    torch.manual_seed(0)
    learn = detection_learner(bunch([painted(seed, n_boxes=4) for seed in range(12)], fit="letterbox"), config)
    with learn.no_bar(), learn.no_logging():
        learn.fit(2)
    session = onnxruntime.InferenceSession(learn.export_onnx(tmp_path / "model.onnx"))
    (found,) = session.run(None, {"images": learn.dls.valid.one_batch()[0].numpy()})
    assert found.shape == (3, 100, 6) and np.allclose(
        found[:, :3], learn.get_preds(with_decoded=True)[2][:, :3], atol=1e-3
    )
    noted = session.get_modelmeta().custom_metadata_map
    assert [json.loads(noted[name]) for name in ("names", "size", "threshold")] == [
        list(COLORS),
        [64, 64],
        learn.threshold,
    ]
    assert noted["fit"] == "letterbox"
