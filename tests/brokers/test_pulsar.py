"""What is particular to Pulsar."""

import json
import secrets
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import _pulsar
import numpy as np
import pytest

from rsqldb_storage.brokers.pulsar import offsets, writing
from rsqldb_storage.brokers.pulsar.client import PulsarClient
from rsqldb_storage.errors import AccessError, BrokerDownError, ExpiredError, FencedError, SettingError, StorageError
from rsqldb_storage.messages import Messages, ProducerSequence, Values
from tests.brokers.ends import Note
from tests.brokers.pulsar_end import OfficialEnd
from tests.brokers.test_store import everything, outage, tries
from tests.server.serving import until
from tools.brokers import java
from tools.brokers.pulsar import token


@pytest.fixture
def end(pulsar):
    return OfficialEnd(pulsar)


@pytest.fixture(scope="module")
def in_java(pulsar):
    source = Path(__file__).with_name("PulsarJava.java")
    command = java.command("pulsar", "PulsarJava", pulsar.service_url, token(), sources=[source])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:

        def do(*lines):
            for line in lines:
                print(line, file=process.stdin, flush=True)
                assert "done\n" in process.stdout, line

        yield do
        process.kill()


def values(store, topic):
    return everything(store, topic).values.to_list()


def test_a_key_goes_where_the_java_client_sends_it(end, in_java):
    theirs, ours = end.topic(7), end.topic(7)
    texts = ["a", "polygenelubricants", "clé", "订单-17", "🎫x🎫", "k" * 500, *(f"user-{n}" for n in range(20))]
    binary = ["ff00", "80", "c3281f"]
    in_java(*(f"key {theirs} {text}" for text in texts), *(f"bytes {theirs} {digits}" for digits in binary))
    with end.store() as store:
        store.write(ours, Messages.of(texts + binary, [*texts, *map(bytes.fromhex, binary)]))

    def places(topic):
        return {note.value: (note.key, note.shard) for note in end.receive(topic)}

    assert places(ours) == places(theirs)


def test_only_committed_transactions_are_read(end, in_java):
    topic = end.topic()
    with end.store() as store:
        in_java(f"key {topic} plain", "begin", f"add {topic} aborted", "abort")
        assert values(store, topic) == [b"plain"]
        in_java("begin", f"add {topic} committed", "commit", "begin", f"add {topic} open", f"key {topic} behind")
        assert until(lambda: values(store, topic)[1:]) == [b"committed"]
        reached = store.bounds(topic, 0).next_offset
        in_java("commit")
        assert until(lambda: store.read(topic, 0, reached).messages.values.to_list()) == [b"open", b"behind"]


def test_every_part_of_a_message_comes_back_and_every_compression_is_read(end):
    topic = end.topic()
    written = Messages(
        Values.from_list([b"\xff\n", b"", None, b"x"]),
        Values.from_list([b"\xff\0", b"", "é", None]),
        Values.from_list([None, "tag", None, None]),
        Values.from_list(['{"a":"é"}', None, None, None]),
        Values.from_list([None, None, None, "one\ntwo"]),
        np.array([1, -5, 1_800_000_000_000, 7]),
    )
    with end.store(compression="LZ4") as store:
        store.write(topic, written)
        found = everything(store, topic)
        assert [column.to_list() for column in found.text_columns] == [c.to_list() for c in written.text_columns]
        assert found.times.tolist() == written.times.tolist()
        for compression in ("LZ4", "ZLib", "ZSTD", "SNAPPY"):
            end.send(topic, [Note(compression.encode())] * 2, compression)
        assert values(store, topic)[4::2] == [b"LZ4", b"ZLib", b"ZSTD", b"SNAPPY"]


def test_headers_that_are_null_or_no_text_do_not_stop_a_writer(end):
    topic, headers = end.topic(), ['{"a":null,"b":"é"}', '{"n":1,"o":{"p":true},"s":"\\ud800"}', "no JSON", "[]"]
    with end.store() as store:
        store.write(topic, Messages(Values.from_list(list("abcd")), headers=Values.from_list(headers)))
    assert [note.headers for note in end.receive(topic)] == [
        {"b": "é"},
        {"n": "1", "o": '{"p":true}', "s": "?"},
        {"headers": "no JSON"},
        {"headers": "[]"},
    ]


