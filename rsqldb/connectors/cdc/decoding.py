"""Turns the messages of a capture's topic into the rows that a scan asks for."""

import numpy as np
import polars as pl

from rsqldb.common import types
from rsqldb.connectors.cdc.topic import ChangeTopic, Layout, tags_of
from rsqldb.connectors.databases import text_rows
from rsqldb.connectors.spi import ScanSpec
from rsqldb.sql.ir.connector_descriptor import DATABASE_METADATA
from rsqldb_engine.connectors.topic.metadata import UPSERT_KEY, Metadata, read_metadata
from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.core.batch import INDEX
from rsqldb_engine.formats.parsed import RowErrors, first_errors, moved
from rsqldb_engine.formats.protocols import Decoded, Field
from rsqldb_engine.formats.text.spans import readable
from rsqldb_storage.common.values import Integers
from rsqldb_storage.messages import Messages


class ChangeDecoder:
    def __init__(self, scan: ScanSpec, topic: ChangeTopic) -> None:
        self._scan, self._topic = scan, topic
        self._fields = [
            Field(c.name, name, c.type.dtype) for name, c in scan.columns.items() if c.type and not c.metadata
        ]

    def decode(self, messages: Messages) -> Decoded:
        groups = tags_of(messages) * 2 + messages.values.is_missing()
        numbers = [int(groups[0])] if (groups == groups[0]).all() else np.unique(groups).tolist()
        frames, places, errors = [], [], RowErrors()
        for number in numbers:
            chosen = np.flatnonzero(groups == number)
            part = messages if len(numbers) == 1 else messages.take(chosen)
            frame, kept, found = self._decode_group(part, self._topic.layout(number // 2), is_delete=number % 2 == 1)
            frames.append(frame)
            places.append(chosen[kept])
            errors += moved(found, chosen)
        frame, index = pl.concat(frames, rechunk=True), np.concatenate(places)
        if len(numbers) > 1:
            frame, index = frame[order := index.argsort(kind="stable")], index[order]
        return Decoded(frame, pl.Series(INDEX, index), first_errors(errors))

    def _decode_group(
        self, messages: Messages, layout: Layout, *, is_delete: bool
    ) -> tuple[pl.DataFrame, Integers, RowErrors]:
        """A row that does not fit the declared types is rejected, and deletes its key's earlier version."""
        remote, count = layout.remote, len(messages)
        assert messages.keys is not None
        names = ("", *remote.key) if is_delete else tuple(column.name for column in remote.columns)
        cells = text_rows.Cells(messages.keys if is_delete else messages.values, len(names))
        found = [(field, remote.find(field.name)) for field in self._fields]
        wanted = [
            (f, names.index(c.name) if c and c.name in names else None, c.type if c else types.NULL) for f, c in found
        ]
        parsed = text_rows.decode(cells, wanted, self._scan.zone)
        is_deleted = np.full(count, is_delete)
        for errors in parsed.errors:
            is_deleted[errors[INDEX].to_numpy()] = True
        deleted = pl.Series(str(self._scan.deleted), is_deleted)
        frame = frame_of([*parsed.frame, *self.metadata(messages, layout), deleted], count)
        kept = np.arange(count)
        key = [field.column for field in self._fields if field.name in self._scan.table.primary_key]
        if parsed.errors and key:
            kept = np.flatnonzero(frame.select(pl.all_horizontal(pl.col(key).is_not_null())).to_series().to_numpy())
            frame = frame[kept]
        return frame, kept, [] if is_delete else parsed.errors

    def metadata(self, messages: Messages, layout: Layout) -> list[pl.Series]:
        database = self._scan.table.options["database-name"]
        names = dict(zip(DATABASE_METADATA, (database, layout.remote.schema, layout.remote.name), strict=True))
        columns = []
        for name, column in self._scan.columns.items():
            if not (column.metadata and column.type):
                continue
            if column.metadata in names:
                values = pl.repeat(names[column.metadata], len(messages), eager=True).cast(
                    column.type.dtype, strict=False
                )
            elif column.metadata == UPSERT_KEY and messages.keys is not None:
                values = readable(messages.keys)
            else:
                wanted = {name: Metadata(column.metadata, column.type.dtype)}
                values = read_metadata(messages, np.zeros(len(messages), np.int64), wanted).to_series()
            columns.append(values.alias(name))
        return columns
