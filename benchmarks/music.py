"""Music: Nottingham's tunes and the chorales for the 312 ids, Freedoom's pieces for REMI, and MAESTRO's playing."""

import math
import shutil
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import symusic
import torch
from fastai.data.core import TfmdDL
from fastai.text.data import LMDataLoader
from miditok import REMI, TSD, MIDILike, TokenizerConfig

from benchmarks import music_tasks
from benchmarks.harness import compare, count_elements, fit_for, one_core, verdict
from fastbunch.core.io.files import cache_folder
from fastbunch.music import MusicDataBunch, TokenizeScore, demo_items, music_learner, read_music, read_scores
from fastbunch.music.composing.band import band_piece
from fastbunch.music.tokenizing.streams import tokens_of

BS, BPTT = 64, 512
FULL = {"use_programs": True, "use_tempos": True, "use_time_signatures": True}


def prepare(data: Path, scratch: Path) -> Path:
    for name in ("nottingham", "freedoom"):
        with tarfile.open(data / "music" / f"{name}.tar.xz") as archive:
            archive.extractall(scratch, filter="data")
    shutil.copytree(data / "music" / "maestro", scratch / "maestro", copy_function=shutil.copyfile)
    (scratch / "maestro").chmod(0o700)
    _write_small_corpora(scratch)
    return scratch


def _with_controls(score: Any, number: int, per_note: float) -> Any:
    """`score` with a controller that sweeps up and down on each track, `per_note` times as often as there are notes."""
    end, rows = score.time.max(), []
    for track, n_notes in enumerate(np.bincount(score.track)):
        steps = np.arange(int(per_note * n_notes))
        values = 63.5 + 63.5 * np.sin(steps / 6)
        rows.append(np.column_stack([steps * end / len(steps), 0 * steps + number, values, 0 * steps + track]))
    return replace(score, controls=np.concatenate(rows).astype(np.int32))


def _write_small_corpora(scratch: Path) -> None:
    bands = read_scores(scratch / "freedoom")
    for number, index in enumerate(np.abs(bands.lengths - 2600).argsort()[:31]):
        (scratch / "small").mkdir(exist_ok=True)
        shutil.copy(bands[index].source, scratch / "small")
        _with_controls(band_piece(number, n_bars=140), 11, 1).to_midi(scratch / "swelling" / f"{number}.mid")
    for number, score in enumerate(read_scores(scratch / "maestro")):
        for part in range(4):
            notes = score.notes[500 * part : 500 * (part + 1)]
            excerpt = replace(score, notes=notes - np.int32([notes[0, 0], 0, 0, 0, 0]))
            _with_controls(excerpt, 64, 6).to_midi(scratch / "pedalling" / f"{number}-{part}.mid")


def speed(folder: Path, device: str, rounds: int) -> list[bool]:
    tunes, band = folder / "nottingham", folder / "freedoom"
    met = _reading(tunes, rounds) + _tokenising(folder, rounds) + _performances(folder / "maestro", rounds)
    met += _batches(tunes, band, device, rounds) + _tasks(tunes, band, device, rounds)
    met += _users_transform(tunes, band, device, rounds)
    return met + _same_ids(band) + _same_ids(tunes) + _round_trip(band)


def _reading(folder: Path, rounds: int) -> list[bool]:
    files = sorted(folder.glob("*.mid"))
    # The nearest that REMI comes to our encoding: sixteenths, the piano's keys, no velocities.
    alike = REMI(TokenizerConfig(beat_res={(0, 32): 4}, use_velocities=False, use_pitchdrum_tokens=False))

    def cold() -> int:
        shutil.rmtree(cache_folder(), ignore_errors=True)
        return len(read_music(folder, n_workers=1))

    peer = "MidiTok REMI, sixteenths, no velocities"
    contenders = {
        "read_music, cold cache": cold,
        peer: lambda: sum(bool(alike.encode(path)) for path in files),
        "read_music, warm cache": lambda: len(read_music(folder)),
        "limit: reading the files' bytes": lambda: sum(bool(path.read_bytes()) for path in files),
    }
    return compare("Nottingham's MIDI files to the 312 ids", "files", contenders, {peer: 20}, rounds)


