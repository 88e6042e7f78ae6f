"""Runs an operator on seeded changes, and compares all that it has written with DuckDB's answer."""

import datetime
import math
from collections import Counter
from decimal import Decimal

import duckdb
import polars as pl

from rsqldb_engine.core.batch import TIMESTAMP, WEIGHT
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import REASON, Step
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.state.backend.rocksdb import RocksDbBackend
from rsqldb_engine.state.job import JobState
from rsqldb_engine.state.scope import StateScope

SECOND = 1_000_000
SCHEMA = {
    "id": pl.Int64(),
    "k": pl.String(),
    "j": pl.Int32(),
    "t": TIMESTAMP,
    "n": pl.Int64(),
    "x": pl.Float64(),
    "d": pl.Decimal(10, 2),
    "s": pl.String(),
    "f": pl.Boolean(),
}
RESULT_TYPES = {
    "count": dict.fromkeys([None, "n", "s", "x", "f"], pl.Int64()),
    "sum": {"n": pl.Int64(), "j": pl.Int64(), "x": pl.Float64(), "d": pl.Decimal(38, 2)},
    "avg": dict.fromkeys("nx", pl.Float64()),
    **{name: dict.fromkeys("nxd", pl.Float64()) for name in ("var_pop", "var_samp", "stddev_pop", "stddev_samp")},
    **{name: {column: SCHEMA[column] for column in "nxdsft"} for name in ("min", "max", "first_value", "last_value")},
    "listagg": {"s": pl.String()},
    "array_agg": {column: pl.List(SCHEMA[column]) for column in "ns"},
}
ORDERED = ("first_value", "last_value", "listagg", "array_agg")

_database = duckdb.connect(config={"threads": 1})


class Trial:
    """Checks in each step that only rows of earlier steps are removed, from the output and from the rejects."""

    def __init__(self, operator, *, updating, columns=None):
        self.operator, self.updating, self.columns = operator, updating, columns
        self.state, self._job = StateScope.in_memory(), None
        self.written, self.rejected, self.log, self.reasons, self.counts = Counter(), Counter(), [], [], Counter()
        operator.open(self.state)

    def restore_at_every_step(self, folder):
        """From now on, run from a checkpoint, with no memory to keep rows in."""
        self._disk = RocksDbBackend(folder)
        self._job = JobState("trial", disk=self._disk, memory_limit_bytes=1)
        return self

    def step(self, batch=None, watermark=NO_WATERMARK, now=0):
        step = Step(len(self.log), now)
        if self._job is None:
            self.state.begin_step(now)
        else:
            self._job.write(self._job.snapshot(None))
            self._job = JobState("trial", disk=self._disk, memory_limit_bytes=1)
            self.state = self._job.scope(0)
            self.operator.open(self.state)
            self._job.begin_step(now)
        taken = self.operator.process_batch([batch], step) if batch is not None and batch.height else None
        outputs = [frame for frame in (taken, self.operator.on_watermark(watermark, step)) if frame is not None]
        assert all((WEIGHT in frame) == self.updating for frame in outputs)
        changes = [change for frame in outputs for change in _changes(frame, self.columns)]
        _apply(self.written, changes)
        _apply(self.rejected, [change for each in step.rejected for change in _changes(each.rows, None)])
        self.reasons += [reason for each in step.rejected for reason in each.rows[REASON]]
        self.counts = step.counts
        self.log.append(changes)
        return changes

    @property
    def rows(self):
        return sorted(self.written.elements(), key=_rough)

    def check(self, query, rows, schema=SCHEMA):
        """`query` reads `rows` as the table `input`."""
        _database.register("input", frame_of(rows, schema).to_arrow())
        expected = sorted(map(_hashable, _database.sql(query).fetchall()), key=_rough)
        assert len(self.rows) == len(expected), query
        for ours, theirs in zip(self.rows, expected, strict=True):
            assert all(_close(*pair) for pair in zip(ours, theirs, strict=True)), f"{ours} != {theirs} in {query}"


def frame_of(rows, schema=SCHEMA):
    return pl.DataFrame(rows, schema=schema, orient="row")


