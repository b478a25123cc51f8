"""Synthetic music for the tests. MIDI is written with mido, independently of the code under test."""

import io

import mido
import numpy as np

from fastbunch.music import MusicItem


def midi(*tracks, ticks_per_beat=4, kind=1, tempos=()):
    """A MIDI file. A note is (onset, pitch, length[, channel]) in ticks; a length of None is never released."""
    file = mido.MidiFile(type=kind, ticks_per_beat=ticks_per_beat)
    for notes in tracks:
        events = [(time, 0, mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm))) for time, bpm in tempos]
        for onset, pitch, length, *channel in notes:
            where = {"note": pitch, "channel": channel[0] if channel else 0}
            events.append((onset, 2, mido.Message("note_on", velocity=80, **where)))
            if length is not None:
                events.append((onset + length, 1 if length else 3, mido.Message("note_off", **where)))
        track, now = file.add_track(), 0
        for time, _, message in sorted(events, key=lambda event: event[:2]):
            track.append(message.copy(time=time - now))
            now = time
    data = io.BytesIO()
    file.save(file=data)
    return data.getvalue()


def raw_midi(*tracks):
    """A MIDI file with four ticks to the quarter, from the events of each track in hexadecimal."""
    chunks = [bytes.fromhex(f"{track} 00ff2f00") for track in tracks]
    header = b"MThd\0\0\0\6\0\1" + len(chunks).to_bytes(2) + b"\0\4"
    return header + b"".join(b"MTrk" + len(chunk).to_bytes(4) + chunk for chunk in chunks)


def in_steps(score):
    """The sorted onset, pitch and length of each note of a score, in sixteenths."""
    step = score.ticks_per_quarter / 4
    return sorted((time / step, pitch, length / step) for time, length, pitch in score.notes[:, :3].tolist())


def tune(seed, n_notes=None):
    """A random walk of eighth and quarter notes, as the notes of one track."""
    rng = np.random.default_rng(seed)
    lengths = rng.choice([2, 4], n_notes or rng.integers(8, 30))
    pitches = (64 + rng.integers(-2, 3, len(lengths)).cumsum()).clip(40, 90)
    return list(zip((lengths.cumsum() - lengths).tolist(), pitches.tolist(), lengths.tolist(), strict=True))


def pieces(count):
    return [MusicItem.from_file(midi(tune(seed))) for seed in range(count)]


def item(text):
    return MusicItem.from_text(f"xxbos xxpad {text}")


def body(piece):
    """The tokens after the prefix."""
    return " ".join(piece.to_text().split()[2:])


# C for a bar and a half, tied over the bar line, then F sharp.
NOTE = "<note><pitch><step>{}</step><alter>{}</alter><octave>4</octave></pitch><duration>{}</duration>{}</note>"
SCORES = {
    "abc": "X:1\nT:Frère\nM:4/4\nL:1/4\nK:G\nC4-|C2 F2|]\n",
    "krn": "!!!OTL: Frère\n**kern\n*M4/4\n[1c\n=2\n2c]\n2f#\n==\n*-\n",
    "musicxml": f"""<?xml version="1.0" encoding="UTF-8"?>
<score-partwise version="3.1"><movement-title>Frère</movement-title>
<part-list><score-part id="P1"><part-name>Voice</part-name></score-part></part-list><part id="P1">
<measure number="1"><attributes><divisions>1</divisions></attributes>{NOTE.format("C", 0, 4, '<tie type="start"/>')}
</measure><measure number="2">{NOTE.format("C", 0, 2, '<tie type="stop"/>')}{NOTE.format("F", 1, 2, "")}</measure>
</part></score-partwise>
""",
}
