"""A Parquet corpus beside `datasets`, on a Dask cluster, and after a change. Needs 12 GB of scratch space."""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import compare, count_elements, verdict
from benchmarks.large import MB, peak_in_new_process
from fastbunch import mix
from fastbunch.cli import main
from fastbunch.core.io.files import cache_folder
from fastbunch.language.readers import pack_text
from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.text import MaskedTextDataBunch, TextItem, read_text

TOKENIZER = "FacebookAI/roberta-base"


def documents(words: np.ndarray, seed: int, count: int, mean_words: int) -> list[str]:
    """Synthetic: runs of 12 words from random places in real books."""
    rng = np.random.default_rng(seed)
    starts = (rng.integers(len(words) - 12, size=n) for n in rng.integers(mean_words // 24, mean_words // 8, count) + 1)
    return [" ".join(words[(each[:, None] + np.arange(12)).ravel()]) for each in starts]


def book_words(data: Path) -> np.ndarray:
    books = [(data / "text" / name).read_text("latin1") for name in ("alice29.txt", "lcet10.txt", "plrabn12.txt")]
    return np.array(" ".join(books).replace("\x1a", "").split(), object)


def prepare(data: Path, scratch: Path) -> tuple[Path, np.ndarray]:
    words = book_words(data)
    for name in ("large", "small"):
        (scratch / name).mkdir()
    for number in range(40):  # About 13 MB of text each
        path = scratch / "large" / f"part-{number:02}.parquet"
        pq.write_table(pa.table({"text": documents(words, number, 5500, 400)}), path, row_group_size=1000)
        if number < 4:
            shutil.copy(path, scratch / "small")
    return scratch, words


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _loaders(source: Any, tokenizer: Any) -> Any:
    return MaskedTextDataBunch.from_source(source, tokenizer=tokenizer, block_size=512, bs=32, device="cpu")


def _ours(folder: Path, tokenizer: Any) -> None:
    next(iter(_loaders(folder, tokenizer).train))


def _group(rows: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
    ids = list(chain.from_iterable(rows["input_ids"]))
    return {"input_ids": [ids[start : start + 512] for start in range(0, len(ids) - 511, 512)]}


def _theirs(folder: Path, tokenizer: Any) -> None:
    """Load, map and group, as transformers' example for masked language models does, without attention masks."""
    import datasets
    import torch
    from transformers import DataCollatorForLanguageModeling

    datasets.disable_progress_bars()
    files, options = list(map(str, sorted(folder.iterdir()))), {"batched": True, "num_proc": os.cpu_count()}
    table = datasets.Dataset.from_parquet(files, cache_dir=str(folder.with_name("datasets")))
    encode = partial(tokenizer, return_attention_mask=False, verbose=False)
    rows = table.map(encode, input_columns="text", remove_columns="text", **options).map(_group, **options)
    collator = DataCollatorForLanguageModeling(tokenizer)
    next(iter(torch.utils.data.DataLoader(rows, 32, shuffle=True, collate_fn=collator)))


def _timed_ours(folder: Path) -> None:
    tokenizer = load_tokenizer(TOKENIZER)
    folder.with_suffix(".seconds").write_text(str(_seconds(partial(_ours, folder, tokenizer))))


def beside_datasets(scratch: Path, rounds: int) -> list[bool]:
    peaks = [peak_in_new_process(_timed_ours, scratch / name) for name in ("small", "large")]
    large, tokenizer = scratch / "large", load_tokenizer(TOKENIZER)
    cold = float(large.with_suffix(".seconds").read_text()), _seconds(partial(_theirs, large, tokenizer))
    turns = [[_seconds(partial(start, large, tokenizer)) for start in (_ours, _theirs)] for _ in range(rounds)]
    warm = [median(times) for times in zip(*turns, strict=True)]
    items = read_text(large)
    sizes = [
        sum(path.stat().st_size for path in cache_folder().glob(f"{kind}/*.npz")) / MB
        for kind in ("text-?" + "?" * 23, "text-tokens-*")
    ]
    print(f"\n{items.column('text')[2].sum() / MB:.0f} MB of text in {len(items):,} documents, on all cores")
    print(f"The cache has {sizes[0]:.0f} MB of items and {sizes[1]:.0f} MB of tokens")
    met = [cold[0] <= cold[1], warm[0] <= warm[1], max(peaks) < 1024]
    print(f"Cold, to the first batch: {cold[0]:.0f} s; datasets {cold[1]:.0f} s   target no slower: {verdict(met[0])}")
    print(f"Warm, to the first batch: {warm[0]:.2f} s; datasets {warm[1]:.2f} s   target no slower: {verdict(met[1])}")
    print(f"Private memory: {peaks[1]:.0f} MB; for a tenth {peaks[0]:.0f} MB   target under 1024: {verdict(met[2])}")
    return met


def on_dask(scratch: Path) -> list[bool]:
    from distributed import Client, LocalCluster

    folder, cores = scratch / "some", sorted(os.sched_getaffinity(0))
    shutil.copytree(scratch / "large", folder, ignore=shutil.ignore_patterns("part-[1-3]*"))

    def seconds(n_workers: int) -> float:
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        shutil.rmtree(out := scratch / "prepared", ignore_errors=True)
        with LocalCluster(n_workers=n_workers, env={"RAYON_NUM_THREADS": "1"}, **options) as cluster:
            with Client(cluster) as client:
                for worker, core in zip(client.nthreads(), cores, strict=False):
                    client.run(_settle, core, workers=[worker])
            command = ["prepare", "text", str(folder), "--tokenizer", TOKENIZER, "--out", str(out)]
            return _seconds(partial(main, [*command, "--scheduler", cluster.scheduler_address]))

    turns = [(seconds(1), seconds(2)) for _ in range(3)]
    (one, two), ratios = map(median, zip(*turns, strict=True)), sorted(one / two for one, two in turns)
    print(f"A quarter of it: one worker {one:.0f} s, two {two:.0f} s", end="; ")
    print(f"{ratios[1]:.2f} ({ratios[0]:.2f} to {ratios[2]:.2f})   target 1.6: {verdict(ratios[1] >= 1.6)}")
    return [ratios[1] >= 1.6]


def _settle(core: int) -> None:
    """Does a worker's imports, and keeps all its threads to one core."""
    load_tokenizer(TOKENIZER)
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})


def after_a_change(scratch: Path, words: np.ndarray) -> list[bool]:
    folder, tokenizer = scratch / "files", load_tokenizer(TOKENIZER)
    folder.mkdir()
    for number, text in enumerate(documents(words, 100, 10_000, 400)):
        (folder / f"{number}.txt").write_text(text)
    _ours(scratch / "small" / "part-00.parquet", tokenizer)  # Compiles the kernels
    cold = _seconds(partial(_ours, folder, tokenizer))
    for number, text in enumerate(documents(words, 101, 100, 400)):
        (folder / f"{100 * number}.txt").write_text(text)
    again = _seconds(partial(_ours, folder, tokenizer))
    is_met = again <= 0.15 * cold
    print(f"10,000 files: {cold:.1f} s cold, {again:.2f} s after 100 changed   target 15%: {verdict(is_met)}")
    return [is_met]


def opening(scratch: Path, rounds: int) -> list[bool]:
    seconds = []
    for n_files in (1, 160):
        (folder := scratch / f"links{n_files}").mkdir()
        for number in range(n_files):
            (folder / f"{number}.parquet").symlink_to(scratch / "large" / f"part-{number % 40:02}.parquet")
        size = read_text(folder).column("text")[2].sum() / MB
        seconds.append(median(_seconds(partial(read_text, folder)) for _ in range(rounds)))
        print(f"Opening {size:,.0f} MB from the cache: {seconds[-1]:.3f} s")
    return [seconds[1] - seconds[0] < 1]


def mixing(scratch: Path, words: np.ndarray, rounds: int) -> list[bool]:
    items, tokenizer = read_text(scratch / "small" / "part-00.parquet"), load_tokenizer(TOKENIZER)
    mixed, plain = (_loaders(each, tokenizer).train for each in (mix([items[:5000], items[5000:]], [0.8, 0.2]), items))
    contenders = {"a mixture": lambda: count_elements(mixed), "one list": lambda: count_elements(plain)}
    met = compare("Batches of a mixture", "tokens", contenders, {"one list": 0.8}, rounds)
    for count in (10_000, 100_000):
        paragraphs = pack_text(map(TextItem, documents(words, count, count, 80)))
        seconds = _seconds(paragraphs.similar_pairs)
        print(f"Near-duplicates among {count:,} paragraphs: {seconds:.1f} s")
    return [*met, seconds < 60]


def speed(data: tuple[Path, np.ndarray], device: str, rounds: int) -> list[bool]:
    scratch, words = data
    met = beside_datasets(scratch, rounds) + on_dask(scratch) + after_a_change(scratch, words)
    return met + opening(scratch, rounds) + mixing(scratch, words, rounds)


def learning(data: Any, device: str) -> list[bool]:
    return []
