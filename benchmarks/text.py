"""Masked text: three books from Project Gutenberg, with RoBERTa's tokenizer for speed and a new one for learning."""

import copy
import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from transformers import DataCollatorForLanguageModeling

from benchmarks.harness import compare, count_elements, fit_for, one_core, verdict
from fastbunch.language.tokenizers import load_tokenizer, train_tokenizer
from fastbunch.text import MaskedLMConfig, MaskedTextDataBunch, TextItemList, mask_tokens, mlm_learner, read_text

BS, BLOCK_SIZE = 64, 512
TOKENIZER = "FacebookAI/roberta-base"
PRETRAINED = "distilbert/distilbert-base-uncased"


def prepare(data: Path, scratch: Path) -> TextItemList:
    return read_text([data / "text" / name for name in ("alice29.txt", "plrabn12.txt", "lcet10.txt")], unit="paragraph")


def speed(items: TextItemList, device: str, rounds: int) -> list[bool]:
    tokenizer = load_tokenizer(TOKENIZER)
    # The books make only eight batches, so each is taken eight times to make an epoch of some length.
    repeated = items[np.tile(np.arange(len(items)), 8)]
    dls = MaskedTextDataBunch.from_source(
        repeated, tokenizer=tokenizer, bs=BS, block_size=BLOCK_SIZE, valid_pct=0, device=device
    )
    rows = torch.cat([torch.where(labels == -100, ids, labels).cpu() for ids, _, labels in dls.train])
    return [
        *_masking(rows[:BS], tokenizer, rounds),
        *_batches(dls, rows[: 8 * BS], device, rounds),
        *_short_documents(repeated, dls, rounds),
        *_isolated(repeated, dls, rounds),
        *_item_transform(items, tokenizer, device, rounds),
        *_step(items, tokenizer, device, rounds),
    ]


def _masking(ids: torch.Tensor, tokenizer: object, rounds: int) -> list[bool]:
    peer = DataCollatorForLanguageModeling(tokenizer)
    special = torch.isin(ids, torch.tensor(peer.tokenizer.all_special_ids))
    contenders = {
        "mask_tokens": lambda: mask_tokens(ids, tokenizer)[0].numel(),
        "torch_mask_tokens": lambda: peer.torch_mask_tokens(ids.clone())[0].numel(),
        "torch_mask_tokens, told the special tokens": lambda: peer.torch_mask_tokens(ids.clone(), special)[0].numel(),
        "mask_tokens, whole words": lambda: mask_tokens(ids, tokenizer, whole_word=True)[0].numel(),
        "limit: copying the two tensors": lambda: (ids.clone(), ids.clone())[0].numel(),
    }
    targets = {"torch_mask_tokens": 10, "torch_mask_tokens, told the special tokens": 10}
    return compare(f"Masking {BS}×{BLOCK_SIZE}", "tokens", contenders, targets, rounds)


def _batches(dls: MaskedTextDataBunch, rows: torch.Tensor, device: str, rounds: int) -> list[bool]:
    collator = DataCollatorForLanguageModeling(dls.tokenizer)
    peer = torch.utils.data.DataLoader(list(rows), BS, shuffle=True, collate_fn=collator)
    batch = [part.cpu() for part in dls.one_batch()]
    contenders = {
        "dls.train, packed anew each epoch": lambda: count_elements(dls.train),
        "DataCollatorForLanguageModeling": lambda: count_elements(
            [part.to(device) for part in each.values()] for each in peer
        ),
        "limit: copying the three tensors": lambda: count_elements(
            [part.to(device, copy=True) for part in batch] for _ in range(100)
        ),
    }
    targets = {"DataCollatorForLanguageModeling": 30}
    return compare(f"Batches of {BS}×{BLOCK_SIZE}", "tokens", contenders, targets, rounds)


def _short_documents(items: TextItemList, paragraphs: MaskedTextDataBunch, rounds: int) -> list[bool]:
    """Each document costs a little, whatever its length."""
    lines = [line for text in items.texts() for line in text.splitlines()]
    options = {"tokenizer": paragraphs.tokenizer, "bs": BS, "block_size": BLOCK_SIZE, "device": paragraphs.device}
    dls = MaskedTextDataBunch.from_source(lines, valid_pct=0, **options)
    contenders = {
        "a document for each line": lambda: count_elements(dls.train),
        "a document for each paragraph": lambda: count_elements(paragraphs.train),
    }
    return compare("The same from short documents", "tokens", contenders, {}, rounds)


def _isolated(items: TextItemList, plain: MaskedTextDataBunch, rounds: int) -> list[bool]:
    options = {"tokenizer": plain.tokenizer, "bs": BS, "valid_pct": 0, "device": plain.device, "isolate": True}
    loaders = {
        size: MaskedTextDataBunch.from_source(items, block_size=size, **options).train for size in (128, BLOCK_SIZE)
    }
    contenders = {
        "isolate=True, best fit anew each epoch": lambda: count_elements(loaders[BLOCK_SIZE]),
        "packed": lambda: count_elements(plain.train),
    }
    met = compare(f"Isolated batches of {BS}×{BLOCK_SIZE}", "tokens", contenders, {"packed": 0.5}, rounds)
    for size, loader in loaders.items():
        padding = 1 - torch.cat([batch[1] for batch in loader.new(drop_last=False)]).float().mean().item()
        print(f"Padding in rows of {size}: {padding:.2%}   target 2%: {verdict(padding < 0.02)}")
        met.append(padding < 0.02)
    return met


