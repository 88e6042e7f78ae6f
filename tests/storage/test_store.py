"""What the store adds above any engine: topics, routing, flush policies, clean-up, migration and settings."""

import sys
import threading
from dataclasses import replace

import pytest

from rsqldb_storage import lookup
from rsqldb_storage.errors import (
    ExpiredError,
    SettingError,
    StorageError,
    TopicExistsError,
    UnavailableError,
    UnknownTopicError,
)
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import DAY_MS, StoreConfig, TopicConfig
from rsqldb_storage.store import Store
from tests.storage.reading import read_all, values
from tests.storage.simulated_disk import SimulatedDisk, SimulatedFile


def simulated(clock, disk=None, **settings):
    disk = disk or SimulatedDisk()
    return disk, Store("/data", StoreConfig(**settings), disk=disk, clock=clock, background=False)


def test_topics_are_created_listed_and_dropped(open_store):
    store = open_store()
    first = store.create_topic("orders")
    store.create_topic("sys.rejects")
    assert [topic.name for topic in store.topics()] == ["orders"]
    assert open_store().create_topic("orders", exist_ok=True) == first
    store = open_store()
    with pytest.raises(TopicExistsError):
        store.create_topic("orders")
    with pytest.raises(UnknownTopicError, match="did you mean 'orders'"):
        store.write("ordres", Messages.of("x"))
    store.write("orders", Messages.of("x"))
    store.drop_topic("orders")
    assert store.create_topic("orders").id != first.id
    assert store.bounds("orders", 0) == (0, 0)


def test_a_memory_topic_in_a_folder_comes_back_empty_and_as_another(open_store):
    before = open_store().create_topic("t", TopicConfig(shards=2, storage_type="memory"))
    store = open_store()
    assert (store.topic("t").config, store.bounds("t", 1)) == (before.config, (0, 0))
    assert store.topic("t").id != before.id


def test_a_key_keeps_to_one_shard_in_order(open_store):
    store = open_store()
    store.create_topic("t", TopicConfig(shards=4))
    for start in (0, 500):
        numbers = range(start, start + 500)
        store.write("t", Messages.of(map(str, numbers), [f"key {number % 50}" for number in numbers]))
    shards = [read_all(store, "t", shard) for shard in range(4)]
    assert all(shards) and sum(len({key for _, key, _ in shard}) for shard in shards) == 50
    assert all(shard == sorted(shard, key=lambda row: int(row[2])) for shard in shards)
    assert [list(store.write("t", Messages.of("xy"), stamp=ProducerSequence("w", 1, n))) for n in (5, 6, 5)] == [
        [1],
        [2],
        [],
    ]


@pytest.mark.parametrize(
    ("of_store", "of_topic", "of_write", "flushes"),
    [("sync", None, None, 1), ("async", None, None, 0), ("async", "sync", None, 1), ("sync", "async", None, 0),
     ("async", "async", True, 1), ("sync", "sync", False, 0)],
)  # fmt: skip
def test_the_nearest_flush_policy_counts(clock, of_store, of_topic, of_write, flushes):
    disk, store = simulated(clock, flush=of_store)
    store.create_topic("t", TopicConfig(flush=of_topic))
    before = disk.syncs
    store.write("t", Messages.of("x"), flush=of_write)
    assert disk.syncs - before == flushes


def test_asynchronous_writes_are_flushed_in_the_background(monkeypatch):
    flushed = threading.Event()
    with Store("/data", StoreConfig(flush="async", flush_interval_ms=1), disk=SimulatedDisk()) as store:
        store.create_topic("t")
        monkeypatch.setattr(SimulatedFile, "sync", lambda file: flushed.set())
        store.write("t", Messages.of("x"))
        assert flushed.wait(30)


def test_writing_after_a_topic_flushes_only_another_engine(clock):
    disk, store = simulated(clock, flush="async")
    for name, engine in [("input", None), ("near", None), ("far", "memory")]:
        store.create_topic(name, TopicConfig(storage_type=engine))
    store.write("input", Messages.of("x"))
    for topic, flushes in [("near", 0), ("far", 1)]:
        before = disk.syncs
        store.write(topic, Messages.of("y"), after=["input"])
        assert disk.syncs - before == flushes


def test_a_short_lived_process_does_not_see_what_has_expired(open_store, clock):
    store = open_store()
    store.create_topic("t", TopicConfig(retention_ms=1000))
    store.write("t", Messages.of("x"))
    clock.now_ms += 1001
    assert open_store(background=True).bounds("t", 0) == (1, 1)


