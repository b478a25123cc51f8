import math
import shutil
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from fastai.learner import Learner, load_learner

from fastbunch import DataWarning
from fastbunch.cli import main
from fastbunch.core.data.loading.identity import data_facts, differences
from fastbunch.rendered import (
    Augment,
    Masking,
    Patches,
    RenderedTextDataBunch,
    RenderText,
    ScreenshotLoss,
    Tokens,
    flatten_patches,
    original_layout,
    rendered_learner,
)
from rendered.making import images, installed, loaders, tiny
from text.making import documents

MODES = {
    "masked": {"masking": Masking(patches=0.3), "patches": Patches(trim=True)},
    "causal": {"tokens": Tokens(drawn=6, length=50), "patches": Patches(trim=True)},
    "text": {"tokens": Tokens(length=20)},
    "pixels": {"masking": Masking(patches=0.3), "patches": Patches(trim=True)},
}


@pytest.fixture(params=MODES)
def learn(request):
    torch.manual_seed(0)
    dls = loaders(mode=request.param, width=256, bs=4, **MODES[request.param])
    learn = rendered_learner(dls, tiny(dls), lr=1e-2)
    with learn.no_bar(), learn.no_logging():
        yield learn


def test_both_losses_fall_and_add_up_whatever_the_batch_size(learn):
    before = learn.validate()
    learn.fit(3)
    after = learn.validate()
    assert all(new < old for new, old in zip(after, before, strict=True))
    assert after[0] == pytest.approx(sum(after[1:]))
    assert list(learn.validate(dl=learn.dls.valid.new(bs=1))) == pytest.approx(list(after), rel=1e-4)
    assert [metric.name for metric in learn.metrics] == {"text": ["text_loss"], "pixels": ["pixel_loss"]}.get(
        learn.dls.settings.mode, ["pixel_loss", "text_loss"]
    )


def test_it_is_ordinary_fastai_in_every_mode(learn):
    learn.dls.show_batch(max_n=2, unique=True)
    learn.show_results(max_n=2)
    probabilities, targets, losses = learn.get_preds(with_loss=True)
    assert (
        probabilities.shape[:2] == targets.shape and len(losses) == len(targets) and "Total params" in learn.summary()
    )
    assert learn.predict("the cat sat on the mat while another dog")[0] is not None


def test_the_originals_layout_stays_on_the_device(learn, sim):
    batch = [part.to(sim) for part in learn.dls.one_batch()]
    assert all(part.device == sim for part in original_layout(batch, standardise=True).values())


def test_shares_merge_to_the_whole_and_every_parameter_is_used_where_that_is_claimed(learn):
    whole, halves = learn.validate(), []
    metrics = [learn.recorder.loss, *learn.metrics]
    for half in learn.dls.valid_ds.items[::2], learn.dls.valid_ds.items[1::2]:
        learn.validate(dl=learn.dls.test_dl(half))
        halves.append([metric.share() for metric in metrics])
    for metric, *shares in zip(metrics, *halves, strict=True):
        metric.merge(shares)
    assert [metric.value for metric in metrics] == pytest.approx(list(whole), rel=1e-4)
    *inputs, labels = learn.dls.one_batch()
    learn.loss_func(learn.model(*inputs), labels).backward()
    assert learn.model.uses_every_parameter == all(each.grad is not None for each in learn.model.parameters())


@pytest.mark.parametrize("learn", ["masked", "causal", "text"], indirect=True)
def test_no_label_is_seen_before_it_is_predicted(learn):
    *inputs, labels = learn.dls.one_batch()
    ids = inputs[{"masked": 3, "causal": 1, "text": 0}[learn.dls.settings.mode]]
    first = learn.loss_func.activation(learn.model(*inputs))
    ids[:, -1] = 7
    second = learn.loss_func.activation(learn.model(*inputs))
    assert torch.allclose(first[:, :-1], second[:, :-1]) and not torch.allclose(first, second)


