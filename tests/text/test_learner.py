import copy
import math
from dataclasses import replace

import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import load_learner
from safetensors.torch import save_file
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    AutoTokenizer,
    BertConfig,
    DistilBertConfig,
)

import simdevice
from fastbunch import DataError
from fastbunch.cli import main
from fastbunch.text import MaskedLM, MaskedLMConfig, MaskedTextDataBunch, commands, mlm_learner
from text.making import documents, loaders, tiny, tokenizer_of


@pytest.fixture
def learn():
    torch.manual_seed(0)
    return mlm_learner(loaders(), tiny())


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def test_the_configuration_describes_roberta_base():
    assert MaskedLMConfig().to_dict() == {
        **{"vocab_size": 50265, "start_token": 0, "end_token": 2, "mask_token": 50264, "pad_token": 1},
        **{"embedding_dimension": 768, "mlp_ratio": 4, "num_transformer_blocks": 12, "num_attention_heads": 12},
        **{"layer_norm_eps": 1e-6, "hidden_dropout_p": 0.1, "attention_dropout_p": 0.1, "masking_prob": 0.15},
        **{"context_length": 512, "max_position_embeddings": 512, "hf_model_name": "deepset/roberta-base-squad2"},
        **{"pretrained_backbone": "pretrained", "path_to_pretrained_weights": None},
    }


def test_each_field_takes_effect_and_ids_come_from_the_tokenizer(any_tokenizer):
    config = tiny(mlp_ratio=3, layer_norm_eps=1e-3, hidden_dropout_p=0.2, attention_dropout_p=0.3, masking_prob=1)
    learn = mlm_learner(loaders(tokenizer=any_tokenizer, block_size=64), config)
    network, projection = learn.model.network, learn.model.network.get_output_embeddings()
    made = network.config
    assert (made.hidden_size, made.intermediate_size, made.num_hidden_layers) == (16, 48, 1)
    assert (made.layer_norm_eps, made.hidden_dropout_prob, made.attention_probs_dropout_prob) == (1e-3, 0.2, 0.3)
    assert [made.bos_token_id, made.eos_token_id] == any_tokenizer.encode("")
    assert projection.weight is not network.get_input_embeddings().weight and len(projection.weight) == len(
        any_tokenizer
    )
    assert projection.weight.std().item() == pytest.approx(0.02, abs=0.003)

    ids, attention, labels = learn.dls.one_batch()
    assert (labels != -100).float().mean() > 0.8
    learn.loss_func(learn.model(ids, attention), labels).backward()
    gradient = network.get_input_embeddings().weight.grad
    assert gradient[made.eos_token_id].any() and not gradient[any_tokenizer.pad_token_id].any()
    assert all(each.grad is not None for each in learn.model.parameters() if each.requires_grad)


def test_bad_configurations_are_explained():
    dls = loaders(masking_prob=0.2)
    for model, reason in [
        (tiny(pretrained_backbone="pretrained"), "needs path_to_pretrained_weights"),
        (tiny(pretrained_backbone="pretrained", path_to_pretrained_weights="gone"), "gone: no such file"),
        (tiny(context_length=31), "reads 31 tokens at most"),
        (tiny(masking_prob=0.3), "0.3 in the configuration but 0.2"),
        (MaskedLM(tiny(vocab_size=10)), "knows 10 ids"),
        (MaskedLM(tiny(vocab_size=10)).encoder, "no masked-token head"),
        ("./nowhere", "Cannot load the model"),
    ]:
        with pytest.raises(ValueError, match=reason):
            mlm_learner(dls, model)
    with pytest.raises(ValueError, match="pretrained_backbone must be one of"):
        MaskedLMConfig(pretrained_backbone="huggingface")


