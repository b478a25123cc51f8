from itertools import takewhile

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.all import (
    CategoryBlock,
    ColReader,
    DataBlock,
    RegressionBlock,
    get_text_files,
    parent_label,
)
from fastai.interpret import Interpretation
from fastai.learner import Learner
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastbunch import DataError, DataWarning, mix
from fastbunch.language.vocabulary import vocabulary_of
from fastbunch.rendered import (
    Augment,
    Layout,
    Masking,
    Patches,
    RenderedTextBlock,
    RenderText,
    Tokens,
    original_layout,
    read_text,
    render_text,
)
from fastbunch.rendered.documents import token_ends
from fastbunch.rendered.masking import mask_tokens
from fastbunch.text import EntityF1, SplitText, TagsBlock
from helpers import quietly, same_batches
from rendered.making import MeanPatch, encode, images, installed, loaders, pages_of, scored, tokenizer
from text.making import documents

LONG, END = " ".join(documents(6)), 2
PARTS = [
    "the",
    " cat",
    " ",
    "  ",
    "\n",
    "\t",
    "unhappy",
    "m" * 30,
    "é",
    "猫",
    " שלום",
    " سلام",
    "12",
    ".",
    "(",
    "<mask>",
    "o\u0308",
]


def spelling_of(token):
    return vocabulary_of(tokenizer("bpe")).spelling(token)


def drawing_of(ids, masked, masking, layout):
    """The text for the tokens `ids` of the byte-level tokenizer, with U+110000 as None."""
    parts, is_masked = [], False
    for token, drawn_as_mask in zip(ids, masked, strict=False):
        spelling = spelling_of(token)
        is_masked = is_masked if spelling[0] & 0xC0 == 0x80 else drawn_as_mask
        if not (is_masked and masking.merge and parts[-1:] == [b"\0"]):
            parts.append(b"\0" if is_masked else spelling)
    text = b"".join(parts).decode().removeprefix(" ").replace("\n", layout.newline)
    return [0x110000 if char == "\0" else ord(char) for char in layout.prefix + text]


def renderer_of(dl):
    return dl.find(RenderText).drawer.fitter.renderer


def laid_out(renderer, codes):
    zero = np.zeros(1, np.int64)
    lines = renderer.begin(np.array([codes], np.int32), zero + len(codes), zero, zero)
    renderer.lay_out(lines, zero)
    return lines


@settings(max_examples=120)
@example(
    texts=["猫."],
    width=176,
    height=16,
    patches=Patches(end_marker=True),
    layout=Layout(newline="//", prefix="Go: "),
    masking=Masking(text=1, merge=False),
    length=9,
    as_arrays=False,
)
@given(
    texts=st.lists(
        st.lists(st.sampled_from(PARTS), max_size=25).map(lambda parts: "".join(parts) + "."), min_size=1, max_size=3
    ),
    width=st.integers(176, 300),
    height=st.integers(16, 50),
    patches=st.builds(Patches, width=st.sampled_from([5, 16, 24]), end_marker=st.booleans()),
    layout=st.builds(Layout, newline=st.sampled_from(["\n", "//", ""]), prefix=st.sampled_from(["", "Go: "])),
    masking=st.builds(Masking, text=st.sampled_from([0, 0.3, 1]), patches=st.floats(0, 1), merge=st.booleans()),
    length=st.integers(6, 60),
    as_arrays=st.booleans(),
)
def test_the_labels_are_exactly_the_tokens_drawn(texts, as_arrays, length, **options):
    """Each row is drawn again from its labels alone, and the rows together have every token once."""
    masking, patches = options["masking"], options["patches"]
    with quietly():
        source = [[0, *encode(text), 2, 1] for text in texts] if as_arrays else pd.Series(texts)
        dl = loaders(source, tokens=Tokens(length=length), bs=1000, fallback=False, **options).valid
        batch, (pages, keys) = dl.one_batch(), pages_of(dl)
    labels, renderer, zero = scored(batch[-1]), renderer_of(dl), np.zeros(1, np.int64)
    whole = [
        [0] * as_arrays + tokenizer("bpe").encode(text, add_special_tokens=False, split_special_tokens=True)
        for text in texts
    ]
    if as_arrays:  # There, the mask token is a special one
        assert sum(labels, []) == [each for text in texts for each in encode(text) if each != 4]
        if any("<mask>" in text for text in texts):
            return
    else:
        assert sum(labels, []) == sum(whole, [])
    for row, (ids, document, offset) in enumerate(zip(labels, *pages[:2], strict=True)):
        masked = mask_tokens(keys[[document]], zero + max(offset, as_arrays), len(ids), float(masking.text))[0]
        lines = laid_out(renderer, drawing_of(ids, masked, masking, options["layout"]))
        n_first = 1 + len([*takewhile(lambda token: spelling_of(token)[0] & 0xC0 == 0x80, ids[1:])])
        first = laid_out(renderer, drawing_of(ids[:n_first], masked, masking, options["layout"]))
        if first.consumed[0] < first.texts.lengths[0]:  # One character's masks are wider than the row, and are merged
            lines = laid_out(renderer, drawing_of(ids, masked, Masking(), options["layout"]))
        codes = lines.texts.codes
        expected, inked, _ = renderer.paint(lines)
        flat, n_inked = expected.reshape(-1, patches.height, patches.width), int(inked.sum())
        if patches.end_marker:
            flat[int(batch[1][row].sum()) - 1] = 0
        assert lines.consumed[0] == codes.shape[1] and np.array_equal(batch[0][row], expected[0]) and len(ids) <= length
        assert batch[2][row].sum() == n_inked - int(n_inked * (1 - masking.patches))
        assert not batch[2][row][~inked.ravel()].any() and batch[1][row][inked.ravel()].all()


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_a_long_document_continues_and_each_strip_shows_its_labels(kind):
    dls = loaders([LONG], tokenizer=tokenizer(kind), width=160, bs=1000)
    batch = dls.valid.one_batch()
    assert sum(scored(batch[-1]), []) == encode(LONG, kind) and len(batch[0]) > 10
    for image, labels in zip(images(batch), batch[-1], strict=True):
        text = dls.valid.spell(labels.numpy()).replace(" .", ".")
        assert np.array_equal(image, render_text(text, width=160, height=16).image)


