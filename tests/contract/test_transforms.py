"""A block is its transforms: they are what runs, and a user can remove, replace and subclass them."""

import copy

import fastai.callback.data  # noqa: F401 (adds `weighted_dataloaders` and `partial_dataloaders`)
import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.transforms import EndSplitter
from fastai.torch_core import TensorMask
from fastcore.basics import noop
from fasttransform import Transform

from fastbunch import PackTransform, dataset_splitter
from fastbunch.core.data.loading.transforms import BlockTransform
from helpers import same_batches

LOADING = {"bs": 4, "device": "cpu"}


def own_transforms(case):
    block = case.block_type(**case.block_options)
    return [each for each in [*block.item_tfms, *block.batch_tfms] if isinstance(each, BlockTransform)]


def running(dls):
    return [*dls.train.after_item.fs, *dls.train.after_batch.fs]


def as_subclass(transform, **methods):
    mine = copy.copy(transform)
    namespace = type(Transform).__prepare__("Mine", ())
    for name, method in methods.items():
        namespace[name] = method
    mine.__class__ = type(Transform)("Mine", (type(transform),), namespace)
    return mine


def test_summary_shows_each_transform(case, source, capsys):
    case.datablock().summary(source, bs=2)
    printed = capsys.readouterr().out
    assert own_transforms(case) and all(f"applying {each.name} gives" in printed for each in own_transforms(case))


def test_items_that_are_transformed_one_by_one_give_the_same_batch(dls):
    loader = dls.valid.new(dls.valid_ds.items[[1]])
    assert same_batches([loader.after_batch(loader.do_batch([loader.do_item(0)]))], [loader.one_batch()])


@pytest.mark.parametrize("given_in", ["item_tfms", "batch_tfms"])
def test_a_subclass_takes_the_place_of_the_blocks_own(case, source, dls, given_in):
    for own in own_transforms(case):
        replaced = case.loaders(source, declared={given_in: as_subclass(own)})
        assert [type(each).__name__ for each in running(replaced) if isinstance(each, type(own))] == ["Mine"]
        assert replaced.train.is_fast and same_batches(replaced.valid, dls.valid)
        dls.train.set_epoch(0)
        assert same_batches(replaced.train, dls.train)


def test_a_subclass_with_its_own_encodes_sees_each_item(case, source, dls):
    for own in (each for each in own_transforms(case) if isinstance(each, PackTransform)):
        seen = []

        def encodes(self, value: object):
            seen.append(value)  # noqa: B023
            return PackTransform.encodes(self, value)

        replaced = case.loaders(source, declared={"item_tfms": as_subclass(own, encodes=encodes)}, drop_last=False)
        seen.clear()
        assert len(list(replaced.train)) and len(seen) == len(replaced.train_ds)
        assert [part.shape for part in replaced.valid.one_batch()] == [part.shape for part in dls.valid.one_batch()]


def test_an_augmentation_can_be_removed(case, source, dls):
    for own in (each for each in own_transforms(case) if each.split_idx == 0):
        dblock = case.datablock()
        for transforms in (dblock.item_tfms, dblock.batch_tfms):
            transforms.items = [each for each in transforms if type(each) is not type(own)]
        without = dblock.dataloaders(source, **LOADING)
        dls.train.set_epoch(0)
        assert not any(isinstance(each, type(own)) for each in running(without))
        assert same_batches(without.valid, dls.valid) and not same_batches(without.train, dls.train)


def test_a_change_in_place_is_noticed(case, source):
    def change_in_place(item):
        changed = vars(case.change(item))
        vars(item).clear()
        vars(item).update(changed)
        return item

    in_place, copied = (case.loaders(source, declared={"item_tfms": each}) for each in (change_in_place, case.change))
    assert same_batches(in_place.valid, copied.valid)


def test_changed_and_unchanged_items_keep_their_order(case, source, dls):
    chosen = {item.source for item in dls.valid_ds.items[1::3]}

    def change_some(item):
        return case.change(item) if item.source in chosen else item

    changed = case.loaders(source, declared={"item_tfms": change_some})
    expected = case.expected_targets(changed, [change_some(item) for item in dls.valid_ds.items])
    assert torch.allclose(case.scored_targets(case.learner(changed).get_preds()[1]), expected)


