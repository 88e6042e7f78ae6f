"""The interface to a database's log of changes, which PostgreSQL and MySQL each implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from rsqldb.connectors.databases.address import DatabaseAddress
from rsqldb.connectors.databases.client import DatabaseClient, connect
from rsqldb.connectors.databases.schema import RemoteColumn, RemoteTable
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.kernels import subroutine
from rsqldb_engine.kernels.intrinsics import byte_at
from rsqldb_storage.common.values import Bytes, Integers, Values

Position = tuple[int, ...]
"""A place in the log between two transactions. A later one compares as greater."""

UPSERT, DELETE, BEFORE = 0, 1, 2
"""What a row of `Changes` is. `BEFORE` is the old row of the `UPSERT` that follows it, and may have only its key."""

MAX_PENDING_BYTES = 32 << 20
"""A transaction that is larger is passed on in parts."""


class Changes(NamedTuple):
    """Changes of one table, in the log's order."""

    table: str
    columns: tuple[RemoteColumn, ...]
    rows: Values
    """In the format of `text_rows`."""
    kinds: Integers
    times_ms: Integers
    """When each was committed."""
    has_unchanged: bool = False
    """Some cell is `UNCHANGED`."""


class Truncated(NamedTuple):
    table: str
    time_ms: int


class Invalidated(NamedTuple):
    """The table has changed in a way that the log's rows do not tell, so it needs a new snapshot."""

    table: str


class Progress(NamedTuple):
    """All that came before this is whole transactions, up to the position."""

    position: Position
    is_urgent: bool = False
    """The server is waiting for it to be confirmed."""


LogEvent = Changes | Truncated | Invalidated | Progress


class PositionLostError(JobError):
    """The database no longer has the changes after our position."""


@dataclass(frozen=True)
class LogSettings:
    address: DatabaseAddress
    slot: str
    """Our name at the database, which is unique among its replicas."""
    publication: str | None = None
    """One that the user has made."""
    is_temporary: bool = False
    """The slot ends with the connection."""


class ChangeLog(ABC):
    """One session with a database. After any error it must be closed."""

    def __init__(self, settings: LogSettings, client: DatabaseClient, pause: Callable[[str], None]) -> None:
        """`pause` is called, with the reason, between two looks at something that it waits for. It may raise."""
        self.settings, self.client, self._pause = settings, client, pause

    @abstractmethod
    def inspect(self, schema: str | None, name: str) -> RemoteTable:
        """The table with the columns that the log has. An error says what to set up, if it cannot be captured."""

    def include(self, table: RemoteTable) -> None:
        """Have the log hold the table's changes from now on."""
        return

    def exclude(self, table: RemoteTable) -> None:
        return

    def is_current(self, table: RemoteTable) -> bool:
        """False if the table needs a new snapshot, and the log has no event to say so."""
        return True

    @abstractmethod
    def identity(self) -> str:
        """Positions mean something only to a server with the same one."""

    @abstractmethod
    def begin(self) -> Position:
        """The present end of the log, which the database keeps from now on, if it can."""

    @abstractmethod
    def start(self, position: Position) -> None:
        """Start streaming. Raises `PositionLostError`."""

    @abstractmethod
    def now(self) -> tuple[Position, int]:
        """A position after all that has been committed, and the server's clock in epoch milliseconds."""

    @abstractmethod
    def wait_until_visible(self, position: Position) -> None:
        """A transaction is logged a moment before queries see it. Wait for all of them up to the position."""

    @abstractmethod
    def fileno(self) -> int:
        """Of the stream's socket."""

    @abstractmethod
    def read(self, tables: Mapping[str, RemoteTable]) -> Iterator[LogEvent]:
        """What has arrived for these tables, without waiting for more."""

    def confirm(self, position: Position, *, wants_reply: bool = False) -> None:
        """Tell the server that we are alive and need nothing before the position. Its reply tells its progress."""
        return

    @abstractmethod
    def lag_bytes(self, position: Position) -> int:
        """How much log the database must keep for us."""

    def drop(self) -> None:
        """Remove all that we have made at the database."""
        return

    def interrupt(self) -> None:
        """From another thread: end a statement that blocks."""
        return

    @abstractmethod
    def close(self) -> None: ...


def open_log(settings: LogSettings, pause: Callable[[str], None] = lambda reason: None) -> ChangeLog:
    client = connect(settings.address)
    package = "postgres" if settings.address.dialect == "postgresql" else "mysql"
    log: ChangeLog = import_module(f"rsqldb.connectors.cdc.{package}.log").Log(settings, client, pause)
    return log


@subroutine
def big_endian(data: Bytes, at: int, size: int) -> int:
    value = 0
    for place in range(at, at + size):
        value = value << 8 | byte_at(data, place)
    return value