def test_clean_up_keeps_to_its_hour_unless_the_disk_is_filling(clock, caplog):
    clock.now_ms = 10 * DAY_MS
    disk, store = simulated(clock, clean_hour=4)
    store.create_topic("t", TopicConfig(retention_ms=1))
    for hours, left in [(3, 1), (1, 0), (1, 1)]:
        store.write("t", Messages.of("x"))
        clock.now_ms += hours * 3_600_000
        store.tick()
        assert len(values(store, "t")) == left
    disk.capacity_bytes = int(disk.usage(None)[0] / 0.9)
    store.tick()
    store.tick()
    assert values(store, "t") == []
    assert caplog.text.count("90% full") == 1


@pytest.mark.parametrize("may_drop", [False, True])
def test_a_full_disk_refuses_writes_and_drops_only_when_told(clock, may_drop):
    settings = {"disk_full_ratio": 0.8, "engines": {"commitlog": {"segment_bytes": 4096}}}
    _, store = simulated(clock, SimulatedDisk(capacity_bytes=100_000), drop_unexpired_when_full=may_drop, **settings)
    store.create_topic("t")
    with pytest.raises(UnavailableError, match="full, so writes are refused"):
        while True:
            store.write("t", Messages.of(["x" * 1000]))
    store.tick()
    assert (store.bounds("t", 0).first_offset > 0) == may_drop
    assert values(store, "t")
    if not may_drop:
        store.trim("t", 0, 30)
        store.tick()
    assert store.write("t", Messages.of("y"))


def test_retention_warns_a_holder_before_and_when_it_takes_its_input(open_store, clock, caplog):
    store = open_store()
    store.create_topic("t", TopicConfig(retention_ms=1000))
    store.write("t", Messages.of("abc"))
    store.hold("job j", "t", {0: 1})
    store = open_store()
    for elapsed_ms, warning, left in [(900, "will soon take", 3), (200, "is taking", 0)]:
        clock.now_ms += elapsed_ms
        store.tick()
        assert f"{warning} messages of topic 't', shard 0, from offset 1, which 'job j' still needs" in caplog.text
        assert len(values(store, "t")) == left
    assert store.groups.describe() == []


def test_migration_keeps_everything_there_and_back(open_store, store_config, engine):
    store = open_store(store_config)
    home = "memory" if engine == "commitlog" else "commitlog"
    topic = store.create_topic("t", TopicConfig(storage_type=home, compact=True, shards=2))
    store.write("t", Messages.of("abcde", "ijkjl"), shard=0, stamp=ProducerSequence("w", 2, 9))
    store.write("t", Messages.of("f"), shard=1)
    store.clean()
    store.trim("t", 0, 1)
    store.trim("t", 1, 1)
    store.commit_offsets("g", "t", {0: 3})
    for target in (engine, home):
        assert store.alter_topic("t", storage_type=target, strategy="migrate").engine == target
        assert read_all(store, "t") == [(2, b"k", b"c"), (3, b"j", b"d"), (4, b"l", b"e")]
        assert [store.bounds("t", 0), store.bounds("t", 1)] == [(1, 5), (1, 1)]
        assert (store.last_stamp("t", 0, "w"), store.committed_offsets("t", 0)) == (
            ProducerSequence("w", 2, 9),
            {"g": 3},
        )
        assert lookup.by_id(store, lookup.message_id(topic, 0, 3)).messages.values[0] == b"d"


def test_migration_takes_writes_meanwhile(open_store, monkeypatch):
    store = open_store()
    store.create_topic("t")
    store.write("t", Messages.of("a"))
    source = store._registry.adapter("commitlog")
    export, later = source.export, list("cb")

    def export_while_another_thread_writes(shard, offset):
        if later:
            writer = threading.Thread(target=store.write, args=["t", Messages.of(later.pop())])
            writer.start()
            writer.join()
        return export(shard, offset)

    monkeypatch.setattr(source, "export", export_while_another_thread_writes)
    store.alter_topic("t", storage_type="rocksdb", strategy="migrate")
    assert values(open_store(), "t") == [b"a", b"b", b"c"]


def test_switching_engines_needs_a_strategy_and_dropping_leaves_a_named_gap(open_store):
    store = open_store()
    store.create_topic("t")
    store.write("t", Messages.of("ab"))
    with pytest.raises(SettingError, match="name a strategy"):
        store.alter_topic("t", storage_type="rocksdb")
    store.alter_topic("t", storage_type="rocksdb", strategy="drop")
    assert store.write("t", Messages.of("c")) == {0: range(2, 3)}
    with pytest.raises(ExpiredError, match="offsets 0 to 1"):
        store.read("t", 0, 0)


