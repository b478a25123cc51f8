import math

import numpy as np
import pytest
import torch
from fastai.data.transforms import EndSplitter
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastbunch import DataError
from fastbunch.cli import main
from fastbunch.music import MusicDataBunch, MusicItem, MusicTransformer, MusicVocab, music_learner, read_music
from music.making import body, item, pieces

ITEMS, VOCAB = read_music(pieces(12)), MusicVocab()


def loaders(**options):
    return MusicDataBunch.from_source(
        ITEMS, **{"bs": 3, "bptt": 16, "splitter": EndSplitter(0.5), "device": "cpu", **options}
    )


def scrambled(**options):
    """A model in which every weight matters; a new one has blocks that do nothing."""
    torch.manual_seed(0)
    model = MusicTransformer(width=32, **options)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.2)
    return model


class Fixed(nn.Module):
    """Gives the same logits whatever it reads."""

    def __init__(self, rest=-50.0, **logits):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([float(logits.get(token, rest)) for token in VOCAB.itos]))

    def forward(self, ids, positions):
        return self.logits.expand(*ids.shape, -1)


def generate(model, prompt=None, **options):
    return music_learner(loaders(), model).generate(prompt, **{"seed": 0, **options})


def test_a_token_cannot_see_later_ones():
    ids, positions, _ = loaders().one_batch()
    changed = ids.clone()
    changed[:, 9:] = 70
    before, after = scrambled(context=6)(ids, positions), scrambled(context=6)(changed, positions + (changed != ids))
    assert torch.equal(before[:, :9], after[:, :9]) and not torch.allclose(before[:, 9:], after[:, 9:])


def test_beats_and_bars_are_embedded():
    model, (ids, positions, _) = scrambled(), loaders().one_batch()
    same = [torch.allclose(model(ids, positions), model(ids, positions + later)) for later in (1, 32, 32 * 1024)]
    assert same == [False, False, True]


@pytest.mark.parametrize("val_bs", [1, 2, 6])
def test_with_memory_validation_equals_reading_each_piece_whole(val_bs):
    learn = music_learner(loaders(val_bs=val_bs), scrambled(context=24, memory=True))
    reference, items = scrambled(context=24), learn.dls.valid_ds.items
    logits = torch.cat(
        [reference(piece.to_tensor()[None], torch.tensor(piece.positions)[None])[0, :-1] for piece in items]
    )
    targets = torch.cat([piece.to_tensor()[1:] for piece in items])
    loss = nn.functional.cross_entropy(logits, targets).item()
    expected = [loss, math.exp(loss), (logits.argmax(1) == targets).float().mean().item()]
    assert list(learn.validate()) == pytest.approx(expected, rel=1e-4)
    assert learn.model.state is None


def test_memory_is_kept_within_an_epoch_and_reset_between_them():
    learn, remembered = music_learner(loaders(), scrambled(memory=True)), []
    learn.model.register_forward_pre_hook(
        lambda model, _: remembered.append(model.state is not None) if model.training else None
    )
    learn.fit(2)
    assert remembered == ([False] + [True] * (len(learn.dls.train) - 1)) * 2 and learn.model.state is None


