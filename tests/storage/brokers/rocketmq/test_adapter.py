import json
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rsqldb_storage.adapter import Bounds
from rsqldb_storage.brokers.rocketmq.pulls import Puller
from rsqldb_storage.brokers.rocketmq.remoting.client import request
from rsqldb_storage.brokers.rocketmq.sends import java_shards
from rsqldb_storage.codecs.rocketmq import frames
from rsqldb_storage.codecs.rocketmq.codes import RequestCode
from rsqldb_storage.errors import AccessError, BrokerDownError, SettingError, UnknownTopicError
from rsqldb_storage.messages import Messages, ProducerSequence, Values
from rsqldb_storage.settings import TopicConfig
from tests.cli.command import Command
from tests.cluster.network import wait_until
from tests.storage.brokers.rocketmq.access import await_queues, new_topic, read_shards, values
from tools.brokers import java
from tools.brokers.broker import PASSWORD, USER


def test_we_and_the_java_client_read_each_other(rocketmq, connect):
    adapter = connect(rocketmq.address)
    theirs, ours = new_topic(adapter, 7), new_topic(adapter, 2)
    written = Messages.of(["one", None, "other"], ["a b", "c", "d"], ["wanted", "wanted", "unwanted"])
    adapter.write(ours, replace(written, headers=Values.repeat('{"h":"v"}', 3)), None, ProducerSequence("w", 1, 1))
    await_queues(adapter, ours)
    source = Path(__file__).with_name("Official.java")
    printed = java.run("rocketmq", "Official", rocketmq.address, theirs, ours, sources=[source])
    assert sorted(re.findall(r"^read\|(.*)", printed, re.MULTILINE)) == ["a b|one|v", "c|none|v"]

    plain = [b"COMMIT_MESSAGE", b"first of two", b"second of two", *[b"keyed"] * 7]
    expected = sorted([*plain, *(codec * 5000 for codec in (b"LZ4", b"ZSTD", b"ZLIB"))])
    wait_until(lambda: len(values(adapter, theirs)) >= len(expected), "the commit")
    assert sorted(values(adapter, theirs)) == expected
    for shard, messages in enumerate(read_shards(adapter, theirs)):
        keyed = messages.filter(messages.values.equals(b"keyed"))
        assert messages.headers is None or messages.headers.is_missing().sum() == len(messages) - len(keyed)
        if len(keyed):
            assert java_shards(keyed.keys, 7).tolist() == [shard] * len(keyed)
            assert keyed.tags.equals(b"tag").all()
            headers = [json.loads(text) for text in keyed.headers.to_list()]
            assert headers == [{"said": f'"{key.decode()}"\n'} for key in keyed.keys.to_list()]


def test_keys_hash_as_java_strings():
    def hash_code(key):
        units = np.frombuffer(key.decode(errors="replace").encode("utf-16-le"), "<u2").tolist()
        return (sum(unit * 31**place for place, unit in enumerate(reversed(units))) + 2**31) % 2**32 - 2**31

    for keys in ([b""], [b"a", b"", b"b\n" * 40], ["é😀".encode(), b"", "东".encode()], [b"\xff", b"ok"]):
        assert java_shards(Values.from_list(keys), 997).tolist() == [abs(hash_code(key)) % 997 for key in keys]


def test_mqadmin_shows_our_lag_and_can_add_queues(rocketmq, connect):
    adapter = connect(rocketmq.address)
    topic = new_topic(adapter)
    before = adapter.describe(topic)
    adapter.write(topic, Messages.of("abcde"), None, None)
    adapter.commit_offsets(f"job-{topic}", topic, {0: 2})
    await_queues(adapter, topic)
    assert re.search(
        rf"{topic}\s+broker-a\s+0\s+5\s+2\s+3\s", rocketmq.mqadmin("consumerProgress", "-g", f"job-{topic}")
    )
    rocketmq.mqadmin("updateTopic", "-c", rocketmq.cluster, "-t", topic, "-r", 3, "-w", 3)
    wait_until(lambda: adapter.describe(topic).config.shards == 3, "the new queues")
    assert connect(rocketmq.address).describe(topic).id == before.id != ""


