"""Promise 4: validation is honest."""

import shutil

import pytest
import torch

from helpers import same_batches


@pytest.mark.parametrize("options", [{"val_bs": 1}, {"val_bs": 4}, {"val_bs": 50}, {"val_shuffle": True}], ids=str)
def test_everything_is_scored_once_unaugmented_and_in_item_order(case, source, options):
    dls = case.loaders(source, **options)
    targets = case.learner(dls).get_preds(dl=dls.valid)[1]
    assert torch.allclose(case.scored_targets(targets), case.expected_targets(dls, dls.valid_ds.items))


def test_figures_do_not_depend_on_the_batch_size(learn):
    learn.fit(1)
    figures = [list(learn.validate(dl=learn.dls.valid.new(bs=bs))) for bs in (1, 4, 5, 64)]
    for other in figures[1:]:
        assert other == pytest.approx(figures[0], rel=1e-4)


def test_validation_is_the_same_in_every_epoch(learn):
    before = list(learn.dls.valid)
    learn.fit(2)
    assert same_batches(learn.dls.valid, before)


def test_validation_items_do_not_shape_the_block(case, source, dls):
    training = dls.train_ds.items
    without = case.loaders(training, declared={"get_items": None, "splitter": lambda items: (range(len(items)), [])})
    assert case.fitted(without) == case.fitted(dls)
    assert same_batches(without.train, dls.train)


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_stay_on_one_side(case, source, seed):
    copy = shutil.copytree(source, source.with_name("copy"))
    dls = case.bunch_type.from_source([source, copy], bs=2, valid_pct=0.3, seed=seed, **case.block_options)
    train, valid = (
        {item.source.replace(str(copy), str(source)) for item in ds.items} for ds in (dls.train_ds, dls.valid_ds)
    )
    assert valid and not train & valid and len(dls.valid_ds) == 2 * len(valid)
