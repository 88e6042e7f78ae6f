"""Following, forwarding and promotion."""

import re
import threading
from pathlib import Path

import msgpack
import pytest
import trustme
import yaml
from prometheus_client.parser import text_string_to_metric_families

import rsqldb
from rsqldb.client.http.transport import HttpTransport
from rsqldb_server.replication.peers import Peers
from rsqldb_storage.errors import UnavailableError
from tests.server.replication.nodes import COUNTING
from tests.server.serving import until

ALERTS = Path(__file__).parents[3] / "server/alerts.yml"


def test_a_follower_forwards_writes_and_reads_them_back_itself(pair, command):
    leader, follower = pair
    with rsqldb.connect(follower.url) as db:
        db.execute(COUNTING)
        db.produce("t", [{"k": "a", "v": 1}, {"k": "a", "v": 2}])
        assert list(db.query("SELECT * FROM totals")) == [("a", 3)]
        with pytest.raises(rsqldb.Error, match="no table or view nowhere"):
            db.execute("INSERT INTO nowhere VALUES (1)")
        assert follower.get("/jobs/totals")["status"] == "running"
        assert not follower.service.database.jobs.running()
        with db.subscribe("SELECT v FROM t WHERE v > 2") as changes:
            leader.produce("t", {"k": "b", "v": 7})
            assert next(iter(changes)).row == (7,)
        assert command("produce", "t", "--data", follower.data, stdin='{"k": "c", "v": 1}\n').status == 0
        assert len(command("consume", "t", "--url", follower.url, "--group", "g").rows) == 4
        assert [group["offset"] for group in leader.get("/groups") if group["group"] == "g"] == [4]
        assert follower.java("submit", "CREATE TABLE j (v INT)", jobId="j")["success"]
        leader.stop()
        assert list(db.query("SELECT SUM(v) FROM t")) == [(11,)]
        with pytest.raises(UnavailableError, match="rsqldb promote"):
            db.produce("t", [{"k": "a", "v": 1}])


def test_a_server_writes_alone_until_its_first_follower_has_caught_up_and_is_then_synchronous(start):
    leader = start("a")
    leader.produce("t", 1)
    follower = start("b", follow_leader=leader.url)
    leader.wait_until(mode="sync").produce("t", 2)
    assert follower.lines("t") == ["1", "2"]
    leader.stop()
    follower.stop()
    leader = start("a", port=leader.port)
    assert "no follower" in leader.post("/topics/t/messages", "3", 503)["error"]["message"]
    assert leader.lines("t") == ["1", "2"]


def test_a_folder_stays_asynchronous(start):
    start("a", replication="async").stop()
    leader = start("a")
    start("b", follow_leader=leader.url).wait_until(connected=True, mode="async")
    assert leader.wait_until(connected=True, lag_bytes=0).status()["mode"] == "async"


def test_a_follower_reads_back_what_it_forwards_even_before_it_has_heard_from_its_leader(start, monkeypatch):
    leader = start("a", replication="async")
    leader.produce("t", 1)
    follower = start("b", follow_leader=leader.url)
    until(lambda: follower.status()["position"] == leader.status().get("position"))
    follower.stop()
    is_needed, fetch, settle = threading.Event(), Peers.fetch, Peers.settle
    monkeypatch.setattr(Peers, "fetch", lambda *given: is_needed.wait() and fetch(*given))
    monkeypatch.setattr(Peers, "settle", lambda *given: is_needed.set() or settle(*given))
    follower = start("b")
    follower.produce("t", 2)
    assert follower.lines("t") == ["1", "2"]


def test_a_session_on_a_follower_keeps_its_settings_and_temporary_tables(pair):
    _, follower = pair
    with rsqldb.connect(follower.url) as db:
        db.execute("SET 'pipeline.name' = 'named'")
        db.execute(COUNTING)
        assert [job["name"] for job in follower.get("/jobs")] == ["named"]
        db.execute("CREATE TEMPORARY TABLE brief (k STRING, v INT) WITH (topic = 't')")
        db.produce("brief", [{"k": "a", "v": 5}])
        assert list(db.query("SELECT v FROM brief")) == [(5,)]


