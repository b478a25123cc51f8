"""Sets that are larger than a window: what is fetched, in which order it is trained on, and what goes wrong."""

import gzip
import json
import os
import pickle
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import ColReader
from fsspec.implementations.local import LocalFileSystem

from fastbunch import CheckpointCallback, DataError, dataset_splitter, mix
from fastbunch.cli import main
from fastbunch.core.data.streaming import fetching
from fastbunch.language.tokenizers import train_tokenizer
from fastbunch.text import MaskedTextBlock, MaskedTextDataBunch, mlm_learner, read_text
from helpers import quietly, reasons, same_batches
from processes import in_processes
from runs import Kill, identical, outcome
from text.making import tiny

pytestmark = pytest.mark.xdist_group("streaming")

N, N_TOPICS = 2400, 12


def document(number):
    words = np.random.default_rng(number).integers(5000, size=40 + number % 50)
    return " ".join(f"w{word}" for word in words)


def write(path, numbers):
    rows = ({"text": document(n), "number": str(n), "topic": f"topic {n * N_TOPICS // N}"} for n in numbers)
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


class Bucket(LocalFileSystem):
    """A folder that is reached like a bucket, and logs its downloads in a file."""

    protocol, cachable, faults = "bucket", False, []

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(str(path).removeprefix("bucket://"))

    def cat_file(self, path, *args, **options):
        data = super().cat_file(path, *args, **options)
        if not path.endswith(".npz"):
            return data
        with open("downloads", "a") as log:
            print(path, len(data), os.environ.get("RANK", 0), file=log)
        return self.faults.pop()(data) if self.faults else data


fsspec.register_implementation("bucket", Bucket, clobber=True)


