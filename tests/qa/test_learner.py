import json
import socket

import pytest
import torch
import transformers
from fastai.learner import load_learner

from fastbunch.cli import main
from fastbunch.qa import QAModel, demo_items, hf_trainer, original_layout, qa_learner, read_qa
from fastbunch.qa import commands as commands_module
from fastbunch.text import MaskedTextDataBunch, mlm_learner
from qa.making import STORY, bunch, coqa, squad, tokenizer, write_json
from text.making import tiny

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def config(kind="roberta", **options):
    sizes = {"vocab_size": len(tokenizer()), "pad_token_id": 1, "max_position_embeddings": 66, **SIZES}
    return transformers.AutoConfig.for_model(kind, **sizes | options)


def fitted(learn, epochs=1):
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs)
    return learn


def test_a_new_model_learns_spans_abstaining_yes_and_no():
    torch.manual_seed(0)
    items = [item for item in demo_items() if item.question.startswith(("When", "Can"))]
    learn = fitted(qa_learner(bunch(items, tokenizer=None, max_length=80, bs=16, valid_pct=0.2)), 5)
    assert learn.final_record[2] > 90
    assert {answer.kind for answer in learn.answer_all()} == {"span", "yes", "no", "unknown"}


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "electra", "albert", "deberta-v2"])
def test_encoders_of_each_family_train_and_answer_as_in_transformers(kind):
    learn = fitted(qa_learner(bunch(coqa(), bs=3), config(kind)))
    batch = learn.dls.test_dl(read_qa(coqa())).one_batch()
    start, _, kinds = learn.model.eval()(*batch[:3])
    theirs = learn.model.network(**original_layout(batch))
    assert torch.allclose(start[batch[1] == 1], theirs.start_logits[batch[1] == 1], atol=1e-5)
    assert kinds.shape == (3, 4) and theirs.loss.isfinite() and not batch[1].all()
    learn.model.zero_grad()
    learn.loss_func(learn.model(*batch[:3]), *batch[3:]).backward()
    assert learn.model.uses_every_parameter and all(each.grad is not None for each in learn.model.parameters())


def test_segments_reach_only_models_that_have_them():
    dls = bunch(squad([0]), tokenizer=tokenizer("wordpiece"), bs=2)
    ids, attention, segments, *_ = dls.one_batch()
    for kind, n_types in [("bert", 2), ("roberta", 1)]:
        model = qa_learner(dls, config(kind, type_vocab_size=n_types)).model.eval()
        assert torch.equal(model(ids, attention, segments)[0], model(ids, attention, 0 * segments)[0]) == (n_types == 1)


@pytest.mark.parametrize("saved", [False, True])
def test_a_masked_language_model_keeps_its_encoder(saved, tmp_path):
    source = transformers.AutoModelForMaskedLM.from_config(config())
    source.save_pretrained(tmp_path)
    weights = qa_learner(bunch(squad([0])), tmp_path if saved else source).model.network.base_model.state_dict()
    assert all(torch.equal(weights[name], value) for name, value in source.base_model.state_dict().items())


def test_an_encoder_from_mlm_learner_is_fine_tuned(tmp_path):
    texts = [item.passage for item in read_qa(squad(range(12)))]
    masked = fitted(mlm_learner(MaskedTextDataBunch.from_source(texts, bs=4, block_size=32, device="cpu"), tiny()))
    folder = masked.save_pretrained(tmp_path / "encoder")
    learn = qa_learner(bunch(squad(range(6)), tokenizer=folder, max_length=32, stride=8, valid_pct=0.3), folder)
    ours, theirs = (each.model.network.base_model.state_dict() for each in (learn, masked))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert learn.dls.tokenizer.get_vocab() == masked.dls.tokenizer.get_vocab()
    before = learn.validate()[0]
    assert fitted(learn, 2).final_record[1] < before


def test_default_rates_improve_a_pretrained_model(tmp_path):
    torch.manual_seed(0)
    items = [item for item in demo_items() if item.question.startswith("When")]
    options = {"max_length": 80, "bs": 16, "valid_pct": 0.2}
    folder = fitted(qa_learner(bunch(items, tokenizer=None, **options))).save_pretrained(tmp_path)
    for method in ("fine_tune", "fit_one_cycle"):
        learn = qa_learner(bunch(items, tokenizer=folder, **options), folder)
        with learn.no_bar(), learn.no_logging():
            before = learn.validate()[0]
            getattr(learn, method)(1)
        assert learn.final_record[1] < before


def test_an_export_does_not_name_the_folder_of_its_model(tmp_path):
    folder = qa_learner(bunch(coqa())).save_pretrained(tmp_path / "private" / "model")
    qa_learner(bunch(coqa(), tokenizer=folder), folder).export(tmp_path / "model.pkl")
    assert str(folder).encode() not in (tmp_path / "model.pkl").read_bytes()


