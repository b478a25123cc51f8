"""Question answering: XQuAD for speed and for the reference predictions, and the synthetic passages for learning."""

import json
import shutil
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from fastai.data.core import Datasets, TfmdDL
from fastcore.basics import noop

from benchmarks.harness import Work, compare, verdict
from fastbunch.core.io.files import cache_folder
from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.qa import QADataBunch, QAItemList, demo_items, qa_learner, read_qa, score_answers
from fastbunch.qa.windows import words

MAX_LENGTH, STRIDE = 384, 128
RECIPE = "transformers' QA example recipe"
STOCK = "stock TfmdDL on ready-made tensors"
PRETRAINED = "distilbert/distilbert-base-cased-distilled-squad"


def prepare(data: Path, scratch: Path) -> tuple[Path, Path]:
    """Writes English XQuAD with 5 and with 16 questions a passage, which it reaches by repeating its own questions.

    Copies of a passage are numbered, so that each has to be tokenised.
    """
    articles = json.loads((data / "text" / "xquad.en.json").read_text())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    for n_questions, n_copies in [(5, 3), (16, 1)]:
        made = [
            {
                "context": f"{paragraph['context']} ({copy})",
                "qas": [
                    {**qa, "id": f"{qa['id']}-{copy}-{number}"}
                    for number, qa in enumerate(islice(cycle(paragraph["qas"]), n_questions))
                ],
            }
            for copy in range(n_copies)
            for paragraph in paragraphs
        ]
        (scratch / f"{n_questions}.json").write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": made}]}))
    shutil.copyfile(data / "text" / "xquad.en.json", scratch / "own.json")
    return data / "text", scratch


def _recipe_labels(encoded: Any, answers: list[dict[str, Any]], class_id: int) -> list[tuple[int, int]]:
    labels = []
    for window, (number, offsets) in enumerate(
        zip(encoded["overflow_to_sample_mapping"], encoded["offset_mapping"], strict=True)
    ):
        parts, start = encoded.sequence_ids(window), answers[number]["answer_start"]
        end, null = start + len(answers[number]["text"]), encoded["input_ids"][window].index(class_id)
        first, last = parts.index(1), len(parts) - 1 - parts[::-1].index(1)
        if offsets[first][0] > start or offsets[last][1] < end:
            labels.append((null, null))
            continue
        while first < last and offsets[first][1] <= start:
            first += 1
        while offsets[last][0] >= end:
            last -= 1
        labels.append((first, last))
    return labels


def recipe(rows: list[tuple[str, str, dict[str, Any]]], tokenizer: Any) -> int:
    """What transformers' example does to loaded rows: each pair tokenised into windows, then labelled by its offsets.

    The example also writes the result to an Arrow file. Leaving that out favours it.
    """
    for first in range(0, len(rows), 1000):
        questions, passages, answers = map(list, zip(*rows[first : first + 1000], strict=True))
        encoded = tokenizer(
            questions,
            passages,
            truncation="only_second",
            max_length=MAX_LENGTH,
            stride=STRIDE,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            padding="max_length",
        )
        _recipe_labels(encoded, answers, tokenizer.cls_token_id)
    return len(rows)


def _contenders(path: Path, tokenizer: Any) -> dict[str, Work]:
    paragraphs = [each for article in json.loads(path.read_text())["data"] for each in article["paragraphs"]]
    rows = [(qa["question"], each["context"], qa["answers"][0]) for each in paragraphs for qa in each["qas"]]
    read_qa(path).save(saved := path.with_suffix(".npz"))

    def ours(from_file: bool, cold: bool) -> int:
        if cold:
            shutil.rmtree(cache_folder(), ignore_errors=True)
        items = read_qa(path, n_workers=1) if from_file else QAItemList.load(saved)
        dls = QADataBunch.from_source(items, tokenizer=tokenizer, bs=64, valid_pct=0, drop_last=False, device="cpu")
        assert sum(len(batch[0]) for batch in dls.train) >= len(rows)
        return len(rows)

    def once() -> int:
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        backend.encode_batch([each["context"] for each in paragraphs])
        return len(backend.encode_batch_fast([row[0] for row in rows]))

    def without_word_cache() -> int:
        with patch.object(words, "_stops_at_spaces", return_value=False):
            return ours(from_file=False, cold=True)

    return {
        "loaded items to all batches, cold cache": lambda: ours(from_file=False, cold=True),
        "the same without the cache of words": without_word_cache,
        RECIPE: lambda: recipe(rows, tokenizer),
        "JSON file to all batches, cold cache": lambda: ours(from_file=True, cold=True),
        "JSON file to all batches, warm cache": lambda: ours(from_file=True, cold=False),
        "the tokenizer alone, on each whole text once": once,
    }


