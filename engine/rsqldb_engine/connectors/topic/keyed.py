"""Sources for topics in which later messages replace earlier ones: upserts, change events, and look-ups by key."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch, RawBatch, Shard
from rsqldb_engine.connectors.topic.topics import TopicPosition, TopicSource
from rsqldb_engine.core.batch import WRITE_SEQUENCE
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.formats.protocols import Decoder
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import JobStore


class UpsertTopicSource(TopicSource):
    """The topic of a table with a primary key. Its rows carry their `WRITE_SEQUENCE`, where the store has one."""

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        decoded = super().decode(pieces)
        if all(piece.payload.sequences is None for piece in pieces):
            return decoded
        sequences = pl.Series(WRITE_SEQUENCE, np.concatenate([piece.payload.sequences_or_zeros() for piece in pieces]))
        of_rows = sequences if decoded.index is None else sequences.gather(decoded.index)
        return replace(decoded, frame=pl.DataFrame([*decoded.frame, of_rows]))


class ChangeEventSource(UpsertTopicSource):
    """A topic of change events on a store that numbers its messages. No step takes one before an older one.

    An event may depend on any before it, in whichever shard: a truncation does, and so does an update with no key.
    """

    def ordered_limits(
        self,
        starts: Mapping[Shard, TopicPosition],
        limits: Mapping[Shard, TopicPosition],
        max_rows: int,
        max_bytes: int,
    ) -> Mapping[Shard, TopicPosition] | None:
        """It looks ahead in each shard, and ends the step at the last message before which it has seen them all."""
        share = max(max_rows // len(limits), 1), max(max_bytes // len(limits), 1)
        try:
            pages = {shard: self.read(shard, starts[shard], until, *share) for shard, until in limits.items()}
        except DataLossError:
            return None  # The step's own read reports or skips the gap.
        messages = {shard: page.payload for shard, page in pages.items() if page and page.count}
        ends = {shard: page.end if page else limits[shard] for shard, page in pages.items()}
        seen = (
            int(messages[shard].sequences_or_zeros()[-1]) if shard in messages else -1
            for shard, end in ends.items()
            if end != limits[shard]
        )
        last = min(seen, default=np.iinfo(np.int64).max)
        for shard, found in messages.items():
            if not (count := int(found.sequences_or_zeros().searchsorted(last, side="right"))):
                del ends[shard]
            elif count < len(found):
                ends[shard] = ends[shard][0], int(found.offsets[count])
        return ends


class KeyedTopicSource(TopicSource):
    """Reads the keys' latest messages through the key index, in place of the backlog.

    After that, it reads everything.
    """

    def __init__(self, store: JobStore, topic: str, decoder: Decoder, keys: Sequence[bytes]) -> None:
        super().__init__(store, topic, decoder)
        self._keys = keys

    def read(
        self, shard: Shard, start: TopicPosition, until: TopicPosition, max_rows: int, max_bytes: int
    ) -> RawBatch | None:
        if start != self.earliest_offset(shard) or start[0] != until[0] or start[1] >= until[1]:
            return super().read(shard, start, until, max_rows, max_bytes)
        messages = Messages.concat([self._latest(int(shard), key, until[1]) for key in self._keys])
        assert messages.offsets is not None
        messages = messages.take(messages.offsets.argsort())
        return RawBatch(shard, until, len(messages), messages.size_bytes, messages)

    def _latest(self, shard: int, key: bytes, end_offset: int) -> Messages:
        """The key may have been written again since the reader saw the topic's end."""
        count = 1
        while len(messages := self._store.read_by_key(self.name, shard, key, max_messages=count)):
            assert messages.offsets is not None
            before = int(messages.offsets.searchsorted(end_offset))
            if before or len(messages) < count:
                return messages.slice(max(before - 1, 0), before)
            count *= 4
        return Messages.concat([])
