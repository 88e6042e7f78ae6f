"""The metadata text that a consumer may commit with an offset. The store keeps only the number, so this has a topic."""

import threading

import msgpack

from rsqldb_storage.format import metadata
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.settings import TopicConfig
from rsqldb_storage.store import Topic

TOPIC = "sys.kafka-commit-notes"


class OffsetMetadataStore:
    """The stored metadata.

    Thread-safe. Each text belongs to one offset, so it lapses when something else moves the group.
    """

    def __init__(self, store: DatabaseStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._notes: dict[bytes | None, bytes | None] | None = None

    def get(self, group: str, topic: Topic, shard: int, offset: int) -> str:
        with self._lock:
            note = self._loaded().get(msgpack.packb([group, topic.id, shard]))
        noted_offset, text = (offset, "") if note is None else metadata.unpack(note, TOPIC)
        return text if noted_offset == offset else ""

    def put(self, group: str, topic: Topic, shard: int, offset: int | None, text: str) -> None:
        """Stores the metadata, without a flush."""
        key, note = msgpack.packb([group, topic.id, shard]), metadata.pack([offset, text]) if text else None
        with self._lock:
            if self._loaded().get(key) != note:
                self._store.create_topic(TOPIC, TopicConfig(compact=True), exist_ok=True)
                self._store.write(TOPIC, Messages.of([note], keys=[key]), flush=False)
                self._loaded()[key] = note
                if note is None:
                    del self._loaded()[key]

    def _loaded(self) -> dict[bytes | None, bytes | None]:
        if self._notes is None:
            notes: dict[bytes | None, bytes | None] = {}
            offset, end_offset = self._store.bounds(TOPIC, 0) if self._store.has_topic(TOPIC) else (0, 0)
            while offset < end_offset:
                messages, offset = self._store.read(TOPIC, 0, offset)
                if messages.keys is not None:
                    notes.update(zip(messages.keys.to_list(), messages.values.to_list(), strict=True))
            self._notes = {key: note for key, note in notes.items() if note is not None}
        return self._notes
