"""Writes that an event loop may make: they wait for no flush and for no other thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rsqldb_storage.engines.commitlog import log_state
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import StoreConfig, TopicConfig
from rsqldb_storage.store import Store

CONFIG = StoreConfig(flush="async", engines={"commitlog": {"segment_bytes": 4096}})


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path, CONFIG, background=False) as store:
        store.create_topic("t", TopicConfig(shards=2))
        yield store


def write_at_once(store, topic="t", shard=0):
    return store.without_waiting(topic, shard, 300, lambda: store.write(topic, Messages.of([bytes(100)]), shard=shard))


@pytest.mark.parametrize(
    ("config", "shard", "is_made"),
    [
        (TopicConfig(), None, True),
        (TopicConfig(storage_type="memory", shards=2), 1, True),
        (TopicConfig(shards=2), None, False),
        (TopicConfig(shards=2), 2, False),
        (TopicConfig(flush="sync"), 0, False),
        (TopicConfig(storage_type="rocksdb"), 0, False),
    ],
)
def test_which_writes_are_made(store, config, shard, is_made):
    store.create_topic("other", config)
    assert write_at_once(store, "other", shard) == is_made
    assert sum(bounds.next_offset for bounds in store.shard_bounds("other")) == is_made
    assert not write_at_once(store, "missing")


@pytest.mark.parametrize("number", range(3))
def test_none_is_made_while_another_thread_has_the_topic_the_shard_or_the_log(store, number):
    handle = store._registry.handle("t")
    locks = (handle.lock, *store.role.adapter.append_locks(handle.topic.shard_name(0)))
    with ThreadPoolExecutor(1) as pool, locks[number]:
        assert not pool.submit(write_at_once, store).result()
        assert write_at_once(store)  # The refusal has left no lock held.


def test_none_begins_a_segment_or_a_checkpoint(store, monkeypatch):
    monkeypatch.setattr(log_state, "_CHECKPOINT_ENTRIES", 40)
    segments, made = store.role.log.segments, 0
    for _ in range(100):
        flushed = segments.flushed
        if write_at_once(store):
            made += 1
            assert segments.flushed == flushed
        else:
            store.write("t", Messages.of([bytes(100)]), shard=0)
    assert 80 < made < 100
    assert len(segments.starts) > 2
    assert store.role.log.log_state.checkpoint_position > 0
    assert store.bounds("t", 0).next_offset == 100