def test_a_queue_that_an_older_broker_leaves_out_of_its_list_is_read(rocketmq, connect, monkeypatch):
    adapter, bounds = connect(rocketmq.address), Puller.bounds
    topic = new_topic(adapter, 2)
    adapter.write(topic, Messages.of("abc"), 1, None)
    monkeypatch.setattr(Puller, "bounds", lambda *asked: {0: bounds(*asked)[0]})
    assert adapter.bounds(topic) == [(0, 0), (0, 3)]


def test_messages_of_any_sizes_come_in_order(rocketmq, connect):
    adapter, rng = connect(rocketmq.address), random.Random(1)
    topic = new_topic(adapter)
    sizes = [rng.choice([9, 9, 9, 200]) if n < 11_000 else rng.choice([9, 9, 90_000]) for n in range(11_200)]
    written = [str(number).encode().ljust(size) for number, size in enumerate(sizes)]
    times = np.arange(len(written)) - 5
    assert adapter.write(topic, Messages(Values.from_list(written), times=times), None, None) == {0: range(11_200)}
    (found,) = read_shards(adapter, topic, 5000)
    assert found.values.to_list() == written
    assert found.times.tolist() == times.tolist()
    assert adapter.offset_for_time(topic, 0, 100) == 105


def test_what_cannot_be_written_is_named_and_nothing_is_stored(rocketmq, connect):
    adapter = connect(rocketmq.address)
    topic = new_topic(adapter, 2)
    with pytest.raises(SettingError, match=r"too large: its size is \d+ bytes.* allows 4194304"):
        adapter.write(topic, Messages.of(["small", "x" * (4 << 20)], "ab"), None, None)
    with pytest.raises(SettingError, match="key, tag and headers take"):
        adapter.write(topic, Messages.of(["small", "small"], ["a", "k" * 32_700]), None, None)
    assert values(adapter, topic) == []
    largest = b"x" * (adapter.describe(topic).config.max_message_bytes - 1)
    adapter.write(topic, Messages.of([largest]), None, ProducerSequence("w", 1, 1))
    assert values(adapter, topic) == [largest]
    with pytest.raises(SettingError, match="fileReservedTime"):
        adapter.create_topic("brief", TopicConfig(retention_ms=5))


def test_a_write_does_not_bring_back_a_deleted_topic(rocketmq, connect):
    adapter = connect(rocketmq.address)
    topic = new_topic(adapter)
    adapter.bounds(topic)
    connect(rocketmq.address).delete_topic(topic)
    with pytest.raises(UnknownTopicError, match=topic):
        adapter.write(topic, Messages.of("a"), None, None)
    assert adapter.describe(topic) is None


def test_a_topic_that_only_the_name_server_still_lists_is_gone_and_can_be_made_again(rocketmq, connect):
    adapter = connect(rocketmq.address)
    before = adapter.describe(topic := new_topic(adapter))
    adapter._client.call(rocketmq.broker_address, request(RequestCode.DELETE_TOPIC_IN_BROKER, topic=topic))
    assert adapter.describe(topic) is connect(rocketmq.address).describe(topic) is None
    adapter.create_topic(topic, TopicConfig())
    assert adapter.describe(topic).id != before.id


@pytest.mark.parametrize("ending", ["close", "delete"])
def test_the_end_waits_until_the_broker_has_built_its_queues(rocketmq, connect, monkeypatch, ending):
    adapter, bounds, late = connect(rocketmq.address), Puller.bounds, [{0: Bounds(0, 0)}] * 3
    topic = new_topic(adapter)
    adapter.write(topic, Messages.of("a"), None, None)
    monkeypatch.setattr(Puller, "bounds", lambda *asked: late.pop() if late and topic in asked else bounds(*asked))
    adapter.close() if ending == "close" else adapter.delete_topic(topic)
    assert not late


