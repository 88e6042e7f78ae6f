"""Reading text files a window of lines at a time."""

import logging
import mmap
import os
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

import numpy as np
import polars as pl

from rsqldb_engine.connectors.protocols import RawBatch
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.csv.dialect import Dialect, find_header
from rsqldb_engine.formats.csv.parser import CsvParser
from rsqldb_engine.formats.csv.rows import MAX_BROKEN_ROW_BYTES, row_bounds
from rsqldb_engine.formats.protocols import MAX_MESSAGE_BYTES, Decoded, DecodeOptions, Decoder, FormatError
from rsqldb_engine.formats.spans import (
    Spans,
    cut,
    line_ends,
    readable,
    without_byte_order_marks,
    without_carriage_returns,
)
from rsqldb_engine.formats.upserts import RowDecoder
from rsqldb_storage.common.values import NEWLINE, Bytes, Integers, Values

Place = tuple[int, int, int]
"""The bytes that have been read, the line ends among them, and a checksum by which a replaced file is noticed."""

BEGINNING: Place = (0, 0, 0)

_HEAD_BYTES = 1 << 17
_CHECKED_BYTES = 1024
_MAX_COPIED_BYTES = 1 << 20
_SCAN_BYTES = 1 << 21
_RETURN = ord("\r")
_OTHER_CONTENTS = {
    (b"\xff\xfe", b"\xfe\xff"): "is in UTF-16; save it as UTF-8",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "is compressed; unpack it first",
    (b"PK\x03\x04",): "is a ZIP archive or a workbook; unpack it, or save the sheet as CSV",
    (b"PAR1\x15",): "is a Parquet file; set 'format' = 'parquet'",
}

_log = logging.getLogger("rsqldb.files")


@dataclass(frozen=True)
class Lines:
    """A piece of a text file. While it lives, its window stays mapped."""

    values: Values
    numbers: Integers
    """The line on which each message starts, from 1."""
    decoder: Decoder

    def decode(self) -> Decoded:
        return self.decoder.decode(self.values)

    def texts(self, places: Integers) -> pl.Series:
        if self.values.lengths()[places].max(initial=0) <= MAX_MESSAGE_BYTES:
            return readable(self.values.take(places)).str.strip_suffix("\r")
        spans = Spans.of(self.values)[places]
        ends = np.where(spans.ends - spans.starts > MAX_MESSAGE_BYTES, spans.starts + _CHECKED_BYTES, spans.ends)
        return readable(Values.from_arrow(cut(self.values.data, Spans(spans.starts, ends)))).str.strip_suffix("\r")


@dataclass(frozen=True)
class _Shape:
    """What a file's start says about the rest."""

    decoder: Decoder
    line_end: int
    dialect: Dialect | None = None
    lines_above: int = 0


class LineFiles:
    unit = "bytes"

    def __init__(self, reading: DecodeOptions) -> None:
        self._reading = reading
        self._format = registry.format_name(reading.options)
        self._decoder = registry.decoder(reading)
        self._shape = lru_cache(maxsize=16)(self._find_shape)

    def length(self, name: str, status: os.stat_result, *, being_written: bool) -> int:
        """A last line with no end is held back while its writer may be in the middle of it."""
        if not being_written:
            return status.st_size
        with open(name, "rb") as file:  # noqa: PTH123
            start = file.seek(max(status.st_size - _HEAD_BYTES, 0))
            return start + file.read(status.st_size - start).rfind(b"\n") + 1

    def read(self, name: str, start: Place, until: int, max_rows: int, max_bytes: int) -> RawBatch | None:
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123
            _require_unchanged(name, file, start, until)
            byte, line, _ = start
            if byte >= until:
                return None
            shape = self._shape(name, os.pread(file.fileno(), _HEAD_BYTES, 0))
            above = shape.lines_above - line
            lines, bounds = _take(file, byte, until, shape, above if above > 0 else max_rows, max_bytes, above > 0)
            offsets = lines.offsets[bounds] if len(bounds) <= bounds[-1] else lines.offsets[: len(bounds)]
            end = min(byte + int(offsets[-1]), until)
            place = (end, line + int(bounds[-1]) - int(end < byte + offsets[-1]), _checksum(file, end))
        if above > 0:
            return RawBatch(name, place, 0, end - byte, None)
        values = Values(lines.data[: offsets[-1]], offsets)
        if self._format == "raw":
            values = _bare_lines(values, first=not byte)
        return RawBatch(name, place, len(values), end - byte, Lines(values, bounds[:-1] + (line + 1), shape.decoder))

    def _find_shape(self, name: str, head: bytes) -> _Shape:
        for marks, problem in _OTHER_CONTENTS.items():
            if head.startswith(marks):
                raise FormatError(f"{name} {problem}.")
        line_end = _RETURN if b"\n" not in head and b"\r" in head[:-1] else NEWLINE
        if self._format != "csv":
            return _Shape(self._decoder, line_end)
        reading, text = self._reading, head.decode("utf-8-sig", "replace").replace(chr(line_end), "\n")
        dialect, lines_above = find_header(text, reading.options, reading.names)
        if missing := [field.name for field in reading.fields if field.name not in dialect.names]:
            _log.warning("The header of %s lacks %s, which will be NULL.", name, ", ".join(missing))
        decoder = RowDecoder(CsvParser(reading.fields, dialect, reading.options, reading.zone), reading)
        return _Shape(decoder, line_end, dialect, lines_above)