def test_a_topics_own_limit_on_size_is_named_as_a_cause(end):
    topic = end.topic()
    end.admin("POST", f"{topic}/maxMessageSize", 1000)
    with end.store(timeout="1 s") as store:
        until(lambda: "max-message-size" in outage(lambda: store.write(topic, Messages.of(["x" * 2000]))))


def test_a_write_that_broke_off_is_completed_although_partitions_were_added(end, monkeypatch):
    topic, stamp = end.topic(2), ProducerSequence("job/1", 1, 1)
    messages = Messages.of(map(str, range(20_000)), map(str, range(20_000)))
    send, sent = writing.PulsarProducer.send, []

    def send_three(producer, *batch):
        if len(sent) == 3:
            producer.finish()
            raise KeyboardInterrupt
        sent.append(send(producer, *batch))

    with end.store() as store, monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing.PulsarProducer, "send", send_three)
        store.write(topic, messages, stamp=stamp)
    end.grow(topic, 3)
    with end.store() as store:
        assert 0 < len(values(store, topic)) < len(messages)
        store.write(topic, messages, stamp=stamp._replace(epoch=2))
        assert store.write(topic, messages, stamp=stamp._replace(epoch=2)) == {}
        assert set(store.write(topic, messages.slice(0, 50), stamp=ProducerSequence("job/1", 2, 2))) == {0, 1, 2}
    assert sorted(int(note.value) for note in end.receive(topic)) == sorted([*range(20_000), *range(50)])


def test_a_broker_that_stands_still_costs_no_message_and_adds_none(end):
    topic = end.topic(2)
    steps = [Messages.of([f"{step}a", f"{step}b"], ["a", "b"]) for step in range(3)]
    with end.store(timeout="1 s") as store:
        until(lambda: tries(lambda: store.write(topic, steps[0], stamp=ProducerSequence("job/1", 1, 1)) is not None))
        until(lambda: tries(lambda: store.write(topic, steps[1], stamp=ProducerSequence("job/1", 1, 2)) is not None))
        with end.broker.paused(), pytest.raises(BrokerDownError, match=r"Pulsar.* at .*127\.0\.0\.1"):
            store.write(topic, steps[2], stamp=ProducerSequence("job/1", 1, 3))
    with end.store() as store:
        store.write(topic, steps[2], stamp=ProducerSequence("job/1", 2, 3))
    assert sorted(note.value for note in end.receive(topic)) == [b"0a", b"0b", b"1a", b"1b", b"2a", b"2b"]


def test_a_copy_of_a_job_in_another_folder_writes_nothing(end, command, spawn, monkeypatch):
    monkeypatch.setattr(writing, "_BUSY_WAIT_S", 0.3)
    source, sink = end.topic(), end.topic(2)
    end.send_rows(source, [{"n": 1}])
    (command.folder / "job.sql").write_text(
        f"""
        CREATE TABLE a (n INT) WITH ({end.table_options(source)});
        CREATE TABLE b (n INT) WITH ({end.table_options(sink)});
        INSERT INTO b SELECT n FROM a;
        """
    )
    spawn("run", "job.sql", "--data", "first", "--follow")
    until(lambda: end.rows(sink))
    second = command("run", "job.sql", "--data", "second")
    assert second.status == 1
    assert "another copy of this job is writing" in second.err
    end.send_rows(source, [{"n": 2}])
    until(lambda: (2,) in end.rows(sink))
    assert sorted(end.rows(sink)) == [(1,), (2,)]


def test_an_older_run_in_the_same_process_is_fenced(end):
    topic = end.topic()
    with end.store() as store:
        store.write(topic, Messages.of(["new"]), stamp=ProducerSequence("job/1", 2, 1))
        with pytest.raises(FencedError):
            store.write(topic, Messages.of(["old"]), stamp=ProducerSequence("job/1", 1, 2))
        assert values(store, topic) == [b"new"]


