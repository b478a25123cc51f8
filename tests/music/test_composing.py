import json
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from torch import nn
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel

from fastbunch.cli import main
from fastbunch.music import (
    MusicDataBunch,
    MusicItem,
    MusicTransformer,
    ScoreItem,
    TokenizeScore,
    demo_scores,
    music_learner,
)
from fastbunch.music.composing.grammar import Grammar, Place
from fastbunch.music.composing.predictors import ModelPredictor
from music.making import item
from music.test_learner import Fixed, generate
from music.tokenizers_used import BAND, OTHERS, made, other, played

# A waltz at 60 bpm, played a little off the grid, whose last chord is still held.
WALTZ = ScoreItem(
    np.array([[3, 470, 72, 81, 0], [485, 460, 74, 66, 0], [958, 1900, 76, 90, 0], [962, 1440, 48, 50, 1]], np.int32),
    np.array([[73, 0], [32, 0]], np.int32),
    500,
    tempos=np.array([[0, 1_000_000]], np.int32),
    metres=np.array([[0, 3, 4]], np.int32),
    names=("Flute", "Bass"),
)


LIKED = ("PAD", "BOS", "MASK", "NoteOff", "DrumOff")


class Noise(nn.Module):
    """Random logits that favour special tokens, two instruments and the ends of notes. Keeps its last input."""

    def __init__(self, vocab):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor([9.0 * name.startswith(LIKED) for name in vocab.itos]))
        self.bias.data[[vocab.stoi["Program_5"], vocab.stoi["Program_-1"]]] = 3
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, ids, positions):
        self.ids = ids[0].tolist()
        return (self.bias + torch.randn(len(self.bias), generator=self.generator)).expand(1, 1, -1)


def noisy(name):
    dls = MusicDataBunch.empty(tokenizer=other(name) if name in list(OTHERS) else name, bptt=10_000, device="cpu")
    return music_learner(dls, Noise(dls.vocab))


def loaders(**options):
    return MusicDataBunch.from_source(BAND, **{"tokenizer": "remi", "bs": 8, "bptt": 32, "device": "cpu", **options})


@pytest.mark.parametrize("name", ["remi", "tsd", "remi-full", "performance", *OTHERS])
def test_noise_gives_valid_midi_for_the_chosen_instruments(name, tmp_path):
    learn = noisy(name)
    piece = learn.generate(n_tokens=250, top_k=None, top_p=1, instruments=[5, "drums"], seed=0)
    assert len(piece) > 3 and {tuple(track) for track in piece.tracks.tolist()} <= {(5, 0), (0, 1)}
    assert played(ScoreItem.from_file(piece.to_midi(tmp_path / "a.mid"))) == played(piece)
    assert not any(
        name.startswith(("PAD", "BOS", "MASK")) for name in learn.dls.vocab.textify(learn.model.ids[1:]).split()
    )


@pytest.mark.parametrize("kind", ["REMI", "TSD"])
def test_miditok_finds_no_error_in_a_sample_and_the_grammar_none_in_real_ids(kind):
    learn, theirs = noisy(kind), made(kind)
    piece = learn.generate(n_tokens=400, top_k=None, top_p=1, seed=1)
    assert theirs.tokens_errors(learn.model.ids[1:]) == 0
    assert (
        len(piece) >= sum(name.startswith("Duration") for name in learn.dls.vocab.textify(learn.model.ids).split()) > 30
    )
    grammar, place = Grammar(learn.dls.vocab), Place(learn.dls.vocab.lexicon)
    for token in TokenizeScore(kind)(BAND[1].trim_to_beat(9)).tolist():
        assert grammar.allowed(place)[token]
        place.read(token)


@pytest.mark.parametrize("name", ["remi", "tsd", "remi-full", "performance", *OTHERS])
def test_the_prompt_comes_back_unharmed(name, tmp_path):
    piece = noisy(name).generate(WALTZ, n_tokens=200, top_k=None, top_p=1, instruments=[73, 32], seed=0)
    piece = ScoreItem.from_file(piece.to_midi(tmp_path / "a.mid"))
    assert (piece.tempos.tolist(), piece.metres.tolist(), piece.names) == ([[0, 10**6]], [[0, 3, 4]], WALTZ.names)
    notes = (piece.notes / [*[piece.ticks_per_quarter / 500] * 2, 1, 1, 1]).tolist()
    assert len(piece) > len(WALTZ) and all(note in notes for note in WALTZ.notes.tolist())
    if name not in ("mmm", "Unigram"):  # MMM adds whole tracks
        next_position = 979 if name == "remi-full" else 1000  # Its grid is finer
        assert sum(note[0] < next_position for note in notes) == len(WALTZ)


