import json
import threading

import pytest

import rsqldb
from rsqldb_storage.backup.folder import write_backup
from rsqldb_storage.backup.snapshot import Entry, StoreSnapshot
from rsqldb_storage.errors import StorageError
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import StoreConfig
from rsqldb_storage.store import Store
from tests.server.serving import served, until

PIPELINE = """
    SET 'checkpoint.interval' = '20 ms';
    CREATE TABLE events (n INT);
    CREATE TABLE doubled AS SELECT n, 2 * n AS twice FROM events;
    CREATE MATERIALIZED VIEW totals AS SELECT n % 7 AS k, COUNT(*) AS c, SUM(twice) AS s FROM doubled GROUP BY n % 7;
"""


def values(store, topic):
    found, (offset, end) = [], store.bounds(topic, 0)
    while offset < end:
        messages, offset = store.read(topic, 0, offset)
        found += messages.values.to_list()
    return found


@pytest.mark.parametrize("engine", ["commitlog", "rocksdb"])
def test_backups_under_load_verify_and_their_jobs_finish_exactly(api, command, tmp_path, engine):
    api.submit(f"CREATE TOPIC events WITH ('storage_type' = '{engine}'); {PIPELINE}")
    store, stop, sent = api.service.database.store, threading.Event(), [0]

    def produce():
        while not stop.is_set():
            store.write("events", Messages.of([json.dumps({"n": sent[0] + n}).encode() for n in range(20)]))
            sent[0] += 20

    producer = threading.Thread(target=produce)
    producer.start()
    try:
        for source in (["--url", api.url], ["--data", "d"], ["--url", api.url]):
            acknowledged = until(lambda at=sent[0]: sent[0] > at + 200 and sent[0])
            assert command("backup", "copy", *source).status == 0
            assert command("verify", "--data", "copy").status == 0
            with rsqldb.connect(tmp_path / "copy") as db:
                db.execute("RESUME JOB doubled")
                [(count,)] = db.query("SELECT COUNT(*) FROM events")
                assert count >= acknowledged
                assert sorted(n for (n,) in db.query("SELECT n FROM doubled")) == list(range(count))
                expected = [(k, len(range(k, count, 7)), 2 * sum(range(k, count, 7))) for k in range(7)]
                assert sorted(map(tuple, db.query("SELECT * FROM totals"))) == expected
    finally:
        stop.set()
        producer.join()


def test_a_later_backup_copies_only_what_is_new_and_drops_what_was_cleaned(tmp_path):
    with Store(tmp_path / "d", StoreConfig(engines={"commitlog": {"segment_bytes": 50_000}})) as store:
        for topic in "ab":
            store.create_topic(topic)
            for _ in range(30):
                store.write(topic, Messages.of([topic.encode() * 5000]))
        first = write_backup(tmp_path / "copy", StoreSnapshot(store).entries)
        store.write("b", Messages.of([b"new"]))
        second = write_backup(tmp_path / "copy", StoreSnapshot(store).entries)
        assert first.copied_bytes > 300_000 and second.copied_bytes < 2000 and second.kept_bytes > 300_000
        before_cleaning = StoreSnapshot(store)
        store.drop_topic("a")
        store.clean()
        write_backup(tmp_path / "slow", before_cleaning.entries)
        assert sum(write_backup(tmp_path / "copy", StoreSnapshot(store).entries)) < 200_000
    with Store(tmp_path / "copy") as copy, Store(tmp_path / "slow") as slow:
        assert copy.verify() == slow.verify() == []
        assert not copy.has_topic("a") and values(copy, "b") == [b"b" * 5000] * 30 + [b"new"]
        assert len(values(slow, "a")) == 30


@pytest.mark.parametrize("ending", [[], [Entry("append", "../outside", b"x")]], ids=["cut short", "unknown file"])
def test_a_backup_that_fails_leaves_the_earlier_one(tmp_path, ending):
    with Store(tmp_path / "d") as store:
        store.create_topic("t")
        store.write("t", Messages.of([b"1"]))
        write_backup(tmp_path / "copy", StoreSnapshot(store).entries)
        store.write("t", Messages.of([b"2"]))
        with pytest.raises(StorageError):
            write_backup(tmp_path / "copy", lambda earlier: [*StoreSnapshot(store).entries(earlier)][:-1] + ending)
    with Store(tmp_path / "copy") as copy:
        assert values(copy, "t") == [b"1"]


def test_a_backup_replaces_only_an_earlier_backup_of_the_same_database(command, tmp_path):
    command.produce("t", {"n": 1})
    assert command("backup", "copy", "--data", "d").status == 0
    assert "neither empty nor an earlier backup" in command("backup", "d", "--data", "copy").err
    with Store(tmp_path / "copy"):
        assert "is in use" in command("backup", "copy", "--data", "d").err
    with Store(tmp_path / "empty"):
        pass
    assert "a backup of another database" in command("backup", "copy", "--data", "empty").err
    assert command("consume", "t", "--data", "copy").rows == [(1,)]


def test_a_token_that_may_only_read_gets_no_backup(command, tmp_path, monkeypatch):
    users = '[users.admin]\ntoken = "admin"\naccess = "full"\n[users.analyst]\ntoken = "analyst"\naccess = "read"\n'
    with served(tmp_path, users) as api:
        monkeypatch.setenv("RSQLDB_TOKEN", "analyst")
        assert "may only read" in command("backup", "copy", "--url", api.url).err
        monkeypatch.setenv("RSQLDB_TOKEN", "admin")
        assert command("backup", "copy", "--url", api.url).status == 0
