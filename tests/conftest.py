import os
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from hypothesis import HealthCheck, settings

plt.switch_backend("Agg")
torch.set_num_threads(1)  # The models are tiny, and threads only get in each other's way
settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder for each test."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FASTBUNCH_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public data sets and reference outputs, which the repository cannot include."""
    if not os.environ.get("FASTBUNCH_TEST_DATA"):
        pytest.skip("FASTBUNCH_TEST_DATA does not name the reference data")
    return Path(os.environ["FASTBUNCH_TEST_DATA"])
