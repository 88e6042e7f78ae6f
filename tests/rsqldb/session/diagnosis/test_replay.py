"""REPLAY REJECTS, and 'on-error.max-ratio'."""

import signal
import subprocess
import sys

import pytest

import rsqldb
from rsqldb.session.database import Database

REPLAY = "REPLAY REJECTS FOR JOB o;"
SHARES = "CREATE TABLE t (id INT, v INT); CREATE TABLE o AS SELECT id, 100 / {} AS share FROM t;"
STANDING = "SELECT `offset` FROM sys.rejects WHERE job = 'o' ORDER BY 1"
KILLED = """
import itertools, os, signal, sys, threading, rsqldb
from rsqldb_engine.connectors.topic.topics import TopicSink
write, writes = TopicSink.write, itertools.count()  # However late the kill comes, the replay is not over.
TopicSink.write = lambda *given: write(*given) if next(writes) < 100 else threading.Event().wait()
db = rsqldb.connect(sys.argv[1])
changes = db.subscribe("SELECT * FROM o")
threading.Thread(target=lambda: (next(changes), os.kill(os.getpid(), signal.SIGKILL))).start()
db.execute(sys.argv[2])
"""


def test_rejects_come_once_and_only_into_their_job(bench):
    bench.produce("t", {"id": 1, "v": 0}, {"id": 2, "v": 5}, "broken")
    other = "CREATE TABLE p AS SELECT id FROM t;"
    bench.run(SHARES.format("v") + other)
    bench.run("SET 'pipeline.on-change' = 'keep';" + SHARES.format("GREATEST(v, 1)") + REPLAY)
    assert "job o was given 2 rejected messages again" in bench.said
    bench.reopen()
    bench.run(REPLAY + REPLAY + other)
    assert bench.run("SELECT * FROM o") == [(2, 20), (1, 100)]
    assert bench.run("SELECT * FROM p") == [(1,), (2,)]
    assert bench.run(STANDING) == [(2,)]


def test_a_rebuilt_state_counts_a_mended_message_once(bench):
    script = """
        CREATE TABLE t (k STRING, day DATE) WITH ({});
        CREATE TABLE o AS SELECT k, COUNT(day) AS n FROM t GROUP BY k;
    """
    bench.produce("t", {"k": "a", "day": "2025-01-01"}, {"k": "a", "day": "01/02/2025"})
    bench.run(script.format(""))
    bench.run("SET 'pipeline.on-change' = 'rebuild';" + script.format("'date.order' = 'dmy'") + REPLAY)
    assert bench.run("SELECT * FROM o") == [("a", 2)]
    assert bench.run(STANDING) == []
    assert bench.causes() == []
    bench.produce("t", {"k": "a", "day": "2025-01-03"})
    bench.run("SET 'pipeline.on-change' = 'rebuild';" + script.format("'date.order' = 'mdy'") + REPLAY)
    assert bench.run("SELECT * FROM o") == [("a", 3)]


def test_lines_of_a_file_with_their_metadata(bench, tmp_path):
    (tmp_path / "t.csv").write_text("id,v\n1,5\n2,0\n3,4\n4,0\n")
    script = f"""
        SET 'pipeline.on-change' = 'keep'; SET 'batch.max-rows' = '1';
        CREATE TABLE t (id INT, v INT, line BIGINT METADATA FROM 'offset')
            WITH (connector = 'filesystem', format = 'csv', path = '{tmp_path}/t.csv');
        CREATE TABLE o AS SELECT line, 100 / {{}} AS share FROM t;
    """
    bench.run(script.format("v"))
    bench.run(script.format("GREATEST(v, 1)") + REPLAY)
    assert bench.run("SELECT * FROM o") == [(2, 20), (4, 25), (3, 100), (5, 100)]


def test_replayed_rows_move_the_watermark_of_their_own_shards(bench):
    script = """
        SET 'pipeline.on-change' = 'rebuild'; SET 'batch.max-rows' = '2';
        CREATE TOPIC t WITH (shards = 2);
        CREATE TABLE t (ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ({});
        CREATE TABLE o AS SELECT COUNT(*) AS n FROM t GROUP BY TUMBLE(ts, INTERVAL '1' DAY);
    """
    bench.run(script.format(""))
    for shard in (0, 1):
        bench.produce("t", *({"ts": f"0{day}/04/2025"} for day in (1, 1, 2, 3)), shard=shard)
    bench.run(script.format(""))
    bench.run(script.format("'date.order' = 'dmy'") + REPLAY)
    assert bench.run("SELECT * FROM o") == [(4,), (2,)]
    assert bench.run(STANDING) == []


