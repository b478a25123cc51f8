"""Synthetic text, tiny models, and slow ways to work out what the fast ones must give."""

import io
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont, features

from fastbunch import DataError
from fastbunch.rendered import RenderedTextDataBunch, StackSize
from fastbunch.rendered.learner import reference_model
from fastbunch.rendered.packs import TextPack
from fastbunch.rendered.renderer.drawing import as_images
from fastbunch.rendered.renderer.fonts import load_font
from text.making import documents, tokenizer_of

TINY = StackSize(1, 16, 2, 32)
tokenizer = cache(tokenizer_of)


def loaders(source=None, **options):
    """Validation has every document, in order. Training has them too."""
    source = documents(12) if source is None else source
    options = {"bs": 64, "width": 128, "tokenizer": tokenizer("bpe"), "device": "cpu", "drop_last": False, **options}
    splitter = lambda items: [range(len(items))] * 2  # noqa: E731
    return RenderedTextDataBunch.from_source(source, splitter=splitter, group_similar=False, **options)


def tiny(dls):
    stacks = {"masked": ("encoder", "pixel_decoder", "text_decoder"), "pixels": ("encoder", "pixel_decoder")}
    names = stacks.get(dls.settings.mode, ("size",))
    return reference_model(dls, **dict.fromkeys(names, TINY))


class MeanPatch(torch.nn.Linear):
    """A classifier. A stored export names it."""

    def forward(self, patches, *others):
        return super().forward((patches / 255).mean((1, 2)).flatten(1))


def pages_of(dl):
    """The rows of the next pass, and the documents' keys."""
    planned = dl.batcher.plan(dl._next_pass())
    return planned.plan.tables.pages, TextPack.of(planned.packs[0], planned.run).variation.keys


def encode(text, kind="bpe"):
    return tokenizer(kind).encode(text, add_special_tokens=False)


def scored(labels):
    return [row[row != -100].tolist() for row in labels]


def images(batch):
    return as_images(batch[0].numpy())


def installed(name):
    try:
        return load_font(name)
    except DataError:
        pytest.skip(f"the font {name} is not installed")


def cropped(image):
    pixels = np.asarray(image).astype(int)
    rows, columns = np.nonzero(pixels < 255)
    return pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def by_pillow(line, font, size, ligatures=False):
    if not features.check("raqm"):
        pytest.skip("Pillow cannot shape text without FriBiDi")
    image, face = (
        Image.new("L", (1600, 3 * int(size)), 255),
        ImageFont.truetype(io.BytesIO(font.data), size, font.index),
    )
    off = None if ligatures else ["-liga", "-clig"]
    ImageDraw.Draw(image).text((8, 2 * int(size)), line, 0, face, anchor="ls", features=off)
    return cropped(image)
