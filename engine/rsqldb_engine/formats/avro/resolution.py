"""Avro's schema resolution: the reader's aliases and defaults, applied to values that a writer's schema gave."""

import numpy as np
import polars as pl

from rsqldb_engine.formats.avro.columns import ColumnReader
from rsqldb_engine.formats.avro.encoder import RecordWriter
from rsqldb_engine.formats.avro.framing import Framing
from rsqldb_engine.formats.avro.schema import Type
from rsqldb_engine.formats.avro.walk import Walk
from rsqldb_engine.formats.text.value_format import ValueFormat
from rsqldb_storage.common.values import Values


def default_of(record: Type, name: str, value_format: ValueFormat) -> pl.Series:
    """One value. A record of this field alone, written with no column, is the default in Avro's binary encoding."""
    member = record.members[record.names.index(name)]
    alone = Framing(Type("record", (member,), (name,), record.defaults), None)
    encoded, _ = RecordWriter(alone, {}, value_format).write(pl.DataFrame(height=1))
    start = np.zeros(1, np.int64)
    return ColumnReader(Walk(Values.from_arrow(encoded)), name).column(member, start, start)


def resolved(column: pl.Series, writer: Type, reader: Type, value_format: ValueFormat) -> pl.Series:
    """The column, with the fields that the records within it lack."""
    value = _resolved(pl.first(), writer, reader, value_format)
    return column if value is None else column.to_frame().select(value).to_series()


def _resolved(value: pl.Expr, writer: Type, reader: Type, value_format: ValueFormat) -> pl.Expr | None:
    """None where nothing changes."""
    writer, reader = _without_null(writer), _without_null(reader)
    match writer.kind, reader.kind:
        case "array", "array":
            item = _resolved(pl.element(), writer.members[0], reader.members[0], value_format)
            return None if item is None else value.list.eval(item)
        case "map", "map":
            if (item := _resolved(pl.element().struct[1], writer.members[0], reader.members[0], value_format)) is None:
                return None
            return value.map.entries().list.eval(pl.struct(key=pl.element().struct[0], value=item)).list.to_map()
        case "record", "record":
            fields = {name: _field(value, name, writer, reader, value_format) for name in reader.names}
            changed = {name: field for name, field in fields.items() if field is not None}
            whole = {name: value.struct[at] for at, name in enumerate(writer.names)} | changed
            named = [field.alias(name) for name, field in whole.items()]
            return pl.when(value.is_not_null()).then(pl.struct(named)) if changed else None
    return None


def _field(record: pl.Expr, name: str, writer: Type, reader: Type, value_format: ValueFormat) -> pl.Expr | None:
    written = next((each for each in (name, *reader.aliases.get(name, ())) if each in writer.names), None)
    if written is None:
        is_missing = name.lower() not in map(str.lower, writer.names) and reader.defaults.get(name) is not None
        return pl.lit(default_of(reader, name, value_format)).first() if is_missing else None
    at = writer.names.index(written)
    inner = _resolved(record.struct[at], writer.members[at], reader.members[reader.names.index(name)], value_format)
    return record.struct[at] if inner is None and written != name else inner


def _without_null(type_: Type) -> Type:
    filled = [member for member in type_.members if member.kind != "null"]
    return filled[0] if type_.kind == "union" and len(filled) == 1 else type_
