"""The database inside a Python program."""

import logging
import os
import weakref
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rsqldb import producing
from rsqldb.audience import Audience
from rsqldb.catalog.catalog import Catalog
from rsqldb.database import Database
from rsqldb.errors import SqlError
from rsqldb.execution import script
from rsqldb.execution.rehearsal import Request
from rsqldb.execution.session import Session
from rsqldb.results.rows import Result, Subscription
from rsqldb.syntax import statements as s
from rsqldb.syntax.script import parse_script
from rsqldb_storage.errors import Error

_log = logging.getLogger("rsqldb")


class _Log(Audience):
    def note(self, text: str) -> None:
        _log.info("%s", text)

    def warn(self, text: str) -> None:
        _log.warning("%s", text)


def connect(
    location: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None
) -> "Connection":
    """Open a data folder, creating it if need be, or else a database in memory. `config` names a config file."""
    if isinstance(location, str) and "://" in location:
        raise Error("connecting to a server is not supported yet; give a data folder")
    return Connection(Database(None if location is None else Path(location), None if config is None else Path(config)))


class Connection:
    """Made by `connect()`. Threads may share it."""

    def __init__(self, database: Database) -> None:
        self._session = Session(database, _Log(), "follow")
        self._close = weakref.finalize(self, _close, self._session)

    def execute(self, sql: str, variables: Mapping[str, object] | None = None) -> Result | None:
        """Check a script whole, then run it. Gives the rows of the last statement that has any.

        An INSERT ... SELECT returns when it has handled the input so far, and goes on until the connection is closed.
        """
        return self._run(self._parse(sql, variables))

    def query(self, sql: str, variables: Mapping[str, object] | None = None) -> Result:
        """The result for the data so far, with all that running jobs make of it."""
        statements = self._parse(sql, variables)
        if not any(isinstance(each.body, s.Select | s.Show | s.Describe | s.Explain) for each in statements):
            raise SqlError("query() needs a statement that gives rows; execute() takes any")
        result = self._run(statements)
        assert result is not None
        return result

    def subscribe(self, sql: str, variables: Mapping[str, object] | None = None) -> Subscription:
        """The changes to the result of a SELECT, until the subscription or the connection is closed."""
        statements = self._parse(sql, variables)
        if [type(statement.body) for statement in statements] != [s.Select]:
            raise SqlError("subscribe() needs one SELECT")
        made: list[Subscription] = []
        request = Request(statements, lambda feed: made.append(Subscription(feed, self)), follows=lambda select: True)
        script.execute(self._session, request)
        return made.pop()

    def produce(self, target: str, rows: Any, *, key: str | None = None, tag: str | None = None) -> int:
        """Append to a table's topic or to a topic, and give the number of messages.

        `rows` are dicts, or str or bytes that are sent as they are, or a Polars, pandas or Arrow table.
        `key` names the field whose value becomes each message's key.
        """
        session = self._open_session()
        catalog = Catalog(session.database.catalog.records, session.temporary)
        destination = producing.destination(target, catalog, session.database.store)
        return destination.write(rows, key, tag, session.settings["table.local-time-zone"])

    def close(self) -> None:
        """Stop the jobs cleanly, and let go of the data folder."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_session(self) -> Session:
        if not self._close.alive:
            raise Error("the connection is closed")
        return self._session

    def _parse(self, sql: str, variables: Mapping[str, object] | None) -> list[s.Statement]:
        self._open_session()
        return parse_script(sql, variables={name: str(value) for name, value in (variables or {}).items()})

    def _run(self, statements: list[s.Statement]) -> Result | None:
        last: deque[Result] = deque(maxlen=1)
        # A program that sends one INSERT ... VALUES means it each time; only a script is the same script again.
        request = Request(statements, lambda feed: last.append(Result(feed)), repeatable=len(statements) > 1)
        script.execute(self._session, request)
        return last.pop() if last else None


def _close(session: Session) -> None:
    """Jobs first handle what was produced, so that a program that ends at once leaves their output complete."""
    with session.database:
        session.close()
        session.database.jobs.catch_up()
