"""Compiled expressions: column computations in which single rows may fail."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import project, stack
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.core.memory import BUDGET, MAX_PIECE_BYTES
from rsqldb_engine.core.pieces import parts_for, payload_bytes, size_bytes
from rsqldb_engine.core.step import REASON, Step

NOW = "_now"
"""An `INSTANT` column with the step's processing time, which a formula with `reads_clock` may read."""

RANDOM = "_random"
"""A UInt64 column of random bits, the same when a step is replayed, which a formula with `reads_random` may read."""

MAX_VALUE_BYTES = 256 << 20
"""A row fails if an expression could build a larger value of it."""

_PIECES_PER_FORMULA = 8
"""A formula's intermediate values may take as much as so many pieces."""

_FAILED = "_failed"
_SIZE = "_size_bytes"
_AS_WRITTEN = pl.QueryOptFlags.none(simplify_expression=True)
"""As in a frame's own methods. Without simplifying, a negated literal gets the wrong type."""


class SizeTerm(NamedTuple):
    """One term of the bound on the memory that a formula takes."""

    stages: int
    """How many stages come before it can be measured. All that it bounds comes after them."""
    measure: str | pl.Expr
    """A column, whose size counts, or an expression that gives a number of bytes for each row."""
    factor: float
    """For all the formula's values together."""
    largest_factor: float
    """For the largest of them."""


class TooLarge(Exception):
    """A formula would take too much memory for these rows at once. They must be cut into so many parts."""

    def __init__(self, parts: int) -> None:
        self.parts = parts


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
    row_bytes: int = 0
    """What its values take for each row, apart from the `size_terms`."""
    size_terms: tuple[SizeTerm, ...] = ()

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


def evaluate(
    formula: CompiledExpressions, frame: pl.DataFrame, step: Step, keep: Sequence[str] = (), *, whole: bool = True
) -> Evaluated:
    """Compute the formula for every row. `keep` names columns of the frame to carry along.

    Rows that would take too much memory are computed part by part or, without `whole`, raise `TooLarge`.
    """
    given = _with_clock_and_random(formula, frame, step)
    return _evaluate(formula, given, frame.columns, keep, step.piece_bytes or MAX_PIECE_BYTES, whole)


def measure(
    formula: CompiledExpressions, rows: pl.DataFrame, limit_bytes: int, value_limit_bytes: int = MAX_VALUE_BYTES
) -> tuple[pl.DataFrame, int, bool]:
    """Compute as many stages as it takes to know that the rest fits.

    Returns the rows with those, their number, and whether the outputs may still be too large. That is so only for
    a single row, which cannot be cut: its values are measured one by one as they are computed.
    """
    total, done = float(formula.row_bytes * rows.height), 0
    for term in (*formula.size_terms, None):
        if total > limit_bytes and rows.height > 1:
            raise TooLarge(parts_for(int(total), limit_bytes))
        stages = len(formula.stages) if term is None else term.stages
        is_large = total > max(limit_bytes, MAX_PIECE_BYTES)
        if stages > done and (is_large or term is not None):
            rows, done = (
                (_with_measured_stages if is_large else _with_stages)(rows, *formula.stages[done:stages]),
                stages,
            )
        if term is None:
            break
        if isinstance(term.measure, str):
            size = float(payload_bytes(rows.get_column(term.measure)))
        else:
            size = float(_with_stages(rows, [term.measure.alias(_SIZE)]).get_column(_SIZE).sum())
        total += term.factor * size
        if term.largest_factor * size > value_limit_bytes:
            raise TooLarge(parts_for(int(total), limit_bytes))
        if rows.height == 1:
            _require_room_for_row(int(size))
    return rows, done, total > max(limit_bytes, MAX_PIECE_BYTES)