def test_any_name_server_that_answers_will_do(rocketmq, connect):
    unused = f"127.0.0.1:{rocketmq.port + 9}"
    assert new_topic(connect(f"{unused};{rocketmq.address}")) in connect(rocketmq.address).topics()
    with pytest.raises(BrokerDownError, match=f"{unused} cannot be reached"):
        connect(unused).describe("any")
    with pytest.raises(SettingError, match="a host and a port"):
        connect("localhost")


def test_credentials(secure_rocketmq, connect):
    adapter = connect(secure_rocketmq.address, access_key=USER, secret_key=PASSWORD)
    topic = new_topic(adapter)
    adapter.write(topic, Messages.of("a", "é"), None, ProducerSequence("w", 1, 1))
    adapter.commit_offsets("group", topic, {0: 1})
    assert values(adapter, topic) == [b"a"]
    for options, cause in [
        ({"access_key": USER, "secret_key": "wrong-secret"}, f"access key '{USER}'.*signature"),
        ({"access_key": "nobody", "secret_key": "wrong-secret"}, "nobody is not found"),
        ({}, "no access key"),
    ]:
        with pytest.raises(AccessError, match=cause) as caught:
            connect(secure_rocketmq.address, **options).bounds(topic)
        assert "wrong-secret" not in str(caught.value)


def add_user(adapter, address, name, rights):
    """What `mqadmin createUser` and `createAcl` ask, without two more JVMs."""
    entries = [{"resource": on, "actions": actions.split(), "decision": "Allow"} for on, actions in rights.items()]
    user = {"username": name, "password": PASSWORD, "userType": "Normal"}
    acl = {"subject": f"User:{name}", "policies": [{"policyType": "Custom", "entries": entries}]}
    adapter._client.call(address, frames.Command(3001, {"username": name}, json.dumps(user).encode()))
    adapter._client.call(address, frames.Command(3006, {"subject": acl["subject"]}, json.dumps(acl).encode()))


def test_a_job_runs_with_the_documented_rights(secure_rocketmq, connect, tmp_path, monkeypatch):
    admin = connect(secure_rocketmq.address, access_key=USER, secret_key=PASSWORD)
    source, sink, forbidden = new_topic(admin, 2), new_topic(admin), new_topic(admin)
    admin.write(source, Messages.of(['{"n": 1}', '{"n": 2}']), None, None)
    await_queues(admin, source)
    topics = {source: "Sub Get", sink: "Pub Sub Get", "rsqldb-sys-*": "Pub Sub Get Create Delete"}
    rights = {f"Topic:{name}": actions for name, actions in topics.items()}
    rights |= {"Group:totals": "Sub Get", "Group:rsqldb-sys-client": "Sub Get"}
    add_user(admin, secure_rocketmq.broker_address, "modest", rights)
    monkeypatch.setenv("ROCKETMQ_SECRET", PASSWORD)
    options = f"""'connector' = 'rocketmq', 'name-server' = '{secure_rocketmq.address}', 'timeout' = '30 s',
        'access-key' = 'modest', 'secret-key' = '${{env:ROCKETMQ_SECRET}}'"""
    (tmp_path / "job.sql").write_text(f"""
        CREATE TABLE numbers (n INT) WITH ({options}, 'topic' = '{source}');
        CREATE TABLE totals (k INT PRIMARY KEY NOT ENFORCED, total BIGINT) WITH ({options}, 'topic' = '{sink}');
        INSERT INTO totals SELECT n % 1, SUM(n) FROM numbers GROUP BY n % 1;
    """)
    done = Command(tmp_path)("run", "job.sql", "--data", "data")
    assert (done.status, "warning" in done.err) == (0, False), done.err
    assert values(admin, sink) == [b'{"k":0,"total":3}']
    assert sum(admin.group_offsets("totals", source).values()) == 2
    with pytest.raises(AccessError, match=f"'modest' for topic '{forbidden}'.*no permission"):
        connect(secure_rocketmq.address, access_key="modest", secret_key=PASSWORD).bounds(forbidden)
