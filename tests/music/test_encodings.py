"""Without `tokenizer=`, files get an encoding that holds what is in them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fastai.data.block import DataBlock
from fastai.data.transforms import EndSplitter, get_files

from fastbunch import DataError, DataWarning
from fastbunch.cli import main
from fastbunch.music import (
    MusicBlock,
    MusicDataBunch,
    MusicItem,
    MusicVocab,
    ScoreItem,
    TokenizeScore,
    demo_scores,
    read_music,
    read_scores,
)
from helpers import quietly, same_batches
from music.making import tune
from music.tokenizers_used import played

FULL = TokenizeScore("remi-full")


def score(seed, program=0, velocities=(79,), ticks=120, more=(), **tables):
    notes = [
        [at * ticks, length * ticks, pitch, velocities[at % len(velocities)], 0] for at, pitch, length in tune(seed)
    ]
    tracks = [[program, 0], [0, 1]][: 1 + any(note[-1] for note in more)]
    return ScoreItem(np.array([*notes, *more], np.int32), np.array(tracks, np.int32), 480, **tables)


def written(folder, scores):
    for number, each in enumerate(scores):
        each.to_midi(folder / f"{number:02}.mid")
    return folder


def scored_notes(dls):
    """The notes that the validation loader asks the model for."""
    targets = torch.cat([batch[-1] for batch in dls.valid.new(bs=1)]).flatten()
    pieces = np.split(ids := targets[targets != -100].numpy(), np.flatnonzero(ids == dls.vocab.eos_idx)[:-1] + 1)
    return [played(dls.vocab.decode(each)) for each in pieces]


TUNES = [score(seed) for seed in range(12)]
DRUMS_ALONE = replace(TUNES[0], tracks=np.array([[0, 1]], np.int32))
NOT_PLAIN = {
    "one drum": [*TUNES[1:], score(0, more=[[0, 120, 36, 79, 1]])],
    "a piece of drums alone": [*TUNES[1:], DRUMS_ALONE],
    "only such a piece": [DRUMS_ALONE],
    "a note off the piano": [*TUNES[1:], score(0, more=[[9600, 120, 120, 79, 0]])],
    "instruments": [score(seed, program=seed) for seed in range(12)],
    "dynamics": [score(seed, velocities=range(31, 120, 8)) for seed in range(12)],
    "triplets": [score(seed, ticks=80) for seed in range(12)],
}


@pytest.mark.parametrize("name", NOT_PLAIN)
def test_every_note_reaches_the_model_as_it_is(name, tmp_path, capsys):
    folder = written(tmp_path, NOT_PLAIN[name])
    dls = MusicDataBunch.from_source(folder, errors="raise", valid_pct=0, n_workers=0)
    assert capsys.readouterr().err.count('tokenizer="remi-full"') == 1
    batch = dls.test_dl(sorted(folder.glob("*.mid"))).one_batch()
    assert [played(dls.vocab.decode(ids)) for ids in batch[0]] == [played(each) for each in NOT_PLAIN[name]]


def test_plain_tunes_keep_the_312_ids_and_their_warning(tmp_path, capsys):
    folder = written(tmp_path, [score(seed, program=73, velocities=(105, 80, 95, 80)) for seed in range(12)])
    (folder / "page.mid").write_text("<html>")
    with pytest.warns(DataWarning, match="page.mid") as caught:
        dls = MusicDataBunch.from_source(iter(sorted(folder.glob("*.mid"))), n_workers=0)
    assert dls.vocab == MusicVocab() and isinstance(dls.train_ds[0][0], MusicItem) and len(caught) == 1
    assert capsys.readouterr().err.count('tokenizer="musicautobot"') == 1
    with pytest.raises(DataError, match="page.mid"):
        MusicDataBunch.from_source(folder, errors="raise", n_workers=0)


@pytest.fixture
def band(tmp_path):
    return written(tmp_path / "band", demo_scores(8))


def test_a_declared_block_chooses_too(band, tmp_path):
    expected = [played(piece) for piece in demo_scores(8)[6:]]
    for get_items in (read_scores, lambda folder: get_files(folder).sorted()):
        dls = DataBlock(MusicBlock, get_items=get_items, splitter=EndSplitter(0.25)).dataloaders(band, bs=2)
        assert scored_notes(dls) == expected
    dls = DataBlock(MusicBlock, get_items=get_files).dataloaders(written(tmp_path / "tunes", TUNES), bs=2)
    assert dls.vocab == MusicVocab() and isinstance(dls.train_ds[0][0], MusicItem)


def test_the_312_ids_can_be_asked_for(band):
    options = {"splitter": EndSplitter(0.25), "bs": 2}
    with quietly():
        read = MusicDataBunch.from_source(read_music(band), **options)
        named = MusicDataBunch.from_source(band, tokenizer="musicautobot", **options)
        transformed = MusicDataBunch.from_source(read_scores(band), item_tfms=TokenizeScore("musicautobot"), **options)
    assert read.vocab == MusicVocab() and same_batches(read.valid, named.valid)
    assert same_batches(read.valid, transformed.valid)
    with pytest.raises(ValueError, match="clean is for the 312 ids"):
        MusicDataBunch.from_source(band, tokenizer="remi", clean=True)


def test_a_second_source_gets_the_encoding_of_the_first(band, tmp_path):
    flutes = [score(seed, program=73) for seed in range(3)]
    dls = MusicDataBunch.from_source(band, valid=written(tmp_path / "flutes", flutes), bs=2)
    assert scored_notes(dls) == [played(each) for each in flutes]


def test_the_command_line_prepares_trains_and_scores_a_band_unasked(band, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main("prepare music band --out ready".split()) == 0
    with monkeypatch.context() as patch:
        patch.setattr("fastbunch.music.tokenizing.streams._tokenized", None)
        assert MusicDataBunch.from_source("ready").vocab == FULL.vocab
    assert main("train music band --steps 2 --bs 2 --width 16 --depth 1 --out run".split()) == 0
    assert len(ScoreItem.from_file("run/sample.mid")) and main("evaluate run/model.pkl ready".split()) == 0


def test_pedals_metres_and_long_notes_come_back():
    tables = {
        "pedals": np.array([[0, 960, 0], [960, 1200, 0]], np.int32),
        "metres": np.array([[0, 7, 8], [1680, 2, 2]], np.int32),
    }
    piece = score(0, program=4, more=[[19_200, 19_200, 5, 79, 0]], **tables)
    back = FULL.decode(FULL(piece))
    scale = 480 / back.ticks_per_quarter
    assert (back.notes * [scale, scale, 1, 1, 1]).tolist() == piece.notes.tolist()
    assert (back.pedals * [scale, scale, 1]).tolist() == piece.pedals.tolist()
    assert (back.metres * [scale, 1, 1]).tolist() == piece.metres.tolist()
    with pytest.warns(DataWarning, match="leaves out 2 presses of the pedal"):
        MusicDataBunch.from_source(score(0, pedals=tables["pedals"]), tokenizer="remi", valid_pct=0)


@pytest.mark.parametrize(("name", "chosen"), [("freedoom.tar.xz", "remi-full"), ("maestro", "performance")])
def test_real_bands_and_performances_lose_no_note(reference_data, name, chosen):
    with quietly():
        dls = MusicDataBunch.from_source(reference_data / "music" / name, valid_pct=0, n_workers=0)
    scores = dls.train_ds.items
    back = [FULL.decode(FULL(each)) for each in scores]
    assert dls.vocab == TokenizeScore(chosen).vocab and list(map(len, back)) == scores.lengths.tolist()
    assert sum(len(each.pedals) for each in back) >= 0.9 * scores.column("pedals")[2].sum() > 0
