"""Synthetic fonts."""

from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from fontTools.ttLib.tables.TupleVariation import TupleVariation


def variable_font(path):
    """A font whose "l" is a bar that is a tenth of its weight wide, in hundredths of an em. Its default is Thin."""
    pen, builder = TTGlyphPen(None), FontBuilder(1000, isTTF=True)
    pen.moveTo((0, 0)), pen.lineTo((0, 500)), pen.lineTo((100, 500)), pen.lineTo((100, 0)), pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "bar": pen.glyph()}
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({ord("l"): "bar"})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    names = {"familyName": "Bars Thin", "styleName": "Regular", "fullName": "Bars Thin"}
    builder.setupNameTable(names | {"typographicFamily": "Bars", "typographicSubfamily": "Thin"})
    builder.setupOS2(usWeightClass=100)
    styles = {"Thin": 100, "Regular": 400, "Bold": 700}
    instances = [{"stylename": name, "location": {"wght": weight}} for name, weight in styles.items()]
    builder.setupFvar([("wght", 100, 100, 900, "Weight")], instances)
    widened = [(0, 0), (0, 0), (800, 0), (800, 0), *[(0, 0)] * 4]
    builder.setupGvar({"bar": [TupleVariation({"wght": (0, 1, 1)}, widened)]})
    builder.save(path)
    return path
