from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.data.block import DataBlock
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from fastbunch import DataError, mix
from fastbunch.cli import main
from fastbunch.language import tokenizers, tokens
from fastbunch.language.tokenizers import load_tokenizer, tokenizer_key, train_tokenizer
from fastbunch.text import MaskedTextBlock, TextItem, mask_tokens, read_text
from helpers import same_batches
from text.making import documents, loaders, unmasked


def rows_of(loader):
    return [row for batch in loader for row in unmasked(batch)]


def encoded(dls, items):
    return [dls.tokenizer.encode(item.text, add_special_tokens=False) for item in items]


def test_packed_rows_hold_every_token_in_order(any_tokenizer):
    dls = loaders(tokenizer=any_tokenizer)
    start, end = any_tokenizer.encode("")
    rows = rows_of(dls.valid)
    assert all((row[0], row[-1]) == (start, end) for row in rows) and {len(row) for row in rows[:-1]} == {32}
    stream = [token for ids in encoded(dls, dls.valid_ds.items) for token in [*ids, end]][:-1]
    assert [token for row in rows for token in row[1:-1]] == stream
    for ids, attention, labels in dls.valid:
        assert torch.equal(attention == 0, ids == any_tokenizer.pad_token_id)
        assert not torch.isin(labels, torch.tensor(any_tokenizer.all_special_ids)).any()


def test_training_rows_are_full_and_miss_nothing():
    dls = loaders(drop_last=False)
    rows, wanted = rows_of(dls.train), Counter(token for ids in encoded(dls, dls.train_ds.items) for token in ids)
    seen = Counter(token for row in rows for token in row if token > 4)
    assert {len(row) for row in rows} == {32} and seen >= wanted and (seen - wanted).total() < 30


@settings(max_examples=25)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=6), st.integers(3, 20), st.booleans())
def test_any_text_comes_back_whole(bpe, texts, block_size, packed):
    options = {"block_size": block_size, "packed": packed, "whole_word": True}
    items = [TextItem(text) for text in ["for training", *texts]]
    rows = rows_of(loaders(items, tokenizer=bpe, splitter=lambda _: ([0], range(1, len(items))), **options).valid)
    assert max(map(len, rows)) <= block_size
    assert bpe.decode([token for row in rows for token in row if token > 4]) == "".join(texts)


def test_unpacked_rows_are_padded_per_batch_and_long_documents_continue():
    dls = loaders(documents(400), packed=False, drop_last=False)
    expected = [ids[at : at + 30] for ids in encoded(dls, dls.train_ds.items) for at in range(0, len(ids), 30)]
    assert len(expected) > len(dls.train_ds) and sorted(row[1:-1] for row in rows_of(dls.train)) == sorted(expected)
    attention = [batch[1] for batch in dls.train]
    assert all(each[:, -1].any() for each in attention)
    assert sum(each.sum() for each in attention) / sum(each.numel() for each in attention) > 0.9


@pytest.mark.parametrize("whole_word", [False, True])
def test_masks_are_fresh_in_each_epoch(whole_word):
    dls = loaders(packed=False, shuffle=False, whole_word=whole_word)
    first, second = list(dls.train), list(dls.train)
    assert rows_of(first) == rows_of(second) and not same_batches(first, second)


def test_the_loader_selects_whole_words(bpe):
    dls = loaders(["猫" * 10] * 8, tokenizer=bpe, packed=False, whole_word=True, masking_prob=0.5, valid_pct=0)
    selected = (dls.one_batch()[2][:, 1:-1] != -100).view(4, 10, 3)
    assert torch.equal(selected.any(2), selected.all(2)) and 0 < selected.float().mean() < 1


def test_the_name_of_a_special_token_is_only_text(bpe):
    (row,) = rows_of(loaders(["<s>old</s> <pad> <mask>"], tokenizer=bpe).train)
    assert min(row[1:-1]) > 4 and bpe.encode("<mask>") == [0, 4, 2]


