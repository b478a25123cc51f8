"""Mixup, multi-scale training, the weight average and the schedule."""

import json
import math

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.data.core import DataLoaders
from fastai.learner import Learner, Metric, Recorder
from fastai.optimizer import SGD
from PIL import Image

from detection.making import painted, with_extras
from fastbunch.detection import (
    AugmentDetection,
    CenterNet,
    DetectionDataBunch,
    DetectionMixUp,
    MultiScale,
    SaveMixedBatches,
    WeightAverage,
    deim_schedule,
    detection_learner,
    original_layout,
)
from fastbunch.detection.callbacks.batches import mix_batch, resize_batch, scale_list
from fastbunch.detection.models.model import layout_for
from helpers import same_batches
from simdevice import StepWaits


def bunch(**options):
    items = [with_extras(painted(seed)) for seed in range(8)]
    defaults = {"bs": 4, "size": 64, "valid_pct": 0, "device": "cpu", "augment": False}
    return DetectionDataBunch.from_source(items, **defaults | options)


class Watch(Callback):
    """Keeps each training batch as the model would get it, and skips the work."""

    order = 70

    def __init__(self):
        self.seen = []

    def before_batch(self):
        self.seen.append((self.epoch, (*self.xb, *self.yb), self.opt.hypers[0]["lr"]))
        raise CancelBatchException


def watch(dls, callbacks, epochs=1):
    learn = Learner(dls, torch.nn.Linear(1, 1), loss_func=torch.nn.MSELoss(), lr=1.0, cbs=callbacks)
    learn.remove_cb(Recorder)
    with learn.no_bar():
        learn.fit(epochs, cbs=(watcher := Watch()))
    return watcher.seen


def is_mixed(batch):
    return bool((batch[3][batch[2] >= 0] != 1).any())


def test_the_golden_scale_lists(reference_data):
    golden = json.loads((reference_data / "detection" / "scales_golden.json").read_text())["scales"]
    for variant, scale_range in {"upstream": (0.75, 1.25), "modified": (1.2, 1.6)}.items():
        for base, lists in golden[variant].items():
            for repeat, sizes in lists.items():
                shapes = MultiScale(scale_range, base_size_repeat=int(repeat)).shapes(int(base), int(base))
                assert shapes == [(size, size) for size in sizes]


def test_scale_lists_cover_their_range_and_stay_in_it():
    assert MultiScale().shapes(640, 640) == [
        (n, n) for n in (480, 512, 544, 576, 608, 640, 640, 640, 800, 768, 736, 704, 672)
    ]
    assert scale_list(640, (1.2, 1.6), 3) == [768, 800, 832, 864, 896, 640, 640, 640, 1024, 992, 960, 928, 896]
    assert set(scale_list(640, (0.5, 1.5), 1)) == set(range(320, 961, 32))
    assert set(scale_list(640, (0.95, 1.0), 1)) == {608, 640}


def test_no_size_is_below_a_stride_or_the_smallest_size():
    assert set(MultiScale().shapes(32, 32)) == {(32, 32)} and min(MultiScale().shapes(8, 256)) == (8, 256)
    assert min(min(shape) for shape in MultiScale(min_size=150).shapes(192, 256)) == 160


def test_rectangles_keep_their_shape_and_masks_are_resized():
    seen = watch(bunch(size=(128, 256), masks=True), MultiScale(stop_epoch=4, base_size_repeat=0), 5)
    assert {batch[0].shape[2:] for epoch, batch, _ in seen if epoch == 4} == {(128, 256)}
    assert len({batch[0].shape for _, batch, _ in seen}) > 2
    for _, (images, boxes, *_, masks), _ in seen:
        height, width = images.shape[2:]
        assert abs(height - width / 2) <= 16 and masks.shape[2:] == (height, width)
        assert torch.allclose(masks.float().mean((2, 3)), boxes[..., 2] * boxes[..., 3], atol=0.01)


def test_bilinear_resizing_keeps_lines_and_their_places():
    images = torch.eye(640)[8:72, None, None].expand(-1, 1, 4, -1)
    smooth, nearest = (resize_batch((images,), (3, 480), mode)[0][:, 0, 0] for mode in ("bilinear", "nearest"))
    assert (smooth.sum(1) > 0).all() and (nearest.sum(1) == 0).float().mean() == 0.25
    centres = (smooth * (torch.arange(480) + 0.5)).sum(1) / smooth.sum(1)
    assert abs((centres - (torch.arange(8, 72) + 0.5) * 0.75).mean()) < 0.01


