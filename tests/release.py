"""Writes what a user of this version might keep into tests/stored/NAME, for all later versions to open."""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path

from fastai.callback.core import Callback

from fastbunch import CheckpointCallback
from fastbunch.cli import PIPELINES, main

STORED = Path(__file__).absolute().with_name("stored")


class Steps(Callback):
    """Counts the training steps."""

    taken = 0

    def after_step(self):
        self.taken += 1


def case_of(pipeline):
    return import_module(f"{pipeline}.case").CASE()


def fit(case, items, folder):
    """The learner after two epochs, and the steps that it took. It resumes if `folder` has a checkpoint."""
    learn, steps = case.learner(case.loaders(items)), Steps()
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, cbs=[CheckpointCallback(folder, every_steps=len(learn.dls.train) + 1), steps])
    return learn, steps.taken


def figures(learn, items):
    """The loss and the metrics on `items`."""
    with learn.no_bar():
        return list(learn.validate(dl=learn.dls.test_dl(items, with_labels=True)))


def store(case, folder):
    """Runs in an empty folder."""
    Path("data").mkdir()
    case.write(Path("data"), 12)
    case.write_bad(Path("data"))
    items = case.read("data")
    learn, _ = fit(case, items, "run")
    folder.mkdir(parents=True)
    items.save(folder / "items.npz")
    learn.export(folder / "model.pkl")
    assert main(["prepare", case.name, "data", "--out", str(folder / "prepared")]) == 0
    learn.save_pretrained(folder / "model")
    size = sum(path.stat().st_size for path in (folder / "prepared/shards").glob("*.npz"))
    assert main(["prepare", case.name, "data", "--out", str(folder / "streamed"), "--shard-size", str(size // 9)]) == 0
    shutil.copy("run/checkpoint.previous.pt", folder / "checkpoint.pt")
    expected = {"sources": [item.source for item in items], "figures": figures(learn, items)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    for name in PIPELINES:
        (scratch := Path(tempfile.gettempdir(), f"fastbunch-{name}")).mkdir()  # Items keep their paths: a plain one
        with chdir(scratch):
            store(case_of(name), STORED / sys.argv[1] / name)
        shutil.rmtree(scratch)
