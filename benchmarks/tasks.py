"""The tasks of `text_learner`, beside transformers' own collators and its recipe for fine-tuning.

The learning runs are small enough for a CPU: few items, cut short, and the same on both sides.
"""

import json
import warnings
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from fastai.data.all import CategoryBlock, ColReader, DataBlock, IndexSplitter

from benchmarks.harness import compare, verdict
from fastbunch.core.io.hub import quiet_transformers
from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.text import TagsBlock, TokensBlock, TokensDataBunch, read_conll, read_text, text_learner

ENCODER, CAUSAL, SEQ2SEQ = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2", "google-t5/t5-small"
BOOKS = "alice29.txt", "plrabn12.txt", "lcet10.txt"
BS, SMALL_BS, EPOCHS = 64, 8, 3
N_SENTENCES, N_DOCUMENTS, N_HELD_OUT, SHORT = 200, 64, 200, 24


def prepare(data: Path, scratch: Path) -> Path:
    return data / "text"


def _paragraphs(data: Path) -> pd.DataFrame:
    return pd.DataFrame([{"text": text, "label": name} for name in BOOKS for text in read_text(data / name).texts()])


def _questions(data: Path, language: str) -> list[tuple[int, str, str]]:
    articles = json.loads((data / f"xquad.{language}.json").read_text("utf-8"))["data"]
    passages = [(number, each) for number, article in enumerate(articles) for each in article["paragraphs"]]
    return [(number, each["context"], asked["question"]) for number, each in passages for asked in each["qas"]]


def _loaders(blocks: tuple, source: Any, n_valid: int, device: str, bs: int = BS, **getters: Any) -> Any:
    """The last `n_valid` items validate, and all others train."""
    dblock = DataBlock(blocks, splitter=IndexSplitter(range(len(source) - n_valid, len(source))), **getters)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "block_size")
        return dblock.dataloaders(source, bs=bs, device=device, group_similar=False, drop_last=False)


def aligned(tokenizer: Any, sentence: Any, vocab: list[str]) -> dict[str, list[int]]:
    """One example as transformers' guide to token classification makes it."""
    encoded = tokenizer(sentence.words, is_split_into_words=True, return_token_type_ids=False)
    words = encoded.word_ids()
    is_first = [word is not None and word != before for word, before in zip(words, [None, *words], strict=False)]
    labels = [vocab.index(sentence.tags[word]) if first else -100 for word, first in zip(words, is_first, strict=True)]
    return {**encoded, "labels": labels}


def _classified(tokenizer: Any, table: pd.DataFrame, vocab: list[str], length: int) -> list[dict[str, Any]]:
    encode = partial(tokenizer, truncation=True, max_length=length, return_token_type_ids=False)
    return [{**encode(row.text), "labels": vocab.index(row.label)} for row in table.itertuples()]


def _against(title: str, dls: Any, examples: list, collator: Any, device: str, rounds: int) -> list[bool]:
    peer = torch.utils.data.DataLoader(examples, BS, shuffle=True, collate_fn=collator)
    name = type(collator).__name__
    contenders = {
        "dls.train": lambda: sum(1 for _ in dls.train),
        name: lambda: len([batch.to(device) for batch in map(transformers.BatchEncoding, peer)]),
    }
    return compare(f"{title}, {BS} rows", "batches", contenders, {name: 10}, rounds)


def speed(data: Path, device: str, rounds: int) -> list[bool]:
    """The peers get examples that are tokenised and labelled already."""
    bert, gpt, t5 = map(load_tokenizer, (ENCODER, CAUSAL, SEQ2SEQ))
    table, columns = _paragraphs(data), {"get_x": ColReader("text"), "get_y": ColReader("label")}
    dls = _loaders((TokensBlock(tokenizer=bert), CategoryBlock), table, 1, device, **columns)
    examples = _classified(bert, table, list(dls.vocab), 512)
    met = _against("Classifying paragraphs", dls, examples, transformers.DataCollatorWithPadding(bert), device, rounds)

    sentences = read_conll(data / "en_pud.conllu")
    dls = _loaders((TokensBlock(tokenizer=bert), TagsBlock), sentences, 1, device)
    examples = [aligned(bert, each, dls.vocab) for each in sentences]
    collator = transformers.DataCollatorForTokenClassification(bert)
    met += _against("Tagging sentences", dls, examples, collator, device, rounds)

    dls = _loaders((TokensBlock(tokenizer=gpt),), list(table.text), 1, device)
    real = torch.cat([attention for _, attention, _ in dls.train]).float().mean().item()
    stream = list(chain.from_iterable([*ids, gpt.eos_token_id] for ids in gpt(list(table.text))["input_ids"]))
    examples = [{"input_ids": stream[start : start + 128]} for start in range(0, len(stream) - 128, 128)]
    gpt.pad_token = gpt.eos_token
    collator = transformers.DataCollatorForLanguageModeling(gpt, mlm=False)
    met += _against("Causal rows of 128", dls, examples, collator, device, rounds)
    print(f"Real tokens in those rows: {real:.2%}   target 99%: {verdict(real > 0.99)}")

    table = pd.DataFrame(_questions(data, "en"), columns=["article", "text", "label"])
    dls = _loaders((TokensBlock(tokenizer=t5), TokensBlock), table, 1, device, **columns)
    examples = [dict(t5(row.text, text_target=row.label, truncation=True)) for row in table.itertuples()]
    met += _against("Passages to questions", dls, examples, transformers.DataCollatorForSeq2Seq(t5), device, rounds)
    return [*met, real > 0.99]


