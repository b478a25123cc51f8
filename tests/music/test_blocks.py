"""Music as an input and as a target, and its transforms."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import Datasets
from fastai.data.transforms import ColReader, EndSplitter
from fastai.learner import Learner, load_learner
from fasttransform import Transform

from fastbunch import DataWarning
from fastbunch.music import (
    MusicBlock,
    MusicItem,
    RandomTempo,
    RandomTranspose,
    ScoreItem,
    TokenizeScore,
    TokenLoss,
    read_music,
    read_scores,
)
from fastbunch.text import MaskedTextBlock
from helpers import same_batches
from music.making import in_steps, midi, pieces, tune
from music.tokenizers_used import BAND, other

ITEMS = read_music(pieces(12))


def loaders(*blocks, items=ITEMS, options=(), **declared):
    dblock = DataBlock(blocks, splitter=EndSplitter(0.25), **declared)
    return dblock.dataloaders(items, bs=3, device="cpu", **dict(options))


def rows_of(loader, epochs=1):
    return [row for _ in range(epochs) for batch in loader for row in loader.decode_batch(batch)]


def first_pitch(piece):
    return int(piece.pitch[0] if isinstance(piece, ScoreItem) else piece.to_npenc()[0, 0])


@pytest.mark.parametrize(
    ("block", "declared", "expected"),
    [
        ({}, {}, {0}),
        ({"transpose_range": (2, 2), "transpose_p": 1}, {}, {2}),
        ({"transpose_p": 1}, {}, set(range(-6, 6))),
        ({}, {"item_tfms": RandomTranspose((3, 3), p=1)}, {3}),
    ],
)
def test_labelled_pieces_are_transposed_only_on_request(block, declared, expected):
    dls = loaders(MusicBlock(**block), CategoryBlock, get_y=first_pitch, **declared)
    assert {first_pitch(piece) - int(label) for piece, _, label in rows_of(dls.train, 12)} == expected


def test_bptt_cuts_the_rows_of_a_target_and_says_how_much():
    lengths = ITEMS.lengths[:9]
    share = 1 - lengths.clip(max=40).sum() / lengths.sum()
    with pytest.warns(DataWarning) as caught:
        dls = loaders(CategoryBlock, MusicBlock(bptt=40), get_x=lambda _: "a")
    assert f"cuts {(lengths > 40).sum()} of 9 pieces short, which loses {share:.1%}" in str(caught[0].message)
    assert [row[row != -100].tolist() for row in dls.valid.one_batch()[1]] == [p.ids[:40].tolist() for p in ITEMS[9:]]
    whole = loaders(MusicBlock, CategoryBlock, get_y=lambda _: "a")
    assert [row[0] for row in rows_of(whole.valid)] == list(ITEMS[9:])
    with pytest.raises(ValueError, match="lone MusicBlock"):
        loaders(MusicBlock(y_offset=2), CategoryBlock, get_y=lambda _: "a")


def at_the_top(piece):
    return piece.transpose(106 - piece.to_npenc()[:, 0].max())


@pytest.mark.parametrize(
    ("first", "second", "declared", "expected"),
    [
        ({}, {}, {}, range(-6, 3)),
        ({}, {"tokenizer": "remi"}, {}, range(-6, 4)),
        ({}, {"transpose_range": (1, 5), "transpose_p": 1}, {}, [1, 2]),
        ({"transpose_range": None}, {}, {}, [0]),
        ({}, {}, {"item_tfms": RandomTranspose((-1, 9), p=1)}, range(-1, 3)),
    ],
)
def test_two_music_blocks_move_together_as_far_as_both_can(first, second, declared, expected):
    piece = ITEMS[0]
    blocks, options = (MusicBlock(**first), MusicBlock(**second)), {"group_similar": False}
    dls = loaders(*blocks, items=ITEMS[[0] * 12], options=options, get_y=at_the_top, **declared)
    before = np.array([first_pitch(piece), first_pitch(at_the_top(piece))])
    one_by_one = dls.train.do_batch([dls.train.do_item(0) for _ in range(9)])
    rows = [*rows_of(dls.train, 20), *dls.train.decode_batch(one_by_one)]
    shifts = np.array([[first_pitch(row[0]), first_pitch(row[-1])] for row in rows]) - before
    assert (shifts[:, 0] == shifts[:, 1]).all() and sorted(set(shifts[:, 0])) == list(expected)


def test_two_music_blocks_cannot_differ_in_their_shifts():
    with pytest.raises(ValueError, match="move together"):
        loaders(MusicBlock(transpose_range=(0, 1)), MusicBlock(transpose_range=(0, 2)))


class SameEverywhere(torch.nn.Module):
    """Logits from the mean of the input's ids, for any number of places."""

    def __init__(self, n_inputs, n_outputs, width):
        super().__init__()
        self.bag, self.places = torch.nn.EmbeddingBag(n_inputs, n_outputs), torch.nn.Embedding(width, n_outputs)

    def forward(self, ids, *_):
        return self.bag(ids)[:, None] + self.places.weight


