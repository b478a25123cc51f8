import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from hypothesis import HealthCheck, settings

import simdevice
from fastbunch.core.data import reading
from fastbunch.core.io.workers import default_workers

plt.switch_backend("Agg")
torch.set_num_threads(1)  # The models are tiny, and threads only get in each other's way
os.fsync = lambda descriptor: None  # No test cuts the power
settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps a pipeline's tests on one worker, so that its kernels are compiled and its fixtures are made once."""
    for item in items:
        group = getattr(item, "callspec", None) and item.callspec.params.get("case") or item.path.parent.name
        group = "new processes" if "new_process" in item.fixturenames else group
        if group not in ("tests", "core") and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """What has lasted this long is mostly imported code, so no later collection need look at it."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    # Forking pytest takes longer than most tests do, so readers start workers only where that is the point.
    forks = item.get_closest_marker("workers") or item.get_closest_marker("whole")
    reading.default_workers = default_workers if forks else lambda: 0


@pytest.fixture
def sim():
    """The simulated device of `simdevice.py`."""
    if torch.cuda.is_available():
        pytest.skip("torch serves one kind of accelerator in a process, and here that is the GPU")
    if not hasattr(torch._C, "_acc"):
        pytest.skip("this torch cannot have a backend that is written in Python")
    return simdevice.device()


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def cache(caches, monkeypatch):
    """An empty cache folder for each test."""
    folder = Path(tempfile.mkdtemp(dir=caches))
    monkeypatch.setenv("FASTBUNCH_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def warm_server():
    command = [sys.executable, Path(__file__).with_name("warm.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server
        server.kill()  # Forked workers may hold its input open


@pytest.fixture
def new_process(warm_server, tmp_path):
    """Runs a script in `tmp_path`, in a process that has never imported fastbunch. Returns what it printed."""

    def run(script):
        (tmp_path / "script.py").write_text(script, encoding="utf-8")
        print(json.dumps([str(tmp_path / "script.py"), dict(os.environ)]), file=warm_server.stdin, flush=True)
        status, printed = warm_server.stdout.readline(), (tmp_path / "script.py.out").read_text(encoding="utf-8")
        assert status == "0\n", printed
        return printed

    return run


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public data sets and reference outputs, which the repository cannot include."""
    if not os.environ.get("FASTBUNCH_TEST_DATA"):
        pytest.skip("FASTBUNCH_TEST_DATA does not name the reference data")
    return Path(os.environ["FASTBUNCH_TEST_DATA"])
