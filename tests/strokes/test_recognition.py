"""Reading ink as text, and LaTeX as commands."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.learner import load_learner

from fastbunch import DataError, DataWarning
from fastbunch.cli import main
from fastbunch.strokes import (
    CTCLoss,
    ResampleLine,
    StrokeCTC,
    StrokeDataBunch,
    StrokeItem,
    recognition_learner,
    stroke_learner,
)
from fastbunch.strokes.learner.recognizer import CharacterErrorRate
from helpers import quietly
from simdevice import StepWaits
from strokes.making import canvas, inkml, word, write_json


def bunch(source, **options):
    return StrokeDataBunch.from_source(source, **{"valid_pct": 0, "device": "cpu", "target": "text", **options})


@pytest.fixture(scope="module")
def reader():
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    dls = bunch([word("".join(rng.choice(list("nog"), 3))) for _ in range(160)], bs=8, slant=0.2, bucket=False)
    learn = recognition_learner(dls, StrokeCTC(dls.vocab, width=24, depth=1), lr=0.03)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(5)
    return learn


def test_it_reads_new_words_without_their_text_in_any_unit(reader, tmp_path):
    samples = [canvas("gong", unit, text=text) for unit, text in [(0.01, None), (70, None), (3, "§§")]]
    assert reader.read(samples) == ["gong"] * 3 and reader.read(word("gong")) == "gong" and reader.read([]) == []
    reader.export(tmp_path / "model.pkl")
    path = write_json(tmp_path / "a.json", samples[0])
    assert load_learner(tmp_path / "model.pkl").read(path) == "gong"
    assert reader.read(write_json(tmp_path / "b.json", samples[:1] * 2)) == ["gong"] * 2
    with pytest.raises(DataError, match="there is no ink"):
        reader.read({"points": []})


def test_figures_do_not_depend_on_the_batches(reader):
    items = [word("gong"), word("on"), StrokeItem(word("gong").offsets, "goo")]
    with reader.no_bar():
        alone, together = (reader.validate(dl=reader.dls.test_dl(items, bs=bs)) for bs in (1, 3))
        reader.show_results(dl=reader.dls.test_dl(items))
    assert list(alone) == pytest.approx(list(together), rel=1e-4) and alone[1] == pytest.approx(2 / 9)


def test_ranks_merge_their_error_rates():
    metrics = [CharacterErrorRate(), CharacterErrorRate()]
    for metric, frames, ids in zip(metrics, ([1, 1, 0, 2], [2, 0, 2, 0]), ([0, 1, -100], [0, 0, 0]), strict=True):
        metric.reset()
        metric.accumulate(SimpleNamespace(pred=torch.eye(3)[torch.tensor([frames])], yb=[torch.tensor([ids])]))
    metrics[0].merge([metric.share() for metric in metrics])
    assert [metric.value for metric in metrics] == [3 / 5, 1]


def test_each_learner_names_the_block_that_it_needs():
    with pytest.raises(ValueError, match="use recognition_learner"):
        stroke_learner(bunch([word("on")]))
    with pytest.raises(ValueError, match='target="text"'):
        recognition_learner(bunch([word("on")], target="ink"))
    with pytest.raises(ValueError, match="vocab=model.vocab"):
        recognition_learner(bunch([word("on")]), StrokeCTC("ab"))


def test_latex_commands_are_tokens():
    items = [StrokeItem(word("on").offsets, text) for text in (r"$\alpha x$", r"\frac{x}{\alpha}", r"\beta")]
    dls = bunch(items[:2], tokens="latex", shuffle=False)
    assert dls.vocab == [r"\alpha", r"\frac", "x", "{", "}"]
    assert dls.one_batch()[2].tolist() == [[0, 2, *[-100] * 5], [1, 3, 2, 4, 3, 0, 4]]
    assert [row[-1].text for row in dls.decode_batch(dls.one_batch())] == [r"\alpha x", r"\frac{x}{\alpha}"]
    with pytest.warns(DataWarning, match=r"lacks '\\\\beta'"):
        writer = stroke_learner(bunch(items, tokens="latex", vocab=dls.vocab, target="ink"))
    assert writer.dls.one_batch()[1].shape == (2, 7, 5) and writer.write(r"x \alpha", seed=0).text == r"x \alpha"
    assert writer.show_attention(items[0]).axes[1].images[0].get_array().shape[0] == 2


def test_training_scoring_and_reading_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "words.json", [canvas(text) for text in ("on", "no", "noon")])
    (tmp_path / "new.inkml").write_text(inkml(["0 0, 5 9, 9 2"], head=""))
    assert main("train strokes words.json --target text --epochs 1 --valid-pct 0 --out run".split()) == 0
    assert (tmp_path / "run" / "sample.png").exists() and capsys.readouterr()
    assert main("evaluate run/model.pkl words.json".split()) == 0 and "cer: " in capsys.readouterr().out
    assert main("predict run/model.pkl words.json new.inkml".split()) == 0
    names = [line.partition("\t")[0].rpartition("/")[2] for line in capsys.readouterr().out.splitlines()]
    assert names == ["words.json#0", "words.json#1", "words.json#2", "new.inkml"]


def test_an_item_that_cannot_be_spelt_counts_as_wrong(reader, tmp_path, capsys):
    samples = [canvas("gong"), canvas("gong", text="gang"), canvas("gong", text="§§§§")]
    reader.export(tmp_path / "model.pkl")
    with quietly():
        assert (
            main(["evaluate", str(tmp_path / "model.pkl"), str(write_json(tmp_path / "a.json", samples)), "--json"])
            == 0
        )
    figures = json.loads(capsys.readouterr().out)
    assert figures["items"] == 3 and figures["cer"] == pytest.approx(5 / 12) and 1 < figures["loss"] < 50


def test_the_loss_of_a_text_with_too_few_frames_does_not_depend_on_the_batch(reader):
    items = [word("gong" * 5), StrokeItem(word("o").offsets, "noon" * 6), word("on")]
    with reader.no_bar():
        losses = [reader.get_preds(dl=reader.dls.test_dl(items, bs=bs), with_loss=True)[2] for bs in (1, 3)]
    assert losses[0].tolist() == pytest.approx(losses[1].tolist(), rel=1e-3, abs=1e-4) and 1 < losses[0][1] < 50


def test_formulas_get_enough_frames_and_words_are_left_as_they_are():
    def spare_frames(items, **options):
        line, mask, ids = (dls := bunch(items, **options)).one_batch()
        return (StrokeCTC(dls.vocab)(line, mask)[..., 1] > -1e4).sum(1) - (ids >= 0).sum(1)

    formulas = [StrokeItem(word(text).offsets, rf"\frac{{\mathbf{{{text}}}}}{{2}}") for text in ("on", "go", "n")]
    assert spare_frames(formulas, item_tfms=ResampleLine(1)).min() < 0 <= spare_frames(formulas).min()
    assert bunch([word("on"), word("noon")]).collator.find(ResampleLine).density == 1


def test_the_loss_and_its_gradient_are_those_of_torchs_ctc():
    logits = torch.randn(4, 12, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ids = torch.tensor([[0, 0, 1, 3, 3], [2, 1, -100, -100, -100], [3, -100, -100, -100, -100], [-100] * 5])
    counts = (ids >= 0).sum(1)
    scores = logits.log_softmax(2).transpose(0, 1)
    expected = torch.nn.functional.ctc_loss(scores, ids.clamp(min=0) + 1, torch.full([4], 12), counts, reduction="sum")
    losses = CTCLoss()(logits, ids), expected / counts.sum()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


def test_a_reader_trains_without_waiting_and_reads_on_a_device(sim):
    items = [word(text) for text in ("on", "go", "noon", "gong", "no", "n")]
    learn = recognition_learner(bunch(items, bs=2, device=sim))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=(steps := StepWaits()))
    assert steps.n_steps == 2 and steps.found == [] and len(learn.read(items)) == 6
