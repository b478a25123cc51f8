"""Synthetic text, and tiny tokenizers and models."""

import random
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from fastbunch.language.tokenizers import load_tokenizer, train_tokenizer
from fastbunch.text import MaskedTextDataBunch
from fastbunch.text.config import small_config

WORDS = "the cat sat on a mat while another dog chased unhappy rabbits through gardens and meadows".split()


def document(seed):
    rng = random.Random(seed)
    return " ".join(rng.choices(WORDS, k=rng.randint(4, 24))) + "."


def documents(n):
    return [document(seed) for seed in range(n)]


def tokenizer_of(kind):
    """Small enough that most words have several tokens. The special ids differ from kind to kind."""
    texts = [*documents(40), "猫坐在垫子上，"]
    if kind == "bpe":
        return train_tokenizer(texts, vocab_size=300)
    if kind == "wordpiece":
        backend, around = Tokenizer(models.WordPiece(unk_token="[UNK]")), ("[CLS]", "[SEP]")
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(vocab_size=70, special_tokens=["[PAD]", "[UNK]", "[MASK]", *around])
    else:
        backend, around = Tokenizer(models.Unigram()), ("<s>", "</s>")
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        special = ["<unk>", "<mask>", *around, "<pad>"]
        trainer = trainers.UnigramTrainer(vocab_size=42, special_tokens=special, unk_token="<unk>")
    trainer.show_progress = False
    backend.train_from_iterator(texts, trainer)
    special = [(token, backend.token_to_id(token)) for token in around]
    backend.post_processor = processors.TemplateProcessing("{} $A {}".format(*around), special_tokens=special)
    return load_tokenizer(backend)


def loaders(source=None, **options):
    options = {"bs": 4, "block_size": 32, "vocab_size": 300, "valid_pct": 0.25, "device": "cpu", **options}
    return MaskedTextDataBunch.from_source(documents(40) if source is None else source, **options)


def tiny(**fields):
    return replace(small_config(width=16, depth=1, context_length=64), **fields)


def unmasked(batch):
    """Each row as it was before masking, without its padding."""
    ids, attention, *_, labels = batch
    return [
        row[seen == 1].tolist() for row, seen in zip(torch.where(labels == -100, ids, labels), attention, strict=True)
    ]