def test_training_loses_no_token_whatever_the_masks_fonts_and_sizes():
    augment = Augment(fonts=["DejaVu Sans Mono"], sizes=[8, 10])
    dls = loaders([LONG * 3], masking=Masking(text=0.3), augment=augment, tokens=Tokens(length=12), shuffle=False, bs=7)
    epochs = [[row for batch in dls.train for row in scored(batch[-1])] for _ in range(2)]
    assert sum(epochs[0], []) == sum(epochs[1], []) == encode(LONG * 3) and epochs[0] != epochs[1]


def test_augmentation_uses_every_font_and_size_in_training_only():
    dls = loaders(["the cat"] * 64, augment=Augment(fonts=["DejaVu Serif"], sizes=[9]))
    styles = [(font, size) for font in (None, "DejaVu Serif") for size in (12, 9)]
    drawn = [
        render_text("the cat", width=128, height=16, font=font, font_size=size).image.tobytes() for font, size in styles
    ]
    assert [{each.tobytes() for each in images(dl.one_batch())} for dl in dls.loaders] == [set(drawn), {drawn[0]}]


def test_a_mask_is_drawn_as_its_name_and_merged_on_request():
    for merge, text in (True, "<mask>"), (False, "<mask>" * len(encode("the cat"))):
        batch = loaders(["the cat"], width=320, masking=Masking(text=1, merge=merge)).one_batch()
        assert np.array_equal(images(batch)[0], render_text(text, width=320, height=16).image)
    assert mask_tokens(np.arange(100, dtype=np.uint64), np.zeros(100, int), 400, 0.25).mean() == pytest.approx(
        0.25, abs=0.01
    )


@pytest.mark.parametrize("chance", [0, 1e-9])
def test_the_prefix_and_the_newline_are_drawn_but_are_not_labels(chance):
    batch = loaders(["the\r\ncat"], layout=Layout(prefix="Go: "), masking=Masking(text=chance)).one_batch()
    assert np.array_equal(images(batch)[0], render_text("Go: the//cat", width=128, height=16).image)
    assert scored(batch[-1]) == [encode("the\r\ncat")]


@pytest.mark.parametrize("dtype", [np.uint16, np.int64])
def test_padding_and_special_tokens_are_not_drawn(tmp_path, dtype):
    np.save(tmp_path / "rows.npy", np.array([[1, 0, *encode("the cat"), 2] + [1] * 300], dtype))
    assert same_batches(
        loaders(tmp_path / "rows.npy", masking=Masking(patches=0)).valid,
        loaders(["the cat"], masking=Masking(patches=0)).valid,
    )
    assert scored(loaders(tmp_path / "rows.npy", mode="text").one_batch()[-1])[0][-3:] == [*encode("the cat")[-2:], 2]


