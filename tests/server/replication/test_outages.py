"""What a synchronous leader acknowledges, shows and does while its follower is slow or away."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from rsqldb.client.http.address import Address
from rsqldb.client.http.store import RemoteStore
from rsqldb.client.http.transport import HttpTransport
from rsqldb_storage.messages import Messages
from tests.server.replication.nodes import COUNTING
from tests.server.serving import until


def held_up(follower):
    """It takes in nothing, and so confirms nothing."""
    return follower.service.replica.fetcher._taking


@contextmanager
def unconfirmed(leader, follower):
    """Writes are stored, and then fail for want of a confirmation."""
    quorum = leader.service.replica.role.quorum
    with held_up(follower), pytest.MonkeyPatch.context() as patch:
        patch.setattr(quorum, "present", lambda: {follower.url: quorum.confirmed})
        patch.setattr(quorum, "timeout_s", 0.05)
        yield


def test_a_client_that_puts_off_its_flush_waits_for_the_follower(pair):
    leader, follower = pair
    leader.produce("t", 1)
    with RemoteStore(HttpTransport(Address.of(leader.url))) as store, ThreadPoolExecutor() as pool:
        with held_up(follower):
            writing = pool.submit(store.write, "t", Messages.of(["2"]), flush=False)
            with pytest.raises(TimeoutError):
                writing.result(0.2)
            assert len(store.read("t", 0, 1).messages) == 0
        assert writing.result() == {0: range(1, 2)}
        assert store.read("t", 0, 1).messages.values.to_list() == [b"2"]


def test_after_an_unconfirmed_change_both_servers_have_the_same_catalog(pair):
    leader, follower = pair
    leader.submit("CREATE VIEW v AS SELECT 1 AS x")
    with unconfirmed(leader, follower):
        assert "no follower" in leader.refusal("DROP VIEW v", 503)
        assert "no follower" in leader.refusal("DROP VIEW IF EXISTS v", 503)
    leader.submit("CREATE VIEW IF NOT EXISTS v AS SELECT 2 AS x")
    leader.stop()
    until(lambda: follower.status()["connected"] is False)
    assert follower.query("SELECT * FROM v") == [(2,)]


def test_readers_and_jobs_get_a_message_only_once_it_is_confirmed(pair):
    leader, follower = pair
    leader.submit(COUNTING)
    leader.produce("t", {"k": "a", "v": 1})
    assert leader.query("SELECT total FROM totals") == [(1,)]
    with unconfirmed(leader, follower):
        leader.post("/topics/t/messages", '{"k": "a", "v": 2}', 503)
        assert len(leader.lines("t")) == 1
        assert leader.query("SELECT SUM(v) FROM t") == [(1,)]
    until(lambda: leader.query("SELECT total FROM totals") == [(3,)])


def test_a_job_over_a_file_goes_on_by_itself_after_a_long_outage(pair, tmp_path, command, monkeypatch):
    leader, follower = pair
    monkeypatch.setattr("rsqldb_engine.jobs.runner.RETRIES_WITHOUT_FOLLOWING", 0)
    (tmp_path / "in.jsonl").write_text("".join(f'{{"v": {number}}}\n' for number in range(100)))
    store = leader.service.database.store
    write, outage = store.write, []

    def write_and_lose_the_follower(topic, messages, **choices):
        if topic == "copied" and len(messages) and not outage:
            outage.append(held_up(follower).acquire())
            patch.setattr(store.role.quorum, "present", dict)
        return write(topic, messages, **choices)

    monkeypatch.setattr(store, "write", write_and_lose_the_follower)
    script = f"""
        CREATE TABLE f (v INT) WITH (connector = 'filesystem', path = '{tmp_path}/in.jsonl', format = 'json');
        CREATE TABLE copied AS SELECT v FROM f
    """
    with pytest.MonkeyPatch.context() as patch:
        assert "no follower" in command("run", "-", "--data", leader.data, stdin=script).err
        held_up(follower).release()
    until(lambda: leader.get("/jobs/copied")["status"] == "finished")
    assert leader.query("SELECT COUNT(*), SUM(v) FROM copied") == [(100, 4950)]


def test_a_leader_that_is_stopped_has_its_jobs_last_checkpoints_confirmed(pair, caplog, monkeypatch):
    leader, follower = pair
    monkeypatch.setattr("rsqldb_server.replication.replica._STOPPING_TIMEOUT_S", 60)
    leader.submit(f"SET 'checkpoint.interval' = '1 h'; {COUNTING}")
    leader.produce("t", {"k": "a", "v": 1})
    assert leader.query("SELECT * FROM totals") == [("a", 1)]
    leader.stop()
    assert "no follower" not in caplog.text
    copy = follower.service.database.store
    assert copy.size_bytes("sys.state.totals", 0) > 0
