"""Message batches as plain bytes, so that a group commit can convert many of them to columns at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from rsqldb_storage.messages import Messages, Values


@dataclass(slots=True)
class PackedMessages:
    """One packed batch.

    Each column but the values has one line for each message, or is None. No text is missing in only some.
    """

    values: list[bytes]
    columns: tuple[bytes | None, bytes | None, bytes | None, bytes | None]  # Keys, tags, headers and index keys.
    time_ms: int
    size_bytes: int  # Roughly, of all the texts.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[bool, ...]:
        return tuple(map(bool, self.columns))


def messages_of_lines(parts: Sequence[PackedMessages]) -> Messages:
    """The parts must have one shape."""
    values = Values.from_list(chain.from_iterable(part.values for part in parts))
    times = np.array([part.time_ms for part in parts], np.int64).repeat([*map(len, parts)])
    keys, tags, headers, index_keys = [
        Values.from_lines(b"".join(column)) if column[0] else None
        for column in zip(*[part.columns for part in parts], strict=True)
    ]
    return Messages(values, keys, tags, headers, index_keys, times)
