"""Each passage is stored once, however a list is read, cut, joined or prepared."""

import json
import random
import shutil

import pytest

from fastbunch import mix
from fastbunch.cli import main
from fastbunch.core.data.splits import similar_sets
from fastbunch.qa import QAItem, QAItemList, read_qa
from fastbunch.qa.windows.words import WordCache
from helpers import quietly, same_batches
from qa.making import NOUNS, bunch, coqa, squad, squad_rows, tokenizer, write_json
from release import STORED, case_of, figures, fit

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


def test_a_checkpoint_of_the_first_release_resumes_on_its_files_read_again(tmp_path):
    stored, case = min(STORED.glob("*/qa")), case_of("qa")
    shutil.copy(stored / "checkpoint.pt", tmp_path)
    (data := tmp_path / "data").mkdir()
    case.write(data, 12)
    with quietly():
        learn, steps = fit(case, items := read_qa(data), tmp_path)
    expected = json.loads((stored / "expected.json").read_text())["figures"]
    assert 0 < steps < 2 * len(learn.dls.train) and figures(learn, items) == pytest.approx(expected, rel=1e-3)


def test_lightly_edited_passages_are_found_with_all_their_questions():
    rng = random.Random(0)
    words = [a + b for a in NOUNS for b in NOUNS]
    originals = [rng.choices(words, k=80) for _ in range(200)]
    copies = [[rng.choice(words) if rng.random() < 0.04 else word for word in each] for each in originals[:100]]
    items = read_qa([QAItem(question, " ".join(each)) for question in ("Who?", "Why?") for each in originals + copies])
    first, second = similar_sets(items).reshape(2, 300)
    assert (first == second).all() and (first[:100] == first[200:]).mean() >= 0.95 and len(set(first[:200])) == 200
