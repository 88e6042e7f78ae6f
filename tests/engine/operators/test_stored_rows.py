"""Operators that store whole rows must give them back, whatever their types and wherever the state has been."""

from collections import Counter
from datetime import date
from decimal import Decimal
from random import Random

import polars as pl
import pytest

from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.changelog import Changelog
from rsqldb_engine.operators.joins.lookup import LookupJoin
from rsqldb_engine.operators.joins.regular import Join
from rsqldb_engine.operators.joins.side import Side
from rsqldb_engine.operators.nondeterministic import MaterializeNonDeterministic
from rsqldb_engine.operators.ranking.top_n import TopN
from rsqldb_engine.operators.upsert import Upsert
from rsqldb_engine.state.backend.rocksdb import RocksDbBackend
from rsqldb_engine.state.job import JobState

VALUES = {
    "float": pl.Series([float("nan"), float("inf"), 1e308, -1.5, None]),
    "huge": pl.Series([2**62, 2**62 + 1, 2**62 + 2, -(2**63), None]),
    "decimal": pl.Series([Decimal(2**64), Decimal(2**65), Decimal(0), Decimal(-1), None], dtype=pl.Decimal(38, 2)),
    "text": pl.Series(["x" * 70 + "a", "x" * 70 + "b", "", "\0", None]),
    "bytes": pl.Series([b"\xff", b"\xff\0", b"", b"a", None]),
    "boolean": pl.Series([True, False, True, False, None]),
    "date": pl.Series([date(1, 1, 1), date(1970, 1, 1), date(2025, 1, 1), date(9999, 1, 1), None]),
    "array": pl.Series([[1], [1, None], [], [None], None]),
    "row": pl.Series([{"x": 1, "y": "a"}, {"x": 1, "y": None}, {"x": None, "y": None}, {"x": 2, "y": "a"}, None]),
    "map": pl.Series([{"a": 1}, {"a": None}, {"a": 1, "b": 2}, {}, None], dtype=pl.Map(pl.String, pl.Int64)),
    "null": pl.Series([None] * 5),
}


def build(name, dtype):
    schema, other = {"k": dtype, "v": dtype}, {"other_k": dtype, "other_v": dtype}
    sides = Side(schema, ["k"], True), Side(other, ["other_k"], True)
    joined = {"condition": None, "outputs": [*schema, *other], "ttl_us": None, "labels": {}}
    if name == "join":
        return Join(kind="full", left=sides[0], right=sides[1], null_safe=[True], mark=None, **joined)
    if name == "lookup":
        return LookupJoin(kind="left", probe=sides[0], table=sides[1], latest_only=False, **joined)
    if name == "stamp":
        return MaterializeNonDeterministic(schema=schema, updating=True, arrival="arrival", formula=None, labels={})
    if name == "upsert":
        return Upsert(schema=schema, key=["k"], deleted="gone", arrival=None, ttl_us=None)
    if name == "changelog":
        return Changelog(schema=schema, deleted="gone", arrival="arrival", labels={})
    ranked = {"partition": ["k"], "order": [SortKey("v", descending=True)], "limit": 2, "rank": "place"}
    return TopN(schema=schema, ranking=name, updating=True, closing=None, first_wins=False, ttl_us=None, **ranked)


def steps(name, values):
    """Three batches of random rows, and then the removal of each."""
    random = Random(0)
    added = [pl.DataFrame({column: values[random.choices(range(5), k=8)] for column in "kv"}) for _ in range(3)]
    for weight in (1, -1):
        for rows in added:
            if name in ("upsert", "changelog"):
                yield [rows.with_columns(gone=weight < 0)]
                continue
            rows = rows.with_columns(pl.lit(weight, pl.Int8).alias(WEIGHT))
            yield [rows, rows.rename({"k": "other_v", "v": "other_k"})] if name in ("join", "lookup") else [rows]


def run(name, values, disk=None):
    """Each step's changes. With a disk, every step starts from a checkpoint, and with no rows in memory."""
    log, state = [], None
    for number, batches in enumerate(steps(name, values)):
        if state is None:
            state = JobState("job", disk=disk, memory_limit_bytes=None if disk is None else 1)
            operator = build(name, values.dtype)
            operator.open(state.scope(0))
        state.begin_step(number)
        output = operator.process_batch(batches, Step(number, number))
        log.append(
            [] if output is None else list(zip(map(repr, output.drop(WEIGHT).rows()), output[WEIGHT], strict=True))
        )
        if disk is not None:
            state.write(state.snapshot(None))
            state.close()
            state = None
    return log


OPERATORS = ("join", "lookup", "stamp", "upsert", "changelog", "row_number", "rank")


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("name", OPERATORS)
def test_removing_all_rows_takes_back_just_what_was_written(name, kind):
    result, most = Counter(), 0
    for changes in run(name, VALUES[kind]):
        result.subtract(row for row, weight in changes if weight < 0)
        assert min(result.values(), default=0) >= 0
        result.update(row for row, weight in changes if weight > 0)
        most = max(most, result.total())
    assert most > 0
    assert result.total() == 0


@pytest.mark.parametrize("kind", ["text", "map"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_restore_before_every_step_changes_neither_rows_nor_their_order(name, kind, tmp_path):
    disk = RocksDbBackend(tmp_path)
    try:
        assert run(name, VALUES[kind], disk) == run(name, VALUES[kind])
    finally:
        disk.close()
