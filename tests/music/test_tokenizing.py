import pickle
import sys
import tarfile
from dataclasses import replace

import miditok
import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import EndSplitter

from fastbunch import DataError, DataWarning, mix
from fastbunch.music import MusicBlock, MusicDataBunch, RandomTranspose, ScoreItem, TokenizeScore, read_scores
from fastbunch.music.tokenizing.tokenizer import CompiledTokenizer, score_tokenizer
from helpers import same_batches
from music.tokenizers_used import BAND, OTHERS, made, other, played

OWN_BINS = {
    "pitch_range": (25, 90),
    "beat_res": {(0, 1): 12, (1, 4): 4, (4, 8): 2},
    "num_velocities": 7,
    "num_tempos": 10,
    "log_tempos": True,
    "programs": [-1, 0, 5],
    "special_tokens": ["BOS", "PAD"],
    "time_signature_range": {4: [3, 4], 8: [6, 7]},
}


def bunch(items=BAND, **options):
    options = {"tokenizer": "remi", "bs": 2, "bptt": 64, "splitter": EndSplitter(0.25), "device": "cpu", **options}
    options["group_similar"] = False  # Some tests validate on a copy
    return MusicDataBunch.from_source(items, **options)


def awkward(seed):
    """A score with halves to round, doubled programs, empty tracks, and marks off the bar line or without a token."""
    rng = np.random.default_rng(seed)
    quarter = int(rng.choice([3, 8, 16, 48, 96, 100, 480]))

    def times(n):
        return np.sort(rng.integers(0, quarter * rng.choice([2, 40]), n) * (rng.random(n) > 0.1))

    n, n_tempos, n_metres = rng.integers(1, 60), rng.integers(5), rng.integers(7)
    lengths = (rng.random(n) ** 4 * 15 * quarter).astype(int)
    notes = np.column_stack(
        [times(n), lengths, rng.integers(15, 115, n), rng.integers(1, 128, n), rng.integers(0, 4, n)]
    )
    metres = np.array([(4, 4), (3, 4), (6, 8), (7, 8), (3, 8), (2, 2)])[rng.integers(0, 6, n_metres)]
    return ScoreItem(
        notes[notes[:, 4].argsort(kind="stable")].astype(np.int32),
        np.column_stack([rng.choice([0, 5, 9], 5), rng.random(5) < 0.3]).astype(np.int32),
        quarter,
        np.column_stack([times(n_tempos), rng.integers(100_000, 2_000_000, n_tempos)]).astype(np.int32),
        np.column_stack([times(n_metres), metres]).astype(np.int32),
    )


@pytest.mark.parametrize("kind", ["REMI", "TSD"])
@pytest.mark.parametrize("bins", [{}, OWN_BINS], ids=["standard", "own bins"])
def test_the_compiled_path_gives_miditoks_ids_and_notes(kind, bins):
    theirs = made(kind, **bins)
    ours = TokenizeScore(theirs if bins else kind.lower())
    assert type(ours.vocab) is CompiledTokenizer and ours.vocab.stoi == theirs.vocab
    for score in map(awkward, range(120)):
        ids, expected = ours(score), theirs.encode(ours.vocab.aligned(score).to_symusic())
        assert ours.vocab.textify(ids).split() == expected.tokens and ids.dtype == torch.int64
        back, their_back = ours.decode(ids), ScoreItem.from_symusic(theirs.decode(expected))
        assert back.notes.tolist() == their_back.notes.tolist() and back.tracks.tolist() == their_back.tracks.tolist()


def is_set_apart(score):
    """One track of these files sets the program of another, which MidiTok's reader misses."""
    return score.source.endswith(("d_e4m1.mid", "d_e4m4.mid", "d_e4m8.mid", "d_e4m9.mid"))


@pytest.mark.filterwarnings("ignore::fastbunch.DataWarning")
@pytest.mark.parametrize(("name", "step"), [("freedoom", 16), ("nottingham", 30)])
def test_real_files_give_miditoks_ids(reference_data, tmp_path, name, step):
    """The benchmark compares every file."""
    with tarfile.open(reference_data / "music" / f"{name}.tar.xz") as archive:
        files = [member for member in archive if member.name.endswith(".mid")][::step]
        archive.extractall(tmp_path, files, filter="data")
    scores = read_scores(tmp_path, n_workers=1)
    assert len(scores) == len(files)
    for kind in ("REMI", "TSD"):
        theirs, ours = made(kind), TokenizeScore(kind)
        assert all(
            ours(score).tolist() == theirs.encode(score.source).ids for score in scores if not is_set_apart(score)
        )
        assert all(
            ours(score).tolist() == theirs.encode(score.to_symusic()).ids for score in filter(is_set_apart, scores)
        )


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_tokenizer_gives_its_own_ids_also_from_its_file(name, tmp_path):
    theirs, piece = other(name), BAND[5]
    theirs.save(tmp_path / "tokenizer.json")
    for ours in map(TokenizeScore, (theirs, tmp_path / "tokenizer.json", str(tmp_path))):
        assert ours(piece).tolist() == theirs.encode(piece.to_symusic()).ids and len(ours.vocab) == len(theirs)
    ours = pickle.loads(pickle.dumps(ours))
    assert [note[:3] for note in played(ours.decode(ours(piece)))] == [note[:3] for note in played(piece)]