def _cold_ids(title: str, folder: Path, name: str, theirs: Any, target: float | None, rounds: int) -> list[bool]:
    files, ours = sorted(folder.glob("*.mid")), TokenizeScore(name).vocab

    def cold() -> int:
        shutil.rmtree(cache_folder(), ignore_errors=True)
        return len(tokens_of(read_scores(folder), ours))

    peer = f"MidiTok's {type(theirs).__name__}, nothing written"
    contenders = {
        f"read_scores and {name}, into a cold cache": cold,
        peer: lambda: sum(bool(theirs.encode(path)) for path in files),
        "limit: symusic parsing the files": lambda: sum(symusic.Score(path).tpq > 0 for path in files),
    }
    return compare(title, "files", contenders, {peer: target} if target else {}, rounds)


CORPORA = {
    "freedoom": ("Freedoom", 30),
    "small": ("The 31 files of Freedoom that are nearest to 2,600 notes", 25),
    "swelling": ("31 synthetic pieces of 2,600 notes, with a controller event for each", 25),
    "maestro": ("Ten performances of MAESTRO", None),
    "pedalling": ("40 excerpts of 500 of their notes, with six synthetic pedal events for each", 10),
    "nottingham": ("Nottingham", None),
}


def _tokenising(folder: Path, rounds: int) -> list[bool]:
    met, theirs = [], REMI(TokenizerConfig(**FULL))
    for name, (title, target) in CORPORA.items():
        met += _cold_ids(f"{title}, to REMI's ids", folder / name, "remi", theirs, target, rounds)
    return met


def _in_seconds(path: Path) -> list[np.ndarray]:
    """The pitch, velocity, start and end of each note, and the start and end of each press of the pedal."""
    score = symusic.Score(path)
    ((tempo,), (track,)) = score.tempos or [symusic.Tempo(0, 120)], score.tracks
    tick = tempo.mspq / score.tpq / 1e6
    notes = sorted((note.pitch, note.start * tick, note.end * tick, note.velocity) for note in track.notes)
    return [np.array(notes), np.array([(pedal.start * tick, pedal.end * tick) for pedal in track.pedals])]


def _performances(folder: Path, rounds: int) -> list[bool]:
    theirs = MIDILike(TokenizerConfig(use_sustain_pedals=True, beat_res={(0, 2): 48}, num_velocities=127))
    met = _cold_ids("MAESTRO, to a performance's ids", folder, "performance", theirs, 10, rounds)
    ours, worst, counts = TokenizeScore("performance"), 0.0, np.zeros(2, int)
    for path in sorted(folder.glob("*.mid")):
        back = ours.decode(ours(path)).to_midi(folder.parent / "back.mid")
        for kind, (before, after) in enumerate(zip(_in_seconds(path), _in_seconds(back), strict=True)):
            worst = max(worst, np.abs(before - after).max() if before.shape == after.shape else np.inf)
            counts[kind] += len(before)
    met.append(worst <= 0.005 + 1e-9)
    print(f"{counts[0]:,} notes and {counts[1]:,} pedals come back within {1000 * worst:.2f} ms: {verdict(met[-1])}")
    return met


def _tasks(tunes: Path, band: Path, device: str, rounds: int) -> list[bool]:
    met = []
    for items, condition in (
        (read_music(tunes, metadata=music_tasks.families(tunes)), "family"),
        (read_scores(band), "instruments"),
    ):
        loaders = partial(MusicDataBunch.from_source, items, bs=BS, bptt=BPTT, valid_pct=0, device=device)
        for options in ({"condition": condition}, {"infill": 0.5}, {"condition": condition, "infill": 0.5}):
            contenders = {"ours": loaders(**options).train, "the plain stream": loaders().train}
            work = {name: partial(count_elements, loader) for name, loader in contenders.items()}
            met += compare(f"Batches with {options}", "tokens", work, {"the plain stream": 0.5}, rounds)
    return met


