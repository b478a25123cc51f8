"""A prepared set on a local S3 server, beside litdata and StreamingDataset. Needs rclone, and 2 GB of space."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import ColReader
from fastai.metrics import accuracy

from benchmarks.corpus import TOKENIZER, book_words, documents
from benchmarks.harness import compare, count_elements, verdict
from benchmarks.large import MB, peak_in_new_process
from fastbunch import BunchLearner, dataset_splitter
from fastbunch.cli import main
from fastbunch.core.data.store import Store, join
from fastbunch.core.data.streaming.fetching import ShardFolder
from fastbunch.core.io.files import cache_folder
from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.text import MaskedTextDataBunch, TokensBlock, read_text

WIDTH, BS = 512, 32


def _write(path: Path, rows: Any) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")


def _prepare(source: Path, out: Path, shard_size: int) -> None:
    flags = ["--out", str(out), "--shard-size", str(shard_size), "--tokenizer", TOKENIZER]
    assert main(["prepare", "text", str(source), *flags]) == 0


def prepare(data: Path, scratch: Path) -> tuple[Path, np.ndarray]:
    return scratch, book_words(data)


@contextmanager
def _server(root: Path) -> Iterator[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["rclone", "serve", "s3", str(root), "--addr", f"127.0.0.1:{port}", "--auth-key", "key,secret"]
    with subprocess.Popen([*command, "--etag-hash", ""], stderr=subprocess.DEVNULL) as server:
        time.sleep(3)
        settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret"}
        settings |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
        os.environ.update({f"AWS_{name}": value for name, value in settings.items()})
        os.environ["S3_ENDPOINT_URL"] = settings["ENDPOINT_URL"]
        try:
            yield settings
        finally:
            server.kill()


def _loaders(source: Any, **options: Any) -> Any:
    options = {"tokenizer": load_tokenizer(TOKENIZER), "block_size": WIDTH, "bs": BS, "device": "cpu", **options}
    return MaskedTextDataBunch.from_source(source, **options)


@contextmanager
def _fetches() -> Iterator[list[int]]:
    """The sizes of the files that are fetched, from an empty cache."""
    shutil.rmtree(cache_folder(), ignore_errors=True)
    sizes, fetch = [], ShardFolder._fetch
    ShardFolder._fetch = lambda *given: sizes.append(given[-1]["size"]) or fetch(*given)
    try:
        yield sizes
    finally:
        ShardFolder._fetch = fetch


def _an_epoch(url: str) -> None:
    count_elements(_loaders(url).train)


def as_it_grows(scratch: Path) -> list[bool]:
    first = []
    for name in ("small", "large"):
        with _fetches() as sizes:
            _loaders(f"s3://corpus/{name}").one_batch()
        first.append((sum(sizes) + (scratch / "corpus" / name / "fastbunch.json").stat().st_size) / MB)
    peaks = [peak_in_new_process(_an_epoch, f"s3://corpus/{name}") for name in ("small", "large")]
    met = [first[1] < 1.2 * first[0], peaks[1] < 1.1 * peaks[0]]
    print(f"Before the first batch: {first[0]:.1f} MB; for ten times the set {first[1]:.1f} MB: {verdict(met[0])}")
    print(f"Private memory in an epoch: {peaks[0]:.0f} MB; for ten times the set {peaks[1]:.0f} MB: {verdict(met[1])}")
    return met


def under_a_limit(scratch: Path) -> list[bool]:
    total = sum(path.stat().st_size for path in (scratch / "corpus/large/shards").iterdir())
    peak, is_over = [0], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.01):
            with suppress(FileNotFoundError):
                peak[0] = max(peak[0], sum(path.stat().st_size for path in cache_folder().glob("shards-*/*")))

    items = read_text("s3://corpus/large", cache_limit=total // 5)
    blocks = TokensBlock(tokenizer=TOKENIZER, block_size=4096), CategoryBlock(range(len(items)), sort=False)
    dblock = DataBlock(blocks, get_y=ColReader("number"), splitter=dataset_splitter())
    with _fetches() as sizes:
        threading.Thread(target=watch).start()
        seen = Counter(n for dl in dblock.dataloaders(items, drop_last=False) for *_, y in dl for n in y.tolist())
        is_over.set()
    n_once = list(seen.values()).count(1)
    is_met = peak[0] <= total / 5 and sum(sizes) <= 1.2 * total and n_once == len(items)
    print(f"A set of {total / MB:.2f} MB, with a limit of a fifth: at most {peak[0] / MB:.2f} MB in the cache")
    print(f"{sum(sizes) / MB:.0f} MB fetched, and {n_once:,} of {len(items):,} items once: {verdict(is_met)}")
    return [is_met]


def _litdata(scratch: Path, rows: np.ndarray, n_files: int) -> Callable[[], int]:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache, downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # Our server has no TLS, and litdata no option for that

    writer = Cache(str(scratch / "corpus/litdata"), chunk_size=rows.size // n_files, item_loader=TokensLoader())
    for number, start in enumerate(range(0, len(rows), 16)):
        writer[number] = rows[start : start + 16].ravel()
    writer.done(), writer.merge()

    def epoch() -> int:
        shutil.rmtree(cache := scratch / "litdata cache", ignore_errors=True)
        options = {"cache_dir": str(cache), "item_loader": TokensLoader(WIDTH), "shuffle": True}
        return sum(
            map(torch.numel, StreamingDataLoader(StreamingDataset("s3://corpus/litdata", **options), batch_size=BS))
        )

    return epoch


def _mosaic(scratch: Path, rows: np.ndarray, n_files: int) -> Callable[[], int]:
    from streaming import MDSWriter, StreamingDataset

    columns = {"ids": f"ndarray:uint16:{WIDTH}"}
    with MDSWriter(
        out=str(scratch / "corpus/mosaic"), columns=columns, size_limit=rows.nbytes // n_files, exist_ok=True
    ) as writer:
        for row in rows:
            writer.write({"ids": row})

    def epoch() -> int:
        cache = scratch / f"mosaic cache {time.time_ns()}"
        dataset = StreamingDataset(remote="s3://corpus/mosaic", local=str(cache), shuffle=True, batch_size=BS)
        count = sum(batch["ids"].numel() for batch in torch.utils.data.DataLoader(dataset, BS))
        shutil.rmtree(cache)
        return count

    return epoch


def rates(scratch: Path, rounds: int) -> list[bool]:
    tokenizer = load_tokenizer(TOKENIZER)

    def causal(source: Any) -> Any:
        dblock = DataBlock(TokensBlock(tokenizer=tokenizer, block_size=WIDTH), splitter=dataset_splitter())
        return dblock.dataloaders(read_text(source), bs=BS, device="cpu").train

    def cold() -> int:
        shutil.rmtree(cache_folder(), ignore_errors=True)
        return count_elements(causal("s3://corpus/timed"))

    rows = np.concatenate([batch[0].numpy().astype(np.uint16) for batch in causal(scratch / "corpus/timed")])
    n_files = len(read_text(scratch / "corpus/timed").stream.on_side("train"))  # So that all have as many tokens in one
    peers = {"litdata": _litdata, "streaming": _mosaic}
    contenders = {name: make(scratch, rows, n_files) for name, make in peers.items() if find_spec(name)}
    met = compare("From a cold cache", "tokens", {"ours": cold, **contenders}, dict.fromkeys(contenders, 2), rounds)

    items = read_text(scratch / "corpus/timed")
    whole = type(items)(Store(join([items._store.columns]), items._store.meta), items._rows)
    whole._store.prepared = items._store.prepared  # The same tokens, as one list in memory
    loaders = {"streamed": _loaders(items).train, "held whole": _loaders(whole, group_similar=False).train}
    contenders = {name: partial(count_elements, loader) for name, loader in loaders.items()}
    return met + compare("Masked, from a local disk", "tokens", contenders, {"held whole": 0.9}, rounds)


def write_sets(scratch: Path, words: np.ndarray) -> None:
    for name, count in {"small": 8000, "large": 80_000}.items():
        texts = documents(words, count, count, 400)
        _write(scratch / "raw.jsonl", ({"text": text, "number": number} for number, text in enumerate(texts)))
        _prepare(scratch / "raw.jsonl", scratch / "corpus" / name, 2_000_000)
    _prepare(scratch / "raw.jsonl", scratch / "corpus/timed", 16_000_000)


def speed(data: tuple[Path, np.ndarray], device: str, rounds: int) -> list[bool]:
    write_sets(*data)
    with _server(scratch := data[0]):
        return as_it_grows(scratch) + under_a_limit(scratch) + rates(scratch, rounds)


class _Bag(torch.nn.Module):
    def __init__(self, n_tokens: int, n_classes: int) -> None:
        super().__init__()
        self.tokens, self.head = torch.nn.Embedding(n_tokens, 16), torch.nn.Linear(16, n_classes)

    def forward(self, ids: torch.Tensor, attention: torch.Tensor) -> torch.Tensor:
        return self.head((self.tokens(ids) * attention[..., None]).sum(1) / attention.sum(1, keepdim=True))


def learning(data: tuple[Path, np.ndarray], device: str) -> list[bool]:
    """Which of 40 stretches of the books a synthetic document is from. The source is sorted by that."""
    (scratch, words), results = data, {}
    (folder := scratch / "sorted").mkdir()
    for name, count in {"train": 500, "val": 50}.items():
        parts = enumerate(np.array_split(words, 40))
        _write(
            folder / f"{name}.jsonl",
            ({"text": t, "part": n} for n, own in parts for t in documents(own, count, count, 48)),
        )
    flags = ["--shard-size", "200kB", "--no-group-similar"]
    assert main(["prepare", "text", str(folder), "--out", str(scratch / "by class"), *flags]) == 0
    tokenizer = MaskedTextDataBunch.from_source(folder, vocab_size=4000, group_similar=False).tokenizer
    dblock = DataBlock(
        (TokensBlock(tokenizer=tokenizer, block_size=256), CategoryBlock),
        get_items=read_text,
        get_y=ColReader("part"),
        splitter=dataset_splitter(group_similar=False),
    )
    for name, source in {"streamed": scratch / "by class", "shuffled whole": folder}.items():
        for seed in range(10):
            torch.manual_seed(seed)
            dls = dblock.dataloaders(source, seed=seed, device=device)
            learn = BunchLearner(dls, _Bag(len(tokenizer), 40), metrics=accuracy)
            with learn.no_bar(), learn.no_logging():
                learn.fit(1, 0.03)  # At a constant rate, a model forgets whatever came first
            results.setdefault(name, []).append(learn.figures["accuracy"])
        own = results[name]
        print(f"Sorted by class, {name}: accuracy {np.mean(own):.3f} ({min(own):.3f} to {max(own):.3f})")
    return [np.mean(results["streamed"]) > np.mean(results["shuffled whole"]) - 0.01]
