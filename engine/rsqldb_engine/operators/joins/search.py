"""Looks up a batch's join partners in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import NO_INDICES, Indices, gather, stack
from rsqldb_engine.operators.common.frames import integers, starts_of_runs
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.common.multiset import COPIES
from rsqldb_engine.state.index import TooManyRows
from rsqldb_engine.state.indexed_state import IndexedState
from rsqldb_engine.state.probe_result import ProbeResult

MAX_PAIRS = 500_000
"""About so many pairs are looked at together, however many a batch meets."""


def find_in_slices(
    held: IndexedState, probes: pl.DataFrame, low: pl.Series | None = None, high: pl.Series | None = None
) -> Iterator[ProbeResult]:
    """What `held.find` gives, in one or more parts of bounded size that follow the probes' order."""
    try:
        return iter([held.find(probes, low=low, high=high, most_rows=MAX_PAIRS)])
    except TooManyRows:
        return _slices(held, probes, low, high)


def _slices(
    held: IndexedState, probes: pl.DataFrame, low: pl.Series | None, high: pl.Series | None
) -> Iterator[ProbeResult]:
    counts = held.count(probes, low=low, high=high)
    (useful,) = counts.nonzero()
    (starts,) = starts_of_runs((counts.cumsum() - counts)[useful] // MAX_PAIRS).nonzero()
    for part in np.split(useful, starts[1:]):
        bounds = [None if bound is None else bound.gather(part) for bound in (low, high)]
        found = held.find(gather(probes, part), low=bounds[0], high=bounds[1])
        yield replace(found, probe=part[found.probe])


def end_to_end(parts: Sequence[ProbeResult]) -> ProbeResult:
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0],
        rows=stack([part.rows for part in parts]),
        probe=np.concatenate([part.probe for part in parts]),
        addresses=np.concatenate([part.addresses for part in parts]),
    )


def copies_of(found: ProbeResult) -> Indices:
    return integers(found.rows, COPIES) if COPIES in found.rows.columns else np.ones(len(found), np.int64)


class MatchCounts:
    """Sums a number for each stored row that the slices of a search meet, in the order in which they first do."""

    def __init__(self) -> None:
        self.found: ProbeResult | None = None
        self.sums = NO_INDICES

    def add(self, found: ProbeResult, amounts: Indices) -> None:
        if not len(found):
            return
        if self.found is not None:
            amounts = np.concatenate([self.sums, amounts])
            found = end_to_end([self.found, found])
        rows = GroupIndex.of([found.addresses], len(found))
        self.found, self.sums = found.take(rows.first), rows.sum(amounts)
