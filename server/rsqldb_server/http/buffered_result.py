"""Collects a script's whole output, for a reply that is not streamed."""

import asyncio
import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import polars as pl
from starlette.requests import Request

from rsqldb.common.types import SqlType
from rsqldb.results.stream import ResultStream, frame_of
from rsqldb.session.prepared_script import PreparedScript
from rsqldb_engine.formats.csv.encoder import header_line
from rsqldb_server.clients import events
from rsqldb_server.clients.streaming import until_gone
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError
from rsqldb_server.scripts import AcceptedScript
from rsqldb_server.service import log_fault

MEDIA_TYPES = {"json": "application/json", "jsonl": events.JSON_LINES, "csv": "text/csv", "arrow": events.ARROW}


@dataclass(frozen=True)
class BufferedTable:
    """The rows of one result."""

    columns: Mapping[str, SqlType]
    zone: str
    frame: pl.DataFrame

    def spelt(self, format: str, warnings: Sequence[str] = ()) -> bytes:
        if format == "arrow":
            return self.frame.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()
        writing = events.writing_for_people(self.columns, self.zone, "csv" if format == "csv" else "json")
        lines = events.line_writer(writing)(self.frame) if self.frame.height else b""
        if format == "json":
            columns = json.dumps(events.described_columns(self.columns)).encode()
            told = b',"warnings":%b' % json.dumps(warnings).encode() if warnings else b""
            return b'{"columns":%b,"rows":%b%b}' % (columns, events.json_array(lines), told)
        return header_line(writing) + lines if format == "csv" else lines


class BufferedResult:
    """All the results, notices and warnings of one script."""

    def __init__(self, settings: ServerSettings) -> None:
        self.tables: list[BufferedTable] = []
        self.said: dict[str, list[str]] = {"note": [], "warning": []}
        self._settings = settings
        self._rows = self._bytes = 0
        self._stream: ResultStream | None = None
        self._prepared: PreparedScript | None = None
        self._abandoned = False
        self._ended: Future[BaseException | None] = Future()

    def begin(self, accepted: AcceptedScript) -> None:
        self._prepared = accepted.prepared

    def hear(self, kind: str, text: str) -> None:
        self.said[kind].append(text)

    def show(self, result_stream: ResultStream) -> None:
        self._stream = result_stream
        if self._abandoned:
            return
        frames = [self._counted(frame) for frame in result_stream.result()] or [
            frame_of(result_stream.shape.columns, [])
        ]
        if not self._abandoned:
            self.tables.append(BufferedTable(result_stream.shape.columns, result_stream.shape.zone, pl.concat(frames)))

    def end(self, fault: BaseException | None) -> None:
        if self._abandoned:
            log_fault(fault)
        self._ended.set_result(fault)

    async def wait(self, request: Request, timeout_s: float | None = None) -> bool:
        """Whether the script has ended; raises its error. If not, or if the client has left, its queries are ended."""
        ended, gone = asyncio.wrap_future(self._ended), asyncio.create_task(until_gone(request.receive))
        either: list[asyncio.Future[Any]] = [ended, gone]
        await asyncio.wait(either, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        if not ended.done():
            self._abandoned = True
            if self._prepared:
                self._prepared.abandoned = True
            if self._stream:
                threading.Thread(target=self._stream.close, daemon=True).start()
            return False
        if error := ended.result():
            raise error if isinstance(error, Exception) else RuntimeError(error)
        return True

    def _counted(self, frame: pl.DataFrame) -> pl.DataFrame:
        self._rows, self._bytes = self._rows + frame.height, self._bytes + int(frame.estimated_size())
        rows, size_bytes = self._settings.max_result_rows, self._settings.max_result_bytes
        if self._rows > rows or self._bytes > size_bytes:
            limit = f"{rows:,} rows (max_result_rows) and {size_bytes:,} bytes (max_result_bytes)"
            raise HttpError(413, f"a reply in one piece holds at most {limit}; add a LIMIT, or use /api/v1/streams")
        return frame