@pytest.mark.parametrize("given_in", ["item_tfms", "batch_tfms"])
def test_a_transform_that_applies_to_nothing_is_refused(case, source, given_in):
    class InvertMask(Transform):
        def encodes(self, mask: TensorMask):
            return 1 - mask

    with pytest.raises(TypeError, match="InvertMask would do nothing"):
        case.loaders(source, declared={given_in: InvertMask()})


def test_datasets_keep_the_blocks_options(case, source, dls):
    by_hand = case.datablock().datasets(source).dataloaders(**LOADING)
    assert same_batches(by_hand.train, dls.train) and same_batches(by_hand.valid, dls.valid)


def test_from_source_is_a_declared_datablock(case, source):
    shortcut = case.bunch_type.from_source(source, valid_pct=0.25, **case.block_options, **LOADING)
    declared = case.loaders(source, declared={"splitter": dataset_splitter(valid_pct=0.25)})
    assert same_batches(shortcut.train, declared.train) and same_batches(shortcut.valid, declared.valid)
    assert list(shortcut.splits) == list(declared.splits)


def numbered(case, source):
    """A DataBlock whose target is the number of each item."""
    number_of = {item.source: number for number, item in enumerate(case.read(source))}
    return case.datablock(RegressionBlock, get_y=lambda item: number_of[item.source])


def test_weighted_dataloaders_draw_by_weight(case, source):
    weights = np.isin(np.arange(case.n_items), [2, 5])
    dls = numbered(case, source).weighted_dataloaders(source, wgts=weights, **LOADING)
    assert {int(number) for batch in dls.train for number in batch[-1]} == {2, 5}
    assert sum(len(batch[-1]) for batch in dls.valid) == len(dls.valid_ds)
    assert case.datablock().weighted_dataloaders(source, wgts=weights, **LOADING).one_batch()


def test_partial_dataloaders_draw_other_items_each_epoch(case, source):
    dls = numbered(case, source).datasets(source).partial_dataloaders(8, **LOADING)
    first, second = ({int(number) for batch in dls.train for number in batch[-1]} for _ in range(2))
    assert len(first) == len(second) == 8 and first != second


def test_a_block_can_follow_one_of_fastais(case, source):
    items = case.read(source)
    number_of = {item.source: number for number, item in enumerate(items)}
    first = numbered(case, source).dataloaders(source, **LOADING)
    blocks = RegressionBlock, case.block_type(**case.block_options), CategoryBlock
    getters = [lambda item: number_of[item.source], noop, lambda item: "x"]
    second = DataBlock(blocks, getters=getters, splitter=EndSplitter(0.25)).dataloaders(items, **LOADING)
    assert second.n_inp == first.n_inp + 1
    assert same_batches([(*batch[1:-1], batch[0]) for batch in second.valid], first.valid)
    second.show_batch(max_n=2)


def test_a_block_can_be_the_target(case, source):
    items, blocks = case.read(source), (RegressionBlock, case.block_type(**case.block_options))
    number_of = {item.source: number for number, item in enumerate(items)}
    dblock = DataBlock(blocks, get_x=lambda item: number_of[item.source], splitter=EndSplitter(0.25))
    if not case.can_be_a_target:
        with pytest.raises(ValueError, match="cannot be the target"):
            dblock.dataloaders(items, **LOADING)
        return
    dls = dblock.dataloaders(items, **LOADING)
    batch = dls.valid.one_batch()
    assert dls.n_inp == 1 < len(batch) and len(dls.test_dl(items[:2]).one_batch()) == 1
    for number, (_, decoded) in zip(batch[0].long().tolist(), dls.valid.decode_batch(batch), strict=True):
        alone = dls.test_dl(items[[number]], with_labels=True)
        assert decoded == alone.decode_batch(alone.one_batch())[0][1]
    dls.show_batch(max_n=2)
