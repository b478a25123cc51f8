import io
import wave

import mido
import pytest
import torch

from fastbunch import DataError
from fastbunch.music import MusicItem, MusicVocab
from music.making import body, item

PIECE = item("n64 d4 n48 d12 xxsep d4 n62 d4 xxsep d4 n60 d2")


def test_conversions():
    assert PIECE.to_npenc().tolist() == [[64, 4], [48, 12], [-1, 4], [62, 4], [-1, 4], [60, 2]]
    assert PIECE.to_tensor().dtype == torch.int64 and MusicItem(PIECE.to_tensor()) == PIECE
    assert MusicItem.from_npenc(PIECE.to_npenc()) == MusicItem.from_text(PIECE.to_text()) == PIECE
    assert MusicItem.from_npenc([]).to_text() == "xxbos xxpad"


def test_long_gaps_are_split_and_long_notes_refused():
    assert body(MusicItem.from_npenc([[-1, 175], [60, 4]])) == "xxsep d160 xxsep d15 n60 d4"
    with pytest.raises(DataError, match="161 sixteenths"):
        MusicItem.from_npenc([[60, 161]])


@pytest.mark.parametrize(("text", "shift"), [("n125 d4", 5), ("n2 d4", -3), ("n108 d4", 1), ("n21 d4", -1)])
def test_transposing_never_makes_other_tokens(text, shift):
    with pytest.raises(ValueError, match="off the piano"):
        item(text).transpose(shift)
    assert item(text).transpose(0) == item(text)


def test_remove_eos():
    ended = MusicItem.from_npenc(PIECE.to_npenc(), add_eos=True)
    assert ended.to_text().endswith("d2 xxeos") and ended.remove_eos() == PIECE == PIECE.remove_eos()


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ("n60 d4", "n62 d4", "n60 d4 xxsep d4 n62 d4"),
        ("n48 d16 xxsep d4 n60 d4", "n62 d4", "n48 d16 xxsep d4 n60 d4 xxsep d12 n62 d4"),
        ("n60 d4 xxeos", "xxsep d2 n62 d4 xxeos", "n60 d4 xxsep d6 n62 d4 xxeos"),
        ("n60 d4 xxsep d1", "n62 d4", "n60 d4 xxsep d1 n62 d4"),
        ("n60 d128", "xxsep d40 n62 d4", "n60 d128 xxsep d160 xxsep d8 n62 d4"),
        ("", "n62 d4", "n62 d4"),
        ("n60 d4", "", "n60 d4"),
    ],
)
def test_append_joins_in_time_under_one_prefix(first, second, joined):
    assert item(first).append(item(second)) == item(joined)


@pytest.mark.parametrize(
    ("beat", "include_last_sep", "kept"),
    [
        (0, False, ""),
        (0, True, ""),
        (1, False, "n64 d4 n48 d12"),
        (1, True, "n64 d4 n48 d12 xxsep d4"),
        (2, False, "n64 d4 n48 d12 xxsep d4 n62 d4"),
        (99, False, body(PIECE)),
    ],
)
def test_trim_to_beat(beat, include_last_sep, kept):
    assert PIECE.trim_to_beat(beat, include_last_sep=include_last_sep) == item(kept)


def test_masks_take_a_half_open_range_and_keep_positions():
    assert body(PIECE.mask_pitch((1, 2))) == "n64 d4 n48 d12 xxsep d4 xxmask d4 xxsep d4 n60 d2"
    assert body(PIECE.mask_duration((None, 1))) == "n64 xxmask n48 xxmask xxsep xxmask n62 d4 xxsep d4 n60 d2"
    assert PIECE.mask_duration().positions.tolist() == PIECE.positions.tolist()
    assert MusicItem(PIECE.mask_duration().ids).positions.max() == 0


def test_pad_to():
    assert PIECE.pad_to(4) == item("n64 d4")
    padded = PIECE.pad_to(16)
    assert (padded.ids[-3:].tolist(), padded.positions[-3:].tolist()) == ([139, 1, 1], [8, 0, 0])


@pytest.mark.parametrize("text", ["d4 n60 d4", "n60 n62 d4", "n60 xxsep d4", "n60 d4 n62", "xxmask d4"])
def test_malformed_tokens_are_not_decoded(text, tmp_path):
    with pytest.raises(DataError, match="token"):
        item(text).to_midi(tmp_path / "out.mid")
    assert not list(tmp_path.iterdir())


def test_the_export_is_piano_in_four_four_at_120_and_keeps_unisons(tmp_path):
    file = mido.MidiFile(item("n60 d4 n60 d8").to_midi(tmp_path / "new folder" / "é.mid"))
    messages = [message for track in file.tracks for message in track]
    assert {message.program for message in messages if message.type == "program_change"} == {0}
    assert [(m.numerator, m.denominator) for m in messages if m.type == "time_signature"] == [(4, 4)]
    assert sum(message.type == "note_on" and message.velocity > 0 for message in messages) == 2
    assert file.length == pytest.approx(1.0, abs=0.01)


def test_the_piano_roll_has_each_note_in_its_place():
    boxes = [path.get_extents().bounds for path in PIECE.show(title="$1^$").collections[0].get_paths()]
    assert boxes == [(0, 63.5, 1, 1), (0, 47.5, 3, 1), (1, 61.5, 1, 1), (2, 59.5, 0.5, 1)]
    item("").show().figure.canvas.draw()


def test_audio_lasts_as_long_as_the_piece():
    with wave.open(io.BytesIO(PIECE.play(bpm=60, sample_rate=8000).data)) as audio:
        assert audio.getnframes() / audio.getframerate() == pytest.approx(3, abs=0.1)


def test_every_operation_follows_the_vocabulary():
    vocab = MusicVocab(MusicVocab().itos[::-1])
    for operation in (
        lambda x: x.transpose(3),
        lambda x: x.append(PIECE),
        lambda x: x.trim_to_beat(2).pad_to(20).mask_pitch(),
    ):
        assert operation(PIECE.with_vocab(vocab)) == operation(PIECE).with_vocab(vocab)
