"""Every way of writing gives a message its table's primary key, and the latest write of a key wins."""

import json
import subprocess
import sys

import rsqldb
from tests.cli.command import COMMAND
from tests.server.protocols.kafka import clients as kafka
from tests.server.protocols.mqtt.clients import Raw
from tests.server.protocols.serving import wired
from tests.server.serving import until

TABLE = "CREATE TOPIC u WITH ('shards' = '4'); CREATE TABLE users (k INT PRIMARY KEY, v INT) WITH ('topic' = 'u')"
KEYS = range(20)


def rows(version):
    return [{"k": k, "v": version} for k in KEYS]


def lines(version):
    return "".join(f"{json.dumps(row)}\n" for row in rows(version))


def test_every_writer_puts_a_key_in_the_same_shard(api, command):
    api.submit(TABLE)
    api.produce("u", *rows(1))
    assert command("produce", "u", "--url", api.url, stdin=lines(2)).status == 0
    with rsqldb.connect(api.url) as db:
        db.produce("u", rows(3))
        db.produce("users", rows(4))
        db.execute(f"INSERT INTO users VALUES {', '.join(f'({k}, 5)' for k in KEYS)}")
    api.submit(
        "CREATE TABLE raw (k INT, id STRING METADATA FROM 'key', at INT METADATA FROM 'shard') WITH ('topic' = 'u')"
    )
    found = api.query("SELECT k, id, COUNT(DISTINCT at), COUNT(*) FROM raw GROUP BY k, id")
    assert sorted(found) == [(k, str(k), 1, 5) for k in KEYS]


def test_produce_on_a_folder_loads_polars_only_for_a_table_with_a_primary_key(command):
    command.kept(f"{TABLE}; CREATE TABLE visits (k INT)")

    def modules(topic):
        arguments = [sys.executable, "-X", "importtime", *COMMAND[1:], "produce", topic, "--data", "d"]
        done = subprocess.run(arguments, cwd=command.folder, input=lines(1), capture_output=True, text=True, check=True)
        return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}

    assert not {"polars", "numba"} & modules("visits")
    assert "polars" in modules("u")
    keyed = "CREATE TABLE raw (id STRING METADATA FROM 'key', k INT) WITH ('topic' = 'u'); SELECT id, k FROM raw"
    assert sorted(command.kept(keyed).rows) == sorted((str(k), k) for k in KEYS)


def test_rows_by_other_protocols_win_with_any_key_and_shard(tmp_path):
    with wired(tmp_path, "mqtt", "kafka") as server, rsqldb.connect(server.url) as db:
        db.execute(f"{TABLE}; CREATE MATERIALIZED VIEW versions AS SELECT v, COUNT(*) AS n FROM users GROUP BY v")
        address, device = f"127.0.0.1:{server.ports['kafka']}", Raw(server, "device")

        def versions():
            return [
                list(db.query(sql)) for sql in ("SELECT * FROM versions", "SELECT v, COUNT(*) FROM users GROUP BY v")
            ]

        for version, shard in enumerate((3, 0, 2, 1)):
            key = "any" if version % 2 else None
            kafka.send(
                address, "u", [{"key": key, "value": json.dumps(row), "partition": shard} for row in rows(version)]
            )
            assert versions() == [[(version, len(KEYS))]] * 2
        for version in (4, 5):
            for row in rows(version):
                device.publish(f"u/{version}/{row['k']}", json.dumps(row).encode())
        until(lambda: versions() == [[(5, len(KEYS))]] * 2)
        kafka.send(address, "u", [{"key": str(k), "value": None, "partition": 0} for k in KEYS])
        assert versions() == [[], []]
