"""Blocks of different pipelines, and fastai's, in one `DataBlock` under a stock `Learner`."""

import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock, TransformBlock
from fastai.data.transforms import ColReader, EndSplitter, ItemGetter, Normalize
from fastai.learner import Learner, load_learner
from fastai.vision.augment import Resize
from fastai.vision.data import ImageBlock
from torch import nn

from fastbunch import detection, music, qa, rendered, strokes, text

pytestmark = pytest.mark.xdist_group("pairs")
N = 8


def inks():
    return list(strokes.demo_words(N, n_writers=1))


def tunes(octave=0):
    pitches = [np.random.default_rng(number).integers(55, 70, 6 + number) + 12 * octave for number in range(N)]
    return [music.MusicItem.from_npenc([row for pitch in own for row in ([pitch, 2], [-1, 2])]) for own in pitches]


def captions():
    return [f"tune {number} " + "la " * number for number in range(N)]


def pictures():
    return [
        np.random.default_rng(number).integers(255, size=(9 + number, 12, 3), dtype=np.uint8) for number in range(N)
    ]


def words():
    return text.MaskedTextBlock(vocab_size=262)


PAIRS = {
    "image to ink": lambda: ((ImageBlock, strokes.StrokeBlock), (pictures(), inks())),
    "screenshot to ink": lambda: ((rendered.RenderedTextBlock, strokes.StrokeBlock), (captions(), inks())),
    "text to music": lambda: ((words(), music.MusicBlock), (captions(), tunes())),
    "music to music": lambda: ((music.MusicBlock, music.MusicBlock), (tunes(), tunes(1))),
    "ink to text": lambda: ((strokes.StrokeBlock, words()), (inks(), captions())),
    "photo to number": lambda: ((detection.DetectionBlock(size=32), RegressionBlock), (pictures(), range(N))),
    "question to category": lambda: (
        (qa.QABlock(vocab_size=262), CategoryBlock),
        ([qa.QAItem("Which?", each) for each in captions()], "ab" * 4),
    ),
    "two inputs to a category": lambda: ((words(), strokes.StrokeBlock, CategoryBlock), (captions(), inks(), "ab" * 4)),
}


def loaders(blocks, columns, **declared):
    getters = [ItemGetter(place) for place in range(len(blocks))]
    dblock = DataBlock(blocks, getters=getters, splitter=EndSplitter(0.5), **declared)
    return dblock.dataloaders(list(zip(*columns, strict=True)), bs=2, device="cpu", group_similar=False)


class Means(nn.Module):
    """Any inputs to one number."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, *inputs):
        return self.layer(
            sum(part.as_subclass(torch.Tensor).float().flatten(1).mean(1, keepdim=True) for part in inputs)
        )


def distance(output, target, *_):
    return (output[:, 0] - target.as_subclass(torch.Tensor).float().reshape(len(target), -1)[:, 0]).abs().mean()


@pytest.mark.parametrize("pair", PAIRS)
def test_a_pair_trains_shows_and_exports(pair, tmp_path):
    blocks, columns = PAIRS[pair]()
    images = {"item_tfms": Resize(8), "batch_tfms": Normalize()} if ImageBlock in blocks else {}
    dls = loaders(blocks, columns, **images)
    batch = dls.one_batch()
    assert type(batch) is tuple and dls.n_inp < len(batch) and {len(part) for part in batch} == {2}
    assert all(row[-1] is not None and len(row) == dls.n_inp + 1 for row in dls.decode_batch(batch))
    dls.show_batch(max_n=2)
    dls.show_results(batch, batch[dls.n_inp :], max_n=2)
    assert len(plt.gcf().axes) >= 2

    learn = Learner(dls, Means(), loss_func=distance, path=tmp_path)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        learn.export()
        assert math.isfinite(learn.final_record[1])
        unlabelled = load_learner(tmp_path / "export.pkl").dls.test_dl(list(dls.valid_ds.items))
        assert torch.equal(learn.get_preds(dl=unlabelled)[0], learn.get_preds()[0])


def test_two_music_blocks_move_together_and_keep_their_own_options():
    dls = loaders((music.MusicBlock(encode_position=False), music.MusicBlock), (tunes(), tunes(1)))
    shifts, firsts = set(), {len(tune): tune.to_npenc()[0][0] for tune in tunes()}
    for row in (row for _ in range(8) for batch in dls.train for row in dls.decode_batch(batch)):
        low, high = (part.to_npenc()[0][0] for part in row)
        assert high - low == 12
        shifts.add(low - firsts[len(row[0])])
    assert dls.n_inp == 1 and len(shifts) > 2


def test_get_y_supplies_transcripts():
    lines = inks()[:4] * 2
    bare = [strokes.StrokeItem(line.offsets, "?") for line in lines]
    supplied = loaders((strokes.StrokeBlock, TransformBlock), (bare, [line.text for line in lines]))
    own = loaders((strokes.StrokeBlock,), (lines,))
    assert all(map(torch.equal, supplied.one_batch(), own.one_batch())) and supplied.n_inp == own.n_inp == 3


def test_a_name_that_colreader_joins_to_a_folder_is_a_file(tmp_path):
    for number, caption in enumerate(captions()):
        (tmp_path / f"{number}.txt").write_text(caption)
    frame = pd.DataFrame({"name": range(N), "y": range(N)})
    for prefix, expected in ((tmp_path, "tune 0"), ("note ", "note 0.txt")):
        getters = {"get_x": ColReader("name", pref=prefix, suff=".txt"), "get_y": ColReader("y")}
        dls = DataBlock((words(), RegressionBlock), **getters, splitter=EndSplitter()).dataloaders(frame, bs=2)
        assert dls.train_ds[0][0].text == expected and dls.test_dl(["a text"]).dataset[0][0].text == "a text"
