"""Sorts stored rows and added ones together, for `OVER`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, gather, project
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.operators.common.groups import GroupIndex, sort_indices
from rsqldb_engine.operators.over.functions import Seeds
from rsqldb_engine.operators.over.layout import FrameLayout


@dataclass(frozen=True)
class Arrangement:
    partition: Sequence[str]
    order: Sequence[SortKey]
    """It decides which rows are peers."""
    ties: Sequence[SortKey]

    @property
    def total_order(self) -> list[SortKey]:
        return [*self.order, *self.ties]


@dataclass(frozen=True)
class SortedRanges:
    stored: pl.DataFrame
    layout: FrameLayout
    sources: Indices
    """Where each row is among the stored rows, followed by the added ones."""

    @classmethod
    def of(cls, stored: pl.DataFrame, added: pl.DataFrame, arrangement: Arrangement) -> Self:
        rows = project(stored, added.columns).vstack(added)
        partitions = GroupIndex.by(rows, arrangement.partition).ids
        sources = sort_indices(rows, arrangement.total_order, partitions)
        return cls(stored, FrameLayout(gather(rows, sources), partitions[sources], arrangement.order), sources)

    @property
    def added(self) -> Mask:
        return self.sources >= self.stored.height

    def only(self, places: Indices) -> "SortedRanges":
        if len(places) == len(self.sources):
            return self
        return SortedRanges(self.stored, self.layout.only(places), self.sources[places])

    def seeds(self, unchanged: Mask, running: Sequence[str]) -> Seeds:
        (places,) = unchanged.nonzero()
        return Seeds(places, gather(project(self.stored, running), self.sources[places]))
