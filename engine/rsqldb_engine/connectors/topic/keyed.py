"""A source for point look-ups: it reads only a few keys of a topic in which a key's latest message counts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch, RawBatch, Shard
from rsqldb_engine.connectors.topic.topics import TopicPosition, TopicSource
from rsqldb_engine.core.batch import WRITE_SEQUENCE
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
