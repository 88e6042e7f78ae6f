"""Computes ranks within partitions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, gather, project, stable_order
from rsqldb_engine.core.ordering import SortKey, sort
from rsqldb_engine.operators.common.frames import integers, places_within, same_rows, starts_of_runs, with_column
from rsqldb_engine.state.index import Index

Ranking = Literal["row_number", "rank", "dense_rank"]

_TIE = "_tie"
_POSITION = "_position"


@dataclass(frozen=True)
class RankedRows:
    """Rows sorted by partition and then by the order, with their peers marked."""

    ranking: Ranking
    positions: Indices
    """Where each row is in its frame."""
    partitions: Indices
    peers: Indices
    """A number that rises from row to row, except between rows that share a rank."""

    def filter(self, chosen: Mask) -> "RankedRows":
        return RankedRows(self.ranking, self.positions[chosen], self.partitions[chosen], self.peers[chosen])

    def ranks(self) -> Indices:
        places = places_within(self.partitions)
        if self.ranking == "row_number":
            return places + 1
        if self.ranking == "rank":
            return places - places_within(self.peers) + 1
        dense = starts_of_runs(self.peers).cumsum()
        ranks: Indices = dense - dense[np.arange(len(places)) - places] + 1
        return ranks


def arrange(
    rows: pl.DataFrame, partitions: Indices, order: Sequence[SortKey], ranking: Ranking, limit: int, sure: int = 0
) -> RankedRows:
    """Sort rows whose partitions are numbered. Only the order's columns are read.

    Rows that rank beyond `limit` may be left out, except for the first `sure` rows of the frame.
    """
    keys = project(rows, [key.column for key in order])
    rough = _by_first_column(keys, partitions, order)
    best_ranks = (replace(rough, ranking=ranking) if ranking == "dense_rank" else rough).ranks()
    rough = rough.filter((best_ranks <= limit) | (rough.positions < sure))
    positions, starts = rough.positions, starts_of_runs(rough.peers)
    (tied,) = (~starts | ~np.roll(starts, -1)).nonzero()
    if order and len(tied):
        ties = gather(keys, positions[tied])
        ties = with_column(with_column(ties, _TIE, rough.peers[tied]), _POSITION, positions[tied])
        ties = sort(ties, [SortKey(_TIE), *order])
        positions[tied] = integers(ties, _POSITION)
        if ranking != "row_number":
            starts[tied[1:]] |= ~same_rows(ties.slice(1), ties.slice(0, len(tied) - 1), keys.columns)
    return RankedRows(ranking, positions, rough.partitions, starts.cumsum())


def _by_first_column(keys: pl.DataFrame, partitions: Indices, order: Sequence[SortKey]) -> RankedRows:
    """A quick sort by one float for each row. It settles most rows; those that it leaves as peers may not be."""
    places = np.zeros(len(partitions), np.complex128)
    places.real = partitions
    if order and keys.height > 1:
        places.imag = Index((), order[0], order_first=False).places(keys.to_series())
    positions = stable_order(places)
    return RankedRows("rank", positions, partitions[positions], starts_of_runs(places[positions]).cumsum())


def deciding(order: Sequence[SortKey], partition: Sequence[str]) -> list[SortKey]:
    """The order without the columns that are the same throughout a partition, or that it has named before."""
    keys: dict[str, SortKey] = {}
    for key in order:
        if key.column not in partition:
            keys.setdefault(key.column, key)
    return list(keys.values())
