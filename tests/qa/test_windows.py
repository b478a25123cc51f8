from dataclasses import replace

import numpy as np
import pytest
import torch
from fastai.data.block import DataBlock
from fastai.data.transforms import RandomSplitter
from hypothesis import given, settings
from hypothesis import strategies as st

from fastbunch import DataWarning
from fastbunch.qa import Answer, QABlock, QADataBunch, QAItem, read_qa
from fastbunch.qa.windows.words import WordCache
from helpers import same_batches
from qa.making import FAMILIES, STORY, bunch, coqa, own_rows, rows_of, squad, squad_rows, tokenizer, write_json

AWKWARD = [
    " mill",
    " the",
    "1784",
    ",",
    " ",
    "  ",
    "\n",
    "…",
    "...",
    "\x07",
    "\u200b",
    "😀",
    "👩‍🔬",
    "e\u0301",
    "中",
    " Ж",
    "ﬁ",
    "कि",
]


def loader(items, family="bytes", training=False, **options):
    block = QABlock(tokenizer=tokenizer(family), **{"max_length": 64, "stride": 16, **options})
    items = read_qa(items)
    dblock = DataBlock(block, splitter=lambda given: (range(len(given)), []))
    dls = dblock.dataloaders(items if training else read_qa(QAItem("?", "a")), bs=8, shuffle=False, drop_last=False)
    return dls.train if training else dls.test_dl(items, with_labels=True)


def marked(rows, family="bytes"):
    return [tokenizer(family).decode(ids[start : end + 1]) for ids, _, start, end, _ in rows if start > 0]


def asking(passage, text, question="When?"):
    return QAItem(question, passage, [Answer(text, passage.index(text), passage.index(text) + len(text))])


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=30)
@given(st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=30), st.integers(0, 8), st.data())
def test_rows_and_labels_equal_the_tokenizers_own(family, pieces, stride, data):
    first = data.draw(st.integers(0, len(pieces)))
    before, text = "".join(pieces[:first]), "".join(pieces[first : first + 2]) + "1784"
    passage = before + text + "".join(pieces[first + 2 :])
    item = QAItem("When?", passage, [Answer(text, len(before), len(before + text))])
    assert rows_of(loader(item, family, max_length=48, stride=stride)) == own_rows(tokenizer(family), item, 48, stride)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=30)
@given(st.lists(st.sampled_from([*AWKWARD, " ", "'s", "<s>", "</s>", "\u00a0", "\u0301", "Σ"]), max_size=12))
def test_questions_that_are_tokenised_by_word_equal_the_tokenizers_own(family, pieces):
    item = QAItem("".join(pieces) + "?", "The mill.", [])
    assert rows_of(loader(item, family, max_length=256)) == own_rows(tokenizer(family), item, 256, 16)


def test_an_end_is_exclusive():
    assert marked(rows_of(loader(asking("The mill dates from 1784, beside the river.", "1784")))) == [" 1784"]


@pytest.mark.parametrize("text", ["中文", "😀", "e\u0301"])
def test_a_character_of_several_tokens_is_covered_whole(text):
    assert marked(rows_of(loader(asking(f"山{text}川", text)))) == [text]


def test_a_lone_word_marker_goes_with_its_word():
    item = asking("The mill 1784 river", "1784")
    lone = tokenizer("metaspace").tokenize("mill ,")
    assert lone[1] == "▁" and marked(rows_of(loader(asking("mill , river", ","), "metaspace")), "metaspace") == [","]
    assert marked(rows_of(loader(item, "metaspace")), "metaspace") == ["1784"]


@pytest.mark.parametrize("family", FAMILIES)
def test_whitespace_around_an_answer_is_trimmed(family):
    rows = rows_of(loader(asking("The mill \n faces  the river.", " \n faces  "), family))
    assert [text.strip(" ") for text in marked(rows, family)] == ["faces"]


def test_an_answer_beyond_the_first_window_is_labelled():
    rows = rows_of(loader(asking("The mill faces the river. " * 60 + "Ada built it in 1784.", "1784")))
    assert len(rows) > 5 and marked(rows[-1:]) == [" 1784"] and {row[2:] for row in rows[:-2]} == {(0, 0, 3)}


