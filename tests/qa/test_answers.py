import copy
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from fastai.learner import Learner
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, pre_tokenizers
from torch import nn

from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.qa import Answer, AnswerF1, QAItem, QALoss, qa_learner, read_qa, score_answers, write_predictions
from fastbunch.qa.answers.decoding import Reading, best_spans
from fastbunch.qa.answers.scoring import score_one
from fastbunch.qa.collator import latest_windows
from fastbunch.qa.spans import narrow_span
from qa.making import bunch, coqa, squad, tokenizer
from simdevice import waits

FILLER = "The road passes the barn. "


class Lookup(nn.Module):
    """Gives each token a fixed start and end logit, so that the right answer is known."""

    def __init__(self, tokenizer, starts, ends=None, null=1.0, kind=None):
        super().__init__()
        self.table, self.kind = nn.Parameter(torch.full((2, len(tokenizer)), -5.0)), kind
        for side, logits in enumerate([starts, ends or starts]):
            for token, logit in {**logits, "<s>": null, "<pad>": 50}.items():
                assert token in tokenizer.get_vocab()
                self.table.data[side, tokenizer.get_vocab()[token]] = logit

    def forward(self, ids, attention, segments):
        kinds = [] if self.kind is None else [torch.eye(4)[self.kind].expand(len(ids), 4)]
        return *self.table[:, ids], *kinds


def learner(*logits, family="bytes", source=None, threshold=0.0, **options):
    dls = bunch(source or squad(range(8)), tokenizer=tokenizer(family), valid_pct=0.5)
    return qa_learner(dls, Lookup(dls.tokenizer, *logits, **options), null_threshold=threshold)


@given(st.integers(0, 99), st.integers(1, 12), st.integers(1, 14))
def test_the_band_finds_the_best_of_all_allowed_spans(seed, length, longest):
    start, end = torch.from_numpy(np.random.default_rng(seed).normal(size=(2, 1, length)))
    allowed = [(start[0, a] + end[0, b], a, b) for a in range(length) for b in range(a, min(a + longest, length))]
    assert [part.item() for part in best_spans(start, end, longest)] == list(max(allowed))


def test_an_answer_is_found_in_a_passage_of_any_length_and_never_in_the_question():
    learn, passage = learner({"Ġmill": 3, "Ġriver": 9}), FILLER * 400 + "By the  mill." + FILLER * 50
    assert learn.answer("Is it the river?", passage) == Answer("mill", 10_408, 10_412, "span", 6)
    assert learn.predict(QAItem("Is it the river?", passage))[0].start == 10_408
    assert learn.predict({"question": "Where?", "context": "a mill"})[1].tolist() == [2, 6, 0]


def test_n_best_is_ranked_and_lists_a_span_once_however_many_windows_hold_it():
    learn = learner({"Ġmill": 3, "Ġriver": 2, "Ġtower": 0.5})
    for n_before in range(4, 10):
        answers = learn.answer(
            "Where?", FILLER * n_before + "A tower, a river, a mill. " + FILLER * 9, n_best=4, max_answer_tokens=1
        )
        assert [(each.text, each.score) for each in answers] == [("mill", 6), ("river", 4), ("", 2), ("tower", 1)]


def test_a_span_runs_forwards_and_is_not_too_long():
    learn = learner({"Ġmill": 5}, {"Ġriver": 5, "Ġmill": 0}, null=-9)
    assert learn.answer("?", "The river hides the mill").text == "mill"
    assert learn.answer("?", "The mill" + " the" * 28 + " river").text.endswith("river")
    assert learn.answer("?", "The mill" + " the" * 29 + " river").text == "mill"


def test_abstaining_follows_the_threshold():
    learn = learner({"Ġmill": 3}, null=4)
    assert learn.answer("Where?", "a mill") == Answer("", kind="unknown", score=8)
    assert [learn.answer("Where?", "a mill", null_threshold=each).text for each in (1.9, 2, math.inf)] == [
        "",
        "mill",
        "mill",
    ]
    assert learner({"Ġmill": 3}, null=4, threshold=3).answer("Where?", "a mill").text == "mill"


