import json
import pickle
import re
import string
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from bidi import get_display
from fontTools.colorLib.builder import buildCOLR, buildCPAL
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from fontTools.ttLib import newTable
from fontTools.ttLib.tables._k_e_r_n import KernTable_format_0
from hypothesis import given
from hypothesis import strategies as st

from fastbunch import DataError, DataWarning
from fastbunch.rendered import render_text
from fastbunch.rendered.renderer.directions import set_levels
from fastbunch.rendered.renderer.drawing import Renderer
from fastbunch.rendered.renderer.fonts import _installed, font_chain, installed_faces, load_font
from fastbunch.rendered.renderer.lines import reorder
from helpers import quietly
from rendered.fonts import variable_font
from rendered.making import by_pillow, cropped, images, installed, loaders
from text.making import documents

DEJAVU = load_font("DejaVu Sans")


def line(text, size=16, **options):
    return cropped(render_text(text, width=1600, height=48, line_height=48, font_size=size, **options).image)


def boxes(path, characters, *, colour=False, kerning=0):
    """A synthetic font in which each character is a box, 0.5 em wide on an advance of 1."""
    pen, builder = TTGlyphPen(None), FontBuilder(1000, isTTF=True)
    pen.moveTo((0, 0)), pen.lineTo((0, 500)), pen.lineTo((500, 500)), pen.lineTo((500, 0)), pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), **dict.fromkeys(["box", "layer"], pen.glyph())}
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "box"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Boxes", "styleName": "Regular"})
    if colour:
        builder.font["COLR"], builder.font["CPAL"] = buildCOLR({"box": [("layer", 0)]}), buildCPAL([[(1, 0, 0, 1)]])
    if kerning:
        builder.font["kern"], pairs = newTable("kern"), KernTable_format_0()
        pairs.coverage, pairs.kernTable = 1, {("box", "box"): kerning}
        builder.font["kern"].version, builder.font["kern"].kernTables = 0, [pairs]
    builder.save(path)
    return path


@pytest.mark.parametrize("size", [12, 1000 / 72, 23])
@pytest.mark.parametrize(
    "text", ["AVATAR office To. Way, “fjord”", "snake_case Élan ÿ", string.punctuation + string.digits]
)
def test_english_is_what_pillow_draws(text, size):
    assert np.array_equal(line(text, size), by_pillow(text, DEJAVU, size))


@pytest.mark.parametrize("text", ["السلام عليكم", "a (שלום 12) b", "שלום (world) 3.5%", "e\u0323\u0302 ø\u0301"])
def test_shaping_and_direction_are_what_pillow_draws(text):
    assert np.array_equal(line(text), by_pillow(text, DEJAVU, 16, ligatures=True))


FONTS = dict.fromkeys(["eng", "vie", "rus", "ell_monotonic"], "Noto Sans") | {
    "arb": "Noto Sans Arabic",
    "heb": "Noto Sans Hebrew",
    "hin": "Noto Sans Devanagari",
    "tam": "Noto Sans Tamil",
    "tha": "Noto Sans Thai",
    "amh": "Noto Sans Ethiopic",
    **dict.fromkeys(["cmn_hans", "jpn", "kor"], "Noto Sans CJK SC"),
}


def declaration(data, language):
    return json.loads((data / "rendered" / "udhr.json").read_text("utf-8"))[language]["text"]


@pytest.mark.parametrize("language", FONTS)
def test_the_declaration_in_every_language(reference_data, language):
    font = installed(FONTS[language])
    text = declaration(reference_data, language)
    assert render_text(text, width=1024, height=8000, line_height=28, font_size=14, font=font).text == text
    shaper = Renderer([font], [16], (1, 1, 16, 16)).shaper
    has = shaper.firsts[0].shaping.get_nominal_glyph  # Pillow has no fallback
    words = ["".join(char for char in word[:24] if has(ord(char))) for word in text.split()[:150]]
    pairs = [
        (line(word, font=font), by_pillow(word, font, 16, FONTS[language] != "Noto Sans")) for word in words if word
    ]
    assert np.mean([np.array_equal(*pair) for pair in pairs]) >= 0.95
    assert all(abs(ours.shape[1] - theirs.shape[1]) <= 1 for ours, theirs in pairs)


