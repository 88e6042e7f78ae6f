"""The Java RSQLDB's routes."""

TABLE = "CREATE TABLE t (k STRING, v INT);"


def statuses(api):
    return {job["jobId"]: job["status"] for job in api.java("queryAll")["data"]}


def test_the_life_of_a_job(api):
    script = f"{TABLE} CREATE TABLE o LIKE t; INSERT INTO o SELECT * FROM t"
    success = {"code": 200, "status": "SUCCESS", "message": "Success", "data": ["J@0", "J@1", "J@2"], "success": True}
    assert api.java("submit", script, jobId="J", startJob="false") == success
    api.produce("t", {"v": 1})
    assert set(statuses(api).values()) == {"STOPPED"}
    assert api.query("SELECT v FROM o") == []
    assert api.java("restart", jobId="J@2")["data"] == "J@2"
    assert api.java("submit", script, jobId="J", startJob="true") == success
    assert api.query("SELECT v FROM o") == [(1,)]
    job = {"jobId": "J@2", "sql": "INSERT INTO o SELECT * FROM t", "status": "RUNNING"}
    assert api.java("queryById", jobId="J@2")["data"] == job
    assert "terminate it first" in api.java("remove", jobId="J@2")["data"]
    assert "remove that job first" in api.java("submit", f"SET 'on-error' = 'reject'; {script}", jobId="J")["data"]
    for route, job_id in (("terminate", "J@2"), ("remove", "J@2"), ("terminate", "J@1"), ("remove", "J@1")):
        assert api.java(route, jobId=job_id)["success"]
    assert statuses(api) == {"J@0": "RUNNING"}
    assert [row[0] for row in api.query("SHOW TABLES")] == ["t"]


def test_a_bare_select_is_a_job_whose_output_can_be_read(api):
    api.java("submit", TABLE, jobId="table")
    assert api.java("submit", "SELECT k, SUM(v) AS total FROM t GROUP BY k", jobId="sums")["data"] == ["sums"]
    [unnamed] = api.java("submit", "SELECT v + 1 FROM t")["data"]
    api.produce("t", {"k": "a", "v": 1}, {"k": "a", "v": 2})
    assert api.query("SELECT * FROM sums_output") == [("a", 3)]
    assert api.get("/jobs/sums/output") == '{"k":"a","total":3}\n'
    assert api.get(f"/jobs/{unnamed}/output").count("\n") == 2


def test_values_go_in_once_for_each_id(api):
    api.java("submit", TABLE)
    for job_id in "aab":
        assert api.java("submit", "INSERT INTO t VALUES ('a', 1)", jobId=job_id)["data"] == [job_id]
    api.java("submit", "INSERT INTO t VALUES ('a', 2)", jobId="later", startJob="false")
    assert api.query("SELECT SUM(v) FROM t") == [(2,)]
    api.java("restart", jobId="later")
    assert api.query("SELECT SUM(v) FROM t") == [(4,)]


def test_failures_are_told_in_the_body(api):
    replies = [api.java("submit", "SELEC", jobId="J"), api.java("queryById"), api.java("terminate", jobId="none")]
    for reply in (*replies, api.java("submit", TABLE, startJob="perhaps")):
        assert reply.pop("data")
        assert reply == {"code": 400, "status": "CLIENT_EXCEPTION", "message": "Bad request", "success": False}
    assert statuses(api) == {}


def test_a_job_that_pauses_at_once_is_no_success(api):
    api.produce("t", *[{"v": 0}] * 200)
    script = f"{TABLE} SET 'on-error.max-ratio' = '0.1'; CREATE TABLE o AS SELECT 1 / v AS share FROM t"
    reply = api.java("submit", script, jobId="J", startJob="true")
    assert not reply["success"]
    assert "has paused" in reply["data"]
