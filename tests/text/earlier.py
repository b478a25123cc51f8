"""Runs that an earlier release stores and a later one takes up. As a script it writes them into the folder given.

It has to run under that release too, so it uses nothing that is newer.
"""

import json
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.data.block import DataBlock
from fastai.data.core import Datasets
from fastai.data.transforms import EndSplitter
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastcore.basics import defaults

from fastbunch import CheckpointCallback
from fastbunch.cli import main
from fastbunch.text import MaskedTextBlock, MaskTokens, TokenizeText, mlm_learner, read_text
from text.making import documents, tiny, tokenizer_of

TEXT = "the cat sat on a mat"
TRAIN = "train text corpus.txt --width 16 --depth 1 --device cpu --out run".split()


def loaders(source, **options):
    dblock = DataBlock(MaskedTextBlock(**{"block_size": 24, "vocab_size": 270, **options}), splitter=EndSplitter(0.25))
    torch.manual_seed(0)
    return dblock.dataloaders(read_text(source), bs=4, device="cpu")


def small():
    return replace(tiny(), embedding_dimension=8, mlp_ratio=1)


def exported_learners():
    isolated = loaders(documents(12), tokenizer=tokenizer_of("wordpiece"), isolate=True, whole_word=True, span_length=2)
    yield "isolated", mlm_learner(isolated, small())
    unpacked = loaders(documents(12), packed=False, mask_share=0.5)
    yield "stock", Learner(unpacked, mlm_learner(unpacked, small()).model, loss_func=CrossEntropyLossFlat())
    tokenize = TokenizeText(unpacked.tokenizer)
    single = Datasets(documents(4), [[tokenize, MaskTokens(unpacked.tokenizer, masking_prob=1, mask_share=0.9)]])
    yield "transforms", Learner(single.dataloaders(bs=1), torch.nn.Embedding(1, 1), loss_func=CrossEntropyLossFlat())


def figures(learn):
    """The loss on some documents, and how sure the model is of each token of a sentence."""
    with learn.no_bar():
        loss = learn.validate(dl=learn.dls.test_dl(documents(20)[12:]))[0]
        return [loss, *learn.predict(TEXT)[2].amax(-1).tolist()]


def fine_tuned(cbs):
    learn = mlm_learner(loaders(documents(12)), small())
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(2, cbs=cbs)
    return learn


def on_long_rows(cbs):
    rows = np.random.default_rng(0).integers(5, 270, (16, 40))
    learn = mlm_learner(loaders(rows, tokenizer=loaders(documents(12)).tokenizer), small())
    with learn.no_bar(), learn.no_logging():
        learn.fit(2, slice(1e-4, 1e-2), cbs=cbs)
    return learn


RUNS = {"fine_tune": fine_tuned, "long_rows": on_long_rows}


class Stop(Callback):
    """Ends the program after some steps of its first fit."""

    order = 1000

    def __init__(self, steps):
        self.steps = steps

    def after_batch(self):
        if self.training and self.train_iter == self.steps:
            raise KeyboardInterrupt


def weights(learn):
    return [each.detach().abs().sum().item() for each in learn.model.parameters()]


def write_corpus():
    Path("corpus.txt").write_text("\n\n".join(f"{TEXT} {number}" * 4 for number in range(40)))


def store(folder):
    """Runs in an empty folder."""
    expected = {}
    for name, learn in exported_learners():
        learn.export(folder / f"{name}.pkl")
        if name != "transforms":
            expected[name] = figures(learn)
    for name, run in RUNS.items():
        expected[name] = weights(run([]))
        with suppress(KeyboardInterrupt):
            run([CheckpointCallback(name, every_steps=1), Stop(2)])
        shutil.copy(f"{name}/checkpoint.pt", folder / f"{name}.pt")
    write_corpus()
    assert main(TRAIN) == 0
    expected["command"] = weights(load_learner("run/model.pkl"))
    defaults.callbacks.append(Stop(4))
    with suppress(KeyboardInterrupt):
        main([*TRAIN, "--checkpoint-minutes", "1e-9"])
    shutil.copy("run/checkpoint.pt", folder / "command.pt")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
