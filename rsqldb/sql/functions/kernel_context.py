"""The context in which a function's kernel is compiled, through which it says that a row fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from rsqldb.common.types import SqlType
from rsqldb.sql.ir.expressions import Call, Literal
from rsqldb_engine.core.expressions import RANDOM

SHOWN_CHARACTERS = 100


@dataclass(frozen=True, eq=False)
class RowError:
    """A condition under which a row fails, with the reason."""

    condition: pl.Expr
    """True where the row fails; false or null elsewhere."""
    reason: pl.Expr


class Stages:
    """The intermediate columns of compiled expressions, each in the earliest stage that has all it reads."""

    def __init__(self) -> None:
        self.stages: list[list[pl.Expr]] = []
        self.reads_clock = False
        self.random_draws = 0
        self._stage_of: dict[str, int] = {}

    def needed_for(self, expression: pl.Expr) -> int:
        """How many stages must be computed before an expression can be."""
        return max((self._stage_of.get(name, -1) for name in expression.meta.root_names()), default=-1) + 1

    def keep(self, expression: pl.Expr) -> pl.Expr:
        if expression.meta.is_column():
            return expression
        stage = self.needed_for(expression)
        name = f"_part{len(self._stage_of)}"
        self._stage_of[name] = stage
        if stage == len(self.stages):
            self.stages.append([])
        self.stages[stage].append(expression.alias(name))
        return pl.col(name)


def any_error(errors: Sequence[RowError]) -> pl.Expr:
    return pl.any_horizontal(error.condition for error in errors).fill_null(False) if errors else pl.lit(False)


def first_reason(errors: Sequence[RowError]) -> pl.Expr:
    return pl.coalesce(pl.when(error.condition).then(error.reason) for error in errors)


def quoted(text: pl.Expr) -> pl.Expr:
    """A user's text as part of a reason."""
    return pl.concat_str(pl.lit("'"), text.str.head(SHOWN_CHARACTERS), pl.lit("'"))


def fields_of(row: pl.Expr, type_: SqlType) -> list[pl.Expr]:
    """By their places, since Polars would read a name such as `^a$` as a pattern."""
    names = [f"field{index}" for index in range(len(type_.names))]
    return [row.struct.rename_fields(names).struct.field(name) for name in names]


class KernelContext:
    """One call, while it is compiled."""

    def __init__(self, call: Call, stages: Stages, argument_errors: Sequence[Sequence[RowError]]) -> None:
        self.call = call
        self.type = call.type
        self.types = [argument.type for argument in call.arguments]
        self.stages = stages
        self._errors = [*map(list, argument_errors), []]

    @property
    def errors(self) -> list[RowError]:
        """The arguments' errors and then the call's own, so that the first that holds for a row is the cause."""
        return list(dict.fromkeys(error for errors in self._errors for error in errors))

    def constant(self, index: int) -> Any:
        """An argument's value where it is a literal, or else None."""
        argument = self.call.arguments[index] if index < len(self.call.arguments) else None
        return argument.value if isinstance(argument, Literal) else None

    def keep(self, expression: pl.Expr) -> pl.Expr:
        """Compute something once, as a column, for use in several places."""
        return self.stages.keep(expression)

    def fail(self, condition: pl.Expr, *reason: str | pl.Expr) -> None:
        """Fail the rows where the condition is true. What the kernel gives for them must only be harmless."""
        parts = (pl.lit(part) if isinstance(part, str) else part.cast(pl.String) for part in reason)
        self._errors[-1].append(RowError(condition, pl.concat_str(parts, ignore_nulls=True)))

    def may_fail(self, *indexes: int) -> bool:
        return any(self._errors[index] for index in indexes)

    def failed(self, index: int) -> pl.Expr:
        return any_error(self._errors[index])

    def evaluate_only(self, index: int, where: pl.Expr) -> None:
        """Say where SQL would evaluate an argument. Its failures elsewhere do not count."""
        self._errors[index] = [RowError(error.condition & where, error.reason) for error in self._errors[index]]

    def absorb_failures(self, index: int, value: pl.Expr) -> pl.Expr:
        """A value that is NULL where an argument (or, for -1, the call so far) fails, which then fails no row."""
        result = pl.when(~self.failed(index)).then(value) if self.may_fail(index) else value
        self._errors[index] = []
        return result

    def for_elements(self) -> "KernelContext":
        """A context for work inside `list.eval`, where nothing can be kept as a column.

        The caller collects its errors.
        """
        return KernelContext(self.call, _NoStages(), [])

    def random_bits(self) -> pl.Expr:
        """64 random bits, others for each use: the row's own, stirred by SplitMix64."""
        self.stages.random_draws += 1
        bits = self.keep(pl.col(RANDOM) + pl.lit(self.stages.random_draws * 0x9E3779B97F4A7C15 % 2**64, pl.UInt64))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = self.keep((bits ^ (bits // 2**shift)) * pl.lit(factor, pl.UInt64))
        return bits


class _NoStages(Stages):
    def keep(self, expression: pl.Expr) -> pl.Expr:
        return expression
