import json
import tarfile

import pytest


@pytest.fixture(scope="session")
def golden(reference_data):
    return json.loads((reference_data / "music" / "golden.json").read_text())


@pytest.fixture(scope="session")
def locate(reference_data, tmp_path_factory):
    """Finds a path of golden.json."""
    unpacked = tmp_path_factory.mktemp("tunes")
    with tarfile.open(reference_data / "music" / "nottingham.tar.xz") as archive:
        archive.extractall(unpacked, filter="data")
    return lambda name: (unpacked if name.startswith("nottingham") else reference_data / "music") / name
