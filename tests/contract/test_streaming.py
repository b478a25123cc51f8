"""Every pipeline trains on a prepared set that it never holds whole."""

import shutil
from pathlib import Path

import fsspec
import pytest
from fastai.callback.core import Callback

from fastbunch import CheckpointCallback, dataset_splitter
from fastbunch.cli import main
from fastbunch.core.data.streaming import streams
from fastbunch.core.data.streaming.fetching import ShardFolder
from fastbunch.core.train import preparing
from helpers import quietly, same_batches
from runs import identical, outcome


class Stop(Callback):
    order = 1000

    def after_batch(self):
        if self.training and self.train_iter == self.n_iter - 2:
            raise InterruptedError("near the end")


def test_a_streamed_set(case, commands, tmp_path, monkeypatch, cache):
    Path("data").mkdir()
    case.write(Path("data"), 60)
    monkeypatch.setattr(preparing, "divide", lambda found, *_: [found[::2], found[1::2]] if found[1:] else [found])
    for module in (preparing, streams):
        monkeypatch.setattr(module, "WINDOW_SHARDS", 3)
    assert main(["prepare", case.name, "data", "--out", "whole"]) == 0
    size = sum(path.stat().st_size for path in Path("whole/shards").glob("*.npz"))
    assert main(["prepare", case.name, "data", "--out", "set", "--shard-size", str(size // 10)]) == 0
    shutil.rmtree("data")
    fsspec.filesystem("memory").put("set", url := f"memory://{tmp_path}", recursive=True)

    opened, sound = set(), ShardFolder.open
    monkeypatch.setattr(ShardFolder, "open", lambda *given: opened.add(given[1].split(".")[0]) or sound(*given))

    def loaders(source):
        with quietly():
            return case.loaders(source, declared={"splitter": dataset_splitter()}, drop_last=False)

    dls = loaders(url)
    stream, n_opened = dls.train.stream, len(opened)
    assert len(stream.windows(0, 0)) > 1 and len(dls.train) and len(opened) == n_opened < len(stream.shards) / 2
    assert same_batches(dls.train, loaders("set").train) and len(dls.valid_ds)
    sources = [[item.source for item in stream.window(shards)] for shards in stream.windows(0, 0)]
    everything = sum(sources, [item.source for item in dls.valid_ds.items])
    assert sorted(everything) == sorted(item.source for item in case.read("whole"))

    def fit(folder, *more):
        learn = case.learner(loaders(url))
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(1, 1e-3, cbs=[CheckpointCallback(folder, every_steps=5), *more])
        return learn

    with pytest.raises(InterruptedError):
        fit("run", Stop())
    learn = fit("run")
    assert identical(outcome(learn), outcome(fit("unbroken")))
    learn.export("model.pkl")
    assert case.use(learn) is not None