def _item_transform(items: TextItemList, tokenizer: object, device: str, rounds: int) -> list[bool]:
    """An epoch with a transform that does nothing, against fastai's loader with a tensor ready for each document."""
    options = {"tokenizer": tokenizer, "bs": BS, "valid_pct": 0, "device": device}
    ours = MaskedTextDataBunch.from_source(items, item_tfms=lambda item: item, **options).train
    tensors, loading = list(torch.zeros(ours.n, ours.block_size, dtype=torch.int64)), {"bs": BS, "num_workers": 0}
    stock = TfmdDL(Datasets(tensors), shuffle=True, after_item=lambda item: item, device=device, **loading)
    bare = TfmdDL([(each,) for each in tensors], shuffle=True, device=device, **loading)

    def epoch(loader: TfmdDL) -> int:
        count_elements(loader)
        return loader.n

    contenders = {
        "item_tfms=lambda item: item": partial(epoch, ours),
        "TfmdDL, with the same transform": partial(epoch, stock),
        "TfmdDL over a list, with no transform": partial(epoch, bare),
    }
    return compare("A user's item transform", "documents", contenders, {"TfmdDL, with the same transform": 1}, rounds)


def _step(
    items: TextItemList, tokenizer: object, device: str, rounds: int, bs: int = 16, width: int = 128
) -> list[bool]:
    """Forward, backward, clipping and Adam, on the same model and batch."""
    dls = MaskedTextDataBunch.from_source(items, tokenizer=tokenizer, bs=bs, block_size=width, device=device)
    config = replace(MaskedLMConfig(), embedding_dimension=256, num_transformer_blocks=4, num_attention_heads=4)
    learn = mlm_learner(dls, replace(config, pretrained_backbone="random"))
    peer = copy.deepcopy(learn.model.network).to(device)
    optimizer, batch = torch.optim.AdamW(peer.parameters(), 1e-4), dls.one_batch()
    learn.dls = DataLoaders([batch], [], device=dls.device)

    def ours() -> int:
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, 1e-4)
        return batch[0].numel()

    def theirs() -> int:
        peer(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return batch[0].numel()

    title = f"Training step, {bs}×{width}: 4 layers, width 256, RoBERTa's vocabulary"
    return compare(
        title, "tokens", {"mlm_learner": ours, "RobertaForMaskedLM": theirs}, {"RobertaForMaskedLM": 2.5}, rounds
    )


def unigram_loss(dls: MaskedTextDataBunch) -> float:
    """Cross-entropy, on the tokens that validation scores, of the training tokens' frequencies plus one half."""
    encoded = dls.tokenizer(list(dls.train_ds.items.texts()), add_special_tokens=False)["input_ids"]
    counts = np.bincount(np.concatenate(encoded), minlength=len(dls.tokenizer)) + 0.5
    targets = torch.cat([labels[labels != -100].cpu() for _, _, labels in dls.valid])
    return float(-np.log(counts / counts.sum())[targets.numpy()].mean())


def tokens_a_word(udhr: Path) -> None:
    """What the tokenizer that we train makes of two scripts with vowel signs, beside English."""
    texts = {name: each["text"] for name, each in json.loads(udhr.read_text("utf-8")).items()}
    print("\nTokens a word on the UDHR, with a tokenizer trained on that language's text")
    for name in ("hin", "tam", "eng"):
        tokenizer = train_tokenizer(texts[name].splitlines())
        print(f"{name}: {len(tokenizer.tokenize(texts[name])) / len(texts[name].split()):.2f}")


def pretrained(xquad: Path, device: str) -> list[bool]:
    """Whether fastai's two schedules improve a pretrained model, on Wikipedia, which it knows well already."""
    print(f"\nPerplexity of {PRETRAINED} on held-out passages of XQuAD, after training at the default rates")
    articles = json.loads(xquad.read_text("utf-8"))["data"][:14]
    passages = [paragraph["context"] for article in articles for paragraph in article["paragraphs"]]
    options = {"tokenizer": PRETRAINED, "bs": 4, "block_size": 64, "valid_pct": 0.35, "device": device}
    dls, met = MaskedTextDataBunch.from_source(passages, **options), []
    for schedule in ("fine_tune", "fit_one_cycle"):
        torch.manual_seed(0)
        learn = mlm_learner(dls, PRETRAINED)
        with learn.no_bar(), learn.no_logging():
            before = learn.validate()[1]
            getattr(learn, schedule)(1)
        after = learn.final_record[2]
        print(f"{schedule}(1), {len(dls.train)} steps an epoch: {before:.2f} to {after:.2f}: {verdict(after < before)}")
        met.append(after < before)
    return met


def learning(items: TextItemList, device: str, seconds: int = 90) -> list[bool]:
    data = Path(os.environ["FASTBUNCH_TEST_DATA"])
    tokens_a_word(data / "rendered" / "udhr.json")
    print(f"\nMasked loss on held-out paragraphs after {seconds} seconds of training from nothing, on one core")
    torch.manual_seed(0)
    dls = MaskedTextDataBunch.from_source(items, bs=16, block_size=64, vocab_size=4096, device=device)
    learn = mlm_learner(dls)
    with one_core():
        epochs, loss = fit_for(learn, seconds)
    unigram = unigram_loss(dls)
    print(f"{loss:.3f} after {epochs:.1f} epochs; unigram {unigram:.3f}: {verdict(loss < unigram)}", flush=True)
    return [loss < unigram, *pretrained(data / "text" / "xquad.en.json", device)]
