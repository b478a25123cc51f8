"""MidiTok's tokenizers for the tests, each made once."""

import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import miditok

from fastbunch.music import demo_scores

BAND = demo_scores(8)
FULL = {"use_programs": True, "use_tempos": True, "use_time_signatures": True}
OTHERS = {
    "rests": ("REMI", {"use_rests": True, "use_chords": True, "chord_tokens_with_root_note": True}),
    "pedals": ("TSD", {"use_sustain_pedals": True, "use_pitch_bends": True, "use_key_signatures": True}),
    "changes": ("REMI", {"program_changes": True, "use_velocities": False}),
    "intervals": ("TSD", {"use_pitch_intervals": True}),
    "shared": ("REMI", {"use_pitchdrum_tokens": False, "special_tokens": ["PAD"]}),
    "midilike": ("MIDILike", {}),
    "structured": ("Structured", {}),
    "mmm": ("MMM", {"base_tokenizer": "REMI"}),
    "BPE": ("REMI", {}),
    "Unigram": ("MMM", {"base_tokenizer": "TSD"}),
}


def made(kind, **options):
    with warnings.catch_warnings(action="ignore"):
        return getattr(miditok, kind)(miditok.TokenizerConfig(**FULL | options))


@cache
def other(name):
    tokenizer = made(OTHERS[name][0], **OTHERS[name][1])
    if name in ("BPE", "Unigram"):
        with TemporaryDirectory() as folder:
            files = [piece.to_midi(Path(folder, f"{number}.mid")) for number, piece in enumerate(BAND[:4])]
            tokenizer.train(len(tokenizer) + 60, model=name, files_paths=files)
    return tokenizer


def played(score):
    """Each note as (quarter notes, program, pitch, velocity), with -1 for the drums."""
    programs = [
        -1 if is_drum else program for program, is_drum in zip(score.program.tolist(), score.is_drum, strict=True)
    ]
    times = (score.time / score.ticks_per_quarter).tolist()
    return sorted(zip(times, programs, score.pitch.tolist(), score.velocity.tolist(), strict=True))
