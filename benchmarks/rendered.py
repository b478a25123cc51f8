"""Rendered text: three English books from Project Gutenberg, and XQuAD's Arabic and Hindi paragraphs."""

import copy
import cProfile
import io
import json
import math
import os
import pstats
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from fastai.data.core import TfmdDL
from PIL import Image, ImageDraw, ImageFont, features
from transformers import Pix2StructImageProcessor

from benchmarks.harness import compare, fit_for, one_core, verdict
from fastbunch.core.train.metrics import TokenLoss
from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.rendered import (
    Masking,
    Patches,
    RenderedTextDataBunch,
    RenderText,
    Tokens,
    demo_items,
    original_layout,
    read_text,
    rendered_learner,
)
from fastbunch.rendered.batches import patch_places
from fastbunch.rendered.renderer.drawing import as_patches
from fastbunch.rendered.renderer.fonts import load_font

BS, FONT_SIZE = 32, 10 * 100 / 72
BOOKS = "alice29.txt", "plrabn12.txt", "lcet10.txt"
SCRIPTS = {  # The font, the tokenizer, and the share of the limit to reach
    "English": ("DejaVu Sans", "FacebookAI/roberta-base", 0.08),
    "Arabic": ("Noto Sans Arabic", "FacebookAI/xlm-roberta-base", 0.025),
    "Hindi": ("Noto Sans Devanagari", "FacebookAI/xlm-roberta-base", 0.025),
}
FIRST_BATCH = """
import time
from fastbunch.rendered import RenderedTextDataBunch
from transformers import PreTrainedTokenizerFast
start = time.perf_counter()
RenderedTextDataBunch.from_source([f"The cat sat on mat {n}." for n in range(100)], device="cpu").one_batch()
print(time.perf_counter() - start)
"""


def prepare(data: Path, scratch: Path) -> dict[str, list[str]]:
    """A few long documents in each language, so that nearly every screenshot is full."""
    texts = {
        "English": [" ".join((data / "text" / name).read_text("latin1").strip("\x1a\n").split()) for name in BOOKS]
    }
    for name, code in ("Arabic", "ar"), ("Hindi", "hi"):
        articles = json.loads((data / "text" / f"xquad.{code}.json").read_text("utf-8"))["data"]
        texts[name] = [" ".join(each["context"] for article in articles for each in article["paragraphs"])]
    return texts