def _their_accuracy(auto_class: Any, n_labels: int, examples: list, collator: Any, device: str) -> float:
    """After `Trainer` with its defaults: AdamW from 5e-5 down to 0, in batches of 8."""
    torch.manual_seed(0)
    with TemporaryDirectory() as folder, quiet_transformers():
        model = auto_class.from_pretrained(ENCODER, num_labels=n_labels)
        options = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": device == "cpu"}
        arguments = transformers.TrainingArguments(folder, num_train_epochs=EPOCHS, **options)
        trainer = transformers.Trainer(model, arguments, collator, train_dataset=examples[:-N_HELD_OUT])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        logits, labels, _ = trainer.predict(examples[-N_HELD_OUT:])
    return float((logits.argmax(-1) == labels)[labels != -100].mean())


def _beside_theirs(title: str, dls: Any, theirs: float, schedules: dict[str, int]) -> list[bool]:
    print(f"\n{title}: {len(dls.train_ds)} items, {EPOCHS} epochs\ntransformers' Trainer: {theirs:.1%}", flush=True)
    met = []
    for schedule, epochs in schedules.items():
        torch.manual_seed(0)
        learn = text_learner(dls, ENCODER)
        valid, dls.valid = dls.valid, dls.valid.new(dls.valid_ds.items[:1])  # Only the end is scored in full
        with learn.no_bar(), learn.no_logging():
            getattr(learn, schedule)(epochs)
            dls.valid = valid
            ours = learn.validate()[1]
        met.append(ours >= theirs - 0.01)
        print(f"{schedule}({epochs}): {ours:.1%}   within a point: {verdict(met[-1])}", flush=True)
    return met


def parts_of_speech(data: Path, device: str) -> list[bool]:
    tokenizer, everything = load_tokenizer(ENCODER), read_conll(data / "en_pud.conllu")
    block = TokensBlock(tokenizer=tokenizer), TagsBlock(sorted({tag for each in everything for tag in each.tags}))
    dls = _loaders(block, everything[np.r_[:N_SENTENCES, -N_HELD_OUT:0]], N_HELD_OUT, device, SMALL_BS)
    examples = [aligned(tokenizer, each, dls.vocab) for each in everything]
    rows = [row for batch in dls.test_dl(everything) for row in zip(*batch, strict=True)]
    ours = [(ids[seen == 1].tolist(), labels[seen == 1].tolist()) for ids, seen, labels in rows]
    are_equal = ours == [(each["input_ids"], each["labels"]) for each in examples]
    print(f"\nThe ids and labels of {len(ours):,} sentences equal transformers': {verdict(are_equal)}")
    examples = examples[:N_SENTENCES] + examples[-N_HELD_OUT:]
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    theirs = _their_accuracy(transformers.AutoModelForTokenClassification, len(dls.vocab), examples, collator, device)
    schedules = {"fit_one_cycle": EPOCHS, "fine_tune": EPOCHS - 1}  # It has a frozen epoch too
    return [are_equal, *_beside_theirs("Parts of speech", dls, theirs, schedules)]


def _classes(title: str, table: pd.DataFrame, device: str) -> list[bool]:
    tokenizer = load_tokenizer(ENCODER)
    blocks = TokensBlock(tokenizer=tokenizer, block_size=SHORT), CategoryBlock
    dls = _loaders(blocks, table, N_HELD_OUT, device, SMALL_BS, get_x=ColReader("text"), get_y=ColReader("label"))
    examples, collator = (
        _classified(tokenizer, table, list(dls.vocab), SHORT),
        transformers.DataCollatorWithPadding(tokenizer),
    )
    theirs = _their_accuracy(
        transformers.AutoModelForSequenceClassification, len(dls.vocab), examples, collator, device
    )
    return _beside_theirs(title, dls, theirs, {"fit_one_cycle": EPOCHS})


def languages(data: Path, device: str) -> list[bool]:
    rows = [(article, text, name) for name in ("en", "zh", "ar", "hi") for article, _, text in _questions(data, name)]
    table = pd.DataFrame(rows, columns=["article", "text", "label"])
    train, valid = table[table.article < 24], table[table.article >= 24]
    sides = [train.sample(N_DOCUMENTS, random_state=0), valid.sample(N_HELD_OUT, random_state=0)]
    return _classes("The language of XQuAD's questions", pd.concat(sides, ignore_index=True), device)


def books(data: Path, device: str) -> list[bool]:
    table = _paragraphs(data).drop_duplicates("text").groupby("label").sample(100, random_state=0)
    table = table.sample(N_DOCUMENTS + N_HELD_OUT, random_state=0, ignore_index=True)
    return _classes("The book of a paragraph", table, device)


def perplexity(data: Path, device: str) -> list[bool]:
    paragraphs = read_text(data / BOOKS[0])[:120]
    dls = TokensDataBunch.from_source(paragraphs, tokenizer=CAUSAL, bs=4, block_size=64, valid_pct=0.3, device=device)
    torch.manual_seed(0)
    learn = text_learner(dls, CAUSAL)
    with learn.no_bar(), learn.no_logging():
        before = learn.validate()[1]
        learn.fine_tune(1)
    after = learn.final_record[2]
    print(f"\nPerplexity of {CAUSAL} on held-out paragraphs of Alice, {len(dls.train)} steps an epoch")
    print(f"fine_tune(1): {before:.1f} to {after:.1f}: {verdict(after < before)}", flush=True)
    return [after < before]


def learning(data: Path, device: str) -> list[bool]:
    return [met for run in (parts_of_speech, languages, books, perplexity) for met in run(data, device)]
