import math

import pytest
import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments

from fastbunch import mix
from fastbunch.text import hf_trainer, mlm_learner, read_text
from helpers import same_batches
from text.making import documents, loaders, tiny


def run(dls, folder, resume=None, **options):
    """The trainer after three epochs, and the ids and labels of each batch that it trained on."""
    torch.manual_seed(0)
    model, seen = mlm_learner(dls, tiny(hidden_dropout_p=0.1)).model, []
    args = TrainingArguments(folder, num_train_epochs=3, save_steps=5, learning_rate=0.01, disable_tqdm=True, **options)
    trainer = hf_trainer(dls, model, args)

    def note(network, _, named):
        seen.extend([(named["input_ids"], named.get("labels"))] * network.training)

    model.network.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(resume_from_checkpoint=resume)
    return trainer, seen


@pytest.mark.parametrize(("isolate", "accumulate"), [(False, 1), (True, 2)])
def test_the_trainer_gets_our_batches_and_resumes_to_the_same_weights(tmp_path, isolate, accumulate):
    dls, options = (
        loaders(isolate=isolate, seed=5),
        {"gradient_accumulation_steps": accumulate, "eval_strategy": "epoch"},
    )
    whole, seen = run(dls, tmp_path, **options)
    assert same_batches(seen, [(batch[0], batch[-1]) for _ in range(3) for batch in dls.train])
    resumed, rest = run(loaders(isolate=isolate, seed=5), tmp_path / "again", tmp_path / "checkpoint-5", **options)
    assert 0 < len(rest) < len(seen) and len(rest) % len(dls.train) and same_batches(rest, seen[-len(rest) :])
    assert all(a.equal(b) for a, b in zip(whole.model.parameters(), resumed.model.parameters(), strict=True))
    assert AutoTokenizer.from_pretrained(tmp_path / "checkpoint-5").model_max_length == 64
    assert whole.state.log_history[-1]["train_loss"] < math.log(300)  # A mean, however many batches a step has
    one_batch = dls.valid.new(bs=99)
    loss = mlm_learner(dls, whole.model).validate(dl=one_batch)[0]
    assert whole.evaluate(one_batch)["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_checkpoint_of_other_data_is_refused(tmp_path):
    run(loaders(), tmp_path)
    with pytest.raises(ValueError, match="another loader: the data set is"):
        run(loaders(documents(50), tokenizer=loaders().tokenizer), tmp_path / "again", tmp_path / "checkpoint-5")


def test_epochs_of_unequal_length_all_get_the_steps_of_the_first(tmp_path):
    dls = loaders(mix([read_text(documents(5)), read_text(documents(12)[5:])]), bs=1, valid_pct=0, block_size=8)
    batches, lengths = (
        hf_trainer(dls, mlm_learner(dls, tiny()).model, TrainingArguments(tmp_path)).get_train_dataloader(),
        set(),
    )
    for epoch in range(8):
        batches.set_epoch(epoch)
        lengths.add(len(list(dls.train)))
        assert len(list(batches)) == len(batches)
    assert min(lengths) < len(batches) < max(lengths)


def test_the_stock_trainer_is_told_what_to_do(tmp_path):
    dls = loaders()
    with pytest.raises(TypeError, match="use hf_trainer"):
        Trainer(mlm_learner(dls, tiny()).model.network, TrainingArguments(tmp_path), train_dataset=dls.train).train()
