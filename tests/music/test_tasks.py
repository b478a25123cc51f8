"""Conditions, infilling, masking, accompaniment, and crops beside a label."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import EndSplitter
from fastai.learner import Learner, load_learner
from fastai.metrics import accuracy
from torch import nn

import simdevice
from fastbunch import load_pretrained
from fastbunch.cli import main
from fastbunch.core.data.loading.databunch import validation_loader
from fastbunch.music import (
    MaskMusic,
    MusicBlock,
    MusicDataBunch,
    MusicItem,
    MusicTransformer,
    ScoreItem,
    TokenizeScore,
    demo_scores,
    music_learner,
    read_music,
)
from fastbunch.music.lists import as_score_item
from fastbunch.music.tokenizing.lexicon import BAR, POSITION, REST, SHIFT
from helpers import same_batches
from music.making import in_steps, midi, pieces, tune
from music.test_composing import gpt2
from music.tokenizers_used import OTHERS, other, played

BAND = demo_scores(8)


def labelled(seed):
    """A tune whose register tells its composer."""
    piece = MusicItem.from_file(midi([(at, 40 + 40 * (seed % 2) + pitch % 9, size) for at, pitch, size in tune(seed)]))
    piece.meta = {"composer": ["Low", "High"][seed % 2], "year": [1850.0, None, 1900][seed % 3]}
    return piece


TUNES = read_music([labelled(seed) for seed in range(12)])


def loaders(items=TUNES, **options):
    return MusicDataBunch.from_source(
        items, **{"bs": 3, "bptt": 40, "splitter": EndSplitter(0.25), "device": "cpu", **options}
    )


def lead_of(score):
    return score.select("lead")


def bass_of(score):
    return score.select("bass")


def pairs(items=BAND, options=(), get_y=bass_of, **block):
    blocks = [MusicBlock(**{"tokenizer": "remi", "bptt": 64, **block}) for _ in "xy"]
    dblock = DataBlock(blocks, get_x=lead_of, get_y=get_y, splitter=EndSplitter(0.25))
    return dblock.dataloaders(items, **{"bs": 4, "device": "cpu", **dict(options)})


def rows_of(loader, epochs=1):
    return [row for _ in range(epochs) for batch in loader for row in zip(*(p.tolist() for p in batch), strict=True)]


class Noise(nn.Module):
    """Random logits that take turns between a note and a short wait. Keeps the rows that it was given."""

    def __init__(self, vocab):
        super().__init__()
        kinds, costs = np.array([name.split("_")[0] for name in vocab.itos]), np.zeros(len(vocab))
        if hasattr(vocab, "lexicon"):
            lexicon = vocab.lexicon
            own = np.where(lexicon.kinds == SHIFT, 20 * abs(lexicon.values - 0.5), 30 * (lexicon.kinds == REST))
            own += 20 * (lexicon.kinds == BAR) + (lexicon.kinds == POSITION) * (
                lexicon.values * 3 + lexicon.values % 0.5 * 99
            )
            costs[: len(vocab.pieces)] = [own[piece].sum() for piece in vocab.pieces]
        else:
            costs = 3 * abs(vocab.steps_of - 2) * (vocab.steps_of >= 0)
        self.waits = torch.tensor(np.isin(kinds, ["Position", "TimeShift", "Bar", "xxsep"]))
        self.ends_note = np.array(
            [name.split()[-1].startswith(("Duration", "Velocity", "d")) if name else False for name in vocab.itos]
        )
        self.bias = nn.Parameter(
            torch.tensor(
                6.0 * (kinds == "Program")
                + 60 * np.isin(kinds, ["NoteOff", "DrumOff"])
                - 30 * np.isin(kinds, ["Pedal", "PedalOff", "Hold"])
                - costs
            )
        )
        self.generator, self.rows = torch.Generator().manual_seed(0), []

    def forward(self, ids, positions):
        self.rows.append((ids[0].tolist(), positions[0].tolist()))
        turn = self.waits * (40 if self.ends_note[ids[0, -1]] else -10)
        return (self.bias + turn + torch.randn(len(self.bias), generator=self.generator)).expand(1, 1, -1)


def noisy(dls):
    learn = music_learner(dls, Noise(dls.vocab))
    learn.model.rows.clear()
    return learn


# Conditions


@pytest.mark.parametrize("bptt", [8, 40, 300])
def test_every_note_follows_the_conditions_of_its_piece_and_none_is_lost(bptt):
    dls = loaders(condition=["composer", "year"], condition_dropout=0, bptt=bptt, transpose_range=None)
    vocab, scored = dls.vocab, Counter()
    assert vocab.itos[312:315] == ["composer=?", "composer='High'", "composer='Low'"] and len(vocab) == 318
    for ids, positions, targets in rows_of(dls.train) + rows_of(dls.valid):
        assert vocab.itos[ids[0]].startswith("composer") and vocab.itos[ids[1]].startswith("year")
        for token, position, target in zip(ids, positions, targets, strict=True):
            if vocab.itos[token].startswith("composer"):
                is_high = "High" in vocab.itos[token]
            assert target == -100 if token >= 312 else target < 312
            assert vocab.pitch_of[token] < 0 or (vocab.pitch_of[token] > 60) == is_high
            scored[token, position] += 1
    assert not Counter(pair for piece in TUNES[:9] for pair in zip(piece.ids, piece.positions, strict=True)) - scored
    targets = torch.cat([batch[2] for batch in dls.valid.new(bs=1)]).flatten()
    assert targets[targets != -100].tolist() == [token for piece in TUNES[9:] for token in piece.ids[1:]]


def test_conditions_are_dropped_in_training_only():
    dls = loaders(condition="composer", condition_dropout=0.3)
    train, valid = ([ids[0] == 312 for ids, *_ in rows_of(loader, 30)] for loader in dls.loaders)
    assert 0.2 < np.mean(train) < 0.4 and not any(valid)


@pytest.mark.parametrize("options", [{"condition": ["style", "instruments"]}, {"infill": 0.5}])
def test_ranks_and_a_users_transform_see_the_same_rows(options):
    made = lambda **more: loaders(BAND, tokenizer="remi", bptt=256, **options, **more).train  # noqa: E731
    whole, parts = made(bs=4), [made(bs=2, rank=rank, world_size=2) for rank in range(2)]
    for batch, *shares in zip(whole, *parts, strict=True):
        assert all(torch.equal(batch[0][rank::2], share[0]) for rank, share in enumerate(shares))
    assert same_batches(made(), made(item_tfms=lambda score: score))


def test_instruments_are_those_that_play():
    dls = loaders(BAND, tokenizer="remi", condition="instruments", get_x=lambda score: score.select(["bass", "drums"]))
    row = dls.valid.new(bs=1).one_batch()[0][0]
    assert dls.vocab.textify(row[:3]) == f"instruments='{BAND[6].tracks[2, 0]}' instruments='drums' BOS_None"
    piece = noisy(dls).generate(condition={"instruments": ["drums"]}, n_tokens=60, seed=0)
    assert len(piece) and piece.is_drum.all()


def test_generate_follows_its_condition_after_an_export_and_keeps_it_in_every_row(tmp_path):
    torch.manual_seed(0)
    short = read_music([piece.trim_to_beat(2) for piece in TUNES])
    dls = loaders(
        short, condition="composer", transpose_range=None, bptt=20, splitter=EndSplitter(0.1), group_similar=False
    )
    learn = music_learner(dls, path=tmp_path)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(30)
    learn.show_results()
    learn.export()
    for composer, expected in (("Low", False), ("High", True)):
        piece = load_learner(tmp_path / "export.pkl").generate(condition={"composer": composer}, n_tokens=8, seed=0)
        assert (piece.to_npenc()[0, 0] > 60) == expected
    with pytest.raises(ValueError, match="knows no composer 'Bach', only High, Low"):
        learn.generate(condition={"composer": "Bach"})
    with pytest.raises(ValueError, match="no condition 'genre'. It has 'composer'"):
        learn.generate(condition={"genre": "jig"})
    firsts = []
    learn.model.tokens.register_forward_pre_hook(
        lambda _, ids: firsts.extend(ids[0][0, :1].tolist() * (ids[0].numel() > 1))
    )
    learn.generate(TUNES[1].append(TUNES[1]), condition={"composer": "High"}, n_tokens=30, seed=0)
    assert firsts == [313] * len(firsts) and len(firsts) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition": "genre"}, "columns are 'composer', 'year'"),
        ({"condition": "instruments"}, "needs a tokenizer"),
        ({"condition": ["year", "year"]}, "different columns"),
        ({"infill": 2}, "between 0 and 1"),
        ({"infill": 0.5, "backwards": True}, "next token"),
        ({"infill": 0.5, "batch_tfms": MaskMusic()}, "without infill"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        loaders(**options)


def test_the_command_line_takes_conditions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [piece.to_midi(f"midi/{number}.mid").name for number, piece in enumerate(TUNES)]
    rows = [f'{file},"{piece["composer"]}, J."' for file, piece in zip(files, TUNES, strict=True)]
    (tmp_path / "midi/metadata.csv").write_text("\n".join(["file,composer", *rows]))
    assert main("train music midi --condition composer --steps 2 --bs 2 --width 16 --depth 1 --out run".split()) == 0
    for value, status in (("Low, J.", 0), ("Low", 1)):
        assert main(["predict", "run/model.pkl", "--n-tokens", "9", "--condition", f"composer={value}"]) == status


# Infilling


def test_a_hole_is_whole_bars_moved_to_the_end_of_that_share_of_rows():
    items = read_music([midi(tune(seed, 400)) for seed in range(4)])
    plain, dls = (loaders(items, bptt=128, infill=share) for share in (0, 0.5))
    has_hole = []
    for before, after in zip(rows_of(plain.train, 6), rows_of(dls.train, 6), strict=True):
        before, after = (list(zip(*row, strict=True)) for row in (before, after))
        controls = [at for at, (token, *_) in enumerate(after) if token >= 312]
        has_hole.append(bool(controls))
        if not controls:
            assert after == before
        elif not any(token == 0 for token, *_ in before):  # Within one piece
            back, fill = controls
            assert after[back + 1 : fill] + after[fill + 1 :] + after[:back] == before[:-2]
            bars = {position // 16 for _, position, _ in after[fill + 1 :]}
            assert dls.vocab.textify([after[back][0], after[fill][0]]) == f"xxback xxfill{len(bars)}"
            assert not bars & {position // 16 for _, position, _ in after[:back] + after[back + 1 : fill]} - {0}
    assert 0.4 < np.mean(has_hole) < 0.6 and same_batches(plain.valid, dls.valid)


def test_rows_too_short_for_holes_are_announced():
    with pytest.warns(UserWarning, match="raise bptt"):
        loaders(BAND, tokenizer="remi", infill=0.5)


@pytest.mark.parametrize("name", ["remi", "tsd", "performance", "BPE", "midilike", "rests", "structured"])
@pytest.mark.parametrize("chosen", [None, "bass"])
def test_infilling_changes_only_the_chosen_notes(name, chosen, tmp_path):
    learn = noisy(loaders(BAND[:4], tokenizer=other(name) if name in OTHERS else name, bptt=256, infill=0.5))
    piece = BAND[0].trim_to_beat(4 * BAND[0].metres[0, 1])
    if chosen:  # Or the noise would seldom pick it
        piece = piece.select(["lead", chosen])
    bar, programs = piece.metres[0, 1], None if chosen is None else [int(piece.select(chosen).program[0])]
    filled = learn.infill(piece, bars=(1, 3), instruments=programs, top_k=None, top_p=1, seed=0)

    def parts(score):
        is_open = (score.time >= bar * 96) & (score.time < 3 * bar * 96)
        is_open &= np.isin(score.program, programs) if programs else True
        return score.notes[~is_open].tolist(), score.notes[is_open].tolist()

    assert parts(filled)[0] == parts(piece)[0] and [] != parts(filled)[1] != parts(piece)[1]
    assert replace(filled, notes=piece.notes) == piece
    back = ScoreItem.from_file(filled.to_midi(tmp_path / "a.mid"))
    assert played(back) == played(filled) and sorted(parts(back)[0]) == sorted(parts(piece)[0])


def test_infilling_a_tune_asks_the_model_as_it_was_trained():
    learn, piece = noisy(loaders(infill=0.5, bptt=128)), MusicItem.from_file(midi(tune(0, 30)))
    filled = learn.infill(piece, bars=(1, 3), seed=0)
    kept = [[note for note in in_steps(as_score_item(each)) if not 16 <= note[0] < 48] for each in (piece, filled)]
    assert isinstance(filled, MusicItem) and filled != piece and kept[0] == kept[1]
    following, marks = piece.ids[piece.positions >= 48][:32].tolist(), set()
    for ids, positions in learn.model.rows:
        assert ids[: len(following) + 1] == [*following, 312]
        for at in np.flatnonzero(np.array(ids) > 312):
            marks.add((ids[at] - 312, positions[at - 1] // 16, positions[at + 1] // 16))
    assert marks == {(2, 0, 1), (1, 1, 2)}
    for bars in ((2, 2), (0, 99), (-1, 2), 3, (0.5, 2)):
        with pytest.raises(ValueError, match="bars is a first bar"):
            learn.infill(piece, bars=bars)
    with pytest.raises(ValueError, match="infill=0.5"):
        noisy(loaders()).infill(piece, bars=(1, 2))


def test_bars_follow_an_upbeat_and_the_first_and_last_can_be_rewritten(tmp_path):
    (tmp_path / "a.abc").write_text("X:1\nM:4/4\nL:1/8\nK:C\nG|c8|d8|e8|\n")
    for tokenizer in ("remi", "musicautobot"):
        learn = noisy(loaders(tokenizer=tokenizer, infill=0.5, bptt=128))
        for bar, (start, end) in enumerate([(0, 0.5), (0.5, 4.5), (4.5, 8.5), (8.5, 12.5)]):
            before, after = (
                played(each)
                for each in (
                    ScoreItem.from_file(tmp_path / "a.abc"),
                    learn.infill(tmp_path / "a.abc", (bar, bar + 1), seed=0),
                )
            )
            assert [note for note in after if not start <= note[0] < end] == before[:bar] + before[bar + 1 :]


# Masking


@pytest.mark.parametrize("tokenizer", ["musicautobot", "remi", "performance"])
def test_masking_hides_a_share_of_the_notes_tokens_and_validation_is_fixed(tokenizer):
    items = read_music(pieces(40)) if tokenizer == "musicautobot" else BAND
    plain = loaders(items, tokenizer=tokenizer, y_offset=0)
    dls = loaders(items, tokenizer=tokenizer, batch_tfms=MaskMusic(0.5))
    (ids, _, targets), (before, _, _) = (np.array(rows_of(each.train)).transpose(1, 0, 2) for each in (dls, plain))
    is_selected = targets != -100
    assert (targets == before)[is_selected].all() and (ids == before)[~is_selected].all()
    names = np.array(dls.vocab.itos)
    assert 0.75 < np.isin(names[ids[is_selected]], ["xxmask", "MASK_None"]).mean() < 0.85
    assert 0.45 < is_selected[dls.vocab.pitch_of[before] >= 0].mean() < 0.55
    assert not any(
        name.startswith(("xx", "BOS", "EOS", "Bar", "Pos", "TimeShift")) for name in names[targets[is_selected]]
    )
    assert sorted(rows_of(dls.valid)) == sorted(rows_of(dls.valid.new(bs=1)))


def test_an_encoder_learns_the_masked_tokens():
    torch.manual_seed(0)
    learn = music_learner(loaders(BAND, tokenizer="remi", bs=16, batch_tfms=MaskMusic(), condition="style"))
    before = learn.validate()[0]
    learn.fit(3, 0.01)
    learn.show_results()
    assert learn.validate()[0] < 0.7 * before


# Pairs


@pytest.mark.parametrize("tokenizer", ["musicautobot", "remi", "tsd"])
def test_pairs_are_cut_at_the_same_bars_and_transposed_together(tokenizer):
    piece = BAND[0]
    bar, both = 4 * piece.metres[0, 1], lambda score: score.select(["lead", "chords"])
    dls = pairs(
        BAND[[0] * 4], {"group_similar": False}, both, tokenizer=tokenizer, target_positions=True, transpose_p=1
    )
    lead = {int(time) // 24: pitch for time, pitch in piece.select("lead").notes[:, [0, 2]].tolist()}
    spans, shifts = set(), set()
    for ids, positions, targets, target_positions in rows_of(dls.train, 6):
        heard, wanted = (
            {
                (at, dls.vocab.pitch_of[token])
                for token, at in zip(*part, strict=True)
                if token > 0 <= dls.vocab.pitch_of[token]
            }
            for part in ((ids, positions), (targets, target_positions))
        )
        bars = {at // bar for at, _ in heard}
        assert heard < wanted and bars == {at // bar for at, _ in wanted} and max(len(ids), len(targets)) <= 64
        assert {at for at, _ in heard} == {at for at in lead if at // bar in bars}
        spans.add((min(bars), max(bars)))
        shifts |= {pitch - lead[at] for at, pitch in heard}
    assert len(shifts) > 3 and len(spans) > 4


@pytest.mark.parametrize("bptt", [8, 64])
def test_validation_scores_each_token_of_a_pair_once(bptt):
    targets, tokenize = np.concatenate([row[2] for row in rows_of(pairs(bptt=bptt).valid)]), TokenizeScore("remi")
    assert targets[targets != -100].tolist() == [n for each in BAND[6:] for n in (1, *tokenize(each.select("bass")), 2)]


@pytest.mark.parametrize("tokenizer", ["musicautobot", "remi", "performance"])
def test_generate_adds_tracks_and_asks_the_model_as_it_was_trained(tokenizer, tmp_path):
    learn, melody = noisy(pairs(tokenizer=tokenizer, bptt=4000)), BAND[7].select("lead").trim_to_beat(6)
    piece = learn.generate(melody, instruments=None if tokenizer == "musicautobot" else [5], seed=0)
    assert piece.select(0) == melody and len(piece) > len(melody) + 2
    assert piece.time.max() < melody.notes[:, :2].sum(1).max()
    assert played(ScoreItem.from_file(piece.to_midi(tmp_path / "a.mid"))) == played(piece)
    n_ids, (ids, positions) = len(learn.dls.vocab), learn.model.rows[-1]
    now = 0
    for token, position in zip(ids[::-1], positions[::-1], strict=True):  # The melody is two beats ahead at most
        now = position if token < n_ids else now
        assert position <= now + 8
    assert sum(learn.dls.vocab.pitch_of[token - n_ids] >= 0 for token in ids if token >= n_ids) >= len(melody) - 2
    with pytest.raises(ValueError, match="needs a melody"):
        learn.generate()


@pytest.mark.parametrize("model", ["own", "gpt2", "whole"])
def test_a_learner_trains_on_pairs_sees_no_target_and_is_exported(model, tmp_path):
    torch.manual_seed(0)
    dls = pairs(bptt=None if model == "whole" else 32)
    network = gpt2(n_positions=64) if model == "gpt2" else MusicTransformer(dls.vocab, width=32, depth=1)
    learn = music_learner(dls, network, path=tmp_path)
    before = learn.validate()[0]
    learn.fit(6 if model == "whole" else 2, 0.02)
    learn.show_results()
    assert len(dls.one_batch()) == 3 and learn.validate()[0] < 0.7 * before
    assert learn.validate(dl=learn.dls.valid.new(bs=1))[0] == pytest.approx(learn.validate()[0], rel=1e-4)

    class Spoil(Callback):
        def before_batch(self):
            self.learn.yb = self.yb[0].where((torch.arange(self.yb[0].shape[1]) < 9) | (self.yb[0] < 0), 7), self.yb[1]

    honest, spoilt = learn.get_preds()[0], learn.get_preds(cbs=Spoil())[0]
    assert torch.allclose(honest[:, :10], spoilt[:, :10]) and not torch.allclose(honest[:, 10], spoilt[:, 10])
    learn.export()
    duet = load_learner(tmp_path / "export.pkl").generate(lead_of(BAND[7]), n_tokens=80, seed=0)
    assert duet.select(0) == lead_of(BAND[7]) != duet == learn.generate(lead_of(BAND[7]), n_tokens=80, seed=0)


@pytest.mark.parametrize("tokenizer", ["musicautobot", "remi", "tsd"])
def test_a_model_that_wants_to_end_piles_up_no_notes(tokenizer):
    learn = noisy(pairs(tokenizer=tokenizer))
    learn.model.waits[:] = False
    learn.model.bias.data[[name.startswith(("Program", "n")) for name in learn.dls.vocab.itos]] = 30
    learn.model.bias.data[learn.dls.vocab.eos_idx] = 60
    duet = learn.generate(lead_of(BAND[0]).trim_to_beat(12), seed=0)
    onsets = duet.time[duet.track > 0]
    assert len(set(onsets)) == len(onsets) > 3


# Crops beside a label


class Bag(nn.EmbeddingBag):
    def forward(self, ids, positions):
        assert ids.shape[1] <= 16 and ids.shape == positions.shape
        return super().forward(ids)


def composer_of(piece):
    return piece["composer"]


def classified(**options):
    dblock = DataBlock((MusicBlock(bptt=16), CategoryBlock), get_y=composer_of, splitter=EndSplitter(0.25))
    return dblock.dataloaders(TUNES, **{"bs": 3, "device": "cpu", **options})


def test_training_takes_crops_from_all_over_a_piece():
    crops = {tuple(row[0]) for row in rows_of(classified(bs=9).train, 200)}
    every = {tuple(piece.ids[at : at + 16]) for piece in TUNES[:9] for at in range(len(piece) - 15)}
    assert crops <= every and len(crops) > 0.9 * len(every)


@pytest.mark.parametrize("val_bs", [1, 3])
def test_a_stock_learner_pools_all_crops_of_a_piece(val_bs, tmp_path):
    learn = Learner(classified(val_bs=val_bs), model := Bag(312, 2), metrics=accuracy, path=tmp_path)
    learn.fit(1)
    expected = []
    for piece in TUNES[9:]:
        crops = torch.stack([piece.to_tensor()[:end][-16:] for end in range(16, len(piece) + 16, 16)])
        expected.append(model(crops, crops).mean(0))
    chances, labels = learn.get_preds()
    assert torch.allclose(chances, torch.stack(expected).softmax(1), atol=1e-6) and learn.model is model
    assert learn.validate()[0] == pytest.approx(nn.functional.cross_entropy(torch.stack(expected), labels).item(), 1e-5)
    learn.show_results()
    learn.export()
    assert torch.allclose(load_learner(tmp_path / "export.pkl").predict(TUNES[9])[2], chances[0], atol=1e-6)


# As a folder


@pytest.mark.parametrize("job", ["tunes", "performances", "masks", "pairs"])
def test_a_saved_folder_gives_the_same_learner(job, tmp_path):
    dls = {
        "tunes": lambda: loaders(condition=["composer", "year"], infill=0.5, bptt=64),
        "performances": lambda: loaders(BAND[:4], tokenizer="performance", condition="style", infill=0.5, bptt=256),
        "masks": lambda: loaders(batch_tfms=MaskMusic()),
        "pairs": pairs,
    }[job]()
    learn, own = music_learner(dls), [lead_of, bass_of] if job == "pairs" else []
    again = load_pretrained(learn.save_pretrained(tmp_path / "saved"), device="cpu", own=own)
    items = dls.valid_ds.items[:1]
    first, second = (each.validate(dl=validation_loader(each.dls, items)) for each in (learn, again))
    assert first == second
    if job != "masks":
        assert again.generate(items[0], n_tokens=9, seed=0) == learn.generate(items[0], n_tokens=9, seed=0)


# On a device


@pytest.mark.parametrize("job", ["holes", "masks", "pairs", "crops"])
def test_no_training_step_waits_for_the_device_and_the_verbs_run_there(job, sim):
    lone = {"items": BAND[:4], "tokenizer": "remi", "bptt": 256, "device": sim, "condition": "style"}
    if job == "crops":
        learn = Learner(classified(device=sim), Bag(312, 2))
        assert len(learn.get_preds()[0]) == 3
        return
    if job == "pairs":
        learn = music_learner(pairs(options={"device": sim}))
        assert len(learn.generate(BAND[0].select("lead"), n_tokens=9, seed=0))
    elif job == "holes":
        learn = music_learner(loaders(**lone, infill=0.5))
        assert len(learn.infill(BAND[0].trim_to_beat(6), (0, 1), seed=0))
    else:
        learn = music_learner(loaders(**lone, batch_tfms=MaskMusic()))
    assert job == "masks" or next(learn.model.parameters()).device.type == sim.type
    with learn.no_bar():
        learn.fit(1, cbs=(steps := simdevice.StepWaits()))
    assert steps.found == []
