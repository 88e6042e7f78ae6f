"""Row caches: the present rows of a materialized view, or of a table with a primary key, in memory as columns."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
import polars as pl

from rsqldb.results.sorted_index import Positions, SortedIndex
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.connectors.protocols import Source
from rsqldb_engine.core.memory import BUDGET
from rsqldb_storage.errors import Error

DELETED = "deleted"
MESSAGES_PER_LOOKUP = 2_000
"""Loading so many messages costs about as much as one look-up by a job."""

_MEMORY_SHARE = 8
"""All caches together take at most this part of the memory limit."""
_KEY_BYTES = 120
"""What a key takes in a dict, with its position."""
_MIN_DEAD_ROWS = 10_000
_READ_ROWS, _READ_BYTES = 1 << 18, 8 << 20


class UnloadedError(Exception):
    """The cache was unloaded, to make room, just as it was to be read."""


class _UncacheableError(Error):
    """Only a job can read the table, as it has rows to reject, several shards, or too many rows."""


@dataclass
class Rows:
    """Every version of every row since the last compaction, in the order of arrival. Positions never change."""

    frame: pl.DataFrame
    alive: Any
    """A flag for each position, with room for more."""
    positions: dict[Any, int] = field(default_factory=dict)
    """That of each key's present row."""
    indexes: dict[str, SortedIndex] = field(default_factory=dict)
    chunks: list[pl.DataFrame] = field(default_factory=list)
    dead: int = 0
    is_complete: bool = False


