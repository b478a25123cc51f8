"""Promise 1: it is ordinary fastai."""

import math
import pickle
import pickletools
import shutil
import zipfile

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import DataLoaders
from fastai.interpret import Interpretation
from fastai.learner import Learner, load_learner
from fastai.torch_core import set_seed


@pytest.fixture(params=["own", "stock"])
def any_learner(request, case, dls):
    learn = case.learner(dls) if request.param == "own" else case.stock_learner(dls)
    with learn.no_bar(), learn.no_logging():
        yield learn


def drawn_axes():
    return [ax for ax in plt.gcf().axes if ax.has_data()]


def test_datablock_summary(case, source, capsys):
    case.datablock().summary(source, bs=2)
    assert "Collating items in a batch" in capsys.readouterr().out


def test_a_batch_is_a_flat_tuple_of_tensors(dls):
    batch = dls.one_batch()
    assert type(batch) is tuple and 0 < dls.n_inp < len(batch)
    assert all(isinstance(part, torch.Tensor) and len(part) == 4 for part in batch)
    assert dls.train.is_fast and dls.valid.is_fast


def test_len_counts_the_batches(dls):
    for loader in dls.loaders:
        assert len(loader) == sum(1 for _ in loader) > 0


@pytest.mark.parametrize("unique", [False, True])
def test_show_batch(dls, unique):
    dls.show_batch(max_n=3, unique=unique)
    assert len(drawn_axes()) >= 3


def test_show_batch_takes_a_grid(dls):
    dls.show_batch(nrows=2, ncols=2)
    assert [ax.get_subplotspec().get_geometry()[:2] for ax in drawn_axes()] == [(2, 2)] * 4


def test_show_results(any_learner):
    learn = any_learner
    learn.show_results(max_n=2)
    assert len(drawn_axes()) >= 2


def test_learner_summary(learn):
    assert "Total params" in learn.summary()


def test_fit_lowers_the_validation_loss(learn):
    before = learn.validate()
    learn.fit_one_cycle(2, cbs=SaveModelCallback(with_opt=True))
    after = learn.validate()
    assert after[0] < before[0] and all(math.isfinite(value) for value in after)


def test_lr_find_leaves_no_trace(learn):
    weights = {name: value.clone() for name, value in learn.model.state_dict().items()}
    assert learn.lr_find(num_it=20, show_plot=False).valley > 0
    assert all(torch.equal(value, weights[name]) for name, value in learn.model.state_dict().items())
    assert learn.dls.train.epoch == 0


def test_a_stock_learner_and_a_plain_loop_work(learn):
    stock = Learner(learn.dls, learn.model, loss_func=learn.loss_func)
    with stock.no_bar(), stock.no_logging():
        stock.fit(1)
    assert math.isfinite(stock.final_record[0])
    batch, n_inp = next(iter(learn.dls.train)), learn.dls.n_inp
    assert learn.loss_func(learn.model(*batch[:n_inp]), *batch[n_inp:]).requires_grad


def test_get_preds_takes_every_option(any_learner):
    learn = any_learner
    inputs, predictions, targets, decoded, losses = learn.get_preds(with_input=True, with_decoded=True, with_loss=True)
    first = [each[0] if isinstance(each, tuple) else each for each in (inputs, predictions, targets, decoded, losses)]
    assert all(isinstance(each, torch.Tensor) and len(each) == len(losses) for each in first)


def test_test_dl_keeps_item_order(case, any_learner):
    learn = any_learner
    items = learn.dls.train_ds.items[[5, 0, 9, 2, 7]]
    for given in (items, list(items)):
        _, targets = learn.get_preds(dl=learn.dls.test_dl(given, bs=2))
        assert torch.allclose(case.scored_targets(targets), case.expected_targets(learn.dls, items))


def test_predict(any_learner):
    learn = any_learner
    item = learn.dls.valid_ds.items[1]
    decoded, _, probabilities = learn.predict(item)
    assert decoded is not None and torch.equal(probabilities, learn.predict(item)[2])


