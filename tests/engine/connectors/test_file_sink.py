import gzip
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import polars as pl
import pytest

from rsqldb_engine.connectors.files import FileSink
from rsqldb_engine.connectors.protocols import ProducerId
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.step import Step
from rsqldb_engine.formats.protocols import EncodeOptions, FormatError
from tests.engine.formats.files import drain, file_source
from tests.engine.formats.test_json import EVERY_TYPE

V = {"v": pl.Int64()}


def opened(path, name="json", writer="w", epoch=1, columns=V):
    sink = FileSink(EncodeOptions(columns, {"path": str(path), "format": name}))
    sink.open(writer and ProducerId(writer, epoch))
    return sink


def write(sink, *sequences):
    """Each step's one row is its sequence number."""
    for sequence in sequences:
        sink.write(sink.encode(pl.DataFrame({"v": [sequence]}), Step(sequence, 0)), sequence)


def written(path, name="json"):
    rows, rejects = drain(file_source(path, V, {"format": name}))
    assert rejects == []
    return [value for (value,) in rows]


@pytest.mark.parametrize("name", ["json", "csv", "raw"])
def test_replayed_steps_are_written_once_and_show_at_once(tmp_path, name):
    write(opened(tmp_path / "out", name), 0, 2)
    assert written(tmp_path / "out", name) == [0, 2]
    write(opened(tmp_path / "out", name, epoch=2), 0, 2, 10)
    assert written(tmp_path / "out", name) == [0, 2, 10]


@pytest.mark.parametrize("lost_bytes", [0, 1, 4, len('{"v":2}\n')])
@pytest.mark.parametrize("other_first", [False, True])
def test_an_append_that_a_crash_cut_short_is_made_whole(tmp_path, lost_bytes, other_first):
    path = tmp_path / "out.jsonl"
    write(opened(path), 1, 2)
    os.truncate(path, path.stat().st_size - lost_bytes)
    if other_first:
        write(opened(path, writer="other"), 9)
    write(opened(path, epoch=2), 1, 2, 3)
    assert sorted(written(path)) == [1, 2, 3] + [9] * other_first


def test_a_file_that_was_edited_after_a_flush_is_left_as_it_is(tmp_path):
    write(sink := opened(path := tmp_path / "out.csv", "csv"), 1, 2000)
    sink.flush()
    path.write_text("v\n1\n2")
    write(opened(path, "csv", epoch=2), 2000, 3000)
    assert path.read_text() == "v\n1\n2\n3000\n"


def test_a_file_that_exists_keeps_its_compression(tmp_path):
    (plain := tmp_path / "plain.gz").write_text('{"v":1}\n')
    (packed := tmp_path / "packed.jsonl").write_bytes(gzip.compress(b'{"v":1}\n'))
    for path in (plain, packed):
        write(opened(path), 2)
    assert plain.read_bytes() == gzip.decompress(packed.read_bytes()) == b'{"v":1}\n{"v":2}\n'


def test_an_older_run_and_a_newer_ledger_are_refused(tmp_path):
    older = opened(path := tmp_path / "out.jsonl")
    opened(path, epoch=2)
    with pytest.raises(JobError, match="later run"):
        write(older, 1)
    (tmp_path / ".out.jsonl.rsqldb").write_bytes(msgpack.packb([99]))
    with pytest.raises(JobError, match="newer release"):
        opened(path)


def test_a_job_that_keeps_nothing_appends_and_leaves_no_ledger(tmp_path):
    for _ in range(2):
        write(opened(tmp_path / "out.csv", "csv", writer=None), 1)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "v\n1\n1\n")]


@pytest.mark.parametrize("name", ["json", "csv", "parquet"])
def test_every_type_reads_back(tmp_path, name):
    frame = EVERY_TYPE.with_columns(n=pl.int_range(2))
    sink = opened(tmp_path, name, columns=frame.schema)
    sink.write(sink.encode(frame, Step(1, 0)), 1)
    sink.close()
    assert drain(file_source(tmp_path, frame.schema, {"format": name})) == (frame.rows(), [])


def test_paths_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FormatError, match="a file stands where a folder is needed"):
        opened(tmp_path / "file" / "out.csv")
    with pytest.raises(FormatError, match="glob"):
        opened(tmp_path / "*.csv")


def test_a_killed_job_writes_each_row_once(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f'{{"v": {n}}}\n' for n in range(3000)))
    (tmp_path / "gate.py").write_text(  # So that the job cannot finish before it is killed.
        "import os, time\n"
        "def held(v: int) -> int:\n"
        "    while v == 2999 and not os.path.exists('open'):\n"
        "        time.sleep(0.02)\n"
        "    return v\n"
    )
    (tmp_path / "job.sql").write_text(
        "CREATE TABLE numbers (v BIGINT) WITH ('connector' = 'filesystem', 'path' = 'in.jsonl');"
        "CREATE TABLE copied (v BIGINT) WITH ('connector' = 'filesystem', 'path' = 'out.csv', 'format' = 'csv');"
        "CREATE FUNCTION held AS 'gate.held'; INSERT INTO copied SELECT held(v) FROM numbers"
    )
    command = [Path(sys.executable).with_name("rsqldb"), "run", "job.sql", "--data", "d", "--set", "batch.max-rows=25"]
    out = tmp_path / "out.csv"
    for size in (1000, 4000):
        with subprocess.Popen(command, cwd=tmp_path) as job:
            while job.poll() is None and not (out.exists() and out.stat().st_size > size):
                time.sleep(0.001)
            job.kill()
        assert job.returncode == -signal.SIGKILL
    (tmp_path / "open").touch()
    subprocess.run(command, cwd=tmp_path, check=True)
    assert written(out, "csv") == list(range(3000))
