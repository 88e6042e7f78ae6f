"""The message property that names the write that a message belongs to."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from rsqldb_storage.errors import StorageError
from rsqldb_storage.messages import Values

STAMP, TIME = "RSQLDB_WRITE", "RSQLDB_TIME"
_VERSION = 1


def short_name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class SequenceHeader(NamedTuple):
    """A write's stamp (writer, epoch and sequence), as each of its messages carries it."""

    writer: str  # The writer's short name.
    epoch: int
    sequence: int
    total: int  # The messages of the write, in all queues. A write of none leaves one, which readers pass over.

    def to_text(self) -> str:
        return " ".join(map(str, (_VERSION, *self)))


def labelled_runs(stamps: Values | None) -> Iterator[tuple[int, int, SequenceHeader]]:
    """The first row, the end and the header of each run of messages that have the same header."""
    stop = 0
    for text, run in groupby([] if stamps is None else stamps.to_list()):
        start, stop = stop, stop + len(list(run))
        if text is not None and (label := _parsed(text)) is not None:
            yield start, stop, label


def _parsed(text: bytes) -> SequenceHeader | None:
    try:
        version, *fields = text.decode().split(" ")
        if int(version) > _VERSION:
            raise StorageError(f"a message in RocketMQ was written by a newer release, in format {version}; upgrade")
        writer, epoch, sequence, total = fields
        return SequenceHeader(writer, int(epoch), int(sequence), int(total))
    except ValueError:
        return None
