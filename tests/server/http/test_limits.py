"""No body, reply or connection takes the server down."""

import gzip
import io
import json
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import polars as pl
import pyarrow as pa
import pytest

from rsqldb_server.clients import request_bodies
from rsqldb_server.http.requests import arrow_bodies
from tests.server.serving import served, until

LINES = b"".join(b'{"n": %d}\n' % number for number in range(50_000))
MIB = 1 << 20


def post(api, body, status=200, coding=None):
    headers = {"content-encoding": coding} if coding else {}
    reply = api.call("POST", "/topics/t/messages", status, content=body, headers=headers)
    return reply["messages"] if status == 200 else reply["error"]["message"]


def arrow(table, compression="zstd", new=pa.ipc.new_stream):
    written = io.BytesIO()
    with new(written, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return written.getvalue()


def connect(api):
    return socket.create_connection(("127.0.0.1", int(api.url.rpartition(":")[2])), timeout=30)


def is_closed(client):
    try:
        return client.recv(1) == b""
    except ConnectionError:
        return True


def test_a_compressed_body_is_unpacked(api):
    packed = {
        "gzip": gzip.compress(LINES[:1000]) + gzip.compress(LINES[1000:]),
        "deflate": zlib.compress(LINES),
        "ZSTD": pa.compress(LINES, "zstd", asbytes=True),
        "br": pa.compress(LINES, "brotli", asbytes=True),
        "identity": LINES,
    }
    for coding, body in packed.items():
        assert post(api, body, coding=coding) == 50_000
    assert api.get("/topics/t/messages") == LINES.decode() * len(packed)
    reply = api.call("POST", "/query", content=gzip.compress(b"SELECT 1 AS x"), headers={"content-encoding": "gzip"})
    assert reply["rows"] == [{"x": 1}]


def test_a_body_that_cannot_be_unpacked_within_the_limit_stores_nothing(tmp_path):
    with served(tmp_path, max_body_bytes=100_000) as api:
        assert "once it is unpacked" in post(api, gzip.compress(b"x" * 100_001), 413, "gzip")
        for body in (b"plain text", gzip.compress(LINES[:5000])[:-20]):
            assert "not gzip" in post(api, body, 400, "gzip")
        for coding in ("compress", "gzip, gzip"):
            assert coding in post(api, b"x", 415, coding)
        assert api.get("/topics") == []


def test_a_body_has_a_limited_number_of_messages(tmp_path):
    with served(tmp_path, max_body_messages=3) as api:
        for body in (b"\n" * 4, b"1\n2\n3\n4", arrow(pa.table({"n": [1, 2, 3, 4]}))):
            assert "max_body_messages" in post(api, body, 413)
        assert post(api, b"1\n2\n3\n") == 3


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", ["zstd", "lz4", None])
def test_the_size_of_an_arrow_body_is_known_before_it_is_unpacked(new, compression):
    table = pa.table({"s": ["x" * 1000] * 1000, "d": pa.array(["y" * MIB] + ["z"] * 999).dictionary_encode()})
    body = arrow(table, compression, new)
    assert arrow_bodies.unpacks_to_more(body, table.nbytes - 1)
    assert not arrow_bodies.unpacks_to_more(body, table.nbytes + 2000)


def test_a_growing_dictionary_counts_for_each_batch_that_gets_a_copy():
    words, written = ["x" * MIB, *map(str, range(20))], io.BytesIO()
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_stream(
        written, pa.schema({"d": pa.dictionary(pa.int64(), pa.string())}), options=options
    ) as writer:
        for count in range(1, 21):
            writer.write_table(pa.table({"d": pa.DictionaryArray.from_arrays([count], words[: count + 1])}))
    assert len(body := written.getvalue()) < 2 * MIB
    assert arrow_bodies.unpacks_to_more(body, 20 * MIB) and not arrow_bodies.unpacks_to_more(body, 21 * MIB)


def test_an_arrow_body_that_stands_for_a_huge_table_is_refused(tmp_path):
    rows, long = 10_000, pa.array(["x" * 10_000])
    repeated = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), rows), long)
    views = pl.Series(long).gather([0] * rows).to_arrow(compat_level=pl.CompatLevel.newest())
    tables = [
        {"zeros": pa.repeat(0, 1_000_000)},
        {"dictionary": repeated},
        {"views": views},
        {"nested": pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, rows], repeated)], ["list"])},
        {"nulls": pa.LargeListArray.from_arrays([0, 10**9], pa.Array.from_buffers(pa.null(), 10**9, [None]))},
        {"a long name" * 1000: pa.repeat(True, rows)},
    ]
    with served(tmp_path, max_result_bytes=5 * MIB) as api:
        for columns in tables:
            assert len(body := arrow(pa.table(columns))) < 100_000
            assert "may unpack to at most 5,242,880 bytes" in post(api, body, 413)
        frame = pl.DataFrame({"s": ["a", None], "c": pl.Series(["u", "v"], dtype=pl.Categorical), "l": [[1], []]})
        for write in (frame.write_ipc, frame.write_ipc_stream):
            body = write(None, compression="zstd").getvalue()
            assert post(api, body) == 2
            for cut in range(8, len(body) - 20, 37):
                assert api.http.post("/api/v1/topics/t/messages", content=body[:cut]).status_code in (200, 400)


