import csv
import io
import json

import numpy as np
import pandas as pd
import pytest

from fastbunch import DataError
from fastbunch.qa import Answer, QAItem, QAItemList, demo_items, read_qa
from helpers import quietly, reasons
from qa.making import STORY, TURNS, coqa, squad, squad_rows, write_json

ROWS = squad_rows(range(3))


def as_csv(rows, spell=repr, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows({**row, "answers": spell(row["answers"])} for row in rows)
    return text.getvalue()


def with_arrays(answers):
    return {"text": np.array(answers["text"], object), "answer_start": np.array(answers["answer_start"], np.int32)}


class Dataset:
    """What we use of a Hugging Face dataset."""

    column_names = list(ROWS[0])

    def __iter__(self):
        return iter(ROWS)


JSON_LINES = "\n".join(map(json.dumps, ROWS))
FILES = {
    "rows.jsonl": JSON_LINES.encode(),
    "lines.json": JSON_LINES.encode(),
    "windows.JSONL": (JSON_LINES + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "list.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "printed.csv": as_csv(ROWS).encode(),
    "arrays.csv": as_csv(ROWS, lambda answers: repr(with_arrays(answers))).encode(),
    "json.tsv": as_csv(ROWS, json.dumps, delimiter="\t").encode(),
    "excel.csv": ("Questions\r\n\r\n" + as_csv(ROWS, delimiter=";").replace("context", "Context")).encode("utf-8-sig"),
}
IN_MEMORY = {
    "document": squad(range(3)),
    "rows": ROWS,
    "columns": {name: [row[name] for row in ROWS] for name in ROWS[0]},
    "frame": pd.DataFrame([{**row, "answers": with_arrays(row["answers"])} for row in ROWS]),
    "dataset": Dataset(),
    "bytes": JSON_LINES.encode(),
}


@pytest.mark.parametrize("name", [*FILES, *IN_MEMORY])
def test_every_layout_of_squad_gives_the_same_items(name, tmp_path):
    (tmp_path / name).write_bytes(FILES.get(name, b""))
    items = read_qa(IN_MEMORY.get(name, tmp_path / name))
    assert list(items) == list(read_qa(write_json(tmp_path / "nested.json", squad(range(3)))))
    assert [(item.id, item.question, item.answers[0].text, item.domain, item.scoring) for item in items] == [
        (row["id"], row["question"], row["answers"]["text"][0], "Town", "squad1") for row in ROWS
    ]


def test_a_table_with_plain_answer_columns():
    frame = pd.DataFrame({"Context": "It dates from 1784.", "Question": ["When?", "Who?"], "Answer": [1784, None]})
    items = read_qa(frame.assign(answer_start=[14, None]))
    assert [item.answers for item in items] == [(Answer("1784", 14, 18),), ()]


def test_squad2_never_takes_a_plausible_answer():
    data = squad([0], "v2.0")
    qa = data["data"][0]["paragraphs"][0]["qas"][0]
    qa |= {"is_impossible": True, "plausible_answers": qa["answers"], "answers": []}
    assert [(item.kind, item.scoring) for item in read_qa(data)] == [("unknown", "squad2"), ("span", "squad2")]


def test_both_layouts_of_coqa(tmp_path):
    data = coqa()
    answers = data["data"][0]["answers"]
    columns = {
        "source": "wikipedia",
        "id": "s1",
        "story": STORY,
        "questions": [turn[0] for turn in TURNS],
        "answers": {
            name: [each[name.replace("answer", "span")] for each in answers]
            for name in ("input_text", "answer_start", "answer_end")
        },
    }
    items = read_qa(write_json(tmp_path / "coqa.json", data))
    assert list(items) == list(read_qa(write_json(tmp_path / "columns.jsonl", columns)))
    assert [item.kind for item in items] == ["span", "span", "no", "unknown", "yes", "span"]
    assert items[5].history == tuple(turn[:2] for turn in TURNS[:5]) and items[5].turn == 6


def test_coqa_matches_answers_by_turn_and_keeps_further_references():
    data = coqa()
    story = data["data"][0]
    story["additional_answers"] = {
        "0": [{**each, "input_text": f"other {each['turn_id']}"} for each in story["answers"]]
    }
    story["answers"] = story["answers"][::-1][:-1]
    with quietly():
        items = read_qa(data)
    assert [answer.text for answer in items[0].answers] == ["In 1784.", "other 2"]
    assert reasons(items.report.skipped) == {"<item 0>#s1, turn 1": "the question has no answer"}


def test_questions_without_answers_are_unlabelled_not_unanswerable():
    story = {key: value for key, value in coqa()["data"][0].items() if key != "answers"}
    assert {item.kind for item in read_qa([story, {"question": "Who?", "context": "Ada."}])} == {None}


def row(context, *answers, question="What?"):
    return {
        "id": "q",
        "question": question,
        "context": context,
        "answers": [{"text": t, "answer_start": s} for t, s in answers],
    }


@pytest.mark.parametrize(
    ("context", "text", "given", "found"),
    [
        ("a big mill", "mill", 5, 6),
        ("a big mill", "mill", -4, 6),
        ("a big mill", "mill", None, 6),
        ("a big mill", " mill ", 5, 6),
        ("😀 mill, 😀 mill", "mill", 12, 10),
        ("éé mill, mill", "mill", 5, 3),
        ("a\nmill\nmill", "mill", 9, 7),
        ("a cafe\u0301", "café", 0, 2),
    ],
)
def test_an_offset_is_mended_where_only_one_place_can_be_meant(context, text, given, found):
    with quietly():
        items = read_qa(row(context, (text, given)))
    assert items[0].answers[0].start == found and f"at offset {found}" in items.report.repaired[0].reason
    with pytest.raises(DataError, match="#q"):
        read_qa(row(context, (text, given)), errors="raise")


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (row("a mill by a mill", ("mill", 7)), "occurs 2 times"),
        (row("a mill", ("barn", 2)), "'barn' is not in the passage"),
        (row("a mill", (" ", 1)), "the answer is blank"),
        (row("a mill", ("mill", "two")), "whole number"),
        (row("  "), "the context is empty"),
        (row("a mill", question=" "), "the question is blank"),
        (row(["a", "mill"]), "context must be text"),
        ({**row("a mill"), "answers": {"text": ["a", "mill"], "answer_start": [0]}}, "differ in length"),
        ({**row("a mill"), "answers": ""}, "answers is blank"),
        ({"id": "q", "text": "a mill"}, "expected question and context"),
    ],
)
def test_a_bad_record_costs_only_itself(bad, reason):
    with quietly():
        items = read_qa([ROWS[0], bad, ROWS[1]])
    assert len(items) == 2 and reason in reasons(items.report.skipped)["<item 0>#q"]


