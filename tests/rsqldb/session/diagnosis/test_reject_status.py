"""A reject's time and status, deleting rejects, their retention, and the counters through replays."""

import random
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import rsqldb
from rsqldb_engine.runtime.rejects import ledger

SHARES = "CREATE TABLE t (id INT, v INT); CREATE TABLE o AS SELECT id, 100 / {} AS share FROM t;"
MENDED = SHARES.format("GREATEST(v, 1)")
REPLAY = "REPLAY REJECTS FOR JOB o;"
HISTORY = "SELECT `offset`, status FROM sys.reject_history WHERE job = 'o'"
OPEN = "SELECT `offset` FROM sys.rejects WHERE job = 'o' AND `time` IS NOT NULL ORDER BY 1"


@pytest.fixture
def bench(bench):
    bench.produce("t", {"id": 1, "v": 0}, {"id": 2, "v": 5}, "broken", {"id": 4, "v": 1}, {"id": 5, "v": 1})
    bench.run(SHARES.format("v"))
    return bench


def counts(bench):
    return [(node.rows_in, node.rows_out, node.rejected) for node in bench.diagnose().nodes]


def test_a_reject_has_a_time_and_is_open_until_it_is_replayed(bench):
    for time, status in bench.run("SELECT `time`, status FROM sys.rejects"):
        assert status == "open" and timedelta(0) <= datetime.now(UTC) - time < timedelta(minutes=10)
    bench.run("SET 'pipeline.on-change' = 'keep';" + MENDED + REPLAY)
    assert sorted(bench.run(HISTORY)) == [(0, "replayed"), (2, "open"), (2, "replayed")]
    assert bench.run(OPEN) == [(2,)]


@pytest.mark.parametrize(
    ("change", "still_open"),
    [
        ("DROP JOB o", []),
        ("SET 'pipeline.on-change' = 'afresh';" + MENDED, [(2,)]),
        ("REWIND JOB o TO EARLIEST CONFIRM; RESUME JOB o", [(0,), (2,)]),
        ("REWIND JOB o TO OFFSET 1 CONFIRM; RESUME JOB o", [(0,), (2,)]),
    ],
)
def test_a_job_that_is_dropped_or_starts_again_supersedes_its_rejects(bench, change, still_open):
    bench.run(change)
    assert bench.run(OPEN) == still_open
    assert (2, "superseded") in bench.run(HISTORY)


@pytest.mark.parametrize("choice", ["keep", "rebuild", "afresh"])
@pytest.mark.parametrize("kind", ["TABLE", "MATERIALIZED VIEW"])
def test_the_open_rejects_of_a_changed_keyed_result_are_the_rows_that_it_lacks(bench, kind, choice):
    script = f"CREATE {kind} g AS SELECT v, 10 / (SUM(v) - {{}}) AS r FROM t GROUP BY v;"
    lacking = "SELECT message FROM sys.rejects WHERE job = 'g' ORDER BY 1"
    bench.run(script.format(0))
    bench.run(f"SET 'pipeline.on-change' = '{choice}';" + script.format(5))
    assert bench.run("SELECT v FROM g ORDER BY v") == [(0,), (1,)]
    assert bench.run(lacking) == [("broken",), ('{"v":5,"sum(v)":5}',)]
    if kind == "TABLE":
        bench.run("REWIND JOB g TO OFFSET 3 CONFIRM; RESUME JOB g")
        assert bench.run(lacking) == [("broken",), ('{"v":5,"sum(v)":5}',)]
    bench.produce("t", {"id": 6, "v": 5})
    bench.run(script.format(5))
    assert bench.run(lacking) == [("broken",)]


def test_the_rows_that_reconcile_a_sink_stay_counted(bench):
    script = "CREATE TABLE g AS SELECT v, COUNT(*) + {} AS n FROM t GROUP BY v;"
    bench.run(script.format(0))
    bench.run("SET 'pipeline.on-change' = 'rebuild';" + script.format(1))
    bench.reopen()
    assert bench.diagnose("g").nodes[-1].rows_out == 3


