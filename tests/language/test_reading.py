import gzip
import json
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from fastbunch import DataError, DataWarning, Limits
from fastbunch.core.io.decoding import text_blocks
from fastbunch.text import TextItem, TextItemList, demo_items, read_text
from helpers import quietly, reasons

TEXTS = ['Café "au lait", s\'il vous plaît', "second; document", "NA"]
CSV = 'id,text\n1,"Café ""au lait"", s\'il vous plaît"\n2,second; document\n3,NA\n'
JSONL = "\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS)


def texts(source, **options):
    return [item.text for item in read_text(source, n_workers=0, **options)]


def saved(folder, name, data):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


class Dataset:
    """As much of a Hugging Face data set as a reader can see."""

    def __init__(self, **columns):
        self.data, self.column_names = columns, list(columns)

    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, name):
        return self.data[name]


class Streamed:
    column_names = None

    def __iter__(self):
        return ({"text": text} for text in TEXTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, line_end):
    files = {
        "a.TXT": "\n" + " \n\t\n\n".join(TEXTS) + "\n\x1a\n",
        "a.csv": CSV,
        "titled.csv": "My corpus\n\n" + CSV.replace("text", " Text ") + ",\n",
        "a.tsv": "text\tid\n" + "\n".join(f"{text}\t1" for text in TEXTS),
        "a.jsonl": JSONL + "\n\n",
        "a.json": json.dumps([{"text": text} for text in TEXTS], indent=1, ensure_ascii=False),
    }
    for name, content in files.items():
        path = saved(tmp_path, name, content.replace("\n", line_end).encode(encoding))
        if not (encoding.startswith("utf") or path.read_bytes().isascii()):
            with pytest.raises(DataError, match=f"{name}: line [1-4]: the byte 0xe9 is not UTF-8.*`encoding=`"):
                texts(path)
        assert texts(path, errors="raise", encoding="cp1252" if encoding == "cp1252" else None) == TEXTS, name


@pytest.mark.parametrize(
    "source",
    [
        TEXTS,
        np.array(TEXTS),
        pd.Series(TEXTS, index=[7, 3, 5]),
        pd.DataFrame({"id": [1, 2, 3], "text": TEXTS}),
        {"text": TEXTS},
        [{"text": text} for text in TEXTS],
        [TextItem(text) for text in TEXTS],
        Dataset(label=[0, 1, 0], text=TEXTS),
        Streamed(),
    ],
    ids=lambda source: type(source).__name__,
)
def test_data_in_memory(source):
    assert texts(source) == TEXTS


def test_units_and_sources(tmp_path):
    path = saved(tmp_path, "a.txt.gz", gzip.compress(b"one\ntwo\n\nthree\n"))
    assert texts(tmp_path) == ["one\ntwo", "three"]
    assert texts(tmp_path, unit="line") == ["one", "two", "three"]
    assert texts(tmp_path, unit="file") == ["one\ntwo\n\nthree"]
    assert [item.source for item in read_text(path)] == [f"{path}#1", f"{path}#4"]
    with pytest.raises(ValueError, match="unit must be one of"):
        read_text(path, unit="lines")


def test_a_document_on_each_line_is_noticed(tmp_path):
    short, whole = [f"note number {n}" for n in range(150)], [f"Film {n} was good." for n in range(12)]
    wrapped = "\n".join(f"a line of wrapped prose that goes on, number {n}" for n in range(30))
    path = saved(tmp_path, "a.txt", "\n\n".join(["title", "\n".join(short), wrapped, "\n".join(whole)]))
    assert texts(path) == ["title", *short, wrapped, *whole] and len(texts(path, unit="paragraph")) == 4
    assert read_text(path)[150].source == f"{path}#152"


def test_one_stray_byte_refuses_the_file_and_never_garbles_it(tmp_path):
    path = saved(tmp_path, "a.txt", "Le café.\n\n".encode() * 3 + b"It\x92s")
    with pytest.raises(DataError, match="a.txt: line 7: the byte 0x92 is not UTF-8.*`encoding=`"):
        texts(path)
    with pytest.warns(DataWarning, match="replaced 1 damaged"):
        assert texts(path, encoding="utf-8") == ["Le café."] * 3 + ["It\ufffds"]
    with pytest.raises(DataError, match="UTF-16 without its mark"):
        texts(saved(tmp_path, "b.txt", "plain text".encode("utf-16-le")))
    assert texts(saved(tmp_path, "c.txt", "thé".encode("utf-32")), encoding="utf-32") == ["thé"]


