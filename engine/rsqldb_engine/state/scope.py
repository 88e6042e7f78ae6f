"""One operator's state."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import polars as pl

from rsqldb_engine.ordering import SortKey
from rsqldb_engine.state.collection import Collection
from rsqldb_engine.state.index import Index

T = TypeVar("T")


class Value(Generic[T]):
    """A small cell, such as a counter. It holds what msgpack can; a tuple comes back as a list."""

    def __init__(self, cells: dict[str, Any], name: str, default: T) -> None:
        self._cells = cells
        self._name = name
        self._default = default

    def get(self) -> T:
        value: T = self._cells.get(self._name, self._default)
        return value

    def set(self, value: T) -> None:
        self._cells[self._name] = value


class StateScope:
    def __init__(self) -> None:
        self._collections: dict[str, Collection] = {}
        self._cells: dict[str, Any] = {}

    @classmethod
    def in_memory(cls) -> "StateScope":
        """A scope that belongs to no job."""
        return cls()

    def collection(
        self,
        name: str,
        key: Sequence[str],
        order: SortKey | None = None,
        *,
        order_first: bool = False,
        schema: Mapping[str, pl.DataType] | None = None,
        ttl_us: int | None = None,
    ) -> Collection:
        """Rows indexed by `key` and then `order`, or with `order_first` the other way round, as timers need.

        With `ttl_us`, a row is gone once it was inserted longer ago than that, by the steps' clock.
        """
        if name not in self._collections:
            self._collections[name] = Collection(Index(tuple(key), order, order_first), schema, ttl_us)
        return self._collections[name]

    def value(self, name: str, default: T) -> Value[T]:
        return Value(self._cells, name, default)

    def begin_step(self, now_us: int) -> None:
        for collection in self._collections.values():
            collection.set_clock(now_us)
