"""The private parts of fastai that we override or copy. When one changes, read it again and then update its line."""

import ast
import inspect
import textwrap
import zlib
from importlib import import_module

import pytest
from fastai.data.block import DataBlock
from fastai.data.core import TfmdDL, TfmdLists
from fastai.learner import Learner

from fastbunch.cli import PIPELINES

RELIED_ON = {
    (DataBlock, "datasets"): 0x06A2B762,
    (Learner, "_do_fit"): 0xFE358395,
    (Learner, "_do_epoch_validate"): 0xF3A371B2,
    (Learner, "_do_one_batch"): 0x76611BDB,
    (Learner, "_do_grad_opt"): 0xBC615D0C,
    (Learner, "_with_events"): 0xB90813AD,
    (Learner, "all_batches"): 0x0458BB2A,
    (TfmdDL, "_pre_show_batch"): 0x4460C29D,
    (TfmdLists, "_new"): 0x92FE9548,
}


def checksum(function):
    """Of its code, without comments and layout."""
    return zlib.crc32(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function)))).encode())


@pytest.mark.parametrize(("owner", "name"), RELIED_ON, ids=lambda part: getattr(part, "__name__", part))
def test_fastai_has_not_changed_it(owner, name):
    assert checksum(getattr(owner, name)) == RELIED_ON[owner, name], f"fastai has changed {owner.__name__}.{name}"


def descendants(cls):
    return [each for child in cls.__subclasses__() for each in (child, *descendants(child))]


def test_every_private_method_that_we_override_is_listed():
    for name in PIPELINES:
        import_module(f"fastbunch.{name}.commands")
    overridden = {
        (owner, name)
        for owner in (Learner, TfmdDL)
        for cls in descendants(owner)
        if cls.__module__.startswith("fastbunch")
        for name in vars(cls)
        if name.startswith("_") and not name.startswith("__") and inspect.isfunction(getattr(owner, name, None))
    }
    assert overridden and overridden <= set(RELIED_ON)
