"""The topic of one capture: its tables' rows and changes in the order of the source's log, and its own state.

The topic has one shard and is compacted. Its messages are, by their tags:

- A row, tagged with the number of its layout. The key is its table's number and its primary key, and the value is a
  line of `text_rows`, or missing for a delete. Its time is that of its commit, or 0 in a snapshot.
- A layout, which says what table and columns such rows have.
- The capture's state, written together with the rows that lead up to it. As a *commit* it also lets readers have them:
  the tables are then as they were at one moment in the source.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import polars as pl

from rsqldb.common.metadata_table import pack, unpack
from rsqldb.common.serde import stored
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.connectors.cdc.log import Position
from rsqldb.connectors.databases.schema import RemoteColumn, RemoteTable
from rsqldb.connectors.databases.text_rows import Cells
from rsqldb_engine.core.memory import BUDGET
from rsqldb_storage.common import pieces
from rsqldb_storage.common.values import Integers, Mask
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig

LAYOUT, STATE, COMMIT = -1, -2, -3
"""The tags of the messages that are not rows."""
SNAPSHOT_TIME_MS = 0

_STATE_KEY = b"state"
_HOLDER = "change capture"
_TAG_BYTES = 6
_PAGE_BYTES = 16 << 20
_SNAPSHOT_STEP_PAGES = 4
_MESSAGES_PER_LOOKUP = 5000
"""Scanning so many messages takes about as long as finding one key through the index."""


@stored("CapturedTable")
@dataclass(frozen=True)
class CapturedTable:
    number: int
    schema: str | None
    name: str
    """As the options spell them."""
    status: Literal["wanted", "copying", "live", "lost"] = "wanted"
    """The log's changes count for a table that is `live`. One that is `wanted` awaits a snapshot."""
    with_snapshot: bool = True
    layout: int = 0
    """That of its last snapshot. Its rows have these columns up to date."""
    first_offset: int = 0
    """Where its present history begins."""
    copy_offset: int = 0
    """Where its last snapshot begins."""
    copied_until: tuple[str, ...] | None = None
    """While `copying`, the last key that has been copied."""
    has_history: bool = False
    """The topic may have rows of it from before its last snapshot."""
    was_live: bool = False
    reason: str = ""
    """Why it is `lost`."""


@stored("CaptureState")
@dataclass(frozen=True)
class CaptureState:
    tables: Mapping[str, CapturedTable] = field(default_factory=dict)
    position: Position | None = None
    """The topic has all changes before this place in the log."""
    server: str = ""
    consistent_at: Position = ()
    """The chunks of a snapshot are of different moments. They agree once the log has been applied up to here."""
    time_ms: int = SNAPSHOT_TIME_MS + 1
    """By the source's clock. No later change gets an earlier time."""
    last_number: int = 0
    """Of a table or a layout."""
    visible_end: int = 0
    """The offset after the last commit."""
    position_offset: int = 0
    """Rows from here on are of changes after `position`, which will come again."""


@stored("CaptureLayout")
@dataclass(frozen=True)
class Layout:
    number: int
    table: str
    """Its key in `CaptureState.tables`."""
    remote: RemoteTable

    def place_of(self, name: str) -> int | None:
        return None if (column := self.remote.find(name)) is None else self.remote.columns.index(column)


_CLASSES = (CapturedTable, CaptureState, Layout, RemoteTable, RemoteColumn, SqlType, TypeKind)


def keys_of(table_number: int, layout: Layout, cells: Cells) -> Values:
    parts = (cells.escaped(layout.place_of(name) or 0).cast("large_binary") for name in layout.remote.key)
    joined = pieces.join(b"%d" % table_number, *(each for part in parts for each in (b"\t", part)), b"\n")
    return Values(*pieces.buffers(joined))


def row_messages(layout: int, keys: Values, rows: Values, times_ms: Integers) -> Messages:
    return Messages(rows, keys, Values.repeat(_tag(layout), len(keys)), times=times_ms)


def tags_of(messages: Messages) -> Integers:
    if messages.tags is None:
        return np.zeros(0, np.int64)
    words = np.zeros((len(messages), 8), np.uint8)
    words[:, 8 - _TAG_BYTES :] = messages.tags.data.reshape(-1, _TAG_BYTES + 1)[:, :-1]
    texts = words.view(">i8").ravel()
    starts = np.flatnonzero(np.diff(texts, prepend=-1))  # Tags come in long runs.
    numbers = pl.Series(messages.tags.take(starts).to_arrow()).cast(pl.String).cast(pl.Int64).to_numpy()
    return np.repeat(numbers, np.diff(starts, append=len(texts)))


def _tag(number: int) -> bytes:
    return b"%0*d" % (_TAG_BYTES, number)