def _take(
    file: BinaryIO, byte: int, until: int, shape: _Shape, max_rows: int, max_bytes: int, by_line: bool
) -> tuple[Values, Integers]:
    """Lines from `byte` on, and the bounds of at least one whole message among them."""
    max_lines = max_rows
    while True:
        lines = _lines(file, byte, until, shape.line_end, max_lines, max_bytes)
        if shape.dialect is None or by_line:
            return lines, np.arange(len(lines) + 1)
        bounds = row_bounds(lines, shape.dialect, more_follow=byte + len(lines.data) < until)
        if len(bounds) > 1:
            return lines, bounds[: max_rows + 1]
        max_lines, max_bytes = min(max_lines * 4, 2**62), min(max(max_bytes, len(lines.data)) * 4, 2**62)


def _lines(file: BinaryIO, byte: int, until: int, line_end: int, max_lines: int, max_bytes: int) -> Values:
    data = _window(file, byte, until)
    found, count, scanned = [np.zeros(1, np.int64)], 0, 0
    while scanned < len(data) and count < max_lines and (scanned < max_bytes or not count):
        stop = scanned + min(max(4 * scanned, 1 << 14), _SCAN_BYTES)
        found.append(line_ends(data, scanned, min(stop, len(data)), line_end))
        count, scanned = count + len(found[-1]), stop
    offsets = np.concatenate(found)
    # A last line with no end needs a copy, to give it one. So after many other lines it waits for the next piece.
    if offsets[-1] < len(data) <= scanned and offsets[-1] <= MAX_BROKEN_ROW_BYTES:
        data, offsets = np.append(data, np.uint8(NEWLINE)), np.append(offsets, len(data) + 1)
    offsets = offsets[: max(min(int(offsets.searchsorted(max_bytes, "right")), max_lines + 1), 2)]
    return Values(data[: offsets[-1]], offsets)


def _window(file: BinaryIO, byte: int, until: int) -> Bytes:
    """Only the pages that are looked at take memory, and they leave with the last view of them."""
    if until - byte <= _MAX_COPIED_BYTES:
        return np.frombuffer(os.pread(file.fileno(), until - byte, byte), np.uint8)
    aligned = byte - byte % mmap.ALLOCATIONGRANULARITY
    mapped = mmap.mmap(file.fileno(), until - aligned, access=mmap.ACCESS_READ, offset=aligned)
    return np.frombuffer(mapped, np.uint8, offset=byte - aligned)


def _bare_lines(lines: Values, *, first: bool) -> Values:
    """Without the carriage returns and the byte order mark, which other formats skip by themselves."""
    spans = without_byte_order_marks(lines.data, Spans.of(lines)) if first else Spans.of(lines)
    bare = without_carriage_returns(lines.data, spans)
    if (bare.ends == spans.ends).all() and not spans.starts[0]:
        return lines
    return Values.from_arrow(cut(lines.data, bare))


def _checksum(file: BinaryIO, byte: int) -> int:
    """Of the file's first bytes, and of those just before a place."""
    count = min(byte, _CHECKED_BYTES)
    return zlib.crc32(os.pread(file.fileno(), count, 0) + os.pread(file.fileno(), count, byte - count))


def _require_unchanged(name: str, file: BinaryIO, start: Place, until: int) -> None:
    byte, line, checksum = start
    size = os.fstat(file.fileno()).st_size
    if size < byte:
        raise DataLossError(f"{name} has shrunk to {size:,} bytes since the job read {byte:,} of it", BEGINNING)
    if _checksum(file, byte) != checksum:
        raise DataLossError(
            f"{name} was replaced or changed since the job read it up to line {max(line, 1):,}", BEGINNING
        )
    if size < until:
        raise FormatError(f"{name} has shrunk from {until:,} to {size:,} bytes while the job was reading it.")