def test_a_row_that_starts_or_ends_inside_a_character():
    ids = encode("é") * 3
    batch = loaders(np.array([ids[1:-1]])).one_batch()
    assert np.array_equal(images(batch)[0], render_text("\ufffdé\ufffd", width=128, height=16).image)


def test_overflow():
    first = scored(loaders([LONG]).valid.one_batch()[-1])[0]
    assert scored(loaders([LONG], tokens=Tokens(overflow="drop")).one_batch()[-1]) == [first]
    batch = loaders([LONG], tokens=Tokens(overflow="label", length=50)).valid.one_batch()
    assert scored(batch[-1])[0] == encode(LONG)[:50] and sum(scored(batch[-1]), []) == encode(LONG)
    assert np.array_equal(images(batch)[0], images(loaders([LONG]).valid.one_batch())[0])


@pytest.mark.parametrize("preset", ["ptp", "screenshot-llama", "pixel"])
def test_a_preset_continues_text_and_the_rows_of_an_array(preset):
    for source in [LONG * 9], np.array([encode(LONG * 9)]):
        pages, _ = pages_of(loaders(source, preset=preset, width=512).valid)
        n_units = len(LONG * 9) if preset == "pixel" and isinstance(source, list) else len(encode(LONG * 9))
        assert len(pages.counts) > 1 and pages.counts.sum() == n_units


def test_overflow_none_continues_text_and_cuts_the_rows_of_an_array():
    sources = [LONG], np.array([encode(LONG)])
    rows = [len(loaders(source, tokens=Tokens(overflow=None)).valid.one_batch()[0]) for source in sources]
    assert rows[0] > 1 == rows[1]


@pytest.mark.parametrize("attend_blank", [False, True])
def test_the_end_marker_is_an_option_of_its_own_and_erases_nothing(attend_blank):
    batch = loaders(["the", "m" * 40], patches=Patches(end_marker=True, attend_blank=attend_blank)).valid.one_batch()
    assert batch[0][0, 0, 2].max() == 0 and batch[1][0].tolist() == [1] * 3 + [attend_blank] * 5
    full = render_text("m" * len(scored(batch[-1])[1]), width=112, height=16).image
    assert batch[0][1, 0, -1].max() == 0 and np.array_equal(images(batch)[1, :, :112], full)


def test_the_patch_size_is_honoured_and_leftover_pixels_are_not_drawn_on():
    batch = loaders([LONG], width=131, height=35, patches=Patches(height=8, width=4)).valid.one_batch()
    text = tokenizer("bpe").decode(scored(batch[-1])[0])
    assert batch[0].shape[1:] == (4, 32, 8, 4) and np.array_equal(
        images(batch)[0], render_text(text, width=128, height=32).image
    )


@pytest.mark.parametrize("mode", ["masked", "causal"])
def test_dithered_grey_and_standardised_images_keep_their_blanks(mode):
    plain, dithered = (
        loaders(["the cat"], mode=mode, patches=Patches(dither=each)).one_batch() for each in (False, True)
    )
    assert np.array_equal(
        images(dithered)[0], render_text("the cat", width=128, height=16).image.convert("1").convert("L")
    )
    grey, standardised = original_layout(dithered, channels=1), original_layout(plain, standardise=True)
    assert grey["flattened_patches"].shape[2] == 258 and grey["flattened_patches"][..., 2:].unique().tolist() == [0, 1]
    assert torch.equal(grey["attention_mask"], standardised["attention_mask"]) and not grey["attention_mask"].all()


def test_trimming_removes_only_blanks():
    whole, trimmed = (
        loaders(["the", "the cat sat"], width=512, patches=Patches(trim=each)).valid.one_batch()
        for each in (False, True)
    )
    assert trimmed[0].shape[2] == whole[1].sum(1).max() == 5
    assert same_batches([trimmed], [(whole[0][:, :, :5], whole[1][:, :5], whole[2][:, :5], *whole[3:])])