def test_a_checkpoint_that_lacks_part_of_its_encoder_is_refused(tmp_path):
    transformers.AutoModel.from_config(config()).save_pretrained(tmp_path)
    config(num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lacks 16 .* such as roberta.encoder.layer.1"):
        QAModel(tmp_path)


def test_freezing_trains_only_the_heads():
    learn = qa_learner(bunch(coqa()), config())
    before = {name: value.clone() for name, value in learn.model.named_parameters()}
    learn.freeze()
    changed = {name for name, value in fitted(learn).model.named_parameters() if not torch.equal(value, before[name])}
    assert {"kind_head.weight", "network.qa_outputs.weight"} <= changed and not any(
        "attention.self" in name for name in changed
    )


def test_a_saved_folder_gives_the_same_answers(tmp_path):
    learn = fitted(qa_learner(bunch(coqa())))
    folder = learn.save_pretrained(tmp_path / "model")
    again = qa_learner(bunch(squad([0]), tokenizer=folder), folder)
    assert again.dls.tokenizer.model_max_length == 64 < learn.dls.tokenizer.model_max_length
    assert again.answer_all(coqa()) == learn.answer_all(coqa()) and again.model.kind_head is not None
    with pytest.raises(ValueError, match="another tokenizer"):
        qa_learner(bunch(squad([0]), tokenizer=tokenizer("wordpiece")), folder)


def test_a_model_that_cannot_work_is_refused(tmp_path):
    dls = bunch(coqa())
    for model, message in [
        (config(max_position_embeddings=64), "reads 62 tokens at most"),
        (config(vocab_size=99), "the model only 99"),
        (tmp_path / "robrta", "Cannot load the model.*robrta"),
    ]:
        with pytest.raises(ValueError, match=message):
            qa_learner(dls, model)
    with pytest.raises(ValueError, match="no questions to answer"):
        qa_learner(dls).answer_all()


def test_ids_may_be_int32():
    ids, attention, segments, *_ = bunch(coqa()).one_batch()
    model = QAModel(config()).eval()
    assert torch.equal(model(ids.int(), attention.int(), segments.int())[0], model(ids, attention, segments)[0])


def test_the_commands_work_without_a_network(tmp_path, monkeypatch, capsys):
    attempts = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    monkeypatch.setattr(commands_module, "demo_items", lambda: demo_items()[:60])
    assert main(["train", "qa", "--epochs", "1", "--width", "16"]) == 0
    data = str(write_json(tmp_path / "coqa.json", coqa()))
    assert (
        main(["train", "qa", data, "--epochs", "1", "--model", "runs/qa/pretrained", "--out", "tuned", "--lr", "0.001"])
        == 0
    )
    capsys.readouterr()

    (tmp_path / "story.txt").write_text(STORY, "utf-16")
    assert main(["predict", "tuned/model.pkl", "story.txt", "--question", "Who?", "--n-best", "2"]) == 0
    expected = load_learner("tuned/model.pkl").answer("Who?", STORY, n_best=2)
    assert [line.rpartition(" ")[2] for line in capsys.readouterr().out.splitlines()] == [
        f"{each.score:.2f}]" for each in expected
    ]

    assert main(["predict", "tuned/model.pkl", data, "--out", "."]) == 0
    assert "on 6 questions" in capsys.readouterr().out
    assert [each["turn_id"] for each in json.loads((tmp_path / "predictions.json").read_text())] == [1, 2, 3, 4, 5, 6]
    assert (
        main(["predict", "tuned/model.pkl", "gone.txt", "--question", "Who?"])
        == main(["predict", "tuned/model.pkl"])
        == 1
    )
    assert "gone.txt: no such file" in capsys.readouterr().err and not attempts


def test_transformers_trainer_learns_from_the_loaders(tmp_path):
    torch.manual_seed(0)
    dls, seen = bunch(squad(range(8)), tokenizer=tokenizer("wordpiece"), valid_pct=0.25), []
    args = transformers.TrainingArguments(tmp_path, num_train_epochs=3, learning_rate=0.01, save_strategy="no")
    trainer = hf_trainer(dls, QAModel(config("bert")), args)
    trainer.model.register_forward_pre_hook(lambda _, __, named: seen.append(named), with_kwargs=True)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.state.global_step == 3 * len(dls.train) and trainer.evaluate()["eval_loss"] < before
    assert torch.equal(seen[len(dls.valid)]["token_type_ids"], dls.one_batch()[2])
    assert len(trainer.predict(dls.test_dl(read_qa(coqa()))).predictions[0]) == 6