class RowCache:
    """Follows the table's topic whenever it is refreshed. Its columns are named as `column_name` says.

    `row` needs no lock. Any other reader holds `lock`.
    """

    def __init__(self, table: Table, source: Source) -> None:
        self.table = table
        self.lock = threading.RLock()
        self.is_usable = True
        self.credit = 0
        """How many messages could have been loaded for what reads without it have cost."""
        self._source = source
        self._names = {column.name: f"c{number}" for number, column in enumerate(table.columns)}
        self.key = [self._names[name] for name in table.primary_key]
        self._required = [self._names[column.name] for column in table.columns if column.not_null]
        self._schema = {self._names[column.name]: column.type.dtype for column in table.columns if column.type}
        self._rows = self._no_rows()
        self._start: Any = None
        self._position: Any = None
        self.size_bytes = 0
        self.follower: Any = None
        """What look-ups share to tell whether it is up to date."""

    @property
    def is_loaded(self) -> bool:
        return self._rows.is_complete

    def column_name(self, name: str) -> str:
        return self._names[name]

    def backlog(self) -> int:
        ends = self._source.end_offsets().items()
        return sum(self._source.backlog(shard, self._source.earliest_offset(shard), end) for shard, end in ends)

    def refresh(self) -> bool:
        """Take in the messages that have come. False if it cannot serve reads."""
        with self.lock:
            try:
                if self.is_usable:
                    self._read_to_end()
                    self._rows.is_complete = True
            except Error as error:
                self.is_usable = not isinstance(error, _UncacheableError)
                self.unload()
            except BaseException:
                self.unload()
                raise
            return self.is_loaded

    def unload(self) -> None:
        with self.lock:
            self.credit = self.size_bytes = 0
            self._rows, self._start, self._position = self._no_rows(), None, None

    def row(self, key: object) -> tuple[Any, ...] | None:
        """A key is a physical value or, for several columns, a tuple of them."""
        rows, position = self._find(key)
        return None if position is None else rows.frame.row(position)

    def row_frame(self, key: object) -> pl.DataFrame:
        """The same, as a frame."""
        rows, position = self._find(key)
        return rows.frame.clear() if position is None else rows.frame.slice(position, 1)

    def positions_of(self, keys: Sequence[pl.Series]) -> Positions:
        found = np.fromiter(map(self._rows.positions.get, _keys(keys), repeat(-1)), np.int64)
        return found[found >= 0]

    def index(self, column: str) -> SortedIndex:
        rows = self._rows
        if (index := rows.indexes.get(column)) is None or index.is_outdated(rows.frame.height):
            index = rows.indexes[column] = SortedIndex(rows.frame.get_column(column))
        return index

    def after(self, index: SortedIndex) -> Positions:
        """The positions that the index does not cover."""
        return np.arange(index.length, self._rows.frame.height)

    def take(self, columns: Iterable[str], positions: Positions | None = None) -> tuple[pl.DataFrame, Positions]:
        """These columns of the present rows among the positions, or of all, in the order of arrival."""
        rows = self._rows
        frame = pl.DataFrame([rows.frame.get_column(name) for name in columns] or None, height=rows.frame.height)
        if positions is not None:
            positions = np.unique(positions[rows.alive[positions]])
            return frame[positions] if frame.width else pl.DataFrame(height=len(positions)), positions
        alive = rows.alive[: frame.height]
        positions = np.flatnonzero(alive)
        if not frame.width:
            return pl.DataFrame(height=len(positions)), positions
        return frame.filter(pl.Series(alive.copy())) if rows.dead else frame, positions

    def _find(self, key: object) -> tuple[Rows, int | None]:
        if not (rows := self._rows).is_complete:
            raise UnloadedError
        return rows, rows.positions.get(key)

    def _no_rows(self) -> Rows:
        return Rows(pl.DataFrame(schema=self._schema), np.zeros(0, np.bool_))

    def _read_to_end(self) -> None:
        ends, source = self._source.end_offsets(), self._source
        if len(ends) > 1:
            raise _UncacheableError
        start = source.start_offsets().get(0)
        if start != self._start:  # Messages have expired, or the topic is another one.
            self.unload()
            self._start = self._position = start
        while ends and (batch := source.read(0, self._position, ends[0], _READ_ROWS, _READ_BYTES)):
            if batch.count:
                decoded = source.decode([batch])
                if decoded.errors is not None and decoded.errors.height:
                    raise _UncacheableError
                self._apply(decoded.frame)
            self._position = batch.end

    def _apply(self, messages: pl.DataFrame) -> None:
        rows, added = self._rows, messages
        removed_keys: list[Any] = []
        if self.key:
            is_deleted = messages.get_column(DELETED).fill_null(False)
            if any(messages.get_column(name).has_nulls() for name in self._required if name in self.key):
                raise _UncacheableError
            keys = [messages.get_column(name) for name in self.key]
            is_last = (keys[0] if len(keys) == 1 else pl.DataFrame(keys).to_struct()).is_last_distinct()
            added = messages.filter(is_last & ~is_deleted)
            if is_deleted.any():
                removed_keys = _keys([column.filter(is_last & is_deleted) for column in keys])
            messages = messages.filter(~is_deleted) if is_deleted.any() else messages
        if any(messages.get_column(name).has_nulls() for name in self._required):
            raise _UncacheableError
        self._append(rows, pl.DataFrame([added.get_column(name) for name in self._schema]), removed_keys)
        if rows.dead > max(_MIN_DEAD_ROWS, rows.frame.height // 2):
            self._append(compacted := self._no_rows(), self.take(self._schema)[0], [])
            compacted.is_complete = rows.is_complete
            rows = self._rows = compacted
        indexes_bytes = len(rows.indexes) * rows.frame.height * 24
        self.size_bytes = int(rows.frame.estimated_size()) + len(rows.positions) * _KEY_BYTES + indexes_bytes
        if self.size_bytes > BUDGET.limit_bytes // _MEMORY_SHARE:
            raise _UncacheableError

    def _append(self, rows: Rows, added: pl.DataFrame, removed_keys: list[Any]) -> None:
        """The frame grows before the keys point into it, so a look-up on another thread finds an old or a new row."""
        start, end, chunks = rows.frame.height, rows.frame.height + added.height, rows.chunks
        chunks.append(added.rechunk())
        while len(chunks) > 1 and chunks[-2].height < 4 * chunks[-1].height:
            chunks[-2:] = [chunks[-2].vstack(chunks[-1]).rechunk()]
        rows.frame = pl.concat(chunks, rechunk=False)
        if end > len(rows.alive):
            rows.alive = np.concatenate([rows.alive[:start], np.ones(2 * end - start, np.bool_)])
        if self.key:
            keys = _keys([added.get_column(name) for name in self.key])
            old = np.fromiter(map(rows.positions.get, keys + removed_keys, repeat(-1)), np.int64)
            rows.alive[old := old[old >= 0]] = False
            rows.dead += len(old)
            rows.positions.update(zip(keys, range(start, end), strict=True))
            deque(map(rows.positions.pop, removed_keys, repeat(None)), maxlen=0)


def _keys(columns: Sequence[pl.Series]) -> list[Any]:
    values = [column.to_physical().to_list() for column in columns]
    return values[0] if len(values) == 1 else list(zip(*values, strict=True))


class RowCaches:
    """A database's row caches. One is loaded once reads without it have cost as much, and the least used makes room."""

    def __init__(self) -> None:
        self._caches: OrderedDict[tuple[str, str], RowCache] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, table: Table, zone: str) -> RowCache | None:
        cache = self._caches.get((table.name, zone))
        return cache if cache and cache.table == table else None

    def for_read(self, table: Table, zone: str, source: Callable[[], Source], credit: int | None) -> RowCache | None:
        """The table's cache, up to date, if the read is to use it.

        `credit` is how many messages the read would cost without it: None for all, or 0 to load it at once.
        """
        with self._lock:
            cache = self._caches[table.name, zone] = self.find(table, zone) or RowCache(table, source())
            self._caches.move_to_end((table.name, zone))
        if cache.is_usable and not cache.is_loaded and credit != 0:
            backlog = max(cache.backlog(), 1)
            if cache.credit < backlog:
                cache.credit += backlog if credit is None else credit
                return None
        if not cache.refresh():
            return None
        self._make_room()
        return cache

    def keep_only(self, is_needed: Callable[[Table], bool]) -> None:
        with self._lock:
            unneeded = [
                self._caches.pop(key) for key, cache in list(self._caches.items()) if not is_needed(cache.table)
            ]
        for cache in unneeded:
            cache.unload()

    def _make_room(self) -> None:
        with self._lock:
            caches = list(self._caches.values())
        excess_bytes = sum(cache.size_bytes for cache in caches) - BUDGET.limit_bytes // _MEMORY_SHARE
        for cache in caches[:-1]:
            if excess_bytes > 0 and cache.size_bytes:
                excess_bytes -= cache.size_bytes
                cache.unload()
