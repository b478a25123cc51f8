"""Handwriting: synthetic lines of IAM's size for speed, and the built-in cursive and Omniglot for learning."""

import io
import time
import warnings
from collections.abc import Iterable
from contextlib import redirect_stdout
from itertools import combinations
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch
from fastai.data.core import TfmdDL
from fastai.learner import Learner, load_learner
from fastai.text.data import SortedDL
from numba import njit
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.harness import compare, one_core, verdict
from fastbunch.core.data.loading.runtime import Batch, send
from fastbunch.core.train.run import Run
from fastbunch.strokes import (
    StrokeDataBunch,
    StrokeItem,
    demo_items,
    demo_words,
    read_strokes,
    recognition_learner,
    stroke_learner,
)
from fastbunch.strokes.commands import train
from fastbunch.strokes.readers.cursive import cursive

BS, N_CHARS = 32, 77
WORDS = "hello world quick brown jumps lazy night vixen paper after glove storm dwarf check major quiz".split()


def prepare(data: Path, scratch: Path) -> tuple[Path, Path]:
    """Writes 6,000 lines of noise, whose lengths are near N(640, 160)."""
    rng = np.random.default_rng(0)
    lengths = rng.normal(640, 160, 6000).clip(100).astype(int)
    lines = (np.c_[rng.random(n) < 0.04, rng.normal(0, 2, (n, 2))].astype(np.float32) for n in lengths)
    np.save(scratch / "strokes.npy", np.fromiter(lines, object))
    texts = ("".join(map(chr, 33 + rng.integers(N_CHARS, size=n // 21))) for n in lengths)
    (scratch / "sentences.txt").write_text("\n".join(texts))
    return scratch, data / "strokes" / "omniglot_latin.ndjson"


def speed(paths: tuple[Path, Path], device: str, rounds: int) -> list[bool]:
    dls = StrokeDataBunch.from_source(paths[0] / "strokes.npy", bs=BS, valid_pct=0, drop_last=False, device=device)
    met = _batches(dls, device, rounds)
    met += _item_transform(dls, device, rounds)
    _training_step(dls, rounds)
    return met


def _collate(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> Batch:
    """The five tensors, from lines and one-hot texts that were encoded beforehand."""
    lines, texts = zip(*samples, strict=True)
    y, c = pad_sequence(lines, batch_first=True), pad_sequence(texts, batch_first=True)
    x = pad(pad_sequence([line[:-1] for line in lines], batch_first=True), (0, 0, 1, 0))
    mask, c_mask = (
        (torch.arange(padded.shape[1]) < torch.tensor([len(part) for part in parts])[:, None]).float()
        for padded, parts in ((y, lines), (c, texts))
    )
    return x, c, c_mask, y, mask


def _count(batches: Iterable[Batch]) -> int:
    return sum(len(batch[0]) for batch in batches)


def _batches(dls: StrokeDataBunch, device: str, rounds: int) -> list[bool]:
    lengths = dls.train.items.lengths
    samples = [(line, torch.eye(N_CHARS)[ids]) for line, ids in map(dls.encoder, dls.train.items)]
    batch = [part.cpu() for part in dls.one_batch()]
    assert all(map(torch.equal, batch, _collate([samples[index] for index in dls.train.get_idxs()[:BS]])))

    sorted_dl = SortedDL(samples, res=lengths.tolist(), bs=BS, shuffle=True, create_batch=_collate, device=device)
    sampler = LengthGroupedSampler(BS, lengths=lengths.tolist())
    torch_dl = torch.utils.data.DataLoader(samples, BS, sampler=sampler, collate_fn=_collate)
    targets = {"fastai SortedDL": 6, "PyTorch, pad_sequence, LengthGroupedSampler": 8}
    contenders = {
        "dls.train": lambda: _count(dls.train),
        "fastai SortedDL": lambda: _count(sorted_dl),
        "PyTorch, pad_sequence, LengthGroupedSampler": lambda: _count(
            send(each, torch.device(device)) for each in torch_dl
        ),
        "limit: copying the five tensors": lambda: _count(
            [part.to(device, copy=True) for part in batch] for _ in range(100)
        ),
    }
    met = compare(f"Batches of {BS} lines", "lines", contenders, targets, rounds)

    def our_order() -> list[int]:
        dls.train.set_epoch(dls.train.epoch + 1)
        return dls.train.get_idxs()

    print(f"\n{'':44}{'padding':>16}{'batch-mates who meet again':>32}")
    for name, order in zip(contenders, [our_order, sorted_dl.get_idxs, lambda: list(sampler)], strict=False):
        epochs = [np.split(np.array(list(order())), range(BS, len(lengths), BS)) for _ in range(2)]
        padding = 1 - lengths.sum() / sum(lengths[rows].max() * len(rows) for rows in epochs[0])
        first, second = ({pair for rows in each for pair in combinations(sorted(rows.tolist()), 2)} for each in epochs)
        again = len(first & second) / len(first)
        line = f"{name:44}{padding:16.1%}{again:32.1%}"
        if order is our_order:
            met.append(padding <= 0.02 and again <= 0.3)
            line += f"   targets 2% and 30%: {verdict(met[-1])}"
        print(line)
    return met


def _item_transform(dls: StrokeDataBunch, device: str, rounds: int) -> list[bool]:
    """An item transform that does nothing, here and in a stock loader whose five tensors for each line are ready."""
    options: dict[str, Any] = {"bs": BS, "drop_last": False, "device": device}
    ours = StrokeDataBunch.from_source(dls.train.items, valid_pct=0, item_tfms=lambda item: item, **options).train
    ready = [tuple(part[0].cpu() for part in dls.one_batch())] * len(ours.items)
    stock = TfmdDL(ready, shuffle=True, num_workers=0, after_item=lambda tensor: tensor, **options)
    contenders = {"dls.train": lambda: _count(ours), "fastai TfmdDL, ready-made tensors": lambda: _count(stock)}
    targets = {"fastai TfmdDL, ready-made tensors": 1.0}
    return compare("With an item transform that does nothing", "lines", contenders, targets, rounds)


def _training_step(dls: StrokeDataBunch, rounds: int) -> None:
    """Times the parts of a step of the small model, on a batch of median length."""
    learn = stroke_learner(dls)
    model = learn.model.to(dls.device)
    by_length = np.argsort(dls.train.items.lengths)
    x, c, c_mask, y, mask = dls.test_dl(dls.train.items[by_length[len(by_length) // 2 :][:BS]]).one_batch()
    points, output = x.transpose(0, 1), model(x, c, c_mask).detach().requires_grad_()

    def backward(result: torch.Tensor) -> int:
        result.sum().backward()
        return BS

    contenders = {
        "the whole model and the loss": lambda: backward(learn.loss_func(model(x, c, c_mask), y, mask)),
        "the window layer": lambda: backward(model.window(points, c)[0]),
        "the loss": lambda: backward(learn.loss_func(output, y, mask)),
        "the loader": lambda: _count(dls.train),
    }
    title = f"Forward and backward on {BS}×{x.shape[1]} points; each ratio is a part's share of the whole"
    compare(title, "lines", contenders, {}, rounds)


@njit
def _warped_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Dynamic time warping between two runs of offsets."""
    costs = np.full((len(first) + 1, len(second) + 1), np.inf)
    costs[0, 0] = 0
    for i in range(len(first)):
        for j in range(len(second)):
            step = np.hypot(first[i, 0] - second[j, 0], first[i, 1] - second[j, 1])
            costs[i + 1, j + 1] = step + min(costs[i, j], costs[i, j + 1], costs[i + 1, j])
    return costs[-1, -1]


def read_back(ink: StrokeItem) -> str:
    """At each place of the text, the letter of the 26 that makes the font's version most like `ink`."""

    def distance(place: int, letter: str) -> float:
        spelt = ink.text[:place] + letter + ink.text[place + 1 :]
        return _warped_distance(ink.offsets, StrokeItem.from_strokes(cursive(spelt)).offsets)

    return "".join(min(ascii_lowercase, key=lambda each: distance(place, each)) for place in range(len(ink.text)))


def _losses(learn: Learner, items: Iterable[StrokeItem]) -> tuple[float, float]:
    """The loss with the right texts, and with every letter moved 13 places along the alphabet."""
    moved = str.maketrans(ascii_lowercase, ascii_lowercase[13:] + ascii_lowercase[:13])
    wrong = [StrokeItem(item.offsets, item.text.translate(moved)) for item in items]
    with learn.no_bar(), learn.no_logging():
        return learn.validate(dl=learn.dls.test_dl(items))[0], learn.validate(dl=learn.dls.test_dl(wrong))[0]


def _words(device: str) -> list[bool]:
    """Trains a reader and a writer on the synthetic words, and has the first read what the second writes."""
    items, strangers, seconds = demo_words(), demo_words(500, n_writers=50, seed=1), []
    learners = []
    for make, target in [(recognition_learner, "text"), (stroke_learner, "ink")]:
        torch.manual_seed(0)
        started = time.process_time()
        learners.append(learn := make(StrokeDataBunch.from_source(items, bs=16, target=target, device=device)))
        with one_core(), learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(4)
        seconds.append(time.process_time() - started)
    reader, writer = learners
    with reader.no_bar():
        error_rate = reader.validate(dl=reader.dls.test_dl(strangers))[1]
    texts = [item.text for item in strangers[:80]]
    found = reader.read([writer.write(text, seed=seed) for seed, text in enumerate(texts)])
    met = [error_rate < 0.05 and seconds[0] <= 120, writer.n_capped < 0.05 * len(texts)]
    print(f"\nRecognition of 50 unseen hands: {error_rate:.2%} wrong after {seconds[0]:.0f} s of CPU", end="")
    print(f"; targets 5% and 120: {verdict(met[0])}")
    print(f"After {seconds[1]:.0f} s, {writer.n_capped} of 80 words run to the cap; target 5%: {verdict(met[1])}")
    print(f"{sum(a == b for a, b in zip(found, texts, strict=True))} of them are read back exactly", flush=True)
    return met


def learning(paths: tuple[Path, Path], device: str) -> list[bool]:
    print("\n`fastbunch train strokes` on one core, not counting imports")
    warnings.filterwarnings("ignore", "load_learner")
    items, started = demo_items(), time.process_time()
    with one_core(), redirect_stdout(io.StringIO()):
        model = train(demo_items, Run("strokes", {}, out=str(paths[0] / "run"), device=device))[0]
    seconds, learn = time.process_time() - started, load_learner(model)
    seen = {word for item in items for word in item.text.split()}
    words = [word for word in WORDS if word not in seen]
    found = [read_back(learn.write(word, seed=0)) for word in words]
    share = np.mean([a == b for a, b in zip("".join(words), "".join(found), strict=True)])
    right, wrong = _losses(learn, StrokeDataBunch.from_source(items).valid.items)
    met = [seconds <= 120, share >= 0.9, wrong > right + 1]
    n_weights = sum(weight.numel() for weight in learn.model.parameters())
    print(f"{n_weights:,} weights, {seconds:.0f} s of CPU; target 120: {verdict(met[0])}")
    print(f"{len(words)} unseen words, read back by template: {' '.join(found)}")
    print(f"{share:.0%} of their letters are right; target 90%: {verdict(met[1])}")
    print(f"Validation loss {right:.2f}, with the wrong text {wrong:.2f}; target 1 more: {verdict(met[2])}", flush=True)

    torch.manual_seed(0)
    learn = stroke_learner(StrokeDataBunch.from_source(read_strokes(paths[1], scale="sample"), bs=16, device=device))
    with one_core(), learn.no_bar(), learn.no_logging():
        before = learn.validate()[0]
        learn.fit_one_cycle(15)
    right, wrong = _losses(learn, learn.dls.valid.items)
    met.append(right < before - 1 and right < wrong)
    print(f"\nOmniglot letters of unseen writers, 15 epochs: loss {before:.2f} to {right:.2f}")
    print(f"With the wrong letter {wrong:.2f}; target 1 less than at first, and less than that: {verdict(met[-1])}")
    return met + _words(device)
