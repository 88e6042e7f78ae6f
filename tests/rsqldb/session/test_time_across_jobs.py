"""Watermarks and updates pass through stored results, and no default costs a row."""

import json
from datetime import datetime, timedelta

import pytest

import rsqldb

START = datetime(2025, 1, 1)
TIMED = "(v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)"
BY_MINUTE = """SELECT MINUTE(TUMBLE_START(ts, INTERVAL '1' MINUTE)) AS m, COUNT(*) AS n
    FROM {} GROUP BY TUMBLE(ts, INTERVAL '1' MINUTE)"""


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rsqldb.connect("data") as connection:
        yield connection


def at(*seconds):
    return [{"v": second, "ts": str(START + timedelta(seconds=second))} for second in seconds]


def rows(db, query):
    return sorted(map(tuple, db.query(query if " " in query else f"SELECT * FROM {query}")), key=repr)


def diagnosis(db, job):
    return " ".join(str(rows(db, f"EXPLAIN JOB `{job}`")[0][0]).split())


def rejected(db, job):
    return [json.loads(message)["v"] for (message,) in rows(db, f"SELECT message FROM sys.rejects WHERE job = '{job}'")]


STORED = {
    "view": "CREATE MATERIALIZED VIEW {0} AS SELECT * FROM {1}",
    "table as": "CREATE TABLE {0} AS SELECT * FROM {1}",
    "no delay": "CREATE TABLE {0} (v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts); INSERT INTO {0} SELECT * FROM {1}",
    "no watermark": "CREATE TABLE {0} (v INT, ts TIMESTAMP(3)); INSERT INTO {0} SELECT * FROM {1}",
    "milliseconds": "CREATE TABLE {0} (v INT, ts BIGINT, WATERMARK FOR ts AS ts); INSERT INTO {0} SELECT * FROM {1}",
}


@pytest.mark.parametrize("kind", STORED)
def test_a_row_is_late_exactly_where_it_would_be_in_one_query(db, kind):
    db.execute(f"CREATE TABLE t {TIMED}")
    db.produce("t", at(10, 62, 58, 70, 59, 20, 130))
    db.execute(f"""{STORED[kind].format("one", "t")}; {STORED[kind].format("two", "one")};
        CREATE MATERIALIZED VIEW stacked AS {BY_MINUTE.format("two")};
        CREATE MATERIALIZED VIEW direct AS {BY_MINUTE.format("t")}""")
    assert rows(db, "direct") == [(0, 2), (1, 2)]
    if kind == "no watermark":  # Its copy has no event time to pass on.
        assert rows(db, "stacked") == [(0, 4), (1, 2)]
    else:
        assert rows(db, "stacked") == rows(db, "direct")
        assert rejected(db, "stacked") == rejected(db, "direct") == [20, 59]


def test_rows_that_a_job_filters_out_still_close_windows_downstream(db):
    db.execute(f"""CREATE TABLE t {TIMED}; CREATE TABLE few AS SELECT * FROM t WHERE v < 60;
        CREATE MATERIALIZED VIEW m AS {BY_MINUTE.format("few")}""")
    db.produce("t", at(10))
    assert rows(db, "m") == []
    db.produce("t", at(65))
    assert rows(db, "m") == [(0, 1)]


def test_a_reader_waits_for_every_writer_of_its_script(db):
    db.execute(f"CREATE TABLE a {TIMED}; CREATE TABLE b {TIMED}; CREATE TABLE both_ {TIMED}")
    db.produce("a", at(10, 300))
    db.produce("b", at(20, 200))
    db.execute(f"""CREATE MATERIALIZED VIEW m AS {BY_MINUTE.format("both_")};
        INSERT INTO both_ SELECT * FROM a; SELECT * FROM m; INSERT INTO both_ SELECT * FROM b""")
    assert rows(db, "m") == [(0, 2)]
    assert rows(db, "sys.rejects") == []


