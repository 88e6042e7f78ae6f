"""The operator that computes non-deterministic values once, and stores them so that a retraction gets the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.core.arrays import project
from rsqldb_engine.core.expressions import CompiledExpressions, evaluate
from rsqldb_engine.core.step import REASON, Step
from rsqldb_engine.operators.common.emitted_rows import SERIAL, EmittedRows, SequenceGenerator
from rsqldb_engine.operators.common.frames import hidden_columns, one_batch, weighted, weights_of, where, with_column
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope


@dataclass(kw_only=True, eq=False)
class MaterializeNonDeterministic(Operator):
    """Adds an arrival number, the outputs of expressions that read the clock or random bits, or both.

    Over an append-only input it keeps a counter. Over an updating one it keeps each row with its values until the row
    is retracted, so that the retraction gets the same.
    """

    schema: Mapping[str, pl.DataType]
    updating: bool
    arrival: str | None
    formula: CompiledExpressions | None
    labels: Mapping[str, str]

    def open(self, state: StateScope) -> None:
        self._sequence = SequenceGenerator(state)
        if self.updating:
            self._emitted = EmittedRows(state, list(self.schema))

    def required_distribution(self) -> Distribution:
        made = () if self.formula is None else self.formula.names
        keys = [list(self.schema)] if self.updating or self.arrival else None
        only_numbers = not self.updating and self.formula is None
        return Distribution(
            keys=keys, made=made, keeps_order=not self.updating, arrival=self.arrival, only_numbers=only_numbers
        )

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        if not self.updating:
            return self._append(rows, step)
        added = weights_of(rows) > 0
        rows = project(rows, list(self.schema))
        removals = None if added.all() else self._publish(self._emitted.withdraw(where(rows, ~added)).rows, -1, step)
        additions = self._publish(self._enter(where(rows, added), step), 1, step) if added.any() else None
        return one_batch([removals, additions])

    def _append(self, rows: pl.DataFrame, step: Step) -> pl.DataFrame:
        keep = [*self.schema, *hidden_columns(rows)]
        if self.arrival is not None:
            rows = with_column(rows, self.arrival, self._sequence.take(rows.height))
            keep.append(self.arrival)
        if self.formula is None:
            return project(rows, keep)
        return evaluate(self.formula, rows, step, keep).accepted(step, self.labels)

    def _enter(self, rows: pl.DataFrame, step: Step) -> pl.DataFrame:
        """Store new rows with their values, and with `REASON`, which is NULL unless the formula failed."""
        if self.formula is not None:
            result = evaluate(self.formula, rows, step, list(self.schema))
            reasons = pl.Series(REASON, dtype=pl.String).clear(rows.height)
            if result.failed is not None and result.failures is not None:
                reasons = reasons.scatter(result.failed.arg_true(), result.failures.get_column(REASON))
            rows = result.outputs.hstack([reasons])
        serials = self._sequence.take(rows.height)
        self._emitted.add(rows, serials)
        return with_column(rows, SERIAL, serials)

    def _publish(self, entries: pl.DataFrame, weight: int, step: Step) -> pl.DataFrame | None:
        if not entries.height:
            return None
        names = list(self.schema)
        if self.formula is not None:
            sound = entries.get_column(REASON).is_null().to_numpy()
            failures = project(where(entries, ~sound), [*names, REASON])
            step.reject(weighted(failures, weight), pl.col(REASON), self.labels)
            entries, names = where(entries, sound), [*names, *self.formula.names]
        arrivals = [] if self.arrival is None else [entries.get_column(SERIAL).alias(self.arrival)]
        return weighted(project(entries, names).hstack(arrivals), weight)
