"""Small things that tests of every pipeline use."""

import io
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from fastbunch import DataWarning

ROOT = Path(__file__).parent.parent


@contextmanager
def quietly():
    """Lets a `DataWarning` pass; anywhere else in the tests it is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        yield


def reasons(entries):
    """Report entries as {file name: reasons}."""
    found = {}
    for entry in entries:
        name = Path(entry.source).name
        found[name] = f"{found[name]}; {entry.reason}" if name in found else entry.reason
    return found


def same_batches(first, second):
    first, second = list(first), list(second)
    assert first, "no batches to compare"
    pairs = [pair for a, b in zip(first, second, strict=False) for pair in zip(a, b, strict=True)]
    return len(first) == len(second) and all(torch.equal(a, b) for a, b in pairs)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def one_to_a_folder(root, files):
    """Writes each of `files`, a name and its text or bytes, into a folder of its own. Returns the folders."""
    for name, content in files.items():
        (root / name.replace(".", "-")).mkdir(parents=True)
        (root / name.replace(".", "-") / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [root / name.replace(".", "-") for name in files]


def python(*arguments, **options):
    """Runs Python in a new process, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=500, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
