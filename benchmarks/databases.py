"""The PostgreSQL connectors, beside PostgreSQL's own tools and Debezium. All share the machine with the server.

- Snapshot: a table into the capture's topic, durably, beside `psql` running `COPY TO` into nowhere.
- Sink: a job that appends rows from a Parquet file, beside `psql` running `COPY FROM` on the same rows.
- Streaming: a backlog of changes into the topic, beside `pg_recvlogical` writing to nowhere, and Debezium's engine
  writing JSON to a pipe.
- Latency: from a commit to the changed row of a subscription to a materialized view.

Start-up, and the loading of kernels, are left out. The servers are those of `tools/servers.sh`.

usage: python benchmarks/databases.py [snapshot] [sink] [streaming] [latency] [--scale 1.0] [--no-debezium]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import rsqldb
from rsqldb.connectors.cdc.source import CdcSource
from tools.brokers import java
from tools.databases import Postgres, postgres_program

ROOT = Path(__file__).resolve().parents[1]
ROWS, CHANGES, ROWS_A_TRANSACTION, COMMITS = 2_000_000, 1_000_000, 100, 300
LEAST_SHARE = 0.5
COLUMNS = "id bigint, customer int, note text, amount numeric(12, 2), placed_at timestamptz"
DECLARED = "id BIGINT, customer INT, note STRING, amount DECIMAL(12, 2), placed_at TIMESTAMP_LTZ(6)"
VALUES = "n, n % 9973, md5(n::text), n % 100000 / 100.0, timestamptz '2025-01-01Z' + n * interval '1 ms'"


class Bench:
    def __init__(self, server: Postgres, folder: Path) -> None:
        self.server, self.folder, self.database = server, folder, server.create_database()
        self.url = f"postgresql://{server.user}:{server.password}@{server.host}:{server.port}/{self.database}"
        self.login = f"'username' = '{server.user}', 'password' = '{server.password}'"

    def sql(self, *statements: str) -> list[tuple[object, ...]]:
        return [self.server.execute(self.database, statement) for statement in statements][-1]

    def program_s(self, name: str, *arguments: object) -> float:
        command = [postgres_program(name), "--dbname", self.url, *map(str, arguments)]
        return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    def create(self, name: str, rows: int) -> str:
        """Makes a table in PostgreSQL, and gives the statement that captures it."""
        self.sql(
            f"CREATE TABLE {name} ({COLUMNS}, PRIMARY KEY (id))",
            f"INSERT INTO {name} SELECT {VALUES} FROM generate_series(1, {rows}) n",
            f"VACUUM ANALYZE {name}",
        )
        return f"""CREATE TABLE {name} WITH ('connector' = 'postgres-cdc', 'hostname' = '{self.server.host}',
            'port' = '{self.server.port}', 'database-name' = '{self.database}', 'table-name' = '{name}',
            {self.login});"""

    def warm_up(self, db: rsqldb.Connection) -> None:
        db.execute(f"{self.create('small', 10)} SELECT * FROM small")
        self.sql("UPDATE small SET customer = 0")
        db.execute("SELECT * FROM small")


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def report(what: str, rows: int, theirs: str, theirs_s: float, ours_s: float) -> None:
    rates = f"{theirs} {theirs_s:.2f} s, RSQLDB {ours_s:.2f} s"
    print(f"{what}: {rows:,} rows; {rates}; share of its rate {theirs_s / ours_s:.2f} (at least {LEAST_SHARE})")


def snapshot(bench: Bench, scale: float, _: bool) -> None:
    table = bench.create("orders", rows := int(ROWS * scale))
    copy_s = min(bench.program_s("psql", "-c", "COPY orders TO STDOUT") for _ in range(2))
    with rsqldb.connect(bench.folder) as db:
        bench.warm_up(db)
        db.execute(table)
        captured_s, whole_s = count_s(db, rows)
    report("snapshot", rows, "COPY TO", copy_s, captured_s)
    print(f"  until a query has also counted them: {whole_s:.2f} s, a share of {copy_s / whole_s:.2f}")


def count_s(db: rsqldb.Connection, rows: int) -> tuple[float, float]:
    """How long a query takes until the topic has all that the source has, and until its end."""
    captured_at, end_offsets = [], CdcSource.end_offsets

    def timed(source: CdcSource) -> object:
        ends = end_offsets(source)  # The first call waits for the capture.
        captured_at.append(time.perf_counter())
        return ends

    began = time.perf_counter()
    with patch.object(CdcSource, "end_offsets", timed):
        assert next(iter(db.query("SELECT COUNT(*) FROM orders")))[0] == rows
    return captured_at[0] - began, time.perf_counter() - began


def sink(bench: Bench, scale: float, _: bool) -> None:
    bench.create("orders", rows := int(ROWS * scale))
    bench.sql(f"CREATE TABLE theirs ({COLUMNS})", f"CREATE TABLE ours ({COLUMNS})")
    bench.program_s("psql", "-c", f"\\copy orders TO '{bench.folder}/orders.txt'")

    def jdbc(name: str) -> str:
        options = f"'connector' = 'jdbc', 'url' = 'jdbc:{bench.url}', 'table-name' = '{name}'"
        return f"CREATE TABLE {name} ({DECLARED}) WITH ({options});"

    with rsqldb.connect(bench.folder / "data") as db:
        db.execute(jdbc("orders") + jdbc("ours") + jdbc("small"))
        db.query("SELECT * FROM orders").to_polars().write_parquet(path := bench.folder / "orders.parquet")
        db.execute(f"INSERT INTO small SELECT * FROM '{path}' WHERE id < 10")
        bench.sql("CHECKPOINT")
        copy_s = bench.program_s("psql", "-c", f"\\copy theirs FROM '{bench.folder}/orders.txt'")
        bench.sql("CHECKPOINT")
        ours_s = seconds(lambda: db.execute(f"INSERT INTO ours SELECT * FROM '{path}'"))
    assert bench.sql("SELECT COUNT(*) FROM (TABLE theirs INTERSECT TABLE ours) AS same") == [(rows,)]
    report("sink", rows, "COPY FROM", copy_s, ours_s)


def streaming(bench: Bench, scale: float, with_debezium: bool) -> None:
    table, transactions = bench.create("orders", 0), int(CHANGES * scale) // ROWS_A_TRANSACTION
    rows = transactions * ROWS_A_TRANSACTION
    with rsqldb.connect(bench.folder / "data") as db:
        bench.warm_up(db)
        db.execute(f"{table} SELECT * FROM orders")
    slots = (f"SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')" for name in ("plain", "debezium"))
    bench.sql("CREATE PUBLICATION theirs FOR TABLE orders", *slots)
    size = ROWS_A_TRANSACTION
    insert = f"INSERT INTO orders SELECT {VALUES} FROM generate_series(t * {size} + 1, t * {size} + {size}) n"
    [(end,)] = bench.sql(
        f"DO $$ BEGIN FOR t IN 0..{transactions - 1} LOOP {insert}; COMMIT; END LOOP; END $$",
        "CHECKPOINT",
        "SELECT pg_current_wal_lsn()::text",
    )
    options = ["-o", "proto_version=1", "-o", "publication_names=theirs", "--fsync-interval=0", "--no-loop"]
    plain_s = bench.program_s("pg_recvlogical", "--slot=plain", "--start", f"--endpos={end}", "--file=-", *options)
    with rsqldb.connect(bench.folder / "data") as db:
        ours_s, whole_s = count_s(db, rows)
    report("streaming", rows, "pg_recvlogical", plain_s, ours_s)
    print(f"  until a query has also counted them: {whole_s:.2f} s, a share of {plain_s / whole_s:.2f}")
    if with_debezium:
        theirs_s = debezium_s(bench, rows)
        print(f"  Debezium, from its first event to its last: {theirs_s:.2f} s, {theirs_s / ours_s:.1f} times ours")


def debezium_s(bench: Bench, rows: int) -> float:
    server = bench.server
    properties = {
        "name": "benchmark",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "topic.prefix": "benchmark",
        "plugin.name": "pgoutput",
        "slot.name": "debezium",
        "publication.name": "theirs",
        "snapshot.mode": "no_data",
        "converter.schemas.enable": "false",
        "poll.interval.ms": 10,
        "database.hostname": server.host,
        "database.port": server.port,
        "database.user": server.user,
        "database.password": server.password,
        "database.dbname": bench.database,
    }
    (path := bench.folder / "properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    source = ROOT / "tests/rsqldb/formats/DebeziumLines.java"
    command = java.command("debezium", "DebeziumLines", path, sources=[source], cheap=False)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            events = (line for line in process.stdout or () if line.startswith(b"{"))
            next(events)
            began = time.perf_counter()
            assert sum(1 for _ in islice(events, rows - 1)) == rows - 1
            return time.perf_counter() - began
        finally:
            process.kill()


def latency(bench: Bench, scale: float, _: bool) -> None:
    view = "CREATE MATERIALIZED VIEW totals AS SELECT COUNT(*) AS orders, SUM(amount) AS amount FROM orders"
    times_ms = []
    with rsqldb.connect(bench.folder) as db, bench.server.connect(bench.database) as source:
        db.execute(f"{bench.create('orders', 0)} {view}")
        with db.subscribe("SELECT orders FROM totals") as subscription:
            changes = iter(subscription)
            for number in range(1, int(COMMITS * scale) + 21):
                time.sleep(0.01)
                source.execute(f"INSERT INTO orders SELECT {VALUES} FROM (SELECT {number} AS n) AS one")
                began = time.perf_counter()
                while next(changes).row[0] != number:
                    pass
                times_ms.append((time.perf_counter() - began) * 1000)
    percentiles = statistics.quantiles(times_ms[20:], n=100)
    print(f"latency: from a commit to the changed view, median {percentiles[49]:.1f} ms, p99 {percentiles[98]:.1f} ms")


PARTS = {part.__name__: part for part in (snapshot, sink, streaming, latency)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []])
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--no-debezium", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.parts or PARTS:
        with Postgres({"fsync": "on", "max_wal_size": "8GB"}) as server, tempfile.TemporaryDirectory() as folder:
            PARTS[name](Bench(server, Path(folder)), arguments.scale, not arguments.no_debezium)


if __name__ == "__main__":
    main()