def test_the_digits_of_a_japanese_heading_are_japanese():
    font = installed("Noto Sans CJK SC")
    for text in "第10条", "第28条", "A10":
        assert np.array_equal(line(text, font=font), by_pillow(text, font, 16))


@pytest.mark.parametrize("is_named", [True, False], ids=["named", "found"])
@pytest.mark.parametrize("language", FONTS)
def test_the_defaults_keep_the_words_of_the_declaration_apart(reference_data, language, is_named):
    """In a strip, nothing is clipped or missing, and no two words look alike. Without spaces, letters count too."""
    font, text = installed(FONTS[language]), unicodedata.normalize("NFC", declaration(reference_data, language))
    text = "".join(char for char in text if unicodedata.category(char) != "Cf").replace("\u2010", "-")  # One shape
    words = {word[start : start + 20] for word in text.split() for start in range(0, len(word), 20)}
    words = sorted(words | set(re.findall("[\u3040-\ud7af]", text)))
    options = {"mode": "pixels", "width": 320, "bs": len(words), "errors": "raise"}
    pictures = images(loaders(words, font=font if is_named else None, **options).valid.one_batch())
    assert len({picture.tobytes() for picture in pictures}) == len(pictures) == len(words) > 100


def test_an_arabic_word_keeps_its_dots_unless_fitting_is_off():
    options = {"width": 64, "height": 16, "font": installed("Noto Sans Arabic")}
    assert render_text("في", **options).image != render_text("فى", **options).image
    with pytest.raises(DataError, match="ink were clipped"):
        render_text("في", **options, fit_fonts=False, errors="raise")


def test_a_tall_letter_shrinks_alone_and_on_its_baseline():
    plain, tall = (np.asarray(render_text(text, width=64, height=16, errors="raise").image) for text in ("x", "x Ẩ"))
    assert np.array_equal(plain[:, :9], tall[:, :9]) and tall[11, 9:].min() < 255 == tall[12:].min()


def test_a_fallback_draws_what_naming_it_would_and_is_announced(capsys):
    font = installed("Noto Sans Tamil")
    found, named = (render_text("மனிதப்", width=96, height=16, errors="raise", font=each) for each in (None, font))
    assert found == named
    assert loaders(["மனிதப்"]).fallbacks == (font,) and "'Noto Sans Tamil Regular'" in capsys.readouterr().err


def test_a_variable_font_is_regular_unless_a_style_is_named(tmp_path, monkeypatch, request):
    path = variable_font(tmp_path / "bars.ttf")
    assert line("l", 40, font=path).shape == (20, 16)
    monkeypatch.setattr("fastbunch.rendered.renderer.fonts.findSystemFonts", lambda: [str(path)])
    for known in installed_faces, _installed:
        known.cache_clear()
        request.addfinalizer(known.cache_clear)
    widths = [line("l", 40, font=name).shape[1] for name in ("Bars", "Bars Regular", "Bars Thin", "Bars Bold")]
    assert widths == [16, 16, 4, 28]
    assert line("l", 40, font=pickle.loads(pickle.dumps(load_font("Bars Bold")))).shape[1] == 28


REGIONAL = {"SC": "门关复骨直", "TC": "說話的骨直", "JP": "直接の関係と骨", "KR": "인권 骨直"}


def strip(text, region=None):
    font = region and installed(f"Noto Sans CJK {region}")
    return np.asarray(render_text(text, width=128, height=16, font=["DejaVu Sans", font] if font else None).image)


@pytest.mark.parametrize("region", REGIONAL)
def test_han_characters_get_the_forms_of_the_texts_region(region):
    text, other = REGIONAL[region], "JP" if region in ("SC", "TC") else "SC"
    assert np.array_equal(strip(text), strip(text, region)) and not np.array_equal(strip(text), strip(text, other))


def test_each_document_of_a_mixed_corpus_gets_its_own_forms():
    texts = [*REGIONAL.values(), "これは骨です", "骨"]  # The last suits several regions, and goes with the commonest
    expected = [strip(text, region) for text, region in zip(texts, [*REGIONAL, "JP", "JP"], strict=True)]
    dls = loaders(texts, mode="pixels")
    assert np.array_equal(images(dls.valid.one_batch()), expected)
    assert len(pickle.dumps(dls.fallbacks)) < 1.1 * len(dls.fallbacks[0].data)


