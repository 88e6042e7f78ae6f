"""Runs one statement of our SQL on the server, and hands its rows to the connection's thread."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future

import polars as pl

from rsqldb.common import types
from rsqldb.common.types import SqlType
from rsqldb.results.stream import ResultStream
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.script import Script
from rsqldb_engine.formats.changes import OP
from rsqldb_server.clients.sessions import ClientSession, Listener
from rsqldb_server.protocols.postgres.errors import QUERY_CANCELED, PostgresError
from rsqldb_server.scripts import is_reading
from rsqldb_server.service import Service


class Execution:
    """The statement has a thread of its own, which waits for as long as its rows are being read."""

    def __init__(self) -> None:
        self.columns: dict[str, SqlType] | None = None
        """None for a statement that gives no rows."""
        self.is_endless = False
        self._prepared: PreparedScript | None = None
        self._stream: ResultStream | None = None
        self._cancellation: PostgresError | None = None
        self._has_answered = threading.Event()
        self._is_read = threading.Event()
        self._ended: Future[BaseException | None] = Future()

    def start(self, service: Service, session: ClientSession, script: Script, hear: Listener) -> None:
        """Returns once its rows can be read, or it has ended."""
        self._prepared = service.start(session, script, self._show, hear, self._end).prepared
        self._prepared.abandoned = self._cancellation is not None
        self._has_answered.wait()
        if self._stream is None:
            self._raise_error()
            return
        self.is_endless = self._stream.endless
        self.columns = {OP: types.STRING} if self.is_endless else {}
        self.columns |= self._stream.shape.columns

    @property
    def has_ended(self) -> bool:
        return self._prepared is None or self._ended.done()

    @property
    def changed_rows(self) -> int:
        return self._prepared.changed_rows if self._prepared else 0

    def frames(self) -> Iterator[pl.DataFrame]:
        assert self._stream is not None
        try:
            yield from self._stream.changes() if self.is_endless else self._stream.result()
        except Exception as error:
            raise self._cancellation or error from None
        finally:
            self._is_read.set()
        self._raise_error()

    def cancel(self, reason: str) -> None:
        """From any thread, and with no wait. A statement that changes something runs to its end."""
        self._cancellation = PostgresError(QUERY_CANCELED, f"the statement was cancelled {reason}")
        if self._prepared:
            self._prepared.abandoned = True
        self._is_read.set()

    def close(self) -> None:
        if self._prepared:
            self.cancel("as its portal was closed")
            self._ended.result()

    def _show(self, stream: ResultStream) -> None:
        self._stream = stream
        self._has_answered.set()
        self._is_read.wait()
        stream.close()

    def _end(self, error: BaseException | None) -> None:
        self._ended.set_result(error)
        self._has_answered.set()

    def _raise_error(self) -> None:
        error = self._ended.result()
        assert self._prepared is not None
        if self._cancellation and all(map(is_reading, self._prepared.statements)):
            raise self._cancellation
        if error:
            raise error
