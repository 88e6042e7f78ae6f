"""Reads of a materialized view: embedded, and by pgbench beside a real PostgreSQL. It takes under three minutes.

usage: python -m benchmarks.serving [--rows N] [--seconds S] [--baseline PYTHON]

`--baseline` names the interpreter of another installation, such as an earlier release, to compare embedded reads with.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl

import rsqldb

SCHEMA = """
CREATE TABLE sales (k BIGINT, n BIGINT);
CREATE MATERIALIZED VIEW totals AS SELECT k, SUM(n) AS total FROM sales GROUP BY k;
"""
UPDATES_PER_S, BATCHES_PER_S, CLIENTS = 10_000, 10, 8


def fill(db: rsqldb.Connection, rows: int) -> None:
    db.execute(SCHEMA)
    db.produce("sales", pl.DataFrame({"k": np.arange(rows), "n": np.random.default_rng(1).integers(0, 10**9, rows)}))
    with suppress(rsqldb.SqlError):  # A baseline may have no indexes.
        db.execute("CREATE INDEX ON totals (total)")
    assert len(db.query("SELECT total FROM totals WHERE k = 0")) == 1


def median_ms(read: Callable[[], object]) -> float:
    times_s: list[float] = []
    while len(times_s) < 5 or sum(times_s) < 1:
        began_s = time.perf_counter()
        read()
        times_s.append(time.perf_counter() - began_s)
    return statistics.median(times_s) * 1000


def embedded(rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, rsqldb.connect(folder) as db:
        fill(db, rows)
        return {
            "look-up": median_ms(
                lambda: list(db.query(f"SELECT total FROM totals WHERE k = {random.randrange(rows)}"))
            ),
            "top ten": median_ms(lambda: list(db.query("SELECT * FROM totals ORDER BY total DESC LIMIT 10"))),
        }


def pgbench(port: int, user: str, password: str, rows: int, seconds: int) -> float:
    from tools.databases import postgres_program

    command = [postgres_program("pgbench"), "-n", "-M", "prepared", "-f", "-", "-h", "127.0.0.1", "-U", user]
    command += ["-p", str(port), "-c", str(CLIENTS), "-T", str(seconds), "postgres"]
    script = f"\\set k random(0, {rows - 1})\nSELECT total FROM totals WHERE k = :k;\n"
    environment = os.environ | {"PGPASSWORD": password}
    report = subprocess.run(command, input=script, env=environment, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"tps = ([\d.]+)", report)[0])


def postgres_rate(rows: int, seconds: int) -> float:
    from tools.databases import Postgres

    with Postgres() as server:
        select = f"SELECT k::bigint, k * 7::bigint AS total FROM generate_series(0, {rows - 1}) AS k"
        server.execute(None, f"CREATE MATERIALIZED VIEW totals AS {select}; CREATE UNIQUE INDEX ON totals (k)")
        server.execute(None, "VACUUM ANALYZE totals")
        return pgbench(server.port, server.user, server.password, rows, seconds)


@contextmanager
def updating(db: rsqldb.Connection, rows: int) -> Iterator[None]:
    stop = threading.Event()

    def produce() -> None:
        chance, due_s = np.random.default_rng(2), time.monotonic()
        while not stop.wait((due_s := due_s + 1 / BATCHES_PER_S) - time.monotonic()):
            db.produce("sales", pl.DataFrame({"k": chance.integers(0, rows, UPDATES_PER_S // BATCHES_PER_S), "n": 1}))

    (producer := threading.Thread(target=produce)).start()
    try:
        yield
    finally:
        stop.set()
        producer.join()


def served_rates(rows: int, seconds: int) -> tuple[float, float]:
    """Look-ups a second: at rest, and while the view is updated."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("w") as output:
        flags = ["--data", f"{folder}/data", "--port", "0", "--postgres-port", "0"]
        server = subprocess.Popen([sys.executable, "-m", "rsqldb_cli", "serve", *flags], stderr=output)
        try:
            while not (found := re.search(r"(?s)postgres clients on port (\d+).* at (http\S+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            with rsqldb.connect(found[2]) as db:
                fill(db, rows)
                at_rest = pgbench(int(found[1]), "bench", "", rows, seconds)
                with updating(db, rows):
                    pgbench(int(found[1]), "bench", "", rows, 2)  # The first updates load their kernels.
                    return at_rest, pgbench(int(found[1]), "bench", "", rows, seconds)
        finally:
            server.terminate()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--baseline", metavar="PYTHON")
    parser.add_argument("--embedded-only", action="store_true", help="Print the embedded times as JSON.")
    options = parser.parse_args()
    if options.embedded_only:
        print(json.dumps(embedded(options.rows)))
        return
    few = options.rows // 10
    small, large, baseline = embedded(few), embedded(options.rows), {}
    if options.baseline:
        command = [options.baseline, "-P", __file__, "--embedded-only", f"--rows={few}"]
        baseline = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for name, time_ms in small.items():
        speedup = f"; {baseline[name] / time_ms:.0f} times as fast as the baseline" if baseline else ""
        print(f"{name}: {time_ms:.3f} ms in {few:,} rows, x{large[name] / time_ms:.2f} with 10x the rows{speedup}")
    reference, (at_rest, updated) = (
        postgres_rate(options.rows, options.seconds),
        served_rates(options.rows, options.seconds),
    )
    print(f"pgbench: {at_rest:,.0f} look-ups a second, {at_rest / reference:.2f} of PostgreSQL's {reference:,.0f}")
    print(f"pgbench during updates: {updated:,.0f} a second, {updated / at_rest:.2f} of the rate at rest")


if __name__ == "__main__":
    main()
