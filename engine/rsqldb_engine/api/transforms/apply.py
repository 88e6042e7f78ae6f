"""The operator that runs the user's expressions and functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.api.udf.calling import Called
from rsqldb_engine.api.udf.functions import Calculation, shown
from rsqldb_engine.core.arrays import gather, project
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import hidden_columns, where
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator


@dataclass(kw_only=True, eq=False)
class Apply(Operator):
    """Gives the `keep` columns and the outputs, and rejects the rows for which one fails. It keeps nothing."""

    outputs: Mapping[str, Calculation]
    keep: Sequence[str]
    labels: Mapping[str, str]

    def required_distribution(self) -> Distribution:
        return Distribution(made=list(self.outputs))

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        for name, calculation in self.outputs.items():
            called = calculation.of(shown(rows, self.labels))
            rows = accepted(rows.hstack([called.values.alias(name)]), called, self.labels, step)
        return project(rows, [*self.keep, *self.outputs, *hidden_columns(rows)])


def accepted(rows: pl.DataFrame, called: Called, labels: Mapping[str, str], step: Step) -> pl.DataFrame:
    """Reject the rows that failed, and give the others."""
    if not called.errors:
        return rows
    reject(rows, called.errors, labels, step)
    return where(rows, ~called.failed)


def reject(rows: pl.DataFrame, errors: Mapping[int, str], labels: Mapping[str, str], step: Step) -> None:
    if errors:
        places = pl.Series(sorted(errors))
        step.reject(gather(rows, places.to_numpy()), pl.lit(pl.Series([errors[place] for place in places])), labels)
