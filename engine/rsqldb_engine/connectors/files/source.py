"""A file, a folder or a glob as a source. Each file is a shard."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import polars as pl

from rsqldb_engine.connectors.files.lines import BEGINNING, LineFiles, Lines, Place
from rsqldb_engine.connectors.files.listing import is_within, list_files, path_of, poll, require_files
from rsqldb_engine.connectors.files.parquet import ParquetFiles, ParquetRows
from rsqldb_engine.connectors.metadata import Metadata
from rsqldb_engine.connectors.protocols import INDEX, DecodedBatch, RawBatch, Shard, Source
from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.formats.options import duration_ms
from rsqldb_engine.formats.parsed import nulls
from rsqldb_engine.formats.protocols import Decoded, DecodeOptions, FormatError
from rsqldb_engine.formats.registry import format_name
from rsqldb_storage.common.values import Values

MONITOR_OPTION = "source.monitor-interval"

_LEAST_POLL_SECONDS = 0.01
_SETTLED_SECONDS = 2
"""A file that is followed counts as being written until it has been left alone for this long."""


class FileSource(Source):
    def __init__(
        self, reading: DecodeOptions, metadata: Mapping[str, Metadata] | None = None, within: str | None = None
    ) -> None:
        """With `within`, it reads no file outside that folder, wherever links come to lead."""
        self._within = within
        self._path = path_of(reading.options)
        self._files = ParquetFiles(reading) if format_name(reading.options) == "parquet" else LineFiles(reading)
        self._metadata = metadata or {}
        self._is_followed = False
        self._poll_seconds = max(duration_ms(reading.options, MONITOR_OPTION) / 1000, _LEAST_POLL_SECONDS)
        self.bounded = MONITOR_OPTION not in reading.options
        self.name, self.unit = str(self._path), self._files.unit

    def start_offsets(self) -> Mapping[Shard, Place]:
        with self._reporting():
            require_files(self._path, may_be_none=not self.bounded)
            return dict.fromkeys(self._listed(), BEGINNING)

    def end_offsets(self) -> Mapping[Shard, Place]:
        """An end holds the time of the last change, so that even a replacement of the same size is looked at."""
        ends: dict[Shard, Place] = {}
        with self._reporting():
            files = self._listed()
            if not files and self.bounded:
                require_files(self._path)
            for name, status in files.items():
                fresh = self._is_followed and abs(time.time() - status.st_mtime) < _SETTLED_SECONDS
                with suppress(FileNotFoundError):
                    ends[name] = self._files.length(name, status, being_written=fresh), -1, status.st_mtime_ns
        return ends

    def earliest_offset(self, shard: Shard) -> Place:
        return BEGINNING

    def read(self, shard: Shard, start: Place, until: Place, max_rows: int, max_bytes: int) -> RawBatch | None:
        with self._reporting():
            try:
                return self._files.read(str(shard), start, until[0], max_rows, max_bytes)
            except FileNotFoundError:
                raise DataLossError(f"{shard} was removed before the job had read it all", until) from None
            except DataLossError as gap:
                is_replay = until[1] >= 0
                raise DataLossError(str(gap), until if is_replay else gap.resume) from None

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        pieces = [piece for piece in pieces if piece.count]
        parts: list[Lines | ParquetRows] = [piece.payload for piece in pieces]
        decoded = _decode(parts)
        owners = np.repeat(np.arange(len(pieces), dtype=np.int32), [piece.count for piece in pieces])
        shards = pl.Series("shard", [piece.shard for piece in pieces], pl.String)
        firsts = np.cumsum([0] + [piece.count for piece in pieces])

        def locate(index: pl.Series | None) -> pl.DataFrame:
            places = slice(None) if index is None else index.to_numpy()
            numbers = np.concatenate([part.numbers for part in parts])
            return pl.DataFrame({"shard": shards.gather(owners[places]), "offset": numbers[places]})

        def describe(index: pl.Series) -> pl.DataFrame:
            places, order = np.unique(index.to_numpy(), return_inverse=True)
            texts = [parts[n].texts(places[owners[places] == n] - firsts[n]) for n in np.unique(owners[places])]
            return locate(index).with_columns(message=pl.concat([nulls(pl.String(), 0), *texts]).gather(order))

        frame = decoded.frame
        if self._metadata:
            frame = frame_of([*frame, *self._metadata_columns(locate(decoded.index))], frame.height)
        return DecodedBatch(frame, describe, decoded.index, decoded.faults)

    def backlog(self, shard: Shard, start: Place, until: Place) -> int:
        return until[0] - start[0]

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        if self.bounded:
            return lambda: None
        self._is_followed = True
        return poll(self.end_offsets, wake, self._poll_seconds)

    def _listed(self) -> dict[str, os.stat_result]:
        files = list_files(self._path)
        if self._within and (stray := next((name for name in files if not is_within(name, self._within)), None)):
            raise FormatError(f"{stray} leads out of this server's files folder.")
        return files

    def _metadata_columns(self, places: pl.DataFrame) -> Iterator[pl.Series]:
        for name, metadata in self._metadata.items():
            known = places.get_column(metadata.kind, default=nulls(metadata.dtype, places.height))
            yield known.cast(metadata.dtype, strict=False).alias(name)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FormatError(f"{error.filename or self.name} cannot be read: {error.strerror}.") from None


def _decode(parts: Sequence[Lines | ParquetRows]) -> Decoded:
    """Small pieces that share a decoder, as the files of a folder mostly do, are decoded as one."""
    first = parts[0]
    if len(parts) == 1:
        return first.decode()
    if isinstance(first, Lines):
        alike = [part.values for part in parts if isinstance(part, Lines) and part.decoder is first.decoder]
        if len(alike) == len(parts) and sum(len(values.data) for values in alike) < len(parts) << 20:
            return first.decoder.decode(Values.concat(alike))
    frames, indexes, faults, before = [], [], [], 0
    for part in parts:
        decoded = part.decode()
        frames.append(decoded.frame)
        indexes.append(
            (pl.int_range(len(part.numbers), eager=True) if decoded.index is None else decoded.index) + before
        )
        if decoded.faults is not None:
            faults.append(decoded.faults.with_columns(pl.col(INDEX) + before))
        before += len(part.numbers)
    index = pl.concat(indexes)
    frame = pl.concat(frames, rechunk=True) if frames[0].width else pl.DataFrame(height=len(index))
    return Decoded(frame, index, pl.concat(faults) if faults else None)
