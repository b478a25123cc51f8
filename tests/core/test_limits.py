"""The limits that only some formats meet."""

import gzip
import zipfile

import numpy as np
import pytest

from fastbunch import DataError, Limits
from fastbunch.cli import main
from fastbunch.music import read_music
from fastbunch.strokes import read_strokes
from fastbunch.text import read_text
from helpers import quietly
from music.making import SCORES, midi

SMALL = Limits(max_unpacked_bytes=500)


def test_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.mxl", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("META-INF/container.xml", '<container><rootfile full-path="a.xml"/></container>')
        archive.writestr("a.xml", SCORES["musicxml"])
    np.savez_compressed(tmp_path / "cat.npz", train=np.tile([[1, 2, 0], [3, -1, 1]], (50, 1, 1)))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"again " * 100_000))
    for read in (read_music, read_strokes, read_text):
        with quietly():  # Each reader names the files of the others
            assert len(read(tmp_path))
        with pytest.raises(DataError, match="unpacks to .* over the limit max_unpacked_bytes=500"):
            read(tmp_path, limits=SMALL)


def test_ordinary_compressed_text_may_unpack_to_more(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(map(str, range(999))).encode()))
    assert len(read_text(tmp_path, unit="line", limits=SMALL)) == 999


def test_the_length_of_a_piece_and_the_flag(tmp_path, capsys):
    (tmp_path / "long.mid").write_bytes(midi([(0, 60, 4), (2**20 + 1, 60, 4)]))
    assert main(["check", "music", str(tmp_path)]) == 1
    assert "long.mid: lasts 1,048,577 sixteenths, over the limit max_piece_steps" in capsys.readouterr().err
    assert main(["check", "music", str(tmp_path), "--max-piece-steps", str(2**21)]) == 0


def test_bad_limits():
    with pytest.raises(ValueError, match="max_nesting"):
        Limits(max_nesting=0)
    with pytest.raises(TypeError, match="fastbunch.Limits"):
        read_text(["some text"], limits={"max_nesting": 3})
