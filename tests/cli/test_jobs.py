"""Running a script again, and the life of a job."""

import json
import shutil

import pytest

from rsqldb import connect
from rsqldb_storage.store import Store
from tests.cli.command import SAMPLES
from tests.storage.servers import REMOTE_ENGINES

TICKETS = SAMPLES / "tickets"
DETAILS = [
    ("t1", "Ada", 1735689600000),
    ("t2", "Bodil", 1735689601000),
    ("t4", "Chen", 1735689603000),
    ("t5", "Ada", 1735689604000),
]
TABLES = "CREATE TABLE t (k STRING, v INT); CREATE TABLE o (k STRING, v BIGINT);"
COPY = f"{TABLES} INSERT INTO o SELECT k, v FROM t;"
WINDOWS = """
    CREATE TABLE t (ts TIMESTAMP(3));
    CREATE TABLE o AS SELECT COUNT(*) AS n FROM t GROUP BY TUMBLE(ts, INTERVAL '1' SECOND);
"""


def totals(least):
    return f"{TABLES} INSERT INTO o SELECT k, SUM(v) FROM t GROUP BY k HAVING SUM(v) >= {least};"


def rows(*values):
    return [{"k": "a", "v": value} for value in values]


def test_the_ticket_job_on_each_engine(rsqldb, engine, servers):
    settings = servers(engine).settings if engine in REMOTE_ENGINES else {}
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    (rsqldb.folder / "d").mkdir()
    config = ["[message_storage]", f'storage_type = "{engine}"', f"[message_storage.{engine}]", *lines]
    (rsqldb.folder / "d/rsqldb.toml").write_text("\n".join(config))
    if engine == "memory":  # Its messages last as long as the process.
        with connect(rsqldb.folder / "d") as db:
            db.produce("user_info_topic", (TICKETS / "users.jsonl").read_text().splitlines())
            db.produce("ticket_purchase_topic", (TICKETS / "purchases.jsonl").read_text().splitlines())
            db.execute((TICKETS / "tickets.sql").read_text())
            assert list(db.query("SELECT * FROM purchase_detail_sink")) == DETAILS
        return
    rsqldb("produce", "user_info_topic", TICKETS / "users.jsonl", "--data", "d")
    rsqldb("produce", "ticket_purchase_topic", TICKETS / "purchases.jsonl", "--data", "d")
    assert "1 row found no match" in rsqldb("run", TICKETS / "tickets.sql", "--data", "d").err
    rsqldb.produce("ticket_purchase_topic", {"ticket_id": "t6", "user_id": "u3", "event_time": 6})
    shutil.rmtree(rsqldb.folder / "d/state")
    assert rsqldb("run", TICKETS / "tickets.sql", "--data", "d").status == 0
    assert rsqldb.consume("purchase_detail_sink") == [*DETAILS, ("t6", "Chen", 6)]
    assert rsqldb.kept("SELECT DISTINCT storage_type FROM sys.topics").rows == [(engine,)]


def test_values_are_inserted_once_and_other_values_too(rsqldb):
    script = f"{TABLES} INSERT INTO t VALUES ('a', 1); INSERT INTO t VALUES ('a', 1); SELECT v FROM t;"
    assert rsqldb.kept(script).rows == [(1,), (1,)]
    again = rsqldb.kept(script.replace("INSERT INTO", "insert\n into"))
    assert again.rows == [(1,), (1,)]
    assert again.err.count("skipped") == 2
    assert rsqldb.kept(script.replace("1); SELECT", "2); SELECT")).rows == [(1,), (1,), (2,)]
    assert rsqldb.kept(f"DROP TOPIC t; {script}").rows == [(1,), (1,)]
    assert rsqldb.kept("SHOW JOBS").rows == []


def test_jobs_are_known_by_sink_and_place_or_by_name(rsqldb):
    rsqldb.produce("t", *rows(1))
    script = f"{COPY} INSERT INTO o SELECT k, -v FROM t; SET 'pipeline.name' = 'x'; INSERT INTO o SELECT k, 0 FROM t;"
    for _ in range(2):
        assert [row[:2] for row in rsqldb.kept(f"{script} SHOW JOBS").rows] == [
            (n, "waiting") for n in ("o", "o-2", "x")
        ]
    assert rsqldb.consume("o") == [("a", 1), ("a", -1), ("a", 0)]


def test_windows_stay_open_over_a_kept_topic_until_it_is_drained(rsqldb):
    rsqldb.produce("t", {"ts": 100}, {"ts": 1100}, {"ts": 1200})
    assert "leaves its windows open" in rsqldb.kept(WINDOWS).err
    assert rsqldb.consume("o") == [(1,)]
    assert "open" not in rsqldb.kept(WINDOWS, "--drain").err
    rsqldb.produce("t", {"ts": 1300})
    assert rsqldb.kept(f"{WINDOWS} SELECT job FROM sys.rejects").rows == [("o",)]
    assert rsqldb.consume("o") == [(1,), (2,)]


def test_without_a_data_folder_topics_end(rsqldb):
    tables, job = WINDOWS.split(";", 1)
    script = f"{tables}; INSERT INTO t VALUES (TIMESTAMP '2025-01-01 00:00:00'); {job} SELECT * FROM o; DROP TABLE t"
    assert rsqldb.run(script, "--format", "jsonl").rows == [(1,)]


