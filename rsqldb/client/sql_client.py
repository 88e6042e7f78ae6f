"""The client-side interface that runs scripts, in this process or on a server. Imports no Polars."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from rsqldb.client.http.address import Address, locate
from rsqldb.session.script import PlannedJob, Script

if TYPE_CHECKING:
    import polars as pl

    from rsqldb.client.producer import Destination
    from rsqldb.common.listener import SessionListener
    from rsqldb.results.stream import ResultStream
    from rsqldb_storage.protocol import TopicStore


class SqlClient(Protocol):
    """One user's connection to a database, with its own settings and temporary tables. Threads may share it."""

    @property
    def store(self) -> TopicStore: ...

    def run(self, script: Script, show: Callable[[ResultStream], None]) -> list[PlannedJob]:
        """Check the script whole, then run it. A job is waited for until it has handled the input so far.

        `show` gets each result, on this thread, and reads it to its end. An endless one may be read later and on any
        thread, and must be closed; on a server it has to be the script's last statement.
        """

    def look_up(self, sql: str, parameters: Sequence[object]) -> ResultStream | None:
        """The result of a look-up by key, if there is a quicker way to it than `run`."""

    def destination(self, target: str) -> Destination:
        """Where rows for this table or topic go."""

    def register(self, name: str, frame: pl.DataFrame) -> None:
        """Make the frame a temporary table."""

    def close(self) -> None:
        """Ends its queries and, if it opened the database, the jobs."""


def open_client(
    data: Path | None,
    url: str | None,
    listener: SessionListener,
    *,
    config: Path | None = None,
    settings: Mapping[str, str] | None = None,
) -> SqlClient:
    """To the server at `url`, or the process that has the folder open; else this process opens it, or one in memory."""
    address: Address | None = locate(data, url)
    if address:
        from rsqldb.client.http.client import HttpClient

        return HttpClient(address, listener, settings)
    from rsqldb.client.embedded import EmbeddedClient
    from rsqldb.session.database import Database

    return EmbeddedClient(Database(data, config), listener, settings)
