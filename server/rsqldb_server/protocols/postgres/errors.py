"""Errors as PostgreSQL's clients know them: with a SQLSTATE, and a position in the statement."""

import re

from rsqldb.common.errors import SqlError
from rsqldb.session.locks import LockTimeoutError
from rsqldb.session.query import QueryCancelledError
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.memory import MemoryLimitError
from rsqldb_server.errors import described, status_of
from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_storage.errors import Error

FEATURE_NOT_SUPPORTED = "0A000"
PROTOCOL_VIOLATION = "08P01"
SYNTAX_ERROR = "42601"
INVALID_TEXT = "22P02"
QUERY_CANCELED = "57014"

_BY_REASON = (
    (r"not supported", FEATURE_NOT_SUPPORTED),
    (r"^unknown table|^there is no (table|view|materialized view)", "42P01"),
    (r"^unknown column|has no column", "42703"),
    (r"^unknown function", "42883"),
    (r"^unknown type|^there is no (job|topic|setting|index)|^unknown setting", "42704"),
    (r"ambiguous", "42702"),
    (r"already|exists", "42P07"),
    (r"^unexpected|^expected|^the statement ends|never closed|closes nothing", SYNTAX_ERROR),
    (r"GROUP BY", "42803"),
    (r"is not a valid", "22007"),
    (r"cannot be (written|cast|compared)", "42804"),
)
_BY_CLASS = (
    (MalformedError, PROTOCOL_VIOLATION),
    (QueryCancelledError, QUERY_CANCELED),
    (LockTimeoutError, "55P03"),
    (MemoryLimitError, "53200"),
    (JobError, "22000"),
)
_BY_STATUS = {403: "42501", 404: "42704", 413: "54000", 429: "53000", 500: "XX000", 503: "57P03"}


class PostgresError(Error):
    """`offset` counts characters from the start of the client's text."""

    def __init__(self, sqlstate: str, message: str, offset: int | None = None) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
        self.offset = offset


def unsupported(what: str, offset: int | None = None) -> PostgresError:
    return PostgresError(FEATURE_NOT_SUPPORTED, f"{what} is not supported", offset)


def as_postgres_error(error: BaseException) -> PostgresError:
    if isinstance(error, PostgresError):
        return error
    told = described(error)
    if isinstance(error, SqlError):
        states = (state for pattern, state in _BY_REASON if re.search(pattern, error.reason))
        return PostgresError(next(states, "42000"), told["reason"])
    states = (state for kind, state in _BY_CLASS if isinstance(error, kind) or isinstance(error.__cause__, kind))
    return PostgresError(next(states, _BY_STATUS.get(status_of(error), "55000")), told["message"])
