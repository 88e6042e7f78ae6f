"""The last retained message of each name."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from rsqldb_engine.connectors.subtopics import is_filter
from rsqldb_server.wire.mqtt.message import Message, message_of
from rsqldb_server.wire.mqtt.state import Done, Writer
from rsqldb_server.wire.mqtt.subscriptions import Subscription
from rsqldb_server.wire.rows import Row

MAX_BYTES = 256 << 20
_ENTRY_BYTES = 512


class Retained:
    def __init__(self, writer: Writer, records: Mapping[str, Any]) -> None:
        self._writer = writer
        self._rows: dict[str, Row] = {name: tuple(row) for name, row in records.items()}
        self._size_bytes = sum(map(_size_bytes, self._rows.values()))

    def get(self, name: str) -> Message | None:
        return message_of(name, self._rows[name]) if name in self._rows else None

    def matching(self, subscription: Subscription, after: str) -> list[tuple[str, Row]]:
        """Those with later names, the first of them last."""
        start = subscription.prefix + subscription.pattern.partition("+")[0].partition("#")[0].removesuffix("/")
        names = self._rows if is_filter(subscription.pattern) else [subscription.prefix + subscription.pattern]
        found = [name for name in names if name.startswith(start) and name > after and subscription.matches(name)]
        return [(name, self._rows[name]) for name in sorted(found, reverse=True) if name in self._rows]

    def has_room(self, name: str, row: Row) -> bool:
        growth_bytes = _size_bytes(row) - _size_bytes(self._rows.get(name))
        return growth_bytes <= 0 or self._size_bytes + growth_bytes <= MAX_BYTES

    def put(self, name: str, row: Row, done: Done) -> None:
        """An empty payload removes the name's message [MQTT-3.3.1-6]."""
        kept = row if row[0] else None
        self._writer.keep("retained", name, kept, partial(self._apply, name, kept, done))

    def _apply(self, name: str, row: Row | None, done: Done, result: object) -> None:
        if not isinstance(result, Exception):
            self._size_bytes += _size_bytes(row) - _size_bytes(self._rows.pop(name, None))
            if row:
                self._rows[name] = row
        done(result)


def _size_bytes(row: Row | None) -> int:
    return _ENTRY_BYTES + sum(len(text or b"") for text in row[:5]) if row and row[0] else 0
