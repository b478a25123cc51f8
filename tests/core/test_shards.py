"""The cache does each piece of work once, and never remembers a fault of the machine."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

from core.test_reading import parsed, start_reader  # noqa: F401
from core.words import WordList, parse_word, read_words, write_words
from fastbunch import DataError, Limits, read_items
from fastbunch.cli import main
from fastbunch.core.data.store import pack
from fastbunch.core.io import remote
from helpers import quietly, reasons

pytestmark = pytest.mark.workers

WORDS = [f"word{number}" for number in range(200)]


@pytest.fixture
def folder(tmp_path):
    return write_words(tmp_path / "words", WORDS)


def lengths(items, seen):
    def work(some):
        seen.extend(some)
        yield pack([{"n": np.array([len(word)])} for word in some])

    values, starts, _ = items.derive("lengths", 1, work).column("n")
    return values[starts].tolist()


def test_a_change_costs_only_its_own_files(folder, parsed, cache):  # noqa: F811
    lengths(read_words(folder), [])
    (folder / "007.txt").write_text("changed")
    (folder / "100.txt").unlink()
    (folder / "150a.txt").write_text("new")
    (folder / "160.txt").write_text("")
    expected = [*WORDS[:7], "changed", *WORDS[8:100], *WORDS[101:151], "new", *WORDS[151:160], *WORDS[161:]]
    with quietly():
        items, seen = read_words(folder), []
    assert list(items) == expected and lengths(items, seen) == list(map(len, expected))
    assert sorted(word for word, _ in parsed()[200:]) == seen == ["changed", "new"]
    assert reasons(items.report.skipped) == {"160.txt": "the file is empty"} and len(list(cache.glob("*/*.npz"))) == 2


def test_an_open_list_outlives_its_entry(folder):
    old = read_words(folder)[:3]
    (folder / "000.txt").write_text("changed")
    assert read_words(folder)[0] == "changed"
    assert list(old) == list(pickle.loads(pickle.dumps(old))) == WORDS[:3] and lengths(old, []) == [5, 5, 5]


def test_a_store_that_cannot_be_removed_or_replaced_as_on_windows(folder, monkeypatch):
    old, unlink, replace = read_words(folder), os.unlink, os.replace

    def guarded(call):
        def guard(*paths, **options):
            if old._store.origin[0] in map(os.fspath, paths):
                raise PermissionError(errno.EACCES, "The file is mapped")
            return call(*paths, **options)

        return guard

    monkeypatch.setattr(os, "unlink", guarded(unlink))
    monkeypatch.setattr(os, "replace", guarded(replace))
    (folder / "000.txt").write_text("changed")
    assert (read_words(folder)[0], old[0]) == ("changed", "word0")


def failing(error, at, seen):
    def parse(source, report):
        if len(seen) == at:
            raise error
        seen.append(source.name)
        yield from parse_word(source, report)

    return lambda folder: read_items(WordList, folder, parse, suffixes=[".txt"], key=1, n_workers=0)


def test_an_interrupted_read_goes_on(folder):
    with pytest.raises(KeyboardInterrupt):
        failing(KeyboardInterrupt, 160, [])(folder)
    assert list(failing(None, -1, seen := [])(folder)) == WORDS and len(seen) == 50


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "Input/output error"), ConnectionResetError()])
def test_a_fault_of_the_machine_fails_the_read_and_is_not_cached(folder, cache, error):
    with pytest.raises(type(error)):
        failing(error, 100, [])(folder)
    assert not list(cache.rglob("*.npz")) and list(read_words(folder)) == WORDS


def test_a_worker_that_is_killed_fails_the_read(tmp_path, cache):
    with pytest.raises(OSError, match="want of memory"):
        read_words(write_words(tmp_path / "words", ["do", "killed"]))
    assert not list(cache.rglob("*.npz"))


def test_ctrl_c_ends_a_read_with_its_workers(tmp_path, parsed):  # noqa: F811
    reader = start_reader(write_words(tmp_path / "words", ["wait"]), wait=1000)
    while not parsed():
        assert reader.poll() is None
        time.sleep(0.05)
    reader.send_signal(signal.SIGINT)
    reader.communicate(timeout=120)  # Returns when the worker, which shares the pipe, has gone too
    assert reader.returncode == -signal.SIGINT


def test_an_unguarded_script_under_spawn_fails_instead_of_hanging(tmp_path):
    script = """
import multiprocessing
from functools import partial
from fastbunch.core.data.loading.prefetch import map_steps
multiprocessing.set_start_method("spawn", force=True)
list(map_steps(partial(print, bytes(10**6)), range(1), num_workers=1))
"""
    (tmp_path / "script.py").write_text(script)
    run = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=400)
    assert run.returncode == 1 and "if __name__ == '__main__'" in run.stderr


def test_a_process_with_an_unfinished_pass_ends_under_forkserver(tmp_path):
    script = """
