"""Compressed files and JSON documents."""

import gzip
import json
import random

import polars as pl
import pyarrow as pa
import pytest

from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.formats.protocols import FormatError
from tests.engine.formats.files import drain, file_source, read_file

V = {"v": pl.Int32}
TEXT = {"v": pl.Int32, "s": pl.String}
CODECS = {"gzip": gzip.compress, "zstd": lambda data: pa.compress(data, "zstd", asbytes=True)}


def lines(*numbers):
    return "".join(f'{{"v": {number}}}\n' for number in numbers).encode()


@pytest.mark.parametrize("compress", CODECS.values(), ids=CODECS)
def test_compressed_text_reads_as_the_plain_text_does(tmp_path, compress):
    content = b'Report\nv,s\n1,"two\nlines"\nx,y\n3,"open\n4,last'
    plain = read_file(tmp_path, content, TEXT, {"format": "csv"})
    assert plain[0] == [(1, "two\nlines"), (4, "last")]
    assert read_file(tmp_path, compress(content[:15]) + compress(content[15:]), TEXT, {"format": "csv"}) == plain
    assert read_file(tmp_path, compress(b""), V) == ([], [])


def test_a_large_file_is_resumed_in_the_middle(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(lines(*range(300_000)), 1))
    source = file_source(tmp_path, V)
    [(shard, end)] = source.end_offsets().items()
    first = source.read(shard, source.earliest_offset(shard), end, 200_000, 1 << 30)
    assert source.backlog(shard, first.end, end) > 0
    positions = {shard: first.end}
    assert drain(file_source(tmp_path, V), positions, max_bytes=300_001)[0] == [
        (n,) for n in range(first.count, 300_000)
    ]
    assert source.backlog(shard, positions[shard], end) == 0


def test_a_compressed_file_may_grow_but_not_change(tmp_path):
    (path := tmp_path / "a").write_bytes(gzip.compress(lines(1, 2)))
    positions = {}
    assert drain(file_source(path, V), positions)[0] == [(1,), (2,)]
    assert drain(file_source(path, V), positions)[0] == []
    path.write_bytes(path.read_bytes() + gzip.compress(lines(3)))
    assert drain(file_source(path, V), positions)[0] == [(3,)]
    for other in (lines(4, 5, 6, 7), lines(1)):
        path.write_bytes(gzip.compress(other))
        with pytest.raises(DataLossError, match="replaced"):
            drain(file_source(path, V), positions)


@pytest.mark.parametrize("compress", CODECS.values(), ids=CODECS)
def test_a_truncated_file_is_an_error(tmp_path, compress):
    with pytest.raises(FormatError, match="data cannot be decompressed"):
        read_file(tmp_path, compress(lines(*range(1000)))[:-20], V)


def test_an_endless_line_is_refused_before_it_fills_the_memory(tmp_path):
    with pytest.raises(FormatError, match=r"Line 1 of .* has more than"):
        read_file(tmp_path, CODECS["zstd"](b"x" * (1 << 24)) * 1000, V)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_an_array_of_objects(tmp_path, indent, compress):
    generator = random.Random(1)
    rows = [(n, "".join(generator.choices('"\\[]{},\n é', k=n))) for n in range(30)]
    document = json.dumps([{"v": v, "s": s, "more": [{"a": []}]} for v, s in rows], indent=indent, ensure_ascii=False)
    content = ("\ufeff\n" + document + "\n").replace("\n", "\r\n").encode()
    assert read_file(tmp_path, compress(content), TEXT) == (rows, [])


def test_an_array_larger_than_a_buffer(tmp_path):
    rows = [(n, '\\"],' * (n % 7)) for n in range(100_000)]
    (tmp_path / "a").write_text(json.dumps([{"v": v, "s": s} for v, s in rows]))
    assert drain(file_source(tmp_path, TEXT), max_bytes=700_001) == (rows, [])


@pytest.mark.parametrize(
    ("content", "numbers", "rejected"),
    [
        ("[]", [], []),
        ('[{"v": 1}, {"v": "x"}, 7, {"v": 4}, {"v"', [1, 4], [2, 3, 5]),
        ('[\n{"v": "open,\n"w": 1},\n{"v": 2}]', [2], [1]),
        ('{\n  "v": 1\n}\n{\n  "v": 2\n}\n', [1, 2], []),
        ('[{"v": 1}]\n{"v": 2\n{"v": 3}\n', [3], [1, 2]),
    ],
)
def test_a_bad_record_of_a_document_is_rejected_alone(tmp_path, content, numbers, rejected):
    rows, rejects = read_file(tmp_path, content, V)
    assert ([v for (v,) in rows], [place for place, *_ in rejects]) == (numbers, rejected)
