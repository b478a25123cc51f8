"""Rules that hold for the whole code base."""

import ast
import shutil
from configparser import ConfigParser
from importlib.util import resolve_name

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from check_export import differences
from fastbunch.cli import PIPELINES
from helpers import ROOT

PACKAGE = ROOT / "lib" / "fastbunch"
FLOORS = ["core.io", "core.data", "core.train", "layers", "language"]
MAY_IMPORT = {name: set(FLOORS[: number + 1]) for number, name in enumerate(FLOORS)}
MAY_IMPORT |= {name: {*FLOORS[:4], name} for name in PIPELINES}
MAY_IMPORT |= {name: {*FLOORS, name} for name in ("text", "qa", "rendered")}


def imports_of(package):
    for path in PACKAGE.joinpath(*package.split(".")).rglob("*.py"):
        here = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield resolve_name("." * node.level + (node.module or ""), here)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_nothing_imports_upwards_or_sideways(package):
    ours = {f"{name}." for name in imports_of(package) if name.startswith("fastbunch")}
    allowed = tuple(f"fastbunch.{name}." for name in MAY_IMPORT[package])
    assert ours and not {name for name in ours if not name.startswith(allowed)}


def test_importing_patches_nothing_in_fastai(new_process):
    script = f"""
import fastai.callback.all, fastai.data.all as data, fastai.learner, fastai.text.data, importlib
owners = [fastai.learner.Learner, data.DataLoader, data.TfmdDL, data.DataLoaders, data.Datasets, data.DataBlock]
def state():
    dispatched = [data.show_batch, data.show_results, *filter(None, [getattr(data.ToTensor, "encodes", None)])]
    methods = [len(each.methods) for each in dispatched]
    return [dict(vars(owner)) for owner in owners], list(data.defaults.callbacks), methods
before = state()
for name in {PIPELINES!r}:
    importlib.import_module(f"fastbunch.{{name}}.commands")
print(state() == before)
"""
    assert new_process(script).strip() == "True"


def test_the_export_check_sees_edits_and_leftovers(tmp_path):
    (tmp_path / "nbs").mkdir()
    (tmp_path / "lib" / "fastbunch" / "core" / "io").mkdir(parents=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copy(ROOT / "nbs" / "api" / "core" / "io" / "00_report.ipynb", tmp_path / "nbs")
    for name in ("report.py", "leftover.py"):
        (tmp_path / "lib" / "fastbunch" / "core" / "io" / name).write_text("edited = True\n")
    assert {"lib/fastbunch/core/io/report.py", "lib/fastbunch/core/io/leftover.py"} <= set(differences(tmp_path))


def test_the_wheels_hold_every_requirement_that_a_compute_node_lacks():
    def names_in(text):
        return {canonicalize_name(Requirement(line).name) for line in text.splitlines() if line and line[0] != "#"}

    usual = """cloudpickle filelock fsspec joblib llvmlite matplotlib numba numpy opencv-python-headless pandas pillow
    pyarrow pyyaml regex safetensors scikit-learn scipy timm tokenizers torch torchvision tqdm transformers""".split()
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    wheels = names_in((ROOT / "wheels.txt").read_text())
    assert names_in(settings["DEFAULT"]["requirements"]) - set(usual) <= wheels
    assert wheels <= names_in((ROOT / "constraints.txt").read_text())
