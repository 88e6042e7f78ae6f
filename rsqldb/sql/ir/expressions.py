"""Typed scalar expressions: plain data, so that plans can be compared, rewritten and stored."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from typing import Literal as OneOf

from rsqldb.common.serde import stored
from rsqldb.common.types import BOOLEAN, SqlType


@stored("Column")
@dataclass(frozen=True)
class Column:
    """A column of a plan. Its id is unique in the whole plan, so moving an expression never renumbers it."""

    id: int
    type: SqlType
    label: str = field(default="", compare=False)
    """What the user calls it."""

    @property
    def name(self) -> str:
        """What the engine calls it."""
        return f"c{self.id}"


@stored("Literal")
@dataclass(frozen=True)
class Literal:
    value: bool | int | float | str | bytes | None
    """The physical value: a DECIMAL's digits as text, days for a DATE, months for MONTHS, and microseconds for
    TIME, timestamps and INTERVAL. Arrays, maps and rows are calls, unless they are NULL."""
    type: SqlType


@stored("Call")
@dataclass(frozen=True)
class Call:
    """A function of the registry. Operators, casts and CASE are functions too."""

    function: str
    arguments: tuple["Expression", ...]
    type: SqlType


PythonKind = OneOf["row", "batch", "table", "aggregate"]
PythonRole = OneOf["call", "add", "result"]


@stored("PythonParameter")
@dataclass(frozen=True)
class PythonParameter:
    name: str
    type: SqlType | None
    """None takes any."""
    takes_null: bool
    optional: bool = False
    repeats: bool = False


@stored("PythonFunction")
@dataclass(frozen=True)
class PythonFunction:
    """A user's function, as a plan knows it."""

    name: str
    kind: PythonKind
    parameters: tuple[PythonParameter, ...]
    result: SqlType
    """For a table function, an array of its rows."""
    deterministic: bool = True
    path: str | None = None
    """`module.function`, unless the program registers it."""
    folder: str | None = field(default=None, compare=False)
    code: Any = field(default=None, compare=False)
    """Put in just before a plan runs, and never stored."""

    def parameter(self, index: int) -> PythonParameter:
        return self.parameters[min(index, len(self.parameters) - 1)]

    def needed(self, count: int) -> list[int]:
        """Those of so many arguments for whose NULL it is not called."""
        return [index for index in range(count) if not self.parameter(index).takes_null]


@stored("PythonCall")
@dataclass(frozen=True)
class PythonCall(Call):
    python: PythonFunction
    role: PythonRole = "call"
    """An aggregate is called to `add` a row to a new accumulator, and for the `result` of a merged one."""


Expression = Column | Literal | Call

MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "="}
"""For each comparison, the one that means the same with its operands swapped."""

TRUE = Literal(True, BOOLEAN)
FALSE = Literal(False, BOOLEAN)


def walk(expression: Expression) -> Iterator[Expression]:
    yield expression
    if isinstance(expression, Call):
        for argument in expression.arguments:
            yield from walk(argument)


def calls_python(expression: Expression) -> bool:
    return any(isinstance(part, PythonCall) for part in walk(expression))


def columns_of(*expressions: Expression | None) -> set[Column]:
    return {part for whole in expressions if whole is not None for part in walk(whole) if isinstance(part, Column)}


def rewrite(expression: Expression, rule: Callable[[Expression], Expression]) -> Expression:
    """Apply a rule to every part, the innermost first."""
    if isinstance(expression, Call):
        expression = replace(expression, arguments=tuple(rewrite(part, rule) for part in expression.arguments))
    return rule(expression)


def substitute(expression: Expression, values: Mapping[Column, Expression]) -> Expression:
    return rewrite(expression, lambda part: values.get(part, part) if isinstance(part, Column) else part)


def conjuncts(condition: Expression) -> list[Expression]:
    if isinstance(condition, Call) and condition.function == "and":
        return [part for argument in condition.arguments for part in conjuncts(argument)]
    return [] if condition == TRUE else [condition]


def all_of(conditions: Iterable[Expression]) -> Expression:
    parts = [part for condition in conditions for part in conjuncts(condition)]
    return Call("and", tuple(parts), BOOLEAN) if len(parts) > 1 else parts[0] if parts else TRUE
