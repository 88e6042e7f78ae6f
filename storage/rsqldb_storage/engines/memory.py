"""The in-memory storage engine, which keeps nothing past the end of the process."""

from __future__ import annotations

from collections.abc import Iterator

from rsqldb_storage.adapter import Adapter, EngineContext, ShardState
from rsqldb_storage.engines.shelf import Shelf
from rsqldb_storage.engines.shelf_adapter import ShelfAdapter
from rsqldb_storage.engines.span_list import SpanList
from rsqldb_storage.format.records import Checked, Record, Span, check


def open_engine(context: EngineContext) -> Adapter:
    return ShelfAdapter(MemoryShelf(), context.clock)


class MemoryShelf(Shelf):
    def __init__(self) -> None:
        self._states: dict[str, ShardState] = {}
        self._records: dict[str, SpanList[bytes]] = {}

    def shards(self) -> list[str]:
        return list(self._states)

    def load(self, shard: str) -> ShardState | None:
        return self._states.get(shard)

    def save(self, shard: str, state: ShardState, records: list[Record]) -> None:
        kept = self._records.setdefault(shard, SpanList())
        for record in records:
            kept.put(record.span, record.joined())
        kept.drop_before(state.first_offset)
        self._states[shard] = state

    def appends_at_once(self, size_bytes: int) -> bool:
        return True

    def delete(self, shard: str) -> None:
        self._states.pop(shard, None)
        self._records.pop(shard, None)

    def spans(self, shard: str, offset: int, limit: int) -> list[Span]:
        return [span for span, _ in self._records[shard].after(offset, limit)]

    def records(self, shard: str, offset: int, limit: int) -> Iterator[Checked]:
        return (check(record, "memory") for _, record in self._records[shard].after(offset, limit))
