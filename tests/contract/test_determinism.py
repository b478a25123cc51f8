"""Promise 3: same seed, same batches. Also the loader's share of resuming and of ranks."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner

from helpers import same_batches


class KeepBatches(Callback):
    def __init__(self):
        self.kept = []

    def before_train(self):
        self.kept.append([])

    def before_batch(self):
        if self.training:
            self.kept[-1].append(self.xb + self.yb)


def test_the_seed_decides_the_batches(case, source):
    assert same_batches(case.loaders(source, seed=5).train, case.loaders(source, seed=5).train)
    assert not same_batches(case.loaders(source, seed=5).train, case.loaders(source, seed=6).train)


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize("with_random_transform", [False, True])
def test_workers_change_nothing(case, source, num_workers, with_random_transform):
    def sometimes(item):
        return case.change(item) if random.random() + np.random.rand() + torch.rand(1) > 1.5 else item

    declared = {"item_tfms": sometimes} if with_random_transform else {}
    alone, helped = (case.loaders(source, declared=declared, num_workers=n) for n in (0, num_workers))
    for _ in range(2):
        assert same_batches(alone.train, helped.train)
    assert same_batches(alone.valid, helped.valid)


def test_a_loader_survives_pickling_as_for_a_spawned_worker(dls):
    assert same_batches(pickle.loads(pickle.dumps(dls.train)), dls.train)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_global_generators_are_left_alone(case, source, num_workers):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    dls = case.loaders(source, num_workers=num_workers)
    before = states()
    list(dls.train)
    assert states() == before


def test_epochs_differ_in_a_plain_loop_and_looking_changes_nothing(case, source, dls):
    dls.one_batch(), dls.show_batch(), len(dls.train)
    first, second = list(dls.train), list(dls.train)
    assert same_batches(first, case.loaders(source).train) and not same_batches(first, second)


@pytest.mark.parametrize("stock", [False, True])
def test_epochs_count_on_across_fits(case, source, learn, stock):
    learn = Learner(learn.dls, learn.model, loss_func=learn.loss_func) if stock else learn
    keep = KeepBatches()
    learn.fit(2, cbs=keep)
    learn.get_preds(ds_idx=0, act=lambda predictions: predictions)
    learn.fit(1, cbs=keep)
    reference = case.loaders(source).train
    assert len(keep.kept) == 3 and all(same_batches(epoch, reference) for epoch in keep.kept)


def test_start_epoch_sees_that_epochs_batches(case, source, learn):
    keep, reference = KeepBatches(), case.loaders(source).train
    learn.fit(3, start_epoch=2, cbs=keep)
    reference.set_epoch(2)
    assert same_batches(keep.kept[0], reference)


def test_kept_batches_are_never_overwritten(dls):
    kept = [(batch, [part.clone() for part in batch]) for _ in range(2) for batch in dls.train]
    assert same_batches(*zip(*kept, strict=True))


def test_writing_into_a_batch_harms_nothing(case, source, dls):
    for batch in dls.valid:
        targets = [part.clone() for part in batch[dls.n_inp :]]
        for part in batch[: dls.n_inp]:
            part.zero_()
        assert same_batches([targets], [batch[dls.n_inp :]])
    assert same_batches(dls.valid, case.loaders(source).valid)


def test_an_epoch_can_start_at_any_step(dls):
    dls.train.set_epoch(3)
    whole, following = list(dls.train), list(dls.train)
    for step in range(len(whole)):
        dls.train.set_epoch(3, step)
        assert same_batches(dls.train, whole[step:])
    assert same_batches(dls.train, following)


def test_ranks_share_out_the_rows_of_one_process(case, source, dls):
    ranks = [case.loaders(source, bs=2, rank=rank, world_size=2) for rank in range(2)]
    whole = np.array(dls.train.get_idxs()).reshape(-1, 4)
    for rank, loaders in enumerate(ranks):
        assert len(loaders.train) == len(dls.train)
        assert loaders.train.get_idxs() == whole[:, rank::2].ravel().tolist()
        assert same_batches(loaders.valid, case.loaders(source, bs=2).valid)


def test_a_loader_goes_on_from_its_state(case, source, dls):
    list(dls.train)
    batches, states = [], []
    for batch in dls.train:
        batches.append(batch)
        states.append(dls.train.state_dict())
    following, other = list(dls.train), case.loaders(source).train
    for number, state in enumerate(states[:-1]):
        other.load_state_dict(state)
        assert same_batches(other, batches[number + 1 :])
    other.load_state_dict(states[-1])
    assert not list(other) and same_batches(other, following)  # As in torchdata, the last batch leaves an empty rest


def test_a_state_is_plain_data_and_serves_any_workers_and_ranks(case, source, dls):
    batches = iter(dls.train)
    next(batches)
    state = json.loads(json.dumps(dls.train.state_dict()))
    rest = list(batches)
    assert dls.train.state_dict() == state | {"epoch": 1, "step": 0}
    with_workers = dls.train.new(num_workers=2)
    with_workers.load_state_dict(state)
    assert with_workers.state_dict() == state and same_batches(with_workers, rest)
    resumed, whole = (dls.train.new(bs=2, rank=1, world_size=2) for _ in range(2))
    resumed.load_state_dict(state)
    whole.set_epoch(0)
    assert same_batches(resumed, list(whole)[1:])


def test_the_state_of_other_data_is_refused(case, source, dls, tmp_path):
    (tmp_path / "other").mkdir()
    case.write(tmp_path / "other", case.n_items + 6)
    for other, fault in [
        (case.loaders(tmp_path / "other"), "the data set"),
        (case.loaders(source, seed=1), "seed is 1 instead of 0"),
        (case.loaders(source, bs=2), "batch size is 2 instead of 4"),
    ]:
        with pytest.raises(ValueError, match=fault):
            other.train.load_state_dict(dls.train.state_dict())
