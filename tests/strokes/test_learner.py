"""The loss, the network, writing and the commands."""

import copy
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import load_learner
from PIL import Image
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from fastbunch import DataError
from fastbunch.cli import main
from fastbunch.strokes import (
    OneHotText,
    StrokeDataBunch,
    StrokeItem,
    StrokeLSTM,
    demo_items,
    read_strokes,
    reject_strokes,
    stroke_learner,
)
from fastbunch.strokes.learner.placing import baseline, lines_in, stack_lines, words_in
from fastbunch.strokes.model.mixture import MixtureLoss, as_mixture, draw_point, point_losses
from fastbunch.strokes.readers.cursive import WORDS, cursive
from strokes.making import canvas, line, word, write_json, write_lines


def learner(source, model=None, **options):
    torch.manual_seed(0)
    dls = StrokeDataBunch.from_source(source, **{"bs": 8, "valid_pct": 0, "device": "cpu", **options})
    return stroke_learner(dls, model or StrokeLSTM(dls.vocab, width=16, pace=dls.pace))


@pytest.fixture
def learn():
    return learner([word("ab ba"), word("ba")])


def test_the_loss_is_the_mixtures_likelihood():
    torch.manual_seed(0)
    output, y = torch.randn(4, 5, 19).double(), torch.randn(4, 5, 3).double()
    y[..., 2] = y[..., 2] > 0
    pen, logits, means, log_stds, rho = as_mixture(output)
    sx, sy = log_stds.exp().unbind(-2)
    covariance = torch.stack([sx * sx, rho * sx * sy, rho * sx * sy, sy * sy], -1).unflatten(-1, (2, 2))
    moves = MixtureSameFamily(Categorical(logits=logits), MultivariateNormal(means.mT, covariance))
    expected = moves.log_prob(y[..., :2]) + torch.distributions.Bernoulli(logits=pen).log_prob(y[..., 2])
    torch.testing.assert_close(point_losses(output, y), -expected)