def downloads():
    """The path, the size and the rank of each since the last call."""
    lines = Path("downloads").read_text().splitlines() if Path("downloads").exists() else []
    Path("downloads").write_text("")
    return [(path, int(size), int(rank)) for path, size, rank in map(str.split, lines)]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """One file, sorted by topic, in about 60 shards."""
    folder = tmp_path_factory.mktemp("streamed")
    write(folder / "corpus.jsonl", range(N))
    train_tokenizer(list(map(document, range(200))), vocab_size=400).save_pretrained(folder / "tokenizer")
    flags = ["--out", str(folder / "set"), "--shard-size", "40kB", "--tokenizer", str(folder / "tokenizer")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTBUNCH_CACHE", str(folder / "cache"))
        assert main(["prepare", "text", str(folder / "corpus.jsonl"), *flags]) == 0
    return folder


@pytest.fixture(autouse=True)
def url(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Bucket, "faults", [])
    monkeypatch.setattr(fetching, "_PAUSES", (0, 0))
    Path("tokenizer").symlink_to(prepared / "tokenizer")
    return f"bucket://{prepared}/set"


def packed(source, **options):
    return MaskedTextDataBunch.from_source(source, tokenizer="./tokenizer", **{"bs": 16, "device": "cpu", **options})


def labelled(source, column="number", **options):
    """Its labels are the numbers of the documents, or their topics."""
    vocab = list(map(str, range(2 * N))) if column == "number" else None
    blocks = MaskedTextBlock(tokenizer="./tokenizer", block_size=512), CategoryBlock(vocab, sort=vocab is None)
    dblock = DataBlock(blocks, get_items=read_text, get_y=ColReader(column), splitter=dataset_splitter())
    return dblock.dataloaders(source, **{"bs": 16, "drop_last": False, "device": "cpu", **options})


def labels(loader):
    return [batch[-1].tolist() for batch in loader]


def test_each_item_comes_once_and_the_order_is_the_same_everywhere(url, prepared):
    dls = labelled(url)
    n_steps, first = len(dls.train), labels(dls.train)
    assert sorted(sum(first + labels(dls.valid), [])) == list(range(N)) and len(first) == n_steps
    assert labels(dls.train) != first != labels(labelled(url, seed=1).train)
    assert first == labels(labelled(prepared / "set", num_workers=2).train)
    assert first[0] == labelled(read_text(url, cache_limit="100kB")).one_batch()[-1].tolist()


def test_packed_rows_are_counted_without_opening_a_shard(url):
    loader = packed(url).train
    downloads()
    n_steps = len(loader)
    assert not downloads() and n_steps == len(list(loader))
    assert not [path for path, _, _ in downloads() if "field-text" in path or "signature" in path]


def test_shards_have_the_size_that_was_asked_for(url):
    sizes = [shard.size for shard in read_text(url).stream.shards]
    assert 25_000 < np.median(sizes) and max(sizes) < 60_000


def test_a_source_that_is_sorted_is_mixed_in_every_window(url):
    dls = labelled(url, "topic")
    topics = sum(labels(dls.train), [])
    assert len(dls.vocab) == N_TOPICS
    assert all(len(set(topics[start : start + 300])) >= N_TOPICS - 1 for start in range(0, len(topics) - 300, 300))


def bytes_in(cache):
    total = 0
    for path in cache.glob("shards-*/*"):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            pass
    return total


def test_the_cache_stays_under_its_limit_and_nothing_is_fetched_twice(url, cache):
    loader, peaks, is_over = packed(url, cache_limit="150kB").train, [], threading.Event()

    def watch():
        while not is_over.wait(0.001):
            peaks.append(bytes_in(cache))

    downloads()
    (watcher := threading.Thread(target=watch)).start()
    list(loader)
    is_over.set()
    watcher.join()
    fetched = downloads()
    assert 100_000 < max(peaks) <= 150_000 < sum(size for _, size, _ in fetched) / 4
    assert max(Counter(path for path, _, _ in fetched).values()) == 1
    with pytest.raises(DataError, match="more than cache_limit"):
        packed(url, cache_limit="1kB").one_batch()


def test_resuming_fetches_nothing_that_was_passed(url, tmp_path, monkeypatch):
    loader = packed(url).train
    batches = iter(loader)
    for _ in range(len(loader) * 3 // 4):
        next(batches)
    state, rest = json.loads(json.dumps(loader.state_dict())), list(batches)
    monkeypatch.setenv("FASTBUNCH_CACHE", str(tmp_path / "another machine"))
    ranks = [packed(url, bs=8, rank=rank, world_size=2).train for rank in range(2)]
    downloads()
    for rank, resumed in enumerate(ranks):
        resumed.load_state_dict(state)
        assert same_batches(resumed, [tuple(part[rank::2] for part in batch) for batch in rest])
    passed = sum(loader.stream.windows(0, 0)[: state["stream"]["window"]], [])
    names = {file["name"] for shard in passed for file in shard.files.values()}
    assert len(passed) > 30 and names.isdisjoint(os.path.basename(path) for path, _, _ in downloads())
    loader.set_epoch(0, state["step"])
    assert same_batches(loader, rest)


def test_machines_fetch_their_own_shares_and_resume_on_any_other_number(url, tmp_path, monkeypatch):
    def rank_of(rank, size, n_beside):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(n_beside))
        monkeypatch.setenv("FASTBUNCH_CACHE", str(tmp_path / f"{size} {rank // n_beside}"))
        return labelled(url, bs=16 // size, rank=rank, world_size=size, drop_last=True).train

    lanes, fetched = [], []
    for rank in range(2):
        loader = rank_of(rank, 2, n_beside=1)
        downloads()
        n_steps = len(loader)
        lanes.append([(batch[-1].tolist(), loader.state_dict()) for batch in loader])
        fetched.append({path for path, _, _ in downloads() if path.endswith(".items.npz")})
        assert len(lanes[-1]) == n_steps and len(fetched[-1]) < 0.7 * len(loader.stream.shards)
    steps = [sorted(first + second) for (first, _), (second, _) in zip(*lanes, strict=True)]
    seen = sum(steps, [])
    assert len(seen) == len(set(seen)) > 0.97 * loader.n_items
    assert (state := lanes[0][99][1]) == lanes[1][99][1]
    for size in (1, 4):
        rests = []
        for rank in range(size):
            (loader := rank_of(rank, size, n_beside=size)).load_state_dict(state)
            rests.append(labels(loader))
        assert [sorted(sum(parts, [])) for parts in zip(*rests, strict=True)] == steps[100:]


def fit(url, folder, *more):
    torch.manual_seed(0)
    dls = packed(url, bs=128 // int(os.environ.get("WORLD_SIZE", 1)), block_size=32, cache_limit="400kB")
    learn = mlm_learner(dls, tiny())
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 1e-3, cbs=[CheckpointCallback(folder, every_steps=20), *more])
    return outcome(learn)


def test_two_ranks_share_one_cache_and_a_killed_run_resumes(url, cache):
    _, whole = in_processes(fit, url, "whole", ranks=2)
    fetched = downloads()
    assert len(fetched) < 1.1 * len({path for path, _, _ in fetched})
    assert in_processes(fit, url, "run", Kill(50, signal.SIGKILL), ranks=2)[0] != [0, 0]
    (next(cache.glob("shards-*/")) / f".{'a' * 24}.390000.part").touch()  # As if killed in a download
    _, resumed = in_processes(fit, url, "run", ranks=2)
    assert identical(resumed[0], whole[0]) and not list(cache.glob("shards-*/.*.part"))


def drop(data):
    raise ConnectionResetError("dropped")


def test_an_outage_and_damage_on_the_way_cost_only_time(url, prepared):
    batches = iter(packed(url).train)
    first = next(batches)
    Bucket.faults += [drop, lambda data: data[:-99], drop, lambda data: data[:999] + b"x" + data[1000:]]
    assert same_batches([first, *batches], packed(prepared / "set").train) and not Bucket.faults


def test_an_outage_that_lasts_is_an_error_and_the_pass_can_go_on(url, prepared):
    loader, batches = packed(url).train, []
    with pytest.raises(OSError, match="Cannot reach bucket:.*npz"):
        for batch in loader:
            batches.append(batch)
            Bucket.faults += [drop] * 1000 * (len(batches) == 1)
    Bucket.faults.clear()
    loader.load_state_dict(loader.state_dict())
    assert same_batches([*batches, *loader], packed(prepared / "set").train)


@pytest.mark.parametrize("prefix", ["", "bucket://"])
def test_a_bad_original_is_named(prepared, tmp_path, prefix):
    shutil.copytree(prepared / "set", "set")
    shard = read_text("set").stream.shards[30]
    (name,) = (file["name"] for file in shard.files.values() if "n_values" in file)
    data = bytearray(Path("set/shards", name).read_bytes())
    data[500] ^= 1
    Path("set/shards", name).write_bytes(data)
    with pytest.raises(DataError, match=f"{name}: is damaged"):
        list(packed(f"{prefix}{tmp_path}/set").train)


def test_the_list_is_the_whole_set(url):
    items = read_text(url)
    numbers = [item["number"] for item in items]
    assert sorted(map(int, numbers)) == list(range(N)) and list(items["number"]) == numbers
    assert [item["number"] for item in items[[-1, 700, 3]]] == [numbers[-1], numbers[700], numbers[3]]
    assert len(pickle.loads(pickle.dumps(items.split("val")))) == (items.splits == "val").sum() > 0
    assert main(["check", "text", url]) == 0


def test_the_split_is_settled_by_prepare(capsys):
    for split, numbers in {"train": [*range(600), 900], "val": range(900, 930), "test": range(950, 970)}.items():
        write(f"{split}.jsonl", numbers)
    with quietly():
        assert (
            main(["prepare", "text", "train.jsonl", "val.jsonl", "test.jsonl", "--out", "set", "--shard-size", "30kB"])
            == 0
        )
    assert read_text("set").split_counts() == {"train": 600, "val": 30, "test": 20}
    assert sorted(sum(labels(labelled("set").train), [])) == list(range(600))
    assert len(packed("set", valid="test").valid_ds) == 20
    for options in ({"valid_pct": 0.3}, {"groups": "topic"}, {"pool_splits": True}, {"valid": "val.jsonl"}):
        with pytest.raises(ValueError, match="streamed"):
            packed("set", **options)
    with pytest.warns(UserWarning, match="keeps the split of `prepare`"):
        assert len(DataBlock(MaskedTextBlock(), get_items=read_text).dataloaders("set").valid_ds) == 30

    assert main("prepare text train.jsonl --out topics --shard-size 30kB --groups topic --valid-pct 0.3".split()) == 0
    sides = [{item["topic"] for item in read_text("topics").split(name)} for name in ("train", "val")]
    assert all(sides) and sides[0].isdisjoint(sides[1])


def test_a_mixture_streams_and_copies_nothing(url, cache):
    write("small.jsonl", range(N, N + 100))
    mixed = mix([read_text(url), read_text("small.jsonl")], [3, 1])
    dls = labelled(mixed)
    numbers = np.array(sum(labels(dls.train), []))
    assert (numbers >= N).mean() == pytest.approx(0.25, abs=0.01) and not list(cache.glob("*-joined-*"))
    held_out = sum(labels(dls.valid), [])
    assert min(held_out) < N <= max(held_out) and not np.isin(held_out, numbers).any()
    assert len({*numbers, *sum(labels(dls.train), []), *held_out}) > 0.97 * (N + 100)  # The next epoch goes on


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_ranges_give_the_documents_and_the_lines_of_the_whole_file(ending):
    paragraphs = [f"{document(number)}\né {number}" for number in range(300)]
    Path("raw").mkdir()
    Path("raw/a.txt").write_bytes("\n\n".join(paragraphs).replace("\n", ending).encode())
    Path("raw/b.txt").write_bytes("\n\n".join(map(document, range(300, 400))).encode("utf-16"))
    lines = [json.dumps({"text": document(number)}) for number in range(400, 700)]
    Path("raw/c.jsonl").write_bytes(ending.join([*lines[:250], "{broken", *lines[250:]]).encode())
    Path("raw/d.jsonl.gz").write_bytes(gzip.compress(ending.join(lines).replace("w", "v").encode()))
    with quietly():
        assert main("prepare text raw --out set --shard-size 20kB".split()) == 0
        items, expected = read_text("set"), read_text("raw")
    assert sorted(items.texts()) == sorted(expected.texts())
    assert reasons(items.report.skipped) == reasons(expected.report.skipped) != {}
    assert len({item.source.partition("#")[0] for item in items}) > 100


def test_a_compressed_source_that_proves_large_is_streamed():
    Path("a.txt.gz").write_bytes(gzip.compress("\n\n".join(map(document, range(400))).encode()))
    assert main("prepare text a.txt.gz --out set --shard-size 20kB".split()) == 0
    manifest = json.loads(Path("set/fastbunch.json").read_text())
    listed = {file["name"] for shard in manifest["shards"] for file in shard["files"].values()}
    assert len(read_text("set")) == 400 and read_text("set").stream
    assert len(list(Path("set/shards").glob("*.npz"))) < 1.2 * len(listed)


def test_a_sorted_parquet_file_is_scattered_by_row_groups():
    table = pd.DataFrame({"text": list(map(document, range(800))), "topic": np.arange(800) // 100})
    table.to_parquet("a.parquet", row_group_size=4, compression=None)
    assert main("prepare text a.parquet --out set --shard-size 30kB".split()) == 0
    stream = (items := read_text("set")).stream
    assert sorted(items.texts()) == sorted(table.text)
    assert all(stream.window(shards)["topic"].nunique() == 8 for shards in stream.windows(0, 0))


def test_a_draft_that_is_renamed_while_the_cache_is_listed_still_counts(tmp_path, monkeypatch):
    (draft := tmp_path / f".{'a' * 24}.5.part").write_bytes(b"12345")
    glob = Path.glob

    def racing(folder, pattern):
        found = list(glob(folder, pattern))
        if pattern == "*.npz":
            draft.rename(tmp_path / f"{'a' * 24}.npz")
        return found

    monkeypatch.setattr(Path, "glob", racing)
    assert [size for _, size, _ in fetching._files_in(tmp_path)] == [5]
