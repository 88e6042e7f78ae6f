"""A Python aggregate gives what the built-in ones give, in every operator, and across restores."""

import json
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import rsqldb
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.statements.functions import register
from rsqldb.sql import planner
from rsqldb.sql.functions.python.accumulators import Accumulator
from rsqldb.sql.parser.script import parse_script
from tests.sql.sandbox import Sandbox, Stepper


@dataclass
class Summary:
    total: int = 0
    seen: set = field(default_factory=set)

    def add(self, value: int):
        self.total += 12 // value
        self.seen.add(value)

    def merge(self, other):
        self.total += other.total
        self.seen |= other.seen

    def result(self) -> int | None:
        return self.total * 10 + len(self.seen) if self.seen else None


QUERIES = [
    "SELECT k, {a} FROM appended GROUP BY k",
    "SELECT k, {a} FROM upserted GROUP BY ROLLUP (k) HAVING {a} > 60",
    "SELECT {a} FROM appended WHERE k < 0",
    "SELECT k, HOP_END(ts, INTERVAL '2' SECOND, INTERVAL '6' SECOND), {a} FROM appended"
    " GROUP BY k, HOP(ts, INTERVAL '2' SECOND, INTERVAL '6' SECOND)",
    "SELECT k, SESSION_START(ts, INTERVAL '2' SECOND), {a} FROM appended GROUP BY k, SESSION(ts, INTERVAL '2' SECOND)",
    "SELECT ts, {w} FROM appended WINDOW w AS (PARTITION BY k ORDER BY ts)",
    "SELECT id, {w} FROM upserted WINDOW w AS (ORDER BY id ROWS BETWEEN 2 PRECEDING AND CURRENT ROW)",
]


@pytest.mark.parametrize("query", QUERIES)
def test_against_built_in_aggregates(tmp_path, query):
    chance = random.Random(7)
    messages = [
        {"id": chance.randrange(6), "k": chance.randrange(2), "v": chance.choice([None, 1, 2, 3, 4]), "ts": n * 1000}
        for n in range(24)
    ]
    own = query.format(a="summary(v) FILTER (WHERE id > 0)", w="summary(v) OVER w")
    built_in = query.format(
        a="SUM(12 / v) FILTER (WHERE id > 0) * 10 + COUNT(DISTINCT v) FILTER (WHERE id > 0)",
        w="SUM(12 / v) OVER w * 10 + COUNT(DISTINCT v) OVER w",
    )
    with Sandbox(tmp_path) as sandbox:
        register(sandbox.database, Summary)
        sandbox.execute("""
            CREATE TABLE appended (id INT, k INT, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('topic' = 't');
            CREATE TABLE upserted (id INT PRIMARY KEY, k INT, v INT) WITH ('topic' = 't');
        """)
        sandbox.produce("t", [json.dumps(message) for message in messages])
        prepared = PreparedScript(sandbox.session)
        plan = planner.plan_select(parse_script(own)[0].body.query, prepared.catalog, prepared.plan_settings)
        stepper = Stepper(sandbox, plan, restores=True, max_rows=7)
        stepper.settle("drain")
        expected = Counter(row for frame in sandbox.execute(built_in) for row in frame.rows())
        assert expected and Counter(stepper.result().rows()) == expected


def test_a_row_that_raises_leaves_its_group(db):
    db.function(Summary)
    assert list(db.query("SELECT summary(v) FROM (VALUES (0), (6), (12)) AS t (v)")) == [(32,)]
    assert [row[0][:26] for row in db.query("SELECT reason FROM sys.rejects")] == ["Summary: ZeroDivisionError"]


def test_a_merge_that_raises_rejects_its_group(db):
    @db.function
    class Lonely(Summary):
        def merge(self, other):
            raise ValueError("one is enough")

    assert list(db.query("SELECT v, lonely(v) FROM (VALUES (6), (6), (12)) AS t (v) GROUP BY v")) == [(12, 11)]
    ((reason,),) = db.query("SELECT reason FROM sys.rejects")
    assert "ValueError: one is enough" in reason


def test_what_an_accumulator_can_keep():
    class Keeper:
        def add(self, value):
            self.value = value

        def result(self):
            return self.value

    accumulator = Accumulator(Keeper)
    kept = [None, 2**70, (1, b"a"), {1: {"x"}}, Counter("aab"), Decimal("1.10"), datetime.now(UTC), timedelta(-1, 1, 1)]
    restored = accumulator.result(accumulator.add(kept))
    assert restored == kept and list(map(type, restored)) == list(map(type, kept))
    assert list({0, 8}) != list({8, 0}) and accumulator.add({0, 8}) == accumulator.add({8, 0})
    with pytest.raises(TypeError, match="cannot hold a complex"):
        accumulator.add(1j)


@pytest.mark.parametrize("sql", ["SELECT 1 WHERE summary(1) > 0", "SELECT summary(DISTINCT 1)"])
def test_wrong_calls(db, sql):
    db.function(Summary)
    with pytest.raises(rsqldb.SqlError, match="aggregate"):
        db.query(sql)
