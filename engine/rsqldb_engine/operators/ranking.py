"""Ranks within partitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from rsqldb_engine.operators.frames import places_within, same_rows, starts_of_runs, with_column
from rsqldb_engine.ordering import SortKey, sort
from rsqldb_engine.state.arrays import Indices, Mask, gather, stable_order
from rsqldb_engine.state.probing import project

Ranking = Literal["row_number", "rank", "dense_rank"]

_PARTITION = "_partition"
_POSITION = "_position"


@dataclass(frozen=True)
class Standings:
    """Rows by partition and then in order."""

    ranking: Ranking
    positions: Indices
    """Where each row is in its frame."""
    partitions: Indices
    peers: Indices
    """A number that rises from row to row, except between rows that share a rank."""

    def filter(self, chosen: Mask) -> "Standings":
        return Standings(self.ranking, self.positions[chosen], self.partitions[chosen], self.peers[chosen])

    def ranks(self) -> Indices:
        places = places_within(self.partitions)
        if self.ranking == "row_number":
            return places + 1
        if self.ranking == "rank":
            return places - places_within(self.peers) + 1
        dense = starts_of_runs(self.peers).cumsum()
        ranks: Indices = dense - dense[np.arange(len(places)) - places] + 1
        return ranks


def arrange(rows: pl.DataFrame, partitions: Indices, order: Sequence[SortKey], ranking: Ranking) -> Standings:
    """Sort rows whose partitions are numbered. Only the order's columns are read."""
    names = [key.column for key in order]
    keys = project(rows, names)
    positions = _sort(keys, partitions, order)
    partitions = partitions[positions]
    if ranking == "row_number":
        return Standings(ranking, positions, partitions, np.arange(len(positions)))
    keys = gather(keys, positions)
    starts = starts_of_runs(partitions)
    if keys.height > 1:
        starts[1:] |= ~same_rows(keys.slice(1), keys.slice(0, keys.height - 1), names)
    return Standings(ranking, positions, partitions, starts.cumsum())


def _sort(keys: pl.DataFrame, partitions: Indices, order: Sequence[SortKey]) -> Indices:
    if not order or keys.height < 2:
        return stable_order(partitions)
    keys = with_column(with_column(keys, _PARTITION, partitions), _POSITION, np.arange(keys.height))
    return sort(keys, [SortKey(_PARTITION), *order]).get_column(_POSITION).to_numpy()
