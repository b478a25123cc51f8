"""Question answering: XQuAD for speed and for the reference predictions, and the synthetic passages for learning."""

import json
import shutil
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import compare, verdict
from fastbunch.core.cache import cache_folder
from fastbunch.qa import QADataBunch, demo_items, qa_learner, read_qa, score_answers
from fastbunch.text.tokenizers import load_tokenizer

MAX_LENGTH, STRIDE = 384, 128
RECIPE = "transformers' QA example recipe"


def prepare(data: Path, scratch: Path) -> tuple[Path, Path]:
    """Writes English XQuAD with 5 and with 16 questions a passage. Copies are numbered, so that all texts differ."""
    articles = json.loads((data / "text" / "xquad.en.json").read_text())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    for n_questions, n_copies in [(5, 3), (16, 1)]:
        made = [
            {
                "context": f"{paragraph['context']} ({copy})",
                "qas": [
                    {**qa, "id": f"{qa['id']}-{copy}-{number}", "question": f"{qa['question']} ({copy}.{number})"}
                    for number, qa in enumerate(islice(cycle(paragraph["qas"]), n_questions))
                ],
            }
            for copy in range(n_copies)
            for paragraph in paragraphs
        ]
        (scratch / f"{n_questions}.json").write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": made}]}))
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


def recipe(path: Path, tokenizer: Any, padding: str | bool) -> int:
    """What transformers' example does: each pair tokenised into windows, 1,000 at a time, then labelled by its offsets.

    The example also writes the result to an Arrow file. Leaving that out favours it.
    """
    paragraphs = [each for article in json.loads(path.read_text())["data"] for each in article["paragraphs"]]
    rows = [(qa["question"], each["context"], qa["answers"][0]) for each in paragraphs for qa in each["qas"]]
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
            padding=padding,
        )
        _recipe_labels(encoded, answers, tokenizer.cls_token_id)
    return len(rows)


def _ours(path: Path, tokenizer: Any, cold: bool) -> Callable[[], int]:
    def work() -> int:
        if cold:
            shutil.rmtree(cache_folder(), ignore_errors=True)
        dls = QADataBunch.from_source(
            path, tokenizer=tokenizer, valid_pct=0, n_workers=1, drop_last=False, device="cpu"
        )
        assert sum(len(batch[0]) for batch in dls.train) >= len(dls.train_ds)
        return len(dls.train_ds)

    return work


def speed(folders: tuple[Path, Path], device: str, rounds: int) -> list[bool]:
    tokenizer, met = load_tokenizer("FacebookAI/roberta-base"), []
    for n_questions, target in [(5, 3), (16, 8)]:
        path = folders[1] / f"{n_questions}.json"
        passages = sorted({item.passage for item in read_qa(path)})
        texts = [item.question for item in read_qa(path)]

        def once(passages: list[str] = passages, texts: list[str] = texts) -> int:
            backend = tokenizer.backend_tokenizer
            backend.no_padding()
            backend.no_truncation()
            backend.encode_batch(passages)
            return len(backend.encode_batch_fast(texts))

        contenders = {
            "file to an epoch of batches, cold cache": _ours(path, tokenizer, cold=True),
            RECIPE: lambda path=path: recipe(path, tokenizer, "max_length"),
            "the recipe without padding": lambda path=path: recipe(path, tokenizer, False),
            "file to an epoch of batches, warm cache": _ours(path, tokenizer, cold=False),
            "limit: tokenising each text once": once,
        }
        met += compare(
            f"Preparing {n_questions} questions a passage", "questions", contenders, {RECIPE: target}, rounds
        )
    return met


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


def learning(folders: tuple[Path, Path], device: str) -> list[bool]:
    print("\nDistilBERT's reference predictions on English XQuAD, by window and stride")
    met = [reproduces(folders[0], path.name, device) for path in sorted(folders[0].glob("golden-distilbert-*.json"))]
    torch.manual_seed(0)
    learn, started = qa_learner(QADataBunch.from_source(demo_items(), bs=16, device=device)), time.process_time()
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(4)
    (exact, f1), seconds = learn.final_record[2:], time.process_time() - started
    print(f"\nThe synthetic passages from scratch: EM {exact:.1f}, F1 {f1:.1f} after {seconds:.0f} s of CPU")
    return met
