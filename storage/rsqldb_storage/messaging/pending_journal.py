"""The compacted topic in which pending messages wait. It has an entry for each, and a release once that is decided."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rsqldb_storage.format import metadata, records
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import JOURNAL, MAX_MESSAGE_BYTES, TopicConfig

if TYPE_CHECKING:
    from rsqldb_storage.protocol import DatabaseStore
    from rsqldb_storage.store import Topic

RELEASE = "release "  # Before its entry's key.


@dataclass
class PendingEntry:
    """One delayed write or open transaction."""

    offset: int  # The offset in the journal, which has the messages.
    topic: str
    shard: int | None
    producer: str | None  # None for delayed messages.
    due_ms: int  # When to deliver, or when to check back.
    check_interval_ms: int
    checks_left: int


def create(store: DatabaseStore) -> Topic:
    config = TopicConfig(compact=True, tombstone_retention_ms=0, max_message_bytes=MAX_MESSAGE_BYTES)
    if store.folder is not None:  # Durable and at hand, whatever the default engine.
        config = replace(config, storage_type="commitlog")
    return store.create_topic(JOURNAL, config, exist_ok=True)


def pack(entry: PendingEntry, messages: Messages) -> bytes:
    record = records.encode(records.Span(0, len(messages), 0, 0), messages, "none").joined()
    return metadata.pack(vars(entry) | {"timed": messages.times is not None, "record": record})


def messages_of(store: DatabaseStore, entry: PendingEntry) -> Messages:
    value = store.read(JOURNAL, 0, entry.offset, end_offset=entry.offset + 1).messages.values[0]
    fields = metadata.unpack(value or b"", JOURNAL)
    kept = records.decode([records.check(fields["record"], JOURNAL)])
    times = kept.times if fields["timed"] else None
    return Messages(kept.values, kept.keys, kept.tags, kept.headers, kept.index_keys, times)


def load(store: DatabaseStore) -> tuple[dict[str, PendingEntry], dict[str, int]]:
    """By key: the entries, and the offsets of their releases, in order."""
    entries: dict[str, PendingEntry] = {}
    released: dict[str, int] = {}
    offset, end_offset = store.bounds(JOURNAL, 0)
    while offset < end_offset:
        messages, offset = store.read(JOURNAL, 0, offset)
        keys = messages.keys.to_list() if messages.keys else []
        assert messages.offsets is not None
        for key, value, at in zip(keys, messages.values.to_list(), messages.offsets.tolist(), strict=True):
            _replay(entries, released, (key or b"").decode(), value, at)
    return entries, released


def _replay(
    entries: dict[str, PendingEntry], released: dict[str, int], key: str, value: bytes | None, offset: int
) -> None:
    entry_key = key.removeprefix(RELEASE)
    if value is None:
        entries.pop(entry_key, None)
        released.pop(entry_key, None)
    elif entry_key == key:
        fields = metadata.unpack(value, JOURNAL)
        del fields["record"], fields["timed"]
        entries[key] = PendingEntry(**fields | {"offset": offset})
    elif entry_key in entries:
        released[entry_key] = offset
        if (instead_to := metadata.unpack(value, JOURNAL)) is not None:
            entries[entry_key].topic, entries[entry_key].shard = instead_to, None
