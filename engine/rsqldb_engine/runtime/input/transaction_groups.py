"""Keeps the sources that read one database's log in step, so that each of its transactions falls into one step."""

from collections.abc import Mapping, Sequence

from rsqldb_engine.connectors.protocols import Position, Shard
from rsqldb_engine.runtime.input.source_reader import SourceReader


class TransactionGroup:
    """Readers whose sources have the same `transaction_log`, and so one shard with the same positions."""

    def __init__(self, readers: Sequence[SourceReader]) -> None:
        self.readers = readers

    def share_ends(self) -> None:
        """After they have all looked. The last to look has seen the most."""
        for reader in self.readers[:-1]:
            reader.extend_to(self.readers[-1].targets)

    def step_limits(self) -> Mapping[Shard, Position] | None:
        """How far they all read in the next step. None if none of them has anything to read."""
        if not (waiting := [reader for reader in self.readers if reader.waiting]):
            return None
        shard, source = waiting[0].waiting[0], waiting[0].source
        until = waiting[0].targets[shard]
        positions = (reader.offsets.shards[shard].position for reader in waiting)
        start = max(positions, key=lambda position: source.backlog(shard, position, until))
        return {shard: source.step_end(start, until)}


def transaction_groups(readers: Sequence[SourceReader]) -> list[TransactionGroup]:
    by_log: dict[object, list[SourceReader]] = {}
    for reader in readers:
        if (log := reader.source.transaction_log()) is not None:
            by_log.setdefault(log, []).append(reader)
    return [TransactionGroup(group) for group in by_log.values()]
