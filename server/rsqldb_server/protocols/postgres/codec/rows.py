"""Writes rows as DataRow and CopyData messages. Columns of the common types are written whole, with no loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from rsqldb.catalog.postgres.types import pg_type_of
from rsqldb.common.types import SqlType, TypeKind
from rsqldb_server.protocols.postgres.codec.messages import UINT16, Field, message
from rsqldb_server.protocols.postgres.codec.writing import NUMBERS, with_length, writer

_EPOCH_DAYS = 10_957
_EPOCH_US = _EPOCH_DAYS * 86_400 * 10**6
_BYTES = pa.large_binary()


class RowWriter:
    """For rows of these fields, each in text or binary format."""

    def __init__(self, fields: Sequence[Field], binary: Sequence[bool]) -> None:
        self._formats = [(field.type, is_binary) for field, is_binary in zip(fields, binary, strict=True)]
        self._writers = [writer(*each) for each in self._formats]
        self._count = UINT16.pack(len(fields))

    def row(self, values: Sequence[Any]) -> bytes:
        """One DataRow, as for a look-up, where a column's fixed costs would be all of the work."""
        return message(b"D", self._count + b"".join(map(with_length, self._writers, values)))

    def rows(self, frame: pl.DataFrame, kind: bytes = b"D") -> bytes:
        """A message for each row. Binary COPY has the same layout."""
        parts = [pa.scalar(self._count, _BYTES)]
        for cells in self.cells(frame):
            lengths = pc.binary_length(cells).fill_null(-1).to_numpy()
            parts += [_packed(lengths, ">i"), cells.fill_null(b"")]
        return framed(kind, _joined(*parts))

    def cells(self, frame: pl.DataFrame) -> list[Any]:
        """Each column as an Arrow array of bytes."""
        return [_cells(column, *each) for column, each in zip(frame.get_columns(), self._formats, strict=True)]


def framed(kind: bytes, bodies: Any) -> bytes:
    """A message for each element of an Arrow array of bytes."""
    whole = _joined(pa.scalar(kind, _BYTES), _packed(pc.binary_length(bodies).to_numpy() + 4, ">i"), bodies)
    _, offsets, data = whole.buffers()
    return bytes(data[: np.frombuffer(offsets, np.int64)[len(whole)]])


def _joined(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, pa.scalar(b"", _BYTES))


def _packed(numbers: Any, form: str) -> Any:
    data = numbers.astype(form)
    offsets = np.arange(len(data) + 1, dtype=np.int64) * data.itemsize
    return pa.Array.from_buffers(_BYTES, len(data), [None, pa.py_buffer(offsets), pa.py_buffer(data.tobytes())])


def _cells(column: pl.Series, type_: SqlType, is_binary: bool) -> Any:
    name = pg_type_of(type_).name
    if column.dtype != type_.dtype and type_.kind not in (TypeKind.DECIMAL, TypeKind.NULL):
        column = column.cast(type_.dtype)  # A parameter's value may give a narrower type than its statement has.
    if is_binary and (numbers := _binary_numbers(column, name)) is not None:
        return pc.if_else(column.is_not_null().to_arrow(), _packed(*numbers), pa.scalar(None, _BYTES))
    texts = column if name == ("bytea" if is_binary else None) else None
    if name == "text" or not is_binary:
        texts = _texts(column, name)
    if texts is not None:
        return texts.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()).cast(_BYTES)
    write = writer(type_, is_binary)
    return pa.array([None if value is None else write(value) for value in column.to_list()], _BYTES)


def _binary_numbers(column: pl.Series, name: str) -> tuple[Any, str] | None:
    if name not in (*NUMBERS, "date", "time", "timestamp", "timestamptz"):
        return None
    numbers = column.to_physical().fill_null(strategy="zero").to_numpy()
    if name in NUMBERS:
        return numbers, NUMBERS[name]
    if name == "date":
        return numbers - _EPOCH_DAYS, ">i"
    return (numbers // 1000 if name == "time" else numbers - _EPOCH_US), ">q"


def _texts(column: pl.Series, name: str) -> pl.Series | None:
    match name:
        case "text" | "int2" | "int4" | "int8" | "numeric" | "date":
            return column.cast(pl.String)
        case "bool":
            return column.cast(pl.String).str.head(1)
        case "float4" | "float8":
            return column.cast(pl.String).str.strip_suffix(".0").str.replace("inf", "Infinity", literal=True)
        case "bytea":
            return "\\x" + column.bin.encode("hex")
        case "time" | "timestamp" | "timestamptz":
            texts = column.dt.to_string("%T%.6f" if name == "time" else "%F %T%.6f")
            return texts.str.strip_chars_end("0").str.strip_suffix(".") + "+00" * (name == "timestamptz")
    return None
