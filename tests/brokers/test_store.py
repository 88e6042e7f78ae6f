"""What the layers above count on, of a store over any broker."""

import secrets
import time

import pytest

import rsqldb
from rsqldb_storage.brokers.store import BrokerStore
from rsqldb_storage.errors import BrokerDownError, FencedError, SettingError, UnknownTopicError
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.settings import TopicConfig
from tests.brokers.ends import Note


def everything(store, topic, **limits):
    """By shard, as a reader that keeps its own offsets gets it."""
    parts = []
    for shard, (offset, end_offset) in enumerate(store.shard_bounds(topic)):
        while offset < end_offset:
            messages, reached = store.read(topic, shard, offset, end_offset=end_offset, **limits)
            assert offset < reached <= end_offset
            assert len(messages) <= limits.get("max_messages", len(messages))
            parts.append(messages)
            offset = reached
    return Messages.concat(parts)


def tries(action):
    try:
        return action()
    except BrokerDownError:
        return False


def outage(action):
    """What it says of a broker that is down, if anything."""
    try:
        action()
    except BrokerDownError as fault:
        return str(fault)
    return ""


def test_reading_by_pages_by_time_and_by_key_and_waking(end):
    topic = end.topic()
    notes = [Note(b"%d" % number, b"k%d" % (number % 7)) for number in range(300)]
    end.send(topic, notes[:200])
    with end.store() as store, store.watch([topic]) as watch:
        while watch.wait(0.3):
            pass
        between_ms, later = time.time_ns() // 1_000_000, store.bounds(topic, 0).next_offset
        end.send(topic, notes[200:])
        assert watch.wait(30)

        values = [note.value for note in notes]
        assert everything(store, topic, max_messages=37).values.to_list() == values
        assert everything(store, topic, max_bytes=200).values.to_list() == values
        assert store.read(topic, 0, later, max_messages=1).messages.values.to_list() == [b"200"]
        by_time = store.offset_for_time(topic, 0, between_ms)
        assert store.read(topic, 0, by_time, max_messages=1).messages.values.to_list() == [b"200"]
        assert store.offset_for_time(topic, 0, between_ms + 10**9) == store.bounds(topic, 0).next_offset
        assert store.read_by_key(topic, 0, b"k0", max_messages=2).values.to_list() == [b"287", b"294"]


def test_a_stamped_write_lands_once_and_an_older_epoch_is_fenced(end):
    topic, writer = end.topic(3), secrets.token_hex(8)

    def step(number):
        return Messages.of([f"{number}-{at}" for at in range(20)], [f"key {at}" for at in range(20)])

    with end.store() as first, end.store() as second, end.store() as third:
        first.write(topic, step(1), stamp=ProducerSequence(writer, 1, 1))
        first.write(topic, step(2), stamp=ProducerSequence(writer, 1, 2))
        if not first.keeps_jobs:  # There, the first copy stays and a second is refused.
            first.close()
        for number in (1, 2, 4):
            second.write(topic, step(number), stamp=ProducerSequence(writer, 2, number))
        with pytest.raises(FencedError):
            (first if first.keeps_jobs else third).write(topic, step(3), stamp=ProducerSequence(writer, 1, 3))
        second.write(topic, step(5), stamp=ProducerSequence(writer, 2, 5))
    written = [value for number in (1, 2, 4, 5) for value in step(number).values.to_list()]
    assert sorted(note.value for note in end.receive(topic)) == sorted(written)


def test_the_databases_own_topics_keep_any_bytes_and_stay_apart_by_namespace(end):
    name, namespace = "sys.state.a job: with / any + name", secrets.token_hex(4)
    values, keys = [b"\0\n\xff" * 170_000, b"", None], [b"\xff\0 a", b"b", b"\xff\0 a"]
    with end.store(namespace=namespace) as store, end.store(namespace=f"other{namespace}") as other:
        made = store.create_topic(name, TopicConfig(compact=True))
        offsets = store.write(name, Messages.of(values, keys), stamp=ProducerSequence("w", 1, 1))
        store.write(name, Messages.of([]), shard=0, stamp=ProducerSequence("w", 2, 2))
        found = everything(store, name)
        assert (found.values.to_list(), found.keys.to_list()) == (values, keys)
        assert found.offsets[0] == offsets[0].start
        assert store.last_stamp(name, 0, "w") == ProducerSequence("w", 2, 2)
        assert not other.has_topic(name)
        assert not any("sys" in topic.name for topic in store.topics())

        store.drop_topic(name)
        assert store.create_topic(name).id != made.id
        assert store.last_stamp(name, 0, "w") is None
        assert not len(everything(store, name))