@pytest.mark.parametrize("name", ["remi", "remi-full", "rests"])
def test_an_upbeat_leaves_the_bars_on_their_lines(name, tmp_path):
    (tmp_path / "a.abc").write_text("X:1\nM:4/4\nL:1/8\nK:C\nG|c8|c8|\n")
    tokenize = TokenizeScore(other(name) if name in OTHERS else name)
    assert tokenize.vocab.textify(tokenize(tmp_path / "a.abc")).count("Position_0 Program_0 Pitch_72") == 2


def test_remi_and_tsd_need_no_miditok_and_a_file_says_that_it_does(monkeypatch, tmp_path):
    made("REMI").save(tmp_path / "tokenizer.json")
    compiled = pickle.dumps(score_tokenizer(made("REMI")))
    monkeypatch.setitem(sys.modules, "miditok", None)
    assert pickle.loads(compiled) == bunch().vocab and bunch(tokenizer="tsd").one_batch()[0].shape == (2, 64)
    with pytest.raises(ValueError, match="pip install miditok"):
        MusicBlock(tokenizer=tmp_path / "tokenizer.json")


def test_what_is_no_tokenizer_of_one_stream_is_refused(tmp_path):
    (tmp_path / "words.json").write_text('{"model": {}}')
    for tokenizer, message in [
        ("remix", 'must be "remi"'),
        (3, 'must be "remi"'),
        (miditok.REMI(), "use_programs=True"),
        (made("Octuple"), "several ids for each token"),
        (tmp_path / "words.json", "words.json: not a file that a MidiTok"),
        (tmp_path / "gone.json", "gone.json"),
    ]:
        with pytest.raises((ValueError, DataError), match=message):
            MusicBlock(tokenizer=tokenizer)
    for options in ({"tempo_shifts": (2, 1)}, {"velocity_shifts": 3}, {"start_at_bar": True, "backwards": True}):
        with pytest.raises(ValueError, match="whole numbers|backwards"):
            MusicBlock(tokenizer="remi", **options)
    for options in ({"tempo_shifts": (1, 2)}, {"start_at_bar": True}):
        with pytest.raises(ValueError, match="needs a tokenizer"):
            MusicDataBunch.from_source(BAND[0].select("lead"), tokenizer="musicautobot", valid_pct=0, **options)


def test_what_has_no_token_is_announced():
    odd = replace(BAND[0].transpose(-30), metres=np.array([[0, 7, 8]], np.int32))
    n_low = np.count_nonzero(~odd.is_drum & (odd.pitch < 21))
    with pytest.warns(DataWarning, match=f"leaves out {n_low} notes.*1 metres"):
        bunch([odd, *BAND[1:4]])


def test_a_piece_that_miditok_fails_on_costs_only_itself():
    class Fussy(miditok.TSD):
        def encode(self, score, **options):
            return super().encode(score, **options) if score.note_num() > 5 else 1 / 0

    with pytest.warns(DataWarning, match="fails on 1 pieces"):
        dls = bunch([BAND[0].trim_to_beat(1).select(0), *BAND[1:4]], tokenizer=Fussy(made("TSD").config))
    assert len(dls.train) > 5