def test_the_cache_reads_each_token_once_and_changes_nothing():
    class Uncached(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = scrambled(context=20)

        def forward(self, ids, positions):
            return self.inner(ids, positions)

    model, lengths = scrambled(context=20), []
    model.body.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    cached, uncached = (
        music_learner(loaders(bptt=500), each).generate(ITEMS[0], n_tokens=40, seed=3) for each in (model, Uncached())
    )
    assert cached == uncached and lengths[0] == len(ITEMS[0]) and set(lengths[1:]) == {1}


@given(st.integers(0, 1000), st.integers(0, 60), st.sampled_from([0, 1, 100]), st.sampled_from([None, 1, 30]))
def test_every_sample_decodes_and_survives_midi(tmp_path, seed, n_tokens, temperature, top_k):
    logits = dict(zip(VOCAB.itos, np.random.default_rng(seed).normal(size=312), strict=True))
    model = Fixed(**logits | {"xxmask": 9, "xxpad": 9, "d0": 9, "n127": 9, "xxsep": 3, "d160": 2})
    options = {"pitch_temperature": temperature, "duration_temperature": temperature, "top_k": top_k, "top_p": 1}
    piece = generate(model, n_tokens=n_tokens, seed=seed, **options)
    assert len(piece) <= 2 + n_tokens and MusicItem.from_file(piece.to_midi(tmp_path / "a.mid")) == piece


def test_the_seed_decides_the_piece():
    learn = music_learner(loaders(), scrambled(dropout=0.5))
    assert learn.generate(seed=1) == learn.generate(seed=1) != learn.generate(seed=2)
    assert learn.generate() != learn.generate() and learn.model.training


def choices(**options):
    """The pitches and the durations that appear in a long sample."""
    model = Fixed(n60=3, n59=2.5, n58=2, xxsep=3.1, d1=3, d2=2.5, d3=2)
    prompt = item("n60 d1 xxsep d1")
    tokens = set(generate(model, prompt, **{"n_tokens": 400, "top_p": 1, "top_k": None, **options}).to_text().split())
    return sorted(token for token in tokens if token[0] == "n"), sorted(token for token in tokens if token[0] == "d")


def test_temperatures_top_k_and_top_p():
    assert choices(duration_temperature=0) == (["n58", "n59", "n60"], ["d1"])
    assert choices(pitch_temperature=0) == (["n60"], ["d1", "d2", "d3"])
    assert choices(top_k=2) == (["n59", "n60"], ["d1", "d2"])
    assert choices(top_p=0.1) == (["n60"], ["d1"])


def test_a_rut_raises_the_temperature():
    """At the set temperature the best duration has 0.73 of the probability, and so is the only candidate."""
    piece = generate(Fixed(n60=0, xxsep=9, d1=1, d2=0), n_tokens=300, top_p=0.7)
    tokens = piece.to_text().split()
    assert "d2" in tokens and "d2" not in tokens[:8]


def test_the_model_may_end_the_piece_only_after_four_new_bars():
    piece = generate(Fixed(xxbos=20, xxsep=10, n60=0, d4=0), ITEMS[0], n_tokens=500)
    assert piece.positions[-1] - ITEMS[0].positions[-1] == 64


def test_near_the_budget_a_piece_stops_at_a_phrase():
    piece = generate(Fixed(xxsep=10, n60=0, d4=0), item("n60 d4"), n_tokens=140)
    assert piece.positions[-1] + 4 == 8 * 16


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        (item("n64 d4 xxeos"), "n64 d4 xxsep"),
        (item("n64 d4").pad_to(9), "n64 d4 xxsep"),
        (item("n64 d4 xxsep d7"), "n64 d4 xxsep d7 n60"),
        (item("n64"), "n64 d4 xxsep"),
        (MusicItem.from_text("n64 d4"), "n64 d4 xxsep"),
        (np.array([[64, 4]]), "n64 d4 xxsep"),
    ],
)
def test_prompts(prompt, start):
    assert body(generate(Fixed(xxsep=10, n60=0, d4=0), prompt, n_tokens=12)).startswith(start)


def test_what_cannot_be_generated_is_explained():
    with pytest.raises(DataError, match="the prompt: token 2 is masked"):
        generate(Fixed(), item("xxmask d4"))
    with pytest.raises(ValueError, match="diverged"):
        generate(Fixed(rest=math.nan))
    with pytest.raises(ValueError, match="backwards=False"):
        music_learner(loaders(backwards=True)).generate()
    with pytest.raises(ValueError, match="another vocabulary"):
        music_learner(loaders(vocab=MusicVocab(VOCAB.itos[::-1])), MusicTransformer())
    for options in ({"top_p": 0}, {"top_k": 0}, {"pitch_temperature": -1}, {"n_tokens": -1}):
        with pytest.raises(ValueError, match="must be"):
            generate(Fixed(), **options)


def test_without_positions():
    learn = music_learner(loaders(encode_position=False))
    learn.fit(1)
    assert len(learn.generate(seed=0).to_npenc())


def test_bfloat16():
    ids, positions, _ = loaders().one_batch()
    model = scrambled(context=8, memory=True)
    with torch.autocast("cpu", torch.bfloat16):
        low = model(ids, positions)
    model.reset()
    assert low.dtype == torch.bfloat16 and torch.allclose(low.float(), model(ids, positions), atol=0.1)


def test_predict_continues_each_file_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    music_learner(loaders(), Fixed(xxsep=10, n60=0, d4=0)).export("model.pkl")
    ITEMS[0].to_midi("intro.mid")
    for arguments in (["intro.mid", "--n-tokens", "8"], ["--n-tokens", "4", "intro.mid"], ["--out", "new"]):
        assert main(["predict", "model.pkl", *arguments]) == 0
    assert body(MusicItem.from_file("intro-continued.mid")) == body(ITEMS[0]) + " xxsep d4 n60 d4" * 2
    assert len(MusicItem.from_file("intro-continued-2.mid")) == len(ITEMS[0]) + 4
    assert MusicItem.from_file("intro.mid") == ITEMS[0] and len(MusicItem.from_file("new/composition.mid")) > 2
