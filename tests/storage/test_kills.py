"""Real processes and real servers under kill -9."""

import json
import random
import resource
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from rsqldb_storage.errors import FolderInUseError, StorageError, UnavailableError
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import StoreConfig, TopicConfig
from rsqldb_storage.store import Store
from tests.storage.fixtures import DURABLE_ENGINES
from tests.storage.reading import values
from tests.storage.servers import REMOTE_ENGINES

WRITER = """
import itertools, json, sys, threading
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import StoreConfig, TopicConfig
from rsqldb_storage.store import Store

store = Store(sys.argv[1], StoreConfig(**json.loads(sys.argv[2])))
store.create_topic("t", exist_ok=True)
store.create_topic("scratch", TopicConfig(retention_bytes=1), exist_ok=True)

def migrate():
    for engine in itertools.cycle(sys.argv[3:]):
        store.alter_topic("t", storage_type=engine, strategy="migrate")

threading.Thread(target=migrate).start()
for number in itertools.count(store.bounds("t", 0).next_offset, 3):
    store.write("t", Messages.of([str(number + i) for i in range(3)]))
    print(number + 3, flush=True)
    store.write("scratch", Messages.of(["x" * 500]))
"""


def kill_writer_repeatedly(folder, config, rounds, engines=()):
    rng, config = random.Random(0), replace(config, clean_interval_ms=20)
    for _ in range(rounds):
        command = [sys.executable, "-c", WRITER, folder, json.dumps(vars(config)), *engines]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            try:
                output = writer.stdout.readline()
                with pytest.raises(FolderInUseError, match=f"in use by process {writer.pid}"):
                    Store(folder)
                time.sleep(rng.random() * 0.25)
            finally:
                writer.kill()
            acknowledged = int((output + writer.stdout.read()).split(b"\n")[-2])
        with Store(folder, config, background=False) as store:
            found = [int(value) for value in values(store, "t")]
            assert found in (list(range(acknowledged)), list(range(acknowledged + 3)))
            assert store.verify() == []


@pytest.mark.parametrize("engine", DURABLE_ENGINES)
def test_acknowledged_messages_survive_kills(tmp_path, store_config, engine):
    kill_writer_repeatedly(tmp_path, store_config, rounds=5 if engine == "commitlog" else 2)


def test_asynchronous_writes_survive_kills_too(tmp_path):
    kill_writer_repeatedly(tmp_path, StoreConfig(flush="async"), rounds=2)


def test_migration_survives_kills_and_leaves_nothing_behind(tmp_path):
    kill_writer_repeatedly(tmp_path, StoreConfig(), rounds=5, engines=["rocksdb", "commitlog"])
    with Store(tmp_path) as store:
        store.clean()
        assert sum(len(store._registry.adapter(engine).list_shards()) for engine in ("rocksdb", "commitlog")) == 2


@pytest.mark.parametrize("engine", ["commitlog", "rocksdb"])
def test_writing_resumes_after_the_system_refused_a_write_halfway(open_store, store_config, engine):
    store, limits = open_store(store_config), resource.getrlimit(resource.RLIMIT_FSIZE)
    store.create_topic("t")
    store.write("t", Messages.of(["before"]))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(StorageError, match="File too large"):
            store.write("t", Messages.of([bytes(2 << 20)]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    store.write("t", Messages.of(["after"]))
    assert values(open_store(store_config), "t") == [b"before", b"after"]


@pytest.mark.parametrize("engine", REMOTE_ENGINES)
def test_writing_resumes_after_a_server_was_down(open_store, store_config, servers, engine):
    store = open_store(store_config)
    store.create_topic("t")
    store.write("t", Messages.of(["before"]))
    servers(engine).kill()
    try:
        with pytest.raises(UnavailableError, match=f"{servers(engine).port} is not available"):
            store.write("t", Messages.of(["during"]), stamp=ProducerSequence("w", 1, 1))
        with pytest.raises(UnavailableError), Store(config=store_config) as other:
            other.create_topic("t")
        store.create_topic("local", TopicConfig(storage_type="commitlog"))
    finally:
        servers(engine).start()
    store.write("t", Messages.of(["during"]), stamp=ProducerSequence("w", 1, 1))
    servers(engine).kill()
    servers(engine).start()
    store.write("t", Messages.of(["after"]))
    assert values(store, "t") == [b"before", b"during", b"after"]
