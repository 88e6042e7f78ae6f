"""What is Kafka's own: transactions, its clients' ways, Flink's options, SASL and TLS."""

import itertools
import json
import random
import secrets
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from confluent_kafka import KafkaError, Producer, TopicPartition

from rsqldb_engine.runtime.log.step_log import StepLog
from rsqldb_storage.brokers.kafka.admin import KafkaAdmin
from rsqldb_storage.brokers.kafka.groups import GroupOffsets
from rsqldb_storage.brokers.kafka.writer import TransactionalWriter
from rsqldb_storage.errors import BrokerDownError, FencedError
from rsqldb_storage.messages import Messages, ProducerSequence
from tests.brokers.ends import Note
from tests.brokers.kafka_end import OfficialEnd
from tests.brokers.test_store import everything, tries
from tests.server.serving import served, until
from tools.brokers import java
from tools.brokers.broker import PASSWORD, USER


@pytest.fixture
def end(kafka):
    return OfficialEnd(kafka)


def test_a_key_goes_where_the_java_client_puts_it(end, tmp_path):
    rng = random.Random(0)
    keys = ["".join(rng.choices("abcXYZ019é€", k=size)).encode() for size in [*range(40), 1001] for _ in range(5)]
    theirs, ours = end.topic(7), end.topic(7)
    (tmp_path / "Send.java").write_text(
        """
        import java.util.*;
        import org.apache.kafka.clients.producer.*;
        import org.apache.kafka.common.serialization.ByteArraySerializer;

        public class Send {
            public static void main(String[] given) {
                var bytes = new ByteArraySerializer();
                var settings = Map.<String, Object>of("bootstrap.servers", given[0]);
                try (var producer = new KafkaProducer<>(settings, bytes, bytes)) {
                    for (String key : given[2].split(",", -1))
                        producer.send(new ProducerRecord<>(given[1], HexFormat.of().parseHex(key), new byte[1]));
                }
            }
        }
        """
    )
    java.run(
        "kafka", "Send", end.broker.address, theirs, ",".join(map(bytes.hex, keys)), sources=[tmp_path / "Send.java"]
    )
    with end.store() as store:
        store.write(ours, Messages.of([b"\0"] * len(keys), keys))
        assert everything(store, theirs).keys.to_list() == [note.key for note in end.receive(ours)]
        assert store.shard_bounds(theirs) == store.shard_bounds(ours)


