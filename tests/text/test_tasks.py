"""`TokensBlock` and `text_learner`, against transformers' own tokenizers and models."""

import json
import math
import random
import re

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.all import CategoryBlock, ColReader, DataBlock, EndSplitter, MultiCategoryBlock, RegressionBlock
from fastai.learner import Learner, load_learner
from fasttransform import Transform
from tokenizers import Tokenizer, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForTokenClassification,
    AutoTokenizer,
    TrainingArguments,
)

import simdevice
from fastbunch import DataError, load_pretrained
from fastbunch.cli import main
from fastbunch.core.io.hub import quiet_transformers
from fastbunch.language.tokenizers import load_tokenizer
from fastbunch.text import (
    SplitText,
    TagsBlock,
    TeacherForcing,
    TensorTokens,
    TokenLoss,
    TokensBlock,
    TokensDataBunch,
    hf_trainer,
    mlm_learner,
    read_conll,
    read_text,
    text_learner,
)
from fastbunch.text.tasks.networks import small_network
from helpers import same_batches
from text.making import documents, loaders, tiny, tokenizer_of

TAG_OF = {"cat": "B-PET", "dog": "B-PET", "sat": "I-PET", "rabbits": "B-WILD"}
TASKS = {
    "category": (CategoryBlock, "kind"),
    "categories": (MultiCategoryBlock, "pets"),
    "number": (RegressionBlock, "size"),
    "numbers": (RegressionBlock, ["size", "size"]),
    "pair": (CategoryBlock, "kind"),
    "tags": (TagsBlock, "tags"),
    "second text": (TokensBlock, "second"),
    "T5": (TokensBlock, "second"),
    "causal second text": (TokensBlock, "second"),
    "next token": (None, None),
}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 2}


def table(n=24):
    frame = pd.DataFrame(
        {"text": documents(n), "second": [" ".join(text.split()[:3]) for text in documents(2 * n)[n:]]}
    )
    words = frame.text.str.split()
    return frame.assign(
        kind=["cat" if "cat" in each else "no cat" for each in words],
        pets=[["any", *sorted({"cat", "dog"}.intersection(each))] for each in words],
        size=words.str.len() / 10,
        tags=[[TAG_OF.get(word, "O") for word in each] for each in words],
    )


def declared(task, source=None, *, device="cpu", bs=4, item_tfms=None, **options):
    (target, column), block = TASKS[task], TokensBlock(**{"vocab_size": 300, **options})
    getters = {"get_x": ColReader(["text", "second"] if task == "pair" else "text"), "item_tfms": item_tfms}
    getters |= {"get_y": ColReader(column)} if target else {}
    dblock = DataBlock((block, target) if target else block, splitter=EndSplitter(0.25), **getters)
    return dblock.dataloaders(table() if source is None else source, bs=bs, device=device, group_similar=False)


