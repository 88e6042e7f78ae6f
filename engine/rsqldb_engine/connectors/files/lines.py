"""Reading text files a window of lines at a time."""

import logging
import mmap
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

import numpy as np
import polars as pl

from rsqldb_engine.connectors.files.filesystems.protocol import FileInfo, FileSystem
from rsqldb_engine.connectors.files.streams import CHECKED_BYTES, HEAD_BYTES, TextStream, codec_of, is_json_document
from rsqldb_engine.connectors.protocols import RawBatch
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.csv.dialect import Dialect
from rsqldb_engine.formats.csv.header import find_header
from rsqldb_engine.formats.csv.parser import CsvParser
from rsqldb_engine.formats.csv.rows import MAX_BROKEN_ROW_BYTES, row_bounds
from rsqldb_engine.formats.protocols import MAX_MESSAGE_BYTES, Decoded, DecodeOptions, Decoder, FormatError
from rsqldb_engine.formats.text.spans import (
    Spans,
    cut,
    line_ends,
    readable,
    without_byte_order_marks,
    without_carriage_returns,
)
from rsqldb_engine.formats.upserts import RowDecoder
from rsqldb_storage.common.values import NEWLINE, Bytes, Integers, Values

Place = tuple[int, ...]
"""The bytes that have been read, the line ends among them, and a checksum by which a replaced file is noticed.

In a file that is read as a `TextStream`, these count its text, and a fourth number is the file's version once all of it
has been read, or else 0. A listed end is the file's length, -1, and its version.
"""

BEGINNING: Place = (0, 0, 0)

