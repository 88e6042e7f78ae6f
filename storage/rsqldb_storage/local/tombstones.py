"""Which old deletes compaction must keep, because a row that they delete is still in the topic."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsqldb_storage.adapter import Adapter
from rsqldb_storage.common.values import Integers, Mask, Values
from rsqldb_storage.local.topic_registry import Topic
from rsqldb_storage.messages import Messages


class _Rows(NamedTuple):
    """The messages of a topic that are not deletes."""

    hashes: NDArray[np.uint64]
    """Of the keys, in order. A collision only keeps a delete for longer."""
    shards: Integers
    sequences: Integers
    first_keyless: dict[str, tuple[int, int]]
    """By shard, the offset and sequence of its first message without a key."""


class TombstoneCheck:
    """Compaction works within a shard and by key. It cannot remove a key's message from another shard, nor a message
    without a key, which may hold any primary key. Such a row would come back if its delete were dropped.
    """

    def __init__(self, adapter: Adapter, topic: Topic) -> None:
        self._adapter = adapter
        self._shards = topic.shard_names()

    def still_needed(self, shard: str, deletes: Messages) -> Mask:
        assert deletes.keys is not None and deletes.offsets is not None
        rows, sequences = self._rows, deletes.sequences_or_zeros()
        needed = np.zeros(len(deletes), np.bool_)
        for other, (offset, sequence) in rows.first_keyless.items():
            needed |= deletes.offsets > offset if other == shard else sequences >= sequence
        hashes = deletes.keys.hashes()
        starts = rows.hashes.searchsorted(hashes)
        counts = rows.hashes.searchsorted(hashes, "right") - starts
        owners = np.arange(len(deletes)).repeat(counts)
        found = np.arange(len(owners)) + (starts - counts.cumsum() + counts).repeat(counts)
        is_older = (rows.shards[found] != self._shards.index(shard)) & (rows.sequences[found] <= sequences[owners])
        needed[owners[is_older]] = True
        return needed

    @cached_property
    def _rows(self) -> _Rows:
        hashes, shards, sequences = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        first_keyless: dict[str, tuple[int, int]] = {}
        for number, shard in enumerate(self._shards):
            for messages in self._read(shard):
                assert messages.offsets is not None
                keys, written = messages.keys or Values.repeat(None, len(messages)), messages.sequences_or_zeros()
                is_row = ~messages.values.is_missing()
                if len(keyless := np.flatnonzero(is_row & keys.is_missing())):
                    first_keyless.setdefault(shard, (int(messages.offsets[keyless[0]]), int(written[keyless[0]])))
                if len(self._shards) > 1:
                    keyed = is_row & ~keys.is_missing()
                    hashes.append(keys.hashes()[keyed])
                    sequences.append(written[keyed])
                    shards.append(np.full(len(hashes[-1]), number))
        order = (all_hashes := np.concatenate(hashes)).argsort()
        return _Rows(all_hashes[order], np.concatenate(shards)[order], np.concatenate(sequences)[order], first_keyless)

    def _read(self, shard: str) -> Iterator[Messages]:
        offset, end_offset = 0, self._adapter.state(shard).next_offset
        while offset < end_offset and (batch := self._adapter.export(shard, offset)):
            yield batch.messages
            offset = batch.span.end
