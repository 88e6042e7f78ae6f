"""The steps of a JSON path, and the conditions of its filters."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Slice:
    """The elements from `start` up to `stop`, counted as in Python."""

    start: int | None
    stop: int | None


@dataclass(frozen=True)
class Several:
    """The elements at some indexes, in their order."""

    indexes: tuple[int, ...]


@dataclass(frozen=True)
class Descendants:
    """The value, and all that it holds at any depth, in the order of the text."""


@dataclass(frozen=True)
class Filter:
    """The elements of an array for which a condition holds; an object itself, if it holds for that."""

    condition: Condition


@dataclass(frozen=True)
class Operand:
    """A value in a condition, reached from the item that is tested, or from the document's root."""

    steps: tuple[str | int, ...]
    from_root: bool = False
    is_length: bool = False


@dataclass(frozen=True)
class Comparison:
    operator: str
    left: Operand | str
    right: Operand | str
    """A constant is its JSON."""


@dataclass(frozen=True)
class Connective:
    operator: str
    """`&&`, `||` or `!`."""
    operands: tuple[Condition, ...]


Condition = Operand | Comparison | Connective
"""An operand alone holds where there is such a value."""

Step = str | int | Slice | Several | Descendants | Filter | None
"""Text is a key, a number is an index, and None stands for every member."""