def test_a_tokenizers_own_truncation_and_padding_are_ignored_and_kept(bpe):
    expected = rows_of(loaders(tokenizer=bpe).valid)
    bpe("the cat", truncation=True, padding="max_length", max_length=4)
    assert rows_of(loaders(tokenizer=bpe).valid) == expected and bpe.backend_tokenizer.truncation["max_length"] == 4


def test_training_and_tokenising_happen_once(tmp_path, monkeypatch):
    path, calls = tmp_path / "a.txt", []
    path.write_text("\n\n".join(documents(40)))
    for module, name in [(tokens, "_tokenise"), (tokenizers, "_train")]:
        work = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, work=work, name=name: calls.append(name) or work(*given))
    first = loaders(path)
    assert same_batches(first.train, loaders(path).train) and list(
        loaders(path, tokenizer=first.tokenizer, seed=1).valid
    )
    assert calls == ["_train", "_tokenise"]
    path.write_text("\n\n".join(documents(40)[::-1]) + " zebra")
    edited = loaders(path, tokenizer=first.tokenizer, valid_pct=0, shuffle=False, block_size=9999)
    assert first.tokenizer.decode(rows_of(edited.train)[0]).endswith("zebra</s>")


def test_training_a_tokenizer_is_deterministic(tmp_path, monkeypatch):
    first = train_tokenizer(documents(40))
    monkeypatch.setenv("FASTBUNCH_CACHE", str(tmp_path))
    assert tokenizer_key(train_tokenizer(iter(documents(40)))) == tokenizer_key(first)


def test_every_form_of_a_tokenizer(any_tokenizer, tmp_path):
    any_tokenizer.save_pretrained(tmp_path)
    expected = list(loaders(tokenizer=any_tokenizer).valid)
    for form in (tmp_path, str(tmp_path / "tokenizer.json"), any_tokenizer.backend_tokenizer):
        assert same_batches(loaders(tokenizer=form).valid, expected)


def test_unusable_options_are_explained(tmp_path):
    for missing, present in [("mask", "<pad>"), ("pad", "<mask>")]:
        with pytest.raises(ValueError, match=f"no {missing} token"):
            loaders(tokenizer=Tokenizer(models.WordLevel({"<unk>": 0, present: 1, "a": 2}, "<unk>")))
    with pytest.raises(ValueError, match="Cannot load the tokenizer"):
        load_tokenizer(tmp_path)
    with pytest.raises(TypeError, match="must be a fast tokenizer"):
        MaskedTextBlock(tokenizer=str.split)
    with pytest.raises(ValueError, match="block_size must be a whole number of at least 3"):
        loaders(block_size=2)


def test_token_arrays(bpe, tmp_path):
    rows = np.random.default_rng(0).integers(5, len(bpe), (8, 40)).astype(np.uint16)
    rows[0, 20:] = bpe.pad_token_id
    np.save(tmp_path / "rows.npy", rows)
    dls = loaders(tmp_path / "rows.npy", tokenizer=bpe, valid_pct=0, shuffle=False, drop_last=False, num_workers=1)
    continued = [part.tolist() for row in rows[1:] for part in (row[:32], row[32:])]
    assert rows_of(dls.train) == [rows[0, :20].tolist(), *continued]
    assert loaders(rows, tokenizer=bpe, block_size=64).one_batch()[0].shape == (4, 40)
    with pytest.raises(ValueError, match="pass tokenizer="):
        loaders(rows)
    with pytest.raises(DataError, match="cannot share a loader"):
        loaders([rows, "some text"], tokenizer=bpe, valid_pct=0)
    rows[5, 3] = len(bpe)
    with pytest.raises(DataError, match="#5: holds an id that is not among"):
        list(loaders(rows, tokenizer=bpe, valid_pct=0, block_size=64).train)


def test_a_getter_may_give_strings_and_a_block_may_be_used_again():
    dblock = DataBlock(MaskedTextBlock(block_size=16), get_x=lambda row: row["body"])
    first, second = (dblock.dataloaders([{"body": f"{word} {word}"}] * 20, bs=2) for word in ("zebra", "yak"))
    assert "zebra" in first.valid.tokenizer.get_vocab() and "zebra" not in second.tokenizer.get_vocab()
    assert "zebra zebra" in first.tokenizer.decode(unmasked(first.one_batch())[0])


