"""Streams of results, and clients that are slow, vanish or come back."""

import json
from contextlib import contextmanager

from tests.server.serving import served, until

TABLE = "CREATE TABLE t (v INT);"
FOLLOW = "SELECT v FROM t EMIT CHANGES"


@contextmanager
def events(api, path="", sql=None, **params):
    with api.http.stream("POST" if sql else "GET", f"/api/v1/streams{path}", content=sql, params=params) as reply:
        assert reply.status_code == 200, reply.read()
        yield map(json.loads, reply.iter_lines())


def next_of(stream, kind):
    return next(event for event in stream if event["event"] == kind)


def test_changes_come_as_they_happen_until_the_stream_is_deleted(api):
    with events(api, sql=f"{TABLE} INSERT INTO t VALUES (1); SELECT SUM(v) AS s FROM t EMIT CHANGES") as stream:
        name = next(stream)["stream"]
        assert next_of(stream, "rows")["rows"] == [{"_op": "+I", "s": 1}]
        api.produce("t", {"v": 2})
        assert next_of(stream, "rows")["rows"] == [{"_op": "-U", "s": 1}, {"_op": "+U", "s": 3}]
        api.call("DELETE", f"/streams/{name}", 204)
        assert list(stream)[-1]["event"] == "done"
    until(lambda: not api.service.queries)
    assert "data: " in api.post("/streams", "SELECT 1", format="sse")


def test_a_client_that_comes_back_misses_and_repeats_nothing(tmp_path):
    with served(tmp_path, resume_timeout_s=600) as api:
        api.submit(f"{TABLE} INSERT INTO t VALUES (1)")
        with events(api, sql=FOLLOW, resumable=True) as stream:
            path, first = f"/{next(stream)['stream']}", next_of(stream, "rows")
            api.produce("t", {"v": 2})
            next_of(stream, "rows")  # As if it were lost on the way.
        api.produce("t", {"v": 3})
        with events(api, path, after=first["id"]) as stream:
            assert [next_of(stream, "rows")["rows"] for _ in range(2)] == [[{"v": 2}], [{"v": 3}]]
        api.get(f"/streams{path}", 410, after=99)
        api.service.streams._settings = api.service.settings.model_copy(update={"resume_timeout_s": 0.05})
        with events(api, path, after=first["id"]):
            assert api.service.queries == 1
        until(lambda: not api.service.queries)
        api.get(f"/streams{path}", 404)


def test_a_vanished_client_frees_its_place(tmp_path):
    with served(tmp_path, max_queries=1) as api:
        api.submit(f"{TABLE} CREATE TABLE o AS SELECT * FROM t")
        with events(api, sql=FOLLOW):
            assert "max_queries" in api.refusal("SELECT 1", 429)
            assert api.post("/jobs/o/stop")["status"] == "stopped"
        until(lambda: not api.service.queries)
        assert api.query("SELECT 1") == [(1,)]


def test_a_client_that_reads_nothing_stalls_no_job_and_is_cut_off(api):
    # Only for replies: the same setting limits the wait for a request's body.
    api.service.streams._settings = api.service.settings.model_copy(update={"stall_timeout_s": 2})
    api.submit(f"{TABLE} CREATE TABLE o AS SELECT * FROM t")
    with events(api, sql="SELECT REPEAT('x', 10000 + v) AS wide FROM t EMIT CHANGES"):
        for _ in range(4):
            api.produce("t", *[{"v": 1}] * 1000)
        assert api.query("SELECT COUNT(*) FROM o") == [(4000,)]
        until(lambda: not api.service.queries, 30)


def test_only_the_last_query_may_never_end(api):
    assert "last" in api.post("/streams", f"{TABLE} {FOLLOW}; SELECT 1", 400)["error"]["message"]