def test_a_causal_patch_is_predicted_from_those_before_it():
    dls = loaders(["the cat sat on a mat"], mode="causal")
    model, (patches, ids, attention, _) = tiny(dls), dls.one_batch()
    _, first, errors, _ = model(patches, ids, attention)
    true = patches[0, 0, 2].flatten() / 255
    assert errors[0, 2].item() == pytest.approx(
        (first[0, 2] - (true - true.mean()) / (true.var() + 1e-6).sqrt()).square().mean().item(), rel=1e-4
    )
    patches[0, 0, 2] = 0
    second = model(patches, ids, attention)[1]
    assert torch.allclose(first[:, :3], second[:, :3]) and not torch.allclose(first[:, 3], second[:, 3])


def test_reconstruct_shows_the_masked_input_and_repaints_only_what_was_hidden():
    dls = loaders(masking=Masking(patches=0.5))
    given, predicted = result = rendered_learner(dls, tiny(dls)).reconstruct("the cat sat")
    assert given.text == "the cat sat" and result.text != given.text and len(result.show()) == 2
    assert given.pixels[given.hidden].min() == 255 > predicted.pixels[given.hidden].min()
    assert np.array_equal(given.pixels[~given.hidden], predicted.pixels[~given.hidden])


def test_fine_tune_at_its_default_rate_improves_trained_weights():
    torch.manual_seed(0)
    first = loaders(documents(60), bs=16)
    trained = rendered_learner(first, tiny(first), lr=2e-2)
    with trained.no_bar(), trained.no_logging():
        trained.fit_one_cycle(4)
    others = [text.replace("the", "this") for text in documents(90)[60:]]
    dls = RenderedTextDataBunch.from_source(others, width=128, tokenizer=first.tokenizer, valid_pct=0.3, bs=16)
    learn = rendered_learner(dls, trained.model)
    with learn.no_bar(), learn.no_logging():
        before = learn.validate()[0]
        learn.fine_tune(1)
        assert max(learn.recorder.lrs) <= 1e-4 and learn.validate()[0] < before


def test_an_export_carries_its_fonts(tmp_path):
    font = shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSerif.ttf"), tmp_path / "mine.ttf")
    dls = loaders(font=font)
    learn = rendered_learner(dls, tiny(dls))
    learn.export(tmp_path / "model.pkl")
    font.unlink()
    assert load_learner(tmp_path / "model.pkl").reconstruct("the cat") == learn.reconstruct("the cat")


@pytest.mark.parametrize("is_stock", [False, True])
def test_an_export_holds_no_path(tmp_path, is_stock):
    font = shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSerif.ttf"), tmp_path / "mine.ttf")
    (tmp_path / "notes.txt").write_text("a cat\n\nthe \ue000", "utf-8")
    declared = {"item_tfms": RenderText(font=font)} if is_stock else {}
    dls = loaders(tmp_path / "notes.txt", font=font, augment=Augment(fonts=[font]), **declared)
    with pytest.warns(DataWarning, match="notes.txt"):
        dls.one_batch()
    learn = Learner(dls, tiny(dls), loss_func=ScreenshotLoss()) if is_stock else rendered_learner(dls, tiny(dls))
    learn.export(tmp_path / "model.pkl")
    exported = (tmp_path / "model.pkl").read_bytes()
    assert not [path for path in (tmp_path, matplotlib.get_data_path(), sys.prefix) if str(path).encode() in exported]


def test_fallbacks_are_part_of_an_export_and_of_a_run(tmp_path, monkeypatch):
    font, dls = installed("Noto Sans Tamil"), loaders(["மனித"] * 2, errors="raise")
    learn = rendered_learner(dls, tiny(dls))
    learn.export(tmp_path / "model.pkl")
    monkeypatch.setattr("fastbunch.rendered.renderer.fallbacks._best_font", lambda *_: None)  # A machine without fonts
    assert load_learner(tmp_path / "model.pkl").reconstruct("மனித") == learn.reconstruct("மனித")
    assert font.name in differences(data_facts(dls), data_facts(loaders(["மனித"] * 2)))