def test_pertok_is_continued_though_it_has_no_table_of_types():
    timing = {"use_microtiming": True, "ticks_per_quarter": 480, "max_microtiming_shift": 0.125}
    theirs = made("PerTok", beat_res={(0, 4): 4}, num_microtiming_bins=30, use_tempos=False, **timing)
    piece = noisy(theirs).generate(WALTZ, n_tokens=120, top_k=None, top_p=1, seed=0)
    assert len(piece) > len(WALTZ) + 10 and set(played(WALTZ)) <= set(played(piece))


def test_a_continuation_follows_an_upbeat_at_once(tmp_path):
    (tmp_path / "a.abc").write_text("X:1\nM:4/4\nL:1/8\nK:C\nG|c8|c8|\n")
    learn, prompt = noisy("remi"), ScoreItem.from_file(tmp_path / "a.abc")
    learn.model.bias.data[learn.dls.vocab.numericalize("Bar_None Position_0 Program_5")] = torch.tensor([20.0, 30, 40])
    piece = learn.generate(prompt, n_tokens=7, seed=0)
    assert (piece.time / piece.ticks_per_quarter).tolist() == [0, 0.5, 4.5, 8.5]


def test_the_312_ids_keep_the_tempo_the_metre_and_the_last_chord(tmp_path):
    prompt = MusicItem.from_file(WALTZ.to_midi(tmp_path / "waltz.mid"))
    piece = generate(Fixed(n40=9, n41=9, xxsep=5, d4=0), tmp_path / "waltz.mid", n_tokens=30)
    assert piece.to_text().startswith(prompt.to_text() + " xxsep")
    back = ScoreItem.from_file(piece.to_midi(tmp_path / "more.mid"))
    assert (back.tempos.tolist(), back.metres.tolist()) == ([[0, 10**6]], [[0, 3, 4]])


def test_a_repeated_harmony_widens_top_p():
    """Staying has 0.8 of the probability, even when the temperature has risen."""
    piece = generate(Fixed(xxsep=20, d4=0, n60=2.4, n62=0), item("n60 d4"), n_tokens=80, top_p=0.6)
    assert "n62" in piece.to_text()


def test_instruments_are_checked():
    for learn, instruments in [
        (noisy("remi"), [128]),
        (noisy("remi"), []),
        (music_learner(MusicDataBunch.empty()), [0]),
    ]:
        with pytest.raises(ValueError, match="instruments"):
            learn.generate(instruments=instruments)


def gpt2(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 520, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, **options}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=1, eos_token_id=2, **sizes))


def test_a_model_of_transformers_is_fine_tuned_exported_and_composes(tmp_path):
    gpt2().save_pretrained(tmp_path / "gpt2")
    learn = music_learner(loaders(), tmp_path / "gpt2", path=tmp_path)
    before = learn.validate()[0]
    learn.fit(2, 0.02)
    assert learn.validate()[0] < 0.7 * before and learn.get_preds()[0].shape[-1] == 518
    assert isinstance(learn.model, GPT2LMHeadModel) and isinstance(learn.predict(WALTZ.trim_to_beat(1))[0], ScoreItem)
    learn.show_results()
    learn.export()
    assert load_learner(tmp_path / "export.pkl").generate(BAND[0], seed=0) == learn.generate(BAND[0], seed=0) != BAND[0]
    for model, message in [(gpt2(vocab_size=100), "resize_token_embeddings"), (gpt2(n_positions=8), "bptt")]:
        with pytest.raises(ValueError, match=message):
            music_learner(learn.dls, model)


class LooksBothWays(nn.Embedding):
    def forward(self, ids, positions):
        return super().forward(ids) + super().forward(ids).mean(1, keepdim=True)


def hide_all(batch, vocab):
    ids, positions, _ = batch
    return torch.full_like(ids, vocab.stoi["MASK_None"]), positions, ids