def _batches(tunes: Path, band: Path, device: str, rounds: int) -> list[bool]:
    loaders = partial(MusicDataBunch.from_source, bs=BS, bptt=BPTT, valid_pct=0, device=device)
    dls, remi = loaders(tunes), loaders(band, tokenizer="remi", velocity_shifts=(-2, 2), tempo_shifts=(-2, 2))
    at_bars = loaders(band, tokenizer="remi", start_at_bar=True)
    tensors = [item.to_tensor() for item in dls.train_ds.items]
    peer = LMDataLoader(tensors, lens=[len(each) for each in tensors], bs=BS, seq_len=BPTT, shuffle=True, device=device)
    batch = torch.stack(dls.one_batch()).cpu()
    contenders = {
        "the 312 ids, with positions and transposition": lambda: count_elements(dls.train),
        "fastai LMDataLoader, with neither": lambda: count_elements(peer),
        "limit: copying the three tensors": lambda: count_elements(batch.to(device, copy=True) for _ in range(100)),
    }
    met = compare(f"Batches of {BS}×{BPTT}", "tokens", contenders, {"fastai LMDataLoader, with neither": 45}, rounds)
    contenders = {
        "REMI, with all three shifts": lambda: count_elements(remi.train),
        "the 312 ids": lambda: count_elements(dls.train),
        "REMI, in rows that start at a bar": lambda: count_elements(at_bars.train),
    }
    return met + compare("The same from Freedoom's scores", "tokens", contenders, {"the 312 ids": 0.5}, rounds)


def _users_transform(tunes: Path, band: Path, device: str, rounds: int) -> list[bool]:
    met = []
    for folder, tokenizer in ((tunes, "musicautobot"), (band, "remi")):
        loaders = partial(MusicDataBunch.from_source, folder, tokenizer=tokenizer, valid_pct=0, device=device)
        ours, plain = loaders(bs=BS, bptt=BPTT, item_tfms=lambda item: item).train, loaders(bs=BS, bptt=BPTT).train
        rows = [row for batch in plain for row in zip(*(part.cpu() for part in batch), strict=True)]
        stock, peer = TfmdDL(rows, bs=BS, shuffle=True, num_workers=0, device=device), "TfmdDL, with ready-made rows"
        contenders = {
            "with an item transform that does nothing": partial(count_elements, ours),
            peer: partial(count_elements, stock),
            "without it": partial(count_elements, plain),
        }
        met += compare(f"An epoch of {folder.name}", "tokens", contenders, {peer: 1}, rounds)
    return met


def _same_ids(folder: Path) -> list[bool]:
    scores, n_files, met = read_scores(folder), len(list(folder.glob("*.mid"))), []
    for kind in (REMI, TSD):
        ours, theirs = TokenizeScore(kind.__name__), kind(TokenizerConfig(**FULL))
        n_same = sum(ours(score).tolist() == theirs.encode(score.to_symusic()).ids for score in scores)
        met.append(n_same == n_files)
        print(
            f"{kind.__name__}: MidiTok's ids for {n_same:,} of {n_files:,} scores of {folder.name}: {verdict(met[-1])}"
        )
    return met


def _notes(score: Any) -> Counter[tuple[float, int, int, int]]:
    """The onset in quarter notes, the instrument, the pitch and the velocity of each note of a symusic score."""
    notes: Counter[tuple[float, int, int, int]] = Counter()
    for track in score.tracks:
        table, program = track.notes.numpy(), -1 if track.is_drum else track.program
        columns = (table["time"] / score.tpq, table["pitch"], table["velocity"])
        notes.update((time, program, *rest) for time, *rest in zip(*(each.tolist() for each in columns), strict=True))
    return notes


def _round_trip(folder: Path) -> list[bool]:
    """From a file to our ids to a MIDI file, against the notes that MidiTok keeps, as it rounds them."""
    ours, theirs, n_kept, n_back = TokenizeScore("remi"), REMI(TokenizerConfig(**FULL)), 0, 0
    for score in read_scores(folder):
        kept = _notes(theirs.preprocess_score(score.to_symusic()))
        back = _notes(symusic.Score(ours.decode(ours(score)).to_midi(folder.parent / "back.mid")))
        n_kept, n_back = n_kept + kept.total(), n_back + (kept & back).total()
    met = n_back >= 0.99 * n_kept
    print(f"Back with their onset, instrument, pitch and velocity bin: {n_back:,} of {n_kept:,} notes: {verdict(met)}")
    return [met]