def test_a_planned_change_of_leader_loses_nothing_even_if_replication_is_asynchronous(start, command):
    old = start("a", replication="async")
    old.submit(COUNTING)
    new = start("b", follow_leader=old.url).wait_until(connected=True, mode="async")
    until(lambda: new.status()["position"])
    with rsqldb.connect([old.url, new.url]) as db:
        db.produce("t", [{"k": "a", "v": 1}])
        assert list(db.query("SELECT * FROM totals")) == [("a", 1)]
        assert command("promote", "--url", new.url).out == "the leader, in epoch 2\n"
        db.produce("t", [{"k": "a", "v": 2}])
        old.wait_until(role="follower", epoch=2, connected=True)
        assert new.query("SELECT * FROM totals") == [("a", 3)]
        assert command("promote", "--url", old.url).out == "the leader, in epoch 3\n"
        db.produce("t", [{"k": "a", "v": 4}])
        new.wait_until(role="follower", epoch=3, connected=True)
        assert old.query("SELECT * FROM totals") == [("a", 7)]
        until(lambda: list(db.query("SELECT * FROM totals")) == [("a", 7)])  # It may be at the follower by now.
    assert not (old.data / "diverged").exists() and not (new.data / "diverged").exists()


def test_a_former_leader_learns_of_its_successor_before_it_answers_anyone(start, command):
    old = start("a", replication="async")
    new = start("b", follow_leader=old.url).wait_until(connected=True)
    old.produce("t", 1)
    until(lambda: new.status()["position"] == old.status()["position"])
    new.stop()
    old.produce("t", "only here")
    old.stop()
    assert command("promote", "--data", new.data).out == "the leader, in epoch 2\n"
    new = start("b", port=new.port, follow_leader=old.url)
    new.produce("t", 2)
    old = start("a", port=old.port)
    assert old.status().get("role") != "leader"
    until(lambda: old.status().get("position") == new.status()["position"] and old.status().get("connected"))
    assert old.lines("t") == ["1", "2"]
    (kept,) = (old.data / "diverged").iterdir()
    assert command("consume", "t", "--data", kept).out == '"only here"\n'


def test_of_two_that_were_promoted_to_one_epoch_the_later_leads(start, command):
    old = start("a")
    first, second = (start(name, follow_leader=old.url).wait_until(connected=True) for name in "bc")
    old.produce("t", 1)
    for each in (first, second):
        until(lambda each=each: each.status()["position"] == old.status()["position"])
    for each in (old, first, second):
        each.stop()
    for each in (first, second):
        assert command("promote", "--data", each.data).out == "the leader, in epoch 2\n"
        command("produce", "t", "--data", each.data, stdin=each.data.name)
    first, second = start("b", port=first.port), start("c", port=second.port)
    first.wait_until(role="follower", connected=True)
    until(lambda: first.lines("t") == ["1", "c"])
    assert second.status()["role"] == "leader"
    (kept,) = (first.data / "diverged").iterdir()
    assert command("consume", "t", "--data", kept).out == "b\n"


def test_a_promotion_that_was_cut_short_after_the_handover_can_be_given_again(start, command):
    old = start("a")
    new = start("b", follow_leader=old.url).wait_until(connected=True)
    old.produce("t", 1)
    assert new.service.replica.fetcher.take_over()
    new.stop()
    old.post("/topics/t/messages", "2", 503)
    new = start("b", port=new.port)
    assert "did not answer" not in command("promote", "--url", new.url).err
    new.produce("t", 3)
    until(lambda: old.status().get("connected") and old.status().get("position") == new.status()["position"])
    assert old.lines("t") == ["1", "3"]


def test_a_follower_catches_up_across_clean_up_and_can_then_run_the_jobs(start, command):
    config = "message_storage = {commitlog = {segment_bytes = 8192}}"
    old = start("a", config, replication="async")
    old.submit(f"SET 'checkpoint.interval' = '1 ms'; {COUNTING}; CREATE TABLE gone (v INT)")
    new = start("b", follow_leader=old.url)
    old.wait_until(connected=True, lag_bytes=0)
    new.stop()
    left_at = old.status()["position"]
    old.submit("DROP TABLE gone")
    for number in range(20):
        old.produce("t", {"k": "ab"[number % 2], "v": number})
        old.produce("bulk", "x" * 4000)
    old.submit("DROP TOPIC bulk")
    old.service.database.store.clean()
    assert any(end > left_at for _, end in old.service.replica.role.log.log_state.removed)
    new = start("b", port=new.port)
    old.wait_until(connected=True, lag_bytes=0).stop()
    assert "unknown table gone" in new.refusal("SELECT * FROM gone")
    command("promote", "--url", new.url)
    new.produce("t", {"k": "a", "v": 1000})
    assert new.query("SELECT * FROM totals ORDER BY k") == [("a", 1090), ("b", 100)]
    assert new.service.database.store.verify() == []


