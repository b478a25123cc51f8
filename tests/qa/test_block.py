"""Hand-declared DataBlocks: frames, answers from `get_y`, the block as an input, and its transforms."""

import warnings
from dataclasses import replace

import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.transforms import ColReader, EndSplitter
from fastai.learner import Learner
from fasttransform import Transform

from fastbunch import DataWarning
from fastbunch.core.train.commands import score
from fastbunch.qa import (
    Answer,
    AnswerF1,
    QABlock,
    QAItem,
    QALoss,
    QAModel,
    QATokens,
    TokenizeQuestions,
    qa_learner,
    read_qa,
)
from helpers import quietly, same_batches
from qa.making import STORY, bunch, coqa, rows_of, squad, tokenizer
from qa.test_answers import FILLER, Lookup

SIZES = {"max_length": 64, "stride": 16}
ITEMS = list(read_qa(squad(range(8))))
FRAME = pd.DataFrame(
    [(item.question, item.passage, item.answers[0].text, item.answers[0].start) for item in ITEMS],
    columns=["question", "context", "answer", "answer_start"],
)


def loaders(source, *others, block=None, **declared):
    blocks = block or QABlock(tokenizer=tokenizer(), **SIZES), *others
    dblock = DataBlock(blocks, splitter=EndSplitter(0.25), **declared)
    return dblock.dataloaders(source, bs=4, device="cpu", group_similar=False)


@pytest.mark.parametrize(
    "declared",
    [
        {},
        {"get_x": ColReader(["question", "context"]), "get_y": ColReader("answer")},
        {"get_x": lambda row: (row.question, row.context), "get_y": lambda row: [row.answer]},
        {"get_y": lambda row: Answer(row.answer, row.answer_start, row.answer_start + 4)},
        {"get_y": lambda row: {"text": [row.answer], "answer_start": [row.answer_start]}},
    ],
    ids=["rows", "columns", "tuples", "answers", "dicts"],
)
def test_a_frame_gives_the_batches_of_its_items(declared):
    dls, expected = loaders(FRAME, *[TransformBlock] * ("get_y" in declared), **declared), loaders(read_qa(FRAME))
    assert same_batches(dls.train, expected.train) and same_batches(dls.valid, expected.valid)
    learn = qa_learner(dls, Lookup(dls.tokenizer, {"Ġmill": 3}))
    assert learn.validate() == qa_learner(expected, learn.model).validate()
    assert learn.answer("Where?", "a mill").text == learn.predict(("Where?", "a mill"))[0].text == "mill"


def test_get_y_gives_offsets_and_unanswerable_questions():
    frame = pd.DataFrame({"q": "Who?", "p": "Ada met Ada.", "a": ["Ada", "Ada", None, ""], "at": [0, 8, None, None]})
    declared = {"getters": [ColReader(["q", "p"]), ColReader("a"), ColReader("at")], "n_inp": 1}
    dblock = DataBlock((QABlock(tokenizer=tokenizer()), TransformBlock, TransformBlock), **declared)
    dblock.splitter = lambda _: (range(4), [])
    answers = [item.answers for item in dblock.dataloaders(frame, bs=1).train.lists[0]]
    assert answers == [(Answer("Ada", 0, 3),), (Answer("Ada", 8, 11),), (), ()]


def test_the_faults_of_a_frame_cost_only_their_rows_and_are_told_once():
    frame = FRAME.drop(columns="answer_start")
    frame.loc[[1, 2], "answer"], frame.loc[3, "question"] = "The", " "
    with pytest.warns(DataWarning) as caught:
        dls = loaders(frame)
    told = [str(each.message) for each in caught if each.category is DataWarning]
    assert len(told) == 2 and "3 repaired" in told[0] and "1 rows are left out" in told[1] and "<row 3>" in told[1]
    assert list(dls.train_ds.items.index) == [0, 1, 2, *range(4, 12)]


def test_every_row_is_answered_in_its_place_and_every_label_is_scored():
    rows = [
        ("Where?", "a mill by a mill", "mill"),
        (" ", "a mill", "mill"),
        ("Where?", "a mill", "barn"),
        ("Where?", None, "mill"),
        ("Where?", "by the mill", "{'text': broken"),
        ("Where?", "the old mill", "mill"),
    ]
    frame, dls = pd.DataFrame(rows, columns=["question", "context", "answer"]), loaders(read_qa(FRAME))
    learn = qa_learner(dls, Lookup(dls.tokenizer, {"Ġmill": 3}), max_answer_tokens=1)
    with quietly():
        answers, items = learn.answer_all(frame), read_qa(frame)
    assert [answer.text for answer in answers] == ["mill", "", "mill", "", "mill", "mill"]
    assert len(items) == 3 and score(learn, items)["exact_match"] == pytest.approx(200 / 3)
    assert [row[2:] for row in rows_of(dls.test_dl(items[[1]]))] == [(-100, -100, -100)]


