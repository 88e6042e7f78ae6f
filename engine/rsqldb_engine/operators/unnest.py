"""The operator for UNNEST."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, project
from rsqldb_engine.core.expressions import CompiledExpressions, evaluate
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import hidden_columns, places_within, starts_of_runs
from rsqldb_engine.operators.common.groups import take_or_null
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator


@dataclass(kw_only=True, eq=False)
class Unnest(Operator):
    """Gives each row once for every element of its array or entry of its map. It keeps nothing."""

    array: str
    keep: Sequence[str]
    elements: Sequence[str]
    ordinal: str | None
    """A column for the element's place, counted from 1."""
    outer: bool
    """A row without elements is given once, with NULLs."""
    fields: bool
    """The element's fields, or the entry's key and value, become the `elements` columns."""
    condition: CompiledExpressions | None = None
    """With `outer`: only the elements that meet it count."""
    labels: Mapping[str, str] = field(default_factory=dict)

    def required_distribution(self) -> Distribution:
        return Distribution(made=[*self.elements, *filter(None, [self.ordinal])])

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        arrays = rows.get_column(self.array)
        if isinstance(arrays.dtype, pl.Map):
            arrays = arrays.map.entries()
        lengths = arrays.list.len().fill_null(0).to_numpy().astype(np.int64)
        copies = np.maximum(lengths, 1) if self.outer else lengths
        kept = project(rows, [*self.keep, *hidden_columns(rows)])
        if step.defer_copies(rows, kept, copies):
            return None
        owner = np.repeat(np.arange(rows.height), copies)
        values = arrays.explode(empty_as_null=self.outer, keep_nulls=self.outer)
        parts = values.struct.unnest().get_columns() if self.fields else [values]
        columns = [part.alias(name) for part, name in zip(parts, self.elements, strict=True)]
        if self.ordinal is not None:
            ordinals = pl.Series(self.ordinal, places_within(owner) + 1, pl.Int32)
            columns.append(ordinals.scatter(np.flatnonzero(lengths[owner] == 0), None))
        if self.condition is None:
            return gather(kept, owner).hstack(columns)
        (real,) = lengths[owner].nonzero()
        matches = self._matches(rows, owner, columns, real, step)
        is_shown = starts_of_runs(owner) & (np.bincount(owner[matches], minlength=rows.height) == 0)[owner]
        places = np.full(len(owner), -1)
        is_shown[matches], places[matches] = True, matches
        return gather(kept, owner[is_shown]).hstack([take_or_null(column, places[is_shown]) for column in columns])

    def _matches(
        self, rows: pl.DataFrame, owner: Indices, columns: list[pl.Series], real: Indices, step: Step
    ) -> Indices:
        """Those of the `real` elements that meet the condition. One for which it fails is rejected."""
        assert self.condition is not None
        read = [name for name in rows.columns if name in self.condition.reads] + hidden_columns(rows)
        pairs = gather(project(rows, list(dict.fromkeys(read))), owner[real])
        pairs = pairs.hstack([take_or_null(column, real) for column in columns])
        tested = evaluate(self.condition, pairs, step)
        tested.reject(step, {name: label for name, label in self.labels.items() if name in pairs})
        return real[tested.verdict()]