def test_a_writer_that_has_ended_keeps_no_copy_out(end):
    topic = end.topic()
    with end.store() as first, end.store() as second:
        first.write(topic, Messages.of(["a"]), stamp=ProducerSequence("job/1", 1, 1))
        first.end_writer(topic, "job/1")
        second.write(topic, Messages.of(["b"]), stamp=ProducerSequence("job/1", 2, 2))
        assert values(second, topic) == [b"a", b"b"]


def test_a_slow_refusal_does_not_use_up_the_wait_for_an_earlier_producer_to_go(end, monkeypatch):
    topic, producer, clock_s = end.topic(), PulsarClient.producer, [0]
    with end.store() as first, end.store() as second:

        def slowly_refused(*asked):
            try:
                return producer(*asked)
            except _pulsar.ProducerBusy:
                clock_s[0] = 60
                first.end_writer(topic, "job/1")
                raise

        first.write(topic, Messages.of(["a"]), stamp=ProducerSequence("job/1", 1, 1))
        monkeypatch.setattr(PulsarClient, "producer", slowly_refused)
        monkeypatch.setattr(writing, "time", SimpleNamespace(monotonic=lambda: clock_s[0], sleep=time.sleep))
        second.write(topic, Messages.of(["b"]), stamp=ProducerSequence("job/1", 2, 2))
        assert values(second, topic) == [b"a", b"b"]


def new_namespace(end, **policies):
    namespace = f"public/n{secrets.token_hex(4)}"
    end.broker.admin("PUT", f"namespaces/{namespace}", {"replication_clusters": ["standalone"], **policies})
    return namespace


def test_a_token_with_the_rights_to_produce_and_consume_is_enough(end):
    namespace = new_namespace(end)
    end.broker.admin("POST", f"namespaces/{namespace}/permissions/worker", ["produce", "consume"])
    end.broker.admin("PUT", f"persistent/{namespace}/unpartitioned")
    with end.store(token=token("worker"), **{"pulsar.namespace": namespace}) as store:
        store.write("unpartitioned", Messages.of(["a"]), stamp=ProducerSequence("job/1", 1, 1))
        assert values(store, "unpartitioned") == [b"a"]
        first, reached = store.bounds("unpartitioned", 0)
        store.commit_offsets("g", "unpartitioned", {0: reached})
        assert store.committed_offsets("unpartitioned", 0) == {"g": reached}
        assert store.offset_for_time("unpartitioned", 0, 0) == first
        assert [topic.name for topic in store.topics()] == ["unpartitioned"]

    for wrong in ({}, {"token": token("stranger")}, {"token": token(key=b"another key" * 4)}):
        with end.store(**wrong, **{"pulsar.namespace": namespace}) as store:
            with pytest.raises(AccessError, match="'token'") as refusal:
                values(store, "unpartitioned")
            assert wrong.get("token", "?") not in str(refusal.value)


def test_tls_a_full_name_and_a_token_that_only_the_client_refuses(end):
    topic = f"persistent://{new_namespace(end)}/t"
    urls = dict(zip(("service-url", "admin-url"), end.broker.tls_urls, strict=True))
    with end.store(**urls, token=token(), **{"tls.ca-file": str(end.broker.ca_file)}) as store:
        store.create_topic(topic)
        store.write(topic, Messages.of(["a"]), stamp=ProducerSequence("job/1", 1, 1))
        assert values(store, topic) == [b"a"]
    with end.store(**urls) as store, pytest.raises(AccessError, match="certificate that is not trusted"):
        store.has_topic(topic)
    wrong = token(key=b"another key" * 4)  # The admin API takes it for no token, which public/default allows.
    topic = end.topic()
    with end.store(token=wrong, timeout="2 s") as store:  # A slow admin API may use up that time first.
        until(lambda: "wrong 'token'" in outage(lambda: store.write(topic, Messages.of(["a"]))))
    assert end.receive(topic) == []


