"""The operator for UNNEST."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import gather, project
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import hidden_columns, places_within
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
        fields = values.struct.unnest().get_columns() if self.fields else [values]
        columns = [field.alias(name) for field, name in zip(fields, self.elements, strict=True)]
        if self.ordinal is not None:
            ordinals = pl.Series(self.ordinal, places_within(owner) + 1, pl.Int32)
            columns.append(ordinals.scatter(np.flatnonzero(lengths[owner] == 0), None))
        return gather(kept, owner).hstack(columns)