def test_a_test_set_of_another_region_gets_its_forms_and_changes_no_others():
    test = loaders([REGIONAL["SC"]], mode="pixels").test_dl([REGIONAL["JP"], "骨"])
    assert np.array_equal(images(test.one_batch()), [strip(REGIONAL["JP"], "JP"), strip("骨", "SC")])


def test_an_urdu_word_is_not_torn_between_two_fonts():
    word = "\u06a9\u06d2\u0644\u06cc\u06d2"
    assert np.array_equal(line(word), line(word, font=installed("Noto Sans Arabic")))


@pytest.mark.parametrize(
    ("text", "drawn"), [("a\nb\r\nc", "a\nb\r\nc"), ("one\r\ntwo three", "one\r\ntwo "), ("mmmmm\nm", "mmmmm")]
)
def test_a_strip_shows_every_line_as_the_block_does(text, drawn):
    image, shown = render_text(text, width=64 - 2 * text.startswith("m"), height=16)
    assert shown == drawn and np.array_equal(cropped(image), cropped(images(loaders([drawn]).one_batch())[0]))


def test_the_renderer_needs_neither_fastai_nor_torch():
    """Its parent package does, so that is replaced by an empty one."""
    script = """if True:
        import sys, types, fastbunch
        parent = sys.modules["fastbunch.rendered"] = types.ModuleType("fastbunch.rendered")
        parent.__path__ = [fastbunch.__path__[0] + "/rendered"]
        from fastbunch.rendered.renderer.images import render_text
        assert render_text("a", width=16, height=16).image.getextrema()[0] < 128
        print(*sys.modules)"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"fastai", "fastcore", "torch"} & set(modules)
    assert all(name.startswith("fastbunch.rendered.renderer") for name in modules if "fastbunch.rendered." in name)


MIXED = st.text("abאבاب12٣ .,-+%!()[]\u0301\u2066\u2067\u2068\u2069\u202b\u202e\u202c\u200d", min_size=1, max_size=24)
SHAPER = Renderer(font_chain(None), [12], (1, 1, 16, 16)).shaper


@given(st.lists(MIXED, min_size=1, max_size=3))
def test_the_levels_give_the_order_of_the_whole_algorithm(texts):
    texts = [f"{text}." for text in texts]  # The library moves spaces at the end of a line, which are not drawn
    codes, zero = np.array([[*map(ord, text.ljust(25))] for text in texts], np.int32), np.zeros(len(texts), np.int64)
    batch = SHAPER.begin(codes, np.array([*map(len, texts)]), zero, zero)
    set_levels(batch, np.arange(len(texts)), SHAPER.traits)
    unmirrored = str.maketrans(")]", "([", "\u202b\u202e\u202c\u200d")
    for text, levels in zip(texts, batch.levels, strict=True):
        reorder(levels[: len(text)], order := np.empty(len(text), np.uint32))
        assert "".join(text[i] for i in order).translate(unmirrored) == get_display(text).translate(unmirrored)


def test_lines_break_before_words_and_at_every_kind_of_newline():
    expected = render_text("one two\nthree\nfour", width=64, height=48).image
    for text in "one two three\r\nfour", "one two   three\rfour", "one two\u200bthree\u2028four":
        assert render_text(text, width=64, height=48) == (expected, text)
    assert render_text("one two three", width=64, height=16).text == "one two "


def test_a_word_that_is_cut_is_reported_to_the_letter():
    image, drawn = render_text("m" * 50, width=64, height=32)
    assert drawn == "m" * 10 and image == render_text("mmmmm\nmmmmm", width=64, height=32).image


@pytest.mark.parametrize(
    ("text", "first"),
    [("猫猫猫猫猫", "猫猫猫"), ("猫猫猫。猫", "猫猫"), ("猫猫「猫", "猫猫"), ("กกเกก", "กก"), ("กกกาก", "กก")],
)
def test_breaks_inside_scripts_without_spaces(tmp_path, text, first):
    font = boxes(tmp_path / "boxes.ttf", "猫。「กเา")
    assert render_text(text, width=36, height=16, font=font).text == first


def test_tabs_line_up():
    first, second = (np.asarray(render_text(text, width=64, height=16).image) for text in ("i\tx", "ii\tx"))
    assert np.array_equal(first[:, 12:], second[:, 12:]) and first[:, 12:].min() < 128


def test_a_right_to_left_page_starts_at_the_right_and_a_strip_at_the_left():
    page, strip = (np.asarray(render_text("שלום", width=128, height=height).image) for height in (32, 16))
    assert page[:, :64].min() == strip[:, 64:].min() == 255 and np.array_equal(cropped(page), cropped(strip))


def test_the_underscore_is_low_and_accented_capitals_do_not_sink():
    def rows(char):
        return np.flatnonzero(np.asarray(render_text(char, width=16, height=16).image).min(1) < 255)

    assert rows("_").min() > rows("E").max() == rows("É").max()


def test_ink_left_of_the_first_letter_is_kept():
    assert np.array_equal(line("jJ", 32), by_pillow("jJ", DEJAVU, 32))


def test_fallback_and_missing_glyphs(tmp_path):
    with pytest.warns(DataWarning, match=r"no font has a glyph for '猫' \(U\+732B\)"):
        render_text("a 猫", fallback=False)
    font = boxes(tmp_path / "boxes.TTF", "猫")
    assert (
        np.array_equal(line("a", font=font), line("a"))
        and line("猫", font=["DejaVu Serif", font]).tolist() == [[0] * 8] * 8
    )


def test_clipped_ink_is_reported():
    with pytest.raises(DataError, match="ink were clipped"):
        render_text("Ấ", height=16, font_size=16, errors="raise")


def test_kerning_from_an_old_table(tmp_path):
    assert line("aaa", font=boxes(tmp_path / "old.ttf", "a", kerning=-250)).shape == (8, 12 + 12 + 8)


def test_layered_emoji_are_grey_and_text_avoids_their_font(tmp_path):
    font = boxes(tmp_path / "colour.ttf", "😀1", colour=True)
    assert line("😀", font=font).tolist() == [[76] * 8] * 8 and np.array_equal(line("1", font=font), line("1"))


@pytest.mark.parametrize("emoji", ["😀", "👩\u200d👩\u200d👧", "🇫🇷", "👍🏽", "1\ufe0f\u20e3"])
def test_an_emoji_sequence_is_one_picture(emoji):
    pixels = line(emoji, font=installed("Noto Color Emoji"))
    assert 14 <= pixels.shape[1] <= 21 and len(np.unique(pixels)) > 20


def test_sizes_that_draw_nothing_are_refused():
    with pytest.raises(ValueError, match="does not fit a height of 16"):
        render_text("a", height=16, font_size=1400 / 72)
    with pytest.raises(ValueError, match="no room for 'm'"):
        render_text("m", width=4)


def test_a_huge_text_is_cut_and_an_empty_one_is_white():
    assert render_text("word " * 250_000, width=128, height=16).text == "word " * 3
    assert render_text("\u200b" * 5000 + "a", width=32, height=16).text.endswith("a")
    assert render_text("").image.getextrema() == (255, 255)


@pytest.mark.parametrize(
    "content", [None, b"", b"not a font", DEJAVU.data[:2000]], ids=["missing", "empty", "text", "cut"]
)
def test_a_bad_font_raises_and_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.ttf").write_bytes(content)
    with pytest.raises(DataError, match="bad.ttf"):
        render_text("a", font=tmp_path / "bad.ttf")


def test_memory_is_bounded_and_forgetting_changes_nothing():
    small, large = (Renderer(font_chain(None), [12], (1, 1, 32, 512)) for _ in range(2))
    small.shaper.max_bytes = 5000
    for number, text in enumerate(documents(60)):
        text = f"{text[:30]} שלום{chr(0x5D0 + number % 27) * (1 + number // 27)} سلام"
        assert np.array_equal(small.draw(text)[0], large.draw(text)[0])
        assert small.shaper.n_bytes < 15_000
    assert large.shaper.n_bytes > 15_000 and pickle.loads(pickle.dumps(large)).shaper.n_bytes == 0


@given(st.text(max_size=60), st.integers(40, 150), st.integers(16, 60))
def test_any_text_gives_the_image_of_what_is_said_to_be_drawn(text, width, height):
    with quietly():
        image, drawn = render_text("a" + text, width=width, height=height, fallback=False)
        assert ("a" + text).startswith(drawn) and image.size == (width, height)
        assert drawn == "a" + text or render_text(drawn, width=width, height=height, fallback=False).text == drawn
