"""For each diagnosis: do what it advises, in its own words where it gives SQL, and see the job write."""

import re
from pathlib import Path

import pytest

import rsqldb
from tests.rsqldb.connectors.test_webhook import receiver  # noqa: F401
from tests.server.serving import until

ROOT = Path(__file__).parents[4]
PLAIN = "CREATE TABLE t (k STRING, v INT) WITH ({}); CREATE TABLE o AS SELECT k FROM t;"
QUERY = "CREATE TABLE t (k STRING, v INT); CREATE TABLE u (id STRING, w INT); CREATE TABLE o AS SELECT {};"
TIMED = "CREATE TABLE {} (k STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - {}) WITH ({});"
NO_DELAY = "INTERVAL '0' SECOND"
COUNT = "CREATE TABLE o AS SELECT COUNT(*) AS n FROM t GROUP BY TUMBLE(ts, INTERVAL '1' MINUTE);"
SETTING = r"SET 'pipeline.on-change' = '\w+'"
DRAIN, RESUME = r"STOP JOB '\w+' WITH DRAIN", r"RESUME JOB '\w+'"


def at(*times):
    return [{"k": "a", "ts": time if "-" in time else f"2025-01-01 {time}"} for time in times]


def timed(name="t", delay=NO_DELAY, options=""):
    return TIMED.format(name, delay, options)


def advised(bench, cause, pattern, job="o"):
    """The part of the advice that matches."""
    (advice,) = {finding.advice for finding in bench.diagnose(job).findings if finding.cause == cause}
    found = re.search(pattern, advice)
    assert found, advice
    return found[found.lastindex or 0]


def mend(bench, cause, script, job="o"):
    bench.run(f"{advised(bench, cause, SETTING, job)}; {script}")
    assert cause not in bench.causes(job)


def written(bench, table="o"):
    return sorted(bench.run(f"SELECT * FROM {table}"))


MENDED = {
    "empty-topic": (PLAIN, "topic = 'elsewhere'", "", "set the 'topic'"),
    "misspelt-topic": (PLAIN, "topic = 'T'", "", "set the 'topic'"),
    "starts-at-latest": (PLAIN, "'scan.startup.mode' = 'latest'", "'scan.startup.mode' = 'earliest'", "'earliest'"),
    "no-such-tag": (PLAIN, "tag = 'payed'", "tag = 'paid'", "correct the option"),
    "all-rejected": (
        QUERY,
        "k FROM t WHERE 1 / v > 0",
        "k FROM t WHERE 1 / (v + 1) > 0",
        "Fix the table or the query",
    ),
    "empty-filter": (QUERY, "k FROM t WHERE k = 'A'", "k FROM t WHERE k = 'a'", "Fix the condition"),
    "unmatched-keys": (
        QUERY,
        "k FROM t JOIN u ON k = id",
        "k FROM t JOIN u ON LOWER(TRIM(k)) = LOWER(TRIM(id))",
        "LOWER",
    ),
    "unmatched-condition": (
        QUERY,
        "k FROM t JOIN u ON k = LOWER(id) AND v > w",
        "k FROM t JOIN u ON v < w",
        "Fix the condition",
    ),
    "unmatched-pattern": (
        QUERY,
        "k FROM t MATCH_RECOGNIZE (ORDER BY v MEASURES A.k AS k PATTERN (A) DEFINE A AS k = 'A') GROUP BY k",
        "k FROM t",
        "Fix the pattern",
    ),
    "rows-stop": (QUERY, "k FROM t WHERE NOT EXISTS (SELECT 1 FROM u WHERE LOWER(id) = k)", "k FROM t", "bare SELECT"),
}


@pytest.mark.parametrize("cause", MENDED)
def test_mending_the_script(bench, cause):
    script, wrong, right, words = MENDED[cause]
    bench.produce("t", {"k": "a", "v": 0}, tags=["paid"])
    bench.produce("u", {"id": "A", "w": 1})
    bench.run(script.format(wrong))
    assert written(bench) == [] and advised(bench, cause, words)
    mend(bench, cause, script.format(right))
    assert written(bench) == [("a",)]


