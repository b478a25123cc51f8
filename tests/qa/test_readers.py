import csv
import gzip
import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fastbunch import DataError
from fastbunch.cli import main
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
    "rows.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "rows.parquet": pd.DataFrame(ROWS).assign(url="unused").to_parquet(),
    "flattened.parquet": pd.json_normalize(ROWS).to_parquet(),
    "nested.parquet": pd.DataFrame(squad(range(3))["data"]).to_parquet(),
    "flattened.csv": pd.json_normalize(ROWS).to_csv().encode(),
    "pandas.json": pd.DataFrame(ROWS).to_json().encode(),
    "article.json": json.dumps(squad(range(3))["data"][0]).encode(),
    "nested.csv": pd.DataFrame(squad(range(3))["data"]).to_csv().encode(),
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
    "rows_by_an_iterable": dict(enumerate(ROWS)).values(),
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
    assert items[0].history == ((TURNS[0][0], ""),)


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
        ("a\r\nb\r\nmill\r\nmill", "mill", 4, 6),
        ("a\r\n😀\r\nmill mill", "mill", 10, 11),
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
        (row("a mill", (" ", 1)), "the answer is blank"),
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


@pytest.mark.parametrize(
    ("given", "expected", "reason"),
    [
        (row("a mill by a mill", ("mill", 9)), Answer("mill", 12, 16), "occurs 2 times; took the likeliest place"),
        (row("a millpond, a mill", ("mill", None)), Answer("mill", 14, 18), "occurs 2 times"),
        (row("The Old\r\nMill", ("old\nmill", 4)), Answer("Old\r\nMill", 4, 13), "likeliest place"),
        (
            row("阿达建了磨坊。后来阿达卖掉了它", ("阿达", None), question="谁卖掉了它"),
            Answer("阿达", 9, 11),
            "likeliest",
        ),
        (row("a mill", ("mill", "two")), Answer("mill", 2, 6), "whole number"),
        (row("a mill", ("barn", 2)), Answer("barn"), "'barn' is not in the passage; it is not trained on"),
    ],
)
def test_a_question_whose_answer_has_no_sure_place_is_kept(given, expected, reason):
    with quietly():
        items = read_qa([ROWS[0], given, ROWS[1]])
    assert items[1].answers == (expected,) and not items.report.skipped
    assert reason in reasons(items.report.repaired)["<item 0>#q"]
    with pytest.raises(DataError, match="#q"):
        read_qa([ROWS[0], given], errors="raise")


def test_the_question_picks_the_likeliest_place():
    passage = "Ada built the mill. " + "The winters are long. " * 5 + "Ada sold the barn. Bram bought it from Ada."
    asked = ["Who built the mill?", "Who sold the barn?", "From whom was it bought?"]
    with quietly():
        items = read_qa([{"question": question, "context": passage, "answer": "Ada"} for question in asked])
    expected = [0, passage.index("Ada sold"), passage.rindex("Ada")]
    assert [item.answers[0].start for item in items] == expected
    assert [QAItem(question, passage, "Ada").answers[0].start for question in asked] == expected


def test_a_sure_reference_is_trained_on_before_a_guess():
    with quietly():
        (item,) = read_qa({"question": "Who?", "context": "Ada King met Ada.", "answers": ["Ada", "Ada King"]})
    assert item.answers == (Answer("Ada King", 0, 8), Answer("Ada"))


def test_unused_columns_are_the_items_meta(tmp_path):
    frame = pd.DataFrame(ROWS).assign(Topic=list("aabbcc"), year=np.arange(6), weight=np.nan)
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert read_qa(tmp_path / "rows.csv")[2].meta == {"topic": "b", "year": 2, "weight": ""}
    read_qa(frame)[1:].save(tmp_path / "some.npz")
    for items in (read_qa(frame)[1:], read_qa(tmp_path / "rows.parquet")[1:], QAItemList.load(tmp_path / "some.npz")):
        assert items[1].meta == {"Topic": "b", "year": 2, "weight": None}
    assert replace(items[1], question="Why?")["Topic"] == "b" and not read_qa(squad([0]))[0].meta


def test_reversed_spans_are_mended_or_reported():
    data = coqa()
    for answer in data["data"][0]["answers"][:3]:
        answer["span_start"], answer["span_end"] = answer["span_end"], answer["span_start"]
    data["data"][0]["answers"][1]["span_text"] = data["data"][0]["answers"][2]["span_text"] = "not there"
    with quietly():
        items = read_qa(data)
    expected = [Answer("Ada", 0, 18), Answer("In 1784."), Answer("No", kind="no")]
    assert [item.answers for item in items[:3]] == [(answer,) for answer in expected]
    assert ["reversed" in entry.reason for entry in items.report.repaired] == [True] * 3
    assert items[2].history[-1] == TURNS[1][:2]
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


