"""Messages whose key is written from some of a table's columns, in a format of its own, as Flink's tables have it."""

from dataclasses import replace

import numpy as np
import polars as pl

from rsqldb.connectors.common.format_options import key_columns, key_format, key_options, leaves_out_key, name_in_key
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.core.batch import INDEX
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.json.parser import JsonParser
from rsqldb_engine.formats.keys import KeyReader
from rsqldb_engine.formats.parsed import Parser, first_errors, moved, parse_in_blocks
from rsqldb_engine.formats.protocols import Decoded, DecodeOptions, Decoder, Encoded, EncodeOptions, Encoder
from rsqldb_engine.formats.raw import RawParser
from rsqldb_engine.formats.text.value_format import ValueFormat, overlay
from rsqldb_storage.common.values import Integers, Values


def encoder(table: Table, writing: EncodeOptions) -> Encoder:
    key = key_columns(table)
    return _KeyedEncoder(table, writing, key) if key else registry.encoder(writing)


def decoder(table: Table, reading: DecodeOptions) -> Decoder:
    key = key_columns(table)
    has_deletes = reading.key and reading.deleted and not registry.is_changelog(reading.options)
    if leaves_out_key(table) or (key and has_deletes and key_format(table) == "raw"):
        return _KeyedDecoder(table, reading, key)
    return registry.decoder(reading)


class _KeyedEncoder:
    def __init__(self, table: Table, writing: EncodeOptions, key: tuple[str, ...]) -> None:
        # Where the values leave the key out, this one only orders the changes.
        options = {} if leaves_out_key(table) else writing.options
        self._whole = registry.encoder(replace(writing, options=options))
        format_name = key_format(table)
        self._key_names = {name: name_in_key(table, name) for name in key}
        key_types = {new: writing.columns[old] for old, new in self._key_names.items()}
        self._key = registry.encoder(EncodeOptions(key_types, key_options(table), writing.zone))
        self._null_is_no_key = format_name == "raw" and not table.primary_key
        self._rest = None
        if leaves_out_key(table):
            rest = {name: dtype for name, dtype in writing.columns.items() if name not in key}
            self._rest = registry.encoder(EncodeOptions(rest, writing.options, writing.zone))
        self._names = list(writing.columns)

    def encode(self, frame: pl.DataFrame) -> Encoded:
        encoded = self._whole.encode(frame)
        rows = pl.DataFrame([frame[name] for name in self._names])
        rows = rows if encoded.rows is None else rows[encoded.rows]
        keys, key_errors = self._keys(rows)
        messages, errors = replace(encoded.messages, keys=keys), encoded.errors
        if self._rest is not None:  # Deletes come first.
            deletes = int(messages.values.is_missing().sum())
            rest = self._rest.encode(rows.slice(deletes))
            messages = replace(messages, values=Values.concat([Values.repeat(None, deletes), rest.messages.values]))
            errors = None if rest.errors is None else pl.concat([rest.errors.clear(deletes), rest.errors])
        if key_errors is not None:
            errors = key_errors if errors is None else key_errors.fill_null(errors)
        return Encoded(messages, encoded.rows, errors)

    def _keys(self, rows: pl.DataFrame) -> tuple[Values, pl.Series | None]:
        """The keys, and why the key's schema refuses some."""
        columns = [rows[old].alias(new) for old, new in self._key_names.items()]
        encoded = self._key.encode(pl.DataFrame(columns))
        keys = encoded.messages.values
        if self._null_is_no_key and columns[0].has_nulls():
            keys = replace(keys, missing=columns[0].is_null().to_numpy())
        return keys, encoded.errors


class _KeyedDecoder:
    """The key's columns come from the key: in deletes and, where the values leave them out, in all rows."""

    def __init__(self, table: Table, reading: DecodeOptions, key: tuple[str, ...]) -> None:
        self._is_left_out = leaves_out_key(table)
        left_out = key if self._is_left_out else ()
        rest = tuple(field for field in reading.fields if field.name not in left_out)
        names = tuple(name for name in reading.names if name not in left_out)
        self._values = registry.decoder(
            DecodeOptions(rest, names, reading.options, reading.zone, first_messages=reading.first_messages)
        )
        self._deleted = reading.deleted
        self._columns = [field.column for field in reading.fields] + ([reading.deleted] if reading.deleted else [])
        self._fields = [
            replace(field, name=name_in_key(table, field.name)) for field in reading.fields if field.name in key
        ]
        names = tuple(field.name for field in self._fields)
        self._keys = _key_parser(table, DecodeOptions(tuple(self._fields), (), reading.options, reading.zone, names))

    def decode(self, values: Values, keys: Values | None = None) -> Decoded:
        decoded, keys = self._values.decode(values), keys or Values.repeat(None, len(values))
        frame, index = decoded.frame, np.arange(len(values)) if decoded.index is None else decoded.index.to_numpy()
        is_from_key = np.full(len(index), self._is_left_out)
        if self._deleted is not None:
            is_delete = (values.lengths() == 0) & (keys.lengths() > 0)
            is_delete[index] = False
            frame, index = _with_deletes(frame, index, is_delete.nonzero()[0], self._deleted)
            is_from_key = is_delete[index] | self._is_left_out
        if not (self._fields if self._is_left_out else is_from_key.any()):
            return Decoded(frame, pl.Series(INDEX, index), decoded.errors)
        owners = index[is_from_key]
        parsed = parse_in_blocks(self._keys, keys if len(owners) == len(keys) else keys.take(owners), self._fields)
        marks = pl.Series(is_from_key)
        columns = (new if self._is_left_out else overlay(frame[new.name], marks, new) for new in parsed.frame)
        frame = frame.with_columns(columns).select(self._columns)
        if (errors := first_errors(moved(parsed.errors, owners))) is None:
            return Decoded(frame, pl.Series(INDEX, index), decoded.errors)
        kept = ~np.isin(index, errors[INDEX].to_numpy())
        errors = first_errors([each for each in (decoded.errors, errors) if each is not None])
        return Decoded(frame.filter(pl.Series(kept)), pl.Series(INDEX, index[kept]), errors)


def _key_parser(table: Table, reading: DecodeOptions) -> Parser:
    value_format = ValueFormat.of(reading.options, reading.zone)
    if reading.fields and key_format(table) == "raw":
        return RawParser(reading.fields[0], value_format)
    if reading.fields and table.primary_key:
        return KeyReader(reading)
    if reading.fields and key_format(table) == "avro-confluent":
        from rsqldb_engine.formats.writer_schemas import key_parser

        return key_parser(reading)
    return JsonParser(reading.fields, value_format)


def _with_deletes(rows: pl.DataFrame, index: Integers, deletes: Integers, mark: str) -> tuple[pl.DataFrame, Integers]:
    """A row of NULLs for each delete, all in the order of their messages."""
    rows = pl.DataFrame([*rows, pl.Series(mark, np.zeros(len(index), np.bool_))])
    if not len(deletes):
        return rows, index
    index = np.concatenate((index, deletes))
    order = index.argsort()
    return pl.concat([rows, rows.clear(len(deletes)).with_columns(pl.lit(True).alias(mark))])[order], index[order]