@pytest.mark.parametrize("as_float", [True, False])
@pytest.mark.parametrize("areas", [True, False])
def test_mixup_is_the_formula_for_every_per_box_key(as_float, areas):
    options = {"masks": True, "keypoints": True, "areas": areas, "as_float": as_float}
    for (_, mixed, _), plain in zip(watch(bunch(**options), DetectionMixUp(1)), bunch(**options).train, strict=True):
        (images, targets), (before, originals) = original_layout(mixed), original_layout(plain)
        r = round(targets[0]["mixup"][0].item(), 6)
        assert 0.45 <= r <= 0.55 and mixed[0].dtype == plain[0].dtype
        assert torch.allclose(images, r * before + (1 - r) * before.roll(1, 0), atol=1e-6 if as_float else 0.51 / 255)
        for i, target in enumerate(targets):
            own, partner = originals[i], originals[i - 1]
            for key in ["boxes", "labels", "iscrowd", "masks", "keypoints"] + ["area"] * areas:
                assert torch.equal(target[key], torch.cat([own[key], partner[key]]))
            assert torch.equal(target["mixup"], torch.tensor([r] * len(own["boxes"]) + [1 - r] * len(partner["boxes"])))
            assert all(torch.equal(target[key], own[key]) for key in ("idx", "image_id", "orig_size"))


def test_the_cap_keeps_an_images_own_boxes_first():
    batch = bunch(masks=True).one_batch()
    whole, capped = mix_batch(batch, 0.5), mix_batch(batch, 0.5, 5)
    assert all(torch.equal(capped[i], whole[i][:, :5]) for i in (1, 2, 3, 6))


def test_the_cap_holds_for_batches_that_are_not_mixed():
    seen = watch(bunch(masks=True, areas=True), DetectionMixUp(0, max_boxes=1))
    for (_, capped, _), whole in zip(seen, bunch(masks=True, areas=True).train, strict=True):
        assert all(torch.equal(capped[i], whole[i] if i in (0, 4, 5) else whole[i][:, :1]) for i in range(8))


def test_a_batch_of_one_is_not_mixed():
    assert same_batches([batch for _, batch, _ in watch(bunch(bs=1), DetectionMixUp(1))], bunch(bs=1).train)


def test_the_defaults_mix_about_half_of_the_batches():
    assert 0.3 < np.mean([is_mixed(batch) for _, batch, _ in watch(bunch(bs=2, size=16), DetectionMixUp(), 15)]) < 0.7


@pytest.mark.parametrize("window", [(1, 3), (0.25, 0.75), (1, 0.75)])
def test_the_window_follows_the_learners_epoch_with_persistent_workers(window):
    batches = list(bunch(size=16).train)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1, persistent_workers=True)
    dls = DataLoaders(loader, [])
    dls.n_inp = 1
    seen = watch(dls, DetectionMixUp(1, mixup_epochs=window), 4)
    assert [is_mixed(batch) for _, batch, _ in seen] == [False] * 2 + [True] * 4 + [False] * 2


def test_one_seed_fixes_every_draw():
    def run(dls):
        return [batch for _, batch, _ in watch(dls, [DetectionMixUp(), MultiScale()], 3)]

    def foreign(seed):
        dls = DataLoaders(list(bunch().train), [])
        dls.n_inp = 1
        torch.manual_seed(seed)
        return run(dls)

    assert same_batches(run(bunch(shuffle=False)), run(bunch(shuffle=False)))
    assert not same_batches(run(bunch(shuffle=False)), run(bunch(shuffle=False, seed=1)))
    assert same_batches(foreign(0), foreign(0)) and not same_batches(foreign(0), foreign(1))


def test_saved_pictures_have_their_true_size_and_new_names(tmp_path):
    for _ in range(2):
        seen = watch(bunch(size=(48, 80)), [DetectionMixUp(1), SaveMixedBatches(str(tmp_path / "vis"), max_batches=1)])
    watch(bunch(), [DetectionMixUp(0), SaveMixedBatches(tmp_path / "vis")])
    assert len(list(tmp_path.glob("vis/*.jpg"))) == 8
    pixels, (x, y, width, _) = (
        np.asarray(Image.open(tmp_path / "vis/epoch0-batch0-0.jpg")),
        seen[0][1][1][0, 0].tolist(),
    )
    assert (
        pixels.shape == (48, 80, 3)
        and np.abs(pixels[int(48 * y), int(80 * (x - width / 2))] - [255, 255, 0]).max() < 60
    )


def test_the_schedule_goes_through_its_stages():
    dls = bunch(augment=True, size=128)
    seen = watch(dls, deim_schedule(stages=(1, 3, 5), mixup_prob=1, base_size_repeat=0), 6)
    off = {"mosaic": 0, "color": 0, "zoom_out": 0, "crop": 0}
    for epoch, options in enumerate([off, {}, {}, {"mosaic": 0}, {"mosaic": 0}, off]):
        reference = bunch(augment=True, size=128, **options).train
        reference.set_epoch(epoch)
        for (_, batch, _), expected in zip(seen[2 * epoch :], reference, strict=False):
            assert is_mixed(batch) == (epoch in (1, 2)) and (batch[0].shape[2] != 128) == (epoch < 5)
            is_real = expected[2] >= 0
            assert torch.equal(batch[1][:, : is_real.shape[1]][is_real], expected[1][is_real])
    falling = [0.75 + 0.25 * math.cos(math.pi * i / 4) for i in range(4)]
    assert [lr for *_, lr in seen] == pytest.approx([1 / 1.2**2] + [1] * 5 + falling + [0.5] * 2)
    assert dls.train.find(AugmentDetection).paused == ()


