"""The block's transforms under a user's hands, and the block beside others."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.all import CategoryBlock, ColReader, DataBlock, Datasets, EndSplitter, ItemGetter, RegressionBlock
from fastai.learner import Learner
from fastai.losses import MSELossFlat
from fastai.torch_core import TensorImageBW
from fasttransform import Transform

from fastbunch import DataError, DataWarning
from fastbunch.rendered import (
    Augment,
    Masking,
    MaskPatches,
    MaskText,
    Patches,
    RenderedTextBlock,
    RenderText,
    Tokens,
    render_text,
)
from helpers import quietly, same_batches
from rendered.making import encode, images, installed, loaders, scored, tokenizer
from text.making import documents

LONG = " ".join(documents(6))


def drawn(text, width=128, **options):
    return np.asarray(render_text(text, width=width, height=16, **options).image)


def test_a_users_transforms_do_what_the_blocks_options_do():
    by_options = loaders(masking=Masking(patches=0.4, max_span=2, text=0.3), font="DejaVu Serif", font_size=10)
    by_transforms = loaders(
        item_tfms=[MaskPatches(0.4, 2), MaskText(0.3), RenderText(font="DejaVu Serif", font_size=10)]
    )
    assert same_batches(by_options.train, by_transforms.train) and same_batches(by_options.valid, by_transforms.valid)


@pytest.mark.parametrize(("kind", "left"), [(MaskText, Masking()), (MaskPatches, Masking(patches=0, text=0.3))])
def test_either_mask_can_be_removed(kind, left):
    dls = loaders(masking=Masking(text=0.3))
    whole = list(dls.valid)
    dls.valid.after_item.fs = dls.valid.after_item.fs.filter(lambda each: not isinstance(each, kind))
    assert same_batches(dls.valid, loaders(masking=left).valid) and not same_batches(dls.valid, whole)


def test_a_subclass_chooses_what_is_masked():
    class MaskCats(MaskText):
        def choose(self, ids, keys, offsets):
            return np.isin(ids, encode(" cat"))

    class HideFirst(MaskPatches):
        def choose(self, inked, keys):
            return inked & (inked.cumsum(1) == 1)

    batch = loaders(["the cat"], item_tfms=[MaskCats(), HideFirst()]).one_batch()
    assert np.array_equal(images(batch)[0], drawn("the<mask>")) and batch[2][0].nonzero().tolist() == [[0]]
    assert scored(batch[-1]) == [encode("the cat")]


def test_a_subclass_can_mask_some_documents_only():
    class MaskDogs(MaskText):
        def encodes(self, item: object):
            return MaskText.encodes(self, item) if "dog" in item.text else item

    batch = loaders(["the cat", "a dog"], item_tfms=MaskDogs(1)).valid.one_batch()
    assert np.array_equal(images(batch), [drawn("the cat"), drawn("<mask>")])


def test_an_option_that_changes_between_epochs_takes_effect():
    dl = loaders([LONG], item_tfms=MaskText(0), bs=999).valid
    dl.one_batch()
    dl.find(MaskText).p, dl.find(RenderText).font_size = 0.5, 10
    assert same_batches(dl, loaders([LONG], masking=Masking(text=0.5), font_size=10, bs=999).valid)


class Invert(Transform):
    order = 15  # Between RenderText and MaskPatches

    def encodes(self, image: TensorImageBW):
        return 255 - image


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("order", [15, 30])
def test_a_transform_of_the_pixels_reaches_every_row_of_a_document(trim, order):
    options = {"masking": Masking(patches=0.3, text=0.2), "patches": Patches(trim=trim), "bs": 5}
    plain, inverted = (loaders([LONG, "the"], item_tfms=each, **options) for each in (None, Invert(order=order)))
    assert same_batches(inverted.valid, [(255 - patches, *others) for patches, *others in plain.valid])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item_tfms": type("Late", (MaskText,), {"order": 15})()}, "must come before RenderText"),
        ({"item_tfms": type("Early", (MaskPatches,), {"order": 8})()}, "must come after RenderText"),
        ({"item_tfms": [RenderText(), type("Mine", (RenderText,), {})()]}, "drawn already"),
        ({"item_tfms": MaskPatches(), "mode": "causal"}, "MaskPatches needs"),
        ({"item_tfms": MaskText(), "mode": "pixels"}, "MaskText needs"),
        ({"item_tfms": RenderText(), "mode": "text"}, "draws nothing"),
        ({"item_tfms": Transform(lambda image: image[..., :64], order=15)}, "must stay uint8 of shape"),
        ({"item_tfms": Transform(lambda image: image.numpy(), order=30)}, "Only an image from RenderText"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loaders(**options).one_batch()


def test_a_block_without_render_text_is_refused():
    dblock = DataBlock(RenderedTextBlock(tokenizer=tokenizer("bpe")))
    dblock.item_tfms = dblock.item_tfms.filter(lambda each: not isinstance(each, RenderText))
    with pytest.raises(ValueError, match="Without RenderText"):
        dblock.dataloaders(documents(8), bs=2)


@pytest.mark.parametrize("size", [{}, {"width": 131, "height": 35, "line_height": 17, "newline": " | "}])
def test_in_a_stock_datasets_it_draws_what_render_text_does(size):
    installed("Noto Sans Thai")
    texts = ["the cat\nsat", "ไทย"]
    dls = Datasets(texts, [RenderText(**size)], splits=[[0], [0, 1]]).dataloaders(bs=2, num_workers=1, device="cpu")
    (batch,) = dls.valid.one_batch()
    assert type(batch) is TensorImageBW and same_batches(dls.valid, [(batch,)])
    assert np.array_equal(batch[:, 0], [render_text(text, **size).image for text in texts])


def classifier(texts, **options):
    table = pd.DataFrame({"text": texts, "label": np.arange(len(texts)) % 2})
    getters = {"get_x": ColReader("text"), "get_y": ColReader("label"), "splitter": EndSplitter(0.25)}
    return DataBlock((RenderedTextBlock(**options), CategoryBlock), **getters).dataloaders(
        table, bs=2, device="cpu", group_similar=False
    )


@pytest.mark.parametrize("options", [{}, {"augment": Augment(fonts=["DejaVu Sans Mono"], sizes=[13]), "height": 16}])
def test_beside_a_target_the_default_width_holds_whole_documents(options):
    texts = [f"{LONG} {verdict}" for verdict in ("good", "bad")] * 4
    dls = classifier(texts, errors="raise", **options)
    assert all(len(list(dls.train)) for _ in range(4)) and not dls.report
    width, batch = dls.settings.width, dls.valid.one_batch()
    assert np.array_equal(images(batch), [drawn(text, width) for text in texts[:2]])
    assert render_text(texts[0], width=width, height=16).text == texts[0] and batch[1].sum(1).min() > width / 16 / 3


def test_short_documents_keep_the_usual_width_and_validation_does_not_shape_it():
    with pytest.warns(DataWarning, match="The validation set: 1 of 1 documents are cut"):
        assert classifier(["a", "b", "c", LONG]).settings.width == 1024


def test_a_cut_is_reported_with_its_share():
    texts = [*documents(3), "the"]
    kept = sum(len(render_text(text, width=96, height=16).text) for text in texts[:3])
    with pytest.warns(DataWarning, match=f"3 of 3 documents are cut .* {100 * kept // len(''.join(texts[:3]))}% of"):
        dls = classifier(texts, width=96)
    dls.one_batch()
    assert ["cut after" in entry.reason for entry in dls.report.repaired] == [False, True, True]
    with pytest.warns(DataWarning, match="The test set: 1 of 2"):
        dls.test_dl([LONG, "the"])
    with pytest.raises(DataError, match="are cut"):
        classifier(texts, width=96, errors="raise")


def test_a_huge_document_does_not_make_the_strip_endless():
    with pytest.warns(DataWarning, match="1 of 3 documents are cut"):
        assert classifier(["a", "b", LONG * 100, "c"]).one_batch()[0].shape[2] == 4096


def test_a_screenshot_is_a_target_that_a_stock_learner_can_fit():
    class Painter(torch.nn.Linear):
        def forward(self, numbers):
            return 255 * super().forward(numbers[:, None]).view(-1, 1, 4, 16, 16)

    dblock = DataBlock(
        (RegressionBlock, RenderedTextBlock(width=64)), get_x=lambda text: int(text), splitter=EndSplitter(0.25)
    )
    dls = dblock.dataloaders(list("01234567"), bs=2, device="cpu")
    assert np.array_equal(images(dls.valid.one_batch()[1:]), [drawn("6", 64), drawn("7", 64)])
    learn = Learner(dls, Painter(1, 1024), loss_func=MSELossFlat())
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        learn.show_results(max_n=2)
        assert learn.predict("3")[0].pixels.shape == (16, 64)


def test_two_screenshots_keep_their_own_options():
    blocks = RenderedTextBlock(width=64), RenderedTextBlock(width=96, font="DejaVu Serif", patches=Patches(trim=True))
    dblock = DataBlock(blocks, getters=[ItemGetter(0), ItemGetter(1)], splitter=lambda _: ([0, 1, 2], [3]))
    dls = dblock.dataloaders([(str(n), f"no. {n}") for n in range(4)], bs=3, device="cpu")
    patches, _, targets = dls.one_batch()
    for first, second in zip(images([patches]), images([targets]), strict=True):
        (n,) = [n for n in range(3) if np.array_equal(first, drawn(str(n), 64))]
        assert np.array_equal(second, drawn(f"no. {n}", 96, font="DejaVu Serif")[:, : second.shape[1]])


@pytest.mark.parametrize("is_target", [False, True])
def test_screenshot_to_ink_and_back(is_target):
    from fastbunch.strokes import StrokeBlock, demo_words

    words = demo_words(8)
    blocks, getters = [RenderedTextBlock(width=256), StrokeBlock], [ItemGetter(0), ItemGetter(1)]
    order = slice(None, None, -1 if is_target else 1)
    dblock = DataBlock(blocks[order], getters=getters[order], splitter=EndSplitter(0.25))
    dls = dblock.dataloaders([(word.text, word) for word in words], bs=2, device="cpu")
    patches = dls.valid.named(dls.valid.one_batch(), int(is_target))["patches"]
    assert np.array_equal(images([patches]), [drawn(word.text, 256) for word in words[-2:]])
    dls.show_batch(max_n=2)


@pytest.mark.parametrize("alone", [True, False])
def test_a_long_strip_of_arabic_is_shown_from_its_first_word(alone):
    text = "يولد جميع الناس أحرارا متساوين في الكرامة والحقوق " * 3
    with quietly():
        dls = loaders([text], width=1024, masking=Masking(patches=0)) if alone else classifier([text] * 4)
    shot = dls.valid.decode_batch(dls.valid.one_batch())[0][0]
    assert shot.pixels.shape[1] > 512 and np.array_equal(shot._picture()[3:19, :, 0], shot.pixels[:, -512:])


def test_text_mode_cannot_stand_beside_another_block():
    with pytest.raises(ValueError, match="cannot be the target"):
        DataBlock(
            (RegressionBlock, RenderedTextBlock(mode="text", tokens=Tokens())), get_x=lambda text: len(text)
        ).dataloaders(["a"] * 5)
