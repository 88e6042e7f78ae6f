"""The operators that spare a step from reading its whole state give DuckDB's answers, and read little."""

from collections import Counter
from importlib import import_module
from random import Random

import pytest

from rsqldb.sql import planner
from rsqldb_engine.state import probing
from rsqldb_engine.topology import OperatorNode
from tests.sql.sandbox import Sandbox, Stepper
from tests.sql.test_against_duckdb import World, start

TABLES = ("a", "changes", "upserts")
WITH_TIMES = "SELECT *, TO_TIMESTAMP_LTZ(k * 6 + v, 0) AS t, k * 6 + v AS n FROM {table} WHERE k + v IS NOT NULL"


def top_n(random):
    table, limit = random.choice(TABLES), random.choice((1, 2, 5))
    partition = random.choice(("", "PARTITION BY k", "PARTITION BY s"))
    order = ", ".join(
        f"{name} {random.choice(('ASC', 'DESC'))} NULLS {random.choice(('FIRST', 'LAST'))}"
        for name in random.sample("kvs", 3)
    )
    sql = f"SELECT k, v, s FROM {table} QUALIFY ROW_NUMBER() OVER ({partition} ORDER BY {order}) <= {limit}"
    return "LargeTopN", sql, sql


def comparison(random):
    value, bound = random.choice((("v", "AVG(v)"), ("v", "MAX(k)"), ("s", "MIN(s)"), ("k", "COUNT(*) / 2.0")))
    sides = [value, f"(SELECT {bound} FROM {random.choice(TABLES)})"][:: random.choice((1, -1))]
    sql = f"SELECT k, s FROM {random.choice(TABLES)} WHERE {random.choice(('<', '<=', '>', '>=')).join(sides)}"
    return "DynamicFilter", sql, sql


def sessions(random):
    rows, gap = WITH_TIMES.format(table=random.choice(TABLES[1:])), random.choice((1, 3, 6))
    key, window = random.choice(("", "s,")), f"t, INTERVAL '{gap}' SECOND"
    partition = "PARTITION BY s" * bool(key)
    calls = "COUNT(*), SUM(v), MAX(k), COUNT(DISTINCT s)"
    seconds = "TIMESTAMPDIFF(SECOND, TO_TIMESTAMP_LTZ(0, 0), {})".format
    bounds = ", ".join(seconds(f"SESSION_{bound}({window})") for bound in ("START", "END"))
    ours = f"SELECT {key} {calls}, {bounds} FROM ({rows}) GROUP BY {key} SESSION({window})"
    theirs = f"""SELECT {key} {calls}, MIN(n), MAX(n) + {gap} FROM (
        SELECT *, SUM(begins) OVER ({partition} ORDER BY n) AS id FROM (
          SELECT *, COALESCE((n - LAG(n) OVER ({partition} ORDER BY n) > {gap})::INT, 0) AS begins
          FROM ({rows.replace("TO_TIMESTAMP_LTZ", "POWER")}))) GROUP BY {key} id"""
    return "UpdatingSessionAggregate", ours, theirs


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", [top_n, comparison, sessions])
def test_the_result_is_that_of_batch_sql(kind, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("rsqldb.sql.optimizer.order_state"), "LARGE_LIMIT", 0)
    random = Random(seed)
    operator, ours, theirs = kind(random)
    with Sandbox(tmp_path) as sandbox:
        world = World(random, sandbox)
        stepper = start(seed, sandbox, ours)
        connectors = sandbox.database.connector_factory(sandbox.session.settings, result=stepper.sink)
        nodes = planner.lower(stepper.plan, connectors).nodes
        assert operator in {type(node.operator).__name__ for node in nodes if isinstance(node, OperatorNode)}
        for _ in range(10):
            world.change(TABLES)
            stepper.settle()
            assert Counter(stepper.result().rows()) == world.answer(theirs)
        stepper.close()


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM t ORDER BY v DESC LIMIT 15000",
        "SELECT id FROM t WHERE v > (SELECT AVG(v) FROM t)",
        "SELECT COUNT(*), SESSION_END(ts, INTERVAL '1' SECOND) FROM t GROUP BY SESSION(ts, INTERVAL '1' SECOND)",
    ],
)
def test_a_small_step_reads_little_of_a_large_state(sql, tmp_path, monkeypatch):
    def produce(*pairs):
        rows = [f'{{"id": {id_}, "v": {v}, "ts": {v}}}' for id_, v in pairs]
        sandbox.produce("t", rows, keys=[str(id_) for id_, _ in pairs])
        stepper.settle()

    def counting(*arguments):
        found = collect(*arguments)
        read.append(0 if found is None else len(found.probe))
        return found

    collect, read = probing.collect, []
    with Sandbox(tmp_path) as sandbox:
        sandbox.execute("CREATE TABLE t (id INT PRIMARY KEY, v INT, ts TIMESTAMP(3))")
        stepper = Stepper(sandbox, sandbox.plan(sql))
        produce(*((n, n) for n in range(20_000)))
        written = len(stepper.sink.frames)
        monkeypatch.setattr(probing, "collect", counting)
        produce((20_000, 20_000), (10_000, 20_001), (19_000, 5))
        stepper.close()
    assert len(stepper.sink.frames) > written
    assert sum(read) < 300