import multiprocessing
from fastbunch.core.data.loading.prefetch import map_steps, outlive_sigterm
def start(_):
    outlive_sigterm()
if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    print(next(steps := map_steps(str, range(99), num_workers=1, worker_init_fn=start)))
"""
    (tmp_path / "script.py").write_text(script)
    run = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=200)
    assert (run.returncode, run.stdout) == (0, "0\n")


def test_a_lack_of_other_room_is_not_blamed_on_the_cache(folder):
    with pytest.raises(OSError, match="Set TMPDIR"):
        failing(OSError(errno.ENOSPC, "No space left on device"), 0, [])(folder)
    with pytest.raises(OSError) as caught:
        failing(OSError(errno.ENOMEM, "Cannot allocate memory"), 0, [])(folder)
    assert "FASTBUNCH_CACHE" not in str(caught.value)


def test_a_store_that_rots_is_built_again(folder, cache):
    read_words(folder)
    (entry,) = cache.glob("*/*.npz")
    before = entry.stat()
    entry.write_bytes(entry.read_bytes().replace(b"word7word8", b"word7ward8"))
    os.utime(entry, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(read_words(folder)) == WORDS


def test_an_executor_gives_the_same_bytes(folder, tmp_path, monkeypatch):
    stores = []
    for number, executor in enumerate([None, ThreadPoolExecutor(1), ThreadPoolExecutor(3)]):
        monkeypatch.setenv("FASTBUNCH_CACHE", str(tmp_path / str(number)))
        with open(read_words(folder, executor=executor)._store.origin[0], "rb") as file:
            stores.append(file.read())
    assert stores[0] == stores[1] == stores[2]


def test_the_cache_command_prunes_the_least_recently_used(folder, cache, capsys):
    for key in (1, 2, 1):
        kept = read_words(folder, key=key)
        time.sleep(0.02)
    (mine := cache / f"export-{24 * 'a'}").mkdir()
    (mine / "notes.txt").write_text("mine")
    assert main(["cache"]) == 0 and capsys.readouterr().out.count(str(folder)) == 2
    assert main(["cache", "--prune", f"{os.path.getsize(kept._store.origin[0]) + 1000}B"]) == 0
    assert list(map(str, cache.glob("*/*.npz"))) == [kept._store.origin[0]] and mine.exists()


def test_members_stay_inside_and_links_are_not_followed(tmp_path):
    (tmp_path / "secret.txt").write_text("secret")
    (tmp_path / "word").write_text("do")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "word", "../../escaped.txt")
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret.txt")
        tar.addfile(link)
    assert list(read_words(tmp_path / "a.tar.gz")) == ["do"] and not list(tmp_path.parent.rglob("escaped.txt"))


@pytest.mark.parametrize("name", ["a.zip", "a.tar.xz"])
def test_an_archive_that_swells_is_refused(tmp_path, name):
    (tmp_path / "zeros").write_bytes(b"a" * 10**6)
    if name == "a.zip":
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(tmp_path / "zeros", "a.txt")
    else:
        with tarfile.open(tmp_path / name, "w:xz") as archive:
            archive.add(tmp_path / "zeros", "a.txt")
    with pytest.raises(DataError, match=f"{name}: unpacks to .* max_unpacked_bytes=1,000"):
        read_words(tmp_path / name, limits=Limits(max_unpacked_bytes=1000))


def test_archives_in_a_folder_are_read_unless_they_were_unpacked_there(tmp_path):
    (tmp_path / "shards").mkdir()
    for word in ("do", "re"):
        with zipfile.ZipFile(tmp_path / "shards" / f"{word}.zip", "w") as archive:
            archive.writestr("a.txt", word)
    assert list(read_words(tmp_path / "shards")) == list(read_words(f"{tmp_path}/shards/*.zip")) == ["do", "re"]
    (tmp_path / "shards" / "a.txt").write_text("do")
    with quietly():
        items = read_words(tmp_path / "shards")
    assert list(items) == ["do"] and "name it as a source" in items.report.skipped[0].reason


@pytest.mark.parametrize("n_failures", [2, 9])
def test_a_timeout_is_tried_again_and_then_fails_the_read(tmp_path, monkeypatch, n_failures):
    system, failures = fsspec.filesystem("memory"), [TimeoutError()] * n_failures
    system.pipe(f"{tmp_path}/a.txt", b"do")

    sound = type(system).cat_file

    def flaky(self, *arguments, **options):
        if failures:
            raise failures.pop()
        return sound(self, *arguments, **options)

    monkeypatch.setattr(type(system), "cat_file", flaky)
    monkeypatch.setattr(remote, "_PAUSES", (0, 0, 0))
    if n_failures == 2:
        assert list(read_words(f"memory://{tmp_path}")) == ["do"]
    else:
        with pytest.raises(OSError, match="Cannot reach memory:.*a.txt"):
            read_words(f"memory://{tmp_path}")
