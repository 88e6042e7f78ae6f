"""The order in which messages were written, for keys that have reached several shards of a topic."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import gather, project
from rsqldb_engine.core.batch import WRITE_SEQUENCE
from rsqldb_engine.core.zones import DAY_US
from rsqldb_engine.operators.common.frames import integers, last_rows, where
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.state.scope import StateScope

KEEP_DELETES_US = DAY_US
"""A delete is remembered this long, for an older write of its key that the job has yet to read from another shard."""


class WriteOrder:
    """Holds the `WRITE_SEQUENCE` of each key's latest message. A message without one counts as the oldest."""

    def __init__(
        self, state: StateScope, schema: Mapping[str, pl.DataType], key: Sequence[str], ttl_us: int | None
    ) -> None:
        self._key = key
        self._stored = {**{name: schema[name] for name in key}, WRITE_SEQUENCE: pl.Int64()}
        self._writes = state.collection("latest_write", key, schema=self._stored, ttl_us=ttl_us)
        self._deletes = state.collection("latest_delete", key, schema=self._stored, ttl_us=KEEP_DELETES_US)

    def newer(self, messages: pl.DataFrame, deleted: str) -> pl.DataFrame:
        """The messages in the order of writing, less those that an earlier step has seen overwritten."""
        if WRITE_SEQUENCE not in messages.columns:
            if not len(self._writes) and not len(self._deletes):
                return messages
            messages = messages.with_columns(pl.lit(0, pl.Int64).alias(WRITE_SEQUENCE))
        messages = messages.with_columns(pl.col(WRITE_SEQUENCE).fill_null(0))
        messages = gather(messages, integers(messages, WRITE_SEQUENCE).argsort(kind="stable"))
        sequences, groups = integers(messages, WRITE_SEQUENCE), GroupIndex.by(messages, self._key)
        lasts = last_rows(groups)
        latest = gather(project(messages, list(self._stored)), lasts)
        known = np.zeros(groups.count, np.int64)
        for collection in (self._writes, self._deletes):
            if len(found := collection.find(latest)):
                known[found.probe] = integers(found.rows, WRITE_SEQUENCE)
                collection.delete(found.filter(known[found.probe] < sequences[lasts[found.probe]]))
        is_newer = sequences[lasts] > known
        is_delete = messages.get_column(deleted).fill_null(False).to_numpy()[lasts]
        self._writes.insert(where(latest, is_newer & ~is_delete))
        self._deletes.insert(where(latest, is_newer & is_delete))
        return where(messages, sequences >= known[groups.ids])
