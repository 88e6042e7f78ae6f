"""Sequence numbers for a client's writes, so that a shard drops a write that is sent again."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rsqldb_storage.messages import WRITER_PREFIX, ProducerSequence


class ProducerSequences:
    """A pool of writer ids. Each has one write under way at a time, or an earlier write could pass for a repeat."""

    def __init__(self) -> None:
        self._idle: list[ProducerSequence] = []

    @contextmanager
    def next(self) -> Iterator[ProducerSequence]:
        try:
            last = self._idle.pop()
        except IndexError:  # The sequence picks the shard of keyless messages, so writers start at different ones.
            last = ProducerSequence(WRITER_PREFIX + secrets.token_hex(8), 0, secrets.randbelow(1 << 16))
        stamp = ProducerSequence(last.writer, max(last.epoch, time.time_ns() // 1_000_000), last.sequence + 1)
        try:
            yield stamp
        finally:
            self._idle.append(stamp)