def _peers(
    rows: list[list[int]], tokenizer: object, font: str, width: int, height: int, device: str
) -> tuple[Callable[[], int], Callable[[], int]]:
    """To grey uint8 patches, and to PTP's floats. They decode and draw each row, but neither wrap nor mask it."""
    engine = ImageFont.Layout.BASIC if font == "DejaVu Sans" else ImageFont.Layout.RAQM  # The faster one that is right
    face = ImageFont.truetype(io.BytesIO(load_font(font).data), FONT_SIZE, layout_engine=engine)
    processor = Pix2StructImageProcessor(max_patches=width * height // 256, do_normalize=False)
    lines = [np.array_split(row, height // 16) for row in rows]

    def drawn(mode: str) -> list[Image.Image]:
        images = [Image.new(mode, (width, height), "white") for _ in lines]
        for image, parts in zip(images, lines, strict=True):
            draw = ImageDraw.Draw(image)
            for number, part in enumerate(parts):
                draw.text((0, 16 * number + 13), tokenizer.decode(part), "black", face, anchor="ls")
        return images

    return (
        lambda: len(torch.from_numpy(as_patches(np.stack(drawn("L")), 16, 16).copy()).to(device)),
        lambda: len(processor(drawn("RGB"), return_tensors="pt")["flattened_patches"].to(device)),
    )


def _pass(dl: object, finish: Callable[..., object] = len, forget: bool = True) -> int:
    if forget:
        dl.find(RenderText).drawer.fitter.renderer.shaper.forget_words()
    return sum(len(batch[0]) for batch in dl if finish(batch))


def _loader(source: object, script: str, tokenizer: object, width: int, height: int, device: str) -> object:
    """PTP's published run: text masks, span masks, the prefix and the end marker."""
    options = {"width": width, "height": height, "font": SCRIPTS[script][0], "tokenizer": tokenizer, "device": device}
    options |= {
        "tokens": Tokens(length=256, overflow=None),
        "valid_pct": 0,
        "drop_last": False,
    }  # An array's row is one
    return RenderedTextDataBunch.from_source(source, preset="ptp", bs=BS, **options).train


def _compare(dl: object, books: object, script: str, rounds: int) -> list[bool]:
    (font, _, share), width, height, device = SCRIPTS[script], dl.settings.width, dl.settings.height, dl.device
    batch = [part.cpu() for part in dl.one_batch()]
    peers = _peers([labels[labels != -100].tolist() for labels in batch[-1]], dl.tokenizer, font, width, height, device)
    title, limit = f"{script}, {height}×{width}, batch {BS}", "limit: copying the patches"
    contenders = {
        "dls.train, no word seen before": lambda: _pass(dl),
        "ImageDraw, grey, cut by NumPy": peers[0],
        "dls.train, every word seen before": lambda: _pass(dl, forget=False),
        "whole documents, paginated, no word seen": lambda: _pass(books),
        limit: lambda: sum(len(batch[0].to(device, copy=True)) for _ in range(20)),
    }
    met = compare(f"{title}, to uint8", "screenshots", contenders, {limit: share}, rounds)
    floats, peer = original_layout(batch)["flattened_patches"].numpy(), "ImageDraw and Pix2StructImageProcessor"
    contenders = {
        "original_layout, no word seen before": lambda: _pass(dl, original_layout),
        peer: peers[1],
        "limit: copying the floats": lambda: len(torch.from_numpy(floats.copy()).to(device)),
    }
    return met + compare(f"{title}, to PTP's float32", "screenshots", contenders, {peer: 12}, rounds)


def _profile(dl: object) -> None:
    with one_core(), cProfile.Profile() as profile:
        for _ in range(5):
            _pass(dl)
    stats = pstats.Stats(profile)
    names = {"HarfBuzz and reading its results": "_shaped", "drawing": "paint", "directions": "set_levels"}
    names |= {"finding words": "find_cells"}
    seconds = {
        label: max((each[3] for key, each in stats.stats.items() if key[2] == name), default=0)
        for label, name in names.items()
    }
    print("  profile:", ", ".join(f"{label} {each / stats.total_tt:.0%}" for label, each in seconds.items()))


def _threads(dl: object, rounds: int) -> bool:
    loaders, rates = [dl.new(num_threads=n) for n in (1, 2)], []
    for _ in range(rounds + 2):  # The threads learn the words in the first two
        rates.append([])
        for each in loaders:
            start, n = time.perf_counter(), _pass(each, forget=False)
            rates[-1].append(n / (time.perf_counter() - start))
    ratios = [two / one for one, two in rates[2:]]
    spread, met = f"{min(ratios):.2f} to {max(ratios):.2f}", median(ratios) >= 1.6
    print(f"  two threads against one, known words: {median(ratios):.2f} ({spread}); target 1.6: {verdict(met)}")
    return met


def first_batch() -> bool:
    """In a new process, with nothing compiled. Imports are not timed."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "NUMBA_CACHE_DIR": folder, "FASTBUNCH_CACHE": folder}
        done = subprocess.run([sys.executable, "-c", FIRST_BATCH], env=environment, capture_output=True, check=True)
    seconds = float(done.stdout)
    print(f"\nThe first batch after installing takes {seconds:.1f} s; target 5: {verdict(seconds <= 5)}", flush=True)
    return seconds <= 5


def script_speed(texts: list[str], script: str, device: str, rounds: int) -> list[bool]:
    tokenizer, met = load_tokenizer(SCRIPTS[script][1]), []
    ids = np.concatenate(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
    rows = ids[: len(ids) // 256 * 256].reshape(-1, 256)
    for width, height in [(512, 256), (8176, 16)][script != "English" :]:
        dl, books = (_loader(source, script, tokenizer, width, height, device) for source in (rows, texts))
        met += _compare(dl, books, script, rounds)
    _profile(dl)
    long = _loader(np.resize(rows, (64 * BS, 256)), script, tokenizer, 8176, 16, device)
    return [*met, _threads(long, rounds)]


def _passages(texts: list[str], length: int) -> object:
    return read_text([text[start : start + length] for text in texts for start in range(0, len(text), length)])


def item_transform_speed(texts: list[str], device: str, rounds: int) -> list[bool]:
    """An epoch with a transform that does nothing, against fastai handing out as many rows that are drawn already."""
    options = {"valid_pct": 0, "bs": BS, "device": device}
    plain = RenderedTextDataBunch.from_source(items := _passages(texts, 400), **options).train
    ours = RenderedTextDataBunch.from_source(items, item_tfms=lambda item: item, **options).train
    rows = [(patches.cpu(), attention.cpu()) for batch in plain for patches, attention in zip(*batch[:2], strict=True)]
    stock = TfmdDL(rows, bs=BS, num_workers=0, device=device)
    contenders = {
        "dls.train, with item_tfms=lambda x: x": lambda: _pass(ours, forget=False),
        "TfmdDL, from ready-made tensors": lambda: _pass(stock, forget=False),
        "dls.train": lambda: _pass(plain, forget=False),
    }
    return compare("A user's item transform", "screenshots", contenders, {"TfmdDL, from ready-made tensors": 1}, rounds)


def speed(texts: dict[str, list[str]], device: str, rounds: int) -> list[bool]:
    if not features.check("raqm"):
        raise SystemExit("Pillow needs FriBiDi (libfribidi0 in Debian) to draw Arabic and Hindi")
    print(
        "\nBoth sides start from tokens. Ours keeps its rasterised glyphs, and forgets every shaped word before a pass."
    )
    met = [met for script in SCRIPTS for met in script_speed(texts[script], script, device, rounds)]
    return [*met, *item_transform_speed(texts["English"], device, rounds), first_batch()]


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


def tuning(pretrained: object, items: object, device: str, options: dict) -> list[bool]:
    """Whether the default rates improve `pretrained` on other text."""
    dls = RenderedTextDataBunch.from_source(items, bs=BS, tokenizer=pretrained.dls.tokenizer, device=device, **options)
    met = []
    for method in "fine_tune", "fit_one_cycle":
        learn = rendered_learner(dls, copy.deepcopy(pretrained.model))
        with one_core(), learn.no_bar(), learn.no_logging():
            before = learn.validate()[0]
            getattr(learn, method)(1)
            after = learn.validate()[0]
        met.append(after < before)
        print(f"  {method} on Python's reference: {before:.3f} to {after:.3f}: {verdict(met[-1])}", flush=True)
    return met


def learning(texts: dict[str, list[str]], device: str, seconds: int = 100) -> list[bool]:
    print(f"\nLosses on held-out English after {seconds} seconds of training from nothing, on one core")
    items = _passages(texts["English"], 2000)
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
        met += tuning(learn, demo_items()[:200], device, options)
    return met
