"""A member's part in running one step through the topology."""

from collections.abc import Callable, Sequence

import polars as pl

from rsqldb_engine.cluster.exchange import ShuffleBlock, TopicExchange
from rsqldb_engine.cluster.planning.distributions import spreads_of
from rsqldb_engine.cluster.planning.stages import Placement, Shuffle
from rsqldb_engine.core.arrays import physical, project
from rsqldb_engine.core.batch import ORIGIN
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.runtime.dataflow import Dataflow, OperatorInstance
from rsqldb_engine.state.scope import StateScope
from rsqldb_engine.topology import Topology


class ExchangeDataflow(Dataflow):
    def __init__(
        self,
        topology: Topology,
        scope: Callable[[int], StateScope],
        seed: int,
        placements: Sequence[Placement],
        shuffler: TopicExchange,
    ) -> None:
        self._spreads = spreads_of(topology)
        super().__init__(topology, scope, seed)
        self.shuffler = shuffler
        inputs = [(place, side) for place, each in enumerate(placements) for side, it in enumerate(each.shuffles) if it]
        self._numbers = {name: number for number, name in enumerate(inputs)}
        self._placements = placements
        for instance, placement in zip(self.instances, placements, strict=True):
            # Without rows of its own, an aggregate with no key would still write one.
            instance.absent = placement.keys is not None and shuffler.member not in placement.where.members(
                shuffler.workers
            )

    def _arrive(self, place: int, batches: list[pl.DataFrame | None], step: int) -> list[pl.DataFrame | None]:
        for side, shuffle in enumerate(self._placements[place].shuffles):
            if shuffle is not None:
                batches[side] = self._cross(place, side, shuffle, batches[side], step)
        return batches

    def _cross(
        self, place: int, side: int, shuffle: Shuffle, rows: pl.DataFrame | None, step: int
    ) -> pl.DataFrame | None:
        spread, before = self._spreads[place], self.instances[self.instances[place].inputs[side]]
        workers = self.shuffler.workers
        travels = len({*shuffle.senders.members(workers), *shuffle.receivers.members(workers)}) > 1
        own = _parcel(rows, before, spread, (spread.local_aggregate or spread.prefilter) if travels else None)
        parcels = self.shuffler.exchange(step, self._numbers[place, side], shuffle, own)
        if not parcels:
            return None
        # They differ only once the input has ended, by what each member has closed.
        before.watermark_us = max(before.watermark_us, *(parcel.watermark_us for parcel in parcels))
        if spread.hear_latest:
            spread.hear_latest[1](max(parcel.latest_us for parcel in parcels))
        return _together([parcel.rows for parcel in parcels if parcel.rows is not None])


def _parcel(
    rows: pl.DataFrame | None,
    sender: OperatorInstance,
    spread: Distribution,
    lessen: Callable[[pl.DataFrame], pl.DataFrame] | None,
) -> ShuffleBlock:
    if rows is None:
        return ShuffleBlock(None, sender.watermark_us)
    latest_us = int(physical(rows.get_column(spread.hear_latest[0])).max()) if spread.hear_latest else NO_WATERMARK
    # An origin names a message that only its reader has.
    rows = project(rows, [name for name in rows.columns if name != ORIGIN])
    return ShuffleBlock(lessen(rows) if lessen else rows, sender.watermark_us, latest_us)


def _together(parts: list[pl.DataFrame]) -> pl.DataFrame | None:
    if len(parts) < 2:
        return parts[0].rechunk() if parts else None
    if not any(part.width for part in parts):
        return pl.DataFrame(height=sum(part.height for part in parts))
    alike = all(part.columns == parts[0].columns for part in parts)
    return pl.concat(parts, how="vertical" if alike else "diagonal", rechunk=True)
