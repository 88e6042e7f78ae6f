from tests.server.serving import served

JOB = "CREATE TABLE t (v INT); CREATE TABLE o AS SELECT 10 / v AS r FROM t"


def counts(api):
    """Those of the list of jobs, after a check that the job's page and EXPLAIN JOB agree with them."""
    ((text,),) = api.query("EXPLAIN JOB o")
    (listed,), detail, diagnosis = api.get("/jobs"), api.get("/jobs/o"), api.get("/jobs/o/diagnosis")
    nodes = [(node["rows_in"], node["rows_out"], node["rejected"]) for node in detail["nodes"]]
    assert nodes == [(node["rows_in"], node["rows_out"], node["rejected"]) for node in diagnosis["nodes"]]
    assert all(f"{rows_in} in, {rows_out} out" in text for rows_in, rows_out, _ in nodes)
    totals = listed["messages_read"], listed["rows_written"], listed["rejected"]
    assert totals == (nodes[0][0], nodes[-1][1], sum(rejected for _, _, rejected in nodes))
    return totals


def test_a_jobs_counts_agree_everywhere_and_outlast_stops_replays_and_restarts(tmp_path):
    with served(tmp_path) as api:
        api.produce("t", {"v": 1}, {"v": 0}, {"v": 2})
        api.submit(JOB)
        for statement in ("STOP JOB o", "RESUME JOB o", "REPLAY REJECTS FOR JOB o"):
            api.submit(statement)
            assert counts(api) == (3, 2, 1)
        api.produce("t", {"v": 5})
        assert len(api.query("SELECT * FROM o")) == 3
        api.submit("STOP JOB o")
        assert counts(api) == (4, 3, 1)
    with served(tmp_path) as api:
        assert counts(api) == (4, 3, 1)
        api.submit("RESUME JOB o")
        assert counts(api) == (4, 3, 1)
