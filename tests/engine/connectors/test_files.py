import os
import threading
from datetime import datetime
from decimal import Decimal

import polars as pl
import pytest

from rsqldb_engine.connectors.files import FileSource
from rsqldb_engine.connectors.topic.metadata import Metadata
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.formats.protocols import MAX_MESSAGE_BYTES, FormatError
from tests.engine.formats.decoding import reading
from tests.engine.formats.files import drain, file_source, read_file

V = {"v": pl.Int32}


def write(path, *numbers, mode="w"):
    path.parent.mkdir(exist_ok=True)
    with path.open(mode) as file:
        file.writelines(f'{{"v": {number}}}\n' for number in numbers)


def test_a_reject_has_its_line_and_text(tmp_path):
    rows, rejects = read_file(tmp_path, b'{"v": 1}\r\n\r\n{"v": "\xff"}\r\n{"v": 2}', V)
    assert (rows, rejects) == ([(1,), (2,)], [(3, "the text is not UTF-8; save it as UTF-8", '{"v": "?"}')])


def test_a_file_larger_than_a_window(tmp_path):
    write(tmp_path / "a", *range(200_000))
    assert drain(file_source(tmp_path, V), max_bytes=700_001) == ([(n,) for n in range(200_000)], [])


def test_a_line_above_the_limit_is_rejected_alone(tmp_path):
    (tmp_path / "a").write_bytes(b"x" * (MAX_MESSAGE_BYTES + 1) + b'\n{"v": 1}')
    rows, [(line, reason, text)] = drain(file_source(tmp_path, V))
    assert (rows, line, text) == ([(1,)], 1, "x" * 1024)
    assert "above the limit" in reason


@pytest.mark.parametrize(("path", "numbers"), [("", [1, 2, 3]), ("*.json", [1]), ("**/*.json", [1, 3]), ("b[1]", [2])])
def test_folders_and_globs(tmp_path, path, numbers):
    for number, name in enumerate(["a.json", "b[1]", "c/d.json", ".hidden.json", "_SUCCESS"], 1):
        write(tmp_path / name, number)
    assert drain(file_source(tmp_path / path, V))[0] == [(number,) for number in numbers]


@pytest.mark.parametrize(
    ("path", "message"), [("nowhere", "no file or folder .*nowhere"), ("*.csv", "No file matches")]
)
def test_a_missing_path_is_named(tmp_path, path, message):
    with pytest.raises(FormatError, match=message):
        file_source(tmp_path / path, V).start_offsets()


@pytest.mark.parametrize(("content", "message"), [("{}".encode("utf-16"), "UTF-16"), (b"\xfd7zXZ\0", "compressed")])
def test_a_file_that_is_not_text_says_what_it_is(tmp_path, content, message):
    with pytest.raises(FormatError, match=message):
        read_file(tmp_path, content, V)


@pytest.mark.parametrize("name", ["json", "csv"])
@pytest.mark.parametrize("wanted", [[], ["v"]])
def test_pieces_of_several_files_are_decoded_together(tmp_path, name, wanted):
    contents = {"json": ['{"v":1}\n"\n', '\n"x\n{"v":2}'], "csv": ['v\n1\n"\n', 'w;v\n"x\n0;2']}[name]
    for file, content in zip("ab", contents, strict=True):
        (tmp_path / file).write_text(content)
    options = {"path": str(tmp_path), "format": name}
    source = FileSource(reading(V, options, wanted), {"line": Metadata("offset", pl.Int64())})
    pieces = []
    for shard, end in source.end_offsets().items():
        start = source.earliest_offset(shard)
        while piece := source.read(shard, start, end, 10, 1000):
            pieces.append(piece)
            start = piece.end
    rows = source.decode(pieces)
    assert rows.frame["line"].to_list() == [1 + (name == "csv"), 3]
    assert rows.describe(rows.errors["_index"].reverse()).rows() == [
        (str(tmp_path / "b"), 2, '"x'),
        (str(tmp_path / "a"), 2 + (name == "csv"), '"'),
    ]


def test_it_goes_on_where_it_stopped(tmp_path):
    (tmp_path / "a").write_text('{"v": 1}')
    positions = {}
    assert drain(file_source(tmp_path, V), positions)[0] == [(1,)]
    with (tmp_path / "a").open("a") as file:
        file.write('\n{"v": 2}\nbroken\n')
    write(tmp_path / "b", 3)
    rows, rejects = drain(file_source(tmp_path, V), positions)
    assert (rows, rejects[0][0]) == ([(2,), (3,)], 3)
    assert drain(file_source(tmp_path, V), positions) == ([], [])


@pytest.mark.parametrize(
    ("numbers", "message"), [([], "shrunk"), ([1], "shrunk"), ([3, 4], "replaced"), ([3, 4, 5], "replaced")]
)
def test_a_changed_file_is_reported(tmp_path, numbers, message):
    write(tmp_path / "a", 1, 2)
    drain(file_source(tmp_path, V), positions := {})
    write(tmp_path / "a", *numbers)
    with pytest.raises(DataLossError, match=message):
        drain(file_source(tmp_path, V), positions)


def test_a_watched_file_wakes_the_job_and_keeps_back_half_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr("rsqldb_engine.connectors.files.source._SETTLED_SECONDS", 3600)
    source, woken = file_source(tmp_path, V, {"source.monitor-interval": "10 ms"}), threading.Event()
    stop = source.watch(woken.set)
    (tmp_path / "a").write_text('{"v": 1}\n{"v": 2}')
    assert woken.wait(30)
    stop()
    assert not source.bounded
    assert drain(source, positions := {}) == ([(1,)], [])
    os.utime(tmp_path / "a", (0, 0))
    assert drain(source, positions) == ([(2,)], [])


def test_parquet_columns_are_matched_by_name_and_converted(tmp_path):
    stored = {
        "ID": [1, 2**40, 3],
        "at": pl.Series([datetime(2025, 1, 1)] * 3, dtype=pl.Datetime("ns")),
        "price": [1.5, 2.0, None],
        "who": pl.Series([{"NAME": "a"}, None, None], dtype=pl.Struct({"NAME": pl.Categorical})),
    }
    pl.DataFrame(stored).write_parquet(tmp_path / "a")
    columns = {"id": pl.Int32, "at": TIMESTAMP, "price": pl.Decimal(5, 2), "who": pl.Struct({"name": pl.String}), **V}
    for max_rows in (1, 10):
        rows, [(row, reason, text)] = drain(file_source(tmp_path, columns, {"format": "parquet"}), max_rows=max_rows)
        assert rows == [
            (1, datetime(2025, 1, 1), Decimal("1.50"), {"name": "a"}, None),
            (3, datetime(2025, 1, 1), None, None, None),
        ]
        assert (row, reason) == (2, "column id: '1099511627776' is not an INT")
        assert text.startswith('{"ID":1099511627776,')
    assert drain(file_source(tmp_path, columns, {"format": "parquet"}, wanted=[]))[0] == [()] * 3


def test_a_file_that_is_not_parquet_is_named(tmp_path):
    with pytest.raises(FormatError, match="data cannot be read as Parquet"):
        read_file(tmp_path, "v\n1\n", V, {"format": "parquet"})