def test_replays_do_not_inflate_the_counters(bench):
    before = counts(bench)
    assert before[0] == (5, 4, 1)
    for _ in range(2):
        bench.run(REPLAY)
        assert counts(bench) == before
        bench.reopen()


def test_deleted_rejects_are_not_listed_or_replayed_and_free_their_disk(bench):
    bench.run("CREATE TABLE p AS SELECT id FROM t;" + REPLAY + "DELETE REJECTS FOR JOB o")
    assert bench.run(HISTORY) == bench.run(OPEN) == []
    assert bench.run("SELECT job FROM sys.rejects") == [("p",)]
    bench.run(REPLAY)
    assert "job o was given 0 rejected messages again" in bench.said
    size = "SELECT bytes > 0 FROM sys.topics WHERE topic = 'sys.rejects'"
    assert bench.run(size) == [(True,)]
    assert bench.run("DELETE REJECTS FOR JOB p;" + size) == [(False,)]
    assert [row[0] for row in bench.run("SHOW TOPICS")] == ["o", "p", "t"]


def test_expired_rejects_leave_and_the_job_goes_on(bench):
    with pytest.raises(rsqldb.Error, match="only the retention"):
        bench.run("ALTER TOPIC sys.rejects SET ('shards' = 2)")
    bench.run("ALTER TOPIC sys.rejects SET ('retention.size' = '1')")
    bench.database.store.clean()
    assert bench.run(OPEN) == []
    bench.produce("t", {"id": 6, "v": 0})
    bench.run(SHARES.format("v") + "SET 'pipeline.on-change' = 'keep';" + MENDED + REPLAY)
    assert (6, 100) in bench.run("SELECT * FROM o")


def test_a_retracted_row_supersedes_its_reject_for_a_job_that_reads_the_rejects():
    with rsqldb.connect() as db:
        db.execute("""CREATE TABLE t (k INT PRIMARY KEY, v INT); CREATE TABLE o AS SELECT k, 1 / v AS r FROM t;
            CREATE MATERIALIZED VIEW m AS SELECT `time`, COUNT(*) AS n FROM sys.rejects GROUP BY `time`""")
        for v, open_ones in ((0, 1), (1, 0), (0, 1)):
            db.produce("t", [{"k": 1, "v": v}])
            assert len(db.query("SELECT * FROM m")) == open_ones
        assert list(db.query("SELECT status FROM sys.reject_history")) == [("superseded",), ("open",)]
        db.execute("DELETE REJECTS FOR JOB o")
        db.produce("t", [{"k": 1, "v": 1}])
        assert len(db.query("SELECT * FROM m")) == len(db.query("SELECT * FROM sys.rejects")) == 0


def test_one_jobs_list_is_whole_behind_many_rejects_of_another(bench):
    bench.produce("u", *["broken"] * 110_000)
    bench.run("CREATE TABLE u (n INT); CREATE TABLE p AS SELECT * FROM u")
    assert sorted(ledger.newest_open(bench.database.rejects, "o", 100)["offset"]) == [0, 2]
    assert "For example" in bench.diagnose().text()


@pytest.mark.parametrize("seed", range(5))
def test_withdrawals_close_equal_rejects_oldest_first(seed):
    chance = random.Random(seed)
    records = [(at, chance.randrange(4), chance.random() < 0.5) for at in range(200)]
    waiting, expected = {key: [] for key in range(4)}, []
    for at, key, withdrawn in records:
        if not withdrawn:
            waiting[key].append(at)
        elif waiting[key]:
            expected.append((waiting[key].pop(0), at))
    entries = pl.DataFrame(records, ["position", "key", "withdrawn"], orient="row").with_columns(time=0, status=None)
    assert sorted(ledger.closed_rejects(entries).select("position", "closed_at").rows()) == sorted(expected)