@pytest.mark.parametrize("release", ["RESUME JOB slow", "DROP JOB slow", "RESUME JOB slow; STOP JOB slow WITH DRAIN"])
def test_a_stopped_writer_holds_time_back_and_is_named(db, release):
    db.execute(f"""CREATE TABLE a {TIMED}; CREATE TABLE b {TIMED}; CREATE TABLE both_ {TIMED};
        INSERT INTO both_ SELECT * FROM a; SET 'pipeline.name' = 'slow'; INSERT INTO both_ SELECT * FROM b;
        RESET 'pipeline.name'; CREATE MATERIALIZED VIEW m AS {BY_MINUTE.format("both_")}; STOP JOB slow""")
    db.produce("a", at(10, 70))
    db.produce("b", at(80))
    assert rows(db, "m") == []
    assert "held back by job slow, which writes it and is stopped" in diagnosis(db, "m")
    assert rows(db, BY_MINUTE.format("both_")) == [(0, 1), (1, 1)]
    db.execute(release)
    assert rows(db, "m") == [(0, 1)]


def test_the_end_of_a_file_closes_windows_over_its_view(db, tmp_path):
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, at(10, 70))))
    db.execute(f"""CREATE TABLE t {TIMED} WITH ('connector' = 'filesystem', 'path' = 't.jsonl');
        CREATE TABLE copy AS SELECT * FROM t; CREATE MATERIALIZED VIEW m AS {BY_MINUTE.format("copy")}""")
    assert rows(db, "m") == [(0, 1), (1, 1)]


def test_a_drained_writer_may_run_again(db):
    db.execute(f"""CREATE TABLE t {TIMED}; CREATE TABLE copy AS SELECT * FROM t;
        CREATE MATERIALIZED VIEW m AS {BY_MINUTE.format("copy")}""")
    db.produce("t", at(10))
    db.execute("STOP JOB copy WITH DRAIN")
    assert rows(db, "m") == [(0, 1)]
    db.execute("RESUME JOB copy")
    db.produce("t", at(20, 70, 130))
    assert (rows(db, "m"), rejected(db, "m")) == ([(0, 1), (1, 1)], [20])


def test_jobs_in_a_cycle_do_not_wait_for_each_other(db):
    db.execute(f"""CREATE TABLE a {TIMED}; CREATE TABLE b {TIMED};
        INSERT INTO b SELECT * FROM a; INSERT INTO a SELECT -1, ts FROM b WHERE v = 70;
        CREATE MATERIALIZED VIEW m AS {BY_MINUTE.format("b")}""")
    db.produce("a", at(10, 70))
    assert rows(db, "m") == [(0, 1)]


def test_other_producers_follow_the_tables_own_watermark(db):
    db.execute(f"""CREATE TABLE t {TIMED}; CREATE TABLE mixed {TIMED}; INSERT INTO mixed SELECT * FROM t;
        CREATE MATERIALIZED VIEW m AS {BY_MINUTE.format("mixed")}""")
    db.produce("mixed", at(70, 10))
    db.produce("t", at(20, 200))
    assert (rows(db, "m"), rejected(db, "m")) == ([(0, 1)], [10])


def test_window_bounds_of_a_view_close_its_readers_windows(db, tmp_path):
    minutes = "SELECT v, window_start, window_end FROM TABLE(TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' MINUTE))"
    db.execute(f"""CREATE TABLE t {TIMED}; CREATE MATERIALIZED VIEW minutes AS {minutes};
        CREATE TABLE out (n INT) WITH ('connector' = 'filesystem', 'path' = 'out.jsonl');
        INSERT INTO out SELECT MAX(v) FROM minutes GROUP BY window_start""")
    db.produce("t", at(10, 20, 64))
    assert rows(db, "out") == []
    db.produce("t", at(65))
    assert rows(db, "out") == [(20,)]