def test_a_missing_topic_and_an_oversized_message_are_named(end):
    topic = end.topic()
    with end.store() as store:
        with pytest.raises(UnknownTopicError, match=f"{end.broker.address} has no topic '{topic}x'"):
            store.bounds(f"{topic}x", 0)
        assert not store.has_topic(f"{topic}x")
        limit_bytes = store.topic(topic).config.max_message_bytes
        with pytest.raises(SettingError, match=f"takes at most {limit_bytes}"):
            store.write(topic, Messages.of([b"x" * (limit_bytes + 1)]))
        store.write(topic, Messages.of([b"x" * (limit_bytes - 1)]))
        assert everything(store, topic).values.lengths().tolist() == [limit_bytes - 1]


def test_delayed_and_half_messages_wait_in_the_folder_and_reach_the_broker_after_a_restart(end, tmp_path):
    topic = end.topic()
    with BrokerStore(end.target, tmp_path) as store:
        store.pending.delay(topic, Messages.of([b"delayed"]), store.clock() + 3_600_000)
        transaction = store.pending.prepare(topic, Messages.of([b"half"]), "producer")
        assert not len(everything(store, topic))
    with BrokerStore(end.target, tmp_path) as store, store.watch([topic]) as watch:
        assert isinstance(store, DatabaseStore)
        store.pending.commit(transaction)
        store.pending.delay(topic, Messages.of([b"due"]), 0)
        while len(found := everything(store, topic)) < 2:
            assert watch.wait(30)
        assert found.values.to_list() == [b"half", b"due"]


def test_watermarks_and_upserts_pass_through_a_database_on_the_broker(end, tmp_path):
    if not end.target.kind.keeps_jobs:
        pytest.skip("it cannot hold a database")
    (config := tmp_path / "rsqldb.toml").write_text(end.config())
    source, copy, counts = end.topic(2), end.topic(2), end.topic()
    script = f"""
        CREATE TABLE {source} (ts BIGINT, WATERMARK FOR ts AS ts);
        CREATE TABLE {copy} AS SELECT ts FROM {source};
        CREATE MATERIALIZED VIEW minutes AS SELECT COUNT(*) AS n FROM {copy} GROUP BY TUMBLE(ts, INTERVAL '1' MINUTE);
        CREATE TABLE {counts} (n BIGINT); INSERT INTO {counts} SELECT SUM(n) FROM minutes"""
    end.send_rows(source, [{"ts": second * 1000} for second in range(130)], shards=2)
    with rsqldb.connect(config=config) as db:
        db.execute(script)
        assert [tuple(row) for row in db.query(f"SELECT n FROM {counts}")] == [(120,)]
    end.send_rows(source, [{"ts": ms} for ms in (0, 1, 190_000, 190_001)], shards=2)
    with rsqldb.connect(config=config) as db:
        db.execute(script)
        assert [tuple(row) for row in db.query(f"SELECT n FROM {counts}")] == [(130,)]
        assert len(db.query("SELECT * FROM sys.rejects")) == 2


def test_a_changed_job_and_a_replaced_view_are_right_on_the_broker(end, tmp_path):
    if not end.target.kind.keeps_jobs:
        pytest.skip("it cannot hold a database")
    (config := tmp_path / "rsqldb.toml").write_text(end.config())
    source, sink = end.topic(), end.topic(2)
    script = f"""
        SET 'pipeline.on-change' = 'keep';
        CREATE TABLE {source} (k INT); CREATE TABLE {sink} (k INT PRIMARY KEY, n BIGINT);
        INSERT INTO {sink} SELECT k, COUNT(*) FROM {source} GROUP BY k HAVING COUNT(*) {{0}};
        CREATE MATERIALIZED VIEW kept AS SELECT k FROM {source} WHERE k {{0}}"""
    end.send_rows(source, [{"k": k} for k in (1, 2, 2, 3, 3, 3)])
    with rsqldb.connect(config=config) as db:
        for test, keys in (("> 1", [2, 3]), ("< 3", [1, 2])):
            db.execute(script.format(test))
            for table in (sink, "kept"):
                assert [k for (k,) in db.query(f"SELECT DISTINCT k FROM {table} ORDER BY k")] == keys
