"""How many of music21's ABC tunes we read note for note as abc2midi does. Run `python -m benchmarks.abc_agreement`.

abc2midi (Debian's `abcmidi`) is a player, so it is told to play what is written: no accompaniment, no hornpipe swing,
chords struck at once, and `>` as 3:1.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

import symusic

from fastbunch.core.io.report import DataError
from fastbunch.core.io.sources import Source
from fastbunch.music.formats.abc import parse_abc, split_abc

TICKS = 480
_AS_WRITTEN = "%%MIDI gchordoff\n%%MIDI ratio 3 1\n%%MIDI chordattack 0\n"
_NOT_MUSIC = re.compile(r'^[A-Za-z+]:(?![|:]).*|%.*|"[^"\n]*"|\[\w:[^\]\n]*\]', re.MULTILINE)
_REPEATS = re.compile(r":|[|\[]\d")
_ORNAMENTS = re.compile(r"[{~.H-W]|![^!\s|]+!|\+[^+\s|]+\+")
Notes = list[tuple[float, int, float]]  # Onset, pitch and end


def corpus() -> Iterator[tuple[str, str]]:
    """The name and the text of each tune."""
    folder = Path(str(distribution("music21").locate_file("music21/corpus")))
    for path in sorted(folder.rglob("*.abc")):
        for number, tune in enumerate(split_abc(Source(str(path)).text()), 1):
            yield f"{path.relative_to(folder)}#{number}", tune


def kind_of(tune: str) -> str:
    """Whether a tune has "ornaments", or else "repeats", or is "plain"."""
    music = _NOT_MUSIC.sub("", tune[max(tune.find("\nK:"), 0) :])
    has_parts = re.search(r"^P:", tune.partition("\nK:")[0], re.MULTILINE)
    return "ornaments" if _ORNAMENTS.search(music) else "repeats" if has_parts or _REPEATS.search(music) else "plain"


def theirs(tune: str, folder: Path) -> Notes:
    """What abc2midi plays. It starts each note one tick late."""
    tune = re.sub(r"^(R:|%%MIDI ratio).*\n", "", tune, flags=re.MULTILINE)
    tune = re.sub(r"^[KV]:.*\n", lambda line: line[0] + _AS_WRITTEN, tune, flags=re.MULTILINE)
    (folder / "tune.abc").write_text(tune + "\n", encoding="utf-8")
    (played := folder / "tune.mid").unlink(missing_ok=True)
    subprocess.run(["abc2midi", "tune.abc", "-silent", "-o", played.name], cwd=folder, capture_output=True, timeout=60)
    tracks = symusic.Score(played).tracks if played.exists() else []
    return [(note.time - 1, note.pitch, note.end) for track in tracks for note in track.notes]


def ours(tune: str) -> Notes:
    try:
        score = parse_abc(tune, repeats=True)
    except DataError:
        return []
    scale = TICKS / score.ticks_per_quarter
    return [(time * scale, pitch, (time + length) * scale) for time, length, pitch, *_ in score.notes.tolist()]


def agree(first: Notes, second: Notes) -> bool:
    """Whether there are notes, of the same pitches, with onsets and ends within two ticks (abc2midi rounds)."""
    first, second = (sorted(notes, key=lambda note: (note[1], note[0], note[2])) for notes in (first, second))
    pairs = zip(first, second, strict=False)
    close = all(a[1] == b[1] and abs(a[0] - b[0]) <= 2 and abs(a[2] - b[2]) <= 2 for a, b in pairs)
    return close and 0 < len(first) == len(second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="name each tune that differs")
    should_list, counts = parser.parse_args().list, Counter[tuple[str, bool]]()
    with tempfile.TemporaryDirectory() as folder:
        for name, tune in corpus():
            if (kind := kind_of(tune)) != "ornaments":
                counts[kind, same := agree(ours(tune), theirs(tune, Path(folder)))] += 1
                if should_list and not same:
                    print(kind, name)
    for kind, title in (("plain", "without repeats or ornaments"), ("repeats", "with repeats, played out")):
        total = counts[kind, True] + counts[kind, False]
        print(f"Tunes {title}: {counts[kind, True]:,} of {total:,} agree, {counts[kind, True] / total:.2%}")


if __name__ == "__main__":
    main()