def decoder(dls, kind="gpt2", **options):
    sizes = {} if kind == "gpt2" else {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model(kind, vocab_size=len(dls.tokenizer), **SIZES | sizes | options)
    return AutoModelForCausalLM.from_config(config)


def learner(task, **options):
    torch.manual_seed(0)
    dls = declared(task, **{"block_size": 16} | options if task == "next token" else options)
    network = decoder(dls) if task == "causal second text" else small_network(dls.train, width=16, depth=1)
    if task == "T5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
        network = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", vocab_size=300, pad_token_id=1, **sizes))
    learn = text_learner(dls, network)
    return learn.remove_cb(learn.progress)


def like_gpt2():
    """It has one special token, and adds none to a text."""
    backend = Tokenizer.from_str(tokenizer_of("bpe").backend_tokenizer.to_str())
    backend.post_processor = processors.ByteLevel()
    tokenizer = load_tokenizer(backend)
    tokenizer.pad_token = None
    return tokenizer


def unpadded(loader, *places):
    return [[row[at][row[1] == 1].tolist() for at in places] for batch in loader for row in zip(*batch, strict=True)]


@pytest.mark.parametrize("task", TASKS)
def test_a_task_trains_shows_exports_and_saves(task, tmp_path):
    learn = learner(task)
    before = learn.validate()
    learn.fit_one_cycle(2, 5e-3)
    figures = [list(learn.validate(dl=learn.dls.valid.new(bs=bs))) for bs in (1, 5)]
    assert figures[0][0] < before[0] and figures[1] == pytest.approx(figures[0], rel=1e-3, abs=1e-5)
    learn.dls.show_batch(max_n=2)
    learn.show_results(max_n=2)
    learn.export(tmp_path / "model.pkl")
    item = ("the cat", "a dog") if task == "pair" else "the cat sat"
    for loaded in load_learner(tmp_path / "model.pkl"), load_pretrained(learn.save_pretrained(tmp_path / "folder")):
        assert repr(loaded.predict(item)) == repr(learn.predict(item))
    assert list(text_learner(learn.dls, tmp_path / "folder").validate()) == pytest.approx(
        figures[0], rel=1e-3, abs=1e-5
    )


@pytest.mark.parametrize("task", TASKS)
def test_trainer_gives_the_learners_loss_and_trains(task, tmp_path):
    learn = learner(task)
    trainer = hf_trainer(learn.dls, learn.model, TrainingArguments(tmp_path, max_steps=4, learning_rate=0.01))
    with quiet_transformers():
        assert (before := trainer.evaluate()["eval_loss"]) == pytest.approx(learn.validate()[0], rel=1e-4)
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < before


@pytest.mark.parametrize("task", ["pair", "tags", "second text", "T5", "causal second text", "next token"])
def test_a_device_gives_the_same_figures_and_no_step_waits_for_it(task, sim):
    learn = learner(task, device=sim)
    if task not in ("pair", "tags"):
        assert learn.generate("the cat", max_new_tokens=2) == learner(task).generate("the cat", max_new_tokens=2)
    assert list(learn.validate()) == pytest.approx(list(learner(task).validate()), rel=1e-4)
    learn.fit(1, cbs=(steps := simdevice.StepWaits()))
    assert steps.found == []


@pytest.mark.parametrize("task", ["pair", "tags", "second text", "next token"])
def test_a_transform_of_the_tokens_that_changes_nothing_changes_nothing(task):
    class Copy(Transform):
        order = 6

        def encodes(self, ids: TensorTokens):
            return ids.clone()

    assert same_batches(declared(task, item_tfms=Copy()).valid, declared(task).valid)


def test_labels_stay_with_their_rows_in_every_epoch():
    dls, kinds = declared("category"), dict(zip(table().text, table().kind, strict=True))
    for _ in range(2):
        for ids, _, label in (row for batch in dls.train for row in zip(*batch, strict=True)):
            assert dls.vocab[int(label)] == kinds[dls.tokenizer.decode(ids, skip_special_tokens=True)]


@pytest.mark.parametrize("block_size", [9, 12, 33, 200])
@pytest.mark.filterwarnings("ignore:block_size")
def test_pairs_are_joined_and_cut_as_transformers_does(any_tokenizer, block_size):
    if any_tokenizer.bos_token is None:
        special = [(token, any_tokenizer.convert_tokens_to_ids(token)) for token in ("[CLS]", "[SEP]")]
        templates = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
        any_tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(*templates, special)
    elif "Unigram" in str(any_tokenizer.backend_tokenizer.model):
        any_tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(("</s>", 3), ("<s>", 2))
    frame = table().assign(second=documents(48)[24:])
    frame.loc[23, "second"] = frame.text[23]
    dls = declared("pair", frame, tokenizer=any_tokenizer, block_size=block_size)
    options = {"truncation": True, "max_length": block_size, "return_token_type_ids": True}
    theirs = any_tokenizer(list(frame.text), list(frame.second), **options)
    ids, segments = zip(*unpadded(dls.test_dl(frame), 0, 2), strict=True)
    assert list(ids) == theirs["input_ids"]
    assert any_tokenizer.bos_token or list(segments) == theirs["token_type_ids"]


def test_a_document_past_the_models_length_is_reported():
    frame = table()
    frame.loc[0, "text"] = "the cat " * 400
    dls = declared("category", frame)
    lost = len(dls.tokenizer.encode(frame.text[0])) - 512
    with pytest.warns(UserWarning, match=f"block_size=512 cuts 1 of 18 documents.*Tokens lost: {lost} of"):
        learn = text_learner(dls, small_network(dls.train, width=16, depth=1))
    with pytest.warns(UserWarning, match="cuts 1 of 1"):
        assert learn.predict(frame.text[0])[0] in dls.vocab
    with pytest.raises(ValueError, match="reads 512 tokens at most, but block_size is 600"):
        text_learner(declared("category", frame[1:], block_size=600), learn.model)


# Tags


def first_tokens(tokenizer, sentence, vocab):
    encoded = tokenizer(sentence.words, is_split_into_words=True)
    words = encoded.word_ids()
    pairs = zip(words, [None, *words], strict=False)
    return [
        encoded["input_ids"],
        [-100 if word in (None, last) else vocab.index(sentence.tags[word]) for word, last in pairs],
    ]


@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"]
)
def test_a_treebanks_labels_are_those_of_transformers_recipe(reference_data, name):
    items = read_conll(reference_data / "text" / "en_pud.conllu", n_workers=0)
    dls = DataBlock((TokensBlock(tokenizer=name), TagsBlock), splitter=EndSplitter(0.01)).dataloaders(items)
    theirs = AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    assert len(items) == 1000 and not items.report and len(dls.vocab) == 17
    assert unpadded(dls.test_dl(items), 0, 2) == [first_tokens(theirs, each, dls.vocab) for each in items]


