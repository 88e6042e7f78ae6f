"""A key-value map on a compacted topic, so that metadata is as durable as messages and is replicated with them."""

import threading
from collections.abc import Container, Iterable, Mapping
from typing import Any, Generic, TypeVar

import msgpack

from rsqldb.common.serde import from_plain, to_plain
from rsqldb_storage.errors import Error
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig

T = TypeVar("T")

VERSION = 2


class NewerFormatError(Error):
    """The data folder was written by a later release."""


class MetadataTable(Generic[T]):
    """One such map, cached in memory."""

    def __init__(self, store: JobStore | None, topic: str, classes: Iterable[type]) -> None:
        """Without a store, nothing is kept."""
        self._store = store
        self._topic = topic
        self._classes = tuple(classes)
        self._lock = threading.Lock()
        self.records: Mapping[str, T] = {}
        """Never changed in place, so a reader on any thread has a snapshot."""
        self.reload()

    def reload(self, changed_topics: Container[str] | None = None) -> None:
        """On a follower, the topic changes by itself."""
        store, is_changed = self._store, changed_topics is None or self._topic in changed_topics
        if store is not None and is_changed and store.has_topic(self._topic):
            self.records = {
                key: self._unpack(value) for key, value in latest_values(store, self._topic).items() if value
            }

    def rewrite(self, keys: Iterable[str]) -> None:
        """Make lasting what these keys now hold. The caller keeps other writers of them away."""
        self.write({key: self.records.get(key) for key in keys}, force=True)

    def write(self, changes: Mapping[str, T | None], *, lasting: bool = True, force: bool = False) -> None:
        """Writes the records atomically. None deletes. A change that is not `lasting` holds for this process alone."""
        with self._lock:
            changes = {key: record for key, record in changes.items() if force or record != self.records.get(key)}
            store = self._store if changes and lasting else None
            if store is not None:
                config = TopicConfig(compact=True, max_message_bytes=MAX_MESSAGE_BYTES)
                store.create_topic(self._topic, config, exist_ok=True)
                values = [None if record is None else pack(record) for record in changes.values()]
                store.write(self._topic, Messages.of(values, changes), flush=False)
            try:
                if store is not None:
                    store.flush([self._topic])
            finally:  # What no follower has confirmed is in the topic all the same.
                self.records = {key: kept for key, kept in {**self.records, **changes}.items() if kept is not None}

    def _unpack(self, value: bytes) -> Any:
        return unpack(value, self._topic, self._classes)


def latest_values(store: JobStore, topic: str) -> dict[str, bytes | None]:
    latest: dict[str, bytes | None] = {}
    offset, end = store.bounds(topic, 0)
    while offset < end:
        messages, offset = store.read(topic, 0, offset, end_offset=end)
        keys = messages.keys.to_list() if messages.keys else []
        latest |= {key.decode(): value for key, value in zip(keys, messages.values.to_list(), strict=True) if key}
    return latest


def pack(record: object) -> bytes:
    return bytes(msgpack.packb([VERSION, to_plain(record)]))


def unpack(value: bytes, topic: str, classes: Iterable[type]) -> Any:
    version, plain = msgpack.unpackb(value)
    if version > VERSION:
        raise NewerFormatError(
            f"{topic} has format version {version}, and this release reads up to {VERSION}; upgrade rsqldb"
        )
    return from_plain(plain, classes)
