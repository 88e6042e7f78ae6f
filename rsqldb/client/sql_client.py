"""The client-side interface that runs scripts, in this process or on a server. Imports no Polars."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from rsqldb.client.http.address import Address, locate
from rsqldb.common.serde import stored
from rsqldb.sql.parser import statements as s

if TYPE_CHECKING:
    from rsqldb.client.producer import Destination
    from rsqldb.common.listener import SessionListener
    from rsqldb.results.stream import ResultStream
    from rsqldb_storage.protocol import TopicStore

Follow = Literal["none", "emit", "all"]
JobChange = Literal["new", "changed", "unchanged"]

GIVES_ROWS = (s.Select, s.Show, s.Describe, s.DescribeTopic, s.Explain, s.ExplainJob)
READING = (*GIVES_ROWS, s.Set, s.Reset)
"""The statements that change nothing outside their session."""


@stored("Script")
@dataclass(frozen=True)
class Script:
    """A request: SQL, and how its sender wants it run. Every interface makes one, and the executor runs it."""

    text: str
    file: str = "<sql>"
    variables: Mapping[str, str] = field(default_factory=dict)
    follow: Follow = "emit"
    """Which queries go on with new input: none, those that say EMIT CHANGES, or all."""
    changelog: bool = False
    """The sender will read `ResultStream.changes()` of queries that end, so a server must not sum them up."""
    repeatable: bool = True
    """Sending it again skips the INSERT ... VALUES that have finished."""
    job_id: str | None = None
    """Names its jobs: J for one statement, and J@0, J@1, ... for several."""
    start: bool | None = None
    """False stores new jobs as stopped. True starts even those that were stopped."""
    java: bool = False
    """As in the Java RSQLDB, a SELECT is a job that fills a table of its own."""

    @cached_property
    def statements(self) -> list[s.Statement]:
        from rsqldb.sql.parser.script import parse_script

        return parse_script(self.text, self.file, self.variables)

    def with_statements(self, statements: Iterable[s.Statement]) -> Script:
        """A copy that runs these in place of what its text says."""
        copy = replace(self)
        vars(copy)["statements"] = list(statements)
        return copy

    def follows(self, select: s.Select) -> bool:
        return self.follow == "all" or (self.follow == "emit" and select.emit_changes)


class PlannedJob(NamedTuple):
    name: str
    change: JobChange
    statement: int
    """Its place in the script, from 0."""
    once: bool
    """An INSERT ... VALUES."""


class SqlClient(Protocol):
    """One user's connection to a database, with its own settings and temporary tables. Threads may share it."""

    @property
    def store(self) -> TopicStore: ...

    def run(self, script: Script, show: Callable[[ResultStream], None]) -> list[PlannedJob]:
        """Check the script whole, then run it. A job is waited for until it has handled the input so far.

        `show` gets each result, on this thread, and reads it to its end. An endless one may be read later and on any
        thread, and must be closed; on a server it has to be the script's last statement.
        """

    def destination(self, target: str) -> Destination:
        """Where rows for this table or topic go."""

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