@pytest.mark.parametrize("block_size", [3, 7, 20, None])
def test_every_word_is_scored_once_at_its_first_token(any_tokenizer, block_size):
    dls = declared("tags", tokenizer=any_tokenizer, block_size=block_size)
    space, frame = " " * ("ByteLevel" in str(any_tokenizer.backend_tokenizer.decoder)), table()[18:]
    expected = [
        (any_tokenizer.encode(space + word)[1], dls.vocab.index(tag))
        for row in frame.itertuples()
        for word, tag in zip(row.text.split(), row.tags, strict=True)
    ]
    rows = unpadded(dls.valid, 0, 2)
    assert [pair for ids, labels in rows for pair in zip(ids, labels, strict=True) if pair[1] != -100] == expected
    assert max(len(ids) for ids, _ in rows) <= (block_size or math.inf)


def test_predict_gives_a_tag_for_each_word_however_odd():
    learn = learner("tags", tokenizer=tokenizer_of("wordpiece"), block_size=8)
    words = ["the", "\u00ad", "", "New York", "cat-" * 20, "dog"] * 3
    tags, numbers, chances = learn.predict(words)
    assert tags == [learn.dls.vocab[number] for number in numbers] and chances.shape == (18, 4)
    assert learn.predict("the cat")[0] == learn.predict(("the", "cat"))[0] == learn.predict(["the", "cat"])[0]


def test_a_stock_learner_tags():
    learn = learner("tags")
    stock = Learner(learn.dls, learn.model)
    stock.fit(1)
    tagged = stock.predict(["unhappy", "rabbits", "sat"])[0]
    assert tagged == SplitText(["unhappy", "rabbits", "sat"], learn.predict("unhappy rabbits sat")[0])


def test_a_tag_that_training_lacks_counts_as_wrong_and_entities_cross_rows():
    class Oracle(torch.nn.Linear):
        """Tags by the token alone."""

        def forward(self, ids, attention):
            return torch.nn.functional.one_hot(tag_of_id[ids], 3).float()

    held_out = SplitText(["cat", "sat", "sat", "dog", "on"], ["B-PET", "I-PET", "I-PET", "B-NEW", "O"])
    items = [SplitText(["cat", "sat", "on"], ["B-PET", "I-PET", "O"]), held_out]
    dblock = DataBlock((TokensBlock(tokenizer=tokenizer_of("bpe"), block_size=3), TagsBlock), splitter=EndSplitter(0.5))
    dls = dblock.dataloaders(items, bs=2, group_similar=False, device="cpu")
    tag_of_id = torch.full((300,), 2)
    for word, number in {" cat": 0, " dog": 0, " sat": 1}.items():
        tag_of_id[dls.tokenizer.encode(word)[1]] = number
    loss, accuracy, f1 = text_learner(dls, Oracle(1, 1)).validate()
    assert math.isfinite(loss) and (accuracy, f1) == (pytest.approx(0.8), 0.5)


