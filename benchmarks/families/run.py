#!/usr/bin/env python3
"""Time every format, in both directions, and every family of functions, aggregates and joins, beside DuckDB.

Each figure is CPU time on all threads. Ours is that of a job with checkpoints, less that of the same job on a few rows.
"""

import argparse
import re
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from statistics import geometric_mean

import duckdb
from inputs import CHANGE, TABLES, write_files

import rsqldb

TARGET_MEAN, TARGET_WORST = 1.2, 3
FEW_ROWS = 100
TOPIC_FORMATS = ("avro", "protobuf")
"""Their messages are not lines, so they need a topic."""
DUCKDB_WRITES = {"csv": "FORMAT csv", "parquet": "FORMAT parquet", "raw": "FORMAT csv, HEADER false"}

Case = dict[str, str]


def tables_of(sql: str) -> list[str]:
    return [name for name in TABLES if re.search(rf"(FROM|JOIN|TABLE) {name}\b", sql)]


def our_seconds(case: Case, files: Path, rows: int) -> float:
    sql, written = case["sql"], case.get("writes")
    with tempfile.TemporaryDirectory() as scratch, rsqldb.connect(Path(scratch, "db")) as db:
        db.execute("".join(TABLES[name].definition(name, files) for name in {"events", *tables_of(sql)}))
        for name in TOPIC_FORMATS:
            if f"{name}_topic" in sql:
                db.execute(f"CREATE TABLE {name}_topic ({CHANGE}) WITH ('format' = '{name}')")
                db.execute(f"INSERT INTO {name}_topic SELECT id, k, word, ts FROM events")
        sink = f"'format' = '{written}'" if written else "'connector' = 'blackhole'"
        if written and written not in TOPIC_FORMATS:
            sink += f", 'connector' = 'filesystem', 'path' = '{scratch}/out'"
        started = time.process_time()
        db.execute(f"CREATE TABLE result WITH ({sink}) AS {sql}")
        seconds = time.process_time() - started
        if rejects := list(db.query("SELECT reason FROM sys.rejects LIMIT 1")):
            sys.exit(f"of {rows} rows, some were rejected: {rejects[0]}")
        return seconds


def duckdb_seconds(case: Case, files: Path) -> float:
    sql = case.get("duckdb", case["sql"])
    settings = {"autoinstall_known_extensions": False, "preserve_insertion_order": False}
    with tempfile.TemporaryDirectory() as scratch, duckdb.connect(config=settings) as db:
        db.execute("SET enable_progress_bar = false")
        db.execute("SET asof_loop_join_threshold = 0")  # It takes a JSON file for a few rows, and would loop.
        for name in tables_of(sql):
            table = TABLES[name]
            db.execute(f"CREATE OR REPLACE TABLE shape ({table.duckdb_columns or table.columns.replace('(3)', '')})")
            types = {column: kind for column, kind, *_ in db.execute("DESCRIBE shape").fetchall()}
            db.execute(f"CREATE VIEW {name} AS FROM {table.duckdb_scan(files / name, types)}")
        options = DUCKDB_WRITES.get(case.get("writes", ""), "FORMAT json")
        statement = f"COPY ({sql}) TO '{scratch}/out' ({options})" if "writes" in case else f"EXPLAIN ANALYZE {sql}"
        started = time.process_time()
        db.execute(statement).fetchall()
        return time.process_time() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", default="", help="a pattern for the cases to run, as in 'joins|CSV'")
    given = parser.parse_args()
    families = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
    cases = {f"{family}: {name}": case for family, named in families.items() for name, case in named.items()}
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        files, few = Path(folder, "all"), Path(folder, "few")
        write_files(files, given.rows)
        write_files(few, FEW_ROWS)
        print("| work | RSQLDB, CPU s | DuckDB, CPU s | ratio |\n|---|--:|--:|--:|")
        for name, case in cases.items():
            if re.search(given.only, name):
                fixed = min(our_seconds(case, few, FEW_ROWS) for _ in range(2))  # The first may load kernels.
                ours, theirs = max(our_seconds(case, files, given.rows) - fixed, 0.001), duckdb_seconds(case, files)
                ratio = ratios[name] = ours / theirs
                mark = "**" * (ratio > TARGET_WORST)
                print(f"| {name} | {ours:.2f} | {theirs:.2f} | {mark}{ratio:.1f}{mark} |", flush=True)
    mean, worst = geometric_mean(ratios.values()), max(ratios.values())
    print(f"geometric mean {mean:.2f} (target {TARGET_MEAN}), worst {worst:.1f} (target {TARGET_WORST})")
    return int(mean > TARGET_MEAN or worst > TARGET_WORST)


if __name__ == "__main__":
    sys.exit(main())