def _with_a_users_transform(path: Path, tokenizer: Any) -> dict[str, Work]:
    dls = QADataBunch.from_source(path, tokenizer=tokenizer, valid_pct=0, item_tfms=lambda item: item, device="cpu")
    rows = [torch.zeros(MAX_LENGTH // 2, dtype=torch.int64) for _ in range(len(dls.train_ds))]
    stock = TfmdDL(Datasets(rows, [[noop]]), bs=dls.bs, shuffle=True, num_workers=0, after_item=lambda row: row)

    def epoch(loader: Any) -> int:
        for _ in loader:
            pass
        return len(rows)

    return {"item_tfms=lambda item: item": lambda: epoch(dls.train), STOCK: lambda: epoch(stock)}


def speed(folders: tuple[Path, Path], device: str, rounds: int) -> list[bool]:
    tokenizer, met = load_tokenizer("FacebookAI/roberta-base"), []
    compare("Preparing XQuAD as it is", "questions", _contenders(folders[1] / "own.json", tokenizer), {}, rounds)
    for n_questions, target in [(5, 3), (16, 8)]:
        contenders = _contenders(folders[1] / f"{n_questions}.json", tokenizer)
        met += compare(
            f"Preparing {n_questions} questions a passage", "questions", contenders, {RECIPE: target}, rounds
        )
    contenders = _with_a_users_transform(folders[1] / "own.json", tokenizer)
    return met + compare("An epoch with a user's transform", "questions", contenders, {STOCK: 1}, rounds)


def reproduces(folder: Path, name: str, device: str) -> bool:
    """Whether we give every prediction, and both figures, of the reference file `name`."""
    golden = json.loads((folder / name).read_text())
    expected, settings = golden["predictions"], golden["settings"]
    items = read_qa(folder / "xquad.en.json")[: len(expected)]
    sizes = {"max_length": settings["max_length"], "stride": settings["stride"]}
    dls = QADataBunch.from_source(items, tokenizer=golden["model"], bs=4, valid_pct=0, device=device, **sizes)
    answers = qa_learner(dls, golden["model"]).answer_all(items)
    same = sum(
        (ours.text, ours.start, ours.end) == (theirs["prediction"], theirs["start"], theirs["end"])
        and abs(ours.score - theirs["score"]) < 0.01
        for ours, theirs in zip(answers, expected, strict=True)
    )
    scores = score_answers(items, answers)
    met = same == len(expected) and all(abs(scores[key] - golden[key]) < 1e-3 for key in ("exact_match", "f1"))
    print(
        f"{sizes['max_length']}/{sizes['stride']}: {same} of {len(expected)} predictions alike; "
        f"EM {scores['exact_match']:.2f}, F1 {scores['f1']:.2f}: {verdict(met)}",
        flush=True,
    )
    return met


def improves(folder: Path, method: str, device: str) -> bool:
    """Whether one epoch of `method` at its default rates improves a model of SQuAD 1.1 on SQuAD 2.0."""
    torch.manual_seed(0)
    items = read_qa(folder / "squad2-dev-normans.json")
    short = items[[len(item.passage) < 520 for item in items]]  # To be quick on a CPU
    dls = QADataBunch.from_source(short, tokenizer=PRETRAINED, bs=8, valid_pct=0.3, device=device)
    learn = qa_learner(dls, PRETRAINED)
    with learn.no_bar(), learn.no_logging():
        loss, _, f1 = learn.validate()
        getattr(learn, method)(1)
    _, later_loss, _, later_f1 = learn.final_record
    met = later_loss < loss and later_f1 > f1
    print(f"{method}: loss {loss:.2f} to {later_loss:.2f}, F1 {f1:.1f} to {later_f1:.1f}: {verdict(met)}", flush=True)
    return met


def learning(folders: tuple[Path, Path], device: str) -> list[bool]:
    print("\nDistilBERT's reference predictions on English XQuAD, by window and stride")
    met = [reproduces(folders[0], path.name, device) for path in sorted(folders[0].glob("golden-distilbert-*.json"))]
    print("\nDistilBERT on SQuAD 2.0's article on the Normans, before and after an epoch at the default rates")
    met += [improves(folders[0], method, device) for method in ("fine_tune", "fit_one_cycle")]
    torch.manual_seed(0)
    learn, started = qa_learner(QADataBunch.from_source(demo_items(), bs=16, device=device)), time.process_time()
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(4)
    (exact, f1), seconds = learn.final_record[2:], time.process_time() - started
    print(f"\nThe synthetic passages from scratch: EM {exact:.1f}, F1 {f1:.1f} after {seconds:.0f} s of CPU")
    return met
