"""A shard's records in memory, by offset."""

from __future__ import annotations

from bisect import bisect_right
from operator import attrgetter
from typing import Generic, TypeVar

from rsqldb_storage.format.records import Span

Item = TypeVar("Item")


class SpanList(Generic[Item]):
    """Items in the order of their spans, which do not overlap."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.items: list[Item] = []

    def put(self, span: Span, item: Item) -> list[Item]:
        """Gives the items that the new one covers, and so replaces."""
        if not self.spans or self.spans[-1].end <= span.start:
            self.spans.append(span)
            self.items.append(item)
            return []
        low, high = self._index(span.start), self._index(span.end)
        replaced = self.items[low:high]
        self.spans[low:high], self.items[low:high] = [span], [item]
        return replaced

    def drop_before(self, offset: int) -> list[Item]:
        count = self._index(offset)
        dropped = self.items[:count]
        del self.spans[:count], self.items[:count]
        return dropped

    def after(self, offset: int, limit: int) -> list[tuple[Span, Item]]:
        """The first `limit` whose span ends after `offset`."""
        low = self._index(offset)
        return list(zip(self.spans[low : low + limit], self.items[low : low + limit], strict=True))

    def _index(self, offset: int) -> int:
        return bisect_right(self.spans, offset, key=attrgetter("end"))
