"""A job whose function does not return holds up only what reads it, and can be stopped."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import rsqldb
from rsqldb.session.statements.functions import register
from rsqldb_storage.errors import UnavailableError
from tests.server.serving import served, until

JOBS = """CREATE TABLE a (n INT); CREATE TABLE b (n INT);
    CREATE MATERIALIZED VIEW quick AS SELECT n FROM b; CREATE TABLE slow AS SELECT stuck(n) AS n FROM a"""


class Gate:
    """Its function waits, on the first call only, until it is released."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

        def stuck(n: int) -> int:
            if not self.entered.is_set():
                self.entered.set()
                self.released.wait()
            return n

        self.function = stuck


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setattr("rsqldb_engine.jobs.handle.STOP_TIMEOUT_S", 0.1)
    monkeypatch.setattr("rsqldb_engine.jobs.handle.STALL_TIMEOUT_S", 0.1)
    gate = Gate()
    yield gate
    gate.released.set()


@pytest.fixture
def db(tmp_path, gate):
    with rsqldb.connect(tmp_path / "d") as db:
        db.function(gate.function)
        db.execute(JOBS)
        db.produce("a", [{"n": 1}])
        gate.entered.wait()
        yield db


def rows(db, sql):
    return sorted(map(tuple, db.query(sql)))


def release_and_await_the_old_run(gate, threads):
    gate.released.set()
    for thread in threads:
        thread.join()


def threads_of_slow():
    return [thread for thread in threading.enumerate() if thread.name == "job slow"]


def test_only_a_query_that_reads_the_job_waits_for_it(db, gate):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(rows, db, "SELECT n FROM slow")
        db.produce("b", [{"n": 2}])
        assert rows(db, "SELECT n FROM quick") == [(2,)]
        assert db.pipeline().from_sql("quick").collect().rows() == [(2,)]
        assert len(db.query("SHOW JOBS")) == len(db.query("SELECT * FROM sys.jobs")) == 2
        db.execute("DROP MATERIALIZED VIEW quick")
        assert not waiting.done()
        gate.released.set()
        assert waiting.result() == [(1,)]


def test_a_stopped_job_resumes_exactly_though_its_old_run_comes_back(db, gate, caplog):
    old = threads_of_slow()
    db.execute("STOP JOB slow")
    assert "that step is abandoned" in caplog.text
    db.execute("RESUME JOB slow")
    assert rows(db, "SELECT n FROM slow") == [(1,)]
    release_and_await_the_old_run(gate, old)
    db.produce("a", [{"n": 2}])
    assert rows(db, "SELECT n FROM slow") == [(1,), (2,)]


def test_a_dropped_job_writes_nothing_when_its_function_returns(db, gate):
    old = threads_of_slow()
    db.execute("DROP JOB slow")
    release_and_await_the_old_run(gate, old)
    assert rows(db, "SELECT n FROM slow") == []
    assert [job["job"] for job in db.query("SHOW JOBS")] == ["quick"]


def test_a_replacement_that_never_ends_can_be_stopped(tmp_path, gate, monkeypatch):
    monkeypatch.setattr("rsqldb.jobs.controller.BUILD_GRACE_S", 0)
    view = "CREATE OR REPLACE MATERIALIZED VIEW m AS SELECT {} AS n FROM a"
    with rsqldb.connect(tmp_path / "d") as db, ThreadPoolExecutor(1) as pool:
        db.function(gate.function)
        db.execute(f"CREATE TABLE a (n INT); INSERT INTO a VALUES (1); {view.format('n + 1')}")
        replacing = pool.submit(db.execute, view.format("stuck(n)"))
        gate.entered.wait()
        db.execute("STOP JOB m; RESUME JOB m")
        assert "m was not replaced" in str(replacing.exception())
        assert rows(db, "SELECT n FROM m") == [(2,)]


def test_closing_has_a_deadline_and_loses_nothing(db, gate, tmp_path):
    db.close()
    with rsqldb.connect(tmp_path / "d") as again:
        again.function(gate.function)
        again.execute(JOBS)
        assert rows(again, "SELECT n FROM slow") == [(1,)]


def test_a_query_whose_client_has_left_gives_up_its_place(tmp_path, gate):
    with served(tmp_path) as api:
        register(api.service.database, gate.function)
        api.submit(JOBS)
        api.produce("a", {"n": 1})
        gate.entered.wait()
        with pytest.raises(httpx.ReadTimeout):
            api.http.post("/api/v1/query", content="SELECT * FROM slow", timeout=0.3)
        with api.http.stream("POST", "/api/v1/streams", content="SELECT * FROM slow") as reply:
            assert "start" in next(reply.iter_lines())
        until(lambda: not api.service.queries)


@pytest.mark.parametrize("statement", ["DROP JOB copy", "STOP JOB copy"])
def test_a_command_that_the_store_refuses_leaves_the_job_running(tmp_path, monkeypatch, statement):
    def refuse(*_, **__):
        raise UnavailableError("the disk is full")

    with rsqldb.connect(tmp_path / "d") as db:
        db.execute("CREATE TABLE a (n INT); CREATE TABLE copy AS SELECT n FROM a")
        with monkeypatch.context() as patched, pytest.raises(UnavailableError):
            patched.setattr("rsqldb.common.metadata_table.MetadataTable.write", refuse)
            db.execute(statement)
        db.produce("a", [{"n": 1}])
        assert rows(db, "SELECT n FROM copy") == [(1,)]
