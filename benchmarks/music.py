"""Music: the Nottingham tunes for speed, and those and the chorales for learning."""

import math
import shutil
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from fastai.text.data import LMDataLoader
from miditok import REMI, TokenizerConfig

from benchmarks.harness import compare, count_elements, fit_for, verdict
from fastbunch.core.io.files import cache_folder
from fastbunch.music import MusicDataBunch, MusicItemList, demo_items, music_learner, read_music

BS, BPTT = 64, 512


def prepare(data: Path, scratch: Path) -> Path:
    with tarfile.open(data / "music" / "nottingham.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    return scratch / "nottingham"


def speed(folder: Path, device: str, rounds: int) -> list[bool]:
    return _reading(folder, rounds) + _batches(folder, device, rounds)


def _reading(folder: Path, rounds: int) -> list[bool]:
    files = sorted(folder.glob("*.mid"))
    # The nearest that REMI comes to our encoding: sixteenths, the piano's keys, no velocities.
    config = TokenizerConfig(beat_res={(0, 32): 4}, use_velocities=False, use_pitchdrum_tokens=False)
    default, alike = REMI(), REMI(config)

    def cold() -> int:
        shutil.rmtree(cache_folder(), ignore_errors=True)
        return len(read_music(folder, n_workers=1))

    contenders = {
        "read_music, cold cache": cold,
        "MidiTok REMI, defaults": lambda: sum(bool(default.encode(path)) for path in files),
        "MidiTok REMI, sixteenths, no velocities": lambda: sum(bool(alike.encode(path)) for path in files),
        "read_music, warm cache": lambda: len(read_music(folder)),
        "limit: reading the files' bytes": lambda: sum(bool(path.read_bytes()) for path in files),
    }
    return compare("MIDI files to tokens", "files", contenders, {"MidiTok REMI, defaults": 12}, rounds)


def _batches(folder: Path, device: str, rounds: int) -> list[bool]:
    dls = MusicDataBunch.from_source(folder, bs=BS, bptt=BPTT, valid_pct=0, device=device)
    tensors = [item.to_tensor() for item in dls.train_ds.items]
    peer = LMDataLoader(tensors, lens=[len(each) for each in tensors], bs=BS, seq_len=BPTT, shuffle=True, device=device)
    batch = [part.cpu() for part in dls.one_batch()]
    contenders = {
        "dls.train, with positions and transposition": lambda: count_elements(dls.train),
        "fastai LMDataLoader, with neither": lambda: count_elements(peer),
        "limit: copying the three tensors": lambda: count_elements(
            [part.to(device, copy=True) for part in batch] for _ in range(100)
        ),
    }
    return compare(f"Batches of {BS}×{BPTT}", "tokens", contenders, {"fastai LMDataLoader, with neither": 25}, rounds)


def _trigrams(items: MusicItemList) -> Iterator[tuple[int, int, int]]:
    """Each token that validation scores, after the two before it."""
    for item in items:
        ids = [-1, *item.ids.tolist()]
        yield from zip(ids, ids[1:], ids[2:], strict=False)


def trigram_loss(train: MusicItemList, valid: MusicItemList) -> float:
    """Cross-entropy of a trigram model with Witten-Bell smoothing."""
    grams = Counter(gram[start:] for gram in _trigrams(train) for start in range(3))
    totals: Counter[tuple[int, ...]] = Counter()
    kinds = Counter(gram[:-1] for gram in grams)
    for gram, count in grams.items():
        totals[gram[:-1]] += count
    losses = []
    for gram in _trigrams(valid):
        chance = 1 / len(train.vocab)
        for start in (2, 1, 0):
            if seen := totals[gram[start:-1]]:
                chance = (grams[gram[start:]] + kinds[gram[start:-1]] * chance) / (seen + kinds[gram[start:-1]])
        losses.append(-math.log(chance))
    return sum(losses) / len(losses)


def learning(folder: Path, device: str) -> list[bool]:
    print("\nValidation loss after a minute of training, on all cores")
    met = []
    for name, items, limit in [("chorales", demo_items(), 1.1), ("Nottingham", read_music(folder), math.inf)]:
        for seed in range(3):
            torch.manual_seed(seed)
            dls = MusicDataBunch.from_source(items, bs=12, bptt=128, seed=seed, device=device)
            epochs, loss = fit_for(music_learner(dls), 60)
            trigram = trigram_loss(dls.train_ds.items, dls.valid_ds.items)
            met.append(loss <= limit and loss < trigram)
            print(
                f"{name}, seed {seed}: {loss:.3f} after {epochs:.1f} epochs; trigram {trigram:.3f}: {verdict(met[-1])}",
                flush=True,
            )
    return met
