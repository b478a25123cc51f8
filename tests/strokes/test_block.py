"""Statistics, cuts, buckets, splits and augmentation."""

from itertools import combinations

import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import EndSplitter
from fastai.learner import Learner
from hypothesis import given
from hypothesis import strategies as st

from fastbunch import DataError, DataWarning, dataset_splitter
from fastbunch.strokes import (
    EncodeStrokes,
    RandomSlant,
    StrokeBlock,
    StrokeDataBunch,
    StrokeItem,
    demo_items,
    read_strokes,
    writer_splitter,
)
from helpers import quietly, same_batches
from strokes.making import canvas, word, write_json, write_lines


def bunch(source, **options):
    return StrokeDataBunch.from_source(source, **{"valid_pct": 0, "device": "cpu", "shuffle": False, **options})


def words(*texts):
    return read_strokes([word(text, source=text) for text in texts])


def test_statistics_come_from_training_items_and_strangers_are_reported():
    items = words("bell", "be", "eel", "zeal")
    with pytest.warns(DataWarning, match="zeal: the vocabulary lacks 'za'"):
        dls = bunch(items, splitter=EndSplitter(0.5))
    assert dls.vocab == "bel" and dls.valid.items.sources == ["eel", "zeal"] and len(dls.report.repaired) == 1
    _, c, c_mask, _, _ = batch = dls.valid.one_batch()
    assert c[1].sum(1).tolist() == [0, 1, 0, 1] and c_mask[1].all()
    assert dls.valid.decode_batch(batch)[1][0].text == "\ufffde\ufffdl"
    assert dls.std == pytest.approx(np.concatenate([item.offsets[:, :2] for item in items[:2]]).std())


def test_the_vocabulary_covers_every_source(tmp_path):
    write_json(write_lines(tmp_path, ["be"]) / "collected" / "a.json", canvas("ne", text="né"))
    assert bunch(tmp_path).vocab == "bené"


@pytest.mark.parametrize("vocab", ["leb", list("leb"), {"b": 2, "e": 1, "l": 0}, np.array("leb")], ids=repr)
def test_own_samples_alone_with_saved_statistics(tmp_path, vocab):
    for text in ("bell", "zeal"):
        write_json(tmp_path / f"{text}.json", canvas(text))
    with pytest.warns(DataWarning, match="zeal.json"):
        dls = bunch(tmp_path, vocab=vocab, std=4)
    _, c, _, y, _ = dls.one_batch()
    assert c.argmax(2).tolist() == [[2, 1, 0, 0]] and np.array_equal(
        y[0] * torch.tensor([4, 4, 1]), dls.items[0].offsets
    )
    with pytest.raises(DataError, match="zeal.json"):
        bunch(tmp_path, vocab=vocab, errors="raise")


def test_skipped_items_do_not_shape_the_deviation():
    with quietly():
        assert bunch(words("be", "zip"), vocab="be").std == bunch(words("be")).std
    with pytest.raises(DataError, match="Nothing usable"):
        bunch(words("zip"), vocab="be")


def test_a_grown_vocabulary_keeps_old_ids_and_a_block_can_be_used_again():
    dblock = DataBlock(blocks=StrokeBlock(vocab="le", grow_vocab=True), splitter=EndSplitter(0.5))
    first, second = (dblock.dataloaders(words(*texts)) for texts in (["bell", "be"], ["zeal", "al"]))
    assert (first.valid.vocab, second.valid.vocab) == ("leb", "leaz") and first.std != second.std
    assert [dls.valid.one_batch()[1].shape[2] for dls in (first, second)] == [3, 4]


def test_a_getter_decides_the_vocabulary():
    dls = bunch(words("be", "el"), get_x=lambda item: StrokeItem(item.offsets, item.text.upper()))
    assert dls.vocab == "BEL" and dls.one_batch()[1].argmax(2).tolist() == [[0, 1], [1, 2]]
    with pytest.raises(DataError, match="lacks 'BE'"):
        bunch(words("be"), item_tfms=lambda item: StrokeItem(item.offsets, item.text.upper())).one_batch()


@pytest.mark.parametrize(
    "options",
    [{"vocab": "aa"}, {"vocab": ["ab"]}, {"vocab": ""}, {"vocab": {"a": 1}}, {"std": 0}, {"std": np.nan}]
    + [{"max_len": 0}, {"cut": "end"}, {"slant": -1}, {"errors": "no"}, {"target": "y"}, {"tokens": "words"}],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"(?i){next(iter(options))}"):
        StrokeBlock(**options)


def test_a_loader_cannot_change_the_fitted_encoding():
    with pytest.raises(TypeError, match="max_len is settled when the training loader is made"):
        bunch(words("be")).test_dl(words("be"), max_len=5)


def test_lines_stay_whole_unless_cut_and_cuts_are_reported():
    items = words("the little bell tolls " * 3)
    assert bunch(items).one_batch()[3].shape[1] == len(items[0]) > 700
    with pytest.warns(DataWarning, match=r"cut to \d+ of \d+ points and 15 of 66 characters"):
        dls = bunch(items, max_len=260, std=1)
    assert dls.decode_batch(dls.one_batch())[0][0] == word("the little bell")


