"""A real Dask cluster and a real S3 server, all on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import fsspec
import pandas as pd
import psutil
import pytest
from distributed import Client

from core.words import read_words, write_words
from fastbunch import DataError
from fastbunch.cli import main
from fastbunch.core.train import preparing
from fastbunch.language.tokenizers import train_tokenizer
from fastbunch.text import MaskedTextDataBunch, read_text
from helpers import ROOT, quietly, reasons, same_batches
from processes import free_port
from text.making import document

pytestmark = [pytest.mark.whole, pytest.mark.xdist_group("cluster")]


def start(stack, *command, **options):
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True, **options
    )
    stack.callback(process.wait)
    stack.callback(os.killpg, process.pid, signal.SIGKILL)
    return process


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The options for a server with the bucket `corpus`."""
    if not shutil.which("rclone"):
        pytest.skip("needs rclone")
    root, port = tmp_path_factory.mktemp("s3"), free_port()
    (root / "corpus").mkdir()
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("AWS_EC2_METADATA_DISABLED", "true")
        start(stack, "rclone", "serve", "s3", root, "--addr", f"127.0.0.1:{port}", "--auth-key", "key,secret")
        wait_until(lambda: is_listening(port))
        yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": "key", "secret": "secret"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    port, dask = free_port(), [sys.executable, "-m", "dask"]
    paths = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    options = {
        "cwd": tmp_path_factory.mktemp("dask"),
        "env": {**os.environ, "PYTHONPATH": paths, "AWS_EC2_METADATA_DISABLED": "true"},
    }
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        start(stack, *dask, "scheduler", "--port", str(port), *local, **options)
        for _ in range(2):
            start(stack, *dask, "worker", f"tcp://127.0.0.1:{port}", "--nthreads", "1", *local, **options)
        client = stack.enter_context(Client(f"tcp://127.0.0.1:{port}", timeout=300, set_as_default=False))
        client.wait_for_workers(2, timeout=300)
        yield client


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Six Parquet files, each of which is a shard, and a tokenizer."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preparing, "divide", lambda found, *_: [[each] for each in found])
    Path("raw").mkdir()
    for number, split in enumerate(["train"] * 5 + ["validation"]):
        texts = [document(8 * number + offset) for offset in range(8)]
        pd.DataFrame({"text": texts}).to_parquet(f"raw/{split}-{number}.parquet")
    train_tokenizer(texts, vocab_size=280).save_pretrained("tokenizer")
    return ["--tokenizer", str(tmp_path / "tokenizer")]


def files_in(url, **options):
    system, path = fsspec.url_to_fs(url, use_listings_cache=False, **options)
    return {name.removeprefix(path): data for name, data in system.cat(system.find(path)).items()}


def loaders(source, **options):
    return MaskedTextDataBunch.from_source(source, tokenizer="./tokenizer", block_size=24, bs=4, **options)


def test_a_job_array_finishes_a_set_that_needs_no_raw_file(corpus, monkeypatch, capsys):
    assert main(["prepare", "text", "raw", "--out", "whole", *corpus]) == 0
    for job in ("1/2", "0/2"):
        assert not Path("array/fastbunch.json").exists()
        assert main(["prepare", "text", "raw", "--out", "array", "--shard", job, *corpus]) == 0
    assert files_in("array") == files_in("whole") and "3 shards of the others" in capsys.readouterr().out
    expected = loaders("raw")
    shutil.rmtree("raw")
    monkeypatch.setattr("fastbunch.language.tokens.encode_texts", None)
    dls = loaders("array")
    assert (
        same_batches(dls.train, expected.train) and same_batches(dls.valid, expected.valid) and len(dls.valid_ds) == 8
    )


def test_only_missing_shards_are_prepared_again_and_damage_is_named(corpus):
    assert main(["prepare", "text", "raw", "--out", "set", *corpus]) == 0
    first, *others = sorted(Path("set/shards").glob("*.npz"), key=lambda path: b"parquet" not in path.read_bytes())
    others = [path for path in others if path.name[:24] != first.name[:24]]  # Those of the other jobs
    written = [path.stat().st_mtime_ns for path in others]
    first.write_bytes(first.read_bytes().replace(b"parquet", b"parquit"))
    with pytest.raises(DataError, match=f"{first.name}: is damaged, missing"):
        read_text("set")
    (leftover := first.with_name(f".{first.name}.0123abcd.part")).touch()
    assert main(["prepare", "text", "raw", "--out", "set", *corpus]) == 0
    assert len(read_text("set")) == 48 and [path.stat().st_mtime_ns for path in others] == written
    assert not leftover.exists()


def test_a_cluster_prepares_a_bucket_as_one_process_does_though_a_worker_is_killed(corpus, cluster, s3):
    fsspec.filesystem("s3", **s3).put("raw", "corpus/raw", recursive=True)
    command = ["prepare", "text", "s3://corpus/raw", "--storage-options", json.dumps(s3), *corpus]
    assert main([*command, "--out", "local"]) == 0

    def kill_when_busy():
        wait_until(lambda: any(cluster.processing().values()))
        address = next(address for address, tasks in cluster.processing().items() if tasks)
        psutil.Process(pids[address]).kill()

    pids = cluster.run(os.getpid)
    with ThreadPoolExecutor(1) as thread:
        killed = thread.submit(kill_when_busy)
        assert main([*command, "--out", "s3://corpus/set", "--scheduler", cluster.scheduler.address]) == 0
        killed.result()
    assert files_in("s3://corpus/set", **s3) == files_in("local")
    assert b"secret" not in b"".join(files_in("local").values())
    assert same_batches(loaders("s3://corpus/set", storage_options=s3).train, loaders("raw").train)


def test_a_parser_that_crashes_on_a_cluster_costs_only_its_file(cluster, tmp_path):
    with quietly():
        items = read_words(write_words(tmp_path / "words", ["do", "crash", "mi"]), executor=cluster)
    assert list(items) == ["do", "mi"] and reasons(items.report.skipped) == {"001.txt": "the parser crashed on it"}


def test_a_databunch_reads_and_tokenises_on_the_cluster(corpus, cluster, monkeypatch):
    expected = list(loaders("raw").train)
    monkeypatch.setenv("FASTBUNCH_CACHE", os.path.abspath("shared"))
    monkeypatch.setattr("fastbunch.language.tokens.encode_texts", None)
    monkeypatch.setattr("fastbunch.language.readers.find_documents", None)
    assert same_batches(loaders("raw", executor=cluster).train, expected)


def test_a_change_in_a_bucket_is_seen(s3):
    system = fsspec.filesystem("s3", **s3)
    system.pipe({"corpus/words/a.txt": b"do", "corpus/words/b.txt": b"re"})
    assert list(read_words("s3://corpus/words/*.txt", storage_options=s3, n_workers=1)) == ["do", "re"]
    system.pipe({"corpus/words/a.txt": b"ut", "corpus/words/c.txt": b"mi"})
    assert list(read_words("s3://corpus/words/*.txt", storage_options=s3, n_workers=0)) == ["ut", "re", "mi"]
    with pytest.raises(OSError, match="Cannot reach s3://corpus/words"):
        read_words("s3://corpus/words", storage_options={**s3, "secret": "wrong"})
