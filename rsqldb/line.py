"""One user's line to a database, which may be in this process or in another. Imports no Polars."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from rsqldb.records import stored
from rsqldb.remote.address import Address, locate
from rsqldb.syntax import statements as s

if TYPE_CHECKING:
    from rsqldb.audience import Audience
    from rsqldb.producing import Destination
    from rsqldb.remote.store import RemoteStore
    from rsqldb.results.feed import Feed
    from rsqldb_storage.store import Store

Follow = Literal["none", "emit", "all"]
JobChange = Literal["new", "changed", "unchanged"]

GIVES_ROWS = (s.Select, s.Show, s.Describe, s.DescribeTopic, s.Explain, s.ExplainJob)
READING = (*GIVES_ROWS, s.Set, s.Reset)
"""The statements that change nothing outside their session."""


@stored("Script")
@dataclass(frozen=True)
class Script:
    """SQL, and how its sender wants it run."""

    text: str
    file: str = "<sql>"
    variables: Mapping[str, str] = field(default_factory=dict)
    follow: Follow = "emit"
    """Which queries go on with new input: none, those that say EMIT CHANGES, or all."""
    changelog: bool = False
    """The sender will read `Feed.changes()` of queries that end, so a server must not sum them up."""
    repeatable: bool = True
    """Sending it again skips the INSERT ... VALUES that have finished."""

    @cached_property
    def statements(self) -> list[s.Statement]:
        from rsqldb.syntax.script import parse_script

        return parse_script(self.text, self.file, self.variables)

    def follows(self, select: s.Select) -> bool:
        return self.follow == "all" or (self.follow == "emit" and select.emit_changes)


class PlannedJob(NamedTuple):
    name: str
    change: JobChange
    statement: int
    """Its place in the script, from 0."""
    once: bool
    """An INSERT ... VALUES."""


class Line(Protocol):
    """It has its own settings and temporary tables. Threads may share it."""

    @property
    def store(self) -> Store | RemoteStore: ...

    def run(self, script: Script, show: Callable[[Feed], None]) -> list[PlannedJob]:
        """Check the script whole, then run it. A job is waited for until it has handled the input so far.

        `show` gets each result, on this thread, and reads it to its end. An endless one may be read later and on any
        thread, and must be closed; on a server it has to be the script's last statement.
        """

    def destination(self, target: str) -> Destination:
        """Where rows for this table or topic go."""

    def close(self) -> None:
        """Ends its queries and, if it opened the database, the jobs."""


def open_line(
    data: Path | None,
    url: str | None,
    audience: Audience,
    *,
    config: Path | None = None,
    settings: Mapping[str, str] | None = None,
) -> Line:
    """To the server at `url`, or the process that has the folder open; else this process opens it, or one in memory."""
    address: Address | None = locate(data, url)
    if address:
        from rsqldb.remote.line import RemoteLine

        return RemoteLine(address, audience, settings)
    from rsqldb.database import Database
    from rsqldb.embedded import EmbeddedLine

    return EmbeddedLine(Database(data, config), audience, settings)
