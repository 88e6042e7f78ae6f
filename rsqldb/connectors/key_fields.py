"""Messages whose key is written from some of a table's columns, in a format of its own, as Flink's tables have it."""

from dataclasses import replace

import numpy as np
import polars as pl

from rsqldb import broker_options
from rsqldb.relations import Table
from rsqldb_engine.connectors.protocols import INDEX
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.keys import parse_keys
from rsqldb_engine.formats.parsed import first_faults
from rsqldb_engine.formats.protocols import Decoded, Decoder, Encoded, Encoder, Reading, Writing
from rsqldb_engine.formats.spelling import Spelling
from rsqldb_storage.values import Values


def encoder(table: Table, writing: Writing) -> Encoder:
    key = broker_options.key_columns(table)
    return _KeyedEncoder(table, writing, key) if key else registry.encoder(writing)


def decoder(table: Table, reading: Reading) -> Decoder:
    key = broker_options.key_columns(table) if broker_options.leaves_out_key(table) else ()
    is_wanted = any(field.name in key for field in reading.fields)
    return _KeyedDecoder(reading, key) if is_wanted else registry.decoder(reading)


class _KeyedEncoder:
    def __init__(self, table: Table, writing: Writing, key: tuple[str, ...]) -> None:
        # Where the values leave the key out, this one only orders the changes.
        options = {} if broker_options.leaves_out_key(table) else writing.options
        self._whole = registry.encoder(replace(writing, options=options))
        key_format = table.options.get("key.format", "json").strip().lower()
        self._key = registry.encoder(
            Writing({n: writing.columns[n] for n in key}, {"format": key_format}, writing.zone)
        )
        self._rest = None
        if broker_options.leaves_out_key(table):
            rest = {name: dtype for name, dtype in writing.columns.items() if name not in key}
            self._rest = registry.encoder(Writing(rest, writing.options, writing.zone))
        self._names = list(writing.columns)

    def encode(self, frame: pl.DataFrame) -> Encoded:
        encoded = self._whole.encode(frame)
        rows = pl.DataFrame([frame[name] for name in self._names])
        rows = rows if encoded.rows is None else rows[encoded.rows]
        messages = replace(encoded.messages, keys=self._key.encode(rows).messages.values)
        if self._rest is not None:  # Deletes come first.
            deletes = int(messages.values.is_missing().sum())
            rest = self._rest.encode(rows.slice(deletes))
            messages = replace(messages, values=Values.concat([Values.repeat(None, deletes), rest.messages.values]))
            faults = None if rest.faults is None else pl.concat([rest.faults.clear(deletes), rest.faults])
            return Encoded(messages, encoded.rows, faults)
        return Encoded(messages, encoded.rows, encoded.faults)


class _KeyedDecoder:
    def __init__(self, reading: Reading, key: tuple[str, ...]) -> None:
        self._values = registry.decoder(reading)
        fields = tuple(field for field in reading.fields if field.name in key)
        self._fields, self._spelling = fields, Spelling.of(reading.options, reading.zone)

    def decode(self, values: Values, keys: Values | None = None) -> Decoded:
        decoded = self._values.decode(values, keys)
        parsed = parse_keys(keys or Values.repeat(None, len(values)), self._fields, self._spelling)
        index = np.arange(len(values)) if decoded.index is None else decoded.index.to_numpy()
        frame = decoded.frame.with_columns(parsed.frame[index])
        if (faults := first_faults(parsed.faults)) is None:
            return Decoded(frame, decoded.index, decoded.faults)
        kept = ~np.isin(index, faults[INDEX].to_numpy())
        faults = first_faults([each for each in (decoded.faults, faults) if each is not None])
        return Decoded(frame.filter(pl.Series(kept)), pl.Series(INDEX, index[kept]), faults)
