"""Prints query results to standard output."""

from collections.abc import Iterable, Mapping

import polars as pl

from rsqldb.common.types import STRING, SqlType
from rsqldb.results.stream import ResultStream
from rsqldb_cli.options import OutputFormat
from rsqldb_cli.output import terminal
from rsqldb_cli.output.tables import table_lines
from rsqldb_engine.formats.changes import OP
from rsqldb_engine.formats.csv.encoder import header_line
from rsqldb_engine.formats.protocols import EncodeOptions
from rsqldb_engine.formats.registry import encoder

_ROWS_PER_WRITE = 100_000


class Printer:
    """Prints results in one output format."""

    def __init__(self, format: OutputFormat, changelog: bool) -> None:
        self._format = format
        self._changelog = changelog
        self._gap = b""
        """What is printed between two results."""

    def print(self, result_stream: ResultStream) -> None:
        columns, zone = result_stream.shape.columns, result_stream.shape.zone
        if (self._changelog and result_stream.live) or (result_stream.endless and result_stream.shape.updating):
            columns, frames = {OP: STRING, **columns}, result_stream.changes()
        else:
            frames = result_stream.result()
        parts = (part for frame in frames for part in frame.iter_slices(_ROWS_PER_WRITE))
        if self._format != OutputFormat.TABLE:
            pieces = self._encoded(columns, parts, zone)
        elif result_stream.verbatim:
            pieces = (terminal.inert(f"{part.item().rstrip()}\n").encode() for part in parts)
        else:
            pieces = table_lines(columns, parts, zone, result_stream.endless)
        gap, self._gap = self._gap, b"" if self._format == OutputFormat.JSONL else b"\n"
        for piece in pieces:
            terminal.write(gap + bytes(piece) if gap else piece)
            gap = b""

    def _encoded(
        self, columns: Mapping[str, SqlType], frames: Iterable[pl.DataFrame], zone: str
    ) -> Iterable[bytes | memoryview]:
        is_csv = self._format == OutputFormat.CSV
        dtypes = {name: type_.dtype for name, type_ in columns.items()}
        writing = EncodeOptions(dtypes, {"format": "csv" if is_csv else "json"}, zone, for_people=True)
        if is_csv:
            yield header_line(writing)
        encode = encoder(writing).encode
        for frame in frames:
            yield encode(frame).messages.values.data.data
