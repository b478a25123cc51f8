"""The masking rule, and each fault of the code that it replaces."""

import random

import numpy as np
import pytest
import torch

from fastbunch import DataError
from fastbunch.language.tokenizers import train_tokenizer
from fastbunch.language.vocabulary import vocabulary_of
from fastbunch.text import MaskTokens, mask_tokens
from text.making import WORDS


def some_ids(tokenizer, *shape):
    return torch.randint(len(tokenizer), shape, generator=torch.Generator().manual_seed(0))


def words_of(tokenizer, text):
    """The runs of tokens that whole-word masking always selects together, as text."""
    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
    selected = mask_tokens(ids.repeat(60, 1), tokenizer, masking_prob=0.5, whole_word=True, seed=0)[1] != -100
    starts = (selected[:, 1:] != selected[:, :-1]).any(0).nonzero().flatten() + 1
    return ["".join(vocabulary_of(tokenizer).spell(part.tolist())).strip() for part in ids.tensor_split(starts)]


@pytest.mark.parametrize("chances", [(0.15, 0.8, 0.1), (0.4, 0.5, 0.3), (1, 1, 0), (1, 0, 0)], ids=str)
def test_the_chances(any_tokenizer, chances):
    ids, special = some_ids(any_tokenizer, 400, 512), torch.tensor(any_tokenizer.all_special_ids)
    options = dict(zip(["masking_prob", "mask_share", "random_share"], chances, strict=True))
    masked, labels = mask_tokens(ids, any_tokenizer, seed=1, **options)
    selected, is_special = labels != -100, torch.isin(ids, special)
    assert not selected[is_special].any()
    assert torch.equal(labels[selected], ids[selected]) and torch.equal(masked[~selected], ids[~selected])

    is_mask = masked[selected] == any_tokenizer.mask_token_id
    replaced = ~is_mask & (masked != ids)[selected]
    shares = [selected[~is_special].float().mean(), is_mask.float().mean(), replaced.float().mean()]
    assert shares == pytest.approx(chances, abs=0.012)
    assert not torch.isin(masked[selected][replaced], special).any()


def test_neighbours_rows_and_seeds_are_independent(bpe):
    first, second = (mask_tokens(torch.full((400, 512), 9), bpe, seed=seed)[1] != -100 for seed in (0, 1))
    for a, b in [(first[:, 1:], first[:, :-1]), (first[1:], first[:-1]), (first, second)]:
        assert (a & b).float().mean() == pytest.approx(0.15**2, abs=0.002)


def test_random_tokens_are_uniform_and_drawn_with_replacement(bpe):
    masked, _ = mask_tokens(torch.full((256, 512), 9), bpe, masking_prob=1, mask_share=0, random_share=1, seed=0)
    counts = masked.flatten().bincount(minlength=len(bpe))[5:]
    assert counts.sum() == masked.numel() and (counts / counts.float().mean() - 1).abs().max() < 0.25


def test_a_reused_batch_is_never_changed(bpe):
    ids = some_ids(bpe, 64, 512)
    before = ids.clone()
    for _ in range(3):
        assert not (mask_tokens(ids, bpe)[1] == bpe.mask_token_id).any()
    assert torch.equal(ids, before)


def test_one_generator_decides_everything(bpe):
    results = []
    for torch_seed, other_seed in [(0, 1), (0, 2), (1, 2)]:
        torch.manual_seed(torch_seed), random.seed(other_seed), np.random.seed(other_seed)
        results.append(MaskTokens(bpe)(some_ids(bpe, 64 * 512)))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[1], results[2])


def test_any_shape_and_integer_type(bpe):
    ids = some_ids(bpe, 4, 6, 10).clamp(max=255)
    expected = mask_tokens(ids, bpe, seed=3)[0].flatten()
    for given in (ids.flatten(), ids.int(), ids.to(torch.uint8), ids.numpy(), ids.tolist(), ids.mT.contiguous().mT):
        masked, labels = mask_tokens(given, bpe, seed=3)
        assert masked.shape == labels.shape == np.shape(given) and labels.dtype == torch.int64
        assert torch.equal(masked.flatten(), expected)
    for shape in [(), (0,), (3, 0)]:
        assert mask_tokens(torch.full(shape, 9), bpe)[0].shape == shape