class ChangeTopic:
    def __init__(self, store: JobStore, name: str) -> None:
        self.store, self.name = store, name
        self._layouts: dict[int, Layout] = {}

    def open(self) -> None:
        """For its one writer. On a follower it raises `NotLeaderError`."""
        self.store.create_topic(
            self.name, TopicConfig(compact=True, max_message_bytes=MAX_MESSAGE_BYTES), exist_ok=True
        )
        self.hold(self.state().visible_end)

    @property
    def id(self) -> str:
        return self.store.topic(self.name).id

    @property
    def end(self) -> int:
        return self.store.bounds(self.name, 0).next_offset

    def hold(self, offset: int) -> None:
        """Compaction must not replace a message by one that readers cannot have yet."""
        self.store.hold(_HOLDER, self.name, {0: offset})

    def state(self) -> CaptureState:
        found = self.store.read_by_key(self.name, 0, _STATE_KEY, max_messages=1)
        state: CaptureState = unpack(found.values[0] or b"", self.name, _CLASSES) if len(found) else CaptureState()
        return state

    def layout(self, number: int) -> Layout:
        if number not in self._layouts:
            found = self.store.read_by_key(self.name, 0, b"layout %d" % number, max_messages=1)
            self._layouts[number] = unpack(found.values[0] or b"", self.name, _CLASSES)
        return self._layouts[number]

    def add_layout(self, layout: Layout) -> None:
        self.append([Messages.of([pack(layout)], [b"layout %d" % layout.number], [_tag(LAYOUT)])])
        self._layouts[layout.number] = layout

    def append(self, parts: Sequence[Messages]) -> None:
        for part in parts:
            self.store.write(self.name, part, shard=0, flush=False)

    def save(self, state: CaptureState, *, is_whole: bool, commit: bool, flush: bool = True) -> CaptureState:
        """`is_whole` says that no transaction has been written in part."""
        end = self.end + 1
        state = replace(state, position_offset=end) if is_whole else state
        state = replace(state, visible_end=end) if commit else state
        message = Messages.of([pack(state)], [_STATE_KEY], [_tag(COMMIT if commit else STATE)])
        self.store.write(self.name, message, shard=0, flush=flush)
        return state

    def pages(self, start: int, end: int, max_messages: int = 250_000) -> Iterator[tuple[Messages, int]]:
        """Each with the offset after it."""
        while start < end:
            messages, start = self.store.read(
                self.name,
                0,
                start,
                max_messages=max_messages,
                max_bytes=min(_PAGE_BYTES, BUDGET.batch_bytes),
                end_offset=end,
            )
            yield messages, min(start, end)

    def step_end(self, start: int, until: int, state: CaptureState) -> int:
        """After the last commit of the first page that has one. A long snapshot or compacted range is cut anywhere.

        A commit from before some table's snapshot lacks that table, so it ends a step only once that is long.
        """
        if until - start <= 1000:
            return until
        last_snapshot = max((table.copy_offset for table in state.tables.values()), default=0)
        for number, (messages, end) in enumerate(self.pages(start, until), 1):
            assert messages.offsets is not None and messages.times is not None
            commits, is_long = messages.offsets[tags_of(messages) == COMMIT], number >= _SNAPSHOT_STEP_PAGES
            if len(commits) and (is_long or commits[-1] >= last_snapshot):
                return int(commits[-1]) + 1
            if is_long and (len(messages) < end - start or SNAPSHOT_TIME_MS in messages.times):
                return end
            start = end
        return until

    def latest_rows(self, table: CapturedTable, keys: pl.Series) -> Messages:
        """The last message of each key that has one."""
        if len(keys) * _MESSAGES_PER_LOOKUP < self.end - table.first_offset:
            found = [self.store.read_by_key(self.name, 0, key, max_messages=1) for key in keys]
        else:
            pages = (messages for messages, _ in self.pages(table.first_offset, self.end) if len(messages))
            found = [messages.filter(_key_column(messages).is_in(keys.implode()).to_numpy()) for messages in pages]
        messages = Messages.concat([part for part in found if len(part)])
        return messages.filter(_is_last(messages))

    def deletes(self, table: CapturedTable, before: int, time_ms: int) -> Iterator[Messages]:
        """Deletes for the table's rows that were last written before an offset."""
        latest: list[pl.DataFrame] = []
        for messages, _ in self.pages(table.first_offset, self.end):
            if len(messages):
                is_stale = ~messages.values.is_missing() & (np.asarray(messages.offsets) < before)
                page = pl.DataFrame({"key": _key_column(messages), "layout": tags_of(messages), "is_stale": is_stale})
                latest.append(page.filter(pl.col("key").bin.starts_with(b"%d\t" % table.number)))
        if latest:
            stale = pl.concat(latest).unique("key", keep="last", maintain_order=True).filter("is_stale")
            for (layout,), rows in stale.group_by("layout", maintain_order=True):
                keys = Values.from_arrow(rows["key"].to_arrow())
                times_ms = np.full(len(keys), time_ms, np.int64)
                yield row_messages(int(str(layout)), keys, Values.repeat(None, len(keys)), times_ms)


def _key_column(messages: Messages) -> pl.Series:
    assert messages.keys is not None
    return pl.Series(messages.keys.to_arrow())


def _is_last(messages: Messages) -> Mask:
    return _key_column(messages).is_last_distinct().to_numpy() if len(messages) else np.zeros(0, np.bool_)
