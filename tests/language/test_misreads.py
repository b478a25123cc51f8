"""Ordinary files that are easy to read wrongly without a word."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pytest
from backports import zstd

from fastbunch import DataError, DataWarning, Limits
from fastbunch.language import pieces
from fastbunch.language.readers import pack_text, read_text
from fastbunch.language.tokenizers import train_tokenizer
from fastbunch.language.tokens import encode_texts
from fastbunch.text import MaskedTextDataBunch, TextItem
from helpers import quietly

FRAME = pd.DataFrame({"label": [1, 0], "text": ["hello", "bye"]})


def read(folder, name, data, **options):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    with quietly():
        items = read_text(folder / name, n_workers=0, **options)
    return list(items.texts()), [entry.reason for entry in items.report.skipped + items.report.repaired]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Мельница стоит у реки, и её колесо вертится весь день."),
        ("shift_jis", "川のそばに水車小屋があり、水車は一日中回っています。"),
        ("gb18030", "磨坊在河边，水车整天转动，面粉被运到城里。"),
    ],
)
def test_other_encodings_are_refused_however_late_they_show(tmp_path, encoding, text):
    data = ("plain words\n" * 30_000 + text).encode(encoding)
    with pytest.raises(DataError, match="line 30001: the byte .*`encoding=`"):
        read(tmp_path, "a.txt", data)
    found, reasons = read(tmp_path, "a.txt", data, unit="line", encoding=encoding)
    assert found[-1] == text and not reasons


def test_with_an_encoding_a_stray_byte_costs_only_itself(tmp_path):
    rows = "".join(f"{number},Le café est très bon\n" for number in range(200)).encode()
    found, reasons = read(
        tmp_path, "a.csv", b"id,text\n" + rows + b"7,caf\xe9\n8,\xef\xbf\xbd\n" + rows, encoding="utf-8"
    )
    assert found[199:203] == ["Le café est très bon", "caf\ufffd", "\ufffd", "Le café est très bon"]
    assert reasons == ["replaced 1 damaged UTF-8 character"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("titled.csv", "Survey 2024\n\ntext\nhello\nbye\n"),
        ("close title.csv", "Survey 2024\ntext\nhello\nbye\n"),
        ("spaced.csv", 'id, text\n1, "hello"\n2, bye\n'),
        ("late.jsonl", '{"text": "hello", "id": 1}\n{"text": "bye"}\n'),
        ("wrapped.json", '{"version": 2, "data": [{"text": "hello"}, {"text": "bye"}]}'),
        ("lines.json", FRAME.to_json(orient="records", lines=True)),
        ("wiki_00", FRAME.to_json(orient="records", lines=True)),
        *(
            (f"{orient}.json", FRAME.to_json(orient=orient, indent=indent))
            for indent in (0, 2)
            for orient in ("columns", "index", "split", "records", "table")
        ),
        ("a.parquet", FRAME.to_parquet()),
        ("a.txt.xz", lzma.compress(b"hello\n\nbye")),
        ("a.txt.bz2", bz2.compress(b"hello\n\nbye")),
        ("a.jsonl.zst", zstd.compress(b'"hello"\n') + zstd.compress(b'"bye"\n')),
        ("a.parquet.gz", gzip.compress(FRAME.to_parquet())),
    ],
    ids=lambda value: value if "." in str(value)[-9:] and len(value) < 20 else "",
)
def test_tables_in_their_many_shapes(tmp_path, name, content):
    assert read(tmp_path, name, content) == (["hello", "bye"], [])


def test_guesses_and_losses_are_reported(tmp_path):
    found, (reason,) = read(tmp_path, "a.tsv", 'id\ttext\n1\t"Hello\n2\tplain\n3\t12"\n4\tlast\n', errors="raise")
    assert found == ['"Hello', "plain", '12"', "last"] and "a row each" in reason
    found, (reason,) = read(tmp_path, "a.jsonl", '{"id": "a1"}\n{"id": "a2", "text": "real"}\n')
    assert found == ["real"] and "has no column 'text'" in reason
    found, (reason,) = read(tmp_path, "a.csv", "Good morning\nGood night\n", errors="raise")
    assert found == ["Good night"] and "took 'Good morning' for the header" in reason
    lines = "".join(f"Sack {number} holds rye.\n" for number in range(12))
    assert read(tmp_path, "a.txt", lines, errors="raise") == (lines.splitlines(), [])
    with pytest.warns(UserWarning, match="Nothing is held out"), quietly():
        MaskedTextDataBunch.from_source(tmp_path / "a.txt", unit="paragraph", vocab_size=270)


def test_indentation_is_kept(tmp_path):
    assert read(tmp_path, "a.txt", "def f():\n    a\n\n    b\n")[0] == ["def f():\n    a", "    b"]
    assert read(tmp_path, "a.csv", "id,text\n1,    b\n")[0] == ["    b"]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.json", "a.csv", "a.txt.xz", "a.npy", "a.zip", "a.tar.gz"])
def test_no_message_holds_junk(tmp_path, name):
    with pytest.raises(DataError, match=name) as caught:
        read(tmp_path, name, np.random.default_rng(0).bytes(2000))
    assert str(caught.value).isascii() and "Error" not in str(caught.value)


def test_a_repository_reads_as_its_data(tmp_path):
    (tmp_path / "hub" / "data").mkdir(parents=True)
    (tmp_path / "hub" / "README.md").write_text("# A data set\n\nIt is small.")
    FRAME.to_parquet(tmp_path / "hub" / "data" / "validation-00000-of-00001.parquet")
    datasets.DatasetDict(validation=datasets.Dataset.from_pandas(FRAME)).save_to_disk(tmp_path / "saved")
    for name in ("hub", "saved"):
        items = read_text(tmp_path / name, n_workers=0)
        assert list(items.texts()) == ["hello", "bye"] and items.splits.tolist() == ["val", "val"]


def test_a_data_set_is_cached_by_its_fingerprint(cache, monkeypatch):
    dataset = datasets.Dataset.from_pandas(FRAME).select([1, 0])
    assert list(read_text(dataset).texts()) == ["bye", "hello"]
    monkeypatch.setattr("fastbunch.language.readers.find_documents", None)
    assert list(read_text(dataset).texts()) == ["bye", "hello"] and len(list(cache.glob("*/*.npz"))) == 1


def test_files_that_are_not_read_are_named(tmp_path):
    for name in ("a.txt", "b.pdf", "c.pdf", "more.zip", "LICENSE", "run.py"):
        (tmp_path / name).write_text("hello")
    (tmp_path / "settings.json").write_text(json.dumps({"lr": 1, "bs": 2}))
    with pytest.warns(DataWarning, match="b.pdf: passed over, with 1 more"):
        report = read_text(tmp_path, errors="raise", n_workers=0).report
    assert sorted(entry.source.rpartition("/")[2] for entry in report.skipped) == ["b.pdf", "more.zip", "settings.json"]


def test_a_split_column(tmp_path):
    (tmp_path / "a.csv").write_text("text,Split\na,TRAIN\nb,VALIDATE\nc,holdout\nd,extra\ne,\n")
    with pytest.warns(DataWarning, match="the split 'extra' is unknown"):
        assert read_text(tmp_path, errors="raise").splits.tolist() == ["train", "val", "test", "extra", ""]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_a_line_past_the_limit_is_refused_without_being_read(tmp_path, name):
    with open(tmp_path / name, "wb") as file:
        file.write(b"a" * 5000)
        file.truncate(1 << 33)
    with pytest.raises(DataError, match="over the limit max_file_bytes=1,000,000"):
        read_text(tmp_path / name, limits=Limits(max_file_bytes=10**6), n_workers=0)


def test_pieces_change_no_token_span_or_key(monkeypatch):
    words = np.random.default_rng(0).choice(["the", " cat", "sat.\n", "déjà", "猫", "\n\n"], 3000)
    texts = ["short", " ".join(words), "", " ".join(words[:40])]
    backend = train_tokenizer(texts, vocab_size=280).backend_tokenizer

    def results():
        columns = list(encode_texts(backend, texts, spans=True))
        rows = [row.tolist() for values, offsets in columns for row in np.split(values, offsets[1:-1])]
        return rows, pack_text(map(TextItem, texts)).column("keys")[0].tolist()

    whole = results()
    monkeypatch.setattr(pieces.pieces_of, "__defaults__", (100, 100))
    assert results() == whole and [row[0] for row in whole[0][1]] == backend.encode(texts[1]).ids[1:-1]


def test_reading_a_long_line_takes_a_few_times_its_size(tmp_path):
    (tmp_path / "a.txt").write_text("the cat sat " * 1_000_000)
    tracemalloc.start()
    read_text(tmp_path, n_workers=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4.5 * 12_000_000


def test_searching_a_token_file_for_copies_holds_no_signature_in_memory(tmp_path):
    rows = np.random.default_rng(0).integers(1000, size=(40_000, 12))
    rows[-1, :-1] = rows[0, :-1]
    np.save(tmp_path / "rows.npy", rows)
    items = read_text(tmp_path / "rows.npy")
    read_text(list(rows[[0, -1]])).similar_pairs()  # Loads the kernels
    tracemalloc.start()
    pairs = items.similar_pairs()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pairs.tolist() == [[0, len(rows) - 1]] and peak < 256 * len(rows)


def test_a_rewritten_token_file_is_an_error_at_the_next_epoch(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(5, 205).reshape(20, 10))
    dls = MaskedTextDataBunch.from_source(tmp_path / "rows.npy", tokenizer=train_tokenizer("a", vocab_size=261), bs=4)
    list(dls.train)
    np.save(tmp_path / "rows.npy", np.arange(5, 25).reshape(2, 10))
    with pytest.raises(DataError, match="rows.npy: changed since it was opened"):
        list(dls.train)


def test_lightly_edited_paragraphs_are_found():
    rng, odds = np.random.default_rng(0), 1 / np.arange(1, 3001)
    originals = [rng.choice(3000, rng.integers(25, 90), p=odds / odds.sum()) for _ in range(600)]
    copies = [np.where(rng.random(len(words)) < 0.04, 9999, words)[1:] for words in originals[:200]]
    items = pack_text(TextItem(" ".join(f"w{word}" for word in words)) for words in originals + copies)
    pairs = np.sort(items.similar_pairs(), axis=1)
    assert (pairs[:, 1] - pairs[:, 0] == 600).all() and len(pairs) >= 0.95 * 200
