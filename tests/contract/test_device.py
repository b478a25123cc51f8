"""The contract on a second device: the simulated one, or a GPU where there is one."""

import math
import shutil

import pytest
import torch
from fastai.data.block import CategoryBlock
from fastai.learner import load_learner

from fastbunch import BunchLearner, CheckpointCallback, load_pretrained
from simdevice import StepWaits


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.getfixturevalue("sim") if request.param == "sim" else torch.device("cuda", 0)


def learner_on(device, case, source):
    learn = case.learner(case.loaders(source, device=device))
    learn.remove_cb(learn.progress)
    learn.logger = lambda *_: None
    return learn


def devices_of(model):
    return {tensor.device for tensor in (*model.parameters(), *model.buffers())}


def test_validation_gives_what_the_cpu_gives(case, source, learn, device):
    there = learner_on(device, case, source)
    for found, expected in zip(there.dls.valid, learn.dls.valid, strict=True):
        assert {part.device for part in found} == {device}
        torch.testing.assert_close([part.cpu() for part in found], list(expected))
    n_figures = 1 if device.type == "cuda" else None  # Other rounding may tip an untrained model's choices
    assert list(there.validate()[:n_figures]) == pytest.approx(list(learn.validate()[:n_figures]), rel=1e-2)


def test_no_training_step_waits_for_the_device(case, source, sim):
    learn = learner_on(sim, case, source)
    learn.fit(1, cbs=(steps := StepWaits()))
    assert steps.n_steps > 1 and steps.found == []


def test_a_stock_learner_works(case, source, device):
    learn = case.stock_learner(case.loaders(source, device=device))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        assert math.isfinite(learn.final_record[1]) and learn.predict(learn.dls.valid_ds.items[0])[2].is_cpu
        learn.show_results(max_n=1)


def test_a_run_resumes(case, source, device):
    ends = []
    for _ in range(2):
        learn = learner_on(device, case, source)
        learn.fit_one_cycle(1, cbs=CheckpointCallback("run", every_steps=len(learn.dls.train) - 1))
        ends.append(list(learn.recorder.values[-1]))
        shutil.move("run/checkpoint.previous.pt", "run/checkpoint.pt")
    assert ends[1] == pytest.approx(ends[0], rel=1e-2 if device.type == "cuda" else 0)
    assert devices_of(learn.model) == {device}


def test_the_verb_runs_on_the_device_before_a_fit_and_after_load(case, source, learn, device):
    fresh = learner_on(device, case, source)
    assert case.use(fresh) is not None and devices_of(fresh.model) == {device}
    learn.save("weights", with_opt=False)
    loaded = learner_on(device, case, source).load("weights")
    assert devices_of(loaded.model) == {device} and repr(case.use(loaded)) == repr(case.use(fresh))


class FromTheMean(torch.nn.Linear):
    def forward(self, first, *_):
        return super().forward(first.flatten(1).float().mean(1, keepdim=True))


def test_tta_works_after_load(case, source, device):
    def classifier(device):
        declared = case.datablock(CategoryBlock, get_y=lambda item: len(item.source) % 2)
        return BunchLearner(declared.dataloaders(source, bs=4, device=device), FromTheMean(1, 2))

    is_detector = case.name == "detection"  # The only learner that can average its own predictions
    here, there = (learner_on(each, case, source) if is_detector else classifier(each) for each in ("cpu", device))
    here.save("weights", with_opt=False)
    found = there.load("weights").tta()[0]
    assert found.is_cpu and found.isfinite().all() and len(found) == len(there.dls.valid_ds)


def test_an_export_runs_on_either_device(case, source, device):
    learn = learner_on(device, case, source)
    learn.fit(1)
    learn.export("model.pkl")
    there, here = load_learner("model.pkl", cpu=False), load_learner("model.pkl")
    assert repr(case.use(there)) == repr(case.use(learn)) and devices_of(there.model) == {device}
    assert case.use(here) is not None and devices_of(here.model) == {torch.device("cpu")}
    item = learn.dls.valid_ds.items[0]
    with there.no_bar():
        torch.testing.assert_close(there.predict(item)[2], learn.predict(item)[2])


def test_a_folder_loads_onto_the_device(case, commands, source, device):
    learn = learner_on(device, case, source)
    learn.save_pretrained("model")
    loaded = load_pretrained("model", device=device)
    assert repr(case.use(loaded)) == repr(case.use(learn)) and devices_of(loaded.model) == {device}