def test_the_commands_for_pixels_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("\n\n".join(documents(8)))
    assert main(["train", "rendered", "notes.txt", "--epochs", "1", "--preset", "pixel", "--width", "128"]) == 0
    assert main(["predict", "runs/rendered/model.pkl", "notes.txt"]) == 0 and Path("notes.png").stat().st_size
    assert main(["evaluate", "runs/rendered/model.pkl", "notes.txt"]) == 0


@pytest.mark.parametrize(
    ("name", "preset", "millions"),
    [
        ("llama-380m", "screenshot-llama", 308),
        ("sheared-llama-1.3b", "screenshot-llama", 1214),
        ("ptp", "ptp", 253),
        ("pixel", "pixel", 111),
    ],
)
def test_the_published_sizes(name, preset, millions):
    dls = loaders(preset=preset, width=None)
    with torch.device("meta"):
        model = rendered_learner(dls, name).model
    assert sum(each.numel() for each in model.parameters()) == pytest.approx(millions * 1e6, rel=0.01)
    with pytest.raises(ValueError, match="cannot train on"):
        rendered_learner(dls, "llama-380m" if name == "ptp" else "ptp")


def test_any_module_that_returns_logits_trains():
    class Bigram(torch.nn.Embedding):
        def forward(self, patches, attention, patch_mask, decoder_ids):
            return super().forward(decoder_ids)

    dls = loaders()
    learn = rendered_learner(dls, Bigram(300, 300))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    assert math.isfinite(learn.final_record[1]) and learn.reconstruct("the cat").text


def test_pix2struct_takes_the_adapters_patches():
    from transformers import Pix2StructConfig, Pix2StructForConditionalGeneration

    batch = loaders(height=32).one_batch()
    theirs = original_layout(batch, pad_id=-100)
    assert theirs.pop("patch_mask").dtype == torch.int8
    for standardise in False, True:
        expected = flatten_patches(images(batch)[0][..., None].repeat(3, 2), standardise=standardise)
        assert torch.allclose(
            original_layout(batch, standardise=standardise)["flattened_patches"][0], expected, atol=1e-5
        )
    sizes = {"hidden_size": 16, "d_kv": 8, "d_ff": 16}
    config = Pix2StructConfig(
        text_config={**sizes, "vocab_size": 300, "num_layers": 1, "num_heads": 2},
        vision_config={**sizes, "num_hidden_layers": 1, "num_attention_heads": 2},
    )
    assert Pix2StructForConditionalGeneration(config)(**theirs).loss.isfinite()


@pytest.mark.parametrize(
    "flags", [["--mode", "causal", "--font", "DejaVu Serif, DejaVu Sans Mono"], ["--mode", "text", "--valid-pct", "0"]]
)
def test_the_commands_in_the_other_modes(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("\n\n".join(documents(8)))
    assert (
        main(["train", "rendered", "notes.txt", "--epochs", "1", "--length", "24", "--width", "128", "--trim", *flags])
        == 0
    )
    assert main(["predict", "runs/rendered/model.pkl", "notes.txt"]) == 0 and Path("notes.png").stat().st_size
    assert main(["train", "rendered", "notes.txt", "--text-mask", "0.5", *flags]) == 1
    assert "Masks need mode" in capsys.readouterr().err


@pytest.mark.cuda
def test_the_adapter_and_mixed_precision_on_a_gpu(learn):
    batch = learn.dls.one_batch()
    on_gpu = [part.cuda() for part in batch]
    assert all(
        torch.allclose(part.cpu(), original_layout(batch)[name]) for name, part in original_layout(on_gpu).items()
    )
    with torch.autocast("cuda", torch.bfloat16):
        assert learn.loss_func(learn.model.cuda()(*on_gpu[:-1]), on_gpu[-1]).dtype == torch.float32