@pytest.mark.parametrize("extreme", [10.0, -10.0, 1e4, -1e4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_loss_stays_finite_and_keeps_its_gradient(extreme, dtype):
    output = torch.tensor([[[extreme, 0, 0, 0, extreme, extreme, extreme]]], dtype=dtype).float().requires_grad_()
    loss = MixtureLoss()(output.to(dtype), torch.tensor([[[10.0, -10, 0]]]), torch.ones(1, 1))
    loss.backward()
    assert loss.isfinite() and not output.grad.isnan().any() and output.grad[0, 0, 2] < 0


def test_draws_follow_the_mixture_and_the_bias():
    rng, output = np.random.default_rng(0), torch.tensor([0.0, 1, 0, 0, 50, 0, 0, 0, 0, 0, 0, 1, 0])
    free, neat = (np.array([draw_point(output, bias, rng) for _ in range(1500)]) for bias in (0, 1))
    assert [(each[:, 0] < 25).mean() for each in (free, neat)] == pytest.approx([0.731, 0.881], abs=0.03)
    assert np.corrcoef(free[free[:, 0] < 25, :2].T)[0, 1] == pytest.approx(np.tanh(1), abs=0.04)
    assert free[:, 2].mean() == pytest.approx(0.5, abs=0.04)


def test_a_step_runs_under_autocast(learn):
    x, c, c_mask, y, mask = learn.dls.one_batch()
    model = StrokeLSTM(learn.dls.vocab, depth=1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = learn.loss_func(model(x, c, c_mask), y, mask)
    loss.backward()
    assert loss.item() == pytest.approx(learn.loss_func(model(x, c, c_mask), y, mask).item(), rel=0.02)


def test_the_lstms_run_outside_autocast(learn):
    seen = []
    learn.model.layers[0].register_forward_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu", torch.bfloat16):
        output, _, state = learn.model.advance(*learn.dls.one_batch()[:3])
    assert seen == [False] and (output.dtype, state.layers[0][0].dtype) == (torch.bfloat16, torch.float32)


def test_text_travels_to_a_device_as_ids(sim):
    loader = learner([word("ab ba")], device=sim).dls.train
    planned = loader.batcher.plan(loader._next_pass())
    built = loader.batcher.batch(planned, loader.batcher.prepare(planned), 0)
    assert built[1].tolist() == [[1, 2, 0, 2, 1]] and loader.one_batch()[1].shape == (1, 5, 3)


def test_text_is_expanded_on_a_device_as_on_the_cpu(sim):
    ids, c_mask = torch.tensor([[2, 3, 0, 0], [1, 1, 2, 0]]), torch.tensor([[1.0, 1, 1, 0], [1, 1, 1, 1]])
    here, there = (OneHotText(3).encodes_tensors({"c": ids.to(to), "c_mask": c_mask.to(to)}) for to in ("cpu", sim))
    assert here["c"].tolist() == there["c"].tolist() and here["c"].sum(2).tolist() == [[1, 0, 1, 0], [1, 1, 1, 1]]


def test_gradients_are_clipped():
    class Norm(Callback):
        order = 99

        def before_step(self):
            self.size = torch.cat([weight.grad.ravel() for weight in self.model.parameters()]).norm()

    learn, watch = learner([word("ab")], std=0.01), Norm()
    with learn.no_bar():
        learn.fit(1, cbs=watch)
    assert watch.size == pytest.approx(1, abs=1e-3)


@pytest.fixture(scope="module")
def trained():
    """Knows two letters of three points each: u goes up and d goes down."""
    rng, moves = np.random.default_rng(0), {"u": (1, 2), "d": (1, -2)}

    def zigzag(text):
        offsets = np.repeat([moves[char] for char in text], 3, 0) + rng.normal(0, 0.1, (3 * len(text), 2))
        return StrokeItem(np.c_[offsets, np.arange(len(offsets)) == len(offsets) - 1], text)

    learn = learner([zigzag("".join(rng.choice(list(moves), rng.integers(2, 5)))) for _ in range(400)], valid_pct=0.1)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(3)
    return learn


def test_the_model_learns_to_follow_its_text(trained):
    with (learn := trained).no_bar(), learn.no_logging():
        wrong = [StrokeItem(item.offsets, item.text.translate({117: 100, 100: 117})) for item in learn.dls.valid.items]
        assert learn.final_record[1] + 1 < learn.validate(dl=learn.dls.test_dl(wrong))[0]
    for text in ("udud", "dduu"):
        assert "".join("du"[int(dy > 0)] for dy in learn.write(text, seed=0).offsets[1:12:3, 1]) == text


def test_words_end_where_their_text_does_also_after_an_export(trained, tmp_path):
    texts = ["".join(letters) for n in (2, 3, 4) for letters in product("ud", repeat=n)]
    inks = [trained.write(text, seed=0) for text in texts]
    assert [len(ink) for ink in inks] == [3 * len(text) for text in texts] and not trained.n_capped
    trained.export(tmp_path / "model.pkl")
    assert load_learner(tmp_path / "model.pkl").write(texts[-1], seed=0) == inks[-1]


def test_words_end_in_time_even_if_the_window_stalls(trained):
    stalled = stroke_learner(trained.dls, copy.deepcopy(trained.model))
    with torch.no_grad():
        stalled.model.window.head.bias[-stalled.model.sizes["n_windows"] :] = -30
    untrained = [len(stalled.write("udud", seed=seed)) for seed in range(5)]
    stalled.n_fits = 1  # Only a learner that has trained looks for the end
    assert min(untrained) >= 24 > 18 >= max(len(stalled.write("udud", seed=seed)) for seed in range(5))


def test_a_model_of_words_writes_sentences(trained):
    ink = trained.write("ud  dud\nudu du", seed=0)
    words = [part for each in lines_in(ink) for part in words_in(each)]
    assert ink.text == "ud  dud\nudu du" and [len(part) for part in words] == [6, 9, 9, 6]
    ud, dud, udu, du = np.split(np.concatenate(ink.to_strokes()), [6, 15, 24])
    assert dud[:, 0].min() > ud[:, 0].max() + 1 and du[:, 0].min() > udu[:, 0].max() + 1
    assert dud[:, 1].min() == pytest.approx(ud[:, 1].min(), abs=2.5) and udu[:, 1].max() < dud[:, 1].min()


def test_a_style_is_saved_and_primed_from_even_with_several_lines(learn, tmp_path):
    style, usual = word("ab ba"), learn.write("a\nb", prime=word("ab ba"), seed=0)
    page = StrokeItem.from_strokes(stack_lines([cursive("ba"), cursive("ab ba")]), "ba\nab ba")
    read_strokes([word("ba"), word("unspellable"), style]).save(tmp_path / "styles.npz")
    for prime in (style.save(tmp_path / "a.json"), page.save(tmp_path / "b.json"), tmp_path / "styles.npz", [style]):
        assert learn.write("a\nb", prime=prime, seed=0) == usual


def test_baselines_are_found_in_real_spelling():
    errors = [abs(baseline(cursive(text), text) + 9) for text in WORDS]  # The font's is at -9, and an x is 9 tall
    assert np.mean(np.array(errors) <= 1) > 0.97


def test_write_is_repeatable_and_each_option_counts(learn, tmp_path):
    usual = learn.write("ab", seed=0)
    assert usual == learn.write("ab", seed=0) and learn.model.training
    prime = write_json(tmp_path / "mine.json", canvas("ba"))
    for options in ({"seed": 1}, {"seed": None}, {"bias": 0}, {"prime": prime}):
        other = learn.write("ab", **{"seed": 0, **options})
        assert other != usual and other.text == "ab"


def test_another_model_is_primed_with_the_ink_and_its_text():
    class Spy(torch.nn.Linear):
        def forward(self, x, c, c_mask):
            seen.append((x, c))
            return super().forward(x)

    seen, prime = [], word("ba")
    learn = learner([word("ab ba")], Spy(3, 7), std=2)
    ink = learn.write("a", prime=prime, seed=0)
    x, c = seen[0]
    assert c.argmax(2).tolist() == [[2, 1, 0, 1]] and np.array_equal(x[0, 1:], prime.offsets / [2, 2, 1])
    assert len(ink) == len(seen) and seen[-1][0].shape[1] == len(prime) + len(ink)
    with pytest.raises(TypeError, match="needs a StrokeLSTM"):
        learn.show_attention(prime)


@pytest.mark.parametrize(("speed", "share"), [(-30, 2), (3, 0.5)])
def test_writing_ends_if_the_window_stalls_or_rushes_and_the_pen_never_lifts(learn, speed, share):
    with torch.no_grad():
        learn.model.window.head.bias[-learn.model.sizes["n_windows"] :] = speed
        learn.model.head.bias[0] = -99
    assert len(learn.write("abba", seed=0)) == pytest.approx(learn.dls.pace * (4 * share + 1), abs=2)


def test_write_refuses_what_it_cannot_do(learn):
    with pytest.raises(DataError, match="Cannot write 'abc': the vocabulary lacks 'c'"):
        learn.write("abc")
    with pytest.raises(DataError, match="mine: the vocabulary lacks 'z'"):
        learn.write("ab", prime=word("z", source="mine"))
    for name, value in [("text", " \n"), ("bias", -1), ("width", 0), ("seed", -1)]:
        with pytest.raises(ValueError, match=name):
            learn.write(**{"text": "ab", name: value})


def test_pictures(learn, tmp_path):
    item = StrokeItem.from_strokes([[(0, 0), (1, 9)], [(5, 5)]], "<\x0c&")
    title, stroke, dot = ElementTree.parse(item.to_svg(tmp_path / "a.svg")).getroot()
    heights = [float(pair.split(",")[1]) for pair in stroke.get("d").split()]
    assert title.text == "< &" and heights[0] > heights[1] and "L" in dot.get("d")
    assert np.asarray(Image.open(item.to_png(tmp_path / "a.png")).convert("L")).min() < 99
    item = word("ab ba")
    assert learn.show_attention(item).axes[1].images[0].get_array().shape == (5, len(item))


def test_fine_tuning_grows_the_model_without_changing_it(learn):
    tuned = learner([word("cab")], learn.model, vocab=learn.dls.vocab, std=learn.dls.std, grow_vocab=True)
    assert tuned.model.vocab == " abc" and learn.model.vocab == " ab"
    old, new = (each.get_preds(dl=each.dls.test_dl([word("ba")]))[0] for each in (learn, tuned))
    torch.testing.assert_close(old, new)
    with pytest.raises(ValueError, match="vocab=model.vocab"):
        learner([word("cab")], learn.model)


def test_the_worst_sample_is_found_seen_and_rejected(tmp_path):
    texts = ["ab", "ba", "abba", "bab", "aa"]
    write_lines(tmp_path, texts, [line(text) * ([1, 9, 9] if text == "bab" else 1) for text in texts])
    learn = learner(tmp_path, bs=2, valid_pct=0.2)
    worst, losses = learn.worst_items(9)
    assert len(worst) == 5 and worst[0].text == "bab"
    assert losses == pytest.approx(learn.get_preds(dl=learn.dls.test_dl(worst), with_loss=True)[2], rel=1e-4)
    assert reject_strokes(learn.show_worst(1), tmp_path) == ["iam:3"]
    assert "bab" not in [item.text for item in read_strokes(tmp_path)]


def test_the_built_in_data_is_repeatable_and_shaken():
    items = demo_items(200)
    assert list(items) == list(demo_items(200)) != list(demo_items(200, seed=1))
    assert len(set(items.column("keys")[0])) == 200 and len(set(items.writers)) == 40


def test_training_further_and_writing_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "lines", ["ab", "ba"])
    write_json(tmp_path / "mine" / "a.json", canvas("cab"))
    assert main("train strokes lines --epochs 1 --out first".split()) == 0
    assert main("train strokes mine --epochs 1 --out second --start-from first/model.pkl".split()) == 0
    first, second = (load_learner(f"{name}/model.pkl") for name in ("first", "second"))
    assert (second.dls.vocab, second.dls.std) == ("abc", first.dls.std)
    with pytest.raises(ValueError, match="pass items="):
        second.worst_items()
    assert main("predict second/model.pkl cab cab --png".split()) == 0
    assert Path("cab.png").exists() and Path("cab-2.png").exists()
    for command in ("predict second/model.pkl", "predict second/model.pkl z", "check strokes mine --review no.json"):
        capsys.readouterr()
        assert main(command.split()) == 1 and capsys.readouterr().err.count("fastbunch: error:") == 1
