"""What earlier versions saved still opens, and means the same. `release.py` writes the files."""

import json
import shutil

import pytest
from fastai.learner import load_learner

from fastbunch import dataset_splitter, load_pretrained
from fastbunch.cli import PIPELINES
from helpers import quietly
from release import STORED, case_of, figures, fit

FOLDERS = sorted(path.parent for path in STORED.glob("*/*/items.npz"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    case = case_of(request.param.name)
    return case, case.list_type.load("items.npz"), json.loads((request.param / "expected.json").read_text("utf-8"))


def test_every_pipeline_has_stored_files():
    assert {folder.name for folder in FOLDERS} == set(PIPELINES)


def test_an_item_list_opens_with_its_report(stored):
    _, items, expected = stored
    assert [item.source for item in items] == expected["sources"] and len(items.report.skipped) == 1


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/*/prepared")), ids=lambda folder: folder.parent.name)
def test_a_prepared_set_opens_with_its_report(folder):
    case = case_of(folder.parent.name)
    with quietly():
        items = case.read(folder)
    assert items.checksum() == case.list_type.load(folder.parent / "items.npz").checksum()
    assert len(items.report.skipped) == 1


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/*/streamed")), ids=lambda folder: folder.parent.name)
def test_a_streamed_set_opens_and_trains(folder):
    case = case_of(folder.parent.name)
    with quietly():
        items, loader = case.read(folder), case.loaders(folder, declared={"splitter": dataset_splitter()}).train
    assert items.stream and len(items) == len(case.list_type.load(folder.parent / "items.npz")) and list(loader)


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/*/model")), ids=lambda folder: folder.parent.name)
def test_a_models_folder_scores_the_items_as_it_did(folder):
    case, learn = case_of(folder.parent.name), load_pretrained(folder, device="cpu")
    expected = json.loads((folder.parent / "expected.json").read_text("utf-8"))["figures"]
    items = case.list_type.load(folder.parent / "items.npz")
    assert figures(learn, items) == pytest.approx(expected, rel=1e-3) and case.use(learn)


def test_an_export_scores_the_items_as_it_did(stored):
    case, items, expected = stored
    learn = load_learner("model.pkl")
    assert figures(learn, items) == pytest.approx(expected["figures"], rel=1e-3) and case.use(learn)


def test_a_checkpoint_resumes_when_its_files_are_read_again(stored, tmp_path):
    case, saved, expected = stored
    (tmp_path / "data").mkdir()
    case.write(tmp_path / "data", 12)
    learn, steps = fit(case, case.read(tmp_path / "data"), ".")
    assert 0 < steps < 2 * len(learn.dls.train)
    assert figures(learn, saved) == pytest.approx(expected["figures"], rel=1e-3)


def test_a_checkpoint_resumes_to_the_same_end(stored):
    case, items, expected = stored
    learn, steps = fit(case, items, ".")
    assert 0 < steps < 2 * len(learn.dls.train) and figures(learn, items) == pytest.approx(
        expected["figures"], rel=1e-3
    )
