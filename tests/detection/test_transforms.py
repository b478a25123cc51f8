"""The block's transforms, a user's among them, and the block beside others."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock, TransformBlock
from fastai.data.transforms import ColReader, EndSplitter
from fastai.learner import Learner
from fasttransform import Transform

from detection.making import painted, with_extras, write, write_voc
from detection.test_caching import counted
from fastbunch.detection import (
    AugmentDetection,
    CenterNet,
    ContrastLoss,
    DetectionBlock,
    DetectionItem,
    EncodeDetection,
    coco_metrics,
    detection_learner,
    read_detection,
)
from fastbunch.detection.augment import encoding, pyramids
from helpers import same_batches

ITEMS = [painted(seed, n_boxes=2 + seed % 3) for seed in range(12)]


def loaders(source, *others, block=None, bs=4, **declared):
    blocks = block or DetectionBlock(size=32), *others
    dblock = DataBlock(blocks, splitter=EndSplitter(1 / 3), **declared)
    return dblock.dataloaders(source, bs=bs, device="cpu", group_similar=False)


@pytest.fixture
def items(tmp_path):
    return read_detection(write_voc(tmp_path, ITEMS), n_workers=0)


def all_red(item):
    return item.replace(names=["red"] * len(item.names))


def test_an_image_is_painted_once(items, monkeypatch):
    dls, paintings = loaders(items, item_tfms=all_red), counted(monkeypatch, encoding, "paint")
    assert sum(len(batch[0]) for batch in dls.train) == len(paintings) == 8


@pytest.mark.parametrize("option", ["item_tfms", "get_x"])
def test_a_transform_that_leaves_pixels_alone_decodes_nothing(items, monkeypatch, option):
    plain, changed = loaders(items), loaders(items, **{option: all_red})
    expected, decodings = list(plain.valid), counted(monkeypatch, pyramids, "load_sizes")
    labels = torch.cat([batch[2].ravel() for batch in changed.train])
    assert set(labels.tolist()) == {changed.vocab.index("red"), -100}
    assert same_batches([batch[:2] for batch in changed.valid], [batch[:2] for batch in expected]) and not decodings


def test_a_mosaics_partners_have_been_through_the_users_transform():
    items = read_detection(
        [item.replace(names=["odd" if i == 0 else "red"] * len(item.names)) for i, item in enumerate(ITEMS)]
    )
    dls = loaders(items, block=DetectionBlock(size=32, mosaic=1), bs=2, item_tfms=all_red)
    assert not any((batch[2] == dls.vocab.index("odd")).any() for _ in range(5) for batch in dls.train)


def test_a_users_instance_takes_the_rest_from_the_block(items):
    block = DetectionBlock(size=(24, 40), vocab=["red", "green", "blue"])
    dls = loaders(
        items, block=block, item_tfms=[AugmentDetection(augment="flip", flip=1), EncodeDetection(fit="letterbox")]
    )
    plain = DetectionBlock(size=(24, 40), vocab=block.vocab, fit="letterbox", augment="flip", flip=1)
    assert dls.vocab == block.vocab and same_batches(dls.train, loaders(items, block=plain).train)


def test_a_users_transform_can_follow_either_of_ours(items):
    def white(item: DetectionItem):
        assert item.size == (32, 32) or item.size in map(tuple, items[8:].sizes.tolist())
        return item.replace(image=np.full_like(item.image, 255))

    def inverted(image: torch.Tensor):
        return 255 - image if image.ndim == 3 else image

    assert (loaders(items, item_tfms=Transform(white, order=15)).one_batch()[0] == 1).all()
    block = DetectionBlock(size=32, areas=True, as_float=False)
    (images, *targets), plain = (
        loaders(items, block=block, item_tfms=Transform(inverted, order=30)).valid.one_batch(),
        loaders(items, block=block).valid.one_batch(),
    )
    assert same_batches([(255 - images, *targets)], [plain])


def test_orders_without_a_meaning_are_refused(items):
    late = AugmentDetection()
    late.order = 30
    with pytest.raises(ValueError, match="before EncodeDetection"):
        loaders(items, item_tfms=late).one_batch()
    with pytest.raises(ValueError, match="leave `partners` out"):
        loaders(items, item_tfms=AugmentDetection(partners=items))
    dblock = DataBlock(DetectionBlock(size=32))
    dblock.item_tfms.items = [each for each in dblock.item_tfms if not isinstance(each, EncodeDetection)]
    with pytest.raises(ValueError, match="needs EncodeDetection"):
        dblock.dataloaders(items, bs=2, group_similar=False)


def test_a_photo_beside_a_target_is_not_augmented_unless_that_is_asked(items):
    def images(**options):
        dls = loaders(
            items, RegressionBlock, block=DetectionBlock(size=32, **options), get_y=lambda item: len(item.names)
        )
        return [(image, count) for batch in dls.train.new(shuffle=False) for image, count in zip(*batch, strict=True)]

    plain = torch.cat(
        [batch[0] for batch in loaders(items, block=DetectionBlock(size=32, augment=False)).train.new(shuffle=False)]
    )
    assert same_batches(images(), zip(plain, torch.tensor([2.0, 3, 4] * 3), strict=False))
    assert same_batches([row[:1] for row in images(augment="flip", flip=1)], [(image.flip(2),) for image in plain])
    for options, message in [({"flip": 1}, "needs augment=True"), ({"masks": True}, "no meaning")]:
        with pytest.raises(ValueError, match=message):
            images(**options)


def test_a_photo_beside_fastais_image_keeps_its_brightness(items):
    from fastai.vision.augment import Resize
    from fastai.vision.data import ImageBlock

    getters = [lambda item: item, lambda item: item.source, lambda item: item.names[0]]
    dls = loaders(items, ImageBlock, CategoryBlock, getters=getters, item_tfms=Resize(32, "squish"))
    ours, theirs, _ = dls.valid.one_batch()
    assert (ours - theirs).abs().mean() < 0.01 < ours.mean() and list(dls.vocab) == ["blue", "green", "red"]


@pytest.mark.parametrize("form", ["pair", "dict", "two blocks"])
def test_get_y_supplies_boxes(items, monkeypatch, form):
    frame = pd.DataFrame(
        [(item.source, item.boxes.tolist(), item.names) for item in items], columns=["file", "boxes", "names"]
    )
    get_y = {
        "pair": lambda row: (row["boxes"], row["names"]),
        "dict": lambda row: {"boxes": row["boxes"], "names": row["names"]},
        "two blocks": [lambda row: row["boxes"], lambda row: row["names"]],
    }[form]
    dls = loaders(
        frame, *[TransformBlock] * (1 + (form == "two blocks")), get_x=ColReader("file"), get_y=get_y, n_inp=1
    )
    own = loaders(items)
    expected = list(own.train)
    with monkeypatch.context() as patched:
        decodings = counted(patched, pyramids, "load_sizes")
        assert same_batches(dls.train, expected) and not decodings
    figures = []
    for each in (dls, own):
        torch.manual_seed(0)
        learn = detection_learner(each, CenterNet(3, width=4))
        figures.append(
            (list(learn.validate()), learn.detect(items[0].source, threshold=0), learn.predict(items[0].source)[0])
        )
    assert figures[0] == figures[1]


def test_a_stock_learner_trains_masks_and_keypoints():
    dls = loaders([with_extras(item) for item in ITEMS], block=DetectionBlock(size=32, masks=True, keypoints=True))
    model = CenterNet(3, width=4, masks=True, n_keypoints=3)
    learn = Learner(dls, model, loss_func=ContrastLoss(model.parts), metrics=coco_metrics(masks=True, keypoints=True))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        assert len(learn.final_record) == 8 and np.isfinite(learn.final_record).all()
        learn.show_results(max_n=1)


def test_a_copy_keeps_its_metadata_and_may_have_fewer_boxes(tmp_path):
    write(tmp_path / "a.png", ITEMS[0].image)
    rows = "a.png,cat,1,1,9,9,north,3,x\na.png,dog,20,20,30,30,north,3,y"
    (item,) = read_detection(
        write(tmp_path / "boxes.csv", f"image,class,xmin,ymin,xmax,ymax,site,day,note\n{rows}"), n_workers=0
    )
    fewer = item.replace(boxes=[[1, 1, 9, 9]], names=["cat"])
    assert (fewer.names, fewer.meta, read_detection(fewer, n_workers=0)[0]["day"]) == (
        ["cat"],
        {"site": "north", "day": 3},
        3,
    )