def test_an_empty_file(bench, tmp_path):
    (tmp_path / "t.jsonl").touch()
    bench.run(script := PLAIN.format(f"connector = 'filesystem', path = '{tmp_path}/t.jsonl'"))
    setting = advised(bench, "empty-file", f"Fill the file.*({SETTING})")
    (tmp_path / "t.jsonl").write_text('{"k": "a"}\n')
    bench.run(f"{setting}; {script}")
    assert written(bench) == [("a",)]


def test_a_column_that_is_always_null(bench):
    script = "CREATE TABLE t ({}); CREATE TABLE o AS SELECT user_id FROM t WHERE user_id > 0"
    bench.produce("t", {"userId": 1})
    bench.run(script.format("user_id INT"))
    mend(bench, "null-column", script.format("userId INT, " + advised(bench, "null-column", r"user_id AS \w+")))
    assert written(bench) == [(1,)]


@pytest.mark.parametrize("field", ["amount_eur", "price"])
def test_a_field_that_a_producer_renames(bench, field):
    script = "CREATE TABLE t (amount INT{}); CREATE MATERIALIZED VIEW o AS SELECT SUM({}) AS s FROM t"
    bench.produce("t", {"amount": 10}, *[{field: 10}] * 500)
    bench.run(script.format("", "amount"))
    assert "NULL in 500 of the 501" in bench.only("renamed-field")
    added, read = (advised(bench, "renamed-field", part) for part in (r"add (\w+)", r"COALESCE\(.*?\)"))
    bench.run(advised(bench, "renamed-field", SETTING) + ";" + script.format(f", {added} INT", read))
    assert written(bench) == [(5010,)] and bench.causes() == []


def test_messages_of_several_kinds_are_no_renamed_field(bench):
    bench.produce("t", *[{"amount": 10}, {"url": "/"}, {"url": "/"}] * 200)
    bench.run("CREATE TABLE t (amount INT); CREATE TABLE o AS SELECT amount FROM t")
    assert bench.causes() == []


@pytest.mark.parametrize("mode", ["catch-up", "follow"])
@pytest.mark.parametrize("known_before", [[], ["u2"]])
def test_purchases_that_come_before_their_users(bench, mode, known_before):
    job, script = "purchase_detail_sink", next(ROOT.glob("samples/*ticket*/*.sql")).read_text()
    bench.produce("user_info_topic", *({"user_id": user, "user_name": "Bo"} for user in known_before))
    bench.produce("ticket_purchase_topic", {"ticket_id": "t1", "user_id": "u1"}, {"ticket_id": "t2", "user_id": "u2"})
    bench.run(f"{script}; SELECT * FROM {job}", mode)
    bench.produce("user_info_topic", {"user_id": "u1", "user_name": "Al"})
    bench.run(f"{script}; SELECT * FROM {job}", mode)
    bench.run(advised(bench, "early-lookup", "REWIND.*", job), mode)
    assert ("t1", "Al", None) in written(bench, job)
    assert "early-lookup" not in bench.causes(job)


@pytest.mark.parametrize("choice", ["keep", "rebuild"])
def test_a_filter_that_was_mended_for_new_input_only(bench, choice):
    script = "CREATE TABLE t (k STRING); CREATE TABLE o (k STRING); INSERT INTO o SELECT k FROM t WHERE k = '{}'"
    bench.produce("t", {"k": "a"})
    bench.run(script.format("A"))
    bench.run(f"SET 'pipeline.on-change' = '{choice}';" + script.format("a"))
    assert written(bench) == []
    bench.run(advised(bench, "no-new-input", "REWIND.*"))
    assert written(bench) == [("a",)] and bench.causes() == []


def test_some_rejects_are_replayed(bench):
    bench.produce("t", {"v": 0}, {"v": 5})
    bench.run(QUERY.format("10 / v AS r FROM t"))
    choice, replay = (advised(bench, "some-rejected", part) for part in (r"choose ('\w+')", r"REPLAY .* 'o'"))
    bench.run(f"SET 'pipeline.on-change' = {choice}; {QUERY.format('10 / GREATEST(v, 1) AS r FROM t')} {replay}")
    assert written(bench) == [(2,), (10,)] and bench.causes() == []