def random_row(random, number, time_us):
    def maybe(value):
        return None if random.random() < 0.15 else value

    return (
        number,
        maybe(random.choice("aaaaabc")),
        maybe(random.randrange(3)),
        datetime.datetime(1970, 1, 1) + datetime.timedelta(microseconds=time_us),
        maybe(random.randint(-5, 9) * random.choice([1, 1, 2**33])),
        maybe(random.randint(-20, 20) / 4),
        maybe(Decimal(random.randint(-9, 9) * 35) / 100),
        maybe(random.choice(["", "é", "common prefix 1", "common prefix 2", "z"])),
        maybe(random.random() < 0.6),
    )


def random_changes(random, *, updating, steps=10):
    """Each step's batch, with the rows that are there after it."""
    live, largest = [], random.choice([2, 8, 40])
    numbers = iter(random.sample(range(-500, 500), 1000))
    for _ in range(steps):
        removals = random.choice([0, 1, 3, len(live) // 2, len(live) * (random.random() < 0.3)]) if updating else 0
        removed = [live.pop(random.randrange(len(live))) for _ in range(min(removals, len(live)))]
        count = random.randint(0, largest)
        added = [random_row(random, next(numbers), random.randint(-40, 40) * SECOND) for _ in range(count)]
        live += added
        changes = [(*row, -1) for row in removed] + [(*row, 1) for row in added]
        yield frame_of(changes, {**SCHEMA, WEIGHT: pl.Int8}) if updating else frame_of(added), live


def random_stream(random, *, start_us=-30 * SECOND, tick_us=SECOND, steps=10):
    """Each step's batch, in disorder but not late, with the watermark and all rows after it."""
    rows, watermark, largest = [], start_us, random.choice([2, 8, 40])
    for _ in range(steps):
        times = [watermark + random.randint(0, 20) * tick_us for _ in range(random.randint(0, largest))]
        added = [random_row(random, len(rows) + place, time) for place, time in enumerate(times)]
        rows += added
        watermark += random.choice([0, 1, 3, 7, 30]) * tick_us
        yield frame_of(added), watermark, rows


def random_call(random, output):
    function = random.choice(list(RESULT_TYPES))
    argument, dtype = random.choice(list(RESULT_TYPES[function].items()))
    leading = SortKey(random.choice("jst"), random.random() < 0.5, random.random() < 0.5)
    distinct = argument is not None and function not in ORDERED[:2] and random.random() < 0.3
    order = (SortKey(argument),) if distinct else (leading, SortKey("id"))
    return AggregateCall(
        function=function,
        argument=argument,
        output=output,
        dtype=dtype,
        distinct=distinct,
        filter=random.choice([None, None, "f"]),
        order=order if function in ORDERED else (),
        separator="|",
        skip_nulls=random.random() < 0.5,
    )


def random_calls(random, *, combinable=False):
    calls = [random_call(random, f"out{place}") for place in range(random.randint(1, 7))]
    return [call for call in calls if call.combinable or not combinable]


def call_sql(call):
    name = {"first_value": "first", "last_value": "last"}.get(call.function, call.function)
    arguments = f"{'DISTINCT ' * call.distinct}{call.argument or '*'}" + (", '|'" if name == "listagg" else "")
    order = f" ORDER BY {order_sql(call.order)}" if call.order else ""
    skips = f"{call.argument} IS NOT NULL" if call.skip_nulls and call.function in ORDERED else "true"
    return f"{name}({arguments}{order}) FILTER (WHERE {call.filter or 'true'} AND {skips})"


def order_sql(order):
    return ", ".join(
        f"{key.column} {'DESC' if key.descending else 'ASC'} NULLS {'LAST' if key.nulls_last else 'FIRST'}"
        for key in order
    )


def _changes(frame, columns):
    weights = frame[WEIGHT].to_list() if WEIGHT in frame else [1] * frame.height
    names = columns or [name for name in frame.columns if name != WEIGHT]
    rows = frame.select(names).rows() if names else [()] * frame.height
    return list(zip(map(_hashable, rows), weights, strict=True))


def _apply(table, changes):
    for row, weight in sorted(changes, key=lambda change: change[1]):
        assert weight in (1, -1)
        table[row] += weight
        assert table[row] >= 0, f"{row} was never written"


def _hashable(value):
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def _rough(row):
    return [f"{float(value) + 0:.6g}" if isinstance(value, float | int | Decimal) else str(value) for value in row]


def _close(ours, theirs):
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-7)
    return ours == theirs