@pytest.mark.parametrize("stride", [0, 3])
def test_training_loses_no_answer_between_windows(stride):
    words = "The mill faces the river and the bridge hides the tower".split() * 4
    passage = " ".join(words)
    spans = [(len(" ".join(words[:first])) + 1, len(" ".join(words[: first + 7]))) for first in range(1, 37)]
    items = [QAItem("When?", passage, [Answer(passage[a:b], a, b)]) for a, b in spans]
    options = {"max_length": 20, "stride": stride}
    for item in items:
        assert {text.strip() for text in marked(rows_of(loader(item, training=True, **options)))} == {
            item.answers[0].text
        }
    hidden = [replace(item, answers=[]) for item in items]
    assert [row[0] for row in rows_of(loader(items, **options))] == [
        row[0] for row in rows_of(loader(hidden, **options))
    ]


def test_an_answer_that_no_window_holds_is_reported_and_not_taught_as_absent():
    long = replace(asking(STORY, STORY[4:]), source="long.json#7")
    with pytest.warns(DataWarning, match="1 answers are not trained on.*long.json#7"):
        rows = rows_of(loader(long, training=True, max_length=16, stride=2))
    assert {row[2:] for row in rows} == {(-100, -100, -100)}


def test_batches_are_padded_to_their_longest_row_with_the_tokenizers_pad():
    dls = bunch(squad(range(150)), max_length=384, stride=128, bs=8)
    batches = list(dls.train)
    assert all(attention[:, -1].any() for _, attention, *_ in batches)
    assert torch.cat([attention.flatten() for _, attention, *_ in batches]).float().mean() > 0.9
    padding = torch.cat([ids[attention == 0] for ids, attention, *_ in batches])
    assert padding.unique().tolist() == [dls.tokenizer.pad_token_id] != [dls.tokenizer.eos_token_id]


def test_an_over_long_question_is_shortened():
    item = asking(STORY * 6, "1784", question="How old is the mill " * 120)
    rows = rows_of(loader(item, max_length=384, stride=128))
    assert len(rows) == 1 and rows[0][0].index(2) == 1 + 126 and marked(rows) == [" 1784"]
    assert {row[0].index(2) for row in rows_of(loader(item, max_question_length=5))} == {1 + 5}


def asked(**options):
    rows = rows_of(loader(coqa(), **{"max_length": 128, **options}))
    return [tokenizer().decode(ids[1 : ids.index(2)]) for ids, *_ in rows]


def test_history_is_prepended_and_the_oldest_turn_goes_first():
    assert asked(history=0)[2] == "Did she sell it?"
    assert asked(history=1)[2] == "When? In 1784. Did she sell it?"
    assert asked(history=9)[2] == "Who built the mill? Ada When? In 1784. Did she sell it?"
    limit = len(tokenizer().tokenize(asked(history=1)[2])) + 2
    assert asked(history=9, max_question_length=limit)[2] == asked(history=1)[2]


def test_coqa_targets_follow_the_answer_text():
    rows = rows_of(loader(coqa(), max_length=128))
    assert [row[4] for row in rows] == [0, 0, 2, 3, 1, 0]
    assert marked(rows) == ["Ada", " in 1784", " She never sold it.", " Her son Bram", " wheel"]
    assert marked(rows_of(loader(coqa(), max_length=128, narrow=False)))[1] == " in 1784, beside the river."


def test_yes_without_evidence_and_questions_without_labels():
    rows = rows_of(loader([QAItem("Is it?", STORY, [Answer("yes", kind="yes")]), QAItem("Is it?", STORY)]))
    assert [row[2:] for row in rows] == [(-100, -100, 1), (-100, -100, -100)]


def test_each_passage_is_tokenised_once_and_then_cached(tmp_path, monkeypatch):
    rows, seen, encode = squad_rows(range(6)), [], WordCache.__call__
    path = write_json(tmp_path / "rows.json", rows[::2] + rows[1::2])
    expected = rows_of(loader(rows[::2] + rows[1::2]))
    monkeypatch.setattr(WordCache, "__call__", lambda own, texts: seen.extend(texts) or encode(own, texts))
    for seed in range(2):
        dls = bunch(path, splitter=RandomSplitter(0.5, seed), group_similar=False)
        assert len(rows_of(dls.train)) and len(rows_of(dls.valid))
        assert rows_of(dls.test_dl(read_qa(path))) == expected
    assert [seen.count(row["context"]) for row in rows] == [1] * 12


