import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.transforms import ColReader, EndSplitter, RegexLabeller, get_files, parent_label
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Learner, load_learner
from hypothesis import given
from hypothesis import strategies as st

from fastbunch import StreamPlan
from fastbunch.music import (
    MusicBlock,
    MusicDataBunch,
    MusicItem,
    MusicPreloader,
    MusicVocab,
    RandomTranspose,
    batch_position_tfm,
    music_learner,
    read_music,
)
from helpers import same_batches
from music.earlier_runs import Late
from music.making import item, midi, pieces, tune

ITEMS = read_music(pieces(12))


def bunch(items=ITEMS, **options):
    return MusicDataBunch.from_source(
        items, **{"bs": 3, "bptt": 16, "splitter": EndSplitter(0.25), "device": "cpu", **options}
    )


def training_loader(items, bs, shuffle=False, **options):
    return MusicDataBunch.from_source(items, bs=bs, shuffle=shuffle, valid_pct=0, device="cpu", **options).train


def rows_of(loader):
    """Each tensor of an epoch, with its batches side by side."""
    return [torch.cat(parts, 1).numpy() for parts in zip(*loader, strict=True)]


def shifts_seen(pitches, epochs=60, **options):
    piece = MusicItem.from_npenc([[pitch, 4] for pitch in pitches])
    loader = training_loader(read_music([piece] * 10), bs=1, bptt=10 * len(piece), **options)
    moved = np.concatenate([ids.view(10, -1) - piece.to_tensor() for _ in range(epochs) for ids, _, _ in loader])
    assert (moved[:, 2::2] == moved[:, 2:3]).all() and not moved[:, 1::2].any()
    return moved[:, 2]


def test_defaults_are_musicautobots():
    assert [(part.shape, part.dtype) for part in MusicDataBunch.from_source(ITEMS).one_batch()] == [
        ((64, 70), torch.int64)
    ] * 3


@given(st.integers(1, 7), st.integers(1, 200), st.integers(0, 4), st.booleans(), st.integers(1, 12))
def test_training_rows_follow_the_ring(bs, bptt, y_offset, backwards, count):
    loader = training_loader(ITEMS[:count], bs, bptt=bptt, y_offset=y_offset, backwards=backwards, transpose_range=None)
    ring = np.concatenate([np.stack([piece.ids, piece.positions]) for piece in ITEMS[:count]], 1)[
        :, :: -1 if backwards else 1
    ]
    total = ring.shape[1]
    at = np.arange(bs)[:, None] * total // bs + np.arange(-(-total // (bs * bptt)) * bptt)
    for actual, expected in zip(rows_of(loader), [*ring[:, at % total], ring[0, (at + y_offset) % total]], strict=True):
        assert np.array_equal(actual, expected)


def test_shuffling_moves_whole_pieces_only():
    loader, orders = training_loader(ITEMS, 1, bptt=1, shuffle=True, transpose_range=None), []
    for _ in range(2):
        ids = rows_of(loader)[0][0]
        orders.append([tuple(part) for part in np.split(ids, np.flatnonzero(ids == 0)[1:])])
        assert sorted(orders[-1]) == sorted(tuple(piece.ids) for piece in ITEMS)
    assert orders[0] != orders[1]


@given(st.integers(1, 5), st.integers(1, 90), st.integers(0, 4), st.booleans())
def test_validation_scores_each_token_once_untransposed(val_bs, bptt, y_offset, backwards):
    dls = bunch(val_bs=val_bs, bptt=bptt, y_offset=y_offset, backwards=backwards, transpose_p=1, transpose_range=(1, 5))
    in_order = np.argsort(dls.valid.get_idxs())
    ids, positions, targets = (torch.cat(parts)[in_order].numpy() for parts in zip(*dls.valid, strict=True))
    tokens = [np.stack([piece.ids, piece.positions])[:, :: -1 if backwards else 1] for piece in dls.valid_ds.items]
    scored = targets != -100
    assert np.array_equal(targets[scored], np.concatenate([each[0, y_offset:] for each in tokens]))
    assert np.array_equal(
        [ids[scored], positions[scored]], np.concatenate([each[:, : each.shape[1] - y_offset] for each in tokens], 1)
    )


def test_the_first_validation_pass_has_val_bs_distinct_rows_that_continue():
    (ids, _, targets), (next_ids, _, _), *_ = bunch(bs=5, val_bs=2).valid
    assert len(ids) == 2 and not torch.equal(ids[0], ids[1]) and torch.equal(targets[:, -1], next_ids[:, 0])


