"""Promise 7: bad input costs only itself. Also item lists and the command line."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastbunch import DataError, DataWarning
from fastbunch.cli import main
from helpers import quietly, same_batches


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.workers
def test_a_bad_file_is_skipped_under_one_warning_cold_and_warm(case, source):
    bad = case.write_bad(source)
    before = snapshot(source)
    for _ in range(2):
        with pytest.warns(DataWarning, match=bad.name) as caught:
            items = case.read(source)
        assert len(items) == case.n_items and sum(each.category is DataWarning for each in caught) == 1
        assert [entry.source for entry in items.report.skipped] == [str(bad)] and items.report.skipped[0].reason
        with pytest.raises(DataError, match=bad.name):
            case.read(source, errors="raise")
    assert snapshot(source) == before


def test_nothing_usable_is_an_error(case, tmp_path):
    folder = tmp_path / "nothing"
    for prepare in (lambda: None, folder.mkdir, lambda: case.write_bad(folder)):
        prepare()
        with pytest.raises(DataError, match="nothing"):
            case.read(folder)
    with pytest.raises(DataError, match="empty"):
        case.read([])


def test_subsets_share_the_data(case, source):
    items = case.read(source)
    subset = items[2:9][[3, 0]]
    assert isinstance(subset, case.list_type) and [item.source for item in subset] == [items[5].source, items[2].source]
    assert np.shares_memory(subset.column("source")[0], items.column("source")[0])
    with pytest.raises(IndexError):
        items[len(items)]


def test_a_saved_list_needs_neither_sources_nor_cache(case, source, cache):
    case.write_bad(source)
    with quietly():
        items = case.read(source)[::-1]
    items.save("items.npz")
    batches = list(case.loaders(items).train)
    shutil.rmtree(source)
    shutil.rmtree(cache)
    loaded = case.list_type.load("items.npz")
    assert loaded.report == items.report and same_batches(case.loaders(loaded).train, batches)
    with np.load("items.npz", allow_pickle=False) as archive:
        assert all(archive[name] is not None for name in archive)


def test_check(case, commands, source, capsys):
    bad = case.write_bad(source)
    assert main(["check", case.name, str(source), "--json", "--preview", "preview.png"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["items"] == case.n_items and [entry["source"] for entry in result["skipped"]] == [str(bad)]
    assert np.asarray(Image.open("preview.png")).std() > 0

    assert main(["check", case.name, str(source)]) == 0
    assert f"skipped {bad}: " in capsys.readouterr().out


@pytest.mark.workers
def test_train_then_predict(case, commands, source, capsys):
    for out in ("run", "again"):
        assert (
            main(["train", case.name, str(source), "--out", out, "--epochs", "2", "--bs", "4", *case.train_flags]) == 0
        )
    written = [
        line.removeprefix("Wrote ") for line in capsys.readouterr().out.splitlines() if line.startswith("Wrote ")
    ]
    assert len(written) >= 6 and all(Path(path).stat().st_size for path in written)
    first, second = (
        [row["valid_loss"] for row in csv.DictReader(Path(out, "metrics.csv").read_text().splitlines())]
        for out in ("run", "again")
    )
    assert len(first) == 2 and first == second

    assert main(["predict", "run/model.pkl", *case.predict_inputs(source)]) == 0
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("command", ["check", "train"])
def test_the_command_line_gives_one_message(case, commands, command, capsys):
    assert main([command, case.name, "nowhere"]) == 1
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("fastbunch: error:") == 1 and "nowhere" in printed.err


def test_check_lists_duplicates_and_folders(case, commands, source, capsys):
    copy = shutil.copytree(source, source.with_name("copy"))
    assert main(["check", case.name, str(source), str(copy), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert sum(result["folders"].values()) == result["items"] == 2 * len(result["duplicates"]) == 2 * case.n_items
    assert all(first.replace(str(source), str(copy)) == second for first, second in result["duplicates"])
