"""Each passage is stored once, however a list is read, cut, joined or prepared."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fastbunch import mix
from fastbunch.cli import main
from fastbunch.core.data.splits import similar_sets
from fastbunch.qa import QAItem, QAItemList, demo_items, read_qa
from fastbunch.qa.lists import pack_questions
from fastbunch.qa.windows.words import WordCache
from helpers import same_batches
from qa.making import NOUNS, bunch, coqa, rows_of, squad, squad_rows, tokenizer, write_json

ROWS = squad_rows(range(6))[::2] + squad_rows(range(6))[1::2]


def test_a_long_passage_with_many_questions_costs_its_size_once(tmp_path, cache):
    passage = "The mill faces the river. " * 4000 + "It dates from 1784."
    qas = [
        {"question": f"When, {n}?", "answers": [{"text": "1784", "answer_start": len(passage) - 5}]} for n in range(300)
    ]
    items = read_qa(write_json(tmp_path / "long.json", {"data": [{"paragraphs": [{"context": passage, "qas": qas}]}]}))
    assert items[299].passage == passage and len(bunch(items).train) > 300
    read_qa(list(items[100:])).save(tmp_path / "some.npz")
    assert (tmp_path / "some.npz").stat().st_size < 2 * len(passage)
    assert sum(path.stat().st_size for path in cache.rglob("*.npz")) < 10 * len(passage)


@pytest.mark.parametrize("rows", [[7], [11, 5, 6, 11], list(range(12))[::-1]], ids=str)
def test_a_subset_saves_and_mixes_without_the_first_question_of_its_passages(rows, tmp_path):
    subset = read_qa(ROWS)[rows]
    expected = [read_qa(ROWS[row])[0] for row in rows]
    subset.save(tmp_path / "subset.npz")
    loaded = QAItemList.load(tmp_path / "subset.npz")
    assert list(subset) == list(loaded) == expected and loaded.checksum() == subset.checksum()
    assert list(mix([subset, loaded, read_qa(coqa())])) == [*expected, *expected, *read_qa(coqa())]
    assert same_batches(bunch(loaded).train, bunch(expected).train)


def test_the_checksum_follows_the_passage():
    assert len({read_qa([QAItem("Who?", passage)] * 2)[1:].checksum() for passage in ("Ada.", "ada.")}) == 2


def test_a_changed_file_costs_only_itself_even_if_it_shared_a_passage(tmp_path, monkeypatch):
    seen, encode = [], WordCache.__call__
    first, _ = write_json(tmp_path / "a.json", ROWS[:6]), write_json(tmp_path / "b.json", ROWS[6:])
    bunch(tmp_path)
    write_json(first, squad([9]))
    monkeypatch.setattr(WordCache, "__call__", lambda own, texts: seen.extend(texts) or encode(own, texts))
    dls = bunch(tmp_path)
    assert len(list(filter(None, seen))) == 3  # A passage and two questions
    assert same_batches(dls.train, bunch(list(dls.train_ds.items)).train)


def test_a_prepared_set_brings_its_tokens(tmp_path, monkeypatch):
    tokenizer().save_pretrained(folder := tmp_path / "tokenizer")
    path = write_json(tmp_path / "rows.json", [*ROWS, *coqa()["data"]])
    flags = ["--tokenizer", str(folder), "--max-length", "64", "--stride", "16"]
    assert main(["prepare", "qa", str(path), "--out", str(tmp_path / "set"), *flags]) == 0
    expected = list(bunch(list(read_qa(path)), tokenizer=folder).train)
    monkeypatch.delattr(WordCache, "_learn")
    assert same_batches(bunch(tmp_path / "set", tokenizer=folder).train, expected)


@pytest.mark.parametrize("changed", [[0], [2, 3, 9], [6, 12, 13], list(range(17))], ids=str)
def test_a_patched_list_keeps_the_tokens_of_shared_passages(changed, tmp_path, monkeypatch):
    items = read_qa(write_json(tmp_path / "rows.json", [*ROWS, *coqa()["data"]]))[1:][::-1]
    dls, seen, encode = bunch(items), [], WordCache.__call__
    others = [
        QAItem("Who?", "Bram sold it.", "Bram") if at % 2 else replace(items[at], question="Why?") for at in changed
    ]
    expected = [others[changed.index(at)] if at in changed else item for at, item in enumerate(items)]
    rows = rows_of(dls.test_dl(expected))
    monkeypatch.setattr(WordCache, "__call__", lambda own, texts: seen.extend(texts) or encode(own, texts))
    patched = items.patched(changed, pack_questions(others))
    assert list(patched) == expected and rows_of(dls.test_dl(patched)) == rows
    assert {item.passage for item in items}.intersection(seen) <= {item.passage for item in others}
    patched.save(tmp_path / "patched.npz")
    assert list(QAItemList.load(tmp_path / "patched.npz")) == expected


def test_signatures_stay_with_their_passages(tmp_path):
    passages = [" ".join(f"{noun}{n}" for n in range(40)) for noun in NOUNS[:3]]
    passages.append(passages[1] + " and more")
    items = read_qa([QAItem(question, passage) for question in ("Who?", "Why?") for passage in passages])[4:]
    items.save(tmp_path / "second.npz")
    for each in (items, QAItemList.load(tmp_path / "second.npz"), pack_questions(items)):
        assert each.similar_pairs().tolist() == [[1, 3]]


def test_passages_from_one_template_are_not_chained_into_large_sets():
    assert np.unique(similar_sets(demo_items()), return_counts=True)[1].max() < 0.05 * len(demo_items())


def test_lightly_edited_passages_are_found_with_all_their_questions():
    rng = random.Random(0)
    words = [a + b for a in NOUNS for b in NOUNS]
    originals = [rng.choices(words, k=80) for _ in range(200)]
    copies = [[rng.choice(words) if rng.random() < 0.04 else word for word in each] for each in originals[:100]]
    items = read_qa([QAItem(question, " ".join(each)) for question in ("Who?", "Why?") for each in originals + copies])
    first, second = similar_sets(items).reshape(2, 300)
    assert (first == second).all() and (first[:100] == first[200:]).mean() >= 0.95 and len(set(first[:200])) == 200
