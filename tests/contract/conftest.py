from importlib import import_module

import pytest

from fastbunch.cli import PIPELINES


@pytest.fixture(params=[*PIPELINES, "dna", "causal", "tagging"])
def case(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return import_module(f"{request.param}.case").CASE()


@pytest.fixture
def commands(case):
    if not case.has_commands:
        pytest.skip("this pipeline is not on the command line")


@pytest.fixture
def source(case, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    case.write(folder, case.n_items)
    return folder


@pytest.fixture
def dls(case, source):
    return case.loaders(source)


@pytest.fixture
def learn(case, dls):
    learn = case.learner(dls)
    with learn.no_bar(), learn.no_logging():
        yield learn
