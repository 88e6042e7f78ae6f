"""A file or a folder as a sink."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from errno import EDQUOT, ENOSPC
from pathlib import Path

import polars as pl

from rsqldb_engine.connectors.files.appending import AppendedFile
from rsqldb_engine.connectors.files.listing import is_glob, path_of
from rsqldb_engine.connectors.files.parquet import ParquetFolder
from rsqldb_engine.connectors.protocols import ProducerId, Sink
from rsqldb_engine.core.step import Step
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.csv.encoder import CsvWriter
from rsqldb_engine.formats.options import flag
from rsqldb_engine.formats.protocols import EncodeOptions, FormatError
from rsqldb_storage.errors import UnavailableError

_SUFFIXES = {"csv": ".csv", "raw": ".txt"}


class FileSink(Sink):
    def __init__(self, writing: EncodeOptions) -> None:
        path, name = path_of(writing.options), registry.format_name(writing.options)
        if is_glob(path):
            raise FormatError(f"{path} is a glob, which can be read but not written; name a file or a folder.")
        if writing.updating and not registry.is_changelog(writing.options):
            raise FormatError("A file cannot take an updating result, unless it has 'format' = 'debezium-json'.")
        self._target: ParquetFolder | AppendedFile
        if name == "parquet":
            self._target = folder = ParquetFolder(path, writing)
            self._encode = folder.encode
        elif name == "csv":
            rows = CsvWriter(writing, in_file=True)
            header = b"" if flag(writing.options, "csv.header") is False else rows.header()
            self._target = AppendedFile(_file_at(path, writing), header)
            self._encode = lambda frame: rows.write(frame).data.data
        else:
            encoder = registry.encoder(replace(writing, key=writing.key if writing.updating else None))
            self._target = AppendedFile(_file_at(path, writing))
            self._encode = lambda frame: encoder.encode(frame).messages.values.data.data

    def open(self, writer: ProducerId | None) -> None:
        with self._reporting():
            self._target.open(writer)

    def encode(self, frame: pl.DataFrame, step: Step) -> memoryview | None:
        return self._encode(frame) if frame.height else None

    def write(self, encoded: memoryview | None, sequence: int) -> None:
        if encoded is not None:
            with self._reporting():
                self._target.write(encoded, sequence)

    def flush(self) -> None:
        with self._reporting():
            self._target.flush()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fault = UnavailableError if error.errno in (ENOSPC, EDQUOT) else FormatError
            cause = "a file stands where a folder is needed" if isinstance(error, FileExistsError) else error.strerror
            raise fault(f"{self._target.path} cannot be written: {cause or error}.") from None


def _file_at(path: Path, writing: EncodeOptions) -> Path:
    """A new path is a file if its name has an ending such as `.csv`, and otherwise a folder."""
    if not path.is_dir() and (path.exists() or (path.suffix and not writing.options["path"].endswith("/"))):
        return path
    return path / f"part-0{_SUFFIXES.get(registry.format_name(writing.options), '.jsonl')}"
