"""The operator for filtering and projection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.core.arrays import project
from rsqldb_engine.core.expressions import CompiledExpressions, TooLarge, evaluate
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import hidden_columns
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator


@dataclass(kw_only=True, eq=False)
class Calc(Operator):
    """Filters rows by the condition, and gives the `keep` columns and the outputs. It is stateless.

    A row that fails is rejected. The outputs are not computed for a row that the condition drops, so it cannot fail
    there.
    """

    condition: CompiledExpressions | None
    outputs: CompiledExpressions | None
    keep: Sequence[str]
    labels: Mapping[str, str]

    def required_distribution(self) -> Distribution:
        if self.outputs is None:
            return Distribution()
        named = zip(self.outputs.names, (output.meta.undo_aliases() for output in self.outputs.outputs), strict=True)
        copies = {name: value.meta.output_name() for name, value in named if value.meta.is_column()}
        return Distribution(made=self.outputs.names, copies=copies)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (batch,) = batches
        assert batch is not None
        rows = batch
        if self.condition is not None:
            tested = evaluate(self.condition, rows, step)
            tested.reject(step, self.labels)
            verdict = tested.verdict()
            if not verdict.any():
                return None
            rows = rows if verdict.all() else rows.filter(verdict)
        keep = [*self.keep, *hidden_columns(rows)]
        if self.outputs is None:
            return project(rows, keep)
        try:
            return evaluate(self.outputs, rows, step, keep, whole=not step.piece_bytes).accepted(step, self.labels)
        except TooLarge as excess:
            step.rejected.clear()
            step.defer(batch, excess.parts)
            return None
