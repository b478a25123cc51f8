import json

import datasets
import pandas as pd
import pytest

from fastbunch import DataError, DataWarning
from fastbunch.language.conll import read_conll
from fastbunch.language.item import SplitText
from fastbunch.language.metrics import entities

ADA = SplitText(["Ada", "writes"], ["B-PER", "O"])
ROW = {"tokens": ADA.words, "ner_tags": ADA.tags}


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return read_conll(tmp_path / name, n_workers=0, **{"errors": "raise", **options})


def conllu(*lines):
    return "".join(line + "\n" if line[:1] in "#" else "\t".join(line.split("|") + ["_"] * 5) + "\n" for line in lines)


def test_conll_u_gives_its_words_without_contractions_and_empty_nodes(tmp_path):
    text = conllu(
        *("# newdoc id = a", "# text = del New York #", "1-2|del|_|_|_", "1|de|de|ADP|IN", "2|el|el|DET|DT"),
        *("2.1|es|ser|AUX|VB", "3|New York|_|PROPN|NNP", "4|#|#|SYM|$", "", "# newdoc", "1|_|_|SYM|NFP"),
    )
    first, second = read(tmp_path, "a.conllu", text)
    assert first == SplitText(["de", "el", "New York", "#"], ["ADP", "DET", "PROPN", "SYM"]) and second.words == ["_"]
    assert first.source.endswith("a.conllu#1") and first.meta["document"] != second.meta["document"]
    assert read(tmp_path, "a.conllu", text, tags="xpos")[0].tags == ["IN", "DT", "NNP", "$"]
    with pytest.raises(DataError, match="has no column 'ner'; give `tags` as id or form"):
        read(tmp_path, "a.conllu", text, tags="ner")


@pytest.mark.parametrize(
    "text",
    [
        "-DOCSTART- -X- -X- O\n\nAda NNP B-NP B-PER\nwrites VBZ B-VP O\n",
        "-DOCSTART- -X- -X- O\nAda NNP B-NP B-PER\nwrites  VBZ  B-VP  O",
        "Ada\tB-PER\nwrites\tO\n\t\n",
        "# a comment\n\n# id 12 domain=en\nAda _ _ B-PER\nwrites _ _ O\n",
        '"Ada"\t"B-PER"\n"writes"\t"O"\n',
        "Word\tTag\nAda\tB-PER\nwrites\tO\n",
        "#\tsource\n1\tAda\tB-PER\n2\twrites\tO\n",
        "# global.columns = ID FORM NE\n1\tAda\tB-PER\n2\twrites\tO\n",
    ],
)
def test_columns_as_people_write_them(tmp_path, text):
    assert list(read(tmp_path, "a.txt", text)) == [ADA]


@pytest.mark.parametrize("gap", [" ", "\t"])
def test_a_hash_or_a_number_can_be_a_word(tmp_path, gap):
    sentences = [["#", "1"], ["#cats"], ["#cats", "#"], ["1"], ["1", "2"], ["a", "-DOCSTART"]]
    text = "\n".join("".join(f"{word}{gap}X{gap}O\n" for word in words) for words in sentences)
    assert [item.words for item in read(tmp_path, "a.conll", text)] == sentences


def test_a_bad_sentence_costs_only_itself(tmp_path):
    with pytest.warns(DataWarning):
        items = read(tmp_path, "a.conll", "Ada B-PER\nwrites O\n\nBo B-PER\nreads\n\nCy B-PER\n", errors="warn")
    assert len(items) == 2 and items.report.skipped[0].reason == "line 5 has 1 columns, not 2"
    rows = [
        ROW,
        {**ROW, "ner_tags": ["O"]},
        {**ROW, "ner_tags": [-1, 0]},
        {**ROW, "tokens": [1, 2]},
        {"tokens": ["a"]},
        7,
    ]
    with pytest.warns(DataWarning):
        items = read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)), errors="warn")
    assert list(items) == [ADA] and len(items.report.skipped) == 5


def test_a_title_above_tabs_is_no_sentence(tmp_path):
    with pytest.warns(DataWarning, match="has no tabs"):
        assert (
            list(read(tmp_path, "a.tsv", "My data\n\n" + "Ada\tB-PER\nwrites\tO\n\n" * 2, errors="warn")) == [ADA] * 2
        )


@pytest.mark.parametrize("text", ["Some prose, which has\nno tags at all. It goes on\nand on.\n", "# Only a comment\n"])
def test_other_text_is_refused(tmp_path, text):
    with pytest.raises(DataError, match="a.txt: (does not have a word and its tags|no sentence)"):
        read(tmp_path, "a.txt", text)


def test_tables_in_memory_and_in_json(tmp_path):
    for source in ([ROW], pd.DataFrame([ROW]), {name: [cell] for name, cell in ROW.items()}, [ADA]):
        assert list(read_conll(source)) == [ADA]
    assert (
        list(read(tmp_path, "a.jsonl", json.dumps(ROW))) == list(read(tmp_path, "a.json", json.dumps([ROW]))) == [ADA]
    )


def test_class_labels_name_the_tags_wherever_the_table_lies(tmp_path):
    names = ["O", "B-PER", "I-PER"]
    labels = datasets.List(datasets.ClassLabel(names=names))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=labels)
    table = datasets.Dataset.from_list([{**ROW, "ner_tags": [1, 0]}], features)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    for source in (table, table.to_iterable_dataset(), tmp_path / "a.parquet", tmp_path / "saved"):
        (item,) = read_conll(source, n_workers=0)
        assert item == ADA and item.tag_names == names


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-A B-A I-A", {("A", 0, 1), ("A", 1, 3)}),
        ("I-A I-B O I-B", {("A", 0, 1), ("B", 1, 2), ("B", 3, 4)}),
        ("B-A E-A I-A S-A U-B", {("A", 0, 2), ("A", 2, 3), ("A", 3, 4), ("B", 4, 5)}),
        ("B I O B-x-y I-x-y", {("", 0, 2), ("x-y", 3, 5)}),
    ],
)
def test_entities(tags, expected):
    assert entities(tags.split()) == expected