def test_large_bodies_take_turns_and_a_stalled_one_holds_up_nobody(api, monkeypatch):
    monkeypatch.setattr(request_bodies, "BUDGET", SimpleNamespace(limit_bytes=16 * len(LINES)))
    with connect(api) as stalled, ThreadPoolExecutor(6) as pool:
        stalled.sendall(b"POST /api/v1/topics/t/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n")
        stalled.sendall(LINES)
        assert list(pool.map(lambda _: post(api, LINES), range(6))) == [50_000] * 6


@pytest.mark.parametrize("count", [0, 3, 50_000])
def test_a_reply_is_the_same_whether_it_waits_in_memory_or_in_a_file(api, count):
    api.submit("CREATE TABLE t (n INT)")
    post(api, LINES)
    sql = f"SELECT 0 AS other; SELECT n, REPEAT('x', 50) AS s FROM t WHERE n < {count} ORDER BY n"
    rows = [{"n": number, "s": "x" * 50} for number in range(count)]
    assert api.post("/query", sql)["rows"] == rows
    assert [result["rows"] for result in api.submit(sql)["results"]] == [[{"other": 0}], rows]
    readers = {
        "jsonl": lambda body: list(map(json.loads, body.splitlines())),
        "csv": lambda body: pl.read_csv(body).to_dicts(),
        "arrow": lambda body: pa.ipc.open_stream(body).read_all().to_pylist(),
    }
    for format, read in readers.items():
        assert read(api.http.post("/api/v1/query", content=sql, params={"format": format}).content) == rows


def test_headers_have_a_deadline_but_a_request_that_is_being_answered_has_none(tmp_path):
    with served(tmp_path, header_timeout_s=0.5) as api, ExitStack() as stack:
        follower, silent, unfinished, second = (stack.enter_context(connect(api)) for _ in range(4))
        follower.sendall(b"GET /api/v1/topics/t/messages?follow=true HTTP/1.1\r\nHost: localhost\r\n\r\n")
        unfinished.sendall(b"GET /health HTTP/1.1\r\nHost: local")
        second.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        reply = b""
        while not reply.endswith(b"}"):
            reply += second.recv(4096) or pytest.fail("it was cut off")
        second.sendall(b"GET /hea")
        assert is_closed(silent) and is_closed(unfinished) and is_closed(second)
        post(api, b"still there")
        while b"still there" not in reply:
            reply += follower.recv(4096) or pytest.fail("it was cut off")


def test_neither_idle_nor_busy_connections_crowd_out_the_health_routes(tmp_path):
    with served(tmp_path, max_connections=2, header_timeout_s=600) as api, ExitStack() as stack:
        idle = [stack.enter_context(connect(api)) for _ in range(100)]
        assert api.get("/topics") == []
        assert is_closed(idle[0])
        for client in idle[-2:]:
            client.sendall(b"GET /api/v1/topics/t/messages?follow=true HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"
        assert "max_connections" in api.get("/topics", 503)["error"]["message"]
        assert api.http.get("/health/live").is_success and api.http.get("/health/ready").is_success
        idle[-1].close()
        until(lambda: api.http.get("/api/v1/topics").is_success)