def test_the_cache_follows_the_file_the_tokenizer_and_the_options(tmp_path):
    path = tmp_path / "data.json"
    changes = [{}, {"history": 0}, {"narrow": False}, {"max_question_length": 9}, {"tokenizer": tokenizer("wordpiece")}]
    for data, options in [(squad([1]), {}), *((coqa(), each) for each in changes)]:
        if data != coqa() or not options:
            write_json(path, data)
        assert same_batches(bunch(path, bs=2, **options).train, bunch(data, bs=2, **options).train)


def test_a_tokenizer_that_was_left_truncating_still_gives_whole_passages():
    tokenizer()("The mill", truncation=True, padding="max_length", max_length=4)
    assert marked(rows_of(loader(asking(STORY, "wheel")))) == [" wheel"]
    backend = tokenizer().backend_tokenizer
    assert (backend.truncation["max_length"], backend.padding["length"], backend.encode_special_tokens) == (4, 4, False)


def test_half_a_surrogate_pair_is_no_obstacle():
    item = asking("The \ud83d mill dates from 1784.", "1784", "When \ud83d?")
    assert marked(rows_of(loader(item))) == [" 1784"] and len(bunch(item, tokenizer=None).train) == 1


def test_a_split_keeps_a_passage_together_however_it_is_spaced():
    items = list(read_qa(squad(range(20))))
    items += [replace(item, passage=item.passage + " \n") for item in items]
    dls = bunch(items, valid_pct=0.3)
    train, valid = ({item.passage.strip() for item in each.items} for each in (dls.train_ds, dls.valid_ds))
    assert len(valid) == 6 and not train & valid


def test_a_datablock_trains_a_tokenizer_for_each_source_and_leaves_earlier_loaders_alone():
    dblock = DataBlock(blocks=QABlock(), get_items=read_qa)
    first = dblock.dataloaders(squad(range(9)), bs=2)
    before = rows_of(first.valid)
    assert dblock.dataloaders(coqa(), bs=2).tokenizer.get_vocab() != first.tokenizer.get_vocab()
    assert rows_of(first.valid.new()) == before


def test_what_cannot_work_is_refused():
    for options, message in [
        ({"stride": 60}, "lower stride"),
        ({"stride": 128, "max_length": 128}, "lower stride"),
        ({"history": -1}, "history"),
        ({"max_question_length": 50}, "50"),
    ]:
        with pytest.raises(ValueError, match=message):
            bunch(coqa(), **options)
    with pytest.raises(TypeError, match="must give a QAItem"):
        bunch(coqa(), item_tfms=lambda item: np.zeros(2)).one_batch()


@pytest.mark.parametrize(
    ("max_length", "stride"), [(32, 10), (128, 42), (133, 44), (134, 44), (163, 54), (164, 128), (384, 128)]
)
def test_the_default_stride_gives_way_only_where_it_cannot_fit(max_length, stride):
    item = asking(STORY * 30, "1784")
    dls = QADataBunch.from_source([item], tokenizer=tokenizer(), max_length=max_length, valid_pct=0)
    assert dls.stride == stride and rows_of(dls.test_dl([item])) == own_rows(tokenizer(), item, max_length, stride)


def test_the_default_stride_leaves_a_question_whole():
    item = asking(STORY * 30, "1784", "How old is the mill beside the river?")
    dls = QADataBunch.from_source([item], tokenizer=tokenizer(), max_length=134, valid_pct=0)
    assert {tokenizer().decode(ids[1 : ids.index(2)]) for ids, *_ in rows_of(dls.test_dl([item]))} == {item.question}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_name_of_a_special_token_is_only_text(family):
    ((ids, *_),) = rows_of(loader(asking("The <s>mill</s> <pad> dates from 1784.", "1784", "When <s>?"), family))
    assert [each for each in ids if each < 3] == ([0, 2, 2] if family == "wordpiece" else [0, 2, 2, 2])