def test_answers_as_long_as_the_training_datas_can_be_found():
    text = "mill" + " the" * 40 + " river"
    items = [QAItem("Where?", f"{n} a {text}.", text) for n in range(8)]
    dls = loaders(read_qa(items), block=QABlock(tokenizer=tokenizer()))
    model = Lookup(dls.tokenizer, {"Ġmill": 5}, {"Ġriver": 5}, null=-9)
    assert qa_learner(dls, model).validate()[1] == 100 > qa_learner(dls, model, max_answer_tokens=30).validate()[1]
    assert Learner(dls, model, loss_func=QALoss(), metrics=AnswerF1()).validate()[1] == 100


def test_a_stock_learner_gives_padding_no_probability():
    dls = loaders(read_qa(squad(range(20))))
    model = QAModel.untrained(len(dls.tokenizer), max_length=64, width=16, depth=1, kinds=True)
    loader = dls.valid.new(bs=2)
    (_, attention, _), (start, end, _), _ = Learner(dls, model, loss_func=QALoss()).get_preds(
        dl=loader, with_input=True
    )
    assert len({batch[0].shape[1] for batch in loader}) > 1
    assert not (start + end)[attention == 0].any() and torch.allclose(start.sum(1), torch.ones(len(start)))


LONG = [QAItem("Is it?", FILLER * (20 * n) + word, meta={"y": word}) for n in (1, 5, 2, 0) for word in ("mill", "barn")]


def test_a_classifier_sees_each_item_whole_in_one_row():
    with warnings.catch_warnings(action="error", category=UserWarning):
        dls = loaders(read_qa(LONG), CategoryBlock, block=QABlock(tokenizer=tokenizer()), get_y=ColReader("y"))
    rows = [ids[mask == 1].tolist() for batch in dls.test_dl(LONG) for ids, mask, _ in zip(*batch, strict=True)]
    assert rows == [tokenizer().encode(item.question, item.passage) for item in LONG]
    assert 384 < max(map(len, rows)) <= dls.max_length and dls.n_inp == 3
    with pytest.raises(ValueError, match="no target block"):
        qa_learner(dls)


def test_a_classifier_is_told_how_much_a_given_length_cuts():
    lengths = [len(tokenizer().encode(item.question, item.passage)) for item in LONG[:6]]
    share = sum(max(0, n - 200) for n in lengths) / sum(lengths)
    block = QABlock(tokenizer=tokenizer(), max_length=200)
    with pytest.warns(UserWarning, match=f"4 of 6 items are cut to max_length=200, and lose {share:.1%}"):
        assert loaders(read_qa(LONG), CategoryBlock, block=block, get_y=ColReader("y")).one_batch()[0].shape[1] == 200
    with pytest.warns(UserWarning, match="stride has no effect"):
        loaders(read_qa(LONG[-2:] * 4), CategoryBlock, get_y=ColReader("y"))


def test_a_users_tokenising_takes_what_it_lacks_from_the_block():
    items = read_qa(coqa())
    mine = loaders(items, item_tfms=TokenizeQuestions(history=0))
    assert same_batches(mine.valid, loaders(items, block=QABlock(tokenizer=tokenizer(), history=0, **SIZES)).valid)
    assert not same_batches(mine.valid, loaders(items).valid)
    assert loaders(items, item_tfms=TokenizeQuestions(tokenizer("wordpiece"))).tokenizer is tokenizer("wordpiece")
    assert len(loaders(items, block=QABlock(vocab_size=270), item_tfms=TokenizeQuestions()).tokenizer) == 270


def test_tokenising_cannot_be_removed():
    dblock = DataBlock(QABlock)
    dblock.item_tfms = [each for each in dblock.item_tfms if not isinstance(each, TokenizeQuestions)]
    with pytest.raises(ValueError, match="without TokenizeQuestions"):
        dblock.dataloaders(read_qa(coqa()))


def test_a_transform_can_follow_tokenising():
    class OneWord(Transform):
        order = 20

        def encodes(self, tokens: QATokens):
            return replace(tokens, question=tokens.question[:1])

    items = [QAItem("Who built the mill?", STORY * 3, [Answer("Ada", 0, 3)]), QAItem("When was it?", STORY, "1784")]
    shortened = [replace(item, question=item.question.split()[0]) for item in items]
    assert rows_of(bunch(items, item_tfms=OneWord()).test_dl(items)) == rows_of(bunch(items).test_dl(shortened))