def test_without_deduplication_a_job_is_refused_unless_it_may_repeat(end, command, monkeypatch):
    options = {"token": token(), "pulsar.namespace": new_namespace(end, deduplicationEnabled=False)}
    end.broker.admin("PUT", f"persistent/{options['pulsar.namespace']}/theirs")
    with end.store(**options) as store:
        store.create_topic("ours")
        monkeypatch.setattr("rsqldb_storage.brokers.pulsar.adapter._POLICY_WAIT_S", 0)
        assert store.write("ours", Messages.of(["a"]), stamp=ProducerSequence("job/1", 1, 1))
        with pytest.raises(SettingError, match="set-deduplication"):
            store.write("theirs", Messages.of(["a"]), stamp=ProducerSequence("job/1", 1, 1))
    with_no_rows = f"""
        CREATE TABLE a (n INT); CREATE TABLE b (n INT) WITH ({end.table_options("theirs", **options)});
        INSERT INTO b SELECT * FROM a;
    """
    assert "set-deduplication" in command.kept(with_no_rows).err
    with end.store(**options, **{"sink.delivery-guarantee": "at-least-once"}) as store:
        store.write("theirs", Messages.of(["b"]), stamp=ProducerSequence("job/1", 1, 1))
        assert values(store, "theirs") == [b"b"]


def test_a_group_keeps_its_messages_and_expiry_is_told_from_a_new_ledger(end):
    namespace = new_namespace(end, retention_policies={"retentionTimeInMinutes": 0, "retentionSizeInMB": 0})
    path = f"persistent/{namespace}/t"
    end.broker.admin("PUT", path)
    end.broker.admin("PUT", f"{path}/subscription/keeper")

    def write_in_a_new_ledger(value):
        end.broker.admin("PUT", f"{path}/unload")
        with end.store(**options) as other:
            other.write("t", Messages.of([value]))

    options = {"token": token(), "pulsar.namespace": namespace}
    with end.store(**options) as store:
        store.write("t", Messages.of(["a"]))
        reached = store.bounds("t", 0).next_offset
        store.commit_offsets("g", "t", {0: reached})
        end.broker.admin("DELETE", f"{path}/subscription/keeper")
        write_in_a_new_ledger("b")
        end.broker.admin("POST", f"{path}/trim")
        assert store.read("t", 0, reached).messages.values.to_list() == [b"b"]

        end.broker.admin("DELETE", f"{path}/truncate")
        write_in_a_new_ledger("c")
        with pytest.raises(ExpiredError) as expired:
            store.read("t", 0, reached)
        assert store.read("t", 0, expired.value.first_offset).messages.values.to_list()[-1] == b"c"
        store.commit_offsets("g", "t", {0: None})
        assert not {"g", "g.anchor"} & set(end.broker.admin("GET", f"{path}/subscriptions"))


def test_avro_passes_through_the_broker(end, command):
    source, sink = end.topic(), end.topic()
    end.send(source, [Note(b"\0\0\0\0\x07\x02\x54\x02\x04hi"), Note(b"\0\0\0\0\x07\x02")])
    outcome = command.run(
        f"""
        CREATE TABLE a (n INT, s STRING) WITH ({end.table_options(source, format="avro-confluent")});
        CREATE TABLE b (n INT, s STRING) WITH ({end.table_options(sink)});
        INSERT INTO b SELECT * FROM a;
        """
    )
    assert [json.loads(note.value) for note in end.receive(sink)] == [{"n": 42, "s": "hi"}], outcome.err


def test_offsets_rise_with_message_ids_and_refuse_what_they_cannot_hold():
    packed = offsets.of_ids([7, 7, 7, 12], [0, 0, 1, 0], [0, 9998, -1, -1]).tolist()
    assert packed == [7_0000000_0000, 7_0000000_9998, 7_0000001_0000, 12_0000000_0000]
    assert [offsets.distance(packed[0], each) for each in packed] == [0, 1, 1, 1]
    assert offsets.distance(offsets.of_entry(7, 30), offsets.of_entry(7, 10)) == -20
    with pytest.raises(StorageError, match="messages of a batch"):
        offsets.of_ids([7], [0], [10_000])
