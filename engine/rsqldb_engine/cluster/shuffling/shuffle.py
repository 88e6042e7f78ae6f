"""Repartitioning an operator's input among a job's tasks, by the key groups that each owns."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from rsqldb_engine.cluster.planning.distributions import distributions_of
from rsqldb_engine.cluster.planning.stages import Placement, Shuffle
from rsqldb_engine.cluster.shuffling.exchange import Exchange, ShuffleBlock
from rsqldb_engine.core.arrays import Indices, gather, physical, project
from rsqldb_engine.core.batch import ORIGIN
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.runtime.dataflow import OperatorInstance
from rsqldb_engine.runtime.log.assignment import KEY_GROUPS, Assignment
from rsqldb_engine.state.hashing import hash_rows
from rsqldb_engine.topology import Topology


def key_groups(rows: pl.DataFrame, key: Sequence[str]) -> Indices:
    """By the hash's last bits. State is indexed and filtered by its first, which so stay evenly spread on a worker."""
    groups: Indices = hash_rows(rows, key).view(np.int64) & (KEY_GROUPS - 1)
    return groups


class KeyGroupShuffler:
    """One task's `Shuffler`: it sends each row to the task that owns its key, and waits for the rows of its own."""

    def __init__(
        self,
        topology: Topology,
        placements: Sequence[Placement],
        assignment: Assignment,
        task_index: int,
        exchange: Exchange,
    ) -> None:
        self.received_rows = 0
        self._distributions = distributions_of(topology)
        self._placements = placements
        self._workers = assignment.workers
        self._owners = np.array(assignment.groups, np.int16)
        self._task_index = task_index
        self._exchange = exchange
        inputs = [(node, side) for node, each in enumerate(placements) for side, it in enumerate(each.shuffles) if it]
        self._numbers = {name: number for number, name in enumerate(inputs)}

    def runs_here(self, node: int) -> bool:
        # Without rows of its own, an aggregate with no key would still write one.
        placement = self._placements[node]
        return placement.keys is None or self._task_index in placement.where.task_indexes(self._workers)

    def shuffles(self, node: int) -> bool:
        return any(self._placements[node].shuffles)

    def shuffle(
        self, node: int, side: int, upstream: OperatorInstance, rows: pl.DataFrame | None, step: int
    ) -> pl.DataFrame | None:
        if (shuffle := self._placements[node].shuffles[side]) is None:
            return rows
        distribution = self._distributions[node]
        travels = (
            len({*shuffle.senders.task_indexes(self._workers), *shuffle.receivers.task_indexes(self._workers)}) > 1
        )
        reduce = (distribution.local_aggregate or distribution.prefilter) if travels else None
        block = _block(rows, upstream, distribution, reduce)
        blocks = self._swap(step, self._numbers[node, side], shuffle, block, distribution.broadcast_nulls)
        if not blocks:
            return None
        # They differ only once the input has ended, by what each task has closed.
        upstream.watermark_us = max(upstream.watermark_us, *(block.watermark_us for block in blocks))
        if distribution.hear_latest:
            distribution.hear_latest[1](max(block.latest_us for block in blocks))
        parts = [block.rows for block in blocks if block.rows is not None]
        self.received_rows += sum(part.height for part in parts)
        return _concatenated(parts)

    def _swap(
        self, step: int, number: int, shuffle: Shuffle, own: ShuffleBlock, broadcast_nulls: str | None
    ) -> list[ShuffleBlock]:
        """Send the other tasks their rows, and return this task's, sender by sender."""
        me, exchange = self._task_index, self._exchange
        senders, receivers = (each.task_indexes(self._workers) for each in (shuffle.senders, shuffle.receivers))
        if me in senders:
            parts = self._split(own.rows, shuffle, receivers, broadcast_nulls)
            blocks = {to: own._replace(rows=rows) for to, rows in parts.items()}
            for receiver, block in blocks.items():
                if receiver != me:
                    exchange.send(receiver, step, number, block)
        if me not in receivers:
            return []
        return [blocks[me] if sender == me else exchange.receive(sender, step, number) for sender in senders]

    def _split(
        self, rows: pl.DataFrame | None, shuffle: Shuffle, to: list[int], broadcast_nulls: str | None
    ) -> dict[int, pl.DataFrame | None]:
        if rows is None or not shuffle.key or len(to) == 1:
            return dict.fromkeys(to, rows)
        owners = self._owners.take(key_groups(rows, shuffle.key))
        indices = np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=len(to) + 1).cumsum())
        if broadcast_nulls is not None and (marks := rows.get_column(broadcast_nulls)).has_nulls():
            indices = [np.union1d(own, marks.is_null().to_numpy().nonzero()[0]) for own in indices]
        return {task: gather(rows, indices[task]) if len(indices[task]) else None for task in to}


def _block(
    rows: pl.DataFrame | None,
    upstream: OperatorInstance,
    distribution: Distribution,
    reduce: Callable[[pl.DataFrame], pl.DataFrame] | None,
) -> ShuffleBlock:
    if rows is None:
        return ShuffleBlock(None, upstream.watermark_us)
    latest = distribution.hear_latest
    latest_us = int(physical(rows.get_column(latest[0])).max()) if latest else NO_WATERMARK
    # An origin names a message that only its reader has.
    rows = project(rows, [name for name in rows.columns if name != ORIGIN])
    return ShuffleBlock(reduce(rows) if reduce else rows, upstream.watermark_us, latest_us)


def _concatenated(parts: list[pl.DataFrame]) -> pl.DataFrame | None:
    if len(parts) < 2:
        return parts[0].rechunk() if parts else None
    if not any(part.width for part in parts):
        return pl.DataFrame(height=sum(part.height for part in parts))
    alike = all(part.columns == parts[0].columns for part in parts)
    return pl.concat(parts, how="vertical" if alike else "diagonal", rechunk=True)