def test_a_reference_that_cannot_be_placed_is_scored_but_not_trained_on():
    with quietly():
        items = read_qa(row("a mill", ("barn", 2), ("mill", 2)))
    assert items[0].answers == (Answer("mill", 2, 6), Answer("barn")) and len(items.report.repaired) == 1


def test_reversed_spans_are_mended_or_reported():
    data = coqa()
    for answer in data["data"][0]["answers"][:3]:
        answer["span_start"], answer["span_end"] = answer["span_end"], answer["span_start"]
    data["data"][0]["answers"][1]["span_text"] = data["data"][0]["answers"][2]["span_text"] = "not there"
    with quietly():
        items = read_qa(data)
    assert [item.answers for item in items[:2]] == [(Answer("Ada", 0, 18),), (Answer("No", kind="no"),)]
    assert "reversed" in items.report.skipped[0].reason and len(items.report.repaired) == 2
    assert items[1].history[-1] == TURNS[1][:2]
    with pytest.raises(DataError, match="reversed"):
        QAItem("Who?", STORY, [Answer("Ada", 3, 0)])


def test_a_cell_is_never_executed(tmp_path):
    marker = tmp_path / "ran"
    rows = [ROWS[0], {**ROWS[1], "answers": f"{{'text': array([open({str(marker)!r}, 'w')])}}"}]
    (tmp_path / "rows.csv").write_text(as_csv(rows, str))
    with quietly():
        items = read_qa(tmp_path / "rows.csv")
    assert len(items) == 1 and "printed list or dict" in items.report.skipped[0].reason and not marker.exists()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (json.dumps(squad([0]), indent=1)[:-40], "not valid JSON"),
        ('{"q1": "Ada"}', "neither SQuAD nor CoQA"),
        ("a,b\n1,2\n3,4", "neither SQuAD nor CoQA"),
        ('{"data": []}', "holds no questions"),
    ],
)
def test_a_file_that_is_not_data_is_one_entry(text, reason, tmp_path):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(DataError, match=f"1 skipped.*\n.*file.json: {reason}"):
        read_qa(tmp_path / "file.json")


def test_a_broken_line_is_named(tmp_path):
    (tmp_path / "rows.jsonl").write_text(JSON_LINES[:-9])
    with quietly():
        items = read_qa(tmp_path / "rows.jsonl")
    assert len(items) == 5 and list(reasons(items.report.skipped)) == ["rows.jsonl#line 6"]


def test_a_saved_list_keeps_every_field(tmp_path):
    items = read_qa([coqa(), squad([1])])
    items.save(tmp_path / "items.npz")
    assert list(QAItemList.load(tmp_path / "items.npz")) == list(items) == list(read_qa(list(items)))


def test_the_built_in_data_is_called_synthetic_and_never_changes():
    first, second = demo_items(), demo_items()
    assert list(first[::97]) == list(second[::97]) and all("synthetic" in item.source for item in first[::97])


def test_a_header_may_be_written_as_words(tmp_path):
    (tmp_path / "table.csv").write_text(
        "Question,Context,Answer Text,Answer Start\nWhere?,In a mill or a mill,mill,15\n"
    )
    assert read_qa(tmp_path / "table.csv")[0].answers[0].start == 15
