"""The installed package works outside the checkout. Dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from configparser import ConfigParser
from importlib import metadata

import pytest

from fastbunch.cli import PIPELINES
from helpers import ROOT, python
from release import case_of


@pytest.fixture
def project(tmp_path):
    """A copy of the files that a build may use."""
    copy = tmp_path / "project"
    shutil.copytree(ROOT / "lib", copy / "lib", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "settings.ini", "setup.py"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel_from_sdist(project):
    python("-m", "build", "--no-isolation", project)  # Builds the sdist, then the wheel from that
    return next((project / "dist").glob("*.whl"))


def git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=project, check=True)
    return f"git+{project.as_uri()}"


@pytest.mark.whole
@pytest.mark.parametrize("route", [wheel_from_sdist, git_url])
def test_an_installed_copy_trains_and_predicts_with_every_pipeline(project, tmp_path, route, monkeypatch):
    site, work = tmp_path / "site", tmp_path / "work"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, route(project))
    shutil.rmtree(project)
    work.mkdir()
    monkeypatch.chdir(work)
    outside = {"cwd": work, "env": {**os.environ, "PYTHONPATH": str(site)}}
    commands = []
    for name in PIPELINES:
        case = case_of(name)
        (work / name).mkdir()
        case.write(work / name, case.n_items)
        commands.append(["train", name, name, "--epochs", "1", "--bs", "4", *case.train_flags])
        commands.append(["predict", f"runs/{name}/model.pkl", *map(str, case.predict_inputs(work / name))])
    script = f"import fastbunch.cli as cli; print(cli.__file__, [cli.main(command) for command in {commands!r}])"
    assert python("-c", script, **outside).splitlines()[-1] == f"{site / 'fastbunch' / 'cli.py'} {[0] * 12}"
    assert "items: 24" in python(site / "bin" / "fastbunch", "check", "text", "text", **outside)


def test_metadata_comes_from_settings_ini():
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    assert metadata.version("fastbunch") == settings["DEFAULT"]["version"]
    assert python("-m", "fastbunch", "--version").strip() == settings["DEFAULT"]["version"]


def test_help_does_not_import_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fastbunch", "--help"], capture_output=True, text=True
    )
    assert "predict" in run.stdout and "fastbunch.cli" in run.stderr and "torch" not in run.stderr
