"""Synthetic questions, small tokenizers of each family, and the tokenizer's own windows to compare with."""

import json
import random
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.qa import QADataBunch

NOUNS = "mill river bridge tower barn field road chapel market harbour forge well".split()
VERBS = "faces hides joins follows shades passes".split()


def paragraph(seed, n_questions=2):
    """A paragraph in SQuAD's layout, each of whose questions asks for a year."""
    rng = random.Random(seed)
    sentences = [f"The {rng.choice(NOUNS)} {rng.choice(VERBS)} the {rng.choice(NOUNS)}." for _ in range(1 + seed % 5)]
    facts = list(zip(rng.sample(NOUNS, n_questions), rng.sample(range(1500, 2000), n_questions), strict=True))
    sentences += [f"The {noun} dates from {year}." for noun, year in facts]
    context = " ".join(rng.sample(sentences, len(sentences)))
    qas = [
        {
            "id": f"{seed}-{noun}",
            "question": f"How old is the {noun}?",
            "answers": [{"text": str(year), "answer_start": context.index(str(year))}],
        }
        for noun, year in facts
    ]
    return {"context": context, "qas": qas}


def squad(seeds, version="1.1"):
    return {"version": version, "data": [{"title": "Town", "paragraphs": [paragraph(seed) for seed in seeds]}]}


def squad_rows(seeds):
    return [
        {
            "id": qa["id"],
            "title": "Town",
            "context": each["context"],
            "question": qa["question"],
            "answers": {name: [answer[name] for answer in qa["answers"]] for name in ("text", "answer_start")},
        }
        for each in map(paragraph, seeds)
        for qa in each["qas"]
    ]


STORY = "Ada built the mill in 1784, beside the river. She never sold it. Her son Bram added a second wheel."
TURNS = [
    ("Who built the mill?", "Ada", "Ada built the mill"),
    ("When?", "In 1784.", " in 1784, beside the river. "),
    ("Did she sell it?", "No", "She never sold it."),
    ("Why not?", "unknown", None),
    ("Did she have a son?", "yes.", "Her son Bram"),
    ("What did he add?", "another wheel", "Bram added a second wheel."),
]


def coqa():
    questions = [{"input_text": question, "turn_id": turn} for turn, (question, _, _) in enumerate(TURNS, 1)]
    answers = [
        {
            "input_text": text,
            "span_text": quote or "unknown",
            "span_start": STORY.index(quote) if quote else -1,
            "span_end": STORY.index(quote) + len(quote) if quote else -1,
            "turn_id": turn,
        }
        for turn, (_, text, quote) in enumerate(TURNS, 1)
    ]
    story = {"source": "wikipedia", "id": "s1", "story": STORY, "questions": questions, "answers": answers}
    return {"version": "1.0", "data": [story]}


def write_json(path, data):
    path.write_text(json.dumps(data))
    return path


FAMILIES = ["bytes", "prefix space", "wordpiece", "metaspace"]


@cache
def tokenizer(family="bytes"):
    """RoBERTa's kind with and without `add_prefix_space`, uncased BERT's, and XLM-R's with its lone `▁`."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if family == "wordpiece":
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        backend.post_processor, backend.decoder = (
            processors.BertProcessing(("</s>", 2), ("<s>", 0)),
            decoders.WordPiece(),
        )
        trainer = trainers.WordPieceTrainer(special_tokens=special, show_progress=False)
    elif family == "metaspace":
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
        )
        backend.decoder, trainer = (
            decoders.Metaspace(),
            trainers.BpeTrainer(special_tokens=special, show_progress=False),
        )
    else:
        backend, prefix = Tokenizer(models.BPE()), family == "prefix space"
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=prefix), decoders.ByteLevel()
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=prefix)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    texts = [text for row in squad_rows(range(8)) for text in (row["context"], row["question"])]
    backend.train_from_iterator([*texts, STORY, *(" ".join(turn[:2]) for turn in TURNS)], trainer)
    return load_tokenizer(backend)


def bunch(source, **options):
    options = {"tokenizer": tokenizer(), "max_length": 64, "stride": 16, "bs": 4, "valid_pct": 0, **options}
    return QADataBunch.from_source(source, device="cpu", **options)


def rows_of(loader):
    """Each row of one pass as (ids, segments, start, end, kind), without its padding."""
    return [
        (ids[: mask.sum()].tolist(), segments[: mask.sum()].tolist(), *map(int, targets))
        for batch in loader
        for ids, mask, segments, *targets in zip(*batch, strict=True)
    ]


def own_rows(tokenizer, item, max_length, stride):
    """The same for a question with a span or no answer, from the tokenizer's own encoding of the pair."""
    encoded = tokenizer(
        item.question,
        item.passage,
        truncation="only_second",
        max_length=max_length,
        stride=stride,
        return_overflowing_tokens=True,
        split_special_tokens=True,
    )
    first = last = None
    if item.answers:
        answer = item.answers[0]
        start = answer.start + len(answer.text) - len(answer.text.lstrip())
        end = start + len(answer.text.strip())
        whole = tokenizer(
            item.passage,
            add_special_tokens=False,
            return_offsets_mapping=True,
            split_special_tokens=True,
            verbose=False,
        )
        first = min((i for i, (_, b) in enumerate(whole["offset_mapping"]) if b > start), default=None)
        last = max((i for i, (a, _) in enumerate(whole["offset_mapping"]) if a < end), default=-1)
    rows, passed = [], 0
    passage_segment = encoded.encodings[0].type_ids[encoded.sequence_ids(0).index(1)]
    for window in encoded.encodings:
        places = [i for i, part in enumerate(window.sequence_ids) if part == 1]
        holds = first is not None and passed <= first <= last < passed + len(places)
        targets = (places[first - passed], places[last - passed], 0) if holds else (0, 0, 3)
        # `TemplateProcessing` sets the passage's segment in the first window only.
        segments = [
            passage_segment if i in range(places[0], places[-1] + 1) else each for i, each in enumerate(window.type_ids)
        ]
        rows.append((window.ids, segments, *targets))
        passed += len(places) - stride
    return rows
