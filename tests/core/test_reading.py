import errno
import os
import subprocess
import sys
import time

import pandas as pd
import pytest
from fastcore.foundation import L

from core.words import WordList, read_words, write_words
from fastbunch import DataError, DataWarning, read_items
from fastbunch.core.data import store
from fastbunch.core.io import workers
from helpers import ROOT, quietly, reasons

pytestmark = pytest.mark.workers


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    """Returns the (word, process) of each parse so far."""
    log = tmp_path / "log"
    log.touch()
    monkeypatch.setenv("WORDS_LOG", str(log))
    return lambda: [line.split() for line in log.read_text().splitlines()]


@pytest.fixture
def folder(tmp_path):
    return write_words(tmp_path / "words [1]", ["do", "re", "mi"])


def start_reader(folder, wait):
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job ignores it
    script += "import sys; from core.words import read_words; print(list(read_words(sys.argv[1], n_workers=1)))"
    environment = {**os.environ, "WORDS_WAIT": str(wait)}
    return subprocess.Popen(
        [sys.executable, "-c", script, folder], cwd=ROOT / "tests", env=environment, stdout=subprocess.PIPE, text=True
    )


def test_files_are_parsed_once_however_the_folder_is_spelt(folder, parsed, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for spelling in (folder, folder.name, f"./{folder.name}/", [folder]):
        assert list(read_words(spelling)) == ["do", "re", "mi"]
    assert len(parsed()) == 3


def test_options_have_their_own_entries(folder, parsed):
    for key in (1, 2, 1, 2):
        read_words(folder, key=key)
    assert len(parsed()) == 6


def test_every_change_to_the_files_is_seen_and_replaces_the_entry(folder, cache):
    old = read_words(folder)
    status = (folder / "000.txt").stat()
    time.sleep(0.02)
    (folder / "000.txt").write_text("ut")
    os.utime(folder / "000.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(read_words(folder)) == ["ut", "re", "mi"]
    (folder / "001.txt").rename(folder / "004.txt")
    assert list(read_words(folder)) == ["ut", "mi", "re"]
    (folder / "002.txt").unlink()
    assert list(read_words(folder)) == ["ut", "re"]
    assert len(list(cache.glob("*/*.npz"))) == 1 and list(old) == ["do", "re", "mi"]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-40], lambda data: data.replace(b"doremi", b"dorami")]
)
def test_a_damaged_entry_is_rebuilt(folder, cache, damage):
    read_words(folder)
    (entry,) = cache.glob("*/*.npz")
    entry.write_bytes(damage(entry.read_bytes()))
    assert list(read_words(folder)) == ["do", "re", "mi"]


def test_a_full_disk_is_one_clear_error_and_leaves_nothing(folder, cache, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store.shutil, "copyfileobj", no_space)
    with pytest.raises(OSError, match="No space left on device. Set FASTBUNCH_CACHE"):
        read_words(folder)
    assert [path.name for path in cache.iterdir() if path.suffix != ".lock"] == []


def test_two_processes_build_one_entry_once(tmp_path, parsed):
    folder = write_words(tmp_path / "words", ["do", "wait"])
    readers = [start_reader(folder, wait=1.5) for _ in range(2)]
    assert [reader.communicate(timeout=120)[0].strip() for reader in readers] == ["['do', 'wait']"] * 2
    assert len(parsed()) == 2


def test_a_killed_builder_leaves_no_worker_holding_the_lock(tmp_path, parsed):
    folder = write_words(tmp_path / "words", ["wait"])
    first = start_reader(folder, wait=100)
    while not parsed():
        assert first.poll() is None
        time.sleep(0.05)
    first.kill()
    first.communicate(timeout=60)  # Returns when the worker, which shares the pipe, has gone too
    assert list(read_words(folder)) == ["wait"]


@pytest.mark.parametrize(("fork", "n_workers"), [(True, 1), (True, 3), (False, 2)])
def test_a_file_that_kills_its_parser_costs_only_itself(tmp_path, monkeypatch, fork, n_workers):
    monkeypatch.setattr(workers, "_FORK", fork)
    words = [f"word{number}" for number in range(100)]
    words[0] = words[41] = words[42] = words[99] = "crash"
    with quietly():
        items = read_words(write_words(tmp_path / "words", words), n_workers=n_workers)
    assert list(items) == [word for word in words if word != "crash"]
    assert reasons(items.report.skipped) == {f"{n:03}.txt": "the parser crashed on it" for n in (0, 41, 42, 99)}


@pytest.mark.parametrize("collect", [list, tuple, set, iter, L, pd.Series])
def test_any_collection_of_paths(folder, collect):
    assert list(read_words(collect(sorted(folder.iterdir())))) == ["do", "re", "mi"]


def test_a_file_named_twice_is_read_once_and_a_missing_one_is_reported(folder):
    with quietly():
        items = read_words([folder / "002.txt", folder, folder / "gone.txt"])
    assert list(items) == ["mi", "do", "re"]
    assert reasons(items.report.skipped) == {"gone.txt": "no such file or directory"}


def test_links_are_followed_once_and_odd_names_survive(folder, tmp_path):
    (folder / "loop").symlink_to(folder)
    (folder / "more").symlink_to(write_words(tmp_path / "elsewhere", ["fa"]))
    odd = folder / os.fsdecode(b"z\xff.txt")
    odd.write_text("sol")
    items = read_words(folder)
    assert list(items) == ["do", "re", "mi", "fa", "sol"] and items._store.field("source", 4) == str(odd)
    assert list(read_words(folder, recurse=False)) == ["do", "re", "mi", "sol"]


def parse_many(source, report):
    for number in range(7):
        yield {"source": source.name, "word": f"{source.text()}{number}"}
    if source.text() == "bad":
        raise DataError("fails at its end")


@pytest.mark.parametrize("n_workers", [0, 1])
@pytest.mark.parametrize("part_size", [1, 2500, 9000, 10**6])
def test_spooled_records_keep_their_order_and_a_late_failure_leaves_none(
    tmp_path, cache, monkeypatch, n_workers, part_size
):
    monkeypatch.setattr("fastbunch.core.data.spool._PART_SIZE", part_size)
    words = ["a", "b", "bad", "c"] * 8
    with pytest.warns(DataWarning, match="8 skipped"):
        items = read_items(
            WordList, write_words(tmp_path, words), parse_many, suffixes=[".txt"], key=0, n_workers=n_workers
        )
    assert list(items) == [f"{word}{number}" for word in words if word != "bad" for number in range(7)]
    assert {path.suffix for path in cache.rglob("*.*")} <= {".npz", ".json", ".lock"}


def test_a_full_disk_while_spooling_is_not_blamed_on_the_file(folder, monkeypatch):
    def no_space(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("fastbunch.core.data.spool._PART_SIZE", 1)
    monkeypatch.setattr("numpy.savez", no_space)
    with pytest.raises(OSError, match="Cannot write the cache.*No space"):
        read_words(folder, n_workers=1)


def test_bad_options_are_not_taken_for_bad_data(folder):
    for options in ({"errors": "ignore"}, {"n_workers": -1}):
        with pytest.raises(ValueError, match=next(iter(options))) as caught:
            read_words(folder, **options)
        assert not isinstance(caught.value, DataError)
