"""Rendered text: three English books from Project Gutenberg, and XQuAD's Arabic and Hindi paragraphs."""

import io
import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, features
from transformers import Pix2StructImageProcessor

from benchmarks.harness import compare, fit_for, one_core, verdict
from fastbunch.core.train.metrics import TokenLoss
from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.rendered import (
    Masking,
    Patches,
    RenderedTextDataBunch,
    Tokens,
    original_layout,
    read_text,
    rendered_learner,
)
from fastbunch.rendered.batches import patch_places
from fastbunch.rendered.renderer.fonts import load_font

BS, FONT_SIZE = 32, 10 * 100 / 72
BOOKS = "alice29.txt", "plrabn12.txt", "lcet10.txt"
SCRIPTS = {  # The font, the tokenizer, and the target for the uint8 batch
    "English": ("DejaVu Sans", "FacebookAI/roberta-base", 100),
    "Arabic": ("Noto Sans Arabic", "FacebookAI/xlm-roberta-base", 30),
    "Hindi": ("Noto Sans Devanagari", "FacebookAI/xlm-roberta-base", 30),
}
PEER = "ImageDraw and Pix2StructImageProcessor"


def prepare(data: Path, scratch: Path) -> dict[str, list[str]]:
    """A few long documents in each language, so that nearly every screenshot is full."""
    texts = {
        "English": [" ".join((data / "text" / name).read_text("latin1").strip("\x1a\n").split()) for name in BOOKS]
    }
    for name, code in ("Arabic", "ar"), ("Hindi", "hi"):
        articles = json.loads((data / "text" / f"xquad.{code}.json").read_text("utf-8"))["data"]
        texts[name] = [" ".join(each["context"] for article in articles for each in article["paragraphs"])]
    return texts


