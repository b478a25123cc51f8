"""Promise 2: blocks compose, and the fast path skips nothing."""

import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, RegressionBlock
from fastai.data.transforms import ColReader, ColSplitter, GrandparentSplitter, IndexSplitter, parent_label
from fastai.learner import Learner
from fastai.metrics import accuracy
from fasttransform import ItemTransform, Transform

from helpers import same_batches


@pytest.mark.parametrize("option", ["get_x", "item_tfms"])
def test_a_users_item_code_takes_effect(case, source, dls, option):
    changed = case.loaders(source, declared={option: case.change})
    targets = case.learner(changed).get_preds()[1]
    expected = case.expected_targets(changed, [case.change(item) for item in dls.valid_ds.items])
    assert torch.allclose(case.scored_targets(targets), expected)
    assert not same_batches(changed.train, dls.train)


def test_a_transform_added_later_takes_effect(case, source, dls):
    dls.one_batch()
    dls.add_tfms([Transform(case.change)], "after_item")
    assert same_batches(dls.valid, case.loaders(source, declared={"item_tfms": case.change}).valid)


def test_the_slow_path_gives_the_fast_paths_batches(case, source, dls):
    slow = case.loaders(source, declared={"item_tfms": lambda item: item})
    assert not slow.valid.is_fast and same_batches(slow.valid, dls.valid) and same_batches(slow.train, dls.train)


def test_a_training_transform_leaves_validation_alone(case, source, dls):
    changed = case.loaders(source, declared={"item_tfms": Transform(case.change, split_idx=0)})
    assert same_batches(changed.valid, dls.valid) and not same_batches(changed.train, dls.train)


def test_batch_tfms_take_effect(case, source, dls):
    class Reverse(ItemTransform):
        def encodes(self, batch):
            return [part.flip(0) for part in batch]

    reversed_rows = case.loaders(source, declared={"batch_tfms": Reverse()})
    assert same_batches(reversed_rows.valid, [[part.flip(0) for part in batch] for batch in dls.valid])


def test_the_splitter_takes_effect(case, source):
    dls = case.loaders(source, declared={"splitter": IndexSplitter([7, 3])})
    items = case.read(source)
    assert isinstance(dls.valid_ds.items, case.list_type)
    assert [item.source for item in dls.valid_ds.items] == [items[7].source, items[3].source]


@pytest.mark.parametrize("typo", ["sead", "val_shufle", "num_worker"])
def test_misspelt_options_are_refused(case, source, typo):
    with pytest.raises(TypeError, match=typo):
        case.loaders(source, **{typo: 1})
    with pytest.raises(TypeError, match=typo):
        case.bunch_type.from_source(source, **{typo: 1})
    with pytest.raises(TypeError, match=typo):
        case.block_type(**{typo: 1})
    with pytest.raises(TypeError, match=typo):
        case.learner(case.loaders(source), **{typo: 1})


def test_hooks_that_would_be_skipped_are_refused(case, source):
    with pytest.raises(TypeError, match="shuffle_fn"):
        case.loaders(source, shuffle_fn=sorted)


@pytest.mark.parametrize("block", [CategoryBlock, RegressionBlock])
@pytest.mark.parametrize("slow", [False, True])
def test_labels_stay_with_their_rows(case, source, block, slow):
    number_of = {item.source: number for number, item in enumerate(case.read(source))}
    declared = {"get_y": lambda item: number_of[item.source], "item_tfms": (lambda x: x) if slow else None}
    target = block(vocab=list(number_of.values())) if block is CategoryBlock else block()
    dls = case.datablock(target, **declared).dataloaders(source, bs=4, device="cpu")
    shuffled, seen = dls.valid.new(shuffle=True), []
    for batch in shuffled:
        assert len(batch) == dls.n_inp + 1
        for row, number in zip(shuffled.decode_batch(batch), batch[-1].long().tolist(), strict=True):
            alone = dls.test_dl([case.read(source)[number]])
            assert len(alone.one_batch()) == dls.n_inp
            assert row[0] == alone.decode_batch(alone.one_batch())[0][0]
            seen.append(number)
    assert sorted(seen) == [number_of[item.source] for item in dls.valid_ds.items]


@pytest.mark.parametrize("from_frame", [False, True])
def test_stock_getters_splitters_and_learner_classify(case, tmp_path, from_frame):
    for side, name, n_items in [("train", "x", 5), ("train", "y", 4), ("valid", "x", 2), ("valid", "y", 1)]:
        (tmp_path / side / name).mkdir(parents=True)
        case.write_files(tmp_path / side / name, n_items)
    source, declared = tmp_path, {"get_y": parent_label, "splitter": GrandparentSplitter()}
    if from_frame:
        paths = sorted(path for path in tmp_path.rglob("*") if path.is_file())
        rows = [(path, path.parent.name, path.parts[-3] == "valid") for path in paths]
        source = pd.DataFrame(rows, columns=["file", "name", "is_valid"])
        declared = {
            "get_x": ColReader("file"),
            "get_y": ColReader("name"),
            "splitter": ColSplitter(),
            "get_items": None,
        }
    dls = case.datablock(CategoryBlock, **declared).dataloaders(source, bs=2, device="cpu")

    class Guess(torch.nn.Linear):
        def forward(self, rows, *others):
            return super().forward(rows.flatten(1)[:, :1].float())

    learn = Learner(dls, Guess(1, 2), metrics=accuracy)
    learn.fit(1)
    assert list(names := dls.categorize.vocab) == ["x", "y"] and set(learn.get_preds()[1].tolist()) == {0, 1}
    assert learn.predict(case.read(tmp_path / "valid")[0])[0] in names