_MAX_STREAMS = 256
_MAX_STREAMED_LINE_BYTES = 4 * MAX_MESSAGE_BYTES
_MAX_COPIED_BYTES = 1 << 20
_SCAN_BYTES = 1 << 21
_RETURN = ord("\r")
_OTHER_CONTENTS = {
    (b"\xff\xfe", b"\xfe\xff"): "is in UTF-16; save it as UTF-8",
    (b"BZh91AY&SY", b"\xfd7zXZ\0", b"\x04\x22\x4d\x18"): "is compressed, but not by gzip or zstd; unpack it first",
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
        ends = np.where(spans.ends - spans.starts > MAX_MESSAGE_BYTES, spans.starts + CHECKED_BYTES, spans.ends)
        return readable(Values.from_arrow(cut(self.values.data, Spans(spans.starts, ends)))).str.strip_suffix("\r")


@dataclass(frozen=True)
class _Shape:
    """What a file's start says about the rest."""

    decoder: Decoder
    line_end: int
    dialect: Dialect | None = None
    lines_above: int = 0


@dataclass(frozen=True)
class _Taken:
    values: Values
    first_lines: Integers
    """The line on which each message starts, from 1 for the first."""
    size_bytes: int
    line_ends: int


class LineFiles:
    """Reads a plain file on this machine in place, and any other as a `TextStream`."""

    unit = "bytes"

    def __init__(self, filesystem: FileSystem, reading: DecodeOptions, in_folders: Collection[str] = ()) -> None:
        """`in_folders` are the declared columns that the files need not have."""
        self._filesystem = filesystem
        self._reading = reading
        self._in_folders = in_folders
        self._format = registry.format_name(reading.options)
        self._is_json = self._format.endswith("json")
        self._decoder = registry.decoder(reading)
        self._shape = lru_cache(maxsize=16)(self._find_shape)
        self._streams: dict[str, TextStream] = {}

    def length(self, file: FileInfo, *, being_written: bool) -> int:
        """While a writer may be in the middle of it, a last line with no end is held back, and so is a whole stream."""
        if not being_written or not self._filesystem.is_local:
            return file.size
        if self._needs_stream(self._filesystem.read(file, 0, HEAD_BYTES)):
            return 0
        start = max(file.size - HEAD_BYTES, 0)
        return start + self._filesystem.read(file, start, file.size - start).rfind(b"\n") + 1

    def read(self, name: str, start: Place, until: Place, max_rows: int, max_bytes: int) -> RawBatch | None:
        if not self._filesystem.is_local or _is_streamed(start):
            return self._read_stream(name, start, until, max_rows, max_bytes)
        byte, line, _ = start
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123
            head, is_listed = os.pread(file.fileno(), HEAD_BYTES, 0), until[1] < 0
            if _is_streamed(until) or (is_listed and not byte and self._needs_stream(head)):
                return self._read_stream(name, start, until, max_rows, max_bytes)
            _require_unchanged(name, file, start, until[0])
            if byte >= until[0]:
                return None
            shape = self._shape(name, head)
            taken = _take(_window(file, byte, until[0]), shape, line, max_rows, max_bytes, is_last=True)
            assert taken is not None
            end = byte + taken.size_bytes
            return self._batch(name, start, (end, line + taken.line_ends, _checksum(file, end)), taken, shape)

    def _needs_stream(self, head: bytes) -> bool:
        return bool(codec_of(head)) or (self._is_json and is_json_document(head))

    def _read_stream(self, name: str, start: Place, until: Place, max_rows: int, max_bytes: int) -> RawBatch | None:
        byte, line, checksum = start[:3]
        is_listed = until[1] < 0
        if start == until or (is_listed and (not until[0] or is_read(start, until))):
            return None
        stream = self._streams.pop(name, None)
        if stream is None or stream.has_passed(byte) or (is_listed and stream.file.version != until[2]):
            stream = TextStream(self._filesystem, self._filesystem.info(name), is_json=self._is_json)
        shape, least_bytes = self._shape(name, stream.head), min(max_bytes, 8 << 20)
        if len(text := stream.text_from(byte, 1)) < least_bytes // 2:
            text = stream.text_from(byte, least_bytes)
        if stream.checksum(byte) != checksum:
            raise _replaced(name, line)
        while True:
            is_last = stream.is_exhausted or (not is_listed and byte + len(text) >= until[0])
            text = text if is_listed else text[: until[0] - byte]
            taken = _take(text, shape, line, max_rows, max_bytes, is_last=is_last)
            if taken is not None or is_last:
                break
            if len(text) > _MAX_STREAMED_LINE_BYTES:
                raise FormatError(f"Line {line + 1:,} of {name} has more than {_MAX_STREAMED_LINE_BYTES:,} bytes.")
            text = stream.text_from(byte, 2 * len(text) + 1)
        size_bytes, line_ends = (taken.size_bytes, taken.line_ends) if taken else (0, 0)
        is_done = is_last and size_bytes == len(text)
        end: Place = (byte + size_bytes, line + line_ends, stream.checksum(byte + size_bytes), 0)
        if is_done:
            end = (*end[:3], until[2] if is_listed else until[3])
            if not is_listed and end != until:
                raise _replaced(name, line)
        if not (is_done and stream.is_exhausted):
            self._streams[name] = stream
        if len(self._streams) > _MAX_STREAMS:
            del self._streams[next(iter(self._streams))]
        return self._batch(name, start, end, taken, shape)

    def _batch(self, name: str, start: Place, end: Place, taken: _Taken | None, shape: _Shape) -> RawBatch:
        byte, line = start[:2]
        if taken is None or line < shape.lines_above:
            return RawBatch(name, end, 0, end[0] - byte, None)
        values = _bare_lines(taken.values, first=not byte) if self._format == "raw" else taken.values
        return RawBatch(name, end, len(values), end[0] - byte, Lines(values, taken.first_lines + line, shape.decoder))

    def _find_shape(self, name: str, head: bytes) -> _Shape:
        text, reading = head_text(name, head), self._reading
        if self._format != "csv":
            return _Shape(self._decoder, _line_end(head))
        dialect, lines_above = find_header(text, reading.options, reading.types, self._in_folders)
        if missing := [field.name for field in reading.fields if field.name not in dialect.names]:
            _log.warning("The header of %s lacks %s, which will be NULL.", name, ", ".join(missing))
        decoder = RowDecoder(CsvParser(reading.fields, dialect, reading.options, reading.zone), reading)
        return _Shape(decoder, _line_end(head), dialect, lines_above)


def is_read(start: Place, until: Place) -> bool:
    """Whether a stream has been read up to a listed end, whose length counts the stored bytes and not the text."""
    return _is_streamed(start) and start[3] == until[2]


def remaining(start: Place, until: Place) -> int:
    """Roughly how much lies between two places."""
    if until[1] < 0 and _is_streamed(start):
        return 0 if is_read(start, until) else max(until[0] - start[0], 1)
    return until[0] - start[0]


def head_text(name: str, head: bytes) -> str:
    """A file's start as text, with newlines for line ends."""
    for marks, problem in _OTHER_CONTENTS.items():
        if head.startswith(marks):
            raise FormatError(f"{name} {problem}.")
    return head.decode("utf-8-sig", "replace").replace(chr(_line_end(head)), "\n")


def _is_streamed(place: Place) -> bool:
    return len(place) > len(BEGINNING)


def _line_end(head: bytes) -> int:
    return _RETURN if b"\n" not in head and b"\r" in head[:-1] else NEWLINE


def _take(text: Bytes, shape: _Shape, line: int, max_rows: int, max_bytes: int, *, is_last: bool) -> _Taken | None:
    """The first whole messages of the text, or the lines above the data. None if it holds no whole message."""
    above = max(shape.lines_above - line, 0)
    max_lines = max_rows = above or max_rows
    while len(lines := _lines(text, shape.line_end, max_lines, max_bytes, is_last=is_last)):
        has_more = len(lines.data) < len(text)
        bounds = np.arange(len(lines) + 1)
        if shape.dialect is not None and not above:
            bounds = row_bounds(lines, shape.dialect, more_follow=has_more or not is_last)[: max_rows + 1]
        if len(bounds) > 1:
            offsets = lines.offsets[bounds] if len(bounds) <= bounds[-1] else lines.offsets[: len(bounds)]
            size_bytes = min(int(offsets[-1]), len(text))
            line_ends = int(bounds[-1]) - int(size_bytes < offsets[-1])
            return _Taken(Values(lines.data[: offsets[-1]], offsets), bounds[:-1] + 1, size_bytes, line_ends)
        if max_lines > len(text) and max_bytes > len(text):
            break
        max_lines, max_bytes = min(max_lines * 4, 2**62), min(max(max_bytes, len(lines.data)) * 4, 2**62)
    return None


def _lines(data: Bytes, line_end: int, max_lines: int, max_bytes: int, *, is_last: bool) -> Values:
    found, count, scanned = [np.zeros(1, np.int64)], 0, 0
    while scanned < len(data) and count < max_lines and (scanned < max_bytes or not count):
        stop = scanned + min(max(4 * scanned, 1 << 14), _SCAN_BYTES)
        found.append(line_ends(data, scanned, min(stop, len(data)), line_end))
        count, scanned = count + len(found[-1]), stop
    offsets = np.concatenate(found)
    # A last line with no end needs a copy, to give it one. So after many other lines it waits for the next piece.
    if is_last and offsets[-1] < len(data) <= scanned and offsets[-1] <= MAX_BROKEN_ROW_BYTES:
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
    count = min(byte, CHECKED_BYTES)
    return zlib.crc32(os.pread(file.fileno(), count, 0) + os.pread(file.fileno(), count, byte - count))


def _replaced(name: str, line: int) -> DataLossError:
    return DataLossError(f"{name} was replaced or changed since the job read it up to line {max(line, 1):,}", BEGINNING)


def _require_unchanged(name: str, file: BinaryIO, start: Place, until: int) -> None:
    byte, line, checksum = start
    size = os.fstat(file.fileno()).st_size
    if size < byte:
        raise DataLossError(f"{name} has shrunk to {size:,} bytes since the job read {byte:,} of it", BEGINNING)
    if _checksum(file, byte) != checksum:
        raise _replaced(name, line)
    if size < until:
        raise FormatError(f"{name} has shrunk from {until:,} to {size:,} bytes while the job was reading it.")
