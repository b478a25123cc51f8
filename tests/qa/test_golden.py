"""Public data sets, published tokenizers and a published model. The benchmark checks every reference prediction."""

import json
from functools import cache

import numpy as np
import pytest
from transformers import AutoTokenizer

from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.qa import Answer, QAItem, qa_learner, read_qa, score_answers
from fastbunch.qa.lists import pack_questions
from fastbunch.qa.windows.options import Windowing
from fastbunch.qa.windows.rows import windows_of
from fastbunch.qa.windows.tokens import tokens_of
from fastbunch.qa.windows.words import WordCache
from qa.making import bunch, own_rows, rows_of

TOKENIZERS = ["FacebookAI/roberta-base", "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"]
FILES = ["xquad.en.json", "xquad.zh.json", "xquad.ar.json", "xquad.hi.json", "squad2-dev-normans.json"]


@pytest.fixture
def folder(reference_data):
    return reference_data / "text"


@cache
def read_once(path):
    return pack_questions(read_qa(path, n_workers=0))


@cache
def published(name):
    try:
        return load_tokenizer(name)
    except ValueError as error:
        pytest.skip(f"needs the model hub: {error}")


def test_the_layouts_of_public_data_agree(folder):
    nested = read_qa(folder / "squad2-dev-normans.json")
    assert (len(nested), sum(item.kind == "unknown" for item in nested)) == (208, 112)
    assert list(read_qa(folder / "squad2-rows.csv")) == list(read_qa(folder / "squad2-rows.jsonl")) == list(nested[:40])
    assert [item.kind for item in read_qa(folder / "squad-rows-sample.csv")] == ["span"] * 247
    original, columns = (
        [(item.question, item.answers, item.history) for item in read_qa(folder / name)]
        for name in ("coqa-wikipedia-sample.json", "coqa-columns.jsonl")
    )
    assert original == columns and len(original) == 20


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("name", TOKENIZERS)
def test_windows_and_labels_in_four_scripts(folder, name, file):
    golden = json.loads((folder / "golden-label-recovery.json").read_text())["results"][name][file]
    tokenizer, items = published(name), read_once(folder / file)
    windows = windows_of(tokens_of(items, tokenizer), Windowing.of(tokenizer))
    assert golden["windows_384_128"] in (None, len(windows.item))

    assert len(set(windows.item[windows.targets[:, 2] == 0])) >= (golden["in_some_window"] or 0)

    taught, recovered = windows_of(tokens_of(items, tokenizer), Windowing.of(tokenizer), training=True), {}
    spans = taught.tokens.spans
    for number in np.flatnonzero(taught.targets[:, 2] == 0):
        first, last = taught.passage_start[number] + taught.targets[number, :2] - taught.lead[number]
        recovered[taught.item[number]] = spans[first, 0], spans[last, 1]
    assert len(recovered) == golden["answerable"]
    pairs = [(item, recovered[index]) for index, item in enumerate(items) if index in recovered]
    exact = sum(item.passage[start:end].strip() == item.answers[0].text.strip() for item, (start, end) in pairs)
    assert exact >= golden["exact"]

    lengths = tokens_of(items, tokenizer).questions.length
    some = items[lengths < 200][::23]
    ours = rows_of(bunch(some, tokenizer=tokenizer, max_length=384, stride=128, bs=64).test_dl(some))
    assert ours == [row for item in some for row in own_rows(tokenizer, item, 384, 128)]


@pytest.mark.parametrize("name", [*TOKENIZERS[:2], "with a prefix space"])
def test_tokenising_by_word_changes_no_id_or_offset(folder, name):
    tokenizer = published(name if name in TOKENIZERS else TOKENIZERS[0])
    if name not in TOKENIZERS:
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS[0], add_prefix_space=True)
    rng, pieces = np.random.default_rng(0), [*"    a中Σ…'s1.\u0301👩", "<mask>", "[SEP]", "İ", " the"]
    texts = list({item.passage: 0 for file in FILES for item in read_once(folder / file)[::9]})
    texts += ["".join(rng.choice(pieces, rng.integers(1, 9))) for _ in range(3000)]
    encode = WordCache(tokenizer.backend_tokenizer)
    for some in texts[::2], texts:
        whole = tokenizer(some, add_special_tokens=False, split_special_tokens=True, verbose=False).encodings
        (tokens, bounds), own = encode(some), [np.c_[each.ids, np.reshape(each.offsets, (-1, 2))] for each in whole]
        assert np.diff(bounds).tolist() == list(map(len, own)) and np.array_equal(tokens, np.concatenate(own))
    assert encode.by_word


@pytest.mark.parametrize("name", TOKENIZERS)
def test_awkward_characters_with_published_tokenizers(reference_data, name):
    pieces = [" 中文", "…", " (Ж)", "...", "\x07x", " 👩‍🔬", " cafe\u0301", "\u00a0½", "\r\n136", ","]
    passage = "".join(pieces)
    items = [
        QAItem("What?", passage, [Answer(text, passage.index(text), passage.index(text) + len(text))])
        for text in pieces
    ]
    ours = rows_of(bunch(items, tokenizer=published(name)).test_dl(items))
    assert ours == [row for item in items for row in own_rows(published(name), item, 64, 16)]
    assert sum(row[4] == 0 for row in ours) >= len(items)


def test_narrowing_raises_the_f1_of_coqas_labels(folder):
    items, tokenizer, scores = read_qa(folder / "coqa-wikipedia-sample.json"), published(TOKENIZERS[0]), []
    for narrow in (False, True):
        rows = rows_of(bunch(items, tokenizer=tokenizer, max_length=512, narrow=narrow).test_dl(items))
        labels = [
            tokenizer.decode(ids[start : end + 1]) if kind == 0 else "unknown" for ids, _, start, end, kind in rows
        ]
        scores.append(score_answers(items, labels)["f1"])
    assert scores[0] < 60 and scores[1] > 85


@pytest.mark.parametrize(
    "name", ["golden-distilbert-xquad-en-200.json", "golden-distilbert-xquad-en-200-short-windows.json"]
)
def test_distilberts_reference_predictions(folder, name):
    golden = json.loads((folder / name).read_text())
    items, expected = read_qa(folder / "xquad.en.json")[:200], golden["predictions"]
    scores = score_answers(items, {each["id"]: each["prediction"] for each in expected})
    assert (scores["exact_match"], scores["f1"]) == pytest.approx((golden["exact_match"], golden["f1"]), abs=1e-4)

    sizes = {key: golden["settings"][key] for key in ("max_length", "stride")}
    dls = bunch(items, tokenizer=published(golden["model"]), bs=1, **sizes)
    assert len(dls.test_dl(items)) == golden["windows"]
    answers = qa_learner(dls, golden["model"]).answer_all(items[1::50])
    for ours, theirs in zip(answers, expected[1::50], strict=True):
        assert (ours.text, ours.start, ours.end) == (theirs["prediction"], theirs["start"], theirs["end"])
        assert ours.score == pytest.approx(theirs["score"], abs=1e-3)


def test_the_name_of_a_special_token_is_only_text_to_published_tokenizers(reference_data):
    item = QAItem("Is <s> [SEP]?", "Write <s>old</s>, [SEP] or <pad> in Utrecht.", "Utrecht")
    for tokenizer in map(published, TOKENIZERS):
        ((ids, _, start, end, _),) = rows_of(bunch([item], tokenizer=tokenizer).train)
        control = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        assert [each for each in ids if each in control] == [
            each for each in tokenizer.encode("a", "b") if each in control
        ]
        assert tokenizer.decode(ids[start : end + 1]).strip().lower() == "utrecht"