def test_odd_tables_keep_their_rows(tmp_path):
    books = ["word " * 250_000, "short", "shorter"]
    assert texts(saved(tmp_path, "a.jsonl", "".join(json.dumps({"text": each}) + "\n" for each in books))) == books
    assert texts(saved(tmp_path, "a.tsv", "id\ttext\n1\tone\rmore\n2\ttwo\n3\tsix\n")) == ["one\nmore", "two", "six"]
    with pytest.warns(DataWarning, match="b.csv#2: holds a NUL"):
        assert texts(saved(tmp_path, "b.csv", "id,text\n1,padded\0\n2,fine\n")) == ["fine"]
    with pytest.raises(DataError, match="looks like text, not a header"):
        texts(saved(tmp_path, "c.csv", "今日はとても寒いです\n雪が降る\n"))


def test_a_folder_of_files_without_suffixes_and_sparks_drafts(tmp_path):
    for folder in ("AA", "_temporary"):
        (tmp_path / folder).mkdir()
        saved(tmp_path / folder, "wiki_00", JSONL)
    assert texts(tmp_path) == TEXTS


def test_a_data_sets_transform_and_class_labels_count(tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"text": TEXTS, "split": ["train", "test", "train"]}).class_encode_column(
        "split"
    )
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet"):
        assert read_text(source, n_workers=0).splits.tolist() == ["train", "test", "train"]
    shouted = table.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    assert texts(shouted) == [text.upper() for text in TEXTS]


def test_a_stream_that_swells_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    saved(tmp_path, "a.txt.gz", gzip.compress(b"a\n\n" * 10**7))
    monkeypatch.setattr("fastbunch.language.formats.split_text", None)
    with pytest.raises(DataError, match="max_unpacked_bytes"):
        texts(tmp_path, limits=Limits(max_unpacked_bytes=2 * 10**7))


def test_a_list_of_strings_is_paths_or_documents(tmp_path):
    path = str(saved(tmp_path, "a.txt", "from the file"))
    assert texts([path]) == ["from the file"]
    assert texts(iter([".", "see notes.txt", "a", "b" * 5000])) == [".", "see notes.txt", "a", "b" * 5000]
    with pytest.warns(DataWarning, match="holds a NUL"):
        assert texts(["a", "c\0"]) == ["a"]
    with pytest.warns(DataWarning, match="gone: no such file"):
        assert texts([path, str(tmp_path / "gone")]) == ["from the file"]