def test_tags_that_do_not_fit_are_refused_by_name():
    frame = table()
    frame.at[2, "tags"] = ["O"]
    with pytest.raises(DataError, match=f"{frame.text[2][:20]}.* words, but 1 tags"):
        declared("tags", frame)
    blocks = TokensBlock(vocab_size=300), TagsBlock(["O", "B-PET"])
    with pytest.raises(DataError, match="has the tag '(I-PET|B-WILD)'; list it"):
        DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("tags")).dataloaders(table(), bs=2).one_batch()


# Next tokens


@pytest.mark.parametrize("options", [{}, {"isolate": True}, {"packed": False}], ids=str)
@pytest.mark.parametrize("block_size", [1, 2, 7, 64])
@pytest.mark.parametrize("has_start", [False, True])
def test_each_token_and_each_end_is_predicted_once_from_the_one_before(has_start, block_size, options):
    tokenizer = tokenizer_of("bpe") if has_start else like_gpt2()
    dls = declared("next token", tokenizer=tokenizer, block_size=block_size + 2 * has_start, **options)
    texts = [[0 if has_start else 2, *tokenizer.encode(text, add_special_tokens=False), 2] for text in table().text]
    for loader, own in (dls.train.new(drop_last=False), texts[:18]), (dls.valid, texts[18:]):
        steps = [pair for row in unpadded(loader, 0, -1) for pair in zip(*row, strict=True) if pair[1] != -100]
        assert sorted(steps) == sorted(pair for ids in own for pair in zip(ids, ids[1:], strict=False))
    assert options or sum(len(ids) < dls.block_size for (ids,) in unpadded(dls.train.new(drop_last=False), 0)) <= 1


def test_a_token_array_keeps_its_rows_and_its_padding_is_not_scored():
    rows = np.array([[0, 7, 8, 9, 2], [0, 6, 2, 1, 1]] * 2)
    dblock = DataBlock(TokensBlock(tokenizer=tokenizer_of("bpe")), splitter=EndSplitter(0.5))
    ids, _, labels = dblock.dataloaders(list(rows), bs=2, group_similar=False).valid.one_batch()
    assert ids.tolist() == rows[:2, :-1].tolist() and labels.tolist() == [[7, 8, 9, 2], [6, 2, -100, -100]]


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"])
def test_an_isolated_document_scores_as_in_its_own_row(kind):
    dls = declared("next token", block_size=128, isolate=True)
    alone, network = declared("next token", block_size=128, packed=False), decoder(dls, kind, initializer_range=0.5)
    assert len(unpadded(dls.valid, 0)) < len(unpadded(alone.valid, 0))
    expected = text_learner(alone, network).validate()[0]
    for how in ("sdpa", "eager"):
        network.set_attn_implementation(how)
        assert text_learner(dls, network).validate()[0] == pytest.approx(expected, rel=1e-4)


