"""Parses messages that each hold one Protobuf message."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from rsqldb_engine.formats.avro.walk import Walk
from rsqldb_engine.formats.cdc.logical_types import decimal_text
from rsqldb_engine.formats.confluent.framing import without_prefix
from rsqldb_engine.formats.parquet import convert, stored_names
from rsqldb_engine.formats.parsed import Parsed, errors_at, merged
from rsqldb_engine.formats.protobuf.checks import invalid_times
from rsqldb_engine.formats.protobuf.schema import Descriptor, FileDescriptor, converter, messages_of
from rsqldb_engine.formats.protocols import DecodeOptions
from rsqldb_engine.formats.text.value_format import ValueFormat, computed
from rsqldb_storage.common.values import Values


class ProtobufParser:
    """An empty message is a row of defaults. Only a missing one is no row."""

    def __init__(self, reading: DecodeOptions, message: Descriptor) -> None:
        self._fields = reading.fields
        self._message = message
        self._converter = converter(message)
        self._value_format = ValueFormat.of(reading.options, reading.zone)
        self._wanted = stored_names(reading.fields, [field.name for field in message.fields])

    def parse(self, values: Values) -> Parsed:
        blank = values.is_missing()
        rows = (~blank).nonzero()[0]
        payloads = (values if len(rows) == len(values) else values.take(rows)).to_arrow().cast(pa.binary())
        batches, broken = [], np.zeros(len(values), np.bool_)
        for first, batch in self._convert(payloads, 0):
            if batch is None:
                broken[rows[first]] = True
            else:
                batches.append(batch)
        if broken.any():
            payloads = payloads.filter(~broken[rows])
        rows = (~blank & ~broken).nonzero()[0]
        errors = errors_at(broken, f"the message is not a valid {self._message.full_name} of the Protobuf schema")
        parts = [(rows, self._rows(pa.Table.from_batches(batches), payloads))] if len(rows) else []
        return merged(parts, self._fields, blank, errors)

    def _convert(self, payloads: Any, first: int) -> Iterator[tuple[int, Any]]:
        """Record batches, and None for each broken message. One of those fails a whole batch, which is then halved."""
        try:
            batch = self._converter.array_to_record_batch(payloads)
        except BaseException as error:
            # A length that overflows makes ptars panic, and the class of that exception cannot be imported.
            if not isinstance(error, ValueError) and type(error).__name__ != "PanicException":
                raise
            batch = None
        if batch is not None or len(payloads) == 1:
            yield first, batch
            return
        half = len(payloads) // 2
        yield from self._convert(payloads[:half], first)
        yield from self._convert(payloads[half:], first + half)

    def _rows(self, table: Any, payloads: Any) -> Parsed:
        stored, errors, count = {}, [], len(payloads)
        for name, stored_name in self._wanted.items():
            column, field = pl.Series(stored_name, table[stored_name]), self._message.fields_by_name[stored_name]
            if field.has_default_value:
                column = column.fill_null(pl.Series([_default(field)]).cast(column.dtype))
            elif field.message_type and field.message_type.full_name == "confluent.type.Decimal":
                column = column if field.is_repeated else _decimals(column)
            elif (invalid := invalid_times(column, self._message, payloads)).any():
                errors += errors_at(invalid, f"column {name}: a date or time is incomplete or out of range")
                column = computed(column, pl.when(pl.Series(~invalid)).then(pl.first()))
            stored[name] = column
        parsed = convert(stored, count, self._fields, self._value_format)
        return Parsed(parsed.frame, parsed.blank, errors + parsed.errors)


class IndexedParser:
    """Reads what follows Confluent's header: the position of the message's type in its file, then the message."""

    def __init__(self, reading: DecodeOptions, file: FileDescriptor) -> None:
        self._reading = reading
        self._messages = messages_of(file)
        self._parsers: dict[tuple[int, ...], ProtobufParser] = {}

    def parse(self, values: Values) -> Parsed:
        walk, starts = Walk(values), values.offsets[:-1]
        counts, at = walk.numbers(starts)
        depth = max(map(len, self._messages), default=1)
        paths = np.full((len(values), depth), -1)
        paths[:, 0] = 0  # A count of zero stands for the first type.
        for level in range(depth):
            longer = counts > level
            paths[longer, level], at[longer] = walk.numbers(at[longer])
        unknown, parts = np.ones(len(values), np.bool_), []
        is_valid = (counts >= 0) & (counts <= depth) & (at <= walk.ends)
        for path, message in self._messages.items():
            chosen = is_valid & (np.maximum(counts, 1) == len(path)) & (paths[:, : len(path)] == path).all(axis=1)
            if len(rows := chosen.nonzero()[0]):
                if path not in self._parsers:
                    self._parsers[path] = ProtobufParser(self._reading, message)
                parts.append((rows, self._parsers[path].parse(without_prefix(values, rows, (at - starts)[rows]))))
                unknown[rows] = False
        errors = errors_at(unknown, "the message's header names no message type of its Protobuf schema")
        return merged(parts, self._reading.fields, np.zeros(len(values), np.bool_), errors)


def _default(field: Any) -> Any:
    return field.enum_type.values_by_number[field.default_value].name if field.enum_type else field.default_value


def _decimals(column: pl.Series) -> pl.Series:
    """Confluent's Decimal as text."""
    return decimal_text(column.struct.field("value").bin.encode("base64"), column.struct.field("scale"))