@pytest.mark.parametrize("passage", ["", " \n "])
def test_an_empty_passage_has_no_answer(passage):
    assert learner({"Ġmill": 3}).answer("Where?", passage, null_threshold=math.inf).kind == "unknown"


def test_the_text_is_cut_from_the_passage_with_its_case_and_marks():
    assert (
        learner({"mill": 3}, family="wordpiece").answer("Where?", "😀\x07 A MÍLL\u0323\u0301…").text
        == "MÍLL\u0323\u0301"
    )


def test_yes_and_no_come_with_their_evidence():
    assert learner({"Ġmill": 3}, kind=2).answer("Is it?", "a mill") == Answer("no", 2, 6, "no", 6)
    assert learner({"Ġmill": 3}, kind=0).answer("Is it?", "a mill").text == "mill"


def test_history_reaches_the_model():
    learn, seen = learner({"Ġmill": 3}), []
    learn.model.register_forward_pre_hook(lambda _, inputs: seen.append(learn.dls.tokenizer.decode(inputs[0][0])))
    learn.answer("When?", "a mill", history=[("What?", learn.answer("What?", "a mill"))])
    assert seen[1] == "<s>What? mill When?</s></s>a mill</s>"
    with pytest.raises(TypeError, match="pairs"):
        learn.answer("When?", "a mill", history=["Hi", "Yo"])


@pytest.mark.parametrize(("scoring", "expected"), [("squad1", 50), ("squad2", 0)])
def test_metrics_score_questions_across_windows_and_abstain_only_where_allowed(scoring, expected):
    passages = [FILLER * number + "A river and a mill." for number in range(0, 40, 5)]
    items = [QAItem("Where?", passage, text, scoring=scoring) for passage in passages for text in ("mill", "river")]
    learn = learner({"Ġmill": 3}, source=items, null=4)
    assert len(learn.dls.valid.get_idxs()) > len(learn.dls.valid_ds)
    assert learn.validate()[1:] == [expected, expected]
    assert score_answers(learn.dls.valid_ds.items, learn.answer_all())["f1"] == expected
    assert Learner(learn.dls, learn.model, loss_func=QALoss(), metrics=AnswerF1()).validate()[1] == expected


def test_padding_gets_no_probability_and_no_say_in_the_loss():
    learn = learner({"Ġmill": 3})
    (_, attention, _), (start, end), _ = learn.get_preds(with_input=True)
    assert (attention == 0).any() and not (start + end)[attention == 0].any()
    assert learn.validate()[0] == pytest.approx(learn.validate(dl=learn.dls.valid.new(bs=1))[0])


def item(*references, scoring):
    answers = [Answer(text, kind="span" if number else "yes") for number, text in enumerate(references)]
    return QAItem("?", "passage", answers, scoring=scoring)


@pytest.mark.parametrize(
    ("scoring", "references", "guess", "expected"),
    [
        ("squad1", ["The U.S.  Army"], "us army!", (1, 1)),
        ("squad1", ["“mill”"], "mill", (0, 0)),
        ("squad1", ["mill mill race"], "mill race race", (0, 2 / 3)),
        ("squad1", ["race mill"], "mill race", (0, 1)),
        ("squad1", ["barn", "old mill"], "mill", (0, 2 / 3)),
        ("squad1", ["the"], "a", (1, 0)),
        ("squad2", ["the"], "a", (1, 1)),
        ("squad2", ["the", "mill"], "", (0, 0)),
        ("squad2", [], "", (1, 1)),
        ("squad2", [], "mill", (0, 0)),
        ("squad2", [], None, (0, 0)),
        ("coqa", ["unknown"], Answer("", kind="unknown"), (1, 1)),
        ("coqa", ["mill", "old mill", "barn", "barn"], "mill", (3 / 4, (3 + 2 / 3) / 4)),
    ],
)
def test_the_official_rules(scoring, references, guess, expected):
    assert score_one(item(*references, scoring=scoring), guess) == pytest.approx(expected)


