"""The tokenizer of free playing. symusic is the oracle for real time."""

from dataclasses import replace

import numpy as np
import pytest
import symusic
import torch

from fastbunch.music import MusicDataBunch, ScoreItem, TokenizeScore, demo_performances, demo_scores, read_scores
from fastbunch.music.composing.grammar import Grammar, Place
from music.test_composing import noisy

PERFORMANCE, PIANO = TokenizeScore("performance"), demo_performances(6)
NEAR = 0.0051  # symusic's seconds are float32


def in_seconds(path):
    """Rows of (program, pitch, velocity, start, end) for the notes, and of (start, end) for the pedal."""
    notes, pedals = [], []
    for track in symusic.Score(path).to("second").tracks:
        program = -1 if track.is_drum else track.program
        notes += [(program, note.pitch, note.velocity, note.start, note.end) for note in track.notes]
        pedals += [(pedal.start, pedal.end) for pedal in track.pedals]
    return np.array(sorted(notes)), np.array(sorted(pedals))


def assert_comes_back(path, folder):
    back = PERFORMANCE.decode(PERFORMANCE(path)).to_midi(folder / "back.mid")
    for before, after in zip(in_seconds(path), in_seconds(back), strict=True):
        assert before.shape == after.shape and np.abs(before - after).max() < NEAR


def test_tempo_changes_long_notes_silences_and_instruments_come_back(tmp_path):
    band = demo_scores(1)[0]
    notes = np.r_[[[9000, 2500, 0, 1, 0], [20_003, 1, 127, 127, 0]], band.notes].astype(np.int32)
    tempos = np.array([[0, 431_000], [333, 777_777], [9500, 250_000]], np.int32)
    pedals = np.array([[10, 300, 1], [311, 40, 1]], np.int32)
    assert_comes_back(replace(band, notes=notes, tempos=tempos, pedals=pedals).to_midi(tmp_path / "a.mid"), tmp_path)


def test_real_performances_come_back_and_get_the_tokenizer_unasked(reference_data, tmp_path):
    folder = reference_data / "music" / "maestro"
    assert MusicDataBunch.from_source(folder, valid_pct=0, n_workers=0).vocab == PERFORMANCE.vocab
    for path in sorted(folder.glob("*.mid"))[:4]:
        assert_comes_back(path, tmp_path)


def test_only_free_playing_gets_it_unasked():
    rng = np.random.default_rng(0)
    loose = [
        replace(piece, notes=piece.notes + rng.integers(0, 9, (len(piece), 1), np.int32) * np.int32([1, 0, 0, 0, 0]))
        for piece in demo_scores(6)
    ]
    assert MusicDataBunch.from_source(PIANO).vocab == PERFORMANCE.vocab
    assert MusicDataBunch.from_source(loose).vocab == TokenizeScore("remi-full").vocab


def test_pitch_tempo_and_velocity_are_augmented():
    shifts = {"transpose_range": (2, 2), "transpose_p": 1, "tempo_shifts": (-4, -4), "velocity_shifts": (5, 5)}
    dls = MusicDataBunch.from_source(PIANO[:1], tokenizer="performance", bs=1, bptt=2000, valid_pct=0, **shifts)
    ids = dls.one_batch()[0][0].tolist()
    moved, plain = dls.vocab.decode(ids[: ids.index(dls.vocab.eos_idx)]), PERFORMANCE.decode(PERFORMANCE(PIANO[0]))
    assert (moved.notes[:, 2:4] == plain.notes[:, 2:4] + [2, 5]).all()
    for name in ("notes", "pedals"):
        before, after = (getattr(each, name)[:, :2].cumsum(1) for each in (plain, moved))
        assert np.abs(after - before * 1.025**4).max() < 5.1


def test_the_grammar_allows_real_ids():
    grammar, place = Grammar(PERFORMANCE.vocab), Place(PERFORMANCE.vocab.lexicon)
    for token in PERFORMANCE(PIANO[0]).tolist():
        assert grammar.allowed(place)[token]
        place.read(token)


@pytest.mark.parametrize("bpm", [120, 50])
def test_a_continuation_keeps_real_time_and_its_pedal_reaches_the_file(bpm, tmp_path):
    start = replace(PIANO[0].trim_to_beat(8), tempos=np.array([[0, 60e6 // bpm]], np.int32))
    prompt = read_scores(start.to_midi(tmp_path / "a.mid"), n_workers=0)[0]
    learn = noisy("performance")
    script = iter("TimeShift_500ms Pedal_0 Pitch_99 Velocity_9 Duration_30ms TimeShift_100ms PedalOff_0".split())
    learn.model.register_forward_hook(
        lambda _, __, logits: logits + 99 * (torch.arange(logits.shape[-1]) == learn.dls.vocab.stoi[next(script)])
    )
    piece = learn.generate(prompt, n_tokens=7, seed=0)
    (old_notes, old_pedals), (notes, pedals) = map(in_seconds, (tmp_path / "a.mid", piece.to_midi(tmp_path / "b.mid")))
    now = max(old_notes[:, 3].max(), old_pedals.max()) + 0.5
    assert np.allclose(notes[-1], [0, 99, 9, now, now + 0.03], atol=0.007) and isinstance(piece, ScoreItem)
    assert np.allclose(pedals[-1], [now, now + 0.1], atol=0.007) and np.array_equal(notes[:-1], old_notes)
