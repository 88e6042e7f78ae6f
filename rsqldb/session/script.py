"""A request to run a script, and the jobs that it plans. Clients use these too, so this imports no Polars."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from rsqldb.common.serde import stored
from rsqldb.sql.parser import statements as s

Follow = Literal["none", "emit", "all"]
JobChange = Literal["new", "changed", "rebuilt", "unchanged"]
"""A job is rebuilt when something that it reads has changed."""

GIVES_ROWS = (s.Select, s.Show, s.Describe, s.DescribeTopic, s.Explain, s.ExplainJob)
READING = (*GIVES_ROWS, s.Set, s.Reset, s.Namespace)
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
    """If it is a deployment, it skips the INSERT ... VALUES that the last deployment inserted."""
    job_id: str | None = None
    """Names its jobs: J for one statement, and J@0, J@1, ... for several."""
    start: bool | None = None
    """False stores new jobs as stopped. True starts even those that were stopped."""
    java: bool = False
    """As in the Java RSQLDB, a SELECT is a job that fills a table of its own."""
    parts: Mapping[str, str] | None = None
    """In place of `text`: a folder's files by name. Their statements run in the order of what they need."""
    deployment: str | None = None
    """The name under which a server remembers what the script has created."""
    prune: bool = False
    """Also drop what only earlier scripts of that deployment have created."""
    request_id: str | None = None
    """If it is run again under the same id, as after a crash, it inserts no values twice."""
    interactive: bool = False
    """A person waits for it: it says how many values it inserts, and ends when that person gives up on it."""
    parameters: tuple[str, ...] = ()
    """The literals for its `?` or `$1`."""
    literals: Mapping[str, str] | None = None
    """What those variables that are not text stand for outside quotes."""

    @cached_property
    def statements(self) -> list[s.Statement]:
        from rsqldb.sql.parser.script import parse_script

        if self.parts is None:
            return parse_script(self.text, self.file, self.variables, self.literals, self.parameters)
        from rsqldb.sql.parser.ordering import in_dependency_order

        return in_dependency_order([parse_script(text, file, self.variables) for file, text in self.parts.items()])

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
    rereads: bool = False
    """It will read its input from the start."""
    rewrites: bool = False
    """It will compute its output again."""