@pytest.mark.parametrize(
    ("choice", "written"), [("keep", [3, 13]), ("rebuild", [3, 13]), ("afresh", [3, 13]), ("refuse", [3])]
)
def test_a_changed_job_needs_a_choice(rsqldb, choice, written):
    rsqldb.produce("t", *rows(1, 2))
    rsqldb.kept(totals(1))
    rsqldb.produce("t", *rows(10))
    outcome = rsqldb.kept(totals(2), "--set", f"pipeline.on-change={choice}")
    assert outcome.status == (choice == "refuse"), outcome.err
    assert [total for _, total in rsqldb.consume("o")] == written
    assert rsqldb.kept(totals(2)).status == (choice == "refuse")


@pytest.mark.parametrize(("choice", "written"), [("keep", [1, 20]), ("rebuild", [1, 20]), ("afresh", [1, 10, 20])])
def test_a_changed_view_changes_its_job(rsqldb, choice, written):
    script = f"{TABLES} CREATE VIEW w AS SELECT k, v * ${{by}} AS v FROM t; INSERT INTO o SELECT * FROM w"
    rsqldb.produce("t", *rows(1))
    rsqldb.kept(script, "--var", "by=1")
    rsqldb.produce("t", *rows(2))
    assert "as job o uses it, choose" in rsqldb.kept(script, "--var", "by=10").err
    assert (
        "job o was started with other"
        in rsqldb.kept(script.replace("CREATE V", "CREATE OR REPLACE V"), "--var", "by=10").err
    )
    assert rsqldb.kept(script, "--var", "by=10", "--set", f"pipeline.on-change={choice}").status == 0
    assert [value for _, value in rsqldb.consume("o")] == written


def test_state_is_not_kept_for_another_aggregate(rsqldb):
    rsqldb.kept(totals(1))
    outcome = rsqldb.kept(totals(1).replace("SUM", "MAX"), "--set", "pipeline.on-change=keep")
    assert outcome.status == 1
    assert "not possible" in outcome.err


def test_a_job_keeps_its_schema_and_what_it_needs_cannot_be_dropped(rsqldb):
    rsqldb.kept(COPY)
    for statement in ("DROP TABLE t", "DROP TABLE o", "DROP TOPIC o"):
        assert "job o needs" in rsqldb.kept(statement).err
    rsqldb.produce("t", *rows(1))
    assert rsqldb.kept("ALTER TABLE t DROP v; RESUME JOB o; DROP JOB o; DROP TABLE t; SHOW TABLES").rows == [
        ("o", "topic", "o")
    ]
    assert rsqldb.consume("o") == rsqldb.consume("t") == [("a", 1)]


def test_stop_resume_rewind_and_remove(rsqldb):
    def jobs(*arguments):
        outcome = rsqldb("jobs", *arguments, "--data", "d")
        assert outcome.status == 0, outcome.err
        return outcome

    rsqldb.produce("t", *rows(1, 2))
    rsqldb.kept(COPY)
    jobs("stop", "o")
    rsqldb.produce("t", *rows(3))
    assert "RESUME JOB 'o'" in rsqldb.kept(COPY).err
    assert jobs("--format", "jsonl").rows == [("o", "stopped", "t", "o", None)]
    assert rsqldb("topic", "groups", "--data", "d", "--format", "jsonl").rows == [("o", "t", 0, 2, 3, 1, None)]
    jobs("resume", "o")
    assert "2 messages will be written again" in jobs("rewind", "o", "--offset", "1").out
    rsqldb.kept(COPY)
    assert [value for _, value in rsqldb.consume("o")] == [1, 2, 3]
    jobs("rewind", "o", "--offset", "1", "--confirm")
    rsqldb.kept(COPY)
    jobs("remove", "o")
    assert rsqldb.kept("SHOW JOBS; SHOW GROUPS").rows == []
    rsqldb.kept(COPY)
    assert [value for _, value in rsqldb.consume("o")] == [1, 2, 3, 2, 3, 1, 2, 3]


def test_a_job_stops_at_expired_input_until_it_is_told_to_skip(rsqldb):
    rsqldb.produce("t", *rows(1))
    rsqldb.kept(COPY)
    rsqldb.produce("t", *rows(2, 3))
    with Store(rsqldb.folder / "d") as store:
        store.trim("t", 0, 2)
    outcome = rsqldb.kept(COPY)
    assert outcome.status == 1
    assert "offsets 1 to 1" in outcome.err
    assert "'on-expired' = 'skip'" in outcome.err
    assert rsqldb.kept("SELECT status FROM sys.jobs").rows == [("failed",)]
    assert rsqldb.kept("RESUME JOB o SKIP EXPIRED; SELECT v FROM o").rows == [(1,), (3,)]


def test_a_script_that_alters_its_tables_and_topics_runs_again(rsqldb):
    script = f"""
        CREATE TOPIC t WITH ('shards' = '2'); ALTER TOPIC t SET ('shards' = '3');
        {COPY} ALTER TABLE t ADD w INT; ALTER TABLE t RENAME TO u; SELECT * FROM u
    """
    for _ in range(2):
        assert rsqldb.kept(script).rows == []
