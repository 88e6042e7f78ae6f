"""Encodes rows as Avro records."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from rsqldb_engine.core.batch import INDEX
from rsqldb_engine.formats.avro import pieces
from rsqldb_engine.formats.avro.framing import Framing
from rsqldb_engine.formats.avro.pieces import Pieces
from rsqldb_engine.formats.avro.schema import STRING, TIMES, Type
from rsqldb_engine.formats.parquet import convert
from rsqldb_engine.formats.parsed import RowErrors, errors_at, first_errors, moved
from rsqldb_engine.formats.protocols import Field, FormatError
from rsqldb_engine.formats.text.value_format import ValueFormat
from rsqldb_storage.common.pieces import join

_Written = tuple[Pieces, RowErrors]


class RecordWriter:
    def __init__(self, framing: Framing, columns: Mapping[str, pl.DataType], value_format: ValueFormat) -> None:
        self._framing = framing
        self._value_format = value_format
        self.write(pl.DataFrame(schema=columns))  # Finds the names that do not match.

    def write(self, rows: pl.DataFrame) -> _Written:
        records, errors = self._fields(self._framing.record, rows, "")
        if (branch := self._framing.branch) is not None:
            records = join(pieces.constant(_number(branch), len(records)), records)
        return records, errors

    def _fields(self, record: Type, rows: pl.DataFrame, prefix: str) -> _Written:
        lowered = {name.lower(): name for name in rows.columns if name not in record.names}
        sources = [name if name in rows.columns else lowered.get(name.lower()) for name in record.names]
        if unknown := [name for name in rows.columns if name not in sources]:
            raise FormatError(f"The Avro schema has no field for the column {prefix}{unknown[0]}.")
        columns, errors = [pieces.constant(b"", rows.height)], []
        for name, member, source in zip(record.names, record.members, sources, strict=True):
            if source is not None:
                written, found = self._write(member, rows[source], prefix + name)
                errors += found
            else:
                written = pieces.constant(self._default(record, name, member, prefix), rows.height)
            columns.append(written)
        return join(*columns), errors

    def _default(self, record: Type, name: str, member: Type, prefix: str) -> bytes:
        if (written := self._of_json(member, record.defaults.get(name))) is None:
            raise FormatError(f"The field {prefix}{name} of the Avro schema has no column, and no valid default.")
        return written

    def _of_json(self, type_: Type, value: Any) -> bytes | None:
        """None if it does not fit. A default has a character for each byte, and no regard to logical types."""
        parts: list[bytes | None]
        match type_.kind, value:
            case "union", _:
                tries = ((number, self._of_json(branch, value)) for number, branch in enumerate(type_.members))
                return next((_number(number) + written for number, written in tries if written is not None), None)
            case "record", dict():
                given = {**type_.defaults, **value}
                parts = list(map(self._of_json, type_.members, map(given.get, type_.names)))
            case "array", [_, *_]:
                parts = [_number(len(value)), *(self._of_json(type_.members[0], item) for item in value), _number(0)]
            case "map", dict() if value:
                entries = (map(self._of_json, (STRING, type_.members[0]), entry) for entry in value.items())
                parts = [_number(len(value)), *chain.from_iterable(entries), _number(0)]
            case _:
                column = pl.Series([value if isinstance(value, str | None) else json.dumps(value)], dtype=pl.String)
                if isinstance(value, str) and type_.kind in ("bytes", "fixed"):
                    column = pl.Series([value.encode("latin-1", "replace")])
                written, errors = self._write(replace(type_, logical=None), column, "")
                return None if errors else bytes(written[0].as_py())
        return None if None in parts else b"".join(filter(None, parts))

    def _write(self, type_: Type, column: pl.Series, place: str) -> _Written:
        if type_.kind == "union":
            return self._branches(type_, column, place)
        if type_.kind == "null":
            errors = errors_at(column.is_not_null().to_numpy(), f"column {place}: the Avro schema allows only NULL")
            return pieces.constant(b"", len(column)), errors
        errors = []
        if not (column.dtype.is_nested() and column.dtype.base_type() == type_.dtype.base_type()):
            converted = convert({place: column}, len(column), [Field(place, place, type_.dtype)], self._value_format)
            column, errors = converted.frame.to_series(), converted.errors
        if not column.has_nulls():
            written, found = self._write_present(type_, column, place)
            return written, errors + found
        absent = column.is_null().to_numpy()
        written, found = self._write_present(type_, column.drop_nulls(), place)
        errors += errors_at(absent, f"column {place}: the Avro schema does not allow NULL")
        rows = np.where(absent, 0, (~absent).cumsum())
        return pieces.chosen([pieces.constant(b"", 1), written], rows), errors + moved(found, np.flatnonzero(~absent))

    def _branches(self, union: Type, column: pl.Series, place: str) -> _Written:
        """A value takes the branch nearest to its own type if it fits there, and otherwise the next that it fits."""
        ranked = _ranked(union, column.dtype)
        order, left = np.zeros(len(column), np.int64), np.arange(len(column))
        parts: list[Pieces] = []
        errors: RowErrors = []
        for number, branch in ranked:
            if branch.kind == "null" and len(ranked) > 1:
                rows, left = column.is_null().arg_true().to_numpy(), left[column.is_not_null().to_numpy()]
                written = pieces.constant(b"", len(rows))
            else:
                values = column if len(left) == len(column) else column.gather(left)
                written, found = self._write(branch, values, place)
                rows, errors = left, moved(found + _of_other_records(union, branch, values, place), left)
                left = left[:0] if (first := first_errors(errors)) is None else first[INDEX].to_numpy()
            order[rows] = np.arange(len(rows)) + sum(map(len, parts))
            parts.append(join(pieces.numbers(np.full(len(rows), number)), written))
        is_in_order = len(parts[-1]) == len(column)
        return parts[-1] if is_in_order else pieces.chosen(parts, order), errors

    def _write_present(self, type_: Type, column: pl.Series, place: str) -> _Written:
        match type_.kind:
            case "record":
                rows = column.struct.unnest() if column.struct.fields else pl.DataFrame(height=len(column))
                return self._fields(type_, rows, f"{place}.")
            case "array" | "map":
                return self._collections(type_, column, place)
            case "boolean" | "float" | "double":
                plain = column.to_numpy().astype({"boolean": "u1", "float": "<f4", "double": "<f8"}[type_.kind])
                return pieces.of_rows(plain.view(np.uint8).reshape(-1, plain.itemsize)), []
            case "enum":
                chosen = column.cast(pl.Enum(type_.names), strict=False).to_physical()
                reasons = f"column {place}: '" + column.filter(chosen.is_null()) + "' is no symbol of the Avro enum"
                written = pieces.numbers(chosen.fill_null(0).cast(pl.Int64).to_numpy())
                return written, errors_at(chosen.is_null().to_numpy(), reasons)
            case "int" | "long":
                return _integers(type_, column, place)
        return _bytes(type_, column, place)

    def _collections(self, type_: Type, column: pl.Series, place: str) -> _Written:
        lists = column.map.entries() if type_.kind == "map" else column
        counts = lists.list.len().cast(pl.Int64).to_numpy()
        items = lists.filter(counts > 0).explode()
        if type_.kind == "map":
            keys, key_errors = self._write(STRING, items.struct[0], place)
            written, errors = self._write(type_.members[0], items.struct[1], place)
            written, errors = join(keys, written), key_errors + errors
        else:
            written, errors = self._write(type_.members[0], items, place)
        ends = pieces.of_rows(np.zeros((len(counts), 1), np.uint8), (counts > 0).astype(np.int64))
        owners = np.arange(len(counts)).repeat(counts)
        return join(pieces.numbers(counts), pieces.runs(written, counts), ends), moved(errors, owners)


def _number(value: int) -> bytes:
    return bytes(pieces.numbers(np.array([value]))[0].as_py())


def _ranked(union: Type, dtype: pl.DataType) -> list[tuple[int, Type]]:
    """The branches to try, with their numbers. Of the records, a ROW tries the smallest that have all its fields."""
    branches = list(enumerate(union.members))
    if isinstance(dtype, pl.Struct):
        names = {field.name.lower() for field in dtype.fields}
        records = {number: branch for number, branch in branches if branch.kind == "record"}
        if sizes := {n: len(each.names) for n, each in records.items() if names <= set(map(str.lower, each.names))}:
            least = min(sizes.values())
            branches = [(n, branch) for n, branch in branches if n not in records or sizes.get(n) == least]

    def distance(branch: Type) -> tuple[bool, ...]:
        held = branch.dtype
        as_number = (not held.is_numeric(), held.is_integer() != dtype.is_integer()) if dtype.is_numeric() else ()
        return branch.kind != "null", held.base_type() != dtype.base_type(), *as_number

    return sorted(branches, key=lambda pair: distance(pair[1]))


def _of_other_records(union: Type, branch: Type, column: pl.Series, place: str) -> RowErrors:
    """JSON text does not fit a record that would drop a field which another record of the union has."""
    if branch.kind != "record" or column.dtype != pl.String:
        return []
    errors: RowErrors = []
    for name in sorted({name for other in union.members if other.kind == "record" for name in other.names}):
        if name not in branch.names and name.isidentifier():
            has_it = column.str.json_path_match(f"$['{name}']").is_not_null().to_numpy()
            errors += errors_at(has_it, f"column {place}: the value fits no record of the Avro union")
    return errors


def _integers(type_: Type, column: pl.Series, place: str) -> _Written:
    number = column.to_physical().cast(pl.Int64).to_numpy()
    if type_.logical in (None, "date"):
        return pieces.numbers(number), []
    held_ns, unit_ns = 1 if column.dtype == pl.Time else 1000, TIMES[type_.logical][2]
    if unit_ns >= held_ns:
        return pieces.numbers(number // (unit_ns // held_ns)), []
    errors = errors_at(np.abs(number) >= 2**63 // held_ns, f"column {place}: the time is out of range in nanoseconds")
    return pieces.numbers(number * held_ns), errors


def _bytes(type_: Type, column: pl.Series, place: str) -> _Written:
    size = type_.size if type_.kind == "fixed" else None
    if type_.logical == "decimal":
        written, misfits = pieces.decimals(column, size)
    else:
        content = column.cast(pl.Binary).rechunk()
        written, misfits = content.to_arrow(), content.bin.size().to_numpy() != size
    if size is None:
        return pieces.with_lengths(written), []
    return written, errors_at(misfits, f"column {place}: the Avro schema wants a value of {size} bytes")
