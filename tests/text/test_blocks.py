"""The block's transforms in a user's hands, and text beside other blocks."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.core import Datasets
from fastai.data.transforms import ColReader, EndSplitter
from fastai.interpret import Interpretation
from fastai.learner import Learner
from fastai.metrics import accuracy
from fasttransform import Transform
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from fastbunch import DataError
from fastbunch.text import MaskedTextBlock, MaskTokens, TensorTokens, TokenizeText, TokenLoss, mlm_learner, read_text
from helpers import same_batches
from text.making import documents, tokenizer_of, unmasked

LOADING = {"bs": 4, "device": "cpu", "group_similar": False}


def declared(*blocks, source=None, **options):
    dblock = DataBlock(blocks, splitter=EndSplitter(0.25), **options)
    return dblock.dataloaders(documents(40) if source is None else source, **LOADING)


def has_cat(text):
    return "cat" in text


def test_a_users_transforms_take_the_blocks_tokenizer_unless_they_have_their_own(bpe):
    block, other = MaskedTextBlock(tokenizer=bpe, block_size=32), tokenizer_of("wordpiece")
    assert same_batches(declared(block, item_tfms=[TokenizeText(), MaskTokens()]).train, declared(block).train)
    replaced = declared(block, item_tfms=TokenizeText(other))
    assert same_batches(replaced.train, declared(MaskedTextBlock(tokenizer=other, block_size=32)).train)
    assert len(declared(MaskedTextBlock(vocab_size=270), item_tfms=TokenizeText()).tokenizer) == 270
    with pytest.raises(ValueError, match="another tokenizer than the block"):
        declared(block, item_tfms=MaskTokens(other))


@pytest.mark.parametrize(("removed", "reason"), [(TokenizeText, "has to come before"), (MaskTokens, "no targets")])
def test_removing_a_transform_that_is_needed_is_explained(removed, reason):
    dblock = DataBlock(MaskedTextBlock(vocab_size=270))
    dblock.item_tfms = dblock.item_tfms.filter(lambda each: not isinstance(each, removed))
    with pytest.raises(ValueError, match=reason):
        dblock.dataloaders(documents(8))


def test_masking_before_tokenising_is_explained():
    early = MaskTokens()
    early.order = 1
    with pytest.raises(ValueError, match="TokenizeText has to come before"):
        declared(MaskedTextBlock(vocab_size=270), item_tfms=early)


@pytest.mark.parametrize("options", [{}, {"packed": False}, {"isolate": True}], ids=str)
@pytest.mark.parametrize("order", [7, 20])
def test_a_transform_of_ids_that_changes_nothing_changes_no_batch(bpe, options, order):
    block = MaskedTextBlock(tokenizer=bpe, block_size=16, **options)
    assert same_batches(
        declared(block, item_tfms=Transform(lambda ids: ids.clone(), order=order)).valid, declared(block).valid
    )


def test_a_transform_can_change_the_ids_or_the_labels(bpe):
    def reverse(ids: TensorTokens):
        return torch.cat([ids[:1], ids[1:-1].flip(0), ids[-1:]])

    def guess_everything(stacked: TensorTokens):
        return torch.stack([stacked[0], torch.where(stacked[1] == -100, stacked[0], stacked[1])])

    block, text = MaskedTextBlock(tokenizer=bpe, packed=False), documents(40)[30]
    ids = bpe.encode(text, add_special_tokens=False)
    assert unmasked(declared(block, item_tfms=Transform(reverse, order=7)).valid.one_batch())[0][1:-1] == ids[::-1]
    masked, _, labels = declared(block, item_tfms=Transform(guess_everything, order=20)).valid.one_batch()
    assert labels[0][labels[0] != -100].tolist() == ids and masked.equal(declared(block).valid.one_batch()[0])
    with pytest.raises(DataError, match="holds an id that is not among"):
        declared(block, item_tfms=Transform(lambda ids: ids + len(bpe), order=7)).one_batch()


def test_one_document_gets_the_masks_that_the_loader_gives_it(any_tokenizer):
    options = {"whole_word": True, "masking_prob": 0.4}
    transforms = [TokenizeText(any_tokenizer), MaskTokens(any_tokenizer, **options)]
    (stacked,) = Datasets(documents(40), [transforms], splits=[range(30), range(30, 40)]).valid[0]
    block = MaskedTextBlock(tokenizer=any_tokenizer, packed=False, block_size=999, **options)
    ids, attention, labels = (part[0] for part in declared(block).valid.one_batch())
    assert stacked.tolist() == [ids[attention == 1].tolist(), labels[attention == 1].tolist()]


def test_an_input_is_each_whole_document_unmasked(any_tokenizer):
    texts = [
        " ".join(documents(number + 20)[number:]) if number % 9 == 0 else documents(40)[number] for number in range(40)
    ]
    with warnings.catch_warnings(action="error", category=UserWarning):
        dls = declared(MaskedTextBlock(tokenizer=any_tokenizer), RegressionBlock, source=texts, get_y=texts.index)
    assert dls.n_inp == 2 and len(any_tokenizer.encode(texts[0])) > 128
    for ids, attention, numbers in [*dls.train, *dls.valid]:
        assert attention[:, -1].any() and (ids[attention == 0] == any_tokenizer.pad_token_id).all()
        for row, seen, number in zip(ids, attention, numbers, strict=True):
            assert row[seen == 1].tolist() == any_tokenizer.encode(texts[int(number)])


@pytest.mark.parametrize("by_transform", [False, True])
def test_masks_that_are_asked_for_augment_an_input_in_training_only(bpe, by_transform):
    block = MaskedTextBlock(tokenizer=bpe, masking_prob=None if by_transform else 0.5)
    dls = declared(
        block, CategoryBlock, get_y=has_cat, item_tfms=MaskTokens(masking_prob=0.5) if by_transform else None
    )
    shares = [(torch.cat([ids[seen == 1] for ids, seen, _ in each]) == 4).float().mean() for each in dls.loaders]
    assert shares == [pytest.approx(0.38, abs=0.06), 0]
    assert dls.train.do_item(0)[1] == dls.train_ds[0][1]


@pytest.mark.parametrize("own_limit", [False, True])
def test_what_the_size_cuts_is_reported(bpe, own_limit):
    texts = [letter * length for letter, length in zip("qzxj", [4, 18, 8, 2], strict=True)]
    bpe.model_max_length = 10 if own_limit else 512
    block = MaskedTextBlock(tokenizer=bpe, block_size=None if own_limit else 10)
    with pytest.warns(UserWarning, match="block_size=10 cuts 1 of 3 documents, and 33.3% .* the longest needs 20"):
        dls = declared(block, RegressionBlock, source=texts, get_y=len)
    with pytest.warns(UserWarning, match="cuts 1 of 1 documents"):
        assert dls.test_dl([texts[1]]).one_batch()[0].tolist() == [bpe.encode("z" * 8)]


class Bag(nn.Embedding):
    def forward(self, ids, attention):
        return (super().forward(ids) * attention[..., None]).sum(1)


def test_a_stock_learner_classifies_text():
    torch.manual_seed(0)
    texts = [f"{word} {text}" for text in documents(20) for word in ("yes", "no")]
    dls = declared(MaskedTextBlock(vocab_size=400), CategoryBlock, source=texts, get_y=lambda text: text.split()[0])
    learn = Learner(dls, Bag(400, 2, _weight=torch.zeros(400, 2)), metrics=accuracy)
    with learn.no_bar(), learn.no_logging():
        learn.fit(4, 0.1)
        assert learn.final_record[2] == 1 and learn.predict("no cat sat")[0] == "no"
        _, indices, items = Interpretation.from_learner(learn).top_losses(2, items=True)
    assert list(items) == [texts[30 + index] for index in indices]
    with pytest.raises(ValueError, match="alone in its DataBlock"):
        mlm_learner(dls)


def test_a_target_is_its_ids_padded_and_only_the_input_is_masked(any_tokenizer):
    block = MaskedTextBlock(tokenizer=any_tokenizer)
    dls = declared(block, block, item_tfms=MaskTokens(masking_prob=0.5))
    ids, attention, labels = dls.one_batch()
    assert (ids == any_tokenizer.mask_token_id).any() and torch.equal(labels == -100, attention == 0)
    expected = [any_tokenizer.encode(text) for text in documents(30)]
    assert all(row[row != -100].tolist() in expected for row in labels)


def test_a_predicted_text_ends_at_its_end_token(bpe):
    class Recite(nn.Linear):
        def forward(self, numbers):
            return torch.eye(len(bpe))[bpe.encode("the cat") + bpe.encode("sat")].expand(len(numbers), -1, -1)

    dls = declared(RegressionBlock, MaskedTextBlock(tokenizer=bpe), get_x=len)
    assert Learner(dls, Recite(1, 1), loss_func=TokenLoss()).predict("any")[0].text == "the cat"


def test_only_masking_needs_a_mask_token_and_only_an_input_a_pad_token():
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "cat": 1}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    block, texts = MaskedTextBlock(tokenizer=backend), ["cat " * number + "dog" for number in range(8)]
    labels = declared(RegressionBlock, block, source=texts, get_x=len).valid.one_batch()[1]
    assert labels.tolist() == [[1] * 6 + [0, -100], [1] * 7 + [0]]
    with pytest.raises(ValueError, match="no pad token"):
        declared(block, RegressionBlock, source=texts, get_y=len)


def test_options_without_meaning_beside_other_blocks_are_not_silent(bpe):
    with pytest.raises(ValueError, match="isolate=True keeps packed documents apart"):
        declared(MaskedTextBlock(tokenizer=bpe, isolate=True), CategoryBlock, get_y=has_cat)
    with pytest.warns(UserWarning, match="the target is not masked"):
        declared(RegressionBlock, MaskedTextBlock(tokenizer=bpe, whole_word=True), get_x=len)


def test_a_column_of_file_names_gives_the_files_texts(tmp_path, bpe):
    for number, text in enumerate(documents(8)):
        (tmp_path / f"{number}.txt").write_text(text)
    frame, block = pd.DataFrame({"name": [f"{number}.txt" for number in range(8)]}), MaskedTextBlock(tokenizer=bpe)
    dls = declared(block, source=frame, get_x=ColReader("name", pref=tmp_path))
    assert same_batches(dls.train, declared(block, source=read_text(documents(8))).train)


@pytest.mark.parametrize("isolate", [False, True])
def test_no_id_of_a_long_row_is_lost_and_padding_gets_no_rows(bpe, isolate):
    rows = np.random.default_rng(0).integers(5, len(bpe), (12, 100))
    rows[np.arange(100) >= np.arange(12)[:, None] * 9 + 3] = bpe.pad_token_id
    block = MaskedTextBlock(tokenizer=bpe, block_size=16, isolate=isolate)
    dls = declared(block, source=pd.DataFrame({"ids": rows.tolist()}), get_x=ColReader("ids"))
    for loader, own in [(dls.train.new(drop_last=False), rows[:9]), (dls.valid, rows[9:])]:
        found = [row for batch in loader for row in unmasked(batch)]
        wanted = [row[row != bpe.pad_token_id].tolist() for row in own]
        assert sorted(found) == sorted(row[at : at + 16] for row in wanted for at in range(0, len(row), 16))
