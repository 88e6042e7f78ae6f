"""Batches of messages in columns, which topics take and return."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsqldb_storage.common.values import Integers, Mask, Values
from rsqldb_storage.errors import SettingError

__all__ = ["Messages", "ProducerSequence", "Values"]

PLAIN_IN_JSON = bytes(byte for byte in range(ord(" "), 256) if byte not in b'"\\')
"""The bytes that need no escape in the JSON of a message's headers."""


class ProducerSequence(NamedTuple):
    """The stamp of an idempotent write: its writer, epoch and sequence, like those of a Kafka producer.

    A shard drops a write whose `sequence` is not above the writer's last. Sequences go on across epochs and may skip
    numbers. A shard refuses an `epoch` older than the last it has seen.
    """

    writer: str
    epoch: int
    sequence: int


@dataclass(frozen=True, slots=True, eq=False)
class Messages:
    """A batch of messages. A column that is None is missing in every message."""

    values: Values  # A missing value with a key is a delete.
    keys: Values | None = None
    tags: Values | None = None
    headers: Values | None = None  # Each a JSON object of strings.
    index_keys: Values | None = None  # Further keys to find the message by, with a newline between two.
    times: Integers | None = None  # Epoch milliseconds; the time of the write where none is given.
    offsets: Integers | None = None  # Set in what is read: rising, with gaps after compaction. A write ignores them.
    sequences: Integers | None = None
    """Set in what is read from a topic of several shards: they rise across all its shards in the order of writing."""

    def __post_init__(self) -> None:
        count = len(self)
        for column in (self.keys, self.tags, self.headers, self.index_keys):
            if column is not None and len(column.offsets) - 1 != count:
                raise _uneven(count, len(column))
        for numbers in (self.times, self.offsets, self.sequences):
            if numbers is not None and len(numbers) != count:
                raise _uneven(count, len(numbers))

    @staticmethod
    def of(
        values: Iterable[bytes | str | None],
        keys: Iterable[bytes | str | None] | None = None,
        tags: Iterable[bytes | str | None] | None = None,
    ) -> Messages:
        """A batch from Python lists."""
        return Messages(
            Values.from_list(values),
            None if keys is None else Values.from_list(keys),
            None if tags is None else Values.from_list(tags),
        )

    @staticmethod
    def concat(parts: Sequence[Messages]) -> Messages:
        """A copy of all the parts, end to end. Times and offsets are kept where every part has them."""

        def texts(columns: list[Values | None]) -> Values | None:
            if all(column is None for column in columns):
                return None
            pairs = zip(columns, parts, strict=True)
            return Values.concat([column or Values.repeat(None, len(part)) for column, part in pairs])

        def integers(columns: list[Integers | None]) -> Integers | None:
            given = [column for column in columns if column is not None]
            return np.concatenate([np.zeros(0, np.int64), *given]) if len(given) == len(columns) else None

        has_sequences = any(part.sequences is not None for part in parts)
        return Messages(
            Values.concat([part.values for part in parts]),
            texts([part.keys for part in parts]),
            texts([part.tags for part in parts]),
            texts([part.headers for part in parts]),
            texts([part.index_keys for part in parts]),
            integers([part.times for part in parts]),
            integers([part.offsets for part in parts]),
            integers([part.sequences_or_zeros() for part in parts]) if has_sequences else None,
        )

    def __len__(self) -> int:
        return len(self.values.offsets) - 1

    @property
    def text_columns(self) -> tuple[Values | None, ...]:
        return self.values, self.keys, self.tags, self.headers, self.index_keys

    @property
    def size_bytes(self) -> int:
        size_bytes = len(self.values.data)
        for column in (self.keys, self.tags, self.headers, self.index_keys):
            if column is not None:
                size_bytes += len(column.data)
        return size_bytes

    def sequences_or_zeros(self) -> Integers:
        """A message from before its topic had sequences is older than all that have one."""
        return np.zeros(len(self), np.int64) if self.sequences is None else self.sequences

    def byte_offsets(self) -> Integers:
        """For each message, and for the end, how many bytes the messages before it take in all columns."""
        return sum((column.offsets for column in self.text_columns[1:] if column is not None), self.values.offsets)

    def slice(self, start: int, stop: int) -> Messages:
        if start == 0 and stop >= len(self):
            return self
        return self._select(lambda column: column.slice(start, stop), slice(start, stop))

    def take(self, indices: NDArray[np.integer[Any]]) -> Messages:
        return self._select(lambda column: column.take(indices), indices)

    def filter(self, keep: Mask) -> Messages:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def _select(self, select: Callable[[Values], Values], rows: Any) -> Messages:
        keys, tags, headers, index_keys = (None if c is None else select(c) for c in self.text_columns[1:])
        times, offsets = (None if column is None else column[rows] for column in (self.times, self.offsets))
        sequences = None if self.sequences is None else self.sequences[rows]
        return Messages(select(self.values), keys, tags, headers, index_keys, times, offsets, sequences)


def _uneven(count: int, entries: int) -> SettingError:
    return SettingError(f"a batch of {count} messages has a column of {entries} entries")


WRITER_PREFIX = "client "
"""Begins the writer name of a client that retries. Its epoch is the time of its last write, in epoch milliseconds."""

_KEPT_MS = 600_000
_KEPT_WRITERS = 32  # However old they seem, as a client's clock can be wrong.


def idle_writers(writers: Mapping[str, tuple[int, int]], stamp: ProducerSequence, now_ms: int) -> set[str]:
    """The client writers that a shard forgets when this write arrives, since clients come and go."""
    if stamp.writer in writers or not stamp.writer.startswith(WRITER_PREFIX):
        return set()
    by_time = sorted((epoch, name) for name, (epoch, _) in writers.items() if name.startswith(WRITER_PREFIX))
    return {name for epoch, name in by_time[:-_KEPT_WRITERS] if epoch < now_ms - _KEPT_MS}
