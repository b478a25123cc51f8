import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastbunch import DataError, Limits, Source
from fastbunch.core.io.records import json_lines
from fastbunch.core.io.tables import read_table

CELLS = st.text('xy é,;|\t"\n', min_size=1).filter(str.strip)


def rows_of(data, **options):
    return read_table(Source("a.csv", data), **options)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"), st.sampled_from([0, csv.QUOTE_ALL]))
def test_what_csv_writes_is_read_back(rows, delimiter, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("Id", "Text"), *rows])
    assert rows_of(file.getvalue().encode()) == [{"id": a, "text": b} for a, b in rows]


def test_joined_files_and_short_rows():
    assert rows_of(b"a,b\n1,2\nA,B\n3") == [{"a": "1", "b": "2"}, {"a": "3", "b": ""}]
    assert [value for _, value in json_lines(['"a\u2028b"\n\ufeff2'], Limits())] == ["a\u2028b", 2]


def test_a_row_of_data_is_not_taken_for_the_header():
    assert len(rows_of(b"id,kind\n1,text\n2,image", wanted=["text"])) == 2
    assert len(rows_of(b"id,note\n1,plain; text\n2,none", wanted=["text"])) == 2


def test_what_cannot_be_read_is_explained():
    limit = csv.field_size_limit()
    for data, reason in [(b"\n \n", "empty"), (b"text,Text\n1,2", "two columns"), (b"a,b\n1,2,3", "line 2: 3 fields")]:
        with pytest.raises(DataError, match=reason):
            rows_of(data, wanted=["text"])
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
def test_blank_lines_survive_every_kind_of_line_end(newline):
    assert Source("a.txt", "a\n\nb\n".replace("\n", newline).encode()).text() == "a\n\nb\n"
