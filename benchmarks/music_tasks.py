"""What a model learns of conditions, infilling and accompaniment. `benchmarks.music` runs these."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.data.block import DataBlock
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import cross_entropy

from benchmarks.harness import one_core, verdict
from fastbunch import dataset_splitter
from fastbunch.core.data.loading.databunch import validation_loader
from fastbunch.music import MusicBlock, MusicDataBunch, demo_items, music_learner, read_music, read_scores
from fastbunch.music.notes import from_npenc

FAMILIES = "jigs", "reels", "waltzes"


def _trained(dls: Any, epochs: int, title: str) -> Any:
    torch.manual_seed(0)
    learn, started = music_learner(dls), time.process_time()
    with one_core(), learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs)
    print(f"\n{title}: {epochs} epochs in {time.process_time() - started:.0f} s of CPU", flush=True)
    return learn


def _loss(learn: Any, items: Any) -> float:
    with learn.no_bar(), learn.no_logging():
        return learn.validate(dl=validation_loader(learn.dls, items))[0]


def families(folder: Path) -> pd.DataFrame:
    """The family of each of Nottingham's tunes, which starts its file's name."""
    names = sorted(path.name for path in folder.glob("*.mid"))
    return pd.DataFrame({"file": names, "family": [re.match("reels|[a-z]+", name)[0] for name in names]})


def _rhythm(piece: Any) -> np.ndarray:
    """Of the first 300 tokens: how the onsets repeat after each lag, and how common each length is."""
    notes = from_npenc(piece.to_npenc()[:149])
    struck = np.bincount(notes.onset, minlength=49).astype(float)
    repeats = [struck[lag:] @ struck[:-lag] / (struck @ struck) for lag in range(1, 49)]
    return np.r_[repeats, np.bincount(notes.length.clip(0, 17), minlength=18) / len(notes)]


def conditioning(folder: Path, device: str, epochs: int = 4) -> list[bool]:
    tunes = read_music(folder, metadata=families(folder))
    dls = MusicDataBunch.from_source(tunes, condition="family", bs=12, bptt=128, device=device)
    learn, valid = _trained(dls, epochs, "Nottingham, conditioned on the tune's family"), dls.valid_ds.items
    shuffled = list(valid)
    for piece, number in zip(shuffled, np.random.default_rng(0).permutation(len(valid)), strict=True):
        piece.meta = valid[number].meta
    own, other = _loss(learn, valid), _loss(learn, read_music(shuffled))
    print(f"Validation loss {own:.4f}, and {other:.4f} with shuffled conditions: {verdict(own < other)}")

    def labelled(items: Any) -> tuple[list[np.ndarray], list[str]]:
        kept = [piece for piece in items if piece["family"] in FAMILIES]
        return [_rhythm(piece) for piece in kept], [piece["family"] for piece in kept]

    judge = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))
    accuracy = judge.fit(*labelled(dls.train_ds.items)).score(*labelled(valid))
    print(f"A logistic regression on rhythm tells {accuracy:.0%} of the held-out jigs, reels and waltzes")
    shares = []
    for family in FAMILIES:
        samples = [learn.generate(condition={"family": family}, n_tokens=300, seed=seed) for seed in range(30)]
        shares.append(np.mean(judge.predict([_rhythm(piece) for piece in samples]) == family))
    each = ", ".join(f"{family} {share:.0%}" for family, share in zip(FAMILIES, shares, strict=True))
    print(f"It agrees with {np.mean(shares):.0%} of 90 samples ({each}); target 70%: {verdict(np.mean(shares) >= 0.7)}")
    return [own < other, np.mean(shares) >= 0.7]


def _holes(loader: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each row that has a hole and only one piece, with the places of its two control tokens."""
    for batch in loader:
        for row in torch.stack(batch, 1):
            controls = (row[0] >= len(loader.music_vocab)).nonzero()[:, 0].tolist()
            if controls and loader.vocab.bos_idx not in row[0]:
                yield row, *controls