@pytest.mark.parametrize("parts", [{}, {"masks": True, "n_keypoints": 3}], ids=["boxes", "parts"])
def test_a_step_needs_nothing_from_the_device(parts, sim):
    dls = bunch(device=sim, masks=True, keypoints=True, size=128)
    learn, steps = detection_learner(dls, CenterNet(3, width=4, **parts), metrics=[]), StepWaits()
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=[DetectionMixUp(1), MultiScale(base_size_repeat=0), WeightAverage(), steps])
    assert steps.n_steps == 1 and steps.found == []


def test_a_resumed_restart_moves_the_optimisers_state_to_the_device(sim):
    model = CenterNet(3, width=4)
    moments = [
        {"grad_avg": weight.detach().clone(), "sqr_avg": weight.detach().clone(), "step": 1}
        for weight in model.parameters()
    ]
    average = WeightAverage(restart_epoch=0)

    class Resume(Callback):
        order = 60

        def before_fit(self):
            best = {"model": model.state_dict(), "average": average._start().state_dict(), "optimizer": moments}
            average.load_state_dict({"average": None, "best": best})

    learn = detection_learner(bunch(device=sim), model.to(sim), metrics=[])
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=[average, Resume()])
    assert {(state["grad_avg"].device.type, state["step"]) for state in learn.opt.state.values()} == {("sim", 3)}


def test_channels_are_last_except_on_apples_gpus(monkeypatch):
    assert layout_for(torch.device("mps")) == torch.contiguous_format
    model, seen = CenterNet(3, width=4), []
    model.fine[0][1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_contiguous()))
    model(torch.rand(2, 3, 32, 32))
    monkeypatch.setattr("fastbunch.detection.models.model.layout_for", lambda _: layout_for(torch.device("mps")))
    model.to("meta")(torch.empty(2, 3, 32, 32, device="meta", memory_format=torch.channels_last))
    assert seen == [False, True] and all(weight.is_contiguous() for weight in model.parameters())


class Scripted(Metric):
    name = "AP"

    def __init__(self, scores):
        self.scores = scores

    def accumulate(self, learn):
        self.score = self.scores[learn.epoch]

    @property
    def value(self):
        return self.score


def descend(average, scores, mom=0.0):
    """One weight falls by 1 in each epoch. Gives it as training and as validation saw it, and as the fit left it."""
    model, seen = torch.nn.Linear(1, 1, bias=False), {True: [], False: []}
    torch.nn.init.zeros_(model.weight)

    class Note(Callback):
        def after_pred(self):
            seen[self.training].append(self.pred.item())

    batches = [(torch.ones(1, 1),) * 2]
    learn = Learner(DataLoaders(batches, batches), model, loss_func=lambda out, _: out.sum(), metrics=Scripted(scores))
    learn.opt = SGD(model.parameters(), 1, mom=mom)
    with learn.no_bar(), learn.no_logging():
        learn.fit(len(scores), lr=1, cbs=[average, Note()])
    return seen[True], seen[False], model.weight.item()


def test_the_average_warms_up_and_leaves_training_alone():
    expected = [-1.0]
    for step in (2, 3, 4):
        decay = 0.9 * (1 - math.exp(-step / 3))
        expected.append(decay * expected[-1] - (1 - decay) * step)
    trained, validated, final = descend(WeightAverage(0.9, warmup=3), [0] * 4)
    assert trained == [0, -1, -2, -3] and validated == pytest.approx(expected) and final == validated[-1]


@pytest.mark.parametrize("decay", [0.1, 0.8])
def test_the_restart_goes_back_to_the_best_epoch_with_its_new_decay(decay):
    average = WeightAverage(0.5, warmup=0, restart_epoch=3, ema_restart_decay=decay)
    trained, validated, _ = descend(average, [0.1, 0.5, 0.2, 0.4, 0.1, 0.3])
    assert trained == [0, -1, -2, -2, -2, -3]  # Back after the best, back again after no gain, then on
    lower = decay - 0.0001
    assert validated[:5] == pytest.approx(
        [-1, -1.5, -2.25, -1.5 * decay - 3 * (1 - decay), -1.5 * lower - 3 * (1 - lower)]
    )


def test_the_restart_restores_the_optimiser():
    trained, *_ = descend(WeightAverage(restart_epoch=3), [0.5, 0.1, 0.1, 0.9, 1], mom=0.5)
    assert trained[3:] == trained[1:3]


@pytest.mark.parametrize(
    "make, name",
    [
        (lambda: DetectionMixUp(2), "mixup_prob"),
        (lambda: DetectionMixUp(mixup_epochs=(0, 29.0)), "mixup_epochs"),
        (lambda: DetectionMixUp(mixup_epochs=(5, 2)), "mixup_epochs"),
        (lambda: DetectionMixUp(ratio=(0.6, 0.4)), "ratio"),
        (lambda: MultiScale((0, 1)), "scale_range"),
        (lambda: MultiScale(stop_epoch=-1), "stop_epoch"),
        (lambda: WeightAverage(ema_restart_decay=9), "ema_restart_decay"),
        (lambda: deim_schedule("xl"), "preset"),
    ],
)
def test_bad_options_are_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()
