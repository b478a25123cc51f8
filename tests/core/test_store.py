import io
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastbunch import DataError
from fastbunch.core.data import store
from fastbunch.core.data.store import Column, open_store, pack, write_store
from fastbunch.core.io.arrays import parse_npy

records = st.lists(st.tuples(st.text(), st.lists(st.integers(0, 255), max_size=9)), min_size=1, max_size=12)


@pytest.fixture
def path(tmp_path):
    write_store(tmp_path / "store.npz", [pack([{"ids": np.arange(5000)}])], dict)
    return tmp_path / "store.npz"


@given(records, st.integers(1, 5))
def test_records_come_back_whatever_the_chunks(tmp_path, rows, size):
    rows = [{"name": name, "points": np.array(values, np.float32).repeat(3).reshape(-1, 3)} for name, values in rows]
    write_store(tmp_path / "s.npz", (pack(rows[at : at + size]) for at in range(0, len(rows), size)), dict)
    opened = open_store(tmp_path / "s.npz")
    assert len(opened) == len(rows) and opened.columns["points"].values.ctypes.data % 64 == 0
    for number, row in enumerate(rows):
        assert opened.field("name", number) == row["name"]
        assert np.array_equal(opened.field("points", number), row["points"])


@given(st.integers(0, 10**6), st.integers(1, 255))
def test_a_changed_byte_is_noticed_or_harmless(tmp_path, at, bits):
    write_store(tmp_path / "s.npz", [pack([{"ids": np.arange(9)}])], lambda: {"kind": "x"})
    data = bytearray((tmp_path / "s.npz").read_bytes())
    data[at % len(data)] ^= bits
    (tmp_path / "s.npz").write_bytes(data)
    try:
        opened = open_store(tmp_path / "s.npz")
    except DataError as error:
        assert "s.npz" in str(error)
    else:
        assert opened.field("ids", 0).tolist() == list(range(9)) and opened.meta == {"kind": "x"}


def test_a_mapped_store_pickles_as_its_path_and_notices_a_swap(path):
    pickled = pickle.dumps(open_store(path))
    assert len(pickled) < 500 and len(pickle.loads(pickled).field("ids", 0)) == 5000
    write_store(path, [pack([{"ids": np.arange(5000) + 1}])], dict)
    with pytest.raises(DataError, match="changed since it was opened"):
        pickle.loads(pickled)


def test_offsets_that_point_outside_are_refused(path):
    write_store(path, [{"ids": Column(np.arange(3), np.array([0, 99]))}], dict)
    with pytest.raises(DataError, match="offsets of ids"):
        open_store(path)


def test_a_later_format_is_refused_with_advice(path, monkeypatch):
    monkeypatch.setattr(store, "FORMAT_VERSION", 0)
    with pytest.raises(DataError, match="format 1 by a later fastbunch; upgrade"):
        open_store(path)


def as_npy(pickled):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": (2,)})
    return file.getvalue() + pickled


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_object_arrays_load_as_numpy_would(protocol):
    parts = [np.arange(6, dtype=">i2").reshape(2, 3), np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.zeros((0, 2))]
    pickled = pickle.dumps(np.fromiter([*parts, np.int32(7), 8], object), protocol)
    *arrays, scalar, number = parse_npy(as_npy(pickled))
    assert all(np.array_equal(a, b) for a, b in zip(arrays, parts, strict=True)) and (scalar, number) == (7, 8)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(DataError, match="only arrays are loaded"):
        parse_npy(as_npy(pickle.dumps(np.array([MakesAFolder(), 1], object))))
    assert not (tmp_path / "made").exists()


def test_a_header_cannot_claim_more_than_the_file_holds():
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": (10**15,)})
    with pytest.raises(DataError, match="cut off"):
        parse_npy(file.getvalue())
