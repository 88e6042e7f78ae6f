"""Random change streams, and a driver that holds an operator to the rules of batches."""

from collections import Counter
from types import SimpleNamespace

import polars as pl

from rsqldb_engine.core.batch import WEIGHT, WEIGHT_TYPE
from rsqldb_engine.core.step import REASON, Step
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.state.scope import StateScope

BATCH_SIZES = (1, 3, 12, 40)


def frame(schema, rows, weights=None):
    """A batch, or None if there are no rows."""
    if not rows:
        return None
    batch = pl.DataFrame(rows, schema=schema, orient="row") if schema else pl.DataFrame(height=len(rows))
    return batch if weights is None else batch.hstack([pl.Series(WEIGHT, weights, WEIGHT_TYPE)])


class Changes:
    """A stream of rows from `make_row`. `rows` holds those that stand, in their order of arrival."""

    def __init__(self, random, schema, make_row, updating):
        self.random, self.schema, self.make_row, self.updating = random, schema, make_row, updating
        self.rows = []

    def batch(self, max_rows):
        size = self.random.randint(0, max_rows)
        removals = self.random.randint(0, min(size, len(self.rows))) if self.updating else 0
        changes = [(self.rows.pop(self.random.randrange(len(self.rows))), -1) for _ in range(removals)]
        changes += [(self.make_row(), 1) for _ in range(size - removals)]
        self.random.shuffle(changes)
        self.rows += [row for row, weight in changes if weight > 0]
        weights = [weight for _, weight in changes] if self.updating else None
        return frame(self.schema, [row for row, _ in changes], weights)


class Driver:
    """Runs an operator step by step, and sums up its output in `result` and its rejected rows in `rejects`."""

    def __init__(self, operator, columns, *, updating):
        self.operator, self.columns, self.updating = operator, list(columns), updating
        self.state = StateScope.in_memory()
        self.collections = {}
        operator.open(SimpleNamespace(collection=self._name_collection, value=self.state.value))
        self.result, self.rejects, self.counts = Counter(), Counter(), Counter()
        self.log = []

    def step(self, *batches, watermark_us=NO_WATERMARK, now_us=0):
        """Return the step's changes, as pairs of a row and its weight."""
        step = Step(len(self.log), now_us)
        self.state.begin_step(now_us)
        taken = self.operator.process_batch(batches, step) if any(batch is not None for batch in batches) else None
        changes = []
        for output in (taken, self.operator.on_watermark(watermark_us, step)):
            if output is not None and output.height:
                assert sorted(output.columns) == sorted([*self.columns, *([WEIGHT] if self.updating else [])])
                changes += _changes(output, self.columns)
        _apply(self.result, changes)
        _apply(self.rejects, [c for part in step.rejected for c in _changes(part.rows, [*part.labels, REASON])])
        self.counts += step.counts
        self.log.append(changes)
        return changes

    def rows_held(self, *names):
        """How many rows can still be found in these collections."""
        return sum(rows.height for name in names for rows in self.collections[name].scan())

    def _name_collection(self, name, *arguments, **options):
        self.collections[name] = self.state.collection(name, *arguments, **options)
        return self.collections[name]


def _changes(batch, columns):
    rows = batch.select(columns).rows() if columns else [()] * batch.height
    if WEIGHT not in batch.columns:
        return [(row, 1) for row in rows]
    assert batch.schema[WEIGHT] == WEIGHT_TYPE
    return list(zip(rows, batch[WEIGHT], strict=True))


def _apply(total, changes):
    for row, weight in sorted(changes, key=lambda change: change[1]):
        assert weight in (-1, 1)
        total[row] += weight
        assert total[row] >= 0, f"{row} is removed, but no earlier step added it"
        if not total[row]:
            del total[row]
