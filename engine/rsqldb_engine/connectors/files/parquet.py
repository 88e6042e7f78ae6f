"""Reading Parquet files a range of rows at a time, and writing a file for each step."""

import io
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import polars as pl

from rsqldb_engine.connectors.files.lines import BEGINNING, Place
from rsqldb_engine.connectors.protocols import ProducerId, RawBatch
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.formats.json.writer import JsonWriter
from rsqldb_engine.formats.parquet import convert, stored_names
from rsqldb_engine.formats.protocols import Decoded, DecodeOptions, EncodeOptions, FormatError
from rsqldb_engine.formats.spans import readable
from rsqldb_engine.formats.value_format import ValueFormat
from rsqldb_storage.common.disk import LocalDisk
from rsqldb_storage.common.values import Integers

_CHECKED_BYTES = 4096


@dataclass(frozen=True)
class ParquetRows:
    name: str
    numbers: Integers
    """Of the rows, from 1."""
    reading: DecodeOptions

    def decode(self) -> Decoded:
        fields, count = self.reading.fields, len(self.numbers)
        with _reading(self.name):
            rows = self._rows()
            names = stored_names(fields, rows.collect_schema().names())
            wanted = rows.select(pl.selectors.by_name(set(names.values()))).collect()
        spelling = ValueFormat.of(self.reading.options, self.reading.zone)
        decoded = convert({name: wanted[stored] for name, stored in names.items()}, count, fields, spelling).decoded()
        if self.reading.deleted is None:
            return decoded
        marks = pl.repeat(False, decoded.frame.height, eager=True).alias(self.reading.deleted)
        return Decoded(decoded.frame.with_columns(marks), decoded.index, decoded.faults)

    def texts(self, places: Integers) -> pl.Series:
        with _reading(self.name):
            rows = self._rows().collect()[places]
        return readable(JsonWriter(rows.schema, None).write(rows))

    def _rows(self) -> pl.LazyFrame:
        return _scan(self.name).slice(int(self.numbers[0]) - 1, len(self.numbers))


class ParquetFiles:
    unit = "rows"

    def __init__(self, reading: DecodeOptions) -> None:
        ValueFormat.of(reading.options, reading.zone)
        self._reading = reading
        self._count = lru_cache(maxsize=1 << 16)(_count_rows)

    def length(self, name: str, status: os.stat_result, *, being_written: bool) -> int:
        """A Parquet file is not readable until it is whole."""
        try:
            return self._count(name, status.st_size, status.st_mtime_ns)
        except FormatError:
            if being_written:
                return 0
            raise

    def read(self, name: str, start: Place, until: int, max_rows: int, max_bytes: int) -> RawBatch | None:
        with Path(name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            checksum = zlib.crc32(os.pread(file.fileno(), _CHECKED_BYTES, max(size - _CHECKED_BYTES, 0)), size % 2**32)
        row = start[0]
        if row and start[2] != checksum:
            raise DataLossError(f"{name} was replaced since the job read it up to row {row:,}", BEGINNING)
        if row >= until:
            return None
        row_bytes = size // until + 1
        count = min(until - row, max_rows, max(max_bytes // row_bytes, 1))
        rows = ParquetRows(name, np.arange(row + 1, row + count + 1), self._reading)
        return RawBatch(name, (row + count, 0, checksum), count, count * row_bytes, rows)


class ParquetFolder:
    """A step's file is named after its writer and number, and appears whole, so writing it again changes nothing."""

    def __init__(self, folder: Path, writing: EncodeOptions) -> None:
        if writing.updating:
            raise FormatError("An updating result cannot be written as Parquet; use 'format' = 'debezium-json'.")
        self.path = folder
        self._names = list(writing.columns)
        self._writer = ProducerId(secrets.token_hex(8), 0)
        self._is_kept = False
        self._disk = LocalDisk()

    def open(self, writer: ProducerId | None) -> None:
        self._writer, self._is_kept = writer or self._writer, writer is not None
        self._disk.make_folder(self.path)

    def encode(self, frame: pl.DataFrame) -> memoryview:
        buffer = io.BytesIO()
        pl.DataFrame([frame[name] for name in self._names]).write_parquet(buffer)
        return buffer.getbuffer()

    def write(self, data: memoryview, sequence: int) -> None:
        target = self.path / f"part-{self._writer.name}-{sequence:016d}.parquet"
        if target.exists():
            return
        unfinished = self.path / f".{self._writer.name}.unfinished"
        with unfinished.open("wb") as file:
            file.write(data)
            file.flush()
            if self._is_kept:
                os.fsync(file.fileno())
        unfinished.replace(target)

    def flush(self) -> None:
        self._disk.sync_folder(self.path)


def _scan(name: str) -> pl.LazyFrame:
    return pl.scan_parquet(name, glob=False, hive_partitioning=False)


def _count_rows(name: str, size: int, changed_ns: int) -> int:
    with _reading(name):
        return int(_scan(name).select(pl.len()).collect().item())


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise FormatError(f"{name} cannot be read as Parquet: {str(error).partition(chr(10))[0]}") from None