def test_generate_is_transformers_own_and_a_seed_repeats_a_sample():
    dls = declared("next token", tokenizer=like_gpt2())
    torch.manual_seed(0)
    learn = text_learner(dls, decoder(dls, initializer_range=1.0, max_position_embeddings=128))
    prompt = torch.tensor([[2, *dls.tokenizer.encode("the cat")]])
    theirs = learn.model.network.eval().generate(prompt, max_new_tokens=5, pad_token_id=2)
    assert learn.generate("the cat", max_new_tokens=5) == dls.tokenizer.decode(theirs[0], skip_special_tokens=True)
    samples = [learn.generate(max_new_tokens=5, do_sample=True, temperature=5.0, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert learn.generate("the cat " * 200, max_new_tokens=2).startswith("the cat " * 200)


# Two texts


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_causal_model_is_scored_on_the_second_text_only(kind):
    dls = declared("second text", tokenizer=like_gpt2())
    learn, losses = text_learner(dls, network := decoder(dls, kind, initializer_range=0.5)), []
    for row in table()[18:].itertuples():
        first, second = dls.tokenizer.encode(row.text), [*dls.tokenizer.encode(row.second), 2]
        loss = network.eval()(torch.tensor([first + second]), labels=torch.tensor([[-100] * len(first) + second])).loss
        losses += [loss.item()] * len(second)
    assert learn.validate()[0] == pytest.approx(np.mean(losses), rel=1e-4)
    with pytest.raises(ValueError, match="reads 64 tokens, but .* and its second text need"):
        text_learner(dls, decoder(dls, kind, max_position_embeddings=64))


@pytest.mark.parametrize("task", ["second text", "causal second text"])
def test_a_stock_learner_learns_to_write_and_to_stop(task):
    rng = random.Random(0)
    first = [rng.choice(["the cat", "a dog sat"]) for _ in range(64)]
    frame = pd.DataFrame({"text": first, "second": [" purrs" if "cat" in text else " barks" for text in first]})
    torch.manual_seed(0)
    dls = declared(task, frame, bs=8)
    learn = text_learner(
        dls, decoder(dls, hidden_size=32) if "causal" in task else small_network(dls.train, width=32, depth=1)
    )
    with pytest.raises(ValueError, match="TeacherForcing"):
        Learner(dls, learn.model, loss_func=TokenLoss()).fit(1)
    stock = Learner(dls, learn.model, loss_func=TokenLoss(), cbs=TeacherForcing())
    stock.fit_one_cycle(16, 0.01)
    assert learn.generate(["the cat", "a dog sat"]) == [" purrs", " barks"]
    assert stock.predict("the cat")[0].text == " purrs"


# Models


@pytest.mark.parametrize("task", ["category", "tags", "next token"])
@pytest.mark.parametrize("as_folder", [False, True])
def test_a_masked_encoder_goes_on_to_a_task(task, as_folder, tmp_path):
    masked = mlm_learner(loaders(), tiny(num_transformer_blocks=2, context_length=200))
    dls = declared(task, tokenizer=masked.dls.tokenizer)
    learn = text_learner(dls, masked.save_pretrained(tmp_path) if as_folder else masked.model)
    assert learn.model.network.get_input_embeddings().weight.equal(masked.model.network.get_input_embeddings().weight)
    groups = learn.model.parameter_groups()
    assert len(groups) == 3 and sum(map(len, groups)) == len(list(learn.model.parameters()))
    if task == "next token":  # It must not see what it is to predict
        logits = learn.model.eval()(torch.tensor([[0, 7, 8], [0, 7, 9]]), torch.ones(2, 3))
        assert torch.allclose(logits[0, :2], logits[1, :2], atol=1e-6)
    if as_folder:
        with pytest.raises(ValueError, match="trained with another tokenizer"):
            text_learner(declared(task, tokenizer=tokenizer_of("wordpiece")), tmp_path)


def test_a_trained_head_keeps_its_meaning_under_another_order_of_labels(tmp_path):
    learn = learner("tags")
    with quiet_transformers():
        learn.model.network.save_pretrained(tmp_path)
        assert list(AutoModelForTokenClassification.from_pretrained(tmp_path).config.label2id) == learn.dls.vocab
    blocks = TokensBlock(tokenizer=learn.dls.tokenizer), TagsBlock(learn.dls.vocab[::-1])
    dls = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("tags")).dataloaders(table(), bs=4)
    assert torch.allclose(text_learner(dls, tmp_path).predict("a cat sat")[2].flip(1), learn.predict("a cat sat")[2])


def test_a_decoder_without_a_pad_token_classifies():
    dls = declared("pair", tokenizer=like_gpt2())
    learn = text_learner(dls, decoder(dls, initializer_range=0.5))
    assert learn.validate(dl=dls.valid.new(bs=1))[0] == pytest.approx(learn.validate()[0], rel=1e-4)


def test_other_blocks_are_refused():
    with pytest.raises(ValueError, match="text_learner needs one TokensBlock"):
        text_learner(loaders())
    with pytest.raises(ValueError, match="have only 'cat'"):
        text_learner(declared("category", table().assign(kind="cat")))
    with pytest.raises(ValueError, match="isolate=True"):
        declared("tags", isolate=True)
    with pytest.raises(DataError, match="are pairs of texts, and this is not one"):
        learner("pair").predict("the cat")


@pytest.mark.parametrize(
    ("flags", "inputs", "metric", "pattern"),
    [
        ("classify --target kind", ["the cat"], "accuracy", r"(no )?cat \d+\.\d%"),
        ("classify --target kind --pair second", ["the cat", "a dog"], "accuracy", r"(no )?cat \d+\.\d%"),
        ("multilabel --target pets", ["the cat"], "f1", r"(any)? ?(cat)? ?(dog)?"),
        ("regress --target size", ["the cat"], "correlation", r"[-\d.e]+"),
        ("tag --target marks", ["the cat"], "entity_f1", r"the/\S+ cat/\S+"),
        ("causal --block-size 16", ["the cat", "--max-new-tokens", "3"], "perplexity", r"(?s)the cat.*"),
        ("seq2seq --target second", ["the cat"], "loss", r"(?s).*"),
    ],
)
def test_the_command_line_trains_evaluates_and_predicts(flags, inputs, metric, pattern, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = table().rename(columns={"tags": "marks"})
    frame.assign(tokens=frame.text.str.split()).to_json("data.jsonl", orient="records", lines=True)
    small = "--width 16 --depth 1 --vocab-size 280 --bs 4 --epochs 1 --out run".split()
    assert main(["train", "text", "data.jsonl", *small, "--task", *flags.split()]) == 0
    assert (tmp_path / "run" / "sample.png").exists() and capsys.readouterr()
    assert main(["evaluate", "run/model", "data.jsonl", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["items"] == 24 and math.isfinite(figures[metric])
    assert main(["predict", "run/model.pkl", *inputs]) == 0
    assert re.fullmatch(pattern, capsys.readouterr().out.removesuffix("\n"))


def test_the_command_line_starts_from_a_folder_and_refuses_idle_flags(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dls = declared("next token")
    decoder(dls).save_pretrained("model"), dls.tokenizer.save_pretrained("model")
    table().to_json("data.jsonl", orient="records", lines=True)
    command = ["train", "text", "data.jsonl", "--model", "model", "--task", "classify", "--bs", "8"]
    assert main([*command, "--target", "kind"]) == 0
    assert len((tmp_path / "runs" / "text" / "metrics.csv").read_text().splitlines()) == 1 + 3
    assert main([*command, "--whole-word"]) == 1 and "--whole-word is for --task masked" in capsys.readouterr().err
    assert main(command) == 1 and "has no column 'label'" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["tag", "causal"])
def test_a_streamed_set_trains_on_all_of_its_items(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for part in range(12):
        frame = table(30 * (part + 1))[30 * part :]
        frame.at[frame.index[0], "tags"] = [f"B-RARE{part}"] * len(frame.tags.iloc[0])
        frame.assign(tokens=frame.text.str.split()).to_json(f"data/train-{part}.jsonl", orient="records", lines=True)
    tokenizer_of("bpe").save_pretrained("tokenizer")
    flags = ["--task", task, "--tokenizer", "tokenizer", "--shard-size", "8kB", "--valid-pct", "0"]
    assert main(["prepare", "text", "data", "--out", "set", *flags]) == 0
    read, target = (read_conll, {"target": TagsBlock}) if task == "tag" else (read_text, {})
    options = {"tokenizer": "tokenizer", "valid_pct": 0, "drop_last": False, **target}
    streamed, held = (TokensDataBunch.from_source(read(each, n_workers=0), **options) for each in ("set", "data"))
    assert read("set").stream is not None and (task != "tag" or streamed.vocab == held.vocab)
    labels = [torch.cat([each[each != -100] for *_, each in dls.train]).sort()[0] for dls in (streamed, held)]
    assert labels[0].equal(labels[1]) and (task == "tag" or len(streamed.train) == len(list(streamed.train)))
