"""A topic of several shards: where keys go, and the order of writing across its shards."""

from random import Random

import pytest
from kafka.partitioner.default import murmur2

from rsqldb_storage.format import metadata
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.settings import DAY_MS, TopicConfig
from rsqldb_storage.store import Store


def read(store, topic="t"):
    return [store.read(topic, shard, 0).messages for shard in range(store.topic(topic).config.shards)]


def in_write_order(store):
    messages = Messages.concat(read(store))
    assert len(set(messages.sequences[messages.sequences > 0])) == (messages.sequences > 0).sum()
    return messages.take(messages.sequences.argsort(kind="stable")).values.to_list()


def shards_by_key(store):
    return {key: shard for shard, messages in enumerate(read(store)) for key in messages.keys.to_list()}


def test_a_new_topic_puts_a_key_where_a_kafka_client_does():
    random = Random(0)
    keys = [random.randbytes(random.randrange(40)) for _ in range(500)]
    with Store() as store:
        store.create_topic("t", TopicConfig(shards=7))
        store.write("t", Messages.of(keys, keys))
        assert shards_by_key(store) == {key: (murmur2(key) & 0x7FFFFFFF) % 7 for key in keys}


def test_a_topic_that_was_stored_without_a_partitioner_keeps_the_polynomial_hash(tmp_path):
    with Store(tmp_path) as store:
        store.create_topic("t", TopicConfig(shards=4))
    listed = metadata.unpack((path := tmp_path / "store" / "topics").read_bytes(), path)
    del listed["topics"][0]["partitioner"]
    path.write_bytes(metadata.pack(listed))
    with Store(tmp_path) as store:
        store.alter_topic("t", shards=5)
    keys = [b"%d" % number for number in range(100)]
    with Store(tmp_path) as store:
        store.write("t", Messages.of(keys, keys))
        assert shards_by_key(store) == dict(zip(keys, Values.from_list(keys).hashes() % 5, strict=True))


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_the_order_outlasts_growth_a_clock_set_back_compaction_and_migration(tmp_path, compression):
    random, written = Random(1), []

    def write(store, count, shard=None):
        values = [b"%d" % number for number in range(len(written), len(written) + count)]
        store.write("t", Messages.of(values, values), shard=shard, flush=False)
        written.extend(values)

    with Store(tmp_path, background=False) as store:
        store.create_topic("t", TopicConfig(compression=compression))
        write(store, 3)
        store.alter_topic("t", shards=3)
        store.alter_topic("t", compact=True)
    for now_ms in (9000, 5000, 5000):
        with Store(tmp_path, clock=lambda now_ms=now_ms: now_ms, background=False) as store:
            for count in (1, 2, 700, 1, 30):
                write(store, count, random.choice([None, 0, 1, 2]))
            assert in_write_order(store) == written
            store.clean()
    with Store(tmp_path, background=False) as store:
        store.alter_topic("t", storage_type="rocksdb", strategy="migrate")
        assert in_write_order(store) == written


@pytest.mark.parametrize(
    ("row_key", "row_shard", "is_row_older", "deletes_left"),
    [
        ("k", 0, True, 0),
        ("k", 1, True, 1),
        ("k", 1, False, 0),
        ("other", 1, True, 0),
        (None, 0, True, 1),
        (None, 1, True, 1),
    ],
)
def test_an_old_delete_stays_while_a_row_that_it_may_delete_does(row_key, row_shard, is_row_older, deletes_left):
    now_ms = 1
    with Store(clock=lambda: now_ms, background=False) as store:
        store.create_topic("t", TopicConfig(shards=2, compact=True))
        writes = [(Messages.of(["row"], [row_key]), row_shard), (Messages.of([None], ["k"]), 0)]
        for messages, shard in writes if is_row_older else reversed(writes):
            store.write("t", messages, shard=shard)
        now_ms += 2 * DAY_MS
        store.clean()
        assert Messages.concat(read(store)).values.to_list().count(None) == deletes_left
