"""Random changes, rewinds and kills hit a graph of views and keyed sinks while input flows.

At the end, each of them equals DuckDB's answer for its last definition.
"""

import json
import random
import signal
import subprocess
import sys

import duckdb
import pytest

import rsqldb

TABLES = """
    CREATE TABLE src (k INT, v INT); CREATE TABLE dim (k INT PRIMARY KEY, w INT);
    CREATE TABLE heavy (k INT PRIMARY KEY, s BIGINT); CREATE TABLE copied (k INT PRIMARY KEY, s BIGINT);
    CREATE TABLE lifted (k INT PRIMARY KEY, w INT);
"""
# In an order in which they can be created. Each query takes a number from 1 to 9.
DEFINITIONS = {
    "good": ("VIEW", ["SELECT k, v FROM src WHERE v <> {}"]),
    "sums": (
        "MATERIALIZED VIEW",
        [
            "SELECT k, SUM(v) AS s FROM good WHERE k <> {} GROUP BY k",
            "SELECT k, SUM(v * {}) AS s, COUNT(*) AS n FROM good GROUP BY k",
        ],
    ),
    "top": ("MATERIALIZED VIEW", ["SELECT MAX(s) + {} AS s FROM sums", "SELECT k, s FROM sums WHERE k < {}"]),
    "big": ("MATERIALIZED VIEW", ["SELECT k, v FROM good WHERE v > {}"]),
    "counts": ("TABLE", ["SELECT v, COUNT(*) + {} AS n FROM big GROUP BY v", "SELECT v FROM big WHERE k = {}"]),
    "by_weight": ("TABLE", ["SELECT w, COUNT(*) AS n FROM dim WHERE w <> {} GROUP BY w"]),
    "heavy": ("INSERT", ["SELECT k, SUM(v) FROM src GROUP BY k HAVING SUM(v) % 10 > {}"]),
    "copied": ("INSERT", ["SELECT k, s FROM sums WHERE k > {}"]),
    "lifted": ("INSERT", ["SELECT k, w FROM dim WHERE w > {}"]),
}
JOBS = [name for name, (kind, _) in DEFINITIONS.items() if kind in ("TABLE", "INSERT")]

WORKER = """
import itertools, json, os, random, signal, sys, threading, rsqldb
from rsqldb_storage.store import Store
folder, seed, statements, last_write = json.loads(sys.argv[1])
rng, writes, write = random.Random(seed), itertools.count(), Store.write

def write_or_die(store, topic, *given, **options):
    if topic not in ("src", "dim") and next(writes) == last_write:
        os.kill(os.getpid(), signal.SIGKILL)
    return write(store, topic, *given, **options)

def feed():
    while not done.wait(0.02):
        db.produce("src", [{"k": rng.randrange(10), "v": rng.randrange(10)} for _ in range(5)])
        db.produce("dim", [{"k": rng.randrange(10), "w": rng.randrange(10)}])

with rsqldb.connect(folder) as db:
    for job in db.query("SELECT job FROM sys.jobs WHERE status = 'waiting'"):
        db.execute(f"RESUME JOB {job[0]}")
    done, feeder = threading.Event(), threading.Thread(target=feed)
    feeder.start()
    Store.write = write_or_die
    try:
        for sql in statements:
            db.execute(sql)
            print(flush=True)
    finally:
        done.set()
        feeder.join()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def statement(name, query):
    kind = DEFINITIONS[name][0]
    return f"INSERT INTO {name} {query}" if kind == "INSERT" else f"CREATE OR REPLACE {kind} {name} AS {query}"


def random_query(rng, name):
    return rng.choice(DEFINITIONS[name][1]).format(rng.randint(1, 9))


def random_change(rng):
    """Its SQL, and the definition that it gives, if any."""
    name, job = rng.choice(list(DEFINITIONS)), rng.choice(JOBS)
    if rng.random() < 0.3:
        others = [f"REWIND JOB {job} TO {point} CONFIRM" for point in ("EARLIEST", "OFFSET 7")]
        return rng.choice([*others, f"STOP JOB {job}", f"RESUME JOB {job}", "REFRESH MATERIALIZED VIEW sums"]), {}
    query = random_query(rng, name)
    choice = rng.choice(["rebuild", "afresh", *["keep"] * (DEFINITIONS[name][0] == "INSERT")])
    return f"SET 'pipeline.on-change' = '{choice}'; {statement(name, query)}; RESET", {name: query}


def is_stored(db, name, query):
    if DEFINITIONS[name][0] in ("TABLE", "INSERT"):
        ((text,),) = db.query(f"SELECT `sql` FROM sys.jobs WHERE job = '{name}'")
    else:
        ((text,),) = db.query(f"SHOW CREATE VIEW {name}")
    return text.rstrip("; \n").endswith(query)


@pytest.mark.parametrize("seed", [1, 2])
def test_every_table_equals_its_last_definition(tmp_path, seed):
    rng, folder = random.Random(seed), str(tmp_path / "d")
    queries = {name: random_query(rng, name) for name in DEFINITIONS}
    with rsqldb.connect(folder) as db:
        db.execute(TABLES + ";".join(statement(*each) for each in queries.items()))
    for _ in range(3):
        changes = [random_change(rng) for _ in range(8)]
        orders = json.dumps([folder, rng.random(), [sql for sql, _ in changes], rng.randrange(20, 500)])
        worker = subprocess.run([sys.executable, "-c", WORKER, orders], capture_output=True, text=True)
        assert worker.returncode == -signal.SIGKILL, (worker.stderr, changes[len(worker.stdout) :])
        for _, defined in changes[: len(worker.stdout)]:
            queries |= defined
        with rsqldb.connect(folder) as db:
            for _, defined in changes[len(worker.stdout) :][:1]:  # The kill came before or after its commit.
                queries |= {name: query for name, query in defined.items() if is_stored(db, name, query)}
    with rsqldb.connect(folder) as db, duckdb.connect() as oracle:
        for name in DEFINITIONS.keys() - {"good"}:
            db.execute(f"RESUME JOB {name}")
        for name in ("src", "dim"):
            oracle.register(name, db.query(f"SELECT * FROM {name}").to_arrow())
        for name, query in queries.items():
            assert is_stored(db, name, query)
            oracle.execute(f"CREATE VIEW {name} AS {query}")
            result = db.query(f"SELECT * FROM {name}")
            assert sorted(map(tuple, result)) == sorted(oracle.sql(f"FROM {name}").fetchall()), name
            assert not result.warnings