def test_a_model_that_sees_its_targets_is_refused(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    for is_decoder in (False, True):
        BertForMaskedLM(BertConfig(vocab_size=518, is_decoder=is_decoder, **sizes)).save_pretrained(
            tmp_path / f"{is_decoder}"
        )
    for dls, model in [(loaders(), tmp_path / "False"), (loaders(dl_tfms=list), LooksBothWays(518, 518))]:
        with pytest.raises(ValueError, match="not causal"):
            music_learner(dls, model)
    music_learner(loaders(), tmp_path / "True")
    music_learner(loaders(dl_tfms=hide_all), tmp_path / "False")


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    learn = music_learner(loaders(), gpt2())
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(6, 0.02)
    learn.model.save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
    return folder


@pytest.mark.parametrize("method", ["fine_tune", "fit_one_cycle"])
def test_default_rates_improve_a_pretrained_model(pretrained, method):
    learn = music_learner(MusicDataBunch.from_source(demo_scores(24)[8:], tokenizer="remi", bs=8, bptt=32), pretrained)
    before = learn.validate()[0]
    getattr(learn, method)(1)
    assert learn.validate()[0] < before
    learn.freeze()
    assert {weight.ndim for weight in learn.model.parameters() if weight.requires_grad} == {1}


def test_a_model_of_transformers_keeps_its_keys_and_values():
    model, lengths, ids = gpt2().eval().requires_grad_(False), [], list(range(4, 44))
    hook = model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    predict = ModelPredictor(model, loaders().train)
    logits = {n: predict(ids[:n], ids[:n]) for n in range(30, 36)}
    hook.remove()
    assert lengths == [30, 1, 1, 16, 1, 1]
    for n, first in [(32, 0), (35, 17)]:
        assert np.allclose(logits[n], model(torch.tensor([ids[first:n]])).logits[0, -1], atol=1e-5)


def test_scores_train_on_a_device(sim):
    dls = loaders(device=sim)
    ids, positions, _ = dls.one_batch()
    model = MusicTransformer(dls.vocab, width=16, depth=1, memory=True).to(sim)
    model(ids, positions)
    model.carry_over(np.arange(8) % 2 == 0)
    assert model(ids, positions).shape == (8, 32, 518) and model.state.recent.device == sim


def test_a_roll_has_instruments_shades_drums_and_bars():
    piece = replace(BAND[0].trim_to_beat(8), metres=np.array([[0, 3, 4], [576, 2, 8]], np.int32))
    ax = piece.show(plt.figure().add_subplot())
    colours, heights = (
        ax.collections[0].get_facecolors(),
        np.array([box.vertices[0, 1] for box in ax.collections[0].get_paths()]),
    )
    assert len({(*colour[:3], track) for colour, track in zip(colours, piece.track, strict=True)}) == 4
    assert len({tuple(colour[:3]) for colour in colours}) == 4
    assert np.corrcoef(colours[:, 3], piece.velocity)[0, 1] > 0.99
    assert heights[piece.is_drum].max() < heights[~piece.is_drum].min() - 1
    assert ax.get_xticks()[:5].tolist() == [0, 3, 6, 7, 8]


def test_the_command_line_prepares_trains_scores_and_continues_a_band(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for piece in BAND:
        piece.to_midi(f"midi/{piece.source}.mid")
    assert main("prepare music midi --out ready --tokenizer remi".split()) == 0
    with monkeypatch.context() as patch:
        patch.setattr("fastbunch.music.tokenizing.streams._tokenized", None)
        MusicDataBunch.from_source("ready", tokenizer="remi").one_batch()
    assert main("train music ready --tokenizer remi --steps 4 --width 16 --depth 1 --bptt 32 --out run".split()) == 0
    assert len(ScoreItem.from_file("run/sample.mid").tracks) > 1
    capsys.readouterr()
    assert main("evaluate run/model.pkl midi/band000.mid --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["items"] == 1
    assert (
        main("predict run/model.pkl midi/band000.mid --n-tokens 40 --instruments 40 --tracks bass,drums".split()) == 0
    )
    more = ScoreItem.from_file("band000-continued.mid")
    assert more.select([0, 1]) == BAND[0].select([2, 3]) and more.tracks[2:].tolist() == [[40, 0]]
    assert main("train music midi --tokenizer remi --part melody".split()) == 1
