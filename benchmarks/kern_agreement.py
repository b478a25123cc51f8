"""How many of music21's kern scores we read note for note as Verovio does. Run `python -m benchmarks.kern_agreement`.

Verovio is a player, so it is given only what is written: no ornaments, grace notes or articulations, which it plays
in its own way. A score with a list of sections is compared a second time, played out by Humdrum's `thru`.
"""

import argparse
import base64
import re
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

import symusic
import verovio

from benchmarks.abc_agreement import TICKS, Notes
from fastbunch.core.io.sources import Source
from fastbunch.music.formats.kern import parse_kern, split_kern

_ORNAMENTS = re.compile(r"[tTmMwWS$O:'`s]")
_TOLERANCE = 2 * TICKS / 120  # Verovio has 120 ticks in a quarter note, rounds, and ends each note one early


def corpus() -> Iterator[tuple[str, str]]:
    """The name and the text of each score."""
    folder = Path(str(distribution("music21").locate_file("music21/corpus")))
    for path in sorted(folder.rglob("*.krn")):
        for text in split_kern(Source(str(path)).text(lenient=True)):
            yield str(path.relative_to(folder)), text


def plain(text: str) -> str:
    """`text` without ornaments, articulations and grace notes."""
    lines = []
    for line in text.split("\n"):
        if line[0] not in "*=":
            line = "\t".join(
                "." if "q" in token.lower() else _ORNAMENTS.sub("", token) or "." for token in line.split("\t")
            )
        if line.strip(".\t"):
            lines.append(line)
    return "\n".join(lines)


def theirs(text: str, repeats: bool = False) -> Notes:
    verovio.enableLog(verovio.LOG_OFF)
    toolkit = verovio.toolkit()
    toolkit.setOptions({"inputFrom": "humdrum", "breaks": "none", "expandNever": True})
    toolkit.loadData(f"!!!filter: thru\n{text}\n" if repeats else f"{text}\n")
    score = symusic.Score.from_midi(base64.b64decode(toolkit.renderToMIDI()))
    scale = TICKS / score.ticks_per_quarter
    return [(note.time * scale, note.pitch, (note.end + 1) * scale) for track in score.tracks for note in track.notes]


def ours(text: str, repeats: bool = False) -> Notes:
    score = parse_kern(text, repeats=repeats)
    scale = TICKS / score.ticks_per_quarter
    return [(time * scale, pitch, (time + length) * scale) for time, length, pitch, *_ in score.notes.tolist()]


def n_agreeing(first: Notes, second: Notes) -> int:
    """How many notes of `first` have their own in `second`, with the same pitch, onset and end."""
    left: dict[int, Notes] = {}
    for note in second:
        left.setdefault(note[1], []).append(note)
    for onset, pitch, end in first:
        for other in left.get(pitch, []):
            if abs(other[0] - onset) <= _TOLERANCE and abs(other[2] - end) <= _TOLERANCE:
                left[pitch].remove(other)
                break
    return len(second) - sum(map(len, left.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="name each score that differs")
    parser.add_argument("--step", type=int, default=1, help="take only every so many of Palestrina's 1,318 movements")
    options = parser.parse_args()
    counts = {False: Counter[str](), True: Counter[str]()}
    for number, (name, text) in enumerate(corpus()):
        if name.startswith("palestrina") and number % options.step:
            continue
        for repeats in (False, True) if "*>[" in text else (False,):
            first, second = ours(plain(text), repeats), theirs(plain(text), repeats)
            n_same, n_notes = n_agreeing(first, second), max(len(first), len(second))
            counts[repeats].update(scores=1, same_scores=n_same == n_notes, notes=n_notes, same_notes=n_same)
            if options.list and n_same < n_notes:
                print(f"{name}, repeats={repeats}: {n_same} agree of our {len(first)} and their {len(second)} notes")
    for repeats, title in ((False, "as written"), (True, "with sections, played out")):
        count = counts[repeats]
        print(
            f"Scores {title}: {count['same_scores']:,} of {count['scores']:,} agree, "
            f"and {count['same_notes']:,} of {count['notes']:,} notes"
        )


if __name__ == "__main__":
    main()