@pytest.mark.parametrize("drawn", [None, 3, 200])
def test_a_causal_row_goes_on_from_the_last_token_drawn(drawn):
    dls = loaders([LONG, "the"], mode="causal", tokens=Tokens(length=12 + 7, drawn=drawn), bs=1000)
    patches, ids, attention, labels = batch = dls.valid.one_batch()
    pages, expected = pages_of(dls.valid)[0], encode(LONG)
    assert (
        pages.counts[:-1].sum() == len(expected)
        and pages.n_drawn.max() <= (drawn or 99)
        and not attention[-1, 13:].any()
    )
    for row, (start, count) in enumerate(zip(pages.offsets[:-1], pages.n_drawn, strict=False)):
        text = tokenizer("bpe").decode(expected[start : start + count]).removeprefix(" ")
        assert np.array_equal(images(batch)[row], render_text(text, width=128, height=16).image)
        end = [END] * int(start + count + 7 >= len(expected))
        assert scored(labels)[row] == encode("\n") + expected[start + count : start + count + 7] + end
    assert torch.equal(labels[:, :-1][labels[:, :-1] >= 0], ids[:, 1:][labels[:, :-1] >= 0])


@pytest.mark.parametrize("trim", [False, True])
def test_context_counts_places_of_the_untrimmed_sequence(trim):
    tokens = Tokens(drawn=1, context=12 + 2)
    labels = loaders(["the cat sat on"], mode="causal", tokens=tokens, patches=Patches(trim=trim)).one_batch()[-1]
    assert scored(labels) == [[*encode("the cat sat on")[3:], END]]


def test_text_only_rows_have_every_token_once():
    ids, attention, labels = loaders([LONG, "the"], mode="text", tokens=Tokens(length=9)).valid.one_batch()
    assert sum(scored(labels), []) == [*encode(LONG), END, *encode("the"), END]
    assert ids.shape[1] == 9 and not ids[:, 0].any()


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
@pytest.mark.parametrize("mode", ["causal", "text"])
@pytest.mark.parametrize("room", [1, 2, 3, 50])
def test_each_document_teaches_one_end_token_after_its_last(mode, room, kind):
    length, end = room + (12 if mode == "causal" else 1), tokenizer(kind).sep_token_id
    dl = loaders(documents(9), mode=mode, tokens=Tokens(length=length), tokenizer=tokenizer(kind), bs=999).valid
    labels, owners = dl.one_batch()[-1], pages_of(dl)[0].documents
    is_last = np.append(owners[1:] != owners[:-1], True)
    assert [row[-1:] == [end] for row in scored(labels)] == is_last.tolist()
    assert (labels == end).sum() == 9 and labels.shape[1] <= length


def test_a_row_that_stops_short_of_the_end_teaches_none():
    options = {"mode": "text", "tokens": Tokens(length=9, overflow="drop")}
    assert scored(loaders([LONG, "the"], **options).valid.one_batch()[-1]) == [encode(LONG)[:8], [*encode("the"), END]]
    assert scored(loaders(["the"], mode="text", tokens=Tokens(end=False)).one_batch()[-1]) == [encode("the")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "causal", "tokens": Tokens(length=66)}, "would cut the 68 ids"),
        ({"mode": "text", "masking": Masking()}, "Masks need mode='masked'"),
        ({"mode": "causal", "patches": Patches(end_marker=True)}, "end_marker needs"),
        ({"tokens": Tokens(drawn=4)}, "drawn needs"),
        ({"mode": "text", "tokens": Tokens(length=4, context=4)}, "nothing to score"),
        ({"font_size": 1400 / 72}, "does not fit"),
        ({"augment": Augment(sizes=[20])}, "does not fit"),
        ({"height": 32, "patches": Patches(trim=True)}, "trim is for strips"),
        ({"width": 8}, "width must be"),
        ({"preset": "pixl"}, "preset must be"),
        ({"preset": "pixel", "masking": Masking(text=0.1)}, "no tokens to mask"),
        ({"font": "No Such Font"}, "No Such Font: no such font"),
    ],
)
def test_options_that_cannot_work_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        RenderedTextBlock(**options)


def test_unusable_data_is_explained():
    with pytest.raises(ValueError, match="leaves no room"):
        loaders(preset="ptp")
    with pytest.raises(DataError, match="#1: holds an id"):
        loaders(np.array([[9, 9], [9, 999]])).one_batch()
    with pytest.raises(ValueError, match="pass tokenizer="):
        loaders(np.array([[9, 9]]), tokenizer=None)