def test_a_reject_after_an_aggregate_is_not_offered_for_replay(bench):
    bench.produce("t", {"k": "a", "v": 0})
    bench.run(QUERY.format("k, 10 / SUM(v) AS r FROM t GROUP BY k"))
    assert "REPLAY" not in bench.only("all-rejected")
    mend(bench, "all-rejected", QUERY.format("k, 10 / GREATEST(SUM(v), 1) AS r FROM t GROUP BY k"))
    assert written(bench) == [("a", 10)]


def test_seconds_read_as_milliseconds(bench):
    bench.produce("t", {"ts": 1735722000}, {"ts": 1735722100})
    bench.run(timed() + COUNT)
    mend(
        bench,
        "seconds-as-milliseconds",
        timed(options=advised(bench, "seconds-as-milliseconds", "'timestamp.unit' = 's'")) + COUNT,
    )
    assert written(bench) == [(1,)]


def test_a_far_future_time(bench):
    bench.produce("t", *at("09:00:10", "2925-01-01 09:00:00", "09:00:20", "09:02:10"))
    bench.run(timed() + COUNT)
    bench.run(
        advised(bench, "far-future-time", SETTING)
        + ";"
        + timed(options=advised(bench, "far-future-time", r"'watermark.max-ahead' = '.*?'"))
        + COUNT
    )
    assert (2,) in written(bench)


def test_late_rows(bench):
    bench.produce("t", *at("09:00:10", "09:01:30", "09:00:50", "09:05:00"))
    bench.run(timed() + COUNT)
    assert (2,) not in written(bench)
    mend(bench, "late-rows", timed(delay=advised(bench, "late-rows", r"INTERVAL '\d+' \w+")) + COUNT)
    assert (2,) in written(bench)


def test_late_versions(bench):
    script = (
        timed()
        + """
        CREATE TABLE u (k STRING PRIMARY KEY, w INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - {}) WITH ({});
        CREATE TABLE o AS SELECT w FROM t JOIN u FOR SYSTEM_TIME AS OF t.ts ON t.k = u.k"""
    )
    bench.produce("t", *at("09:05:00", "11:00:00"))
    bench.produce("u", *({**row, "w": 1} for row in at("09:00:00", "10:00:00")))
    bench.run(script.format(NO_DELAY, ""))
    bench.produce("u", {**at("09:01:00")[0], "w": 2})
    bench.run(script.format(NO_DELAY, ""))
    option = advised(bench, "late-versions", "'watermark.idle-timeout' = '0'")
    mend(bench, "late-versions", script.format("INTERVAL '10' MINUTE", option))
    assert (2,) in written(bench)


def test_open_windows(bench):
    bench.produce("t", *at("09:00:10"))
    bench.run(timed() + COUNT)
    bench.run(advised(bench, "open-windows", DRAIN))
    assert written(bench) == [(1,)]


def test_an_idle_shard(bench):
    bench.run("CREATE TOPIC t WITH (shards = 2)")
    bench.produce("t", *at("09:00:10", "09:05:00"))
    bench.produce("t", *at("09:00:05"), shard=1)
    bench.run(timed() + COUNT)
    bench.run(advised(bench, "idle-shard", DRAIN))
    assert written(bench) == [(1,), (2,)]


def test_a_silent_table(bench):
    def script(options):
        view = "CREATE VIEW t AS SELECT * FROM a UNION ALL SELECT * FROM b;"
        return timed("a") + timed("b", options=options) + view + COUNT

    bench.produce("a", *at("09:00:10", "09:05:00"))
    bench.run(script(""))
    option, setting = (advised(bench, "silent-table", part) for part in ("'watermark.idle-timeout'", SETTING))
    bench.run(f"{setting};" + script(f"{option} = '10 ms'"), "follow")
    assert until(lambda: written(bench)) == [(1,)]