def test_a_straggler_corrects_windows_through_a_topic_without_their_key(db):
    db.execute(f"""CREATE TABLE t (v INT, ts TIMESTAMP(3)); CREATE TABLE counts (n BIGINT);
        INSERT INTO counts SELECT n FROM ({BY_MINUTE.format("t")})""")
    db.produce("t", at(0, 60, 600))
    assert rows(db, "counts") == [(1,), (1,)]
    db.produce("t", at(1))
    assert rows(db, "counts") == [(1,), (2,)]
    assert "WATERMARK FOR ts AS ts - INTERVAL" in diagnosis(db, "counts")


def test_a_drain_closes_windows_with_no_watermark_for_good(db):
    db.execute(f"CREATE TABLE t (v INT, ts TIMESTAMP(3)); CREATE TABLE counts AS {BY_MINUTE.format('t')}")
    db.produce("t", at(10))
    db.execute("STOP JOB counts WITH DRAIN; RESUME JOB counts")
    db.produce("t", at(20, 600, 70))
    assert (rows(db, "counts"), rejected(db, "counts")) == ([(0, 1), (1, 1)], [20])


def test_a_file_cannot_take_windows_with_no_watermark_unless_the_input_ends(db):
    db.execute("""CREATE TABLE t (v INT, ts TIMESTAMP(3));
        CREATE TABLE out (m BIGINT, n BIGINT) WITH ('connector' = 'filesystem', 'path' = 'out.jsonl')""")
    db.produce("t", at(600, 0))
    with pytest.raises(rsqldb.SqlError, match="add WATERMARK FOR ts AS ts"):
        db.execute(f"INSERT INTO out {BY_MINUTE.format('t')}")
    db.execute(f"SET 'execution.runtime-mode' = 'batch'; INSERT INTO out {BY_MINUTE.format('t')}")
    assert rows(db, "out") == [(0, 1), (10, 1)]


def test_batch_mode_ignores_a_watermark(db):
    db.execute(f"CREATE TABLE t {TIMED}; SET 'execution.runtime-mode' = 'batch'; SET 'batch.max-rows' = '1'")
    db.produce("t", at(600, 0))
    assert rows(db, BY_MINUTE.format("t")) == [(0, 1), (10, 1)]


def test_upserts_are_keyed_by_job_and_other_messages_append(db):
    sums = "INSERT INTO sums SELECT k, SUM(v) FROM {} GROUP BY k HAVING SUM(v) < 10"
    db.execute(f"""CREATE TABLE a (k STRING, v INT); CREATE TABLE b (k STRING, v INT);
        CREATE TABLE sums (k STRING, n BIGINT);
        CREATE MATERIALIZED VIEW total AS SELECT SUM(n) AS n FROM sums; {sums.format("a")}; {sums.format("b")}""")
    db.produce("sums", [{"k": "x", "n": 100}] * 2, key="k")
    for table, total in (("a", 204), ("a", 208), ("b", 212), ("a", 204)):
        db.produce(table, [{"k": "x", "v": 4}])
        assert rows(db, "total") == [(total,)]
    db.execute("DROP JOB sums; DROP JOB `sums-2`")
    assert rows(db, "SELECT n FROM sums") == [(100,), (100,), (4,)]


def test_a_writer_of_updates_is_refused_where_a_reader_only_takes_appends(db):
    db.execute("""CREATE TABLE t (k STRING); CREATE TABLE counts (k STRING, n BIGINT);
        CREATE TABLE copy AS SELECT * FROM counts""")
    with pytest.raises(rsqldb.SqlError, match="job copy reads"):
        db.execute("INSERT INTO counts SELECT k, COUNT(*) FROM t GROUP BY k")


