"""Synthetic handwriting in every format that the reader takes."""

import json

import numpy as np

from fastbunch.strokes import StrokeItem
from fastbunch.strokes.readers.cursive import cursive


def word(text, **options):
    return StrokeItem.from_strokes(cursive(text), text, **options)


def on_screen(text, unit=3.0, seed=None):
    """The strokes of `text` as a device reports them, with y downward."""
    rng = np.random.default_rng(seed)
    shaken = [stroke + (0 if seed is None else rng.normal(0, 0.2, stroke.shape)) for stroke in cursive(text)]
    return [(stroke * [1, -1] + 50) * unit for stroke in shaken]


def canvas(ink, unit=3.0, seed=None, **keys):
    strokes = on_screen(ink, unit, seed)
    points = [{"x": x, "y": y, "pen_up": int(i == len(s) - 1)} for s in strokes for i, (x, y) in enumerate(s.tolist())]
    return {"text": ink, "points": points, **keys}


def drawing(ink, **keys):
    return {"word": ink, "drawing": [stroke.T.tolist() for stroke in on_screen(ink)], **keys}


def write_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    return path


def objects(arrays):
    return np.fromiter(arrays, object, len(arrays))


def line(text):
    """Rows of `(pen_up, dx, dy)`."""
    return word(text).offsets[:, [2, 0, 1]]


def write_lines(folder, texts, lines=None):
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "strokes.npy", objects([line(text) for text in texts] if lines is None else lines))
    (folder / "sentences.txt").write_bytes("".join(f"{text}\n" for text in texts).encode())
    return folder


def write_iam(root, form, texts):
    for kind in ("lineStrokes", "ascii"):
        (root / kind / "a01" / "a01-000").mkdir(parents=True, exist_ok=True)
    for number, text in enumerate(texts, 1):
        points = ["".join(f'<Point x="{x}" y="{y}" time="0"/>' for x, y in stroke) for stroke in on_screen(text, 40)]
        body = "".join(f"<Stroke>{each}</Stroke>" for each in points)
        document = f"<WhiteboardCaptureSession><StrokeSet>{body}</StrokeSet></WhiteboardCaptureSession>"
        (root / f"lineStrokes/a01/a01-000/{form}-{number:02}.xml").write_text(document)
    transcript = root / f"ascii/a01/a01-000/{form}.txt"
    transcript.write_text("OCR:\n\nthe prompt\n\nCSR:\n\n" + "\n%%%%%%%%%%%\n".join(texts) + "\n")
    return transcript


def inkml(traces, head='<annotation type="truth">x</annotation>', channels=""):
    declared = "".join(f'<channel name="{name}"/>' for name in channels)
    body = "".join(f"<trace>{trace}</trace>" for trace in traces)
    return f'<ink xmlns="http://www.w3.org/2003/InkML"><traceFormat>{declared}</traceFormat>{head}{body}</ink>'