def _evaluate(
    formula: CompiledExpressions,
    given: pl.DataFrame,
    inputs: Sequence[str],
    keep: Sequence[str],
    piece_bytes: int,
    whole: bool,
) -> Evaluated:
    try:
        staged, done, is_large = measure(formula, given, _PIECES_PER_FORMULA * piece_bytes)
    except TooLarge as excess:
        if given.height == 1:
            outputs = _evaluate(formula, given.clear(), inputs, keep, piece_bytes, whole).outputs.clear(1)
            kept = [given.get_column(name) for name in keep if name not in formula.names]
            why = pl.Series(REASON, [f"an expression could give a value of more than {MAX_VALUE_BYTES >> 20} MiB"])
            return Evaluated(outputs.with_columns(kept), pl.Series([True]), project(given, inputs).hstack([why]))
        if not whole:
            raise
        slices = given.iter_slices(-(-given.height // excess.parts))
        return _joined(_evaluate(formula, part, inputs, keep, piece_bytes, whole) for part in slices)
    check = () if formula.failed is None else (formula.failed.alias(_FAILED),)
    with_stages = _with_measured_stages if is_large else _with_stages
    computed = with_stages(staged, *formula.stages[done:], (*formula.outputs, *check))
    outputs = project(computed, [*(name for name in keep if name not in formula.names), *formula.names])
    if not check or not (failed := computed.get_column(_FAILED)).any():
        return Evaluated(outputs)
    reason = pl.lit("the expression failed") if formula.reason is None else formula.reason
    staged = computed.with_columns(given.get_columns())  # An output may have taken an input's name.
    failures = staged.filter(failed).with_columns(reason.alias(REASON))
    return Evaluated(outputs, failed, project(failures, [*inputs, REASON]))


def _joined(results: Iterable[Evaluated]) -> Evaluated:
    parts, size = [], 0
    for part in results:
        parts.append(part)
        BUDGET.require(size := size + int(part.outputs.estimated_size()), "the values of an expression")
    outputs = stack([part.outputs for part in parts])
    if not (failures := [part.failures for part in parts if part.failures is not None]):
        return Evaluated(outputs)
    failed = [
        pl.repeat(False, part.outputs.height, eager=True) if part.failed is None else part.failed for part in parts
    ]
    return Evaluated(outputs, pl.concat(failed), stack(failures))


def _with_stages(frame: pl.DataFrame, *stages: Sequence[pl.Expr]) -> pl.DataFrame:
    """As one query, since each has a fixed cost. Unlike `select`, `with_columns` stretches literals to the height."""
    query = frame.lazy()
    for stage in stages:
        query = query.with_columns(stage)
    return query.collect(engine="in-memory", optimizations=_AS_WRITTEN)


def _require_room_for_row(size: int) -> None:
    if size > MAX_PIECE_BYTES:
        BUDGET.require(size, "the values of one row", copies=16)


def _with_measured_stages(row: pl.DataFrame, *stages: Sequence[pl.Expr]) -> pl.DataFrame:
    """One value at a time, so that it raises before they outgrow the memory limit together."""
    given = size_bytes(row)
    size = given if given > MAX_PIECE_BYTES else 0  # So much has been built by earlier stages.
    for stage in stages:
        columns = []
        for value in stage:
            columns.append(_with_stages(row, [value]).get_column(value.meta.output_name()))
            if not value.meta.undo_aliases().meta.is_column():
                _require_room_for_row(size := size + payload_bytes(columns[-1]))
        row = row.with_columns(columns)
    return row


def _with_clock_and_random(formula: CompiledExpressions, frame: pl.DataFrame, step: Step) -> pl.DataFrame:
    if formula.reads_clock:
        frame = frame.hstack([pl.Series(NOW, np.full(frame.height, step.now_us)).cast(INSTANT)])
    if formula.reads_random:
        # The names set apart the formulas of one step.
        seed = [step.seed % 2**64, step.number, zlib.crc32(" ".join(formula.names).encode())]
        bits = np.random.PCG64(seed).random_raw(frame.height)
        frame = frame.with_columns(pl.Series(RANDOM, bits, pl.UInt64))
    return frame