@pytest.mark.parametrize("kind", ["ours", BertConfig, DistilBertConfig])
def test_the_head_sees_selected_positions_only_and_gives_transformers_loss(kind):
    dls, seen = loaders(), []
    sizes = {"vocab_size": len(dls.tokenizer), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    learn = mlm_learner(dls, tiny() if kind == "ours" else AutoModelForMaskedLM.from_config(kind(**sizes)))
    network, (ids, attention, labels) = learn.model.network, dls.valid.new(bs=99).one_batch()
    with network.get_output_embeddings().register_forward_hook(lambda _, __, out: seen.append(out.shape[:-1].numel())):
        loss, perplexity, accuracy = learn.validate()
    expected = network(input_ids=ids, attention_mask=attention, labels=labels)
    n_selected = (labels != -100).sum().item()
    assert n_selected <= sum(seen) <= n_selected + len(dls.valid) * dls.valid.bs < labels.numel() / 2
    assert (loss, math.log(perplexity)) == pytest.approx([expected.loss.item()] * 2, rel=1e-5)
    assert accuracy == pytest.approx((expected.logits.argmax(-1) == labels).sum().item() / n_selected)


def test_the_loss_is_finite_when_nothing_is_selected():
    class Scored(Callback):
        kept = []

        def after_loss(self):
            self.kept.append(((self.yb[0] != -100).sum().item(), self.loss.item()))

    dls = loaders(["the cat"] * 12, packed=False, bs=1, masking_prob=0, splitter=lambda _: (range(11), [11]))
    learn = mlm_learner(dls, tiny(), cbs=Scored())
    learn.fit(1)
    assert (0, 0.0) in Scored.kept and all(each.isfinite().all() for each in learn.model.parameters())


def test_any_module_will_do():
    class Bag(nn.Embedding):
        def forward(self, ids, attention):
            return super().forward(ids)

    learn = mlm_learner(loaders(), Bag(300, 300))
    before = learn.validate()[0]
    learn.fit(1, 0.1)
    assert learn.validate()[0] < before and len(learn.fill("the <mask>").guesses[0]) == 5


def test_a_saved_model_loads_in_transformers(learn, tmp_path):
    learn.fit(1)
    folder = learn.save_pretrained(tmp_path / "new" / "encoder")
    tokenizer, network = AutoTokenizer.from_pretrained(folder), AutoModelForMaskedLM.from_pretrained(folder)
    assert tokenizer.model_max_length == 64 < learn.dls.tokenizer.model_max_length
    assert network(**tokenizer("the cat " * 99, truncation=True, return_tensors="pt")).logits.shape[1] == 64
    assert tokenizer("the cat", "a <mask>").input_ids == learn.dls.tokenizer("the cat", "a <mask>").input_ids
    assert same_weights(AutoModel.from_pretrained(folder, add_pooling_layer=False), learn.model.encoder)
    chances = network(**tokenizer("the <mask>", return_tensors="pt")).logits[0, -2].softmax(-1)[5:]
    (guesses,) = learn.fill("the [MASK]", top_k=3).guesses
    assert [guess.probability for guess in guesses] == pytest.approx(chances.topk(3).values.tolist())
    assert guesses[0].token == tokenizer.decode(chances.argmax() + 5).strip()


def test_both_pretrained_backbones_take_the_encoder_of_a_qa_model(learn, tmp_path):
    AutoModelForQuestionAnswering.from_pretrained(learn.save_pretrained(tmp_path)).save_pretrained(tmp_path)
    local = tiny(pretrained_backbone="pretrained", path_to_pretrained_weights=tmp_path / "model.safetensors")
    for config in (local, MaskedLMConfig(pretrained_backbone="pretrained_huggingface", hf_model_name=str(tmp_path))):
        model = mlm_learner(learn.dls, config).model
        assert same_weights(model.encoder, learn.model.encoder) and not same_weights(model, learn.model)
    with pytest.raises(DataError, match=r"has shape \(.*16\), not \(.*32\)"):
        mlm_learner(learn.dls, replace(local, embedding_dimension=32))
    save_file({"bert.weight": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(DataError, match="other.safetensors: lacks"):
        mlm_learner(learn.dls, replace(local, path_to_pretrained_weights=tmp_path / "other.safetensors"))


def test_a_pretrained_model_needs_its_own_tokenizer_which_may_grow(learn, tmp_path):
    folder = learn.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="trained with another tokenizer"):
        mlm_learner(loaders(tokenizer=tokenizer_of("wordpiece")), folder)
    learn.dls.tokenizer.add_tokens(["meadows"])
    grown = mlm_learner(loaders(tokenizer=learn.dls.tokenizer), folder)
    grown.fit(1)
    saved = mlm_learner(grown.dls, grown.save_pretrained(tmp_path / "grown"))
    assert saved.validate()[0] == pytest.approx(grown.validate()[0])


def test_fill_reads_around_each_mask_of_a_long_text(learn):
    start, middle, end = "<mask> " + "the cat " * 30, " ".join(documents(30)), "a dog " * 30 + "<mask>."
    filled = learn.fill(f"{start}{middle} {end}")
    assert filled.guesses == learn.fill(start).guesses + learn.fill(end).guesses
    assert middle in filled.text and "<mask>" not in filled.text and learn.model.training
    with pytest.raises(ValueError, match="nothing to fill"):
        learn.fill("no gap")


def test_the_command_line_goes_on_from_its_own_encoder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("id,line\n" + "".join(f"1,{text}\n" for text in documents(30)))
    (tmp_path / "masked.txt").write_text("the <mask> sat\na <mask> and a <mask>")
    train = "train text a.csv --column line --epochs 1 --width 16 --depth 1 --whole-word --no-packed".split()
    train += ["--isolate", "--span-length", "2"]
    assert main(train) == main([*train, "--model", "runs/text/encoder", "--out", "again"]) == 0
    capsys.readouterr()
    assert main(["predict", "again/model.pkl", "masked.txt", "--top-k", "2"]) == 0
    assert [line.count("%") for line in capsys.readouterr().out.splitlines() if "%" in line] == [2, 2, 2]
    assert main(["predict", "again/model.pkl", "masked2.txt"]) == 1 and "no such file" in capsys.readouterr().err


def test_roberta_keeps_what_it_knows(published):
    name = "FacebookAI/roberta-base"
    learn = mlm_learner(loaders(tokenizer=published(name)), name)
    assert learn.fill("The capital of France is <mask>.").text == "The capital of France is Paris."


@pytest.mark.parametrize("kind", ["ours", DistilBertConfig])
def test_freezing_leaves_only_the_head_to_train(kind):
    dls = loaders()
    sizes = {"vocab_size": len(dls.tokenizer), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    learn = mlm_learner(dls, tiny() if kind == "ours" else AutoModelForMaskedLM.from_config(kind(**sizes)))
    before, trainable = copy.deepcopy(learn.model), [each.requires_grad for each in learn.model.parameters()]
    learn.freeze()
    learn.fit(1)
    assert same_weights(learn.model.encoder, before.encoder) and not same_weights(learn.model, before)
    learn.unfreeze()
    learn.fit(1)
    assert not same_weights(learn.model.encoder, before.encoder)
    assert [each.requires_grad for each in learn.model.parameters()] == trainable


def test_the_command_line_has_pythons_defaults_and_counts_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "_STEPS", 12)
    (tmp_path / "a.txt").write_text("\n\n".join(documents(30)))
    for out, flags in [("new", ["--width", "16", "--depth", "1"]), ("again", ["--model", "new/encoder"])]:
        assert main(["train", "text", "a.txt", "--out", out, *flags]) == 0
    assert [len((tmp_path / out / "metrics.csv").read_text().splitlines()) - 1 for out in ("new", "again")] == [12, 10]
    theirs, ours = load_learner("new/model.pkl").dls, MaskedTextDataBunch.from_source("a.txt")
    assert len({(each.bs, each.block_size, each.collator.block.vocab_size) for each in (theirs, ours)}) == 1


def test_a_step_does_not_wait_for_the_device(sim):
    learn = mlm_learner(loaders(device=sim), tiny())
    with learn.no_bar():  # It reads the loss twice a second
        learn.fit(1, cbs=(steps := simdevice.StepWaits()))
    assert steps.found == []


def test_labels_that_a_callback_changes_on_the_device_are_the_ones_scored(sim):
    class FirstRowOnly(Callback):
        def before_batch(self):
            self.yb[0][1:] = -100

    figures = [mlm_learner(loaders(device=each), seeded(), cbs=FirstRowOnly()).validate() for each in ("cpu", sim)]
    assert list(figures[1]) == pytest.approx(list(figures[0]), rel=1e-4)


def seeded():
    torch.manual_seed(0)
    return tiny()
