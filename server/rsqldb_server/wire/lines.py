"""A batch of messages as plain bytes, so that all the batches of a round become the store's columns at one go."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rsqldb_storage.messages import Messages, Values


@dataclass(slots=True)
class Lines:
    """Each column but the values has one line for each message, or is None. No text is missing in only some."""

    values: list[bytes]
    columns: tuple[bytes | None, bytes | None, bytes | None, bytes | None]  # Keys, tags, headers and index keys.
    time_ms: int
    size_bytes: int  # Roughly, of all the texts.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[bool, ...]:
        return tuple(map(bool, self.columns))


def messages_of_lines(parts: Sequence[Lines]) -> Messages:
    """The parts must have one shape."""
    texts = [b""]
    times = np.empty(sum(map(len, parts)), np.int64)
    for part in parts:
        times[len(texts) - 1 : len(texts) - 1 + len(part)] = part.time_ms
        texts += part.values
    offsets = np.add.accumulate(np.fromiter(map(len, texts), np.int64, len(texts)))
    offsets += np.arange(len(texts))  # The newlines.
    values = Values(np.frombuffer(b"\n".join([*texts[1:], b""]), np.uint8), offsets)
    keys, tags, headers, index_keys = [
        Values.from_lines(b"".join(column)) if column[0] else None
        for column in zip(*[part.columns for part in parts], strict=True)
    ]
    return Messages(values, keys, tags, headers, index_keys, times)