@pytest.mark.parametrize("cause", ["stopped-writer", "slow-writer"])
def test_a_writer_that_holds_time_back(bench, cause):
    bench.produce("a", *at("09:00:10", "09:05:00"))
    bench.produce("b", *at("08:00:00"))
    jobs = "INSERT INTO t SELECT * FROM a; SET 'pipeline.name' = 'w'; INSERT INTO t SELECT * FROM b; RESET;"
    bench.run(timed("a") + timed("b") + timed() + jobs + COUNT + "STOP JOB w" * (cause == "stopped-writer"))
    assert written(bench) == []
    bench.run(advised(bench, cause, r"DROP JOB '\w+'" if cause == "stopped-writer" else DRAIN))
    bench.run(COUNT)
    assert written(bench)[:2] == [(1,), (1,)]


def test_windows_with_no_watermark(bench):
    table = "CREATE TABLE t (k STRING, ts TIMESTAMP(3));"
    bench.produce("t", *at("09:00:10", "09:01:10"))
    bench.run(table + COUNT)
    bench.run(
        f"{advised(bench, 'no-watermark', 'ALTER TABLE .* SECOND')}; {advised(bench, 'no-watermark', SETTING)}; {COUNT}"
    )
    assert "no-watermark" not in bench.causes()
    bench.produce("t", *at("09:03:00"))
    bench.run(COUNT)
    assert written(bench) == [(1,), (1,)] and bench.causes() == []


def test_growing_state(bench):
    script = QUERY.format("k, COUNT(*) AS n FROM t GROUP BY k")
    bench.produce("t", *({"k": str(number)} for number in range(10_000)))
    bench.run(script)
    setting = advised(bench, "growing-state", "SET 'state.ttl'")
    bench.produce("t", {"k": "new"})
    mend(bench, "growing-state", f"{setting} = '1 d'; {script}")
    assert bench.run("SELECT n FROM o WHERE k = 'new'") == [(1,)]


@pytest.mark.parametrize(("cause", "ending"), [("stopped", "STOP JOB o"), ("not-running", "")])
def test_a_job_that_is_not_at_work(bench, cause, ending):
    bench.run(PLAIN.format("") + ending)
    bench.produce("t", {"k": "a"})
    bench.run(advised(bench, cause, RESUME))
    assert written(bench) == [("a",)]


@pytest.mark.parametrize(
    ("cause", "setting"), [("failed", "'on-error' = 'fail'"), ("paused", "'on-error.max-ratio' = '0'")]
)
def test_a_job_that_an_error_has_ended(bench, cause, setting):
    bench.produce("t", {"v": 0})
    with pytest.raises(rsqldb.Error):
        bench.run(f"SET {setting};" + QUERY.format("1 / v AS r FROM t"))
    mend(bench, cause, f"SET {setting};" + QUERY.format("1 / (v + 1) AS r FROM t"))
    assert written(bench) == [(1,)]


def test_a_job_that_retries_goes_on_once_there_is_room(bench, monkeypatch):
    bench.run(PLAIN.format(""))
    bench.produce("t", {"k": "a"})
    with monkeypatch.context() as full:
        full.setattr("rsqldb_storage.common.disk.LocalDisk.usage", lambda *_: (100, 0))
        bench.database.jobs.resume("o", "follow", bench)
        until(lambda: "retrying" in bench.causes())
        assert advised(bench, "retrying", "continues once that is fixed")
    assert until(lambda: written(bench)) == [("a",)]


def test_a_job_goes_on_once_its_webhook_answers(bench, receiver):  # noqa: F811
    bench.run(receiver.script())
    bench.produce("events", {"n": 1})
    receiver.answer = lambda row: (503, {})
    bench.database.jobs.resume("hook", "follow", bench)
    until(lambda: "remote-down" in bench.causes("hook"))
    assert advised(bench, "remote-down", "Once it answers, the job continues", "hook")
    receiver.answer = lambda row: (200, {})
    assert until(lambda: receiver.accepted) == [{"n": 1}]


def test_every_documented_cause_is_followed_here():
    table = (ROOT / "docs/operations/diagnosis.md").read_text().split("## What it finds")[1].split("\n## ")[0]
    causes = {
        cause for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for cause in re.findall("`(.*?)`", row)
    }
    causes.remove("broker-down")  # It needs a broker, and tests/brokers sees jobs go on after an outage.
    assert [cause for cause in causes if f'"{cause}"' not in Path(__file__).read_text()] == []