def test_another_package_can_add_an_engine(tmp_path, monkeypatch):
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[rsqldb.storage_engines]\nacme = acme_engine:start\n")
    (tmp_path / "acme_engine.py").write_text(
        "from rsqldb_storage.engines.memory import open_engine\n"
        "def start(surroundings, *, colour):\n    return open_engine(surroundings)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with Store(config=StoreConfig.from_mapping({"storage_type": "acme", "acme": {"colour": "red"}})) as store:
        assert store.create_topic("t").engine == "acme"
        assert store.write("t", Messages.of("x")) == {0: range(1)}


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ({"storage_type": "rockdb"}, "did you mean 'rocksdb'"),
        ({"storage_type": 3}, "unknown storage_type"),
        ({"flsh": "sync"}, "did you mean 'flush'"),
        ({"flush": True}, "'sync' or 'async'"),
        ({"disk_warn_ratio": 85}, "such as 0.85"),
        ({"clean_hour": "4"}, "from 0 to 23"),
        ({"commitlog": {"segment_size": 1}}, "did you mean 'segment_bytes'"),
        ({"storage_type": "mysql"}, r"needs `host` under \[message_storage.mysql\]"),
        ({"storage_type": "redis", "redis": {"url": "127.0.0.1"}}, "must be like redis://"),
        ({"storage_type": "redis", "redis": {"url": 1}}, "text in quotes"),
    ],
)
def test_bad_settings_are_named(open_store, section, complaint):
    with pytest.raises(SettingError, match=complaint):
        open_store(StoreConfig.from_mapping(section)).create_topic("t")


@pytest.mark.parametrize(
    ("engine", "wrong", "complaint"),
    [
        ("mysql", lambda _: {"database": "other"}, "Unknown database"),
        ("redis", lambda settings: {"url": settings["url"].replace("secret", "wrong")}, "password"),
        ("s3", lambda _: {"bucket": "other"}, "NoSuchBucket"),
        ("s3", lambda _: {"secret_access_key": "wrong"}, "SignatureDoesNotMatch"),
    ],
)
def test_a_servers_refusal_names_the_cause(open_store, store_config, engine, wrong, complaint):
    settings = store_config.engines[engine]
    with pytest.raises(StorageError, match=f"refused: .*{complaint}"):
        open_store(replace(store_config, engines={engine: settings | wrong(settings)})).create_topic("t")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "rsqldb_storage.engines.mysql", raising=False)
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with Store() as store, pytest.raises(SettingError, match=r"pip install 'rsqldb\[mysql\]'"):
        store.create_topic("t", TopicConfig(storage_type="mysql"))


def test_bad_calls_change_nothing(open_store, tmp_path):
    store = open_store()
    store.create_topic("t", TopicConfig(shards=2, compact=True, max_message_bytes=5))
    store.write("t", Messages.of(["12345"]), shard=0)
    for call, complaint in [
        (lambda: store.write("t", Messages.of(["ok", "123456"]), shard=0), "message 2 of this write has 6 bytes"),
        (lambda: store.write("t", Messages.of("x"), shard=2), "has no shard 2"),
        (lambda: store.alter_topic("t", shards=1), "not removed"),
        (lambda: store.alter_topic("t", shards=3), "compacted"),
        (lambda: store.read("t", 0, 0, tags="a | b"), "a tag filter"),
        (lambda: lookup.by_id(store, "42"), "not a message ID"),
        (lambda: lookup.by_id(store, lookup.message_id(store.topic("t"), 0, 1)), "ends before it"),
        (lambda: Store(tmp_path / "data/lock"), "a file has that name"),
    ]:
        with pytest.raises(StorageError, match=complaint):
            call()
    assert values(store, "t") == [b"12345"]
    store.close()
    with pytest.raises(StorageError, match="closed"):
        store.write("t", Messages.of("x"))


def test_processes_that_end_before_the_first_clean_up_still_compact(tmp_path):
    for number in range(20):
        with Store(tmp_path) as store:
            store.create_topic("t", TopicConfig(compact=True), exist_ok=True)
            store.write("t", Messages.of([b"%02d" % number * 50_000], ["k"]))
    with Store(tmp_path) as store:
        assert store.size_bytes("t", 0) < 300_000
        assert store.read_by_key("t", 0, b"k").values[-1] == b"19" * 50_000


def test_groups_are_listed_whatever_name_their_offsets_were_committed_under():
    with Store() as store:
        store.create_topic("t")
        store.commit_offsets("sink+" * 50, "t", {0: 0})
        assert [row.group for row in store.groups.describe()] == ["sink+" * 50]
