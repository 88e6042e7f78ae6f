"""Rows on their way between members: a topic for each receiver.

In each step, a sender writes one parcel for each shuffle and receiver, even an empty one. Parcels stay until every
member has a checkpoint past their step, so one that replays finds them again, and those that it sends are dropped.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rsqldb_engine.cluster.planning.stages import Shuffle
from rsqldb_engine.cluster.rpc.store import await_page
from rsqldb_engine.connectors.protocols import ProducerId
from rsqldb_engine.core.arrays import Indices, gather
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.runtime.checkpoint.assignment import KEY_GROUPS, Assignment
from rsqldb_engine.runtime.checkpoint.step_log import pack, unpack
from rsqldb_engine.state.backend.local_store import PART_BYTES
from rsqldb_engine.state.hashing import hash_rows
from rsqldb_storage.common.values import NEWLINE
from rsqldb_storage.messages import Messages, ProducerSequence, Values
from rsqldb_storage.settings import TopicConfig
from rsqldb_storage.store import Store

_MAX_SHUFFLES = 1 << 14


class ShuffleBlock(NamedTuple):
    rows: pl.DataFrame | None
    watermark_us: int
    latest_us: int = NO_WATERMARK
    """The greatest time among all the sender's rows, where the operator asks for it."""


def key_groups(rows: pl.DataFrame, key: Sequence[str]) -> Indices:
    """By the hash's last bits. State is indexed and filtered by its first, which so stay evenly spread on a worker."""
    groups: Indices = hash_rows(rows, key).view(np.int64) & (KEY_GROUPS - 1)
    return groups


def create_shuffle_topics(store: Store, job: str, layout: Assignment) -> None:
    for topic in layout.shuffle_topics(job):
        store.create_topic(topic, TopicConfig(compression="none"), exist_ok=True)


class TopicExchange:
    """One member's end."""

    def __init__(
        self, store: Store, job: str, layout: Assignment, member: int, writer: ProducerId, check: Callable[[], None]
    ) -> None:
        """`check` is called while it waits, and raises if that is in vain."""
        self.member = member
        self.workers = layout.workers
        self.sent_bytes = self.received_rows = 0
        self._store = store
        self._job = job
        self._topics = layout.shuffle_topics(job)
        self._owners = np.array(layout.groups, np.int16)
        self._writer = writer
        self._check = check
        self._offset = 0
        self._parts: dict[tuple[int, int, int], list[memoryview]] = defaultdict(list)
        self._whole: dict[tuple[int, int, int], list[int]] = {}
        """The height and the times of each parcel whose last part has come."""

    def exchange(self, step: int, number: int, shuffle: Shuffle, own: ShuffleBlock) -> list[ShuffleBlock]:
        """Send a step's rows of one shuffle. Gives this member's, sender by sender."""
        senders, receivers = (each.members(self.workers) for each in (shuffle.senders, shuffle.receivers))
        if self.member in senders:
            parcels = {to: own._replace(rows=rows) for to, rows in self._parted(own.rows, shuffle, receivers).items()}
            for receiver, parcel in parcels.items():
                if receiver != self.member:
                    self._send(receiver, step, number, parcel)
        if self.member not in receivers:
            return []
        got = [parcels[at] if at == self.member else self._receive((step, number, at)) for at in senders]
        self.received_rows += sum(parcel.rows.height for parcel in got if parcel.rows is not None)
        return got

    def ends(self) -> list[int]:
        return [self._store.bounds(topic, 0).next_offset for topic in self._topics]

    def trim(self, ends: Sequence[int]) -> None:
        for topic, offset in zip(self._topics, ends, strict=False):
            self._store.trim(topic, 0, offset)

    def flush(self) -> None:
        self._store.flush(self._topics)

    def _parted(self, rows: pl.DataFrame | None, shuffle: Shuffle, to: list[int]) -> dict[int, pl.DataFrame | None]:
        if rows is None or not shuffle.key or len(to) == 1:
            return dict.fromkeys(to, rows)
        owners = self._owners.take(key_groups(rows, shuffle.key))
        places = np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=len(to) + 1).cumsum())
        return {member: gather(rows, places[member]) if len(places[member]) else None for member in to}

    def _send(self, receiver: int, step: int, number: int, parcel: ShuffleBlock) -> None:
        buffer = io.BytesIO()
        if parcel.rows is not None and parcel.rows.width:
            parcel.rows.write_ipc_stream(buffer, compat_level=pl.CompatLevel.oldest())
        values = _in_parts(buffer.getbuffer())
        label = step, number, self.member, 0 if parcel.rows is None else parcel.rows.height, *parcel[1:]
        keys = [pack("parcel", (left, *label)) for left in reversed(range(len(values)))]
        stamp = ProducerSequence(self._writer.name, self._writer.epoch, step * _MAX_SHUFFLES + number)
        self._store.write(
            self._topics[receiver], Messages(values, Values.from_list(keys)), shard=0, stamp=stamp, flush=False
        )
        self.sent_bytes += len(values.data)

    def _receive(self, name: tuple[int, int, int]) -> ShuffleBlock:
        while name not in self._whole:
            self._check()
            self._fetch(name[0])
        (height, *times), data = self._whole.pop(name), b"".join(self._parts.pop(name))
        return ShuffleBlock(
            pl.read_ipc_stream(data) if data else pl.DataFrame(height=height) if height else None, *times
        )

    def _fetch(self, first_step: int) -> None:
        messages, self._offset = await_page(self._store, self._topics[self.member], 0, self._offset)
        data, edges = messages.values.data.data, messages.values.offsets.tolist()
        for place, key in enumerate(() if messages.keys is None else messages.keys.to_list()):
            _, (parts_left, step, number, sender, *facts) = unpack(key or b"", self._job)
            if step >= first_step:
                self._parts[step, number, sender].append(data[edges[place] : edges[place + 1] - 1])
                if not parts_left:
                    self._whole[step, number, sender] = facts


def _in_parts(data: memoryview) -> Values:
    """Each fits in a message of any broker."""
    parts = [data[start : start + PART_BYTES] for start in range(0, max(len(data), 1), PART_BYTES)]
    lines = bytes([NEWLINE]).join([*parts, b""])
    return Values(np.frombuffer(lines, np.uint8), np.cumsum([0, *(len(part) + 1 for part in parts)]))
