"""Draws pipelines.png for the README: a row of each pipeline, from the public data in FASTBUNCH_TEST_DATA."""

import os
from pathlib import Path

import matplotlib.pyplot as plt

from fastbunch import detection, music, qa, rendered, strokes, text

DATA = Path(os.environ["FASTBUNCH_TEST_DATA"])
ALICE = text.read_text(DATA / "text/alice29.txt")
QUESTIONS = qa.read_qa(DATA / "text/xquad.en.json")
SHORT_PASSAGES = QUESTIONS[[len(item.passage) < 270 for item in QUESTIONS]]
DRAWINGS = strokes.read_strokes(DATA / "strokes/quickdraw_raw.ndjson")
CAT = max((item for item in DRAWINGS if item.text == "cat"), key=lambda item: item.offsets[:, 2].sum())
BUNCHES = {
    "music": music.MusicDataBunch.from_source(music.demo_items(), bs=4, bptt=256),
    "strokes": strokes.StrokeDataBunch.from_source([CAT], bs=1, valid_pct=0),
    "text": text.MaskedTextDataBunch.from_source(ALICE, bs=4, block_size=64),
    "qa": qa.QADataBunch.from_source(SHORT_PASSAGES, bs=4),
    "rendered": rendered.RenderedTextDataBunch.from_source(ALICE, bs=4, width=256, height=80),
    "detection": detection.DetectionDataBunch.from_source(
        DATA / "detection/bccd", bs=4, size=(240, 320), augment=False
    ),
}

figure, axes = plt.subplots(2, 3, figsize=(11, 4.6), layout="constrained")
for ax, (name, dls) in zip(axes.flat, BUNCHES.items(), strict=True):
    dls.train.decode_batch(dls.one_batch())[0][0].show(ax, title=name)
figure.savefig(Path(__file__).with_name("pipelines.png"), dpi=100)
