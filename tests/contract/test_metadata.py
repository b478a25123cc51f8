"""A table with a row for each file gives the splits and the labels."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
from fastai.data.block import CategoryBlock
from fastai.data.transforms import ColReader, ColSplitter

from fastbunch import DataError, dataset_splitter
from fastbunch.cli import main
from helpers import quietly

MARKS = ["train", "validation", "train", "test"]


def file_of(item):
    return Path(item.source.partition("#")[0])


@pytest.fixture
def table(case, source):
    files = sorted({file_of(item).relative_to(source).as_posix() for item in case.read(source)})
    rows = [(name, MARKS[n % 4], "odd" if n % 2 else "even", 1900 + n) for n, name in enumerate(files)]
    return pd.DataFrame(rows, columns=["file", "split", "kind", "year"])


def check(items, table):
    rows = {Path(row.file).name: row for row in table.itertuples()}
    for item, split in zip(items, items.splits, strict=True):
        row = rows[file_of(item).name]
        assert (item.meta["kind"], item["year"], split) == (row.kind, row.year, row.split.replace("validation", "val"))
    assert len({file_of(item) for item in items}) == len(table)


@pytest.mark.parametrize("name", ["metadata.csv", "listing.jsonl", "listing.parquet"])
def test_a_table_among_the_files_is_found_and_can_be_the_source(case, source, table, name):
    write = {".csv": table.to_csv, ".parquet": table.to_parquet}.get(Path(name).suffix)
    write(source / name, index=False) if write else table.to_json(source / name, orient="records", lines=True)
    check(case.read(source, n_workers=0), table)
    check(case.read(source / name, n_workers=0), table)


def test_a_table_can_be_given_and_survives_the_cache_and_saving(case, source, table):
    for _ in range(2):
        check(items := case.read(source, metadata=table, n_workers=0), table)
    items.save("items.npz")
    check(case.list_type.load("items.npz"), table)
    check(pickle.loads(pickle.dumps(items)), table)
    table.loc[0, "kind"] = "corrected"
    check(case.read(source, metadata=table, n_workers=0), table)
    with pytest.raises(DataError, match="no column of this table names the files"):
        case.read(source, metadata=table.drop(columns="file"))


def test_a_prepared_set_has_the_table(case, commands, source, table):
    table.to_csv("labels.csv", index=False)
    assert main(["prepare", case.name, str(source), "--metadata", "labels.csv", "--out", "set"]) == 0
    check(case.read("set"), table)


def test_rows_without_files_and_files_without_rows_are_reported(case, source, table):
    unlisted, table.loc[0, "file"] = table.file[0], "lost" + Path(table.file[0]).suffix
    with quietly():
        report = case.read(source, metadata=table, n_workers=0).report
    assert ["lost" in entry.reason for entry in report.skipped] == [True]
    assert [(entry.source, "has no row" in entry.reason) for entry in report.repaired] == [
        (str(source / unlisted), True)
    ]


def test_columns_serve_getters_splitters_and_groups(case, source, table):
    items = case.read(source, metadata=table, n_workers=0)
    declared = {"get_items": None, "get_y": ColReader("kind"), "splitter": ColSplitter("split", on="validation")}
    with pytest.warns(UserWarning, match="marks as 'test' are not trained on"):
        dls = case.datablock(CategoryBlock(["even", "odd"]), **declared).dataloaders(items, bs=2, device="cpu")
    assert set(dls.train_ds.items.splits) == {"train"} and set(dls.valid_ds.items.splits) == {"val"}
    assert dls.valid.one_batch()[-1].tolist() == [1, 1]
    sides = dataset_splitter(groups="kind", pool_splits=True, valid_pct=0.5)(items)
    assert sorted(sorted({items[index]["kind"] for index in side}) for side in sides) == [["even"], ["odd"]]
