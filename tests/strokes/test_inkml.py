"""InkML, feature by feature. Expected points are worked out by hand, with y downward as in the file."""

import pytest

from fastbunch import DataError, DataWarning, Limits
from fastbunch.core.io.markup import parse_xml
from fastbunch.core.io.sources import Source
from fastbunch.strokes import read_strokes
from fastbunch.strokes.readers.inkml import InkML


def form(names, id_="", later=""):
    regular, intermittent = ("".join(f'<channel name="{name}"/>' for name in each) for each in (names, later))
    tail = f"<intermittentChannels>{intermittent}</intermittentChannels>"
    return f'<traceFormat xml:id="{id_}">{regular}{tail}</traceFormat>'


def defined(*parts):
    return f"<definitions>{''.join(parts)}</definitions>"


def document(body):
    return f'<ink xmlns="http://www.w3.org/2003/InkML"><annotation type="truth">a</annotation>{body}</ink>'


def read(body):
    notes = []
    root = parse_xml(Source("a.inkml", document(body)))
    strokes = InkML(root, Limits(), lambda reason, advisory: notes.append(reason)).strokes(root)
    return ["; ".join(f"{x:g} {y + 0:g}" for x, y in stroke) for stroke in strokes], notes


def axes(x, y):
    return f'<traceFormat><channel name="X" {x}/><channel name="Y" {y}/></traceFormat>'


YX = f'<context xml:id="yx">{form("YX")}</context>'
SOURCE = f'<inkSource xml:id="pen">{form("TXY")}</inkSource>'
GROUP = '<traceGroup xml:id="g"><trace>1 1, 2 2, 3 3</trace><trace>4 4</trace><trace>5 5, 6 6</trace></traceGroup>'
RESOLUTION = '<channelProperty channel="{}" name="resolution" value="{}" units="1/cm"/>'
CASES = {
    "a named context": (defined(f"<context>{form('XY')}</context>", YX) + '<trace contextRef="#yx">1 2</trace>', "2 1"),
    "definitions change nothing": (defined(YX) + "<trace>1 2</trace>", "1 2"),
    "a group's context": (
        defined(YX) + '<traceGroup contextRef="#yx"><traceGroup><trace>1 2</trace></traceGroup></traceGroup>'
        "<trace>3 4</trace>",
        "2 1|3 4",
    ),
    "the current context": (
        f'<trace>1 2</trace>{YX}<trace>3 4</trace><context brushRef="#b"/><trace>5 6</trace>'
        '<context contextRef="#DefaultContext"/><trace>7 8</trace><trace contextRef="#yx">9 0</trace>',
        "1 2|4 3|6 5|7 8|0 9",
    ),
    "a context built on another": (
        defined('<context xml:id="c" contextRef="#yx"/>', YX) + '<trace contextRef="#c">1 2</trace>',
        "2 1",
    ),
    "a named format": (defined(form("YX", "f")) + '<context traceFormatRef="#f"/><trace>1 2</trace>', "2 1"),
    "a source's format": (defined(SOURCE) + '<context inkSourceRef="#pen"/><trace>9 1 2</trace>', "1 2"),
    "a format before a source's": (f"<context>{SOURCE}{form('YX')}</context><trace>1 2</trace>", "2 1"),
    "a format that nothing names": (defined(form("TXY")) + "<trace>9 1 2</trace>", "1 2"),
    "plain ids": (defined(YX.replace("xml:id", "id")) + '<trace contextRef="yx">1 2</trace>', "2 1"),
    "orientation": (axes('orientation="-ve"', 'orientation="+ve"') + "<trace>1 2, '1'1</trace>", "-1 2; -2 3"),
    "units": (axes('units="mm"', 'units="cm"') + "<trace>1 2</trace>", "1 20"),
    "resolutions": (
        f"<context><inkSource>{form('XY')}<channelProperties>{RESOLUTION.format('X', 100)}"
        f"{RESOLUTION.format('Y', 400)}</channelProperties></inkSource></context><trace>8 8</trace>",
        "8 2",
    ),
    "a repeated value": ("<trace>10 10,12 *,* 14</trace>", "10 10; 12 10; 12 14"),
    "repeated differences": ("<trace>0 0,'2'1,**,\"1*,**,!0!0</trace>", "0 0; 2 1; 4 2; 7 3; 11 4; 0 0"),
    "values without spaces": ("<trace>3-5,#A-#f,.5.25</trace>", "3 -5; 10 -15; 0.5 0.25"),
    "intermittent channels": (form("XY", later=["B1", "B2"]) + "<trace>0 0 TF,1 5,2 6?*</trace>", "0 0; 1 5; 2 6"),
    "an intermittent Y": (form("X", later="Y") + "<trace>0 7,1,2 8</trace>", "0 7; 1 7; 2 8"),
    "the tip switch": (form("XY", later="S") + "<trace>0 0 T,1 1,2 2 F,3 3,4 4 T</trace>", "0 0; 1 1|4 4"),
    "hovering": ('<trace type="penUp">9 9</trace><trace>1 2</trace>', "1 2"),
    "a continued trace": (
        '<trace xml:id="a" continuation="begin">0 0,\'1\'1</trace><trace>9 9</trace>'
        '<trace continuation="end" priorRef="#a">\'2\'0</trace>',
        "0 0; 1 1; 3 1|9 9",
    ),
    "ink in definitions": (defined(GROUP) + "<trace>1 2</trace>", "1 2"),
    "ink in an annotation": ("<annotationXML><trace>9 9</trace></annotationXML><trace>1 2</trace>", "1 2"),
    "a view": (defined(GROUP) + '<traceView traceDataRef="#g"/>', "1 1; 2 2; 3 3|4 4|5 5; 6 6"),
    "a part of a view": (defined(GROUP) + '<traceView traceDataRef="#g" from="1:3" to="3:1"/>', "3 3|4 4|5 5"),
    "a view of drawn ink": ('<trace id="0">1 2</trace><traceGroup><traceView traceDataRef="0"/></traceGroup>', "1 2"),
    "a view of itself": ('<trace>1 2</trace><traceView xml:id="v" traceDataRef="#v"/>', "1 2"),
}