def test_an_upsert_that_was_replaced_meanwhile_stays_replaced(bench):
    script = """
        SET 'pipeline.on-change' = 'rebuild';
        CREATE TABLE t (k STRING PRIMARY KEY, day DATE) WITH ({});
        CREATE TABLE o AS SELECT k, DAYOFMONTH(day) AS d FROM t;
    """
    days = [("a", "01/02/2025"), ("b", "03/02/2025"), ("a", "2025-02-09")]
    bench.produce("t", *({"k": k, "day": day} for k, day in days))
    bench.run(script.format(""))
    bench.run(script.format("'date.order' = 'dmy'") + REPLAY)
    assert bench.run("SELECT * FROM o ORDER BY k") == [("a", 9), ("b", 3)]
    assert bench.run(STANDING) == []


def test_a_message_that_also_gave_a_row_is_not_replayed(bench):
    script = """
        SET 'pipeline.on-change' = 'keep'; CREATE TABLE t (id INT, v INT);
        CREATE TABLE o (n INT); INSERT INTO o SELECT id FROM t UNION ALL SELECT 100 / {} FROM t;
    """
    bench.produce("t", {"id": 1, "v": 0})
    bench.run(script.format("v"))
    bench.run(script.format("GREATEST(v, 1)") + REPLAY)
    assert bench.run("SELECT * FROM o") == [(1,)]
    assert bench.run(STANDING) == [(0,)]


@pytest.mark.parametrize(
    "again",
    [
        "SET 'pipeline.on-change' = 'afresh'; {}",
        "SET 'pipeline.on-change' = 'keep'; {} REWIND JOB o TO EARLIEST CONFIRM;",
    ],
)
def test_a_job_that_has_read_its_input_again_has_nothing_to_replay(bench, again):
    bench.produce("t", {"id": 1, "v": 0})
    bench.run(SHARES.format("v"))
    bench.run(again.format(SHARES.format("GREATEST(v, 1)")) + REPLAY)
    assert bench.run("SELECT * FROM o") == [(1, 100)]


def test_a_running_job_goes_on_after_a_replay():
    with rsqldb.connect() as db:
        db.execute(SHARES.format("v"))
        db.produce("t", [{"id": 1, "v": 0}])
        assert len(db.query("SELECT * FROM sys.rejects")) == 1
        db.execute("SET 'pipeline.on-change' = 'keep';" + SHARES.format("GREATEST(v, 1)") + REPLAY)
        db.produce("t", [{"id": 2, "v": 50}])
        assert list(db.query("SELECT * FROM o")) == [(1, 100), (2, 2)]


def test_a_job_that_rejects_too_much_pauses_and_loses_nothing(bench):
    limited = "SET 'on-error.max-ratio' = '0.1';"
    bench.produce("t", *({"id": n, "v": n % 10} for n in range(100)))
    bench.run(limited + SHARES.format("v"))
    bench.produce("t", *({"id": n, "v": n % 2} for n in range(100)))
    with pytest.raises(rsqldb.Error, match="job o is paused: 50 rejects in its last 100 messages"):
        bench.run(limited + SHARES.format("v"))
    bench.reopen()
    assert bench.run("SELECT status FROM sys.jobs") == [("paused",)]
    assert bench.causes()[0] == "paused"
    assert bench.run("SELECT COUNT(*) FROM o") == [(90,)]
    bench.run("SET 'on-error.max-ratio' = '1'; RESUME JOB o")
    assert bench.run("SELECT (SELECT COUNT(*) FROM o), COUNT(*) FROM sys.rejects") == [(140, 60)]


def test_a_long_good_past_does_not_hide_a_bad_present(bench):
    bench.produce("t", *[{"v": 1}] * 20_000, *[{"v": 0}] * 500)
    with pytest.raises(rsqldb.Error, match="is paused"):
        bench.run("SET 'on-error.max-ratio' = '0.1'; SET 'batch.max-rows' = '1000';" + SHARES.format("v"))


@pytest.mark.parametrize("ratio", ["5%", "1.5", "-0.1", "nan"])
def test_a_ratio_lies_between_0_and_1(bench, ratio):
    with pytest.raises(rsqldb.Error, match="a number from 0 to 1"):
        bench.run(f"SET 'on-error.max-ratio' = '{ratio}'")


def test_a_replay_that_is_killed_goes_on_exactly(bench):
    rows = 3_000
    bench.produce("t", *({"id": n, "v": 0} for n in range(rows)))
    bench.run(SHARES.format("v"))
    bench.run("SET 'pipeline.on-change' = 'keep'; SET 'batch.max-rows' = '20';" + SHARES.format("GREATEST(v, 1)"))
    bench.close()
    assert (
        subprocess.run([sys.executable, "-c", KILLED, bench.folder, REPLAY], check=False).returncode == -signal.SIGKILL
    )
    bench.database = Database(bench.folder)
    assert 0 < bench.run("SELECT COUNT(*) FROM o")[0][0] < rows
    bench.run("RESUME JOB o")
    assert bench.run("SELECT id FROM o") == [(n,) for n in range(rows)]
    assert bench.run(STANDING) == []
