"""A stack machine for the parts of `DEFINE` conditions that combine values of several rows.

All that depends on a single row is computed beforehand, on whole columns, as an *operand*. The machine compares
operands and does plain arithmetic on them. Where it cannot be exact, as on an overflow, its result is `UNKNOWN`, and
the condition is computed as any other expression is.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.core.arrays import Indices, Mask, physical
from rsqldb_engine.kernels import Out, subroutine

States = NDArray[np.uint8]
KNOWN, NULL, UNKNOWN = 0, 1, 2
"""The state of a value."""

LARGEST = 2**62 - 1
"""No sum of two such integers wraps around."""
LESS, EQUAL, GREATER = 1, 2, 4
WORDS = 4
"""An instruction is an operation and three arguments."""

Operands = tuple[Indices, States, int]
"""The values and states of all operands, one after the other, and the length of each. The last row stands for none."""

Mapped = tuple[Out[Indices], Out[Indices], Out[Indices], Out[Indices], int]
"""The rows of an attempt: how many each variable has, and which; each aggregate's value and number of values after each
of its rows; and the length of each of those lists. The last variable has all rows."""


class Op(IntEnum):
    """Arithmetic takes two arguments: whether the values are floats, and the largest integer that it may give."""

    LOAD = 0
    """An operand, in the row of a variable that is so many before its last or, if negative, that far from its start."""
    CONSTANT = 1
    AGGREGATE = 2
    COUNT = 3
    GIVE_UP = 4
    NOT = 5
    IS_NULL = 6
    TO_FLOAT = 7
    ABS = 8
    AND = 9
    OR = 10
    COMPARE = 11
    """Its second argument has the bits of the outcomes that count as true."""
    ADD = 12
    SUBTRACT = 13
    MULTIPLY = 14
    DIVIDE = 15
    DIVIDE_ROUNDED = 16


class Fold(IntEnum):
    """An aggregate is four words too: its fold, its variable, its operand, and whether that has floats."""

    COUNT = 0
    SUM = 1
    MIN = 2
    MAX = 3


def as_operands(columns: Sequence[pl.Series], failed: Mask | None, height: int) -> Operands:
    """Texts become their ranks among all texts."""
    values, states = np.zeros((len(columns), height), np.int64), np.zeros((len(columns), height), np.uint8)
    if texts := [place for place, column in enumerate(columns) if column.dtype == pl.String]:
        values[texts] = physical(pl.concat([columns[place] for place in texts]).rank("dense")).reshape(-1, height)
    for place, column in enumerate(columns):
        if column.dtype.is_float():
            numbers = physical(column).astype(np.float64, copy=False)
            values[place], states[place] = numbers.view(np.int64), UNKNOWN * ~np.isfinite(numbers)
        elif place not in texts:
            whole = column.to_physical().clip(-LARGEST - 1, LARGEST + 1) if column.dtype.is_decimal() else column
            values[place] = physical(whole.cast(pl.Int64))
            states[place, (values[place] > LARGEST) | (values[place] < -LARGEST)] = UNKNOWN
        if column.has_nulls():
            states[place, column.is_null().to_numpy()] = NULL
    if failed is not None:
        states[:, failed] = UNKNOWN
    return values.ravel(), states.ravel(), height


@subroutine
def _float(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@subroutine
def _bits(number: float) -> int:
    return np.float64(number).view(np.int64)  # type: ignore[return-value]


@subroutine
def _ordering(left: int, right: int, are_floats: int) -> int:
    if are_floats:
        return LESS if _float(left) < _float(right) else GREATER if _float(left) > _float(right) else EQUAL
    return LESS if left < right else GREATER if left > right else EQUAL


@subroutine
def _arithmetic(op: int, left: int, right: int, are_floats: int, largest: int) -> tuple[int, int]:
    """A value and its state."""
    if are_floats:
        a, b = _float(left), _float(right)
        number = a + b if op == Op.ADD else a - b if op == Op.SUBTRACT else a * b if op == Op.MULTIPLY else a / b
        return _bits(number), KNOWN if np.isfinite(number) else UNKNOWN
    if op == Op.ADD or op == Op.SUBTRACT:
        result = left + right if op == Op.ADD else left - right
    elif op == Op.MULTIPLY:
        result = left * right if abs(float(left) * float(right)) < LARGEST else LARGEST + 1
    elif right:
        size = (abs(left) + (abs(right) // 2 if op == Op.DIVIDE_ROUNDED else 0)) // abs(right)
        result = size if (left < 0) == (right < 0) else -size
    else:
        result = LARGEST + 1
    return result, KNOWN if abs(result) <= largest else UNKNOWN


@subroutine
def map_row(row: int, variable: int, aggregates: Indices, operands: Operands, mapped: Mapped) -> None:
    """Add a row to a variable and its aggregates. An aggregate with a negative number of values is unknown."""
    values, states, height = operands
    counts, rows, totals, tallies, length = mapped
    everything = len(counts) - 1
    for owner in (variable, everything):
        rows[owner * length + counts[owner]] = row
        counts[owner] += 1
    for at in range(0, len(aggregates), WORDS):
        fold, owner, are_floats = aggregates[at], aggregates[at + 1], aggregates[at + 3]
        if owner != variable and owner != everything:
            continue
        here, cell = at // WORDS * length + counts[owner], aggregates[at + 2] * height + row
        total, tally = (totals[here - 1], tallies[here - 1]) if counts[owner] > 1 else (0, 0)
        state = UNKNOWN if tally < 0 else np.int64(states[cell])
        if state == KNOWN and tally and fold == Fold.SUM:
            total, state = _arithmetic(Op.ADD.value, total, values[cell], are_floats, LARGEST)
        elif state == KNOWN and (
            not tally or _ordering(values[cell], total, are_floats) == (LESS if fold == Fold.MIN else GREATER)
        ):
            total = values[cell]
        totals[here], tallies[here] = total, -1 if state == UNKNOWN else tally + (state == KNOWN)


@subroutine
def run(code: Indices, first: int, end: int, operands: Operands, mapped: Mapped, stack: Out[Indices]) -> int:
    """1 if a condition is true, 0 if it is false or NULL, or `UNKNOWN`. The stack holds pairs of value and state."""
    values, states, height = operands
    counts, rows, totals, tallies, length = mapped
    top = -2
    for at in range(first, end, WORDS):
        op, a, b, c = code[at], code[at + 1], code[at + 2], code[at + 3]
        value, state = a, KNOWN
        if op == Op.LOAD:
            nth = counts[b] - 1 - c if c >= 0 else -1 - c
            cell = a * height + (rows[b * length + nth] if 0 <= nth < counts[b] else height - 1)
            value, state = values[cell], states[cell]
        elif op == Op.AGGREGATE or op == Op.COUNT:
            tally = tallies[a * length + counts[b]] if counts[b] else 0
            value = tally if op == Op.COUNT else totals[a * length + counts[b]]
            state = UNKNOWN if tally < 0 else NULL if op == Op.AGGREGATE and not tally else KNOWN
        elif op == Op.GIVE_UP:
            state = UNKNOWN
        elif op >= Op.AND:
            left, right, left_state, right_state = stack[top - 2], stack[top], stack[top - 1], stack[top + 1]
            top, state = top - 4, max(left_state, right_state)
            if op == Op.AND or op == Op.OR:
                decisive = 1 if op == Op.OR else 0
                if (left_state == KNOWN and left == decisive) or (right_state == KNOWN and right == decisive):
                    value, state = decisive, KNOWN
                else:
                    value = 1 - decisive
            elif op == Op.COMPARE:
                value = 1 if _ordering(left, right, a) & b else 0
            elif state == KNOWN:
                value, state = _arithmetic(op, left, right, a, b)
        elif op != Op.CONSTANT:
            value, state, top = stack[top], stack[top + 1], top - 2
            if op == Op.NOT:
                value = 1 - value
            elif op == Op.IS_NULL:
                value, state = 1 if state == NULL else 0, UNKNOWN if state == UNKNOWN else KNOWN
            elif op == Op.TO_FLOAT:
                value = _bits(float(value))
            elif a:
                value = _bits(abs(_float(value)))
            else:
                value = abs(value)
                state = UNKNOWN if state == KNOWN and value > b else state
        top += 2
        stack[top], stack[top + 1] = value, state
    return int(stack[0]) if stack[1] == KNOWN else 0 if stack[1] == NULL else UNKNOWN
