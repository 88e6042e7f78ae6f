"""Copies snapshots and changes into a capture's topic, in one session with the source.

A table is copied in chunks by primary key, each in a short transaction of its own, while the log waits. The log is then
applied from before the first chunk. Once it has passed the last, every row is at its latest version, and only then is
there a commit. So readers see no gap, and no change that the snapshot had already.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from rsqldb.connectors.cdc.log import (
    BEFORE,
    UPSERT,
    ChangeLog,
    Changes,
    Invalidated,
    Position,
    Progress,
    Truncated,
)
from rsqldb.connectors.cdc.topic import (
    SNAPSHOT_TIME_MS,
    CapturedTable,
    CaptureState,
    ChangeTopic,
    Layout,
    keys_of,
    row_messages,
)
from rsqldb.connectors.cdc.unchanged import fill_unchanged
from rsqldb.connectors.databases.client import Comparison
from rsqldb.connectors.databases.schema import RemoteTable
from rsqldb.connectors.databases.text_rows import Cells
from rsqldb_engine.core.serial_executor import SerialExecutor
from rsqldb_storage.common import pieces
from rsqldb_storage.messages import Values

_FIRST_CHUNK_ROWS = 256
_CHUNK_BYTES = 16 << 20


class ChangeWriter:
    """Its `state` may be ahead of the topic's until `save`."""

    def __init__(self, topic: ChangeTopic, log: ChangeLog) -> None:
        self._topic, self._log = topic, log
        self.state = self.saved = topic.state()
        self._is_whole = True
        self._is_visible = self.state.visible_end == topic.end
        self._variants: dict[tuple[str, RemoteTable], Layout] = {}
        self._chunk_rows: dict[str, int] = {}

    def resume(self) -> None:
        """The last session may have written changes beyond its position. Readers wait until the log is past them."""
        if self.state.position_offset < self._topic.end:
            self.state = replace(self.state, consistent_at=self._log.now()[0])

    def roll_back(self) -> None:
        """After an error. This writer can still save a change of the state, but must then make way for a new one."""
        self.state, self._is_whole = self.saved, False

    @property
    def is_consistent(self) -> bool:
        """Whether the topic has the tables as they were at one moment."""
        state = self.state
        is_copying = any(table.status in ("wanted", "copying") for table in state.tables.values())
        return (
            self._is_whole and not is_copying and state.position is not None and state.position >= state.consistent_at
        )

    @property
    def has_news(self) -> bool:
        """Whether a commit would give readers something."""
        return not self._is_visible and self.is_consistent

    def has_reached(self, position: Position) -> bool:
        return self._is_whole and (self.state.position or ()) >= position

    def remote(self, name: str) -> RemoteTable:
        return self._topic.layout(self.state.tables[name].layout).remote

    def update(self, name: str, **changes: Any) -> None:
        self.state = replace(
            self.state, tables={**self.state.tables, name: replace(self.state.tables[name], **changes)}
        )

    def add(self, name: str, schema: str | None, table: str, with_snapshot: bool) -> None:
        added = CapturedTable(
            self._next_number(), schema, table, with_snapshot=with_snapshot, first_offset=self._topic.end
        )
        self.state = replace(self.state, tables={**self.state.tables, name: added})

    def remove(self, name: str) -> None:
        self._delete_rows(name, self._topic.end, SNAPSHOT_TIME_MS)
        self.state = replace(self.state, tables={key: table for key, table in self.state.tables.items() if key != name})

    def advance_time(self, time_ms: int) -> None:
        if time_ms > self.state.time_ms:
            self.state, self._is_visible = replace(self.state, time_ms=time_ms), False

    def save(self, *, flush: bool = True) -> CaptureState:
        """A commit is always flushed."""
        commit = self.has_news
        self.state = self.saved = self._topic.save(
            self.state, is_whole=self._is_whole, commit=commit, flush=flush or commit
        )
        self._is_visible |= commit
        return self.state

    def begin_snapshot(self, name: str, remote: RemoteTable) -> None:
        """All that the topic has of the log must be visible to queries."""
        table = self.state.tables[name]
        if table.layout and self.remote(name).key != remote.key:
            self._delete_rows(name, self._topic.end, SNAPSHOT_TIME_MS)
            self.update(name, first_offset=self._topic.end)
        self._variants = {key: layout for key, layout in self._variants.items() if key[0] != name}
        layout = self._add_layout(name, remote)
        self.update(name, has_history=bool(table.layout))
        self.update(name, status="copying", layout=layout.number, copy_offset=self._topic.end, copied_until=None)
        if not table.with_snapshot:
            self.update(name, status="live", was_live=True)

    def copy_chunk(self, name: str, max_rows: int | None) -> None:
        table, layout = self.state.tables[name], self._topic.layout(self.state.tables[name].layout)
        remote, limit = layout.remote, max_rows or self._chunk_rows.get(name, _FIRST_CHUNK_ROWS)
        after = pl.DataFrame([table.copied_until], orient="row") if table.copied_until else None
        where = [] if after is None else [Comparison(remote.columns_named(remote.key), ">", after)]
        count, size_bytes, rows = 0, 0, None
        # One block is stored while the next arrives.
        with closing(SerialExecutor[None]("snapshot writer", threaded=True)) as writing:
            for rows in self._log.client.select(remote, remote.columns, where, limit):
                writing.start(partial(self._write_snapshot_rows, table.number, layout, rows))
                count, size_bytes = count + len(rows), size_bytes + len(rows.data)
            writing.wait()
        if rows is not None:
            last = Cells(rows.slice(len(rows) - 1, len(rows)), len(remote.columns))
            self.update(name, copied_until=tuple(last.text(layout.place_of(key) or 0)[0] for key in remote.key))
        if count == limit:
            self._chunk_rows[name] = max(min(limit * 32, _CHUNK_BYTES * count // size_bytes), 1)
            return
        if table.has_history:
            self._delete_rows(name, table.copy_offset, SNAPSHOT_TIME_MS)
        self.state = replace(self.state, consistent_at=self._log.now()[0])
        self.update(name, status="live", was_live=True, copied_until=None)

    def _write_snapshot_rows(self, table_number: int, layout: Layout, rows: Values) -> None:
        keys = keys_of(table_number, layout, Cells(rows, len(layout.remote.columns)))
        self._topic.append([row_messages(layout.number, keys, rows, np.full(len(rows), SNAPSHOT_TIME_MS))])

    def apply_log(self) -> Progress | None:
        """Write what has arrived. Gives the last position that it has reached, if it has got to any."""
        progress, floor_ms = None, self.state.time_ms
        live = {name: self.remote(name) for name, table in self.state.tables.items() if table.status == "live"}
        events = list(self._log.read(live))
        # The start of a very large transaction may follow whole ones, which must be committed first.
        for event in events:
            if isinstance(event, Progress):
                progress, self._is_whole = event, True
                self.state = replace(self.state, position=max(self.state.position or (), event.position))
                if event is not events[-1]:
                    self.save()
            elif self.state.tables[event.table].status == "live":
                self._is_whole = self._is_visible = False
                if isinstance(event, Invalidated):
                    self.update(event.table, status="wanted")
                elif isinstance(event, Truncated):
                    self.advance_time(event.time_ms)
                    self._delete_rows(event.table, self._topic.end, self.state.time_ms)
                    floor_ms = self.state.time_ms
                else:
                    self._write_changes(event, floor_ms)
        return progress

    def _write_changes(self, changes: Changes, floor_ms: int) -> None:
        name, table, rows = changes.table, self.state.tables[changes.table], changes.rows
        if (layout := self._layout_of(changes)) is None:
            return self.update(name, status="wanted")
        if changes.has_unchanged:
            latest_rows = partial(self._topic.latest_rows, table)
            is_consistent = (self.state.position or ()) >= self.state.consistent_at
            rows = fill_unchanged(
                changes, table.number, layout, self._topic, latest_rows, self._log.client, is_consistent=is_consistent
            )
        keys = keys_of(table.number, layout, Cells(rows, len(changes.columns)))
        times_ms = np.maximum.accumulate(np.maximum(changes.times_ms, floor_ms))
        self.advance_time(int(times_ms[-1]))
        is_upsert, kept = changes.kinds == UPSERT, np.ones(len(rows), np.bool_)
        if not is_upsert.all():
            rows = pieces.cut(rows.data, rows.offsets[:-1], np.where(is_upsert, rows.lengths(), -1))
            if (is_before := changes.kinds == BEFORE).any():  # It is a delete if the key has changed.
                column = pl.Series(keys.to_arrow())
                kept = ~(is_before & column.eq_missing(column.shift(-1)).to_numpy())
        return self._topic.append([row_messages(layout.number, keys, rows, times_ms).filter(kept)])

    def _layout_of(self, changes: Changes) -> Layout | None:
        """None if a column has another type than in the snapshot, as all its values may have changed with that."""
        name, layout = changes.table, self._topic.layout(self.state.tables[changes.table].layout)
        if changes.columns == layout.remote.columns:
            return layout
        natives = {column.name: column.native for column in layout.remote.columns}
        if any(natives.get(column.name, column.native) != column.native for column in changes.columns):
            return None
        remote = replace(layout.remote, columns=changes.columns)
        if (name, remote) not in self._variants:
            self._variants[name, remote] = self._add_layout(name, remote)
        return self._variants[name, remote]

    def _add_layout(self, name: str, remote: RemoteTable) -> Layout:
        """Its number is saved first, so that a crash cannot lead to a second layout with it."""
        layout = Layout(self._next_number(), name, remote)
        self.saved = self._topic.save(
            replace(self.saved, last_number=layout.number), is_whole=False, commit=False, flush=False
        )
        self._topic.add_layout(layout)
        self._is_visible = False
        return layout

    def _next_number(self) -> int:
        self.state = replace(self.state, last_number=self.state.last_number + 1)
        return self.state.last_number

    def _delete_rows(self, name: str, before: int, time_ms: int) -> None:
        self._topic.append(list(self._topic.deletes(self.state.tables[name], before, time_ms)))
