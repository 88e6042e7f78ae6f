"""The operator for UNION ALL."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.core.arrays import project
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import hidden_columns, weighted
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator


@dataclass(kw_only=True, eq=False)
class Union(Operator):
    """Gives the rows of all its inputs, input by input. It keeps nothing."""

    columns: Sequence[str]
    updating: bool
    """Whether the output is, as it must be if any input is."""

    def required_distribution(self) -> Distribution:
        return Distribution()

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        parts = [project(rows, [*self.columns, *hidden_columns(rows)]) for rows in batches if rows is not None]
        if self.updating:
            parts = [rows if WEIGHT in rows.columns else weighted(rows, 1) for rows in parts]
        hidden = {name: rows.schema[name] for rows in parts for name in hidden_columns(rows)}
        return pl.concat(self._with_all(hidden, rows) for rows in parts)

    def _with_all(self, hidden: dict[str, pl.DataType], rows: pl.DataFrame) -> pl.DataFrame:
        missing = [pl.lit(None, dtype).alias(name) for name, dtype in hidden.items() if name not in rows.columns]
        return project(rows.with_columns(missing) if missing else rows, [*self.columns, *hidden])
