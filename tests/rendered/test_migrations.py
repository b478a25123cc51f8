"""What c5ce270 exported with other options goes on drawing, labelling and predicting as it did."""

import json
import shutil
import zlib

import pytest
import torch
from fastai.learner import load_learner

from fastbunch import CheckpointCallback, DataError, DataWarning
from fastbunch.migrations.rendered import upgrade_checkpoint
from fastbunch.rendered import Tokens, rendered_learner
from release import STORED, Steps
from rendered.making import installed, loaders, tiny
from text.making import documents

FOLDER = STORED / "c5ce270-more" / "rendered"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
TEXTS = [" the cat sat", " ".join(documents(5)), "all lull\nthe cat"]
EXPORTS = ["causal", "text", "pixels", "variable_font", "classifier", "datasets"]


def checksums(learn, texts):
    loader = learn.dls.test_dl(texts, bs=64, num_workers=0)
    return [zlib.crc32(part.numpy().tobytes()) for batch in loader for part in batch]


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_predicts_as_it_did_also_when_it_is_exported_again(name, tmp_path):
    learn = load_learner(FOLDER / f"{name}.pkl")
    learn.export(tmp_path / "again.pkl")
    for each in learn, load_learner(tmp_path / "again.pkl"):
        assert checksums(each, TEXTS) == EXPECTED[name]["batches"]
        prediction = float(each.predict(TEXTS[0])[2].float().square().sum())
        assert prediction == pytest.approx(EXPECTED[name]["prediction"], rel=1e-4)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_finds_the_face_for_chinese_that_it_did(name):
    installed("Noto Sans CJK JP")
    assert checksums(load_learner(FOLDER / f"{name}.pkl"), ["门关复"]) == EXPECTED[name]["chinese"]


def test_an_export_of_the_first_release_neither_fits_nor_looks_for_fonts():
    learn = load_learner(STORED / "0.1/rendered/model.pkl")
    for text, reason in ("மனித", "no font has a glyph"), ("Ẩ", "ink were clipped"):
        with pytest.warns(DataWarning, match=reason):
            learn.reconstruct(text)


def test_a_run_of_the_first_release_goes_on_with_its_own_pixels():
    dls = loaders(["Ẩ"] * 2, errors="raise")
    learn = rendered_learner(dls, tiny(dls))
    upgrade_checkpoint({"facts": {"the training data set": ""}}, learn)
    dls.one_batch()
    upgrade_checkpoint({"facts": {"the training data": ""}}, learn)
    with pytest.raises(DataError, match="ink were clipped"):
        dls.one_batch()


def resumed(folder, **options):
    torch.manual_seed(0)
    dls, steps = loaders(mode="text", tokens=Tokens(length=9), bs=8, **options), Steps()
    learn = rendered_learner(dls, tiny(dls), lr=1e-2)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, cbs=[CheckpointCallback(folder, every_steps=2), steps])
        return list(learn.validate()), steps.taken


def test_a_run_without_end_tokens_resumes_to_the_same_end_however_often(tmp_path):
    shutil.copy(FOLDER / "checkpoint.pt", tmp_path)
    with pytest.raises(ValueError, match="settings.width is 256 instead of 128"):
        resumed(tmp_path, width=256)
    figures, first = resumed(tmp_path)
    (tmp_path / "checkpoint.previous.pt").replace(tmp_path / "checkpoint.pt")
    again, second = resumed(tmp_path)
    assert first > second and figures == again == pytest.approx(EXPECTED["run"], rel=1e-4)


@pytest.mark.parametrize("n_steps", [1, 3], ids=["first stage", "second stage"])
def test_an_earlier_fine_tune_goes_on_at_fastais_rate(tmp_path, n_steps):
    class Stop(Steps):
        def before_batch(self):
            if self.training and self.taken == n_steps:
                raise KeyboardInterrupt

    def tuned(folder, *rate, cbs=()):
        torch.manual_seed(0)
        dls = loaders(documents(4), mode="pixels", tokens=Tokens(overflow="drop"), bs=2)
        learn = rendered_learner(dls, tiny(dls), cbs=[CheckpointCallback(folder, every_steps=1), *cbs])
        with learn.no_bar(), learn.no_logging():
            learn.fine_tune(1, *rate)
            return learn.validate()[0]

    with pytest.raises(KeyboardInterrupt):
        tuned(tmp_path, 2e-3, cbs=[Stop()])
    saved = torch.load(tmp_path / "checkpoint.pt")
    del saved["facts"]["the block's transforms"]  # Format 1 had no such fact
    torch.save(saved | {"version": 1}, tmp_path / "checkpoint.pt")
    assert tuned(tmp_path) == pytest.approx(tuned(tmp_path / "whole", 2e-3), rel=1e-6)