def test_a_new_learner_repeats_the_run(case, dls):
    losses = []
    for _ in range(2):
        set_seed(0)
        learn = case.learner(dls)
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
        losses.append(learn.recorder.losses)
    assert losses[0] == losses[1]


def test_interpretation_draws_or_says_why_not(any_learner):
    learn = any_learner
    interpretation = Interpretation.from_learner(learn)
    if learn.dls.valid.rows_are_items:
        interpretation.plot_top_losses(2)
        assert len(drawn_axes()) >= 2
        _, indices, items = interpretation.top_losses(2, items=True)
        assert [item.source for item in items] == [learn.dls.valid_ds.items[i].source for i in indices.tolist()]
    else:
        with pytest.raises(TypeError, match="needs a row for each item"):
            interpretation.top_losses(2, items=True)
        with pytest.raises(TypeError, match="needs a row for each item"):
            interpretation.plot_top_losses(2)


def test_an_export_works_in_a_new_process_without_data_or_cache(case, source, learn, cache, tmp_path, new_process):
    learn.fit(1)
    learn.export("model.pkl")
    with zipfile.ZipFile("model.pkl") as archive:
        named = {
            name for opcode, name, _ in pickletools.genops(archive.read("archive/data.pkl")) if opcode.name == "GLOBAL"
        }
    assert {name for name in named if name.startswith("fastbunch")} == {"fastbunch stored_part"}
    item = learn.dls.valid_ds.items[0]
    (tmp_path / "item.pkl").write_bytes(pickle.dumps(item))
    expected = repr((case.use(learn), learn.predict(item)[1].tolist()))
    shutil.rmtree(source)
    shutil.rmtree(cache)

    script = f"""
import pickle, sys, torch
assert "fastbunch" not in sys.modules
torch.set_num_threads(1)
from fastai.learner import load_learner
learn = load_learner("model.pkl")
from {case.name}.case import CASE
with learn.no_bar():
    print(repr((CASE().use(learn), learn.predict(pickle.load(open("item.pkl", "rb")))[1].tolist())))
"""
    assert new_process(script).strip().splitlines()[-1] == expected


def test_a_stock_learner_exports(case, dls):
    learn, item = case.stock_learner(dls), dls.valid_ds.items[0]
    learn.export("stock.pkl")
    assert torch.equal(load_learner("stock.pkl").predict(item)[2], learn.predict(item)[2])


def test_an_export_does_not_grow_with_the_data(case, tmp_path):
    sizes = []
    for n_items in (case.n_items, 12 * case.n_items):
        folder = tmp_path / str(n_items)
        folder.mkdir()
        case.write(folder, n_items)
        dls = case.loaders(folder)
        dls.one_batch()
        sizes.append(len(pickle.dumps(dls.new_empty())))
        assert str(folder).encode() not in pickle.dumps(dls.new_empty())
    assert abs(sizes[1] - sizes[0]) < 200


def test_a_learner_goes_on_after_an_export(learn):
    learn.fit(1)
    learn.export("model.pkl")
    learn.fit(1)
    loaded = load_learner("model.pkl")
    loaded.dls = learn.dls
    loaded.fit(1)
    assert math.isfinite(loaded.final_record[1])


def test_a_databunch_is_dataloaders(case, source):
    dls = case.bunch_type.from_source(source, bs=4, valid_pct=0.25, **case.block_options)
    assert isinstance(dls, DataLoaders) and isinstance(dls.new_empty(), case.bunch_type)
    assert len(dls.train_ds) + len(dls.valid_ds) == case.n_items and 0 < len(dls.valid_ds) < len(dls.train_ds)


def test_training_without_validation(case, source):
    dls = case.bunch_type.from_source(case.read(source), bs=4, valid_pct=0, **case.block_options)
    learn = case.learner(dls)
    with learn.no_bar():
        learn.fit(1)
    assert len(dls.train_ds) == case.n_items and learn.final_record[1] is None
    assert learn.predict(dls.train_ds.items[0])[0] is not None
