"""How an operator's input must be partitioned when the operator runs on several workers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl


class Numbering(NamedTuple):
    """Marks state that refers to the rows of other state by a number, and not by their key."""

    collection: str
    column: str
    counter: str
    """The value that holds the next number."""


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """An operator's partitioning requirement, and what it does to columns and order."""

    keys: Sequence[Sequence[str]] | None = None
    """For each input, the columns by which rows must be co-partitioned. None: each row can be processed anywhere.

    All state holds one input's keys, unless it goes by `numbering`. The keys of several inputs match by position.
    """
    padded: Collection[int] = ()
    """The inputs whose keys may be NULL or missing in the output, whatever they were."""
    inputs: Sequence[Collection[str]] = ()
    """Each input's columns, where they differ."""
    made: Collection[str] = ()
    """Output columns that do not hold the input's value of that name."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Those of them that hold another input column's value."""
    in_order: Collection[int] = ()
    """The inputs in which the order of one key's rows decides the result."""
    keeps_order: bool = True
    """The order of its output does not depend on the batches, so a reader may count on it."""
    arrival: str | None = None
    """A new column that numbers the rows as they came."""
    only_numbers: bool = False
    """It adds that column to every row, and does nothing else."""
    sorts_by: Collection[str] = ()
    """The columns by which it compares one key's rows."""
    numbering: Numbering | None = None
    local_aggregate: Callable[[pl.DataFrame], pl.DataFrame] | None = None
    """Pre-aggregates a batch before the shuffle, into fewer rows with the same effect."""
    prefilter: Callable[[pl.DataFrame], pl.DataFrame] | None = None
    """Drops rows before the shuffle that would have no effect, whatever other rows come."""
    broadcast_nulls: str | None = None
    """A column that is NULL in the rows which concern every key, so that every worker gets them."""
    table: int | None = None
    """An input that may be broadcast to every worker, so that the other needs no key."""
    hear_latest: tuple[str, Callable[[int], None]] | None = None
    """A time column whose greatest value it must be told, whichever worker gets that row."""