def test_bad_input_is_explained(bpe):
    for ids, reason in [([1.5], "must be integers"), ([5, -100], "id -100"), ([len(bpe)], f"id {len(bpe)}")]:
        with pytest.raises(DataError, match=reason):
            mask_tokens(ids, bpe)
    for options in [
        {"masking_prob": 15},
        {"mask_share": 0.95},
        {"random_share": float("nan")},
        {"seed": -1},
        {"span_length": 1},
        {"span_length": 2, "masking_prob": 0.9},
    ]:
        with pytest.raises(ValueError, match=next(iter(options))):
            mask_tokens([9], bpe, **options)


def test_tokens_added_later_are_known(bpe):
    mask_tokens([9], bpe)
    bpe.add_tokens(["<title>"], special_tokens=True)
    assert mask_tokens([len(bpe) - 1, 9], bpe, masking_prob=1)[1].tolist() == [-100, 9]


def test_whole_words(any_tokenizer):
    text = " ".join(WORDS) + ". 猫坐在垫子上，"
    assert len(any_tokenizer.tokenize(" ".join(WORDS))) > len(WORDS)
    assert words_of(any_tokenizer, text) == [*WORDS, ".", *"猫坐在垫子上，"]


def test_bytes_of_one_character_and_its_marks_stay_together():
    bpe = train_tokenizer(["กขฃงจฉ"] * 2, vocab_size=262)  # Knows the two bytes that tell Thai from Hindi, and no more
    words = ["cafe\u0301s", "привет", "हिन्दी", "مَرحبا", "한국어", "🙂", "ค", "น"]
    assert words_of(bpe, " ".join(words[:-1]) + words[-1]) == words


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-bert/bert-base-multilingual-cased"])
def test_whole_words_with_published_tokenizers(published, name):
    assert words_of(published(name), "Unbelievably, antidisestablishment.") == [
        "Unbelievably",
        ",",
        "antidisestablishment",
        ".",
    ]
    words = words_of(published(name), "黑豹队的防守只丢了很少的分，在联赛中排名第六")
    assert "\ufffd" not in "".join(words) and max(map(len, words)) <= 3


def test_robertas_ids(published):
    tokenizer = published("FacebookAI/roberta-base")
    vocabulary = vocabulary_of(tokenizer)
    assert np.flatnonzero(~vocabulary.is_ordinary).tolist() == [0, 1, 2, 3, 50264] and vocabulary.pad_id == 1
    masked, labels = mask_tokens(torch.full((7040, 512), 9, dtype=torch.int32), tokenizer, seed=0)
    assert ((masked != 9) & (masked != 50264)).sum() > len(tokenizer)


@pytest.mark.parametrize(("chance", "length"), [(0.15, 3.8), (0.4, 1.2), (0.5, 20)])
def test_spans_have_their_share_their_mean_length_and_one_fate(bpe, chance, length):
    options = {"masking_prob": chance, "span_length": length, "seed": 0}
    masked, labels = (part.flatten() for part in mask_tokens(torch.full((60, 4096), 9), bpe, **options))
    selected, is_mask = labels != -100, masked == bpe.mask_token_id
    assert selected.float().mean() == pytest.approx(chance, rel=0.04)
    assert selected.sum() / (selected[1:] & ~selected[:-1]).sum() == pytest.approx(length, rel=0.04)
    assert is_mask[selected].float().mean() == pytest.approx(0.8, abs=0.03)
    assert (selected[1:] & selected[:-1] & (is_mask[1:] != is_mask[:-1])).sum() <= 59  # Only where rows meet


def test_spans_of_whole_words_count_words(bpe):
    ids = torch.tensor(bpe.encode("犬" * 2000, add_special_tokens=False)).repeat(20, 1)
    selected = (mask_tokens(ids, bpe, whole_word=True, span_length=3, seed=0)[1] != -100).view(20, 2000, 3)
    words = selected.any(2).flatten()
    assert torch.equal(selected.any(2), selected.all(2)) and words.float().mean() == pytest.approx(0.15, abs=0.02)
    assert words.sum() / (words[1:] & ~words[:-1]).sum() == pytest.approx(3, rel=0.08)


@pytest.mark.parametrize("text", ["किसान खेत में काम करता है", "তিনি বাংলায় কথা বলেন", "அவள் தமிழ் பேசுகிறாள்", "كَتَبَ الوَلَدُ"])
@pytest.mark.parametrize("vocab_size", [265, 285, 500])
def test_a_trained_tokenizer_keeps_marks_in_their_words(text, vocab_size):
    tokenizer = train_tokenizer([text] * 2, vocab_size=vocab_size)
    assert words_of(tokenizer, text) == text.split()
    assert vocab_size < 500 or len(tokenizer.tokenize(text)) == len(text.split())
