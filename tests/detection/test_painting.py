"""How often photos are decoded, what the cache holds, and painting on a device."""

import weakref

import numpy as np
import pytest
import torch

import simdevice
from detection.making import painted, with_extras, write_voc
from detection.test_block import bunch
from detection.test_caching import counted, jpeg, read
from fastbunch.core.data.store import Store
from fastbunch.detection import CenterNet, DetectionItem, DetectionItemList, PaintImages, detection_learner, images
from fastbunch.detection.augment import encoding, pyramids
from helpers import same_batches


def smooth(seed, size):
    "A photo in which a slip of a pixel shows, and whose colours are never clipped."
    ys, xs = np.indices(size[::-1])
    waves = [np.sin(xs / 3 + seed), np.cos(ys / 4 - seed), np.sin((xs + ys) / 5)]
    return DetectionItem((110 + 50 * np.stack(waves, -1)).astype(np.uint8), [[5, 5, 30, 30]], ["wave"])


@pytest.fixture
def photos(tmp_path):
    return read(write_voc(tmp_path / "data", [painted(seed, (96, 72), 2) for seed in range(40)]))


@pytest.mark.parametrize(
    "options", [{"bs": 4}, {"bs": 20}, {"bs": 6, "augment": "deim"}, {"bs": 20, "num_threads": 2}], ids=str
)
def test_an_uncached_photo_is_decoded_once_an_epoch(photos, monkeypatch, options):
    dls, decodings = (
        bunch(photos, size=48, mosaic=1, cache_gb=0, drop_last=False, **options),
        counted(monkeypatch, images, "to_rgb"),
    )
    assert max((batch[2] >= 0).sum(1).max() for batch in dls.train) > 2 and len(decodings) == 40


def test_each_rank_decodes_only_its_own_photos(photos, monkeypatch):
    whole = list(bunch(photos[:32], bs=16, mosaic=1, cache_gb=0).train)
    decodings = counted(monkeypatch, images, "to_rgb")
    own = bunch(photos[:32], bs=4, mosaic=1, cache_gb=0, rank=1, world_size=4).train
    assert same_batches([batch[:1] for batch in own], [(batch[0][1::4],) for batch in whole]) and len(decodings) == 8


def test_uncached_batches_are_the_same_with_workers_and_after_a_resume(photos):
    first = list(bunch(photos, cache_gb=0).train)
    assert same_batches(first, bunch(photos, cache_gb=0, num_workers=2).train)
    resumed = bunch(photos, cache_gb=0).train
    resumed.set_epoch(0, step=5)
    assert same_batches(first[5:], resumed)


def test_two_sizes_of_a_jpeg_are_each_what_it_gives_alone():
    data = jpeg(smooth(0, (96, 64)).image)
    for sizes in [(96, 64), (70, 50)], [(60, 40), (48, 32)], [(48, 32), (40, 24)], [(56, 40), (44, 30)]:
        together = images.load_sizes(data, sizes)
        assert all(
            np.array_equal(each, images.load_pixels(data, size)) for each, size in zip(together, sizes, strict=True)
        )


def cached_photos(cache):
    return sorted(len(np.load(file)["pixels.offsets"]) - 1 for file in cache.glob("detection-pixels*/*.npz"))


def test_the_cache_holds_only_what_the_loaders_use(photos, cache, monkeypatch):
    def epoch(items):
        dls = bunch(items, augment="flip", valid_pct=0.2, group_similar=False)
        return list(dls.train), list(dls.valid)

    epoch(photos[:10])
    assert cached_photos(cache) == [2, 8]
    decodings = counted(monkeypatch, pyramids, "load_sizes")
    epoch(read(photos[0].source.partition("JPEGImages")[0])[:10])
    assert not decodings
    epoch(photos[:20])
    assert len(decodings) == 10 and sum(cached_photos(cache)) == 20


def test_a_streamed_window_leaves_nothing_behind(photos, tmp_path, cache, monkeypatch):
    photos.save(tmp_path / "list.npz")
    saved = DetectionItemList.load(tmp_path / "list.npz")._store
    window, before = DetectionItemList(Store(saved.columns, {"classes": saved.meta["classes"]})), set(cache.rglob("*"))
    alive, load = [], pyramids._load

    def watched(*arguments):
        levels = load(*arguments)
        alive.append(weakref.ref(levels[0]))
        return levels

    monkeypatch.setattr(pyramids, "_load", watched)
    for _ in bunch(window[:4], group_similar=False).train.new(window):
        assert sum(each() is not None for each in alive) <= 16
    assert len(alive) == 40 and set(cache.rglob("*")) == before


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mosaic": 1, "color": 1, "flip_vert": 0.5},
        {"fit": "letterbox", "size": (48, 96), "zoom_out": 1},
        {"augment": "flip", "fit": "letterbox", "fill": (1, 2, 3)},
        {"max_rotate": 90, "fill": "mean"},
        {"augment": "deim", "color": 0.3},
        {"tile": 48, "size": 40},
    ],
    ids=str,
)
def test_the_device_paints_what_the_host_does(sim, monkeypatch, options):
    items = read([smooth(seed, (70 + 9 * seed, 100 - 5 * seed)) for seed in range(8)])
    options = {"bs": 8, "as_float": False, "group_similar": False, **options}
    images, *targets = bunch(items, **options).one_batch()
    paintings = counted(monkeypatch, encoding, "paint")
    theirs, *their_targets = (part.cpu() for part in bunch(items, device=sim, **options).one_batch())
    assert not paintings and same_batches([targets], [their_targets])
    assert (theirs.dtype, theirs.stride()) == (images.dtype, images.stride())
    gaps, is_turned = (theirs.int() - images).abs(), "max_rotate" in options or options.get("augment") == "deim"
    assert (gaps > 2).float().mean() <= (0.04 if is_turned else 0)  # The host blends the edges of a turned image


def test_painting_on_the_device_never_waits_and_can_be_left_to_the_host(sim):
    items = [with_extras(painted(seed)) for seed in range(8)]
    dls = bunch(items, device=sim, masks=True)
    learn = detection_learner(dls, CenterNet(3, width=4, masks=True))
    with learn.no_bar(), learn.no_logging():
        learn.fit(2, cbs=(steps := simdevice.StepWaits()))
    assert steps.found == []
    dls.train.after_batch.fs = dls.train.after_batch.fs.filter(lambda each: not isinstance(each, PaintImages))
    dls.train.set_epoch(0)
    assert torch.allclose(dls.one_batch()[0].cpu(), bunch(items).one_batch()[0], atol=1e-6)
