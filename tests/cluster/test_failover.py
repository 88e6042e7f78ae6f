"""A leader and a follower on hosts of their own. RSQLDB_FAILOVERS=10 kills more leaders."""

import os
import random
import threading
import time
from contextlib import contextmanager

import httpx
import pytest

import rsqldb
from rsqldb.client.http.address import Address
from rsqldb.client.http.store import RemoteStore
from rsqldb.client.http.transport import HttpTransport
from tests.cli.command import COMMAND
from tests.cluster.network import wait_until
from tests.storage.reading import values

pytestmark = pytest.mark.cluster

TOKEN = "a-token-of-the-tests"
FAILOVERS = int(os.environ.get("RSQLDB_FAILOVERS", "2"))
CONFIG = """
    server = {host = "0.0.0.0", replication_timeout_s = 8}
    message_storage = {clean_interval_ms = 300, commitlog = {segment_bytes = 200_000}}
"""
JOBS = """
    SET 'checkpoint.interval' = '300 ms';
    CREATE TABLE events (id BIGINT, k INT, ts TIMESTAMP, WATERMARK FOR ts AS ts);
    CREATE TABLE totals AS
        SELECT k, COUNT(*) AS n, SUM(id) AS total, COUNT(DISTINCT id % 7) AS kinds FROM events GROUP BY k;
    CREATE TABLE windows AS
        SELECT TUMBLE_START(ts, INTERVAL '1' SECOND) AS start, k, COUNT(*) AS n, MAX(id) AS last
        FROM events GROUP BY TUMBLE(ts, INTERVAL '1' SECOND), k
"""
RESULTS = ("SELECT * FROM totals ORDER BY k", "SELECT * FROM windows ORDER BY start, k")


class Server:
    def __init__(self, host, *options):
        self.host, self.url, self._options = host, f"http://{host.address}:8080", options
        (host.folder / "server.toml").write_text(CONFIG)
        self.start()

    def start(self):
        """Always with the same command, as a service manager would."""
        serve = ["serve", "--data", "data", "--config", "server.toml", *self._options]
        self.process = self.host.start(*COMMAND, *serve, env={"RSQLDB_TOKEN": TOKEN})

    def status(self):
        assert self.process.poll() is None, self.process.output()
        try:
            reply = httpx.get(f"{self.url}/health", verify=False, trust_env=False, timeout=30)
            return reply.json().get("replication", {})
        except httpx.TransportError:
            return {}

    def wait_until(self, **wanted):
        wait_until(lambda: wanted.items() <= self.status().items(), f"{self.host.name} to be {wanted}")

    def promote(self):
        return self.host.run(*COMMAND, "promote", "--data", "data")

    def messages(self, topic):
        with RemoteStore(HttpTransport(Address.of(self.url))) as store:
            return values(store, topic)


@pytest.fixture
def start_pair(network, monkeypatch):
    monkeypatch.setenv("RSQLDB_TOKEN", TOKEN)

    def start(mode):
        leader = Server(network.add_host("a"), "--replication", mode)
        follower = Server(network.add_host("b"), "--follow-leader", leader.url)
        leader.wait_until(connected=True, lag_bytes=0)
        return leader, follower

    return start


class Load:
    """Writes all the while, and notes what was acknowledged. The client must ride out every fault."""

    def __init__(self, db):
        self.acknowledged, self.fault, self.is_stopping = [], None, False
        self._db = db

    def run(self):
        try:
            while not self.is_stopping:
                ids = range(len(self.acknowledged), len(self.acknowledged) + 20)
                rows = [{"id": id_, "k": id_ * id_ % 13, "ts": id_ * 10} for id_ in ids]
                self._db.produce("events", rows)
                self.acknowledged += rows
                time.sleep(0.01)
        except Exception as fault:
            self.fault = fault

    def let_run(self, rows):
        goal = len(self.acknowledged) + rows
        wait_until(lambda: self.fault or len(self.acknowledged) >= goal, "writes to be acknowledged")
        assert self.fault is None


@contextmanager
def loaded(*servers):
    with rsqldb.connect(servers[0].url) as db:
        db.execute(JOBS)
    with rsqldb.connect([server.url for server in servers]) as db:
        load = Load(db)
        thread = threading.Thread(target=load.run, daemon=True)
        thread.start()
        try:
            yield load
        finally:
            load.is_stopping = True
            thread.join()
    assert load.fault is None


def check_against_one_process(load, leader, follower):
    with rsqldb.connect() as alone, rsqldb.connect(leader.url) as db:
        alone.execute(JOBS)
        alone.produce("events", load.acknowledged)
        assert [id_ for (id_,) in db.query("SELECT id FROM events")] == [row["id"] for row in load.acknowledged]
        wait_until(lambda: {job[1] for job in db.query("SHOW JOBS")} == {"running"}, "the jobs to run")
        for query in RESULTS:
            assert list(db.query(query)) == list(alone.query(query)) != []
    wait_until(lambda: follower.messages("windows") == leader.messages("windows"), "the follower to be the same")
    assert follower.messages("events") == leader.messages("events")


def test_a_killed_leader_loses_no_acknowledged_message_and_its_jobs_end_exactly(start_pair):
    leader, follower = start_pair("sync")
    rng = random.Random(0)
    with loaded(leader, follower) as load:
        for epoch in range(2, 2 + FAILOVERS):
            load.let_run(400)
            time.sleep(rng.random() * 0.3)
            if epoch % 2:
                leader.host.kill()
            else:
                leader.process.kill()
            assert follower.promote().stdout == f"the leader, in epoch {epoch}\n"
            leader, follower = follower, leader
            load.let_run(200)
            if epoch % 2:
                follower.host.boot()
            follower.start()
            leader.wait_until(mode="sync", connected=True)
        load.let_run(200)
    check_against_one_process(load, leader, follower)


def test_across_a_cut_link_nothing_is_acknowledged_until_the_follower_is_promoted(start_pair, network):
    old, new = start_pair("sync")
    with loaded(old, new) as load:
        load.let_run(400)
        network.cut(old.host)
        old.wait_until(connected=False)
        stalled_at = len(load.acknowledged)
        with rsqldb.connect(old.url) as db, pytest.raises(rsqldb.Error, match="no follower"):
            db.produce("events", ["{}"])
        assert len(load.acknowledged) == stalled_at <= len(new.messages("events"))
        new.promote()
        load.let_run(200)
        assert old.status()["role"] == "leader"
        network.mend(old.host)
        old.wait_until(role="follower", epoch=2, connected=True)
        new.wait_until(mode="sync")
        load.let_run(200)
    check_against_one_process(load, new, old)


def test_a_former_leader_that_wakes_is_fenced_and_keeps_aside_what_only_it_has(start_pair, network):
    old, new = start_pair("async")
    with rsqldb.connect(old.url) as db:
        db.produce("t", ["shared"])
        old.wait_until(lag_bytes=0)
        network.cut(old.host)
        db.produce("t", ["diverged"])
        old.host.pause()
        assert "did not answer" in new.promote().stderr
        network.mend(old.host)
        old.host.resume()
    old.wait_until(role="follower", epoch=2, connected=True)
    with rsqldb.connect([old.url, new.url]) as db:
        db.produce("t", ["forwarded"])
    assert old.messages("t") == new.messages("t") == [b"shared", b"forwarded"]
    (kept,) = (old.host.folder / "data/diverged").iterdir()
    assert old.host.run(*COMMAND, "consume", "t", "--data", kept).stdout == "diverged\n"
    assert f"{kept}: 1 of topic 't'" in old.process.output()
