"""Music, strokes and rendered text as the inputs of a stock `CategoryBlock` and a stock `Learner`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from fastai.data.all import (
    CategoryBlock,
    ColReader,
    ColSplitter,
    DataBlock,
    RandomSplitter,
    RegexLabeller,
)
from fastai.learner import Learner
from fastai.metrics import accuracy
from torch import Tensor, nn

from benchmarks import music
from benchmarks.harness import one_core, verdict
from fastbunch.music import MusicBlock, read_music
from fastbunch.rendered import Layout, Patches, RenderedTextBlock, Tokens
from fastbunch.strokes import StrokeBlock, read_strokes, writer_splitter

NOTO = [f"Noto Sans {script}" for script in ("Arabic", "Hebrew", "Devanagari", "Tamil", "Thai", "Ethiopic", "CJK SC")]


class Pooled(nn.Module):
    """Convolutions along a sequence, then the mean and the maximum over its real places."""

    def __init__(self, embed: nn.Module, n_classes: int, stride: int = 1) -> None:
        super().__init__()
        self.embed, self.stride, self.head = embed, stride, nn.Linear(128, n_classes)
        layers = [[nn.Conv1d(64, 64, 5, stride, 2), nn.ReLU()] for _ in range(2)]
        self.convolve = nn.Sequential(*layers[0], *layers[1])

    def pool(self, x: Tensor, is_real: Tensor) -> Tensor:
        kept = is_real[:, None, :: self.stride**2]
        x = self.convolve((self.embed(x) * is_real[..., None]).transpose(1, 2)) * kept
        return self.head(torch.cat([x.sum(2) / kept.sum(2), x.amax(2)], 1))


class TuneModel(Pooled):
    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.pool(ids[:, :512], ids[:, :512] != 1)


class LetterModel(Pooled):
    def forward(self, line: Tensor, mask: Tensor) -> Tensor:
        places = line[..., 1:].cumsum(1)
        places = places - (places * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
        return self.pool(torch.cat([line, places / places.abs().amax((1, 2), keepdim=True)], 2), mask)


class LanguageModel(Pooled):
    def forward(self, patches: Tensor, attention: Tensor) -> Tensor:
        columns = 1 - patches[:, 0].transpose(2, 3).flatten(1, 2) / 255
        return self.pool(columns, attention.repeat_interleave(patches.shape[-1], 1))


def tunes(folder: Path) -> tuple[Any, nn.Module]:
    """From a folder, with the family in each file's name."""
    family = RegexLabeller(r"([a-z]+?)(?:[a-z]-[a-z])?\d+\.mid$")
    blocks = MusicBlock(), CategoryBlock
    dblock = DataBlock(blocks, get_items=read_music, get_y=family, splitter=RandomSplitter(0.2, seed=0))
    dls = dblock.dataloaders(folder, bs=16)
    return dls, TuneModel(nn.Embedding(312, 64), dls.c)


def letters(data: Path) -> tuple[Any, nn.Module]:
    """From one file, validated on writers who are not trained on."""
    blocks = StrokeBlock(), CategoryBlock
    dblock = DataBlock(blocks, get_items=read_strokes, get_y=lambda item: item.text, splitter=writer_splitter(0.2))
    dls = dblock.dataloaders(data / "strokes" / "omniglot_latin.ndjson", bs=16)
    return dls, LetterModel(nn.Linear(5, 64), dls.c, stride=2)


def languages(data: Path) -> tuple[Any, nn.Module]:
    """From a data frame, validated on the last fifth of each language's paragraphs."""
    rows = []
    for language, entry in json.loads((data / "rendered" / "udhr.json").read_text("utf-8")).items():
        paragraphs = [line for line in entry["text"].splitlines() if len(line) > 15]  # Headings repeat
        rows += [(text, language, i >= 0.8 * len(paragraphs)) for i, text in enumerate(paragraphs)]
    blocks = (
        RenderedTextBlock(
            width=256,
            height=32,
            patches=Patches(height=32),
            layout=Layout(line_height=32),
            tokens=Tokens(overflow="drop"),
            font=["Noto Sans", *NOTO],
        ),
        CategoryBlock,
    )
    dblock = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("language"), splitter=ColSplitter())
    dls = dblock.dataloaders(pd.DataFrame(rows, columns=["text", "language", "is_valid"]), bs=16)
    return dls, LanguageModel(nn.Linear(32, 64), dls.c, stride=2)


def prepare(data: Path, scratch: Path) -> tuple[Path, Path]:
    return data, music.prepare(data, scratch) / "nottingham"


def speed(paths: tuple[Path, Path], device: str, rounds: int) -> list[bool]:
    return []


def learning(paths: tuple[Path, Path], device: str) -> list[bool]:
    print("\nAccuracy on held-out items after 15 epochs, against always naming their commonest class")
    met = []
    for name, declare, source in [
        ("Tune family, Nottingham", tunes, paths[1]),
        ("Letter, Omniglot", letters, paths[0]),
        ("Language, rendered UDHR", languages, paths[0]),
    ]:
        torch.manual_seed(0)
        dls, model = declare(source)
        learn = Learner(dls.to(device), model, metrics=accuracy)
        with one_core(), learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(15, 5e-3)
        labels = [int(label) for _, label in dls.valid_ds]
        majority, score = max(Counter(labels).values()) / len(labels), learn.final_record[2]
        met.append(score > majority)
        print(f"{name}, {dls.c} classes, {len(labels)} items: {score:.3f} against {majority:.3f}: {verdict(met[-1])}")
    return met
