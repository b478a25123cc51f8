"""Draws pipelines.png for the README: a training row of each pipeline, from its built-in data."""

from pathlib import Path

import matplotlib.pyplot as plt

from fastbunch import detection, music, qa, rendered, strokes, text

BUNCHES = {
    "music": music.MusicDataBunch.from_source(music.demo_items(), bs=4, bptt=256),
    "strokes (synthetic)": strokes.StrokeDataBunch.from_source(strokes.demo_items(200), bs=4),
    "text": text.MaskedTextDataBunch.from_source(text.demo_items(), bs=4, block_size=64),
    "qa (synthetic)": qa.QADataBunch.from_source(qa.demo_items(), bs=4),
    "rendered": rendered.RenderedTextDataBunch.from_source(rendered.demo_items(), bs=4, width=256, height=80),
    "detection (synthetic)": detection.DetectionDataBunch.from_source(
        detection.demo_items(50), bs=4, size=96, augment=False
    ),
}

figure, axes = plt.subplots(2, 3, figsize=(11, 4.4), layout="constrained")
for ax, (name, dls) in zip(axes.flat, BUNCHES.items(), strict=True):
    dls.train.decode_batch(dls.one_batch())[0][0].show(ax, title=name)
figure.savefig(Path(__file__).with_name("pipelines.png"), dpi=100)