@pytest.mark.parametrize("tokenizer", ["remi", "tsd", "BPE"])
def test_validation_scores_each_id_once_and_positions_are_sixteenths(tokenizer):
    tokenizer = other(tokenizer) if tokenizer in OTHERS else tokenizer
    dls, tokenize = bunch(tokenizer=tokenizer, val_bs=1, velocity_shifts=(1, 1)), TokenizeScore(tokenizer)
    _, positions, targets = (torch.cat(parts).flatten() for parts in zip(*dls.valid, strict=True))
    assert targets[targets != -100].tolist() == [each for piece in BAND[6:] for each in [*tokenize(piece).tolist(), 2]]
    onsets = {time // 24 for piece in BAND[6:] for time in piece.time.tolist()}
    assert set(positions.tolist()) == onsets or (dls.vocab.is_merged and onsets > set(positions.tolist()) != {0})


def shifted_by_hand(piece):
    notes = piece.transpose(3).notes - [0, 0, 0, 8, 0]
    return replace(piece.transpose(3), notes=notes.astype(np.int32), tempos=np.array([[0, 444_972]], np.int32))


@pytest.mark.parametrize("name", ["remi", "tsd", *OTHERS])
def test_shifted_ids_are_the_ids_of_the_shifted_piece(name):
    """121.29 bpm and two bins make 134.84, and two bins of velocity are 8."""
    tokenizer = other(name) if name in OTHERS else name
    marks = {"tempos": np.array([[0, 500_000]], np.int32), "key_signatures": np.array([[0, 2, 0]], np.int32)}
    pieces = [replace(piece, **marks) for piece in BAND[:4]]
    shifts = {"transpose_range": (3, 3), "transpose_p": 1, "velocity_shifts": (-2, -2), "tempo_shifts": (2, 2)}
    by_hand = bunch([shifted_by_hand(piece) for piece in pieces], tokenizer=tokenizer, transpose_range=None)
    assert same_batches(bunch(pieces, tokenizer=tokenizer, **shifts).train, by_hand.train)


@pytest.mark.parametrize("name", ["remi", "BPE"])
def test_each_epoch_draws_anew_without_tokenising_and_never_moves_drums(name, monkeypatch):
    piece = BAND[0].transpose(107 - BAND[0].pitch[~BAND[0].is_drum].max())
    options = {"transpose_range": (-1, 9), "transpose_p": 1, "velocity_shifts": (-1, 1), "bs": 1, "bptt": 700}
    dls = bunch(
        [piece, piece], tokenizer=other(name) if name in OTHERS else name, splitter=lambda _: ([0], [1]), **options
    )
    monkeypatch.setattr(type(dls.vocab), "encode", None)
    seen = []
    for _ in range(30):
        ((ids, _, _),) = dls.train
        seen.append(dls.vocab.decode(ids[0, : ids[0].tolist().index(2)]))
    assert {each.pitch[~each.is_drum].max() for each in seen} == {106, 107, 108, 109}
    assert {each.velocity.max() for each in seen} == {107, 111, 115}
    assert all(each.pitch[each.is_drum].tolist() == piece.pitch[piece.is_drum].tolist() for each in seen)


@pytest.mark.parametrize("name", ["remi", "tsd", "BPE"])
def test_rows_start_at_bars_and_leave_nothing_out(name):
    pieces = [replace(piece, metres=np.array([[0, 3, 4]], np.int32)) for piece in BAND[:4]]
    options = {"tokenizer": other(name) if name in OTHERS else name, "transpose_range": None}
    dls = bunch(pieces, start_at_bar=True, bptt=200, **options)
    ids, positions, _ = (torch.cat(parts) for parts in zip(*dls.train, strict=True))
    assert ids.shape[1] == 200 and len(ids) % 2 == 0 and dls.train.latest_rows().fresh.all()
    if name == "BPE":
        assert all(dls.vocab.textify(row[:2]).split()[0] in ("BOS_None", "Bar_None") for row in ids)
    else:
        assert not (positions[:, 0] % 12).any() and (positions[:, 0] > 0).any()
    plain = bunch(pieces, bs=1, **options).train
    every = {pair for batch in plain for pair in zip(batch[0][0].tolist(), batch[1][0].tolist(), strict=True)}
    assert set(zip(ids.flatten().tolist(), positions.flatten().tolist(), strict=True)) == every


def test_bars_that_are_longer_than_a_row_are_announced():
    with pytest.warns(UserWarning, match="not trained on; raise bptt"):
        bunch(start_at_bar=True, bptt=16)


def test_item_transforms_paths_and_labels_work_with_scores(tmp_path):
    moved = bunch(transpose_range=None, item_tfms=RandomTranspose((2, 2), p=1))
    assert same_batches(moved.train, bunch(transpose_range=(2, 2), transpose_p=1).train)
    files = [piece.to_midi(tmp_path / f"{number}.mid") for number, piece in enumerate(BAND[:4])]
    blocks = MusicBlock(tokenizer=other("BPE")), CategoryBlock
    dls = DataBlock(blocks, get_y=lambda path: int(path.stem) % 2, splitter=EndSplitter(0.5)).dataloaders(files, bs=2)
    rows = dls.valid.decode_batch(dls.valid.one_batch())
    assert [played(row[0]) for row in rows] == [played(piece) for piece in BAND[2:4]] and len(dls.one_batch()) == 3


def test_a_mixture_is_shared_out_by_ids():
    short = read_scores([piece.trim_to_beat(4).select("drums") for piece in BAND])
    dls = bunch(
        mix([read_scores([piece.select("lead") for piece in BAND]), short], weights=[0.5, 0.5]),
        splitter=EndSplitter(0.1),
    )
    ids = torch.cat([ids.flatten() for _ in range(10) for ids, _, _ in dls.train])
    n_drums, n_pitches = (
        sum(dls.vocab.itos[each].startswith(name) for each in ids) for name in ("PitchDrum_", "Pitch_")
    )
    assert n_drums / n_pitches == pytest.approx(1, abs=0.2)