def test_coqa_is_reported_by_source_and_written_in_its_own_format(tmp_path):
    items = [replace(each, domain="cnn") if each.turn > 4 else each for each in read_qa(coqa())]
    answers = {("s1", 1): "Ada", ("s1", 4): Answer("", kind="unknown"), ("s1", 6): "wheel"}
    scores = score_answers(items, answers)
    assert scores["f1"] == pytest.approx(100 * (2 + 2 / 3) / 6) and scores["total"] == 6
    assert {name: group["exact_match"] for name, group in scores["groups"].items()} == {"cnn": 0, "wikipedia": 50}
    written = json.loads(write_predictions(items, answers, tmp_path / "out.json").read_text())
    assert len(written) == 3 and written[1] == {"id": "s1", "turn_id": 4, "answer": "unknown"}


def test_predictions_that_cannot_be_filed_are_refused(tmp_path):
    first, turn = read_qa(squad([0]))[0], read_qa(coqa())[0]
    for items, message in [
        ([first, first], "several questions"),
        ([first, turn], "on its own"),
        ([first], "2 answers"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_predictions(items, ["a", "b"], tmp_path / "out.json")


WORDS = st.lists(st.sampled_from(["mill", "Mill,", "the", "old", "(red)", "barn", "-"]), min_size=1, max_size=7)


@given(WORDS, WORDS)
def test_narrowing_finds_the_best_f1_of_any_run_of_words(evidence, answer):
    text, reference = " ".join(evidence), item(" ".join(answer), scoring="squad1")
    runs = [" ".join(evidence[a:b]) for a in range(len(evidence)) for b in range(a + 1, len(evidence) + 1)]
    narrowed = text[slice(*narrow_span(text, 0, len(text), " ".join(answer)))]
    assert score_one(reference, narrowed)[1] == pytest.approx(max(score_one(reference, run)[1] for run in runs))


@pytest.mark.parametrize("text", ["mill", "a", "river", "Ärger", "1784"])
def test_an_answer_keeps_its_first_letter_when_the_tokenizer_adds_spaces(text):
    backend = Tokenizer.from_str(tokenizer("prefix space").backend_tokenizer.to_str())
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.ByteLevel()])
    item = QAItem("Where?", f"The well ({text}) hides", [Answer(text, 10, 10 + len(text))])
    dls = bunch([item], tokenizer=load_tokenizer(backend))
    (ids, _, _, start, end, _), reading = dls.one_batch(), Reading(latest_windows(dls.train)[0])
    reading.add(np.arange(1), [torch.eye(ids.shape[1])[place] for place in (start, end)])
    assert reading.answers()[0][0].text == text


def test_ranks_that_share_a_questions_windows_agree_with_one_process():
    items = [QAItem("Where?", FILLER * number + "A river and a mill." + FILLER * 9, "a mill") for number in range(20)]
    learn, metrics = (
        learner({"Ġmill": 3, "Ġriver": 2}, source=[*items[:10], *(replace(x, answers="river") for x in items[10:])]),
        [],
    )
    expected = learn.validate()[2]
    for rank in range(2):
        vars(learn.dls.valid).update(rank=rank, world_size=2, shares_validation=True)
        learn.validate()
        metrics.append(copy.copy(learn.metrics[1]))
        metrics[-1].reading = learn.metrics[1].reading
    alone, shares = [metric.value for metric in metrics], [metric.share() for metric in metrics]
    for metric in metrics:
        metric.merge(shares)
    assert [metric.value for metric in metrics] == [expected] * 2 and 0 < expected < 100 and min(alone) < expected


def test_decoding_does_not_wait_for_the_device(sim):
    loader = bunch(coqa()).train
    logits = torch.zeros(loader.one_batch()[0].shape, device=sim)
    windows, numbers = latest_windows(loader)
    with waits() as found:
        Reading(windows).add(numbers, (logits, logits))
    assert found == []
