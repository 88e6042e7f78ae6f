"""Scripts, queries and jobs over HTTP."""

import re
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.command import SAMPLES
from tests.server.serving import served

TABLE = "CREATE TABLE t (k STRING, v INT);"
JOB = f"{TABLE} CREATE TABLE o AS SELECT k, 10 / v AS x FROM t WHERE v < ${{most}};"


def changes(submission):
    return [(job["name"], job["change"]) for job in submission["jobs"]]


def test_a_script_is_accepted_whole_or_not_at_all(api):
    fault = api.post("/scripts", f"{TABLE} INSERT INTO t VALUES ('a', 1);\nSELECT w FROM t", 400, file="a.sql")["error"]
    assert (fault["kind"], fault["file"], fault["line"], fault["column"]) == ("sql", "a.sql", 2, 8)
    assert api.query("SHOW TABLES") == api.get("/topics") == []


def test_the_same_script_from_many_clients_at_once_runs_once(api):
    script = f"{JOB} INSERT INTO t VALUES ('a', 1); INSERT INTO t VALUES ('b', 2)"
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: api.submit(script, var="most=5"), range(6)))
    assert sorted(changes(reply) for reply in replies) == [[("o", "new")]] + [[("o", "unchanged")]] * 5
    assert api.query("SELECT * FROM o") == [("a", 10), ("b", 5)]


def test_a_dry_run_lists_jobs_and_runs_nothing(api):
    assert changes(api.post("/validate", JOB, var="most=5")) == [("o", "new")]
    assert api.get("/jobs") == []
    api.submit(JOB, var="most=5")
    assert changes(api.post("/scripts", JOB, var="most=5", dry_run=True)) == [("o", "unchanged")]
    changed = api.post("/validate", JOB, var="most=6")
    assert changes(changed) == [("o", "changed")]
    assert "pipeline.on-change" in changed["warnings"][0]
    assert changes(api.submit(JOB, var="most=6", set="pipeline.on-change=keep")) == [("o", "changed")]


def test_an_uploaded_file_as_windows_saves_it(api):
    text = "\ufeff" + (SAMPLES / "tickets/tickets.sql").read_text().replace("\n", "\r\n")
    assert "Topology" in api.post("/explain", text)["plan"]
    reply = api.call("POST", "/scripts", files={"file": ("tickets.sql", text.encode())})
    assert reply["jobs"] == [{"name": "purchase_detail_sink", "change": "new", "status": "running", "error": None}]
    assert "not UTF-8" in api.refusal(text.encode("utf-16"))


def test_a_query_in_each_format(api):
    sql = "SELECT '=1+1' AS k, CAST(1.1 AS DECIMAL(20, 2)) AS d, TIMESTAMP '2025-01-01 00:00:00' AS ts"
    assert api.post("/query", sql)["columns"][1] == {"name": "d", "type": "DECIMAL(20, 2)"}
    assert api.post("/query", sql, format="jsonl") == '{"k":"=1+1","d":1.10,"ts":"2025-01-01 00:00:00.000"}\n'
    assert api.post("/query", sql, format="csv") == "k,d,ts\n'=1+1,1.10,2025-01-01 00:00:00.000\n"
    arrow = api.http.post("/api/v1/query?format=arrow", content=sql).content
    assert pa.ipc.open_stream(arrow).read_all()["k"].to_pylist() == ["=1+1"]
    assert api.query(f"{sql} WHERE FALSE") == []


def test_a_session_keeps_temporary_tables_to_itself(api):
    session = api.post("/sessions", status=201)["session"]
    api.submit("CREATE TEMPORARY VIEW one AS SELECT 1 AS n", session=session)
    assert api.query("SELECT * FROM one", session=session) == [(1,)]
    assert "unknown table" in api.refusal("SELECT * FROM one")
    api.call("DELETE", f"/sessions/{session}", 204)
    assert "no such session" in api.refusal("SELECT 1", 404, session=session)


def test_a_job_is_inspected_stopped_resumed_and_removed(api):
    api.submit(f"SET 'pipeline.name' = 'a/b%2F'; {JOB}", var="most=5")
    path = "/jobs/a%2Fb%252F"
    api.produce("t", {"v": 1}, {"v": 0}, {"v": 9})
    assert api.query("SELECT x FROM o") == [(10,)]
    job = api.get(path)
    assert (job["status"], job["messages_read"], job["rows_written"], job["rejected"]) == ("running", 3, 1, 1)
    assert (job["nodes"][0]["rows_out"], job["nodes"][-1]["inputs"]) == (3, [len(job["nodes"]) - 2])
    assert [(reject["job"], reject["offset"]) for reject in api.get("/rejects", job="a/b%2F")] == [("a/b%2F", 1)]
    assert api.get("/rejects", job="other") == []
    assert api.post(f"{path}/stop")["status"] == "stopped"
    api.produce("t", {"v": 2})
    assert api.get("/jobs")[0]["lag"] == 1
    assert api.post(f"{path}/resume")["status"] == "running"
    assert api.get(f"{path}/output") == '{"k":null,"x":10}\n{"k":null,"x":5}\n'
    api.call("DELETE", path, 204)
    api.get(path, 404)


def test_jobs_outlive_a_restart_and_stopped_ones_stay_so(tmp_path):
    with served(tmp_path) as api:
        api.submit(f"{JOB} CREATE TABLE p AS SELECT * FROM t; STOP JOB p", var="most=5")
    with served(tmp_path) as api:
        api.produce("t", {"v": 1})
        assert api.query("SELECT x FROM o") == [(10,)]
        assert {job["name"]: job["status"] for job in api.get("/jobs")} == {"o": "running", "p": "stopped"}


def test_health_and_the_metrics_that_the_alert_rules_need(api):
    api.submit("""
        CREATE TABLE t (ts TIMESTAMP, WATERMARK FOR ts AS ts);
        CREATE TABLE o AS SELECT COUNT(*) AS n FROM t GROUP BY TUMBLE(ts, INTERVAL '1' SECOND)
    """)
    api.produce("t", {"ts": 5000}, {"ts": "never"})
    assert api.query("SELECT * FROM o") == []  # It waits for the job.
    api.call("PUT", "/topics/t/groups/g", json={"offset": "earliest"})
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["rsqldb_job_rejected_rows", "o"] == samples["rsqldb_job_status", "o", "running"] == 1
    assert samples["rsqldb_job_watermark_seconds", "o"] == 5
    assert samples["rsqldb_group_lag_messages", "g", "0", "t"] == 2
    assert samples["rsqldb_flush_seconds_count",] > 0
    rules = yaml.safe_load((SAMPLES.parent / "server/alerts.yml").read_text())["groups"][0]["rules"]
    assert {name for rule in rules for name in re.findall(r"rsqldb_\w+", rule["expr"])} <= {key[0] for key in samples}
    assert [api.http.get(f"/health/{kind}").status_code for kind in ("live", "ready")] == [200, 200]