def infilling(device: str, epochs: int = 12) -> list[bool]:
    options = {"bptt": 192, "device": device}
    dls = MusicDataBunch.from_source(demo_items(), infill=0.5, bs=8, **options)
    learn = _trained(dls, epochs, "The chorales, with a hole in half of the rows")
    held_out = MusicDataBunch.from_source(dls.valid_ds.items, infill=1, transpose_range=None, valid_pct=0, **options)
    both, left, n_tokens = 0.0, 0.0, 0
    with learn.evaluating() as model:
        for row, back, fill in (hole for _ in range(3) for hole in _holes(held_out.train)):
            plain = torch.cat([row[:, back + 1 : fill], row[:, fill + 1 :]], 1)
            hidden = slice(fill + 1 - row.shape[1], -1)  # The last target is the first token of what follows
            losses = (
                cross_entropy(model(*each[:2, None])[0, hidden], each[2, hidden], reduction="sum").item()
                for each in (row, plain)
            )
            both, left, n_tokens = both + next(losses), left + next(losses), n_tokens + len(row[2, hidden])
    figures = f"{both / n_tokens:.4f}, and {left / n_tokens:.4f} from the left context alone"
    print(f"Loss on {n_tokens:,} tokens of hidden bars of held-out chorales: {figures}: {verdict(both < left)}")
    return [both < left]


def _in_chord(melody: Any, chords: Any) -> np.ndarray:
    """For each note of `melody`, whether a note of its pitch class sounds in `chords` as it starts."""
    onsets = melody.time[:, None] / melody.ticks_per_quarter + 1e-3
    starts, ends = chords.notes[:, :2].cumsum(1).T / chords.ticks_per_quarter
    return ((starts <= onsets) & (onsets < ends) & (chords.pitch % 12 == melody.pitch[:, None] % 12)).any(1)


def _melody(score: Any) -> Any:
    return score.select(0)


def _chords(score: Any) -> Any:
    return score.select(1)


def accompaniment(folder: Path, device: str, epochs: int = 3) -> list[bool]:
    scores = read_scores(folder)
    scores = scores[np.array([len(score.tracks) == 2 for score in scores])]
    blocks = [MusicBlock(tokenizer="musicautobot", bptt=bptt) for bptt in (96, 64)]
    dblock = DataBlock(blocks, get_x=_melody, get_y=_chords, splitter=dataset_splitter())
    learn = _trained(dblock.dataloaders(scores, bs=16, device=device), epochs, "Nottingham's melodies to their chords")
    valid = list(learn.dls.valid_ds.items)
    others = [  # The next tune in the same metre, so that only its notes can mislead
        next(each for each in valid[at + 1 :] + valid if each.metres[0].tolist() == score.metres[0].tolist())
        for at, score in enumerate(valid)
    ]
    mixed = [
        replace(score, notes=np.r_[other.notes[other.track == 0], score.notes[score.track == 1]])
        for score, other in zip(valid, others, strict=True)
    ]
    own, other = _loss(learn, read_scores(valid)), _loss(learn, read_scores(mixed))
    print(f"Validation loss {own:.4f}, and {other:.4f} with another tune's melody: {verdict(own < other)}")

    melodies = [_melody(score).trim_to_beat(48) for score in valid[::4]]
    made = [learn.generate(melody, seed=0).select(1) for melody in melodies]
    real = [_chords(score) for score in valid[::4]]
    # By chance: the same chords, under the same melody two bars or so later. So the key is right, and nothing else.
    later = [
        replace(each, notes=np.c_[each.time, each.duration, np.roll(each.pitch, 13), each.notes[:, 3:]])
        for each in melodies
    ]
    ours, chance, theirs = (
        np.concatenate(list(map(_in_chord, *pair))).mean()
        for pair in ((melodies, made), (later, made), (melodies, real))
    )
    figures = f"{ours:.0%}; {chance:.0%} if the melody's pitches are rotated; {theirs:.0%} with the tunes' own chords"
    print(f"Notes of {len(melodies)} melodies that are in the generated chord: {figures}: {verdict(ours > chance)}")
    return [own < other, ours > chance]
