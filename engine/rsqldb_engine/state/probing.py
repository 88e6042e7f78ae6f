"""Turns the candidates that sort keys suggest into the exact result, in an order that does not depend on the runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import NO_INDICES, Floats, Indices, Keys, Mask, is_sorted, stable_order
from rsqldb_engine.core.memory import BUDGET
from rsqldb_engine.state.index import Index, Ranges, TooManyRows
from rsqldb_engine.state.runs import searching
from rsqldb_engine.state.runs.sorted_run import SortedRun

ROW_BITS = 40
"""An address is a run's place in its collection, followed by this many bits for the row's place in the run."""

_MANY_PROBES = 256


@dataclass
class Candidates:
    """Rows whose sort keys fit, those of older runs first."""

    rows: pl.DataFrame
    probe: Indices
    addresses: Indices
    keys: Keys


def collect(runs: Sequence[SortedRun], ranges: Ranges, columns: list[str] | None) -> Candidates | None:
    # Searching in the order of the keys is several times faster, as neighbouring searches share cache lines.
    order = stable_order(ranges.low) if len(ranges.low) >= _MANY_PROBES else None
    ranges = ranges if order is None else ranges.take(order)
    pieces, room = [], float("inf") if ranges.max_rows is None else ranges.max_rows
    loaded_bytes = 0
    for place, run in enumerate(runs):
        for hits in searching.search(run, ranges, columns):
            if (room := room - len(hits.owners)) < 0:
                raise TooManyRows
            if run.resident is None:
                loaded_bytes += int(hits.rows.estimated_size()) + 3 * hits.positions.nbytes
                BUDGET.require(loaded_bytes, "the spilled state that one step reads", copies=2)
            pieces.append(searching.Hits(hits.rows, hits.owners, hits.positions + (place << ROW_BITS), hits.keys))
    if not pieces:
        return None
    rows, owners, addresses, keys = searching.joined(pieces)
    return Candidates(rows, owners if order is None else order[owners], addresses, keys)


def same_keys(index: Index, candidates: Candidates, probes: pl.DataFrame) -> Mask | None:
    """Which candidates truly have their probe's key; None if all do, as they nearly always will."""
    same = None
    places = pl.Series(candidates.probe.astype(np.uint32))
    for name in index.key:
        ours, theirs = candidates.rows.get_column(name), probes.get_column(name)[places]
        if not ours.equals(theirs):
            equal = ours.eq_missing(theirs).to_numpy()
            same = equal if same is None else same & equal
    return same


def within(
    index: Index, candidates: Candidates, low: pl.Series | None, high: pl.Series | None
) -> tuple[Floats, Mask | None]:
    """The candidates' exact places in the order, and which of them are truly within their probe's bounds."""
    assert index.order is not None
    if index.order.descending:
        low, high = high, low
    bounds = [(bound, test) for bound, test in ((low, np.greater_equal), (high, np.less_equal)) if bound is not None]
    places, *limits = index.exact_places([candidates.rows.get_column(index.order.column), *(b for b, _ in bounds)])
    inside = None
    for limit, (_, test) in zip(limits, bounds, strict=True):
        inside = both(inside, test(places, limit[candidates.probe]))
    return places, inside


def both(left: Mask | None, right: Mask | None) -> Mask | None:
    return right if left is None else left if right is None else left & right


def canonical(probe: Indices, places: Floats | None, keep: Mask | None) -> Indices:
    """The positions to keep, by probe, then place, then position."""
    order = stable_order(probe)
    if places is not None:
        keys = np.empty(len(probe), np.complex128)
        keys.real, keys.imag = probe[order], places[order]
        if not is_sorted(keys):
            order = order[keys.argsort(kind="stable")]
    return order if keep is None else order[keep[order]]


def limited(order: Indices, probe: Indices, places: Floats, limits: Indices, from_end: bool) -> Indices:
    """Of positions in canonical order, each probe's first (or last) so many, and all that tie with the last of them."""
    if not len(order):
        return NO_INDICES
    probe, places = probe[order], places[order]
    counts = np.bincount(probe, minlength=len(limits))
    ends, taken = counts.cumsum(), np.minimum(counts, limits)
    edge = places.take(ends - taken if from_end else ends - counts + taken - 1, mode="clip")[probe]
    kept: Indices = order[(places >= edge if from_end else places <= edge) & (taken[probe] > 0)]
    return kept
