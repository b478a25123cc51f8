"""Ink as a target, transcripts from `get_y`, and the block's transforms in a user's hands."""

import io

import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock, TransformBlock
from fastai.data.core import Datasets
from fastai.data.transforms import ColReader, EndSplitter, ItemGetter
from fastai.interpret import Interpretation
from fastai.learner import Learner
from fastai.vision.data import ImageBlock
from fasttransform import Transform
from PIL import Image
from torch import nn

from fastbunch import DataError
from fastbunch.strokes import (
    CTCLoss,
    EncodeStrokes,
    MixtureLoss,
    OneHotText,
    ResampleLine,
    StrokeBlock,
    StrokeCTC,
    StrokeDataBunch,
    StrokeItem,
    read_strokes,
    stroke_learner,
)
from helpers import same_batches
from strokes.making import canvas, word, write_json

TEXTS = ["bell", "be", "eel", "lee", "ebb", "el", "bee", "lb"]


def loaders(source, *blocks, **declared):
    return DataBlock(blocks, splitter=EndSplitter(0.25), **declared).dataloaders(source, bs=2, device="cpu")


@pytest.fixture
def items():
    return read_strokes([word(text) for text in TEXTS])


@pytest.fixture
def untranscribed(tmp_path):
    for number, text in enumerate(TEXTS):
        write_json(tmp_path / f"{number}.json", canvas(text, text=None, said=text))
    return tmp_path


class Tracer(nn.Linear):
    """Gives a mixture for a fixed number of points."""

    def forward(self, image):
        return super().forward(image.mean((2, 3))).unflatten(1, (-1, 7))


@pytest.mark.parametrize("from_paths", [False, True])
def test_image_to_ink_without_transcripts(untranscribed, from_paths):
    def picture(_):
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "png")
        return file.getvalue()

    source = sorted(untranscribed.glob("*.json")) if from_paths else read_strokes(untranscribed, n_workers=0)
    dls = loaders(source, ImageBlock, StrokeBlock(slant=0.1), get_x=picture)
    _, y, mask = dls.valid.one_batch()
    expected = torch.tensor(dls.valid_ds[0][1].offsets) / torch.tensor([dls.std, dls.std, 1])
    assert dls.n_inp == 1 and torch.equal(y[0][mask[0] > 0], expected)
    learn = Learner(dls, Tracer(3, 7 * 200), loss_func=MixtureLoss())
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        *_, predictions = dls.valid.show_results(batch := dls.valid.one_batch(), torch.zeros(2, 200, 3), show=False)
        learn.show_results()
        assert [len(ink) for (ink,) in predictions] == batch[2].sum(1).tolist()
        assert len(learn.predict(picture(None))[0]) == 200


def test_ink_to_ink_has_a_deviation_for_each_block(items):
    dls = loaders(
        [(item, item) for item in items], StrokeBlock(std=1), StrokeBlock(std=2), getters=[*map(ItemGetter, (0, 1))]
    )
    line, _, y, _ = dls.one_batch()
    assert dls.n_inp == 2 and torch.equal(line[..., :2], 2 * y[..., :2])


@pytest.mark.parametrize("target", ["ink", "text"])
def test_get_y_supplies_the_transcripts(untranscribed, target):
    bare = read_strokes(untranscribed, n_workers=0)
    dls = loaders(bare, StrokeBlock(target=target), TransformBlock, get_y=ColReader("said"))
    alone = loaders([StrokeItem(item.offsets, item["said"]) for item in bare], StrokeBlock(target=target))
    assert dls.vocab == "bel" and same_batches(dls.train, alone.train) and same_batches(dls.valid, alone.valid)
    if target == "ink":
        assert sorted(item["said"] for item in stroke_learner(dls).worst_items(8)[0]) == sorted(TEXTS)
    with pytest.raises(DataError, match="there is no text; `get_y`"):
        StrokeDataBunch.from_source(bare, target=target)


def test_a_stock_learner_reads(items):
    dls = loaders(items, StrokeBlock(target="text"))
    learn = Learner(dls, StrokeCTC(dls.vocab, width=8, depth=1), loss_func=CTCLoss())
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        assert learn.get_preds(dl=dls.valid.new(bs=1))[1].tolist() == [[0, 1, 1], [2, 0, -100]]
        assert set(learn.predict(StrokeItem(word("be").offsets))[0].text) <= set("bel")
        Interpretation.from_learner(learn).plot_top_losses(2)


def test_a_recogniser_stands_alone(items):
    with pytest.raises(ValueError, match="cannot be the target"):
        loaders(items, RegressionBlock, StrokeBlock(target="text"), get_x=len)
    with pytest.raises(ValueError, match="takes the place of a target block"):
        loaders(items, StrokeBlock(target="text"), CategoryBlock, get_y=len)
    with pytest.raises(ValueError, match="OneHotText would do nothing"):
        loaders(items, StrokeBlock(target="text"), batch_tfms=OneHotText())


def test_a_users_encoder_takes_what_it_lacks_from_the_block(items):
    block = StrokeBlock(vocab="leb", std=3)
    bare, own = (
        loaders(items, block, item_tfms=each) for each in (EncodeStrokes(), EncodeStrokes(vocab="xbel", std=2))
    )
    assert (bare.vocab, bare.std, own.vocab, own.std) == ("leb", 3, "xbel", 2) and own.one_batch()[1].shape[2] == 4


def without(kind, items, **options):
    dblock = DataBlock(StrokeBlock(**options), splitter=EndSplitter(0.25))
    for transforms in (dblock.item_tfms, dblock.batch_tfms):
        transforms.items = [each for each in transforms if not isinstance(each, kind)]
    return dblock.dataloaders(items, bs=2, device="cpu")


def test_what_removing_each_transform_does(items):
    as_ids = without(OneHotText, items)
    assert (batch := as_ids.valid.one_batch())[1].tolist() == [[0, 1, 1], [2, 0, 0]]
    assert as_ids.decode_batch(batch)[1][0].text == "lb"
    assert (
        without(ResampleLine, items, target="text").valid.one_batch()[1].sum(1).tolist() == items.lengths[6:].tolist()
    )
    with pytest.raises(ValueError, match="needs EncodeStrokes"):
        without(EncodeStrokes, items)
    with pytest.raises(ValueError, match="needs its OneHotText"):
        stroke_learner(as_ids)


def test_a_users_transform_may_follow_the_encoding(items):
    class Backwards(Transform):
        order = 15

        def encodes(self, line: tuple):
            return line._replace(ids=line.ids.flip(0))

    plain, turned = (
        loaders(items, StrokeBlock(target="text"), item_tfms=each).valid.one_batch() for each in (None, Backwards())
    )
    assert torch.equal(plain[0], turned[0]) and turned[2].tolist() == [[1, 1, 0], [0, 2, -100]]


def test_a_stock_datasets_gives_the_rows_of_the_loader(items):
    stock = Datasets(items, [[EncodeStrokes(), ResampleLine()]], splits=EndSplitter(0.25)(items))
    for ((offsets, ids),), line, mask, row in zip(
        stock.valid, *loaders(items, StrokeBlock(target="text")).valid.one_batch(), strict=True
    ):
        assert torch.equal(offsets, line[mask > 0]) and torch.equal(ids, row[row >= 0])
