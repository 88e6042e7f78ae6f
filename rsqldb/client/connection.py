"""`connect()` and `Connection`: the Python API of the database."""

import logging
import os
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from rsqldb.client.finalizer import close_when_dropped
from rsqldb.client.http.address import Address, locate
from rsqldb.client.results import Result, Subscription
from rsqldb.client.sql_client import SqlClient
from rsqldb.common.errors import SqlError
from rsqldb.common.listener import SessionListener
from rsqldb.session.script import GIVES_ROWS, Follow, Script
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.values import literal_of, spelled_variables
from rsqldb.sql.udf.decorators import Code
from rsqldb_storage.errors import Error

if TYPE_CHECKING:
    from rsqldb.client.pipeline_bridge import SqlPipeline

_log = logging.getLogger("rsqldb")


class _Log(SessionListener):
    def on_notice(self, text: str) -> None:
        _log.info("%s", text)

    def on_warning(self, text: str) -> None:
        _log.warning("%s", text)


def connect(
    location: str | os.PathLike[str] | list[str] | tuple[str, ...] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    token: str | None = None,
    memory_limit: int | str | None = None,
) -> "Connection":
    """Open a data folder, creating it if need be; or a server, by its URL; or else a database in memory.

    If a server or `rsqldb run` has the folder open, the connection goes to that process, whose config holds.
    The servers of a replicated database are a list of URLs, or one text with commas between them.
    `config` names a config file. `token` is for a server, and by default comes from RSQLDB_TOKEN.
    `memory_limit`, in bytes or as '2 GiB', is for all the jobs and queries of this process.
    """
    if isinstance(location, list | tuple):
        if not location or not all(isinstance(url, str) and "://" in url for url in location):
            raise Error("a list names the servers of one database, each by a URL such as http://127.0.0.1:8080")
        location = ",".join(location)
    if isinstance(location, str) and "://" in location:
        if config is not None:
            raise Error("a server has its own config file, so `config` cannot be used with a URL")
        if memory_limit is not None:
            raise Error("a server has its own memory limit, so `memory_limit` cannot be used with a URL")
        address: Address | None = Address.of(location, token)
    else:
        address = locate(None if location is None else Path(location), None)
    if address:
        from rsqldb.client.http.client import HttpClient

        return Connection(HttpClient(address, _Log()))
    from rsqldb.client.embedded import EmbeddedClient
    from rsqldb.session.database import Database

    folder, file = None if location is None else Path(location), None if config is None else Path(config)
    database = Database(folder, file, memory_limit=memory_limit)
    return Connection(EmbeddedClient(database, _Log()))


class Connection:
    """Made by `connect()`. Threads may share it."""

    def __init__(self, client: SqlClient) -> None:
        self._line = client
        self._named: WeakSet[Subscription] = WeakSet()
        self._closer = close_when_dropped(self, client.close)

    def execute(
        self, sql: str, variables: Mapping[str, object] | None = None, *, parameters: Sequence[object] = ()
    ) -> Result | None:
        """Check a script whole, then run it. Gives the rows of the last statement that has any.

        An INSERT ... SELECT returns when it has handled the input so far, and goes on until the database is closed.
        """
        return self._run(_script(sql, variables, parameters, "none"))

    def query(
        self, sql: str, variables: Mapping[str, object] | None = None, *, parameters: Sequence[object] = ()
    ) -> Result:
        """The result for the data so far, with all that running jobs make of it."""
        if isinstance(parameters, list | tuple) and (found := self._open_line().look_up(sql, parameters)):
            return Result(found)
        script = _script(sql, variables, parameters, "none")
        if not any(isinstance(each.body, GIVES_ROWS) for each in script.statements):
            raise SqlError("query() needs a statement that gives rows; execute() takes any")
        result = self._run(script)
        assert result is not None
        return result

    def subscribe(
        self,
        sql: str,
        variables: Mapping[str, object] | None = None,
        *,
        parameters: Sequence[object] = (),
        name: str | None = None,
    ) -> Subscription:
        """The changes to the result of a SELECT, until the subscription or the connection is closed.

        One with a `name` lasts: the next of that name goes on after the last change that was acknowledged.
        """
        script = _script(sql, variables, parameters, "all")
        if [type(statement.body) for statement in script.statements] != [s.Select]:
            raise SqlError("subscribe() needs one SELECT")
        if name is not None:
            from rsqldb.client.named_subscription import NamedSubscription

            self._named.add(named := NamedSubscription(self._open_line(), name, script, self))
            return named
        made: list[Subscription] = []
        self._open_line().run(script, lambda result_stream: made.append(Subscription(result_stream, self)))
        return made.pop()

    def produce(self, target: str, rows: Any, *, key: str | None = None, tag: str | None = None) -> int:
        """Append to a table's topic or to a topic, and give the number of messages.

        `rows` are dicts, or str or bytes that are sent as they are, or a Polars, pandas or Arrow table.
        `key` names the field whose value becomes each message's key.
        """
        return self._open_line().destination(target).write(rows, key, tag)

    def register(self, name: str, frame: Any) -> None:
        """Make a pandas, Polars or Arrow table a temporary table, in place of any earlier one of that name.

        The table keeps the rows that the frame has now.
        """
        from rsqldb.catalog.frames import as_frame

        self._open_line().register(name, as_frame(frame))

    def function(self, code: Code, name: str | None = None) -> Code:
        """Let this connection's SQL call a Python function, or an aggregate's class. It serves as a decorator."""
        from rsqldb.client.embedded import EmbeddedClient
        from rsqldb.session.statements.functions import register

        if not isinstance(line := self._open_line(), EmbeddedClient):
            raise Error("a server never runs code that is sent to it; use CREATE FUNCTION with a module that it allows")
        register(line.session.database, code, name)
        return code

    def pipeline(self, name: str = "main", **choices: Any) -> "SqlPipeline":
        """A `rsqldb_engine.Pipeline` on this database, which can read queries and fill tables."""
        from rsqldb.client.embedded import EmbeddedClient
        from rsqldb.client.pipeline_bridge import SqlPipeline

        if not isinstance(line := self._open_line(), EmbeddedClient):
            raise Error("a pipeline runs inside this program, so it needs a data folder or memory, not a server")
        return SqlPipeline(name, self, line, **choices)

    def close(self) -> None:
        """Stop the jobs cleanly, and release the data folder. A server's jobs go on."""
        if self._closer.detach():
            for subscription in list(self._named):
                subscription.close()
            self._line.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_line(self) -> SqlClient:
        if not self._closer.alive:
            raise Error("the connection is closed")
        return self._line

    def _run(self, script: Script) -> Result | None:
        last: deque[Result] = deque(maxlen=1)
        self._open_line().run(script, lambda result_stream: last.append(Result(result_stream)))
        return last.pop() if last else None


def _script(sql: str, variables: Mapping[str, object] | None, parameters: Sequence[object], follow: Follow) -> Script:
    if isinstance(parameters, str | bytes | Mapping):
        raise Error(f"`parameters` is a list with one value for each ?, not a {type(parameters).__name__}")
    texts, literals = spelled_variables(variables or {})
    given = tuple(map(literal_of, parameters))
    return Script(sql, variables=texts, follow=follow, parameters=given, literals=literals or None)