def test_faults_give_one_warning_of_each_kind_and_an_entry_for_each_item(tmp_path):
    (tmp_path / "notes.txt").write_text("fine\n\na 猫\n\nthe 猫\n\nẤ", "utf-8")
    dls = loaders(tmp_path, font_size=14, fallback=False)
    with pytest.warns(DataWarning) as caught:
        list(dls.valid), list(dls.train)
    assert sum(each.category is DataWarning for each in caught) == 2
    assert [(entry.source[-2:], "U+732B" in entry.reason) for entry in dls.report.repaired] == [
        ("#3", True),
        ("#5", True),
        ("#7", False),
    ]
    with pytest.raises(DataError, match="notes.txt#3: no font has a glyph"):
        loaders(tmp_path, errors="raise", fallback=False).valid.one_batch()


def test_a_token_without_room_is_reported_and_the_rest_goes_on():
    with pytest.warns(DataWarning, match="token 1 cannot be drawn"):
        batch = loaders(["i@i"], width=8, patches=Patches(width=8)).valid.one_batch()
    assert sum(scored(batch[-1]), []) == encode("ii")


def fits_and_predicts(dls, n_out):
    learn = Learner(dls, MeanPatch(256, n_out))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        learn.show_results(max_n=2)
        assert learn.predict("the cat")[2].shape == (n_out,)
        Interpretation.from_learner(learn).plot_top_losses(1)
    assert dls.tokenizer is None and dls.n_inp == 2 and len(dls.valid.get_idxs()) == len(dls.valid_ds)


@pytest.mark.parametrize("get_items", [get_text_files, read_text])
def test_as_the_input_of_a_category_block_from_a_folder(tmp_path, get_items):
    for number, text in enumerate(documents(10)):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (tmp_path / "ab"[number % 2] / f"{number}.txt").write_text(text)
    blocks = RenderedTextBlock(width=128, masking=Masking(text=1), tokens=Tokens(overflow="drop")), CategoryBlock
    dls = DataBlock(blocks, get_items=get_items, get_y=parent_label).dataloaders(tmp_path, bs=4, device="cpu")
    drawn = {render_text(text, width=128, height=16).image.tobytes() for text in documents(10)}
    assert {image.tobytes() for image in images(dls.one_batch())} <= drawn
    fits_and_predicts(dls, 2)


def test_as_the_input_of_a_regression_block_from_a_table():
    table = pd.DataFrame({"text": [*documents(9), ""], "score": range(10)})
    blocks = RenderedTextBlock(patches=Patches(trim=True)), RegressionBlock
    fits_and_predicts(
        DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("score")).dataloaders(table, bs=4, device="cpu"), 1
    )


def patches_with_ink(patches):
    return np.flatnonzero(patches.flatten(0, 1).flatten(1).min(1).values < 255).tolist()