def test_the_column_is_never_guessed(tmp_path):
    frame = pd.DataFrame({"title": ["a", "b", "c"], "Review": TEXTS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in (frame, tmp_path / "a.csv", tmp_path / "a.jsonl"):
        assert texts(source, column="review") == TEXTS
        with pytest.raises(DataError, match="choose one of 'title', '[Rr]eview'"):
            texts(source)
    with pytest.raises(DataError, match="looks like text, not a header"):
        texts(saved(tmp_path, "bare.csv", "the cat sat down\nthe dog did not"))
    items = read_text({"train": Dataset(text=TEXTS), "validation": Dataset(text=TEXTS)})
    assert items.splits.tolist() == ["train"] * 3 + ["val"] * 3


def test_a_bad_record_costs_only_itself(tmp_path):
    lines = ['{"text": "good"}', '{"text": ', '{"text": null}', '{"id": 4}', '{"text": 5}', r'{"text": "a\ud83d"}']
    saved(tmp_path, "a.jsonl", "\n".join(lines))
    saved(tmp_path, "b.csv", 'id,text\n1,"open\n2,\n3,fine')
    saved(tmp_path, "c.txt", " \n\n")
    saved(tmp_path, "d.txt", "déjà vu, très tôt".encode() + b"\xc3")
    with quietly():
        items = read_text(tmp_path, encoding="utf-8")
    assert list(items.texts()) == ["good", "a\ufffd", "fine", "déjà vu, très tôt\ufffd"]
    skipped = reasons(items.report.skipped)
    assert list(skipped) == [*(f"a.jsonl#{line}" for line in (2, 3, 4, 5)), "b.csv#2", "b.csv#3", "c.txt"]
    assert "not valid JSON" in skipped["a.jsonl#2"] and "type int" in skipped["a.jsonl#5"]
    assert list(reasons(items.report.repaired)) == ["a.jsonl#6", "d.txt"]
    with pytest.warns(DataWarning, match="2 skipped"):
        assert texts(pd.Series(["a", None, ""], dtype="string")) == ["a"]


def test_a_token_array_is_mapped_where_it_lies(tmp_path, cache):
    rows = np.random.default_rng(0).integers(5, 60_000, (200, 2048)).astype(np.uint16)
    np.save(tmp_path / "rows.npy", rows)
    items = read_text(tmp_path / "rows.npy")[10:]
    assert not items.column("ids")[0].flags.owndata and isinstance(items.column("ids")[0].base.base, np.memmap)
    assert sum(path.stat().st_size for path in cache.rglob("*.npz")) < rows.nbytes / 10
    pickled = pickle.dumps(items)
    assert len(pickled) < 5000 and pickle.loads(pickled)[3] == TextItem(ids=rows[13])
    items.save(tmp_path / "saved.npz")
    assert TextItemList.load(tmp_path / "saved.npz")[3] == items[3]
    np.save(tmp_path / "rows.npy", rows[::-1])
    with pytest.raises(DataError, match="changed since"):
        pickle.loads(pickled)


def test_other_forms_of_token_arrays(tmp_path):
    rows = np.arange(12).reshape(3, 4)
    forms = {"big": rows.astype(">i4"), "fortran": np.asfortranarray(rows), "ragged": np.fromiter(rows, object)}
    for name, array in forms.items():
        np.save(tmp_path / f"{name}.npy", array)
    for source in (*tmp_path.iterdir(), rows, torch.tensor(rows), rows.tolist(), Dataset(input_ids=rows.tolist())):
        assert [item.ids.tolist() for item in read_text(source, n_workers=0)] == rows.tolist()
    assert len(read_text(tmp_path)) == 9


@pytest.mark.parametrize(
    "array, reason",
    [
        (np.ones((2, 2)), "must be integers"),
        (np.arange(4), "reshape it"),
        (np.array([[5, -100]]), "-100 is not a token id"),
        (np.empty((0, 4), int), "empty"),
        (np.array([print], object), "only arrays are loaded"),
    ],
)
def test_a_bad_array_is_explained(tmp_path, array, reason):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(DataError, match=f"bad.npy: .*{reason}"):
        read_text(tmp_path / "bad.npy", n_workers=0)


def test_the_built_in_data():
    found = list(demo_items().texts())
    assert len(set(found)) == len(found) > 1000 and any("lambda" in text for text in found)


def test_the_gutenberg_books_lose_no_word(reference_data):
    for name in ("alice29.txt", "plrabn12.txt", "lcet10.txt"):
        path = reference_data / "text" / name
        assert " ".join(texts(path)).split() == path.read_text("latin1").replace("\x1a", "").split()


@pytest.mark.parametrize("size", [8, 21, 64])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_size_of_a_block_changes_nothing(tmp_path, monkeypatch, size, encoding, newline):
    def found():
        lists = [read_text(tmp_path, unit=unit, encoding=given, n_workers=0) for unit in ("paragraph", "line", "file")]
        return [[(item.source, item.text) for item in items] for items in lists]

    texts = {"a.txt": "Un café,\nplease.\n \n\nAnd\nsome\ntea.\n\n" * 3 + "end", "b.jsonl": '"thé"\n\n"two"\n' * 9}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    given = encoding if encoding == "cp1252" else None
    whole = found()
    monkeypatch.setenv("FASTBUNCH_CACHE", str(tmp_path / ".other"))
    monkeypatch.setattr("fastbunch.core.io.sources.text_blocks", partial(text_blocks, size=size))
    assert found() == whole and len(whole[0]) == 7 + 18 and whole[0][1][1] == "And\nsome\ntea."