@pytest.mark.parametrize(
    ("pitches", "options", "expected"),
    [
        ([64, 60], {}, range(-6, 6)),
        ([64, 60], {"transpose_range": (-6, 6)}, range(-6, 7)),
        ([64, 60], {"transpose_range": (2, 3), "transpose_p": 1}, [2, 3]),
        ([64, 60], {"transpose_range": None}, [0]),
        ([64, 60], {"transpose_p": 0}, [0]),
        ([106, 22], {}, [-1, 0, 1, 2]),
        ([108, 60], {"transpose_range": (2, 3), "transpose_p": 1}, [0]),
        ([125, 2], {}, [0]),
    ],
)
def test_transposition_has_literal_bounds_and_stays_on_the_piano(pitches, options, expected):
    assert sorted(set(shifts_seen(pitches, **options))) == list(expected)


def test_transposition_is_drawn_for_each_piece_and_epoch():
    shifts = shifts_seen([60], transpose_range=(1, 5), transpose_p=0.3).reshape(60, 10)
    assert (shifts != 0).mean() == pytest.approx(0.3, abs=0.06)
    assert shifts.std(0).min() > 0 and np.median(shifts.std(1)) > 0


def test_ranks_share_one_order_and_one_transposition():
    whole = list(bunch(bs=6, seed=3).train)
    for rank in range(3):
        np.random.seed(rank), torch.manual_seed(rank)
        shard = bunch(bs=2, seed=3, rank=rank, world_size=3).train
        assert same_batches(shard, [[part[rank::3] for part in batch] for batch in whole])


@pytest.mark.parametrize(
    "options",
    [
        {"bptt": 0},
        {"bs": 0},
        {"y_offset": -1},
        {"transpose_range": (5, -6)},
        {"transpose_range": 12},
        {"transpose_p": 2},
        {"valid_pct": 10},
    ],
    ids=str,
)
def test_bad_values_are_refused(options):
    with pytest.raises(ValueError, match="not"):
        MusicDataBunch.from_source(ITEMS, **options)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("encode_position", [False, True])
def test_a_padded_row_decodes_to_its_piece(encode_position, backwards):
    dls = bunch(encode_position=encode_position, backwards=backwards)
    loader = dls.test_dl(ITEMS[:3])
    assert dls.n_inp == 1 + encode_position == len(dls.one_batch()) - 1
    assert [row[0] for row in loader.decode_batch(loader.one_batch())] == list(ITEMS[:3])


def test_a_vocabulary_of_ones_own():
    vocab = MusicVocab(["xxjig", *MusicVocab().itos[::-1]])
    own, standard = bunch(vocab=vocab), bunch()
    declared = DataBlock(MusicBlock(bptt=16, vocab=vocab), splitter=EndSplitter(0.25)).dataloaders(ITEMS, bs=3)
    assert own.vocab == vocab and same_batches(declared.valid, own.valid)
    assert vocab.textify(own.one_batch()[0].flatten()) == standard.vocab.textify(standard.one_batch()[0].flatten())
    assert music_learner(own).generate(n_tokens=20, seed=0).vocab == vocab


def test_a_preloader_subclass_keeps_its_options_in_derived_loaders():
    dls = bunch(preloader_cls=Late, delay=1000)
    for loader in (dls.train, dls.valid, dls.valid.new(bs=1), dls.test_dl(ITEMS[:1])):
        assert isinstance(loader.collator, Late) and loader.one_batch()[1].min() >= 1000


def test_a_preloader_subclass_plans():
    class ShortestFirst(MusicPreloader):
        def plan(self, items, rng):
            return StreamPlan(items.lengths.argsort(), items.lengths, self.global_bs, self.bptt)

    ids = rows_of(training_loader(ITEMS, 1, bptt=1, preloader_cls=ShortestFirst))[0][0]
    assert np.diff(np.flatnonzero(ids == 0), append=len(ids)).tolist() == sorted(ITEMS.lengths)
    with pytest.raises(TypeError, match="from_source makes loaders"):
        MusicPreloader(ITEMS)


def test_dl_tfms_get_the_batch_and_the_vocabulary():
    def hide_notes(batch, vocab):
        ids, *rest = batch
        return ids.masked_fill(torch.from_numpy(vocab.pitch_of)[ids] >= 0, vocab.mask_idx), *rest

    def drop_a_row(batch):
        return [part[1:] for part in batch]

    vocab = MusicVocab(MusicVocab().itos[::-1])
    for loader in bunch(vocab=vocab, dl_tfms=[hide_notes, drop_a_row]).loaders:
        ids = loader.one_batch()[0]
        assert len(ids) == 2 and (ids == vocab.mask_idx).any() and (vocab.pitch_of[ids] < 0).all()


class DictModel(torch.nn.Embedding):
    def forward(self, inputs):
        return super().forward(inputs["x"]) + inputs["pos"][..., None] * 0


@pytest.mark.parametrize("where", ["dl_tfms", "batch_tfms"])
def test_a_model_of_the_original_layout_runs_unchanged(where, tmp_path):
    dls = bunch(**{where: [batch_position_tfm]})
    (inputs, targets), flat = dls.one_batch(), bunch().one_batch()
    assert dls.n_inp == 1 and same_batches([(inputs["x"], inputs["pos"], targets)], [flat])
    learn = music_learner(dls, DictModel(312, 312), path=tmp_path)
    learn.fit(1)
    dls.show_batch(), learn.show_results()
    learn.export()
    learn = load_learner(tmp_path / "export.pkl")
    assert len(learn.predict(ITEMS[0])[0]) == len(ITEMS[0]) and len(learn.generate(n_tokens=10).to_npenc())
    with pytest.raises(ValueError, match="encode_position"):
        bunch(encode_position=False, **{where: [batch_position_tfm]})


