from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForMaskedLM

from fastbunch.text import MaskedLM, mlm_learner, read_text
from fastbunch.text.isolation import _ENCODERS, best_fit
from simdevice import waits
from text.making import documents, loaders, tiny, unmasked


def network(kind, how="sdpa"):
    sizes = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 1}
    sizes |= {"intermediate_size": 16, "initializer_range": 0.3}
    if kind == "modernbert":
        sizes |= {"local_attention": 8, **{f"{name}_token_id": 2 for name in ("bos", "eos", "cls", "sep")}}
    torch.manual_seed(0)
    return AutoModelForMaskedLM.from_config(AutoConfig.for_model(kind, **sizes), attn_implementation=how)


def pieces_in(batch):
    """The row and the places of each document."""
    _, attention, positions, _ = batch
    for row, length in enumerate(attention.sum(1).tolist()):
        starts = (positions[row, :length] == 0).nonzero().flatten().tolist()
        yield from ((row, slice(*bounds)) for bounds in zip(starts, [*starts[1:], length], strict=True))


@pytest.mark.parametrize(
    ("kind", "how"), [*((kind, "sdpa") for kind in _ENCODERS), ("bert", "eager"), ("modernbert", "eager")]
)
def test_a_packed_document_gets_the_logits_of_its_own_row(bpe, kind, how):
    learn = mlm_learner(loaders(tokenizer=bpe, isolate=True, block_size=96), network(kind, how))
    batch, model = learn.dls.one_batch(), learn.model.eval()
    logits, pieces = model(*batch[:-1]), list(pieces_in(batch))
    assert len(pieces) > 2 * len(logits)
    for row, own in pieces:
        assert (logits[row, own] - model.network(batch[0][None, row, own]).logits[0]).abs().max() < 1e-5
    assert not torch.allclose(logits, model(*batch[:2]), atol=1e-2)
    selected = torch.tensor([[3, 100]])
    assert torch.allclose(model(*batch[:-1], selected=selected)[0], logits.flatten(0, 1)[selected[0]], atol=1e-5)
    learn.loss_func(logits, batch[-1]).backward()
    assert not model.uses_every_parameter or all(p.grad is not None for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("kind", ["roberta", "bert", "modernbert"])
def test_the_masks_are_built_on_the_device_without_waiting(kind, sim):
    ids, attention, positions, _ = (part.to(sim) for part in loaders(isolate=True).one_batch())
    model = MaskedLM(network(kind)).to(sim)
    with waits() as found:
        assert model(ids, attention, positions).shape == (*ids.shape, 300)
    assert found == []


def test_only_a_document_that_is_longer_than_a_row_is_cut(any_tokenizer):
    dls = loaders(documents(200), tokenizer=any_tokenizer, isolate=True, block_size=40, drop_last=False)
    start, end = any_tokenizer.encode("")
    for loader in dls.loaders:
        encoded = [any_tokenizer.encode(item.text)[1:-1] for item in loader.dataset.items]
        expected = [(start, *ids[at : at + 38], end) for ids in encoded for at in range(0, len(ids), 38)]
        found = [tuple(unmasked(batch)[row][own]) for batch in loader for row, own in pieces_in(batch)]
        assert Counter(found) == Counter(expected) and len(expected) > len(encoded)
    assert sorted(row for batch in dls.train for row in unmasked(batch)) != sorted(
        row for batch in dls.train for row in unmasked(batch)
    )


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_each_piece_goes_into_the_fullest_row_with_room(lengths):
    loads = []
    for length in sorted(lengths, reverse=True):
        load = max((load for load in loads if load + length <= 20), default=0)
        loads.remove(load) if load else None
        loads.append(load + length)
    slots, _, bounds = best_fit(np.array(lengths), 20, 0)
    assert sorted(np.add.reduceat(np.array(lengths)[slots], bounds[:-1])) == sorted(loads)


def test_real_paragraphs_leave_under_two_percent_of_padding(reference_data):
    items = read_text(reference_data / "text" / "alice29.txt")
    for block_size in (128, 512):
        dls = loaders(items, isolate=True, block_size=block_size, bs=999, valid_pct=0, vocab_size=1000)
        assert dls.one_batch()[1].float().mean() > 0.98


def test_validation_gives_the_figures_of_unpacked_rows_and_the_learner_works():
    torch.manual_seed(0)
    learn = mlm_learner(loaders(isolate=True, block_size=64))
    learn.fit(1)
    plain = mlm_learner(loaders(packed=False, block_size=64), learn.model)
    assert list(learn.validate()) == pytest.approx(list(plain.validate()), rel=1e-5)
    assert learn.fill("the <mask> sat").text == plain.fill("the <mask> sat").text
    assert torch.allclose(learn.predict("the cat sat")[2], plain.predict("the cat sat")[2], atol=1e-6)
    assert len(learn.get_preds()[0]) == len(learn.dls.valid.get_idxs())
    learn.show_results(max_n=1)


def test_rows_that_were_packed_elsewhere_are_cut_at_their_separators(bpe):
    rows = np.array([[0, 9, 2, 0, 8, 7, 2, 1, 1]] * 4)
    assert loaders(rows, tokenizer=bpe, isolate=True, valid_pct=0).one_batch()[2][0].tolist() == [
        0,
        1,
        2,
        0,
        1,
        2,
        3,
        0,
        0,
    ]


def test_a_model_that_would_ignore_the_masks_is_refused():
    with pytest.raises(ValueError, match="isolate=True works with .* of the type mpnet"):
        mlm_learner(loaders(isolate=True), network("mpnet", "eager"))
    assert mlm_learner(loaders(isolate=True), tiny()).dls.n_inp == 3
