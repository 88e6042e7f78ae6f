"""A connection to an outside database. Rows come and go in bulk, as text: see `text_rows`."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, Self

import polars as pl

from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType
from rsqldb.connectors.databases.address import DatabaseAddress
from rsqldb.connectors.databases.schema import RemoteColumn, RemoteTable
from rsqldb.connectors.inference.inferred import Inferred, can_be_named, left_out
from rsqldb_engine.core.errors import JobError
from rsqldb_storage.common.values import Values
from rsqldb_storage.errors import Error

CONNECT_TIMEOUT_S = 10

Operator = Literal["in", "<", "<=", ">", ">="]


class DatabaseError(JobError):
    """The database has refused a statement or a login. Trying again will not help."""

    def __init__(self, text: str, code: str | int | None = None) -> None:
        super().__init__(text)
        self.code = code


class RowsRefusedError(DatabaseError):
    """The database has refused a statement because of the values in some row."""


@dataclass(frozen=True)
class Comparison:
    """`(columns) operator (values)`, where only `in` has more than one row of values."""

    columns: tuple[RemoteColumn, ...]
    operator: Operator
    values: pl.DataFrame
    """Text without NULLs, a column for each of `columns`."""
    as_text: frozenset[str] = frozenset()
    """The columns whose printed text is compared, since the values need not be valid for their type."""


class DatabaseClient(ABC):
    """Its methods raise `RemoteDownError` for an outage, after which it must be closed, and else `DatabaseError`."""

    begin = "BEGIN"

    def __init__(self, address: DatabaseAddress) -> None:
        self.address = address

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[object] | None = None) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def quote(self, *names: str) -> str:
        """An identifier, of one part or more."""

    @abstractmethod
    def describe(self, schema: str | None, name: str) -> RemoteTable | None: ...

    @abstractmethod
    def select(
        self,
        table: RemoteTable,
        columns: Sequence[RemoteColumn],
        where: Sequence[Comparison] = (),
        first_by_key: int | None = None,
    ) -> Generator[Values]:
        """Blocks of rows, from one statement. With no columns, each row is an empty line.

        `first_by_key` asks for only so many, in the order of the table's key, and for none of a table that inherits
        from it. To stop early, close the client.
        """

    @abstractmethod
    def column_definition(self, type_: SqlType, is_key: bool) -> str:
        """The type of the column that `create_table` makes."""

    @abstractmethod
    def insert(self, table: RemoteTable, rows: pl.DataFrame, key: Sequence[str] = ()) -> None:
        """Rows of text or integers, under the table's column names. With `key`, they replace the rows of that key."""

    @abstractmethod
    def delete(self, table: RemoteTable, keys: pl.DataFrame) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute(self.begin)
        try:
            yield
        except BaseException:
            with suppress(Error):
                self.execute("ROLLBACK")
            raise
        self.execute("COMMIT")

    def require_table(self, schema: str | None, name: str) -> RemoteTable:
        if (table := self.describe(schema, name)) is None:
            shown = name if schema is None else f"{schema}.{name}"
            where = f"the database {self.address.database} of {self.address}"
            raise DatabaseError(f"{where} has no table {shown}, or none that {self.address.user} may see")
        return table

    def create_table(self, schema: str | None, name: str, columns: Mapping[str, SqlType], key: Sequence[str]) -> None:
        self.execute(self.creation_of(schema, name, columns, key))

    def creation_of(self, schema: str | None, name: str, columns: Mapping[str, SqlType], key: Sequence[str]) -> str:
        parts = [f"{self.quote(each)} {self.column_definition(type_, each in key)}" for each, type_ in columns.items()]
        parts += [f"PRIMARY KEY ({self.name_list(key)})"] if key else []
        quoted = self.quote(name) if schema is None else self.quote(schema, name)
        return f"CREATE TABLE IF NOT EXISTS {quoted} ({', '.join(parts)})"

    def name_list(self, names: Sequence[str]) -> str:
        return ", ".join(map(self.quote, names))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(address: DatabaseAddress) -> DatabaseClient:
    extra = "postgres" if address.dialect == "postgresql" else "mysql"
    try:
        module = import_module(f"rsqldb.connectors.databases.{extra}")
    except ModuleNotFoundError as error:
        raise DatabaseError(f"{address} needs the package {error.name}: pip install 'rsqldb[{extra}]'") from None
    client: DatabaseClient = module.Client(address)
    return client


def inferred_from(address: DatabaseAddress, schema: str | None, name: str, *, with_generated: bool) -> Inferred:
    """The columns and the key of an outside table, for a `CREATE TABLE` that lists none."""
    try:
        with connect(address) as client:
            table = client.require_table(schema, name)
    except Error as error:
        raise SqlError(str(error)) from None
    usable = (
        column for column in table.columns if can_be_named(column.name) and (with_generated or not column.generated)
    )
    columns = {column.name: column.type for column in usable}
    remarks = left_out([column.name for column in table.columns if column.name not in columns])
    return Inferred(columns, remarks=remarks, primary_key=table.key if columns.keys() >= set(table.key) else ())