def test_hooks_for_single_rows_work_on_padded_rows_and_are_refused_on_a_stream():
    with pytest.raises(TypeError, match="before_batch needs a row for each item"):
        bunch(before_batch=lambda samples: samples)
    with pytest.raises(TypeError, match="get_idxs needs a row for each item"):
        bunch(get_idxs=lambda: [0, 0, 1]).one_batch()
    loader = bunch().test_dl(ITEMS, get_idxs=lambda: [7, 7, 2], before_batch=lambda samples: samples[::-1])
    assert [row[0] for row in loader.decode_batch(loader.one_batch())] == [ITEMS[2], ITEMS[7], ITEMS[7]]


def test_random_transpose_as_an_item_transform():
    for options in ({}, {"transpose_range": None}):
        dls = bunch(item_tfms=RandomTranspose((2, 2), p=1), **options)
        assert same_batches(dls.train, bunch(transpose_range=(2, 2), transpose_p=1).train)


@pytest.fixture
def genres(tmp_path):
    for seed in range(12):
        path = tmp_path / ("high" if seed % 2 else "low") / f"{seed:02}.mid"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(
            midi([(onset, pitch + (15 if seed % 2 else -15), length) for onset, pitch, length in tune(seed)])
        )
    return tmp_path


def test_the_constructors_agree(genres):
    files = sorted(genres.rglob("*.mid"))
    from_paths = DataBlock(
        MusicBlock(bptt=16), get_items=lambda folder: get_files(folder).sorted(), splitter=EndSplitter(0.25)
    )
    options = {"bs": 3, "bptt": 16, "splitter": EndSplitter(0.25)}
    for dls in (
        MusicDataBunch.from_folder(genres, **options),
        MusicDataBunch.from_files(files, **options),
        from_paths.dataloaders(genres, bs=3),
    ):
        assert same_batches(dls.train, bunch(read_music(genres)).train)


def test_an_empty_bunch_takes_saved_weights(tmp_path):
    trained = music_learner(bunch(), path=tmp_path)
    trained.fit(1)
    trained.save("weights")
    fresh = music_learner(MusicDataBunch.empty(bptt=16), path=tmp_path).load("weights")
    assert fresh.generate(seed=1) == trained.generate(seed=1)
    assert fresh.predict(ITEMS[0].to_midi(tmp_path / "a.mid"))[0] == trained.predict(ITEMS[0])[0]


class Classifier(torch.nn.EmbeddingBag):
    def forward(self, ids, positions):
        return super().forward(ids)


@pytest.mark.parametrize("declared", ["parent_label", "regex", "table"])
def test_a_classifier_from_stock_parts(genres, declared):
    files = sorted(genres.rglob("*.mid"), key=lambda path: path.name)
    source, options = {
        "parent_label": (files, {"get_items": read_music, "get_y": parent_label}),
        "regex": (files, {"get_items": read_music, "get_y": RegexLabeller(r"(\w+)/\d+.mid$")}),
        "table": (
            pd.DataFrame({"file": files, "genre": map(parent_label, files)}),
            {"get_x": ColReader("file"), "get_y": ColReader("genre")},
        ),
    }[declared]
    dls = DataBlock((MusicBlock, CategoryBlock), splitter=EndSplitter(0.25), **options).dataloaders(source, bs=3)
    learn = Learner(dls, Classifier(312, 2, padding_idx=1, _weight=torch.zeros(312, 2)))
    learn.fit(8, 0.1)
    assert learn.get_preds()[1].tolist() == [0, 1, 0] and [learn.predict(path)[0] for path in files[:2]] == [
        "low",
        "high",
    ]
    assert ClassificationInterpretation.from_learner(learn).confusion_matrix().tolist() == [[2, 0], [0, 1]]
    assert (dls.vocab[0], list(dls.vocab[1])) == (MusicVocab(), ["high", "low"])
    learn.show_results(shuffle=False)
    assert plt.gcf().axes[0].get_title() == "high (predicted: high)"
    with pytest.raises(ValueError, match="next token"):
        music_learner(dls)


def test_a_second_input_block():
    blocks = (MusicBlock, RegressionBlock, CategoryBlock)
    dls = DataBlock(blocks, getters=[lambda piece: piece, len, lambda piece: "a"]).dataloaders(ITEMS, bs=2)
    assert dls.n_inp == 3 and dls.test_dl(ITEMS[:1]).n_inp == 3
    assert dls.test_dl([item("n60 d4")]).one_batch()[2].tolist() == [4]