@pytest.mark.parametrize("name", CASES)
def test_ink_is_read_as_written(name):
    body, expected = CASES[name]
    assert read(body) == (expected.split("|"), [])


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ('<trace contextRef="#gone">1 2</trace>', "no context called 'gone'"),
        ("<trace>? 5, 1 2</trace>", "X or Y is unknown"),
        ('<trace>1 2</trace><traceView traceDataRef="other.inkml#a"/>', "not in the file"),
        (defined(form("TXY"), form("XYT")) + "<trace>1 2 3</trace>", "has no context"),
        ('<context><canvasTransform><mapping type="affine"/></canvasTransform></context><trace>1 2</trace>', "applied"),
    ],
)
def test_what_is_guessed_or_left_out_is_told(body, note):
    strokes, (told,) = read(body)
    assert strokes == ["1 2"] and note in told


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("<trace>* 1</trace>", "nothing to repeat"),
        ("<trace>1 far</trace>", "not a number"),
        (defined('<context xml:id="c" contextRef="#c"/>') + '<trace contextRef="#c">1 2</trace>', "max_nesting"),
        (defined(GROUP) + '<traceView traceDataRef="#g" from="0"/>', "impossible range"),
    ],
)
def test_what_has_no_meaning_is_refused(body, reason):
    with pytest.raises(DataError, match=reason):
        read(body)


def test_a_note_on_a_readable_file_only_warns(tmp_path):
    (tmp_path / "a.inkml").write_text(document('<trace contextRef="#gone">0 0, 1 5</trace>'))
    with pytest.warns(DataWarning, match="gone"):
        items = read_strokes(tmp_path, normalize=False, errors="raise", n_workers=0)
    assert items[0].offsets.tolist() == [[0, 0, 0], [1, -5, 1]]


ZIGZAG = "<trace>0 20, 12 60, 24 20</trace>"


def labelled(label, body):
    return f'<traceGroup><annotation type="truth">{label}</annotation>{body}</traceGroup>'


def items_in(tmp_path, body):
    (tmp_path / "a.inkml").write_text(f"<ink>{body}</ink>")
    return read_strokes(tmp_path, normalize=False, n_workers=0)


def test_a_label_in_an_xml_annotation_of_a_group(tmp_path):
    label = '<annotationXML type="Ground truth"><type>Sentence</type><label>we win</label></annotationXML>'
    (item,) = items_in(tmp_path, f"<traceGroup>{label}{ZIGZAG}</traceGroup>")
    assert (item.text, len(item), item.source) == ("we win", 3, str(tmp_path / "a.inkml"))


def test_each_outermost_labelled_group_or_view_is_a_sample(tmp_path):
    view = '<traceView><annotation type="transcription">c</annotation><traceView traceDataRef="#t"/></traceView>'
    groups = labelled("ab", labelled("a", ZIGZAG) + labelled("b", ZIGZAG)) + view
    body = f'<annotation type="writer">Ada</annotation><trace xml:id="t">0 0, 1 5</trace>{ZIGZAG}'
    with pytest.warns(DataWarning, match="left out 1 traces"):
        items = items_in(tmp_path, body + labelled("Segmentation", groups))
    assert [(item.text, len(item), item.writer) for item in items] == [("ab", 6, "Ada"), ("c", 2, "Ada")]
    assert [source.rpartition("#")[2] for source in items.sources] == ["0", "1"]
