"""Every format, as people really save it, damaged at random, and past the limits."""

import json
import re
import shutil

import numpy as np
import pytest

from fastbunch import DataError, Limits
from fastbunch.cli import main
from helpers import quietly

SAVED = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines at the end": lambda text: f"{text}\n\n".encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}
BINARY = {".mid", ".npy", ".npz", ".png", ".jpg"}


@pytest.fixture
def samples(case, tmp_path):
    return case.formats(tmp_path / "clean")


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def text_files(folder):
    return [path for path in files_in(folder) if path.suffix not in BINARY]


def content(case, folder, **options):
    with quietly():
        items = case.read(folder, n_workers=0, **options)
    return items.checksum(), len(items.report.skipped), len(items.report.repaired)


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(case, samples, tmp_path, how):
    for clean in samples:
        saved = shutil.copytree(clean, tmp_path / "saved" / clean.name)
        for path in text_files(saved):
            path.write_bytes(SAVED[how](path.read_text(encoding="utf-8")))
        assert content(case, saved) == content(case, clean), clean.name


def test_another_encoding_is_never_guessed(case, samples, tmp_path):
    n_named = 0
    for clean in samples:
        saved = shutil.copytree(clean, tmp_path / "saved" / clean.name)
        for path in text_files(saved):
            path.write_bytes(path.read_text(encoding="utf-8").encode("cp1252"))
        assert content(case, saved, encoding="cp1252") == content(case, clean), clean.name
        try:
            with quietly():
                items = case.read(saved, n_workers=0)
            told, is_whole = str(items.report), items.checksum() == content(case, clean)[0]
        except DataError as error:
            told, is_whole = str(error), False
        is_named = bool(re.search(r"line \d+: the byte 0x\w\w .*`encoding=`", told))
        assert is_whole or is_named, clean.name
        n_named += is_named or "damaged UTF-8 character" in told
    assert n_named or not case.has_accents


def test_upper_case_extensions_and_litter(case, samples, tmp_path):
    for clean in samples:
        copied = shutil.copytree(clean, tmp_path / "copied" / clean.name)
        shutil.copytree(clean, copied / "__MACOSX")
        for path in files_in(copied):
            path.with_name(f"._{path.name}").write_bytes(b"\0\x05\x16\x07")
            if path.suffix not in (".png", ".jpg"):  # Annotations name these
                path.rename(path.with_suffix(path.suffix.upper()))
        assert content(case, copied) == content(case, clean), clean.name


def mutated(data, rng):
    start, end = sorted(rng.integers(len(data) + 1, size=2).tolist())
    token = rng.choice(["-", '"', "null", "1e999", "-1", "9" * 30, "NaN", "[]", "{}", "<", "\n", "\0", ",", "\xff"])
    return [
        data[:end],
        data[:start] + data[min(end, start + 5) :],
        data[:end] + data[start:],
        data[:start] + token.encode("latin1") + data[start + int(rng.integers(3)) :],
        data[:start] + rng.bytes(1) + data[start + 1 :],
    ][rng.integers(5)]


@pytest.mark.workers
def test_mutated_files_give_items_report_entries_or_a_data_error(case, samples):
    rng, outcomes = np.random.default_rng(0), set()
    for folder in samples:
        for _ in range(30):
            path = rng.choice(files_in(folder))
            clean = path.read_bytes()
            path.write_bytes(mutated(clean, rng))
            try:
                with quietly():
                    items = case.read(folder, n_workers=0)
                outcomes.add(bool([repr(item) for item in items]))
            except DataError as error:
                assert folder.name in str(error)
                outcomes.add(False)
            path.write_bytes(clean)
    assert outcomes == {True, False}


def test_a_file_past_the_limit_is_refused_by_name(case, samples):
    for folder in filter(text_files, samples):
        with pytest.raises(DataError, match=f"(?s){folder.name}.*over the limit max_file_bytes=5"):
            case.read(folder, limits=Limits(max_file_bytes=5), n_workers=0)


def test_deep_nesting_and_entities_are_refused(case, samples):
    deep = {"json": '{"a": ' + "[" * 5000 + "]" * 5000 + "}", "xml": "<a>" * 5000 + "</a>" * 5000}
    nested = [
        (folder, path)
        for folder in samples
        for path in files_in(folder)
        if path.suffix.endswith(("json", "jsonl", "ml"))
    ]
    for folder, path in (each for each in nested if each[1].suffix != ".yaml"):
        is_xml = path.suffix.endswith("ml")
        refused = {deep["xml" if is_xml else "json"]: "max_nesting=100"}
        refused |= {'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>': "entities"} if is_xml else {}
        for text, reason in refused.items():
            path.write_text(text)
            with pytest.raises(DataError, match=reason):
                case.read(folder, errors="raise", n_workers=0)


def test_names_stay_text_in_the_preview_and_the_report(case, commands, source, tmp_path, capsys):
    odd = r'$\frac{^$ <b> "é",=1'
    for path in sorted(source.iterdir())[:2] if case.files_are_items else ():
        path.rename(path.with_name(f"{odd}{path.name}"))
    folder = source.rename(tmp_path / odd)
    bad = case.write_bad(folder)
    assert main(["check", case.name, str(folder), "--json", "--preview", "preview.svg"]) == 0
    assert json.loads(capsys.readouterr().out)["skipped"][0]["source"] == str(bad)
    assert "<b>" not in (tmp_path / "preview.svg").read_text(encoding="utf-8")