@given(st.lists(st.text("abelmoty", min_size=1, max_size=5), min_size=1, max_size=4), st.integers(1, 200))
def test_a_cut_is_a_prefix_that_ends_with_the_pen_up(parts, max_len):
    item, encode = word(" ".join(parts)), EncodeStrokes(vocab=" abelmoty", std=1, max_len=max_len)
    cut = encode.decode(encode(item))
    assert 0 < len(cut) <= max_len and cut.offsets[-1, 2] == 1 and cut.text and item.text.startswith(cut.text)
    assert np.array_equal(cut.offsets[:, :2], item.offsets[: len(cut), :2])
    assert item.offsets[len(cut) - 1, 2] or not item.offsets[:max_len, 2].any()


@pytest.mark.parametrize("cut", ["lift", "proportional"])
def test_the_loader_cuts_as_the_transform_does(cut):
    items = words("bell", "e", "be bell be", "little", "eeeeee", "b" * 12)
    with quietly():
        dls = bunch(items, max_len=40, cut=cut)
    assert any("within a stroke" in entry.reason for entry in dls.report.repaired)
    for item, x, c, c_mask, y, mask in zip(items, *dls.one_batch(), strict=True):
        offsets, ids = dls.encoder(item)
        assert torch.equal(y[mask == 1], offsets) and torch.equal(c[c_mask == 1].argmax(1), ids)
        assert torch.equal(x[mask == 1][1:], offsets[:-1]) and not x[mask == 0].any() and not c[c_mask == 0].any()


@pytest.mark.parametrize(("text", "kept"), [("a" * 5, 2), ("a" * 7, 4), ("a", 1)])
def test_the_proportional_cut_rounds_halves_to_even(text, kept):
    encode = EncodeStrokes(vocab="a", std=1, max_len=5, cut="proportional")
    assert len(encode(StrokeItem(np.zeros((10, 3)), text))[1]) == kept


def test_buckets_waste_little_and_vary():
    lengths = np.random.default_rng(0).normal(640, 160, 6000).clip(50).astype(int)
    items = read_strokes(StrokeItem(np.zeros((length, 3)), "a") for length in lengths)

    def epoch(loader, number):
        loader.set_epoch(number)
        batches = np.reshape(loader.get_idxs(), (-1, 32))
        padding = 1 - lengths[batches].sum() / lengths[batches].max(1).sum() / 32
        return padding, {pair for batch in np.sort(batches).tolist() for pair in combinations(batch, 2)}

    loader = bunch(items, bs=32, shuffle=True).train
    (padding, first), (_, second) = epoch(loader, 0), epoch(loader, 1)
    assert padding <= 0.02 and len(first & second) / len(first) <= 0.3
    assert epoch(loader.new(bucket=False), 0)[0] > 0.2
    small = bunch(items[:128], bs=32, shuffle=True).train
    assert epoch(small, 0)[1] != epoch(small, 1)[1]


def test_splits_by_writer():
    items = demo_items(120)

    def shared(items, **options):
        dls = bunch(items, valid_pct=0.25, vocab=" abcdefghijklmnopqrstuvwxyz", **options)
        return set(dls.train.items.writers) & set(dls.valid.items.writers)

    assert not shared(items) and shared(items, by_writer=False) and shared(items, groups=False)
    three = items[[writer in ("hand 0", "hand 1", "hand 2") for writer in items.writers]]
    assert not shared(three) and not shared(three, by_writer=True)
    assert dataset_splitter(valid_pct=0.25)(items) == writer_splitter(0.25)(items)
    valid, reordered = (set(each[writer_splitter()(each)[1]].sources) for each in (items, items[::-1]))
    assert valid == reordered
    with pytest.raises(DataError, match="Cannot split by writer"):
        writer_splitter()(words("be", "at"))
    with pytest.raises(DataError, match="Cannot split by writer"), quietly():
        bunch(words("be", "eb"), valid_pct=0.5, by_writer=True)


@pytest.mark.parametrize("option", ["slant", "scale", "jitter"])
def test_augmentation_keeps_inputs_and_targets_in_step(option):
    items = words("bell", "be", "eel", "lee")
    plain, moved = (bunch(items, splitter=EndSplitter(0.5), **options) for options in ({}, {option: 0.2}))
    (x, c, _, y, mask), (_, old_c, _, old_y, _) = moved.one_batch(), plain.one_batch()
    assert not torch.allclose(y, old_y) and torch.equal(y[..., 2], old_y[..., 2]) and torch.equal(c, old_c)
    assert torch.equal(x[:, 1:], y[:, :-1] * mask[:, 1:, None]) and not y[mask == 0].any()
    assert same_batches(plain.valid, moved.valid) and not same_batches(list(moved.train), list(moved.train))


def test_the_block_feeds_a_classifier_and_keeps_the_text_from_it():
    class Classifier(torch.nn.Linear):
        def forward(self, line, mask):
            return super().forward(line.sum(1) / mask.sum(1, keepdim=True))

    dblock = DataBlock(
        blocks=(StrokeBlock(), CategoryBlock),
        get_y=lambda item: "long" if len(item.text) > 2 else "short",
        splitter=EndSplitter(0.25),
        batch_tfms=RandomSlant(),
    )
    dls = dblock.dataloaders(words("bell", "be", "eel", "zip"), bs=3, device="cpu")
    assert dls.n_inp == 2 and list(dls.vocab) == ["long", "short"] and len(dls.valid_ds) == 1
    learn = Learner(dls, Classifier(3, dls.c))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        learn.show_results()
        assert learn.predict(StrokeItem(word("quay").offsets))[0] in dls.vocab
