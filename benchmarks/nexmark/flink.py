#!/usr/bin/env python3
"""Time the Nexmark queries on Apache Flink (PyPI: apache-flink; needs Java 17), one JSON line per query.

Flink gets its best footing: every core, the bids dealt into one file per core, mini-batching,
object reuse, a warm JVM, and a clock that starts once the job is submitted. Checkpoints run every 10 s.

usage: flink.py DATA_DIR rocksdb|hashmap [qN ...]
"""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableEnvironment
from suite import QUERIES, TABLES, WITH_PATTERNS

CORES = len(os.sched_getaffinity(0))
WARM_UP = ["q0", "q17"]


def deal_bids(data: Path) -> Path:
    folder = data / f"bid-in-{CORES}"
    if not folder.exists():
        folder.mkdir()
        parts = [(folder / f"{part}.jsonl").open("wb") for part in range(CORES)]
        with (data / "bid.jsonl").open("rb") as lines:
            for number, line in enumerate(lines):
                parts[number % CORES].write(line)
        for part in parts:
            part.close()
    return folder


def environment(data: Path, backend: str, checkpoints: str) -> TableEnvironment:
    config = Configuration()
    for key, value in {
        "parallelism.default": str(CORES),
        "state.backend.type": backend,
        "execution.checkpointing.interval": "10 s",
        "execution.checkpointing.incremental": "true",
        "execution.checkpointing.dir": f"file://{checkpoints}",
        "restart-strategy.type": "none",
        "taskmanager.memory.managed.size": "4 gb",
        "pipeline.object-reuse": "true",
        "table.exec.mini-batch.enabled": "true",
        "table.exec.mini-batch.allow-latency": "2 s",
        "table.exec.mini-batch.size": "50000",
        "table.optimizer.distinct-agg.split.enabled": "true",
        "rest.bind-address": "127.0.0.1",
        "jobmanager.bind-host": "127.0.0.1",
        "taskmanager.bind-host": "127.0.0.1",
    }.items():
        config.set_string(key, value)
    env = TableEnvironment.create(
        EnvironmentSettings.new_instance().in_streaming_mode().with_configuration(config).build()
    )
    tables = TABLES.replace("${data}/bid.jsonl", str(deal_bids(data)))
    for statement in tables.replace("${data}", str(data)).split(";")[:-1]:
        env.execute_sql(statement)
    return env


def seconds(env: TableEnvironment, query: str) -> float:
    env.execute_sql("DROP TABLE IF EXISTS discard")
    schema = env.sql_query(query).get_schema()
    types = {name: schema._j_table_schema.getFieldDataType(name).get() for name in schema.get_field_names()}
    columns = ", ".join(f"`{name}` {kind.getLogicalType().asSerializableString()}" for name, kind in types.items())
    env.execute_sql(f"CREATE TABLE discard ({columns}) WITH ('connector' = 'blackhole')")
    job = env.execute_sql(f"INSERT INTO discard {query}")
    started = time.monotonic()
    job.wait()
    return time.monotonic() - started


def main(data: Path, backend: str, names: list[str]) -> None:
    os.environ.setdefault("JVM_ARGS", "-Xmx12g")
    with tempfile.TemporaryDirectory() as checkpoints:
        env = environment(data, backend, checkpoints)
        for name in WARM_UP:
            seconds(env, QUERIES[name])
        for name in names or QUERIES:
            try:
                outcome = {"seconds": round(seconds(env, WITH_PATTERNS[name]), 2)}
            except Exception as error:  # Flink refuses some of the queries
                outcome = {"refused": re.findall(r"Exception: (.*)", str(error))[-1][:200]}
            print(json.dumps({"query": name, "backend": backend, **outcome}), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2], sys.argv[3:])
