"""With no setting changed, the store neither loses nor leaks data."""

import os
import random

import pytest

from rsqldb_storage.errors import SettingError, UnavailableError
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import StoreConfig, TopicConfig
from rsqldb_storage.store import Store
from tests.storage.reading import values
from tests.storage.simulated_disk import Crash, SimulatedDisk


def opened(disk, clock):
    return Store("/data", disk=disk, clock=clock, background=False)


def test_a_new_data_folder_is_its_owners_alone_and_an_existing_one_keeps_its_mode(tmp_path):
    umask = os.umask(0o022)
    try:
        (tmp_path / "old").mkdir()
        for name in ("parent/new", "old"):
            Store(tmp_path / name).close()
    finally:
        os.umask(umask)
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("parent", "parent/new", "old", "old/store")]
    assert modes == [0o755, 0o700, 0o755, 0o700]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "count",
    [
        lambda store: store.bounds("t", 0).next_offset,
        lambda store: store.shard_bounds("t")[0].next_offset,
        lambda store: len(store.read("t", 0, 0).messages),
        lambda store: len(store.read_by_key("t", 0, b"k")),
    ],
)
def test_a_power_cut_takes_back_nothing_that_a_reader_has_seen(clock, seed, count):
    disk = SimulatedDisk(seed)
    store = opened(disk, clock)
    store.create_topic("t")
    store.write("t", Messages.of(["a"], ["k"]), flush=False)  # As a group commit does, which flushes a moment later.
    assert count(store) == 1
    assert values(opened(disk.restart(power_cut=True), clock), "t") == [b"a"]


def test_a_reader_flushes_neither_what_is_flushed_nor_an_asynchronous_topic(clock):
    disk = SimulatedDisk()
    store = opened(disk, clock)
    store.create_topic("sync")
    store.create_topic("async", TopicConfig(flush="async"))
    for topic in ("sync", "async"):
        store.write(topic, Messages.of(["a"]))
    syncs = disk.syncs
    assert values(store, "sync") == values(store, "async") == [b"a"]
    assert disk.syncs == syncs


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("dropped_share", [0.05, 0.5, 0.9])
def test_dropping_a_topic_on_a_full_disk_gives_its_room_back(clock, dropped_share, restart):
    disk, rng, kept = SimulatedDisk(capacity_bytes=32 << 20), random.Random(1), []
    store = opened(disk, clock)
    for name in ("kept", "dropped"):
        store.create_topic(name)
    store.create_topic("sys.catalog", TopicConfig(compact=True))
    with pytest.raises(UnavailableError, match="writes are refused"):
        while True:
            name, value = "dropped" if rng.random() < dropped_share else "kept", rng.randbytes(20_000)
            store.write(name, Messages.of([value]))
            kept += [value] * (name == "kept")
    store.tick()
    if restart:
        store = opened(disk := disk.restart(power_cut=False), clock)
    store.write("sys.catalog", Messages.of([None], ["a table"]))
    size_bytes, free_bytes = store.size_bytes("dropped", 0), disk.usage(None)[1]
    store.drop_topic("dropped")
    assert disk.usage(None)[1] - free_bytes > 0.8 * size_bytes
    store.write("kept", Messages.of([b"x" * 200_000]))
    assert values(store, "kept") == [*kept, b"x" * 200_000]
    assert store.verify() == []


def test_one_large_write_cannot_take_the_room_that_clean_up_needs(clock):
    store = opened(SimulatedDisk(capacity_bytes=1_000_000), clock)
    store.create_topic("t")
    with pytest.raises(UnavailableError, match="writes are refused"):
        store.write("t", Messages.of([b"x" * 990_000]))
    assert store.has_room()


def test_a_delayed_message_whose_topic_is_gone_is_a_dead_letter_once_whenever_the_process_dies(clock):
    for changes in range(100):
        disk = SimulatedDisk(changes)
        store = opened(disk, clock)
        store.create_topic("t", TopicConfig(shards=3))
        store.pending.delay("t", Messages.of(["late"]), clock() + 1000, shard=2)
        store.drop_topic("t")
        clock.now_ms += 1000
        disk.crash_after(changes)
        try:
            store.pending.deliver()
        except Crash:
            store = opened(disk.restart(power_cut=True), clock)
            assert values(store, "t.dead-letter") == [b"late"]
        else:
            assert values(store, "t.dead-letter") == [b"late"]
            return
    pytest.fail("the delivery never ended")


def test_a_redis_that_would_evict_messages_is_refused(servers, open_store):
    import redis

    settings = servers("redis").settings
    config = StoreConfig(storage_type="redis", engines={"redis": settings})
    with redis.Redis.from_url(settings["url"]) as client:
        before = client.config_get("maxmemory") | client.config_get("maxmemory-policy")
        try:
            client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
            with pytest.raises(SettingError, match="allkeys-lru; set `maxmemory-policy noeviction`"):
                open_store(config).create_topic("t")
            client.config_set("maxmemory-policy", "volatile-lru")
            assert open_store(config).create_topic("t").engine == "redis"
        finally:
            client.config_set(*(word for pair in before.items() for word in pair))


def test_s3_takes_its_region_from_the_environment_but_a_named_endpoint_comes_first(servers, open_store, monkeypatch):
    settings = servers("s3").settings
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{settings['endpoint']}/elsewhere")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    for more, region in (({}, "eu-west-1"), ({"region": "us-east-1"}, "us-east-1")):
        store = open_store(StoreConfig(storage_type="s3", engines={"s3": settings | more}))
        store.create_topic(region)
        store.write(region, Messages.of(["a"]))
        assert values(store, region) == [b"a"]
        assert store.role.registry.adapter("s3").shelf._client.config["region"] == region
