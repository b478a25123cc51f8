"""Promise 4 again: what is held out stays out. Also mixtures."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from fastbunch import DataError, dataset_splitter, mix
from fastbunch.cli import main
from fastbunch.core.data.loading.databunch import validation_loader
from fastbunch.core.data.loading.passes import Pass
from fastbunch.core.data.mixing import mixture_of
from helpers import same_batches


@pytest.fixture
def marked(case, source, tmp_path):
    """A folder with the same items in each of three splits, and in one whose name only looks like a split's."""
    for name in ("train", "dev", "test", "latest"):
        for picture in shutil.copytree(source, tmp_path / "test_root" / name).rglob("*.png"):
            picture.write_bytes(picture.read_bytes() + name.encode())  # The very same file would be dropped as a copy
    return tmp_path / "test_root"


def bunch(case, source, **options):
    return case.bunch_type.from_source(source, bs=4, device="cpu", **case.block_options, **options)


def as_marked(case, source, **options):
    """The splits of `marked` are copies of one another, so only this leaves anything to train on."""
    return bunch(case, source, group_similar=False, **options)


def folders(dataset):
    return Counter(item.source.split("test_root/")[1].split("/")[0] for item in dataset.items)


def test_the_datas_own_splits_hold(case, marked, capsys):
    n, items = case.n_items, case.read(marked)
    dls = as_marked(case, items)
    assert (folders(dls.train_ds), folders(dls.valid_ds)) == ({"train": n, "latest": n}, {"dev": n})
    assert f"validation: {n} of 'val'; left out: {n} of 'test'" in capsys.readouterr().err
    assert len(items.split("test")) == n and dataset_splitter(group_similar=False)(items)[1] == list(range(n))
    assert folders(as_marked(case, items, valid="test").valid_ds) == {"test": n}
    assert set(folders(bunch(case, items, pool_splits=True).train_ds)) == {"train", "dev", "test", "latest"}
    assert not (case.read(marked / "test").splits != "").any()


def test_a_second_source_validates_as_a_split_does(case, marked):
    second, own = (
        as_marked(case, marked / "train", valid=marked / "dev"),
        as_marked(case, [marked / "train", marked / "dev"]),
    )
    assert same_batches(second.valid, own.valid) and same_batches(second.train, own.train)


def test_only_the_very_list_that_trains_may_validate_too(case, source):
    items = case.read(source)
    with pytest.warns(UserWarning, match="the list that is trained on"):
        dls = bunch(case, items, valid=items)
    assert len(dls.train_ds) == len(dls.valid_ds) == len(items)
    with pytest.raises(DataError, match="Nothing is left to train on"):
        bunch(case, source, valid=source)


def test_groups_stay_on_one_side(case, source):
    items = case.read(source)
    group = {item.source: number * 4 // len(items) for number, item in enumerate(items)}
    dls = bunch(case, items, groups=lambda item: group[item.source], valid_pct=0.25)
    train, valid = ({group[item.source] for item in dataset.items} for dataset in (dls.train_ds, dls.valid_ds))
    assert train and valid and not train & valid


def test_check_train_and_evaluate_tell_of_the_splits(case, commands, marked, capsys):
    assert main(["check", case.name, str(marked), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["splits"]["test"] == case.n_items and sum(map(len, facts["across_splits"])) == 4 * case.n_items

    flags = ["--out", "run", "--steps", "2", "--accumulate", "2", "--bs", "4", "--no-group-similar", *case.train_flags]
    assert main(["train", case.name, str(marked), *flags]) == 0
    assert f"test split's {case.n_items} items are not scored" in capsys.readouterr().out
    assert main(["evaluate", "run/model.pkl", str(marked), "--json"]) == 0
    scores, last = json.loads(capsys.readouterr().out), np.genfromtxt("run/metrics.csv", delimiter=",", names=True)
    assert (scores["split"], scores["items"]) == ("test", case.n_items)
    assert scores["loss"] == pytest.approx(float(last["valid_loss"]), rel=1e-3)


@pytest.fixture
def mixed(case, source):
    items = case.read(source)
    return mix([items[:-8], items[-8:]], weights=[0.25, 0.75], names=["large", "small"])


def alternating(items):
    return [n for n in range(len(items)) if n % 4], list(range(0, len(items), 4))


def test_a_mixture_is_drawn_in_its_shares_and_is_a_pure_plan(case, mixed):
    declared = {"get_items": None, "splitter": alternating}
    train, totals = case.loaders(mixed, declared=declared).train, np.zeros(2)
    for epoch in range(60):
        planned = train.batcher.plan(Pass(epoch=epoch, training=True, shuffle=True, global_bs=4))
        components = mixture_of(train.items).components[planned.drawn]
        totals += np.bincount(components, train.item_sizes(planned.packs[0]), 2)
    assert totals / totals.sum() == pytest.approx([0.25, 0.75], abs=0.01)

    train.set_epoch(3)
    numbers, whole = np.array(train.get_idxs()).reshape(-1, 4), list(train)
    train.set_epoch(3, 1)
    assert same_batches(train, whole[1:])
    second = case.loaders(mixed, declared=declared, bs=2, rank=1, world_size=2).train
    second.set_epoch(3)
    assert second.get_idxs() == numbers[:, 1::2].ravel().tolist()


def test_validation_reports_each_list_of_a_mixture(case, mixed):
    learn = case.learner(case.loaders(mixed, declared={"get_items": None, "splitter": alternating}))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    figures = dict(zip(learn.recorder.metric_names[1:], learn.final_record, strict=False))
    with learn.no_bar():
        alone = learn.validate(dl=validation_loader(learn.dls, mixed[-8::4]))[0]
    assert figures["loss_small"] == pytest.approx(alone, rel=1e-4)
    assert (figures["loss_large"] - figures["valid_loss"]) * (figures["loss_small"] - figures["valid_loss"]) < 0