def test_the_pixel_preset():
    dls = loaders(["an and sand", "bean\nan", LONG * 8], preset="pixel", width=None, tokenizer=None)
    patches, attention, hidden, labels = batch = dls.valid.one_batch()
    assert patches.shape[1:] == (1, 529, 16, 16) and dls.tokenizer is None and len(patches) > 3
    assert attention.sum(1)[:2].tolist() == [6, 4] and patches[0, 0, 5].max() == 0
    assert all(torch.equal(patches[0, 0, 0], patches[row, 0, place]) for row, place in [(0, 1), (1, 1), (1, 2)])
    assert hidden.sum(1).tolist() == [-(-(len(patches_with_ink(row)) - 1) // 4) for row in patches]
    assert scored(labels) == [row.nonzero()[:, 0].tolist() for row in hidden] and attention[2].sum() > 520
    assert original_layout(batch).keys() == {"flattened_patches", "attention_mask", "patch_mask"}
    assert pages_of(dls.valid)[0].counts[2:].sum() == len(LONG * 8)


def tagged(words, **options):
    sentence = SplitText(words, [f"B-{number}" for number in range(len(words))])
    dblock = DataBlock((RenderedTextBlock(**options), TagsBlock), splitter=lambda _: ([0], [0]))
    return dblock.dataloaders([sentence], bs=1, group_similar=False, device="cpu")


@pytest.mark.parametrize("height", [16, 48])
@pytest.mark.parametrize("spacing", ["continuous", "words", "bigrams"])
@pytest.mark.parametrize("text", ["a tagger reads these naïve words", "שלום עולם abc 12 סוף"])
def test_each_words_tag_stands_at_a_patch_of_its_own(text, spacing, height):
    words = text.split()
    dls = tagged(words, width=384 if height == 16 else 128, height=height, layout=Layout(spacing=spacing))
    patches, _, numbers, labels = dls.valid.one_batch()
    places = numbers[0].nonzero().flatten()
    assert dls.n_inp == 3 and labels[0].equal(torch.where(numbers[0] > 0, numbers[0] - 1, -100))
    assert len(places) == len(words) and set(places.tolist()) <= set(patches_with_ink(patches[0]))
    if height == 16:
        assert numbers[0, places].tolist() == ([1, 2, 3, 4, 5, 6] if text[0] == "a" else [5, 3, 4, 2, 1])
    assert dls.valid.decode_batch((patches, _, numbers, labels))[0][-1].tags == dls.vocab


def test_words_without_room_go_on_in_further_rows_and_a_stock_learner_tags_them():
    class Tagger(torch.nn.Linear):
        def forward(self, patches, attention, word_numbers):
            return super().forward(patches.flatten(1, 2).flatten(2) / 255)

    dls = tagged("a be sea deeeeeeeeeep e".split(), width=48)
    learn = Learner(dls, Tagger(256, 5), metrics=EntityF1())
    learn.fit(40, 0.02)
    labels = learn.get_preds()[1]
    assert len(labels) > 2 and labels[labels != -100].tolist() == [0, 1, 2, 3, 4] and learn.validate()[1] == 1
    assert learn.predict(["e", "a"])[0].tags == ["B-4", "B-0"]


def test_a_taggers_strip_is_as_wide_as_its_sentences_and_an_unseen_word_is_reported():
    assert len(tagged(["word"] * 60).valid) == 1
    with pytest.warns(DataWarning, match="word 1 takes no room"):
        tagged(["", "a"], width=64).valid.one_batch()


def test_threads_give_the_same_batches_and_keep_their_words():
    texts = [f"{text} שלום ({number}) سلام" for number, text in enumerate(documents(40))]
    options = {"masking": Masking(text=0.2), "augment": Augment(sizes=[10]), "bs": 4}
    one, three = (loaders(texts, num_threads=n, **options).train for n in (1, 3))
    assert same_batches(one, three) and same_batches(one, three)
    assert 0 < len(renderer_of(three)._shapers.spare) <= 3


def test_a_long_document_is_tokenised_in_pieces_without_a_seam(monkeypatch):
    text = " ".join(["naïve 猫", *documents(20)] * 100)
    monkeypatch.setattr("fastbunch.rendered.documents._BLOCK", 50_001)
    pairs, _, lengths = token_ends(read_text(["the", text, "cat"]), tokenizer("bpe"))
    ids, ends = pairs[lengths[0] : -lengths[2]].T
    assert len(text) > 140_000 and ids.tolist() == encode(text) and pairs[-1, 1] == 3
    whole, spelt = np.append(ends[1:] >= 0, True), np.cumsum([len(spelling_of(each)) for each in ids.tolist()])
    assert np.array_equal(np.maximum(ends, ~ends)[whole], spelt[whole])


def test_a_mixture_has_its_shares_of_tokens():
    long, short = read_text([f"{'cat ' * 40}{n}" for n in range(60)]), read_text([f"the {n}" for n in range(300)])
    dl = loaders(mix([long, short], [0.5, 0.5]), bs=500).train
    rows = [row for batch in dl for row in scored(batch[-1])]
    share = sum(len(row) for row in rows if "the" in dl.spell(np.array(row))) / sum(map(len, rows))
    assert share == pytest.approx(0.5, abs=0.02)


def test_other_documents_get_fonts_of_their_own_and_change_none_of_training():
    tamil, thai, dls = installed("Noto Sans Tamil"), installed("Noto Sans Thai"), loaders(["மனித"], errors="raise")
    test = dls.test_dl(["ไทย"])
    assert np.array_equal(images(test.one_batch())[0], render_text("ไทย", width=128, height=16, font=thai).image)
    assert dls.train.fallbacks == (tamil,) and thai not in renderer_of(dls.train).fonts
    assert loaders(np.array([encode("ไทย")])).fallbacks == (thai,)


def test_a_mask_is_drawn_in_a_font_that_has_all_its_letters():
    options = {"masking": Masking(text=1), "errors": "raise"}
    batch = loaders(["cat"], font=installed("Noto Sans Devanagari"), **options).one_batch()
    assert np.array_equal(images(batch), images(loaders(["cat"], **options).one_batch()))