def test_synchronous_replication_never_falls_back_by_itself(pair, start, command):
    leader, follower = pair
    leader.submit(COUNTING)
    leader.stop()
    follower.stop()
    assert "no follower" in command("produce", "t", "--data", leader.data, stdin="{}").err
    assert "only its leader" in command("produce", "t", "--data", follower.data, stdin="{}").err
    leader = start("a", port=leader.port)
    assert "no follower" in leader.post("/topics/t/messages", "{}", 503)["error"]["message"]
    assert leader.http.get("/health/ready").status_code == 503
    assert leader.query("SELECT COUNT(*) FROM t") == [(0,)]
    assert "without one" in command("promote", "--url", leader.url).err
    leader.wait_until(mode="alone", epoch=1).produce("t", {"k": "a", "v": 1})
    assert leader.query("SELECT * FROM totals") == [("a", 1)]
    follower = start("b")
    leader.wait_until(mode="sync")
    assert follower.query("SELECT * FROM totals") == [("a", 1)]
    families = text_string_to_metric_families(follower.http.get("/metrics").text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["rsqldb_replication_role", "follower"] == samples["rsqldb_replication_epoch",] == 1
    assert samples["rsqldb_replication_connected",] == 1 and ("rsqldb_replication_lag_bytes",) in samples
    rules = yaml.safe_load(ALERTS.read_text())["groups"][1]["rules"]
    assert {name for rule in rules for name in re.findall(r"rsqldb_\w+", rule["expr"])} <= {key[0] for key in samples}


def test_a_write_whose_reply_is_lost_is_sent_again_and_stored_once(pair, monkeypatch):
    leader, follower = pair
    send, lost = HttpTransport._send, set()

    def losing_replies(client, url, method, path, stream, parts):
        reply = send(client, url, method, path, stream, parts)
        if path in ("/store/write", "/streams") and parts["content"] not in lost:
            lost.add(parts["content"])
            reply.read()
            raise UnavailableError("the connection broke")
        return reply

    leader.submit("CREATE TOPIC t WITH (shards = 3); CREATE TABLE t (v INT)")
    monkeypatch.setattr(HttpTransport, "_send", losing_replies)
    with rsqldb.connect(f"{leader.url}, {follower.url}") as db:
        for number in range(4):
            db.produce("t", [{"v": number}, {"v": number + 10}], key="v" if number % 2 else None)
        with pytest.raises(UnavailableError, match="not sent again"):
            db.execute("INSERT INTO t VALUES (100)")
        assert sorted(db.query("SELECT v FROM t")) == [(v,) for v in (0, 1, 2, 3, 10, 11, 12, 13, 100)]
    assert len(lost) == 6


def test_it_needs_full_access_and_works_over_tls(start, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    config = """
        server = {tls_cert = "server.pem"}
        users = {viewer = {token = "look"}, admin = {token = "all", access = "full"}}
    """
    leader = start("a", config, replication="sync")
    with pytest.raises(rsqldb.Error, match=r"cannot follow .* needs a token"):
        start("b", follow_leader=leader.url)
    with pytest.raises(rsqldb.Error, match="may only read"):
        start("b", 'users = {x = {token = "look", access = "full"}}', follow_leader=leader.url)
    follower = start("b", config, follow_leader=leader.url)
    leader.wait_until(connected=True)
    with rsqldb.connect(follower.url, token="all") as db:
        db.execute("CREATE TABLE t (v INT); INSERT INTO t VALUES (1)")
    with rsqldb.connect(follower.url, token="look") as db:
        assert list(db.query("SELECT v FROM t")) == [(1,)]
        with pytest.raises(rsqldb.Error, match="may only read"):
            db.execute("DROP TABLE t")
    follower.call("POST", "/replication/promote", 403, headers={"authorization": "Bearer look"})
    assert "http" not in follower.http.get("/health").text


def test_what_cannot_be_followed_is_refused_with_its_cause(pair, start, command):
    leader, follower = pair
    other = start("c")
    other.produce("own", 1)
    assert other.http.get("/health").json() == {"status": "ok"}
    assert "not replicated" in command("promote", "--url", other.url).err
    follower.stop()
    with pytest.raises(rsqldb.Error, match="holds another database"):
        start("b", follow_leader=other.url)
    other.stop()
    with pytest.raises(rsqldb.Error, match="empty folder"):
        start("c", follow_leader=leader.url)
    assert "--data" in command("serve", "--port", "0", "--follow-leader", leader.url).err
    assert "one server" in command("promote", "--url", f"{leader.url},{follower.url}").err
    for body, cause in (
        (msgpack.packb([2, {}]), "version 2"),
        (msgpack.packb([1, {}]), "malformed"),
        (b"?", "no mess"),
    ):
        assert cause in leader.post("/replication/fetch", body, 400)["error"]["message"]
