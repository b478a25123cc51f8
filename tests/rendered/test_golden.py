"""Against the outputs of PTP's own processors, collator and span sampler."""

import json

import numpy as np
import pytest
import torch

from fastbunch.rendered import Patches, flatten_patches, original_layout
from fastbunch.rendered.batches import causal_rows, decoder_rows, finish_patches, image_ids
from fastbunch.rendered.documents import SpecialIds
from fastbunch.rendered.masking import hide_patches
from fastbunch.rendered.renderer.drawing import as_patches
from fastbunch.rendered.renderer.painting import Painted

LLAMA = SpecialIds(32000, 32001, 32002, row_break=13, start=1, pad=0, size=32003, end=2)


@pytest.fixture(scope="module")
def golden(reference_data):
    with np.load(reference_data / "rendered" / "patches.npz") as archive:
        return dict(archive)


@pytest.mark.parametrize(
    "case", "strip_text page_text rgb_noise rect_patch remainder gray standardised no_coords".split()
)
def test_the_processor_cases(golden, case):
    image, size = golden[f"{case}.image"], golden[f"{case}.patch_hw"].tolist()
    flat = flatten_patches(image, size, coordinates=case != "no_coords", standardise=case == "standardised")
    np.testing.assert_allclose(flat, golden[f"{case}.flattened_patches"], rtol=0, atol=1e-5 * (case == "standardised"))
    assert np.array_equal(flat.sum(1) != 0, golden[f"{case}.attention_mask"])
    assert np.array_equal(
        image_ids(image.shape[0] // size[0], image.shape[1] // size[1], LLAMA), golden[f"{case}.image_input_ids"]
    )


def finished(image, **options):
    patches = as_patches(image[None, :, :, 0], 16, 16).copy()
    return finish_patches(Painted(patches, patches.min((3, 4)) < 255, np.zeros((1, 2), int)), Patches(**options))


@pytest.mark.parametrize("case", ["collate_masked", "collate_ar", "collate_text"])
def test_the_collator_cases(golden, case):
    theirs = {name.partition(".")[2]: value for name, value in golden.items() if name.startswith(case)}
    tokens, image = theirs.pop("tokens")[None], theirs.pop("image", None)
    if case == "collate_masked":
        patches, attention, inked = finished(image, end_marker=True)
        batch = patches, attention, np.zeros_like(inked), *decoder_rows(tokens, LLAMA)
    elif case == "collate_ar":
        patches, attention, _ = finished(image)
        batch = patches, *causal_rows(tokens[:, 9:], attention.reshape(1, 2, 16), LLAMA, 0, 37, 256)
    else:
        batch = causal_rows(tokens[:, :11], None, LLAMA, 4, 1, 256)
    ours = original_layout([*map(torch.from_numpy, batch)], block_size=24)
    assert ours.keys() - {"patch_mask"} == theirs.keys()
    for name, expected in theirs.items():
        assert np.array_equal(ours[name][0], expected) and ours[name].numpy().dtype == expected.dtype, name


def spans(n, ratio, max_span=6, draws=1000):
    mask = hide_patches(np.ones((draws, n), bool), ratio, max_span, np.arange(draws, dtype=np.uint64) * np.uint64(7919))
    edges = np.flatnonzero(np.diff(np.pad(mask, [(0, 0), (1, 1)]).ravel()))
    return mask, edges[1::2] - edges[::2]


def test_span_lengths_follow_the_originals(reference_data):
    records = json.loads((reference_data / "rendered" / "span_mask_stats.json").read_text())
    reachable = [each for each in records if each["share_reaching_target"] == 1]
    for each in records:
        mask, lengths = spans(each["num_patches"], each["mask_ratio"])
        assert (mask.sum(1) == each["target"]).all()
        if each in reachable:
            theirs = np.array([each["span_length_counts"][str(length)] for length in range(1, 7)])
            np.testing.assert_allclose(np.bincount(lengths)[1:] / len(lengths), theirs / theirs.sum(), atol=0.015)
            eighths = [part.mean() for part in np.array_split(mask, 8, 1)]
            np.testing.assert_allclose(eighths, each["share_masked_by_eighth"], atol=0.03)
    assert len(reachable) == 5


@pytest.mark.parametrize("ratio", [0, 0.5, 0.75, 1])
@pytest.mark.parametrize("max_span", [0, 1, 3, 10])
def test_the_count_is_exact_for_any_ratio_and_span(ratio, max_span):
    assert (spans(100, ratio, max_span, 20)[0].sum(1) == 100 * ratio).all()
    assert not max_span or spans(500, 0.1, max_span, 50)[1].max() == max_span