def _trigrams(pieces: Iterable[list[int]]) -> Iterator[tuple[int, int, int]]:
    """Each token that validation scores, after the two before it."""
    for ids in pieces:
        yield from zip([-1, *ids], ids, ids[1:], strict=False)


def _pieces(items: Any, tokenizer: Any) -> list[list[int]]:
    ids, starts, lengths = (items if tokenizer is None else tokens_of(items, tokenizer)).column("ids")
    return [ids[start : start + length].tolist() for start, length in zip(starts, lengths, strict=True)]


def trigram_loss(dls: Any) -> float:
    """The validation loss of a trigram model with Witten-Bell smoothing."""
    train, valid = (_pieces(loader.dataset.items, loader.tokenizer) for loader in dls.loaders)
    grams: Counter[tuple[int, ...]] = Counter()
    for trigram, count in Counter(_trigrams(train)).items():
        grams.update({trigram[start:]: count for start in range(3)})
    totals: Counter[tuple[int, ...]] = Counter()
    kinds = Counter(gram[:-1] for gram in grams)
    for gram, count in grams.items():
        totals[gram[:-1]] += count
    losses = []
    for gram in _trigrams(valid):
        chance = 1 / len(dls.vocab)
        for start in (2, 1, 0):
            if seen := totals[gram[start:-1]]:
                chance = (grams[gram[start:]] + kinds[gram[start:-1]] * chance) / (seen + kinds[gram[start:-1]])
        losses.append(-math.log(chance))
    return sum(losses) / len(losses)


def _band(folder: Path, device: str) -> list[bool]:
    torch.manual_seed(0)
    dls = MusicDataBunch.from_source(folder, tokenizer="remi", bs=6, bptt=256, device=device)
    with one_core():
        epochs, loss = fit_for(music_learner(dls), 300)
    trigram = trigram_loss(dls)
    met = loss <= 0.8 * trigram
    print(f"\nFreedoom in REMI after five minutes on one core: {loss:.3f} after {epochs:.1f} epochs")
    print(f"That is {1 - loss / trigram:.0%} below a trigram's {trigram:.3f}; target 20%: {verdict(met)}", flush=True)
    return [met]


def _pretrained(folder: Path, device: str) -> list[bool]:
    """DistilGPT-2 at the default rates: first as it comes, and then after it has learnt from other tunes."""
    tunes, met = read_music(folder / "nottingham"), []
    loaders = partial(MusicDataBunch.from_source, bs=8, bptt=128, device=device)
    model: Any = "distilbert/distilgpt2"
    for start, name in ((0, "DistilGPT-2"), (40, "the same after other tunes")):
        for method in ("fine_tune", "fit_one_cycle"):
            torch.manual_seed(0)
            learn = music_learner(loaders(tunes[start : start + 40]), model)
            with learn.no_bar(), learn.no_logging():
                before = learn.validate()[0]
                getattr(learn, method)(1)
                after = learn.validate()[0]
            met.append(after < before)
            print(f"{name}, {method}: loss from {before:.3f} to {after:.3f}: {verdict(met[-1])}", flush=True)
        learn.model.save_pretrained(model := folder / "tuned")
    return met


def learning(folder: Path, device: str) -> list[bool]:
    print("\nValidation loss after a minute of training, on all cores")
    met = []
    for name, items, limit in [
        ("chorales", demo_items(), 1.1),
        ("Nottingham", read_music(folder / "nottingham"), math.inf),
    ]:
        for seed in range(3):
            torch.manual_seed(seed)
            dls = MusicDataBunch.from_source(items, bs=12, bptt=128, seed=seed, device=device)
            epochs, loss = fit_for(music_learner(dls), 60)
            trigram = trigram_loss(dls)
            met.append(loss <= limit and loss < trigram)
            print(
                f"{name}, seed {seed}: {loss:.3f} after {epochs:.1f} epochs; trigram {trigram:.3f}: {verdict(met[-1])}",
                flush=True,
            )
    tunes = folder / "nottingham"
    met += music_tasks.conditioning(tunes, device) + music_tasks.infilling(device)
    met += music_tasks.accompaniment(tunes, device)
    return met + _band(folder / "freedoom", device) + _pretrained(folder, device)
