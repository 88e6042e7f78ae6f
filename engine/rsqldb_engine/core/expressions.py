"""Compiled expressions: column computations in which single rows may fail."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import project
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.core.step import REASON, Step

NOW = "_now"
"""An `INSTANT` column with the step's processing time, which a formula with `reads_clock` may read."""

RANDOM = "_random"
"""A UInt64 column of random bits, the same when a step is replayed, which a formula with `reads_random` may read."""

_FAILED = "_failed"
_AS_WRITTEN = pl.QueryOptFlags.none(simplify_expression=True)
"""As in a frame's own methods. Without simplifying, a negated literal gets the wrong type."""


@dataclass(frozen=True, eq=False)
class CompiledExpressions:
    """Named outputs computed from a batch's columns. None of its expressions may raise, whatever the data."""

    outputs: tuple[pl.Expr, ...]
    stages: tuple[tuple[pl.Expr, ...], ...] = ()
    """Intermediate columns, added stage by stage before the outputs, so that each is computed once."""
    failed: pl.Expr | None = None
    """True, and never null, where a row fails. Such a row's outputs mean nothing."""
    reason: pl.Expr | None = None
    """Why, as text. It is computed for the failed rows alone, and may read the stages."""
    reads_clock: bool = False
    reads_random: bool = False

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(output.meta.output_name() for output in self.outputs)

    @cached_property
    def reads(self) -> frozenset[str]:
        """Every column that an expression names, intermediate ones too."""
        checks = (check for check in (self.failed, self.reason) if check is not None)
        expressions = chain(self.outputs, checks, *self.stages)
        return frozenset(name for expression in expressions for name in expression.meta.root_names())


@dataclass(frozen=True)
class Evaluated:
    """The result of compiled expressions for one frame."""

    outputs: pl.DataFrame
    """One row for each of the frame's, failed or not: the columns that were to be kept, then the outputs."""
    failed: pl.Series | None = None
    """True where a row failed; None if none did."""
    failures: pl.DataFrame | None = None
    """The failed rows as the frame had them, with `REASON`."""

    def reject(self, step: Step, labels: Mapping[str, str]) -> None:
        if self.failures is not None:
            step.reject(self.failures, pl.col(REASON), labels)

    def accepted(self, step: Step, labels: Mapping[str, str]) -> pl.DataFrame:
        """Reject the failed rows, and return the outputs of the others."""
        self.reject(step, labels)
        return self.outputs if self.failed is None else self.outputs.filter(~self.failed)

    def verdict(self) -> pl.Series:
        """Where the last output, a condition, is true and has not failed. It is never null."""
        verdict = self.outputs.to_series(-1).cast(pl.Boolean)
        if verdict.has_nulls():
            verdict = verdict.fill_null(False)
        return verdict if self.failed is None else verdict & ~self.failed


def evaluate(formula: CompiledExpressions, frame: pl.DataFrame, step: Step, keep: Sequence[str] = ()) -> Evaluated:
    """Compute the formula for every row. `keep` names columns of the frame to carry along."""
    given = _with_clock_and_random(formula, frame, step)
    check = () if formula.failed is None else (formula.failed.alias(_FAILED),)
    computed = _with_stages(given, *formula.stages, (*formula.outputs, *check))
    outputs = project(computed, [*(name for name in keep if name not in formula.names), *formula.names])
    if not check or not (failed := computed.get_column(_FAILED)).any():
        return Evaluated(outputs)
    reason = pl.lit("the expression failed") if formula.reason is None else formula.reason
    staged = computed.with_columns(given.get_columns())  # An output may have taken an input's name.
    failures = staged.filter(failed).with_columns(reason.alias(REASON))
    return Evaluated(outputs, failed, project(failures, [*frame.columns, REASON]))


def _with_stages(frame: pl.DataFrame, *stages: Sequence[pl.Expr]) -> pl.DataFrame:
    """As one query, since each has a fixed cost. Unlike `select`, `with_columns` stretches literals to the height."""
    query = frame.lazy()
    for stage in stages:
        query = query.with_columns(stage)
    return query.collect(engine="in-memory", optimizations=_AS_WRITTEN)


def _with_clock_and_random(formula: CompiledExpressions, frame: pl.DataFrame, step: Step) -> pl.DataFrame:
    if formula.reads_clock:
        frame = frame.hstack([pl.Series(NOW, np.full(frame.height, step.now_us)).cast(INSTANT)])
    if formula.reads_random:
        # The names set apart the formulas of one step.
        seed = [step.seed % 2**64, step.number, zlib.crc32(" ".join(formula.names).encode())]
        bits = np.random.PCG64(seed).random_raw(frame.height)
        frame = frame.with_columns(pl.Series(RANDOM, bits, pl.UInt64))
    return frame
