"""Large data: how reading, batches and private memory grow with the corpus. Needs Linux, and 3 GB of scratch space."""

import multiprocessing
import os
import shutil
import tarfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import compare, count_elements, verdict
from fastbunch.core.io.files import cache_folder
from fastbunch.language.tokenizers import train_tokenizer
from fastbunch.music import MusicDataBunch, read_music
from fastbunch.text import MaskedTextDataBunch, demo_items, read_text

MB = 1 << 20


def prepare(data: Path, scratch: Path) -> Path:
    with tarfile.open(data / "music" / "nottingham.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    prose = "\n\n".join(demo_items().texts()).encode() + b"\n\n"
    for times in (1, 10):
        for copy in range(times):
            shutil.copytree(scratch / "nottingham", scratch / f"music{times}" / str(copy))
        (scratch / f"text{times}.txt").write_bytes(prose * (times * 4 * MB // len(prose)))
    return scratch


def speed(scratch: Path, device: str, rounds: int) -> list[bool]:
    met = _tenfold(scratch, "music", rounds) + _tenfold(scratch, "text", rounds)
    return met + _token_file(scratch) + _reopening(scratch, rounds)


def learning(scratch: Path, device: str) -> list[bool]:
    return []


def _anonymous(process: psutil.Process) -> int:
    """The resident bytes that no file backs. Mapped data is shared between processes, and the system can drop it."""
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return memory.rss - memory.shared


def _peak(work: Callable[..., Any], *arguments: Any) -> float:
    """The most private megabytes that this process, or any one of its workers, held during `work`."""
    own, peak, done = psutil.Process(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], *map(_anonymous, [own, *own.children()]))

    threading.Thread(target=watch, daemon=True).start()
    work(*arguments)
    done.set()
    return peak[0] / MB


def peak_in_new_process(work: Callable[..., Any], *arguments: Any) -> float:
    shutil.rmtree(cache_folder(), ignore_errors=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, work, *arguments).result()


def _loaders(source: Path) -> Any:
    if source.is_dir():
        return MusicDataBunch.from_source(source, bs=64, bptt=512, valid_pct=0, device="cpu")
    tokenizer = train_tokenizer(demo_items().texts(), vocab_size=1000)
    return MaskedTextDataBunch.from_source(
        source, bs=64, block_size=512, tokenizer=tokenizer, valid_pct=0, device="cpu"
    )


def _one_epoch(source: Path) -> None:
    count_elements(_loaders(source).train)


def _tenfold(scratch: Path, kind: str, rounds: int) -> list[bool]:
    read, suffix = (read_music, "") if kind == "music" else (read_text, ".txt")
    usual, large = (scratch / f"{kind}{times}{suffix}" for times in (1, 10))

    def cold(source: Path) -> int:
        shutil.rmtree(cache_folder(), ignore_errors=True)
        return len(read(source, n_workers=1))

    contenders = {"ten times the corpus": lambda: cold(large), "the usual corpus": lambda: cold(usual)}
    met = compare(
        f"Reading {kind}, cold cache", "items", contenders, {"the usual corpus": round(10 / 12, 3)}, min(rounds, 3)
    )
    sizes = [peak_in_new_process(_one_epoch, source) for source in (usual, large)]
    small, big = _loaders(usual), _loaders(large)
    contenders = {
        "ten times the corpus": lambda: count_elements(big.train),
        "the usual corpus": lambda: count_elements(small.train),
    }
    met += compare(f"Batches of {kind}", "tokens", contenders, {"the usual corpus": 0.9}, rounds)
    more = len(big.train_ds) - len(small.train_ds)
    print(
        f"Peak private memory, from a cold cache to the end of an epoch: {sizes[0]:.0f} MB, then {sizes[1]:.0f} MB",
        end="",
    )
    print(f" for {more:,} more items ({(sizes[1] - sizes[0]) * MB / more:,.0f} bytes each)")
    return met


def _train_on(path: Path) -> None:
    from fastai.callback.training import ShortEpochCallback

    from fastbunch import CheckpointCallback
    from fastbunch.text import mlm_learner

    tokenizer = train_tokenizer(demo_items().texts(), vocab_size=1000)
    dls = MaskedTextDataBunch.from_source(path, bs=2, block_size=512, tokenizer=tokenizer, device="cpu")
    learn = mlm_learner(dls)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=[ShortEpochCallback(20 / len(dls.train)), CheckpointCallback(path.with_suffix(""))])


def _token_file(scratch: Path) -> list[bool]:
    peaks, rng = [], np.random.default_rng(0)
    for n_rows in (1 << 10, 1 << 21):
        rows = np.lib.format.open_memmap(path := scratch / f"tokens{n_rows}.npy", "w+", np.uint16, (n_rows, 512))
        for first in range(0, n_rows, 1 << 10):
            rows[first : first + (1 << 10)] = rng.integers(5, 1000, (1 << 10, 512), np.uint16)
        del rows
        started = time.perf_counter()
        peaks.append(peak_in_new_process(_train_on, path))
        print(f"\n{n_rows:,} rows of 512 tokens, read, split and trained on for 20 steps:", end=" ")
        print(f"peak private memory {peaks[-1]:.0f} MB, {time.perf_counter() - started:.0f} s", end="")
        path.unlink()
    print(f"\n2 GiB cost {peaks[1] - peaks[0]:.0f} MB more   target under 300: {verdict(peaks[1] - peaks[0] < 300)}")
    return [peaks[1] - peaks[0] < 300]


def _reopening(scratch: Path, rounds: int) -> list[bool]:
    tunes, root = sorted((scratch / "nottingham").glob("*.mid"))[:1000], scratch / "many"
    for number in range(100):
        (root / str(number)).mkdir(parents=True)
        for tune in tunes:
            shutil.copyfile(tune, root / str(number) / tune.name)

    def list_and_stat() -> int:
        return sum(bool(os.stat(os.path.join(folder, name))) for folder, _, names in os.walk(root) for name in names)

    read_music(root)
    contenders = {"read_music, warm cache": lambda: len(read_music(root)), "listing and stat-ing": list_and_stat}
    return compare("Reopening 100,000 files", "files", contenders, {"listing and stat-ing": round(1 / 3, 3)}, rounds)