PASSAGE = "Ada Lovelace built it in 1784 [1]."


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ({"answers": "Ada"}, ["Ada"]),
        ({"answers": 1784}, ["1784"]),
        ({"answers": "[1]"}, ["[1]"]),
        ({"answers": ["Ada", "Ada Lovelace"]}, ["Ada", "Ada Lovelace"]),
        ({"answers": np.array(["Ada", "Ada Lovelace"])}, ["Ada", "Ada Lovelace"]),
        ({"answers": []}, []),
        ({"answers": {"text": "Ada"}}, ["Ada"]),
        ({"answers": [{"text": "a", "start": 9}]}, ["a"]),
        ({"answers": ["a", "it"], "answer_start": np.array([9, 19])}, ["a", "it"]),
        ({"answer": {"text": "a", "answer_start": 9}}, ["a"]),
        ({"Answer": "Ada"}, ["Ada"]),
        ({"text": "a", "answer_start": 9}, ["a"]),
    ],
    ids=str,
)
def test_every_way_to_write_an_answer_in_memory_and_as_csv(label, expected):
    row = {"question": "Who?", "context": PASSAGE, **label}
    for source in (row, pd.DataFrame([row]).to_csv(index=False).encode()):
        items = read_qa(source, n_workers=0)
        assert [PASSAGE[answer.start : answer.end] for answer in items[0].answers] == expected and not items.report


def test_a_plain_answer_that_needs_a_guess_is_reported():
    with quietly():
        items = read_qa(
            [{"question": "?", "context": "Ada went north, went far.", "answers": x} for x in ("no", "went")]
        )
    assert "inside a word" in items.report.repaired[0].reason and "occurs 2 times" in items.report.repaired[1].reason


@pytest.mark.parametrize("name", ["text", "gold", "Correct Answer", "label", "answer_start"])
def test_a_field_that_looks_like_a_label_is_reported_once(name):
    frame = pd.DataFrame({"question": ["Who?", "Who else?"], "context": PASSAGE, "url": "x", name: "Ada"})
    with quietly():
        (entry,) = read_qa(frame, errors="raise").report.skipped
    assert name.lower().replace(" ", "_") in entry.reason and "`fields`" in entry.reason
    assert [item.answers[0].text for item in read_qa(frame, fields={"answer": name}, errors="raise")] == ["Ada"] * 2


def test_fields_name_the_datas_own_keys_at_every_depth(tmp_path, capsys):
    asked = {"query_id": "q1", "query": "Who?", "gold": [{"text": "a", "at": 9}]}
    path = write_json(tmp_path / "own.json", {"docs": [{"text": PASSAGE, "asked": [asked]}]})
    fields = {
        "context": "text",
        "qas": "asked",
        "question": "query",
        "id": "query_id",
        "answers": "gold",
        "answer_start": "at",
    }
    assert list(read_qa(path, fields=fields)) == [
        QAItem("Who?", PASSAGE, [Answer("a", 9, 10)], id="q1", scoring="squad1")
    ]
    with pytest.raises(DataError, match="found 'text', 'asked'; `fields`"):
        read_qa(path)
    assert (
        main(["check", "qa", str(path), "--fields", ",".join(map("=".join, (fields | {"title": "topic"}).items()))])
        == 0
    )
    assert "no record has the field 'topic'" in capsys.readouterr().out
    assert main(["check", "qa", str(path), "--fields", "context"]) == 1 and "pairs such as" in capsys.readouterr().err


def test_mrqa_as_lines_and_as_datasets_has_it():
    detected = {"text": "lovelace", "char_spans": [[4, 11]]}
    asked = {"qid": "q1", "question": "Who?", "answers": ["Lovelace", "Countess"], "detected_answers": [detected]}
    lines = [{"header": {"dataset": "Mills", "split": "dev"}}, {"context": PASSAGE, "qas": [asked]}]
    columns = {"text": ["lovelace"], "char_spans": [{"start": [4], "end": [11]}]}
    row = {**asked, "context": PASSAGE, "subset": "Mills", "split": "dev", "detected_answers": columns}
    answers = [Answer("Lovelace", 4, 12), Answer("Countess")]
    for source in ("\n".join(map(json.dumps, lines)).encode(), pd.DataFrame([row]).to_parquet()):
        items = read_qa(source, n_workers=0)
        assert list(items) == [QAItem("Who?", PASSAGE, answers, id="q1", domain="Mills", scoring="squad1")]
        assert items.splits.tolist() == ["val"] and not items.report


def test_a_split_column_and_a_dataset_dict_name_the_splits():
    datasets = pytest.importorskip("datasets")
    frame = pd.DataFrame(ROWS).assign(Split=["train"] * 4 + ["validation", "test"])
    assert read_qa(frame).splits.tolist() == ["train"] * 4 + ["val", "test"]
    both = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS[:4]), dev=datasets.Dataset.from_list(ROWS[4:]))
    items = read_qa(both)
    assert list(items) == list(read_qa(ROWS)) and items.splits.tolist() == ["train"] * 4 + ["val"] * 2
