"""The names of the database's tables, jobs and functions, for the shell's help and completion."""

from typing import Any

from rsqldb.client.sql_client import SqlClient
from rsqldb.session.script import Script
from rsqldb_cli.shell.words import sql_name
from rsqldb_storage.errors import Error

Rows = list[tuple[Any, ...]]

_SYSTEM_TABLES = ("sys.groups", "sys.jobs", "sys.rejects", "sys.reject_history", "sys.topics")


class Names:
    """A cache of those names. It queries on demand, and remembers until `forget`."""

    def __init__(self, client: SqlClient) -> None:
        self._line = client
        self._answers: dict[str, Rows] = {}

    def forget(self) -> None:
        self._answers.clear()

    def tables(self) -> dict[str, str]:
        """Each table's name as SQL writes it, with its kind."""
        own = {sql_name(name): kind for name, kind, *_ in self._ask("SHOW TABLES")}
        return own | dict.fromkeys(_SYSTEM_TABLES, "system table")

    def columns(self, table: str) -> dict[str, str]:
        return {sql_name(name): type_ for name, type_, *_ in self._ask(f"DESCRIBE {table}")}

    def functions(self) -> Rows:
        """Name, signature and description."""
        return self._ask("SHOW FUNCTIONS")

    def jobs(self) -> dict[str, str]:
        return {name: status for name, status, *_ in self._ask("SHOW JOBS")}

    def topics(self) -> list[str]:
        return [row[0] for row in self._ask("SHOW TOPICS")]

    def _ask(self, sql: str) -> Rows:
        """Runs a query. An error gives no rows, as the user's next statement will meet and report it."""
        if sql not in self._answers:
            rows: Rows = []
            try:
                self._line.run(
                    Script(sql),
                    lambda result_stream: rows.extend(r for part in result_stream.result() for r in part.rows()),
                )
            except Error:
                return []
            self._answers[sql] = rows
        return self._answers[sql]