def _peer(
    rows: list[list[int]], tokenizer: object, font: str, width: int, height: int, device: str
) -> Callable[[], int]:
    """Decodes and draws each row, and cuts it into patches. Its lines are wrapped beforehand, and it masks nothing."""
    engine = ImageFont.Layout.BASIC if font == "DejaVu Sans" else ImageFont.Layout.RAQM  # The faster one that is right
    face = ImageFont.truetype(io.BytesIO(load_font(font).data), FONT_SIZE, layout_engine=engine)
    processor = Pix2StructImageProcessor(max_patches=width * height // 256, do_normalize=False)
    lines = [np.array_split(row, height // 16) for row in rows]

    def work() -> int:
        images = [Image.new("RGB", (width, height), "white") for _ in lines]
        for image, parts in zip(images, lines, strict=True):
            draw = ImageDraw.Draw(image)
            for number, part in enumerate(parts):
                draw.text((0, 16 * number + 13), tokenizer.decode(part), "black", face, anchor="ls")
        return len(processor(images, return_tensors="pt")["flattened_patches"].to(device))

    return work


def _pass(dls: RenderedTextDataBunch, finish: Callable[..., object] = len, forget: bool = True) -> int:
    if forget:
        dls.train.press.fitter.renderer.shaper.forget_words()
    return sum(len(batch[0]) for batch in dls.train if finish(batch))


def _compare(
    texts: list[str], script: str, tokenizer: object, width: int, height: int, device: str, rounds: int
) -> list[bool]:
    font, _, target = SCRIPTS[script]
    ids = np.concatenate(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
    options = {"width": width, "height": height, "font": font, "tokenizer": tokenizer, "bs": BS, "device": device}
    # PTP's published run: rows of 256 tokens, text masks, span masks, the prefix and the end marker.
    dls, books = (
        RenderedTextDataBunch.from_source(source, preset="ptp", valid_pct=0, drop_last=False, **options)
        for source in (ids[: len(ids) // 256 * 256].reshape(-1, 256), texts)
    )
    batch = [part.cpu() for part in dls.one_batch()]
    peer = _peer([labels[labels != -100].tolist() for labels in batch[-1]], tokenizer, font, width, height, device)
    title = f"{script}, {height}×{width}, batch {BS}"
    contenders = {
        "dls.train, no word seen before": lambda: _pass(dls),
        PEER: peer,
        "dls.train, every word seen before": lambda: _pass(dls, forget=False),
        "whole documents, paginated, no word seen": lambda: _pass(books),
        "limit: copying the patches": lambda: sum(len(batch[0].to(device, copy=True)) for _ in range(20)),
    }
    met = compare(f"{title}, to uint8", "screenshots", contenders, {PEER: target}, rounds)
    floats = original_layout(batch)["flattened_patches"].numpy()
    contenders = {
        "original_layout, no word seen before": lambda: _pass(dls, original_layout),
        PEER: peer,
        "limit: copying the floats": lambda: len(torch.from_numpy(floats.copy()).to(device)),
    }
    return met + compare(f"{title}, to PTP's float32", "screenshots", contenders, {PEER: 12}, rounds)


def speed(texts: dict[str, list[str]], device: str, rounds: int) -> list[bool]:
    if not features.check("raqm"):
        raise SystemExit("Pillow needs FriBiDi (libfribidi0 in Debian) to draw Arabic and Hindi")
    print(
        "\nBoth sides start from tokens. Ours keeps its rasterised glyphs, and forgets every shaped word before a pass."
    )
    met = []
    for script, (_, name, _) in SCRIPTS.items():
        tokenizer = load_tokenizer(name)
        for width, height in (8176, 16), (512, 256):
            met += _compare(texts[script], script, tokenizer, width, height, device, rounds)
    return met


def text_losses(learn: object) -> tuple[float, float]:
    """The validation text loss with each row's own screenshot, and with that of another row of its batch."""
    totals, count = np.zeros(2), 0
    with learn.evaluating() as model:
        for *inputs, labels in learn.dls.valid.new(shuffle=True):
            swapped = [part.roll(1, 0) for part in inputs[:-1]] + inputs[-1:]
            if learn.dls.settings.mode == "causal":
                grid, attention = inputs[0].shape[1:3], inputs[2].clone()
                patch_places(attention, *grid)[:] = patch_places(inputs[2], *grid).roll(1, 0)
                swapped = [swapped[0], inputs[1], attention]
                labels[:, : learn.dls.settings.n_lead - 1] = -100  # Row breaks say nothing of reading
            n = int((labels != -100).sum())
            totals += [n * float(TokenLoss()(model(*each)[0], labels)) for each in (inputs, swapped)]
            count += n
    return tuple(totals / count)


LEARNERS = {
    "masked": {"width": 64, "patches": Patches(width=8), "masking": Masking(patches=0.1), "vocab_size": 261},
    "causal": {
        "mode": "causal",
        "width": 64,
        "tokens": Tokens(length=3 + 9 + 3, drawn=5),
        "patches": Patches(width=8),
        "vocab_size": 261,
    },
}


def learning(texts: dict[str, list[str]], device: str, seconds: int = 100) -> list[bool]:
    print(f"\nLosses on held-out English after {seconds} seconds of training from nothing, on one core")
    items = read_text([text[start : start + 2000] for text in texts["English"] for start in range(0, len(text), 2000)])
    met = []
    for name, options in LEARNERS.items():
        torch.manual_seed(0)
        learn = rendered_learner(
            RenderedTextDataBunch.from_source(items, bs=BS, val_bs=256, valid_pct=0.03, device=device, **options)
        )
        with one_core(), learn.no_bar():
            _, pixels_before, text_before = learn.validate()
            epochs, _ = fit_for(learn, seconds)
            _, pixels, text = learn.validate()
        own, swapped = text_losses(learn)
        met += [pixels < 0.95 * min(pixels_before, 1) and text < text_before / 2, swapped > own + math.log(1.5)]
        losses = f"pixels {pixels_before:.3f} to {pixels:.3f}, text {text_before:.3f} to {text:.3f}"
        print(f"{name}, {epochs:.1f} epochs: {losses}: {verdict(met[-2])}")
        print(f"  text with its own screenshot {own:.3f}, with another's {swapped:.3f}: {verdict(met[-1])}", flush=True)
    return met