def test_only_committed_messages_are_read_in_any_compression(end):
    topic, codecs = end.topic(), ["gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        end.send(topic, [Note(codec.encode() * 100)], compression=codec)
    producer = Producer(end.settings(transactional_id=topic))
    producer.list_topics(topic, 60)
    producer.init_transactions(60)
    with end.store() as store:
        expected = [codec.encode() * 100 for codec in codecs]
        for value, commits, reached in ((b"no", False, 6), (b"yes", True, 8), (b"never", False, 10)):
            producer.begin_transaction()
            producer.produce(topic, value)
            producer.flush(60)
            assert everything(store, topic).values.to_list() == expected
            (producer.commit_transaction if commits else producer.abort_transaction)(60)
            expected += [value] * commits
            until(lambda reached=reached: store.bounds(topic, 0).next_offset == reached)
        assert everything(store, topic, max_messages=1).values.to_list() == expected
        assert store.read(topic, 0, 8)[1] == 10


def test_odd_headers_do_not_stop_a_reader(end):
    topic = end.topic()
    producer = Producer(end.settings())
    producer.produce(topic, b"1", headers=[("a", b"\xff"), ("b", None), ("c", b"1"), ("c", b"2")])
    assert not producer.flush(60)
    sent = subprocess.run([b"kcat", "-b", end.broker.address, "-Pt", topic, "-H", b"\xff=v"], input=b"2", timeout=60)
    assert sent.returncode == 0
    with end.store() as store:
        assert everything(store, topic).headers.to_list() == ['{"a":"\ufffd","b":null,"c":"2"}'.encode(), None]


def test_a_write_that_a_slow_broker_leaves_in_doubt_lands_once(end):
    topic = end.topic(2)
    step = Messages.of(["a", "b", "c", "d"], ["1", "2", "3", "4"])
    with end.store(timeout="1 s") as hasty, end.store() as patient:
        patient.topic(topic)
        until(lambda: tries(lambda: hasty.write(topic, step, stamp=ProducerSequence("w", 1, 1)) is not None))
        with end.broker.paused(), pytest.raises(BrokerDownError, match="has not answered for 1 s"):
            hasty.write(topic, step, stamp=ProducerSequence("w", 1, 2))
        until(lambda: tries(lambda: hasty.write(topic, step, stamp=ProducerSequence("w", 1, 2)) is not None))
    assert sorted(note.value for note in end.receive(topic)) == [b"a", b"a", b"b", b"b", b"c", b"c", b"d", b"d"]


def test_a_broker_that_falls_silent_within_a_transaction_is_given_up_in_time(end, monkeypatch):
    topic, stamp, send = end.topic(), ProducerSequence("w", 1, 1), TransactionalWriter._send
    with end.store(timeout="1 s") as store, ThreadPoolExecutor() as pool:
        with ExitStack() as stack, monkeypatch.context() as patch:
            pauses = []

            def send_and_pause(*given, **named):
                written = send(*given, **named)
                pauses.append(stack.enter_context(end.broker.paused()))
                return written

            patch.setattr(TransactionalWriter, "_send", send_and_pause)
            while not pauses:
                fault = pool.submit(store.write, topic, Messages.of(["a"]), stamp=stamp).exception(30)
                assert isinstance(fault, BrokerDownError)
        until(lambda: tries(lambda: store.write(topic, Messages.of(["a"]), stamp=stamp) is not None))
    assert [note.value for note in end.receive(topic)] == [b"a"]


def test_a_run_that_is_fenced_gives_way_to_a_later_one_that_has_yet_to_write(end, monkeypatch):
    topic, begin, begun = end.topic(), TransactionalWriter._begin, []
    monkeypatch.setattr("rsqldb_storage.brokers.kafka.writer._GIVE_WAY_S", 60)
    with end.store() as earlier, end.store() as later, ThreadPoolExecutor() as pool:
        earlier.write(topic, Messages.of(["a"]), stamp=ProducerSequence("w", 1, 1))
        later.last_stamp(topic, 0, "w")
        monkeypatch.setattr(TransactionalWriter, "_begin", lambda *given: begun.append(begin(*given)))
        stale = pool.submit(earlier.write, topic, Messages.of(["stale"]), stamp=ProducerSequence("w", 1, 2))
        until(lambda: earlier._broker._writers[topic, "w"]._producer is None or stale.done())
        later.write(topic, Messages.of(["b"]), stamp=ProducerSequence("w", 2, 2))
        assert isinstance(stale.exception(60), FencedError)
    assert not begun
    assert [note.value for note in end.receive(topic)] == [b"a", b"b"]


def test_but_it_goes_on_if_an_earlier_one_has_fenced_it(end):
    topic = end.topic()
    with end.store() as earlier, end.store(timeout="1 s") as later:
        until(
            lambda: tries(lambda: later.write(topic, Messages.of(["a"]), stamp=ProducerSequence("w", 2, 1)) is not None)
        )
        with pytest.raises(FencedError):
            earlier.write(topic, Messages.of(["stale"]), stamp=ProducerSequence("w", 1, 2))
        until(
            lambda: tries(lambda: later.write(topic, Messages.of(["b"]), stamp=ProducerSequence("w", 2, 2)) is not None)
        )
    assert [note.value for note in end.receive(topic)] == [b"a", b"b"]


def test_a_commit_that_is_slow_to_reach_its_partition_is_waited_for(end, monkeypatch):
    topic, ask, late = end.topic(), KafkaAdmin.firsts_and_ends, [[[0], [0]]] * 3
    monkeypatch.setattr("rsqldb_storage.brokers.kafka.broker._MARKERS_S", 0)
    with end.store() as store:
        store.write(topic, Messages.of(["a"]), stamp=ProducerSequence("w", 1, 1))
        monkeypatch.setattr(KafkaAdmin, "firsts_and_ends", lambda *given: late.pop() if late else ask(*given))
        assert store.bounds(topic, 0) == (0, 2)


def test_a_coordinator_that_is_still_loading_is_asked_again(end, monkeypatch):
    topic, checked, is_loading = end.topic(), GroupOffsets._checked, itertools.cycle([True, False])

    def loading_at_first(offsets, doing, places):
        if next(is_loading):
            raise offsets._clients.explain(KafkaError(KafkaError.COORDINATOR_LOAD_IN_PROGRESS), doing)
        return checked(offsets, doing, places)

    monkeypatch.setattr(GroupOffsets, "_checked", loading_at_first)
    with end.store() as store:
        store.commit_offsets(topic, topic, {0: 0})
        assert store.group_offsets(topic, topic) == {0: 0}


def test_epochs_go_on_rising_once_kafka_has_forgotten_a_resting_job(end):
    def groups():
        return {group.group_id for group in end.admin.list_consumer_groups().result(60).valid}

    before, job = groups(), secrets.token_hex(4)
    with end.store() as store:
        epochs = [StepLog(store, job).epoch for _ in range(3)]
    [writer] = groups() - before
    end.admin.delete_consumer_groups([writer])[writer].result(60)
    with end.store() as store:
        assert StepLog(store, job).epoch > max(epochs)


def test_groups_are_listed_and_deleted_in_a_process_that_may_abort(end):
    topic, group = end.topic(), secrets.token_hex(4)
    with end.store() as store:
        store.commit_offsets(group, topic, {0: 0})
        assert store.committed_offsets(topic, 0) == {group: 0}
        apart = store._broker._group_admin
        apart._process.send_signal(signal.SIGKILL)
        until(lambda: tries(lambda: store.commit_offsets(group, topic, {0: None}) is None))
        assert store.committed_offsets(topic, 0) == {}
        process = apart._process
    assert process.poll() is not None


def test_flinks_tables_run_as_they_are(end, command):
    source, sink = end.topic(), end.topic()
    end.send(source, [Note(b'{"n":1}', b'{"k":"a"}'), Note(b'{"n":2}', b'{"k":"b"}'), Note(None, b'{"k":"a"}')])
    options = f"""
        'connector' = 'upsert-kafka', 'properties.bootstrap.servers' = '{end.broker.address}',
        'timeout' = '30 s', 'properties.group.id' = 'g', 'key.format' = 'json', 'value.format' = 'json',
        'value.json.ignore-parse-errors' = 'true', 'value.json.fail-on-missing-field' = 'false',
        'key.json.fail-on-missing-field' = 'false', 'properties.partition.discovery.interval.ms' = '10000'"""
    outcome = command.run(
        f"""
        SET 'batch.max-rows' = '1';
        CREATE TABLE a (k STRING, n INT, PRIMARY KEY (k) NOT ENFORCED)
        WITH ('topic' = '{source}', {options}, 'value.fields-include' = 'EXCEPT_KEY');
        CREATE TABLE b (k STRING, n INT, PRIMARY KEY (k) NOT ENFORCED)
        WITH ('topic' = '{sink}', {options}, 'sink.delivery-guarantee' = 'exactly-once', 'properties.acks' = 'all');
        INSERT INTO b SELECT * FROM a;
        INSERT INTO a VALUES ('c', 3);
        """
    )
    assert outcome.status == 0, outcome.err
    assert [note[:2] for note in end.receive(sink)] == [
        (b'{"k":"a","n":1}', b'{"k":"a"}'),
        (b'{"k":"b","n":2}', b'{"k":"b"}'),
        (None, b'{"k":"a"}'),
    ]
    assert end.receive(source)[-1][:2] == (b'{"n":3}', b'{"k":"c"}')


def test_sasl_over_tls_with_a_secret_from_the_environment(end, command, monkeypatch):
    topic = end.topic()

    def run(password, ca_file=end.broker.ca_file):
        monkeypatch.setenv("KAFKA_PASSWORD", password)
        trust = f"'properties.ssl.truststore.location' = '{ca_file}'," if ca_file else ""
        script = f"""
            CREATE TABLE a (n INT) WITH (
                'connector' = 'kafka', 'topic' = '{topic}', 'timeout' = '30 s', {trust}
                'properties.bootstrap.servers' = '{end.broker.secure_address}',
                'properties.security.protocol' = 'SASL_SSL', 'properties.sasl.mechanism' = 'PLAIN',
                'properties.sasl.jaas.config' =
                    'PlainLoginModule required username="{USER}" password="${{env:KAFKA_PASSWORD}}";'
            );
            INSERT INTO a VALUES (1);
            SELECT * FROM a;"""
        return command.run(script, "--format", "jsonl")

    assert run(PASSWORD).rows == [(1,)]
    refused = run("not-the-one")
    assert "refused the login" in refused.err
    assert "not-the-one" not in refused.err
    assert "certificate verify failed" in run(PASSWORD, None).err


def test_expired_offsets_and_oversized_rows_are_named(end, command):
    source, sink = end.topic(), f"t_{secrets.token_hex(4)}"
    end.create(sink, 1, **{"max.message.bytes": "2000"})
    script = f"""
        CREATE TABLE a (n INT) WITH ({end.table_options(source)});
        CREATE TABLE b (text STRING) WITH ({end.table_options(sink, namespace=sink)});
        INSERT INTO b SELECT REPEAT('x', n) FROM a;
    """
    end.send_rows(source, [{"n": n} for n in (1700, 3000, 1700, 1700)])
    assert "larger than the 1744 bytes" in command.kept(script).err
    end.send_rows(source, [{"n": n} for n in (4, 5, 6)])
    next(iter(end.admin.delete_records([TopicPartition(source, 0, 6)]).values())).result(60)
    assert f"offsets 4 to 5 of topic '{source}', shard 0, have expired" in command.kept(script).err
    assert command.kept(script, "--set", "on-expired=skip").status == 0
    assert [len(text) for (text,) in end.rows(sink)] == [1700, 1700, 1700, 6]


def test_a_server_and_the_commands_work_on_the_brokers_topics(end, command, tmp_path, monkeypatch):
    topic = f"t_{secrets.token_hex(4)}"
    with served(tmp_path, end.config()) as api:
        api.submit(f"CREATE TOPIC {topic} WITH (shards = 2, 'retention.time' = '1 h'); CREATE TABLE {topic} (n INT)")
        api.submit(f"ALTER TOPIC {topic} SET (shards = 3, 'retention.time' = '2 h')")
        api.produce(topic, {"n": 1})
        api.submit(f"CREATE MATERIALIZED VIEW total AS SELECT SUM(n) AS s FROM {topic}")
        end.send_rows(topic, [{"n": 2}])
        until(lambda: api.query("SELECT * FROM total") == [(3,)])
        listed = api.query(f"SELECT storage_type, shards, retention_ms FROM sys.topics WHERE topic = '{topic}'")
        assert listed == [("kafka", 3, 7_200_000)]
        assert api.get("/jobs")[0]["status"] == "running"

    (tmp_path / "broker.toml").write_text(end.config())
    assert sorted(command("consume", topic, "--config", "broker.toml").rows) == [(1,), (2,)]
    monkeypatch.setenv("RSQLDB_BROKER", end.url)
    assert command("produce", topic, "--data", "e", stdin=json.dumps({"n": 4})).status == 0
    assert sorted(command("consume", topic, "--data", "e").rows) == sorted(end.rows(topic)) == [(1,), (2,), (4,)]