class CutToTargets(TokenLoss):
    def forward(self, logits, targets):
        return super().forward(logits[:, : targets.shape[1]], targets)


@pytest.mark.parametrize("source", ["text", "music"])
@pytest.mark.parametrize("tokenizer", [None, "remi"])
def test_music_is_the_target_of_a_stock_learner(source, tokenizer, tmp_path):
    files = [tmp_path / f"{seed}.mid" for seed in range(12)]
    for seed, file in enumerate(files):
        file.write_bytes(midi(tune(seed)))
    frame = pd.DataFrame({"text": [f"tune {'abcdefghijkl'[seed]} in C" for seed in range(12)], "music": files})
    blocks = MaskedTextBlock(vocab_size=300) if source == "text" else MusicBlock(), MusicBlock(tokenizer=tokenizer)
    dls = loaders(*blocks, items=frame, get_x=ColReader(source), get_y=ColReader("music"))
    expected = read_scores(files) if tokenizer else read_music(files)
    as_notes = in_steps if tokenizer else MusicItem.to_text
    assert [as_notes(row[-1]) for row in rows_of(dls.valid)] == list(map(as_notes, expected[9:]))
    if source == "text":  # The caption names the key
        assert {first_pitch(row[-1]) for row in rows_of(dls.train, 5)} == set(map(first_pitch, expected[:9]))

    n_ids = len(dls.train.blocks.collators[1].token_vocab)
    learn = Learner(dls, SameEverywhere(400, n_ids, 200), loss_func=CutToTargets(), path=tmp_path)
    before = learn.validate()[0]
    learn.fit(4, 0.2)
    assert learn.validate()[0] < 0.8 * before
    learn.show_results(max_n=1)
    learn.export()
    predicted = load_learner(tmp_path / "export.pkl").predict(frame[source][0])[0]
    assert isinstance(predicted, ScoreItem if tokenizer else MusicItem)


@pytest.mark.parametrize("name", ["remi", "BPE"])
def test_transposing_before_or_after_tokenising_is_the_same(name):
    tokenizer = other(name) if name == "BPE" else name
    early, late = RandomTranspose((2, 2), p=1), RandomTranspose((2, 2), p=1)
    early.order = 1
    first, second = (loaders(MusicBlock(tokenizer=tokenizer), items=BAND, item_tfms=each) for each in (early, late))
    assert same_batches(first.train, second.train)
    tokenize = TokenizeScore(tokenizer)
    for transpose in (early, late):
        stock = Datasets(list(BAND[:2]), [[tokenize, transpose]], splits=[[0], [1]])
        assert stock.train[0][0].tolist() == tokenize(BAND[0].transpose(2)).tolist()
        assert stock.valid[0][0].tolist() == tokenize(BAND[1]).tolist()


def test_a_users_transform_can_follow_the_tokenizer():
    def first_ids(ids: torch.Tensor):
        return ids[:20] if ids.ndim else ids  # Not the label

    block = MusicBlock(tokenizer="remi", transpose_range=(1, 1), transpose_p=1)
    dls = loaders(block, CategoryBlock, items=BAND, get_y=lambda _: "a", item_tfms=Transform(first_ids, order=6))
    rows = {tuple(row[1:-1]) for batch in dls.train for row in batch[0].tolist()}
    assert rows == {tuple(TokenizeScore("remi")(piece.transpose(1))[:20].tolist()) for piece in BAND[:6]}


def test_what_has_no_meaning_is_refused():
    dblock = DataBlock(MusicBlock(tokenizer="remi"))
    dblock.item_tfms.items = [each for each in dblock.item_tfms if not isinstance(each, TokenizeScore)]
    with pytest.raises(ValueError, match="no ids without TokenizeScore"):
        dblock.dataloaders(BAND)
    early = RandomTempo()
    early.order = 1
    with pytest.raises(ValueError, match="needs a tokenizer before it"):
        loaders(MusicBlock(tokenizer="remi"), items=BAND, item_tfms=early)


def test_an_option_of_dataloaders_adds_its_transform():
    late = loaders(MusicBlock(tokenizer="remi"), items=BAND, options={"tempo_shifts": (2, 2)})
    assert same_batches(late.train, loaders(MusicBlock(tokenizer="remi", tempo_shifts=(2, 2)), items=BAND).train)


@pytest.mark.parametrize("read", [read_music, read_scores])
def test_metadata_stays_with_a_piece(read, tmp_path):
    for seed in range(2):
        (tmp_path / f"{seed}.mid").write_bytes(midi(tune(seed)))
    items = read(tmp_path, metadata=pd.DataFrame({"file": ["0.mid", "1.mid"], "by": ["Ann", "Bo"]}), n_workers=0)
    changed = [items[1].transpose(1).trim_to_beat(4), RandomTranspose()(items[1], split_idx=0)]
    changed += [read_music(items, tracks=0)[1], read_scores(items, tracks=0)[1]]
    assert [piece["by"] for piece in changed] == ["Bo"] * 4