@pytest.mark.parametrize("shares, shown", [((1, 0), "<mask><mask>"), ((0, 0), "the cat")])
def test_show_batch_marks_what_is_selected(shares, shown):
    options = {"masking_prob": 1, "mask_share": shares[0], "random_share": shares[1]}
    dls = loaders(read_text(["the cat"] * 4), packed=False, **options)
    seen, _, target = dls.decode_batch(dls.one_batch())[0]
    assert "".join(text for text, colour in seen.parts if colour) == shown.replace(" ", "")
    assert [text for text, colour in target.parts if colour] == ["the", "cat"]
    dls.show_batch(max_n=1)
    assert len(plt.gca().patches) == 3


@pytest.mark.parametrize(
    ("seed", "places"),
    [
        (0, [3, 4, 9, 12, 15, 17, 21, 32, 34, 35, 36, 37, 38]),
        (1, [2, 7, 14, 18, 20, 21, 22, 23, 24, 28, 30, 31, 37, 38, 39]),
    ],
)
def test_validation_masks_are_those_of_the_first_release(seed, places):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "<pad>": 1, "<mask>": 2, "a": 3}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = {"tokenizer": backend, "seed": seed, "masking_prob": 0.3, "block_size": 64}
    labels = loaders(["a", "a " * 40], splitter=lambda _: ([0], [1]), **options).valid.one_batch()[-1]
    assert (labels[0] != -100).nonzero().flatten().tolist() == places
    assert (mask_tokens([3] * 40, backend, seed=7)[1] != -100).nonzero().flatten().tolist() == [4, 7, 10, 18, 20, 39]


@pytest.mark.parametrize(
    "options",
    [{}, {"whole_word": True}, {"span_length": 3}, {"isolate": True, "packed": True}, {"masking_prob": 1e-12}],
    ids=str,
)
def test_every_training_batch_has_a_label_and_validation_is_left_alone(bpe, options):
    options = {"packed": False, "bs": 1, "block_size": 6, "masking_prob": 0.05, "valid_pct": 0.5, **options}
    dls = loaders([f"a {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"], tokenizer=bpe, **options)
    training, validation = ([(batch[-1] != -100).sum().item() for batch in loader] for loader in dls.loaders)
    assert min(training) == 1 and sum(training) < 2 * len(training) and min(validation) == 0


def test_spans_do_not_depend_on_where_rows_cut_a_document():
    options = {"span_length": 6, "masking_prob": 0.3}
    first, *others = (
        torch.cat([labels[labels != -100] for *_, labels in loaders(**options, **more).valid])
        for more in ({}, {"block_size": 5}, {"packed": False, "block_size": 9})
    )
    assert len(first) > 20 and all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(("packed", "share"), [(True, 0.5), (False, 0.9)])
def test_a_mixture_shares_out_tokens_where_rows_are_packed(bpe, packed, share):
    lists = [read_text([letter * length] * 300) for letter, length in [("q", 27), ("z", 3)]]
    rows = rows_of(loaders(mix(lists), tokenizer=bpe, packed=packed, valid_pct=0, bs=16).train)
    counts = Counter(bpe.decode([token for row in rows for token in row]))
    assert counts["q"] / (counts["q"] + counts["z"]) == pytest.approx(share, abs=0.02)


def test_a_prepared_set_brings_its_tokens(bpe, tmp_path, monkeypatch):
    bpe.save_pretrained(folder := tmp_path / "tokenizer")
    (path := tmp_path / "a.txt").write_text("\n\n".join(documents(40)))
    assert main(["prepare", "text", str(path), "--out", str(tmp_path / "set"), "--tokenizer", str(folder)]) == 0
    expected = list(loaders(tokenizer=folder).train)
    monkeypatch.delattr(tokens, "encode_texts")
    assert same_batches(loaders(tmp_path / "set", tokenizer=folder).train, expected)
