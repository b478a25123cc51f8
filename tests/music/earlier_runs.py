"""Programs that c5ce270 ran to write tests/stored/c5ce270-more/music, and that the tests run again.

To write such files, call `store(folder)` in an empty folder, with the release on the path.
"""

import json
import lzma
from functools import partial
from pathlib import Path

import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import EndSplitter
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat

from fastbunch import BunchLearner, CheckpointCallback
from fastbunch.cli import main
from fastbunch.core.train.metrics import TokenLoss
from fastbunch.music import (
    MusicBlock,
    MusicDataBunch,
    MusicPreloader,
    MusicTransformer,
    MusicVocab,
    RandomTranspose,
    batch_position_tfm,
    demo_scores,
    music_learner,
    read_music,
)
from music.making import pieces

TUNES, BAND = read_music(pieces(12)), demo_scores(6)
COMMAND = "train music band --width 8 --depth 1 --out run --checkpoint-minutes 1e-9".split()


class Late(MusicPreloader):
    def __init__(self, dataset, *, delay=0, **options):
        self.lag = delay
        super().__init__(dataset, **options)

    def build(self, epoch, rows):
        ids, positions, targets = super().build(epoch, rows)
        return ids, positions + self.lag, targets


class DictModel(torch.nn.Embedding):
    def forward(self, inputs):
        return super().forward(inputs["x"] + inputs["pos"] % 2) @ self.weight[:312].T


def hide_gaps(batch, vocab):
    ids, *rest = batch
    return ids.masked_fill(ids == vocab.sep_idx, vocab.mask_idx), *rest


def is_long(piece):
    return len(piece) > 70


def bunch(items, **options):
    torch.manual_seed(0)
    return MusicDataBunch.from_source(items, bs=3, bptt=32, splitter=EndSplitter(0.25), device="cpu", **options)


def tiny(dls):
    return music_learner(dls, MusicTransformer(dls.vocab, width=8, depth=1, heads=2))


def classifier(learner=Learner):
    torch.manual_seed(0)
    blocks = MusicBlock(bptt=16, encode_position=False), CategoryBlock
    dls = DataBlock(blocks, get_y=is_long, splitter=EndSplitter(0.25)).dataloaders(TUNES, bs=3, device="cpu")
    return learner(dls, torch.nn.EmbeddingBag(312, 2), loss_func=CrossEntropyLossFlat())


def pretrained():
    from transformers import GPT2Config, GPT2LMHeadModel

    dls = bunch(TUNES)
    sizes = {"vocab_size": 312, "n_positions": 256, "n_embd": 8, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=2, **sizes)).save_pretrained("gpt2")
    return music_learner(dls, "gpt2")


EXPORTS = {
    "remi": lambda: tiny(bunch(BAND, tokenizer="remi", velocity_shifts=(-1, 1), start_at_bar=True)),
    "backwards": lambda: tiny(bunch(TUNES, vocab=MusicVocab(MusicVocab().itos[::-1]), backwards=True, y_offset=2)),
    "subclass": lambda: tiny(bunch(TUNES, preloader_cls=Late, delay=5, item_tfms=RandomTranspose((0, 1)))),
    "stock": lambda: Learner(
        bunch(TUNES, dl_tfms=[hide_gaps, batch_position_tfm]), DictModel(313, 4), loss_func=TokenLoss()
    ),
    "classifier": classifier,
    "pretrained": pretrained,
}
RUNS = {
    "classifier": (partial(classifier, BunchLearner), partial(BunchLearner.fit_one_cycle, n_epoch=3, lr_max=0.1)),
    "one_cycle": (pretrained, partial(BunchLearner.fit_one_cycle, n_epoch=2)),
    "fine_tune": (pretrained, partial(BunchLearner.fine_tune, epochs=1, freeze_epochs=2)),
}


def final_losses(name, callback):
    make, fit = RUNS[name]
    fit(learn := make(), cbs=callback)
    return list(learn.final_record[:2])


def prediction(name, learn):
    """The probabilities of the first few ids, at each place of one piece."""
    piece = BAND[5].trim_to_beat(2) if name == "remi" else TUNES[1]
    if name == "stock":  # The release could not `predict` with a dict under a stock learner
        return learn.model(learn.dls.test_dl([piece]).one_batch()[0])[..., :3].flatten().tolist()
    return learn.predict(piece)[2][..., :3].flatten().tolist()


def write_band():
    for piece in BAND:
        piece.to_midi(f"band/{piece.source}.mid")


def last_losses():
    return torch.load("run/checkpoint.pt")["rows"][-1][1:3]


class FirstCheckpoint(CheckpointCallback):
    """Keeps a copy of the checkpoint after the fourth step."""

    def after_batch(self):
        super().after_batch()
        if self.training and self.train_iter == 4 and not Path("first.pt").exists():
            Path("first.pt").write_bytes((self.folder / "checkpoint.pt").read_bytes())


def store(folder):
    expected = {"exports": {}, "runs": {}}
    folder.mkdir(parents=True)
    for name, make in EXPORTS.items():
        learn = make()
        learn.fit(1, 0.01)
        learn.export(folder / f"{name}.pkl")
        expected["exports"][name] = prediction(name, learn)
    for name in RUNS:
        expected["runs"][name] = final_losses(name, FirstCheckpoint(name, every_steps=4))
        Path("first.pt").replace(folder / f"{name}.pt")
    write_band()
    assert main(COMMAND) == 0
    expected["command"] = last_losses()
    (folder / "command.pt.xz").write_bytes(lzma.compress(Path("run/checkpoint.previous.pt").read_bytes()))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")
