"""However a split is declared, nothing that is held out is trained on, nor any copy of it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastai.data.block import DataBlock
from fastai.data.transforms import ColReader, IndexSplitter, RandomSplitter

from fastbunch import DataError, dataset_splitter
from fastbunch.core.data.groups import similar_sets
from fastbunch.strokes import StrokeBlock, demo_words
from fastbunch.text import MaskedTextBlock, MaskedTextDataBunch, read_text


def text(number, edit=0):
    words = [f"w{word}" for word in np.random.default_rng(number).integers(10**6, size=40)]
    return " ".join([f"text{number}", *words, f"edit{edit}"])


def loaders(source, splitter, get_x=None, **options):
    return DataBlock(MaskedTextBlock(vocab_size=261), get_x=get_x, splitter=splitter).dataloaders(source, **options)


def names(dataset):
    return [sample[0].text.split()[0] for sample in dataset]


@pytest.fixture
def marked():
    return pd.DataFrame({"text": map(text, range(60)), "split": ["train"] * 40 + ["dev"] * 10 + ["test"] * 10})


@pytest.mark.parametrize("as_frame", [False, True])
def test_what_the_data_holds_out_is_not_trained_on(marked, as_frame):
    source, get_x = (marked, ColReader("text")) if as_frame else (read_text(marked), None)
    with pytest.warns(UserWarning, match="marks as 'test' or 'val'"):
        dls = loaders(source, RandomSplitter(seed=0), get_x)
    assert 25 < len(dls.train_ds) and set(names(dls.train_ds)) <= {f"text{number}" for number in range(40)}
    assert len(loaders(source, RandomSplitter(seed=0), get_x, pool_splits=True).train_ds) == 48
    own = loaders(source, dataset_splitter(), get_x)
    assert (len(own.train_ds), names(own.valid_ds)) == (40, [f"text{number}" for number in range(40, 50)])


def test_copies_of_held_out_items_leave_training_unless_the_split_is_official(marked):
    marked.loc[[3, 4], "text"] = text(45), text(55, edit=1)
    with pytest.warns(UserWarning, match="2 of 40 training items are copies"):
        dls = MaskedTextDataBunch.from_source(marked, vocab_size=261)
    assert len(dls.train_ds) == 38 and not {"text45", "text55"} & set(names(dls.train_ds))
    assert len(MaskedTextDataBunch.from_source(marked, vocab_size=261, group_similar=False).train_ds) == 40


def test_a_few_relatives_are_left_out_and_many_are_an_error():
    items = read_text([text(number, edit) for number in range(60) for edit in range(3)])
    with pytest.warns(UserWarning, match="4 of 178 training items"):
        dls = loaders(items, IndexSplitter([0, 3]))
    assert len(dls.train_ds) == 174 and not set(names(dls.train_ds)) & set(names(dls.valid_ds))
    with pytest.raises(DataError, match=r"dataset_splitter\(\)"):
        loaders(items, RandomSplitter(seed=0))
    assert len(loaders(items, RandomSplitter(seed=0), group_similar=False).train_ds) == 144


def test_frames_and_paths_get_the_split_of_from_source(tmp_path):
    frame = pd.DataFrame({"text": [text(number, edit) for number in range(20) for edit in range(3)]})
    paths = [tmp_path / f"{number:02}.txt" for number in range(60)]
    for path, content in zip(paths, frame.text, strict=True):
        path.write_text(content)
    expected = MaskedTextDataBunch.from_source(frame, vocab_size=261)
    assert len(expected.valid_ds) == 6 and not set(names(expected.train_ds)) & set(names(expected.valid_ds))
    for source, get_x in ((frame, ColReader("text")), (paths, None)):
        assert names(loaders(source, dataset_splitter(), get_x).valid_ds) == names(expected.valid_ds)


def test_the_splitter_alone_takes_frames_and_paths():
    paths = [Path("data", side, f"{number}.jpg") for side in ("train", "valid", "test") for number in range(2)]
    assert dataset_splitter()(paths) == ([0, 1], [2, 3])
    frame = pd.DataFrame({"x": range(40), "author": np.arange(40) // 4})
    train, valid = dataset_splitter(groups="author", valid_pct=0.2)(frame)
    assert len(valid) == 8 and not set(frame.author[train]) & set(frame.author[valid])


def test_chains_and_patterns_do_not_swallow_a_list():
    words = [f"w{word}" for word in range(3000)]
    chain = [" ".join(words[start : start + 60]) for start in range(0, 2000, 10)]
    pattern = [f"order {n} of the year {n + 1} was sent by post to the usual address in town" for n in range(100)]
    for texts in (chain, chain + [text(number) for number in range(300)], pattern):
        assert np.unique(similar_sets(read_text(texts)), return_counts=True)[1].max() <= 10


def test_a_writer_is_never_on_both_sides():
    items = demo_words(60, n_writers=6)
    with pytest.raises(DataError, match=r"dataset_splitter\(\)"):
        DataBlock(StrokeBlock(), splitter=RandomSplitter(seed=0)).dataloaders(items)
    dblock = DataBlock(StrokeBlock(), splitter=IndexSplitter([0]))
    with pytest.warns(UserWarning, match="relatives of held-out ones, and are not trained on"):
        assert items[0].writer not in dblock.dataloaders(items).train_ds.items.writers
    assert items[0].writer in dblock.dataloaders(items, groups=False).train_ds.items.writers
