import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pyarrow.dataset
import pytest

from rsqldb_engine.connectors.files import FileSink, rolling
from rsqldb_engine.connectors.protocols import ProducerId
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.step import Step
from rsqldb_engine.formats.protocols import EncodeOptions
from tests.engine.formats.files import drain, file_source

COLUMNS = {"v": pl.Int64(), "k": pl.Int64()}


@pytest.fixture(autouse=True)
def own_process(monkeypatch):
    """The sinks that a test abandons, as a crash would, are not rolled by its next reader."""
    monkeypatch.setattr(rolling, "_open", set())


def opened(path, epoch=1, **options):
    sink = FileSink(EncodeOptions(COLUMNS, {"path": str(path), "format": "parquet", **options}))
    sink.open(ProducerId("w", epoch))
    return sink


def write(sink, *sequences):
    for sequence in sequences:
        frame = pl.DataFrame({"v": [2 * sequence, 2 * sequence + 1], "k": [sequence % 3, 9]})
        sink.write(sink.encode(frame, Step(sequence, 0)), sequence)


def written(path):
    files = pyarrow.dataset.dataset(path)
    return sorted(files.to_table()["v"].to_pylist()) if files.files else [], len(files.files)


def test_checkpoints_do_not_roll(tmp_path):
    sink = opened(tmp_path)
    for sequence in range(600):
        write(sink, sequence)
        if sequence % 100 == 0:
            sink.flush()
    assert written(tmp_path) == ([], 0)
    sink.close()
    assert written(tmp_path) == (list(range(1200)), 1)
    assert not list(tmp_path.rglob("*.staged-*"))


def test_it_rolls_by_size(tmp_path):
    write(opened(tmp_path, **{rolling.SIZE_OPTION: "1 KB"}), *range(100))
    values, files = written(tmp_path)
    assert values == list(range(len(values)))
    assert 2 <= files <= 4


def test_it_rolls_by_time_with_no_further_input(tmp_path):
    write(opened(tmp_path, **{rolling.INTERVAL_OPTION: "20 ms"}), 0)
    while written(tmp_path) != ([0, 1], 1):
        time.sleep(0.01)


def test_a_query_of_this_process_sees_the_waiting_rows(tmp_path):
    write(opened(tmp_path / "out"), 0)
    assert drain(file_source(tmp_path / "o*" / "*", COLUMNS, {"format": "parquet"}))[0] == [(0, 0), (1, 9)]


@pytest.mark.parametrize("partitioned", [{}, {"partition.keys": "k"}])
@pytest.mark.parametrize("seed", range(5))
def test_each_row_is_written_once_wherever_a_run_ends(tmp_path, monkeypatch, partitioned, seed):
    generator, replace, checkpoint, epoch = random.Random(seed), Path.replace, 0, 0

    def failing(self, target):
        if generator.random() < 0.1:
            raise InterruptedError
        replace(self, target)
        if generator.random() < 0.1:
            raise InterruptedError

    monkeypatch.setattr(Path, "replace", failing)
    while True:
        try:
            sink = opened(tmp_path, epoch := epoch + 1, **partitioned, **{rolling.SIZE_OPTION: "200"})
            for sequence in range(checkpoint, 30):
                write(sink, sequence)
                if generator.random() < 0.3:
                    sink.flush()
                    checkpoint = sequence + 1
            sink.close()
            break
        except JobError:
            continue
    assert written(tmp_path)[0] == list(range(60))
    assert not list(tmp_path.rglob(".part-*"))


def test_an_earlier_run_is_fenced_off(tmp_path):
    write(earlier := opened(tmp_path), 0, 1)
    write(later := opened(tmp_path, epoch=2), 0, 1, 2)
    later.close()
    with pytest.raises(JobError, match="later run"):
        earlier.flush()
    earlier.close()
    assert written(tmp_path) == (list(range(6)), 1)


def test_steps_that_have_a_file_each_are_not_written_again(tmp_path):
    """As release 0.1.0 left them."""
    pl.DataFrame({"v": [0, 1], "k": [0, 9]}).write_parquet(tmp_path / "part-w-0000000000000000.parquet")
    write(sink := opened(tmp_path, epoch=2), 0, 1)
    sink.close()
    assert written(tmp_path) == ([0, 1, 2, 3], 2)


def test_staged_rows_of_a_newer_release_are_refused(tmp_path):
    opened(tmp_path)
    (tmp_path / ".rsqldb/w/0000000000000001.staged-99").touch()
    with pytest.raises(JobError, match="newer release"):
        opened(tmp_path, epoch=2)


def test_a_killed_job_writes_each_row_once(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f'{{"v": {n}}}\n' for n in range(1000)))
    (tmp_path / "gate.py").write_text(
        "import os, signal\n"
        "def passed(v: int) -> int:\n"
        "    if str(v) == os.environ['KILL_AT']:\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return v\n"
    )
    (tmp_path / "job.sql").write_text(
        "SET 'batch.max-rows' = '10'; SET 'checkpoint.interval' = '10 ms'; CREATE FUNCTION passed AS 'gate.passed';"
        "CREATE TABLE copied (v BIGINT, k BIGINT) PARTITIONED BY (k) WITH ("
        "'connector' = 'filesystem', 'path' = 'out', 'format' = 'parquet', 'sink.rolling-policy.file-size' = '4 KB');"
        "INSERT INTO copied SELECT passed(v), v % 2 FROM 'in.jsonl'"
    )
    command = [Path(sys.executable).with_name("rsqldb"), "run", "job.sql", "--data", "d"]
    for kill_at, status in (("333", -signal.SIGKILL), ("777", -signal.SIGKILL), ("", 0)):
        assert subprocess.run(command, cwd=tmp_path, env={**os.environ, "KILL_AT": kill_at}).returncode == status
    values, files = written(tmp_path / "out")
    assert values == list(range(1000))
    assert files < 25
