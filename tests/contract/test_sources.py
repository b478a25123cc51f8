"""The same files give the same items wherever they lie."""

import shutil

import fsspec
import pytest

from fastbunch.cli import main
from helpers import same_batches


def moved(source, place, tmp_path):
    if place == "url":
        fsspec.filesystem("memory").put(str(source), str(tmp_path / "bucket"), recursive=True)
        return f"memory://{tmp_path}/bucket"
    return shutil.make_archive(tmp_path / "packed", place, source.parent, source.name)


@pytest.mark.parametrize("place", ["zip", "gztar", "url"])
@pytest.mark.workers
def test_an_archive_or_a_url_is_a_folder(case, source, dls, tmp_path, place):
    elsewhere, expected = moved(source, place, tmp_path), list(dls.train)
    shutil.rmtree(source)
    assert same_batches(case.loaders(elsewhere).train, expected)


def test_a_saved_list_is_a_source_and_keeps_its_checksum(case, source):
    subset = case.read(source)[[7, 3, 4, 5]]
    subset.save("subset.npz")
    assert case.read("subset.npz").checksum() == subset.checksum() != subset[::-1].checksum()


@pytest.mark.workers
def test_a_prepared_set_needs_no_raw_file(case, commands, source, dls, cache):
    expected = list(dls.train)
    assert main(["prepare", case.name, str(source), "--out", "prepared"]) == 0
    shutil.rmtree(source)
    shutil.rmtree(cache)
    assert same_batches(case.loaders("prepared").train, expected)