def test_a_silent_table_is_named_with_its_lag_and_the_rows_that_wait(db):
    db.execute(f"""CREATE TABLE orders {TIMED}; CREATE TABLE payments {TIMED};
        CREATE TABLE unpaid AS SELECT o.v FROM orders o LEFT JOIN payments p
        ON p.v = o.v AND p.ts BETWEEN o.ts AND o.ts + INTERVAL '10' SECOND WHERE p.v IS NULL""")
    db.produce("payments", at(0))
    db.produce("orders", at(10, 300))
    assert rows(db, "unpaid") == []
    assert "rows here wait for the silent table payments" in diagnosis(db, "unpaid")
    assert "5 min later" in diagnosis(db, "unpaid")


def change(op, v, second):
    row = {"id": 1, "v": v, "ts": at(second)[0]["ts"]}
    return {"op": op, "before": row} if op == "d" else {"op": op, "after": row}


@pytest.mark.parametrize("rows_a_step", [1, 1000])
@pytest.mark.parametrize("watermark", ["", ", WATERMARK FOR ts AS ts"])
def test_a_delete_with_its_rows_old_time_takes_the_shards_highest(db, rows_a_step, watermark):
    db.execute(f"""SET 'batch.max-rows' = '{rows_a_step}'; CREATE TABLE orders (v INT, ts TIMESTAMP(3){watermark});
        CREATE TABLE prices (id INT PRIMARY KEY, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts)
        WITH ('format' = 'debezium-json')""")
    other = {"op": "c", "after": {"id": 2, "v": 0, "ts": at(100)[0]["ts"]}}
    db.produce("prices", map(json.dumps, [change("c", 7, 50), other, change("c", 5, 10), change("d", 7, 50)]))
    db.produce("orders", at(20, 60, 150))
    joined = "SELECT o.v, p.v FROM orders o LEFT JOIN prices FOR SYSTEM_TIME AS OF o.ts p ON p.id = SIGN(o.v)"
    assert rows(db, joined) == [(150, None), (20, 5), (60, 7)]
    assert rows(db, "sys.rejects") == []


def test_a_version_that_comes_after_its_rows_is_counted(db):
    db.execute(f"""CREATE TABLE orders {TIMED};
        CREATE TABLE prices (v INT PRIMARY KEY, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
        CREATE TABLE priced AS SELECT o.v FROM orders o JOIN prices FOR SYSTEM_TIME AS OF o.ts p ON p.v = o.v""")
    db.produce("prices", at(100))
    db.produce("orders", at(20, 90))
    assert rows(db, "priced") == []
    db.produce("prices", at(20))
    assert rows(db, "priced") == []
    assert "1 version of prices came after" in diagnosis(db, "priced")


def test_a_writer_of_upserts_is_refused_while_a_subscription_reads_appends(db):
    db.execute("CREATE TABLE words (k STRING); CREATE TABLE counts (k STRING, n BIGINT)")
    writer = "INSERT INTO counts SELECT k, COUNT(*) FROM words GROUP BY k"
    with db.subscribe("SELECT SUM(n) FROM counts"), pytest.raises(rsqldb.Error, match="the subscription q"):
        db.execute(writer)
    db.execute(writer)
    with db.subscribe("SELECT SUM(n) FROM counts"):
        db.execute(writer)


@pytest.mark.parametrize("kind", ["VIEW", "MATERIALIZED VIEW", "TABLE"])
def test_with_no_watermark_stacked_windows_close_by_the_first_tables_time(db, kind):
    db.execute(f"""
        CREATE TABLE e (v INT, ts TIMESTAMP(3));
        CREATE {kind} minutes AS SELECT window_start, window_end, window_time AS ts, COUNT(*) AS n
        FROM TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' MINUTE) GROUP BY window_start, window_end, window_time;
        CREATE MATERIALIZED VIEW hours AS SELECT HOUR(TUMBLE_START(ts, INTERVAL '1' HOUR)) AS h, SUM(n) AS n
        FROM minutes GROUP BY TUMBLE(ts, INTERVAL '1' HOUR)
    """)
    db.produce("e", at(60, 120, 3660, 10800))
    assert list(db.query("SELECT h, n FROM hours ORDER BY h")) == [(0, 2), (1, 1)]
