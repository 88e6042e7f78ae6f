"""The interface that every connector implements, ours and those of other packages. See docs/reference/connectors.md."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rsqldb.common import connector_registry
from rsqldb.common.errors import SqlError
from rsqldb.common.settings import Settings
from rsqldb.connectors.common.brokers import Brokers
from rsqldb.connectors.common.services import ConnectorServices
from rsqldb.connectors.file_access import FileAccess
from rsqldb.connectors.inference.inferred import Inferred
from rsqldb.sql.connector_factory import ScanSpec, SinkSpec
from rsqldb.sql.ir.connector_descriptor import ConnectorDescriptor, OptionLocations, OptionParser, connector_name
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.connectors.job_context import JobContext, RemoteDownError
from rsqldb_engine.connectors.protocols import DecodedBatch, ProducerId, RawBatch, Shard, Sink, Source
from rsqldb_engine.core.step import Step
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_storage.brokers.address import FROM_ENVIRONMENT
from rsqldb_storage.protocol import JobStore

__all__ = [
    "Connector",
    "ConnectorContext",
    "DecodedBatch",
    "Inferred",
    "JobContext",
    "OptionLocations",
    "OptionParser",
    "ProducerId",
    "RawBatch",
    "RemoteDownError",
    "ScanSpec",
    "Shard",
    "Sink",
    "SinkSpec",
    "Source",
    "Step",
    "Table",
    "connector_of",
    "origin_of",
]


@dataclass(frozen=True)
class ConnectorContext:
    """What the database gives to a connector."""

    store: JobStore
    files: FileAccess
    brokers: Brokers | None
    rejects: Sequence[RejectsTopic]
    system_rows: Callable[[Table], Sequence[Sequence[object]]]
    allowed_urls: Sequence[str] = ()
    settings: Settings = field(default_factory=Settings)
    services: ConnectorServices = field(default_factory=ConnectorServices)

    @property
    def trusted(self) -> bool:
        """False for SQL that was sent to a server, which may reach only what the server's config allows."""
        return not self.files.confined

    def require_allowed(self, url: str, table: Table) -> None:
        """Raise `SqlError` unless the SQL is trusted, or the URL's scheme, host and port are in `allowed_urls`."""
        if not self.trusted and origin_of(url) not in map(origin_of, self.allowed_urls):
            raise SqlError(
                f"this server may not reach the host of {table.name}; "
                f'its config file needs allowed_urls = ["{origin_of(url)}"] under [message_storage]'
            )

    def require_secrets(self, table: Table, keys: Container[str], url: Callable[[], str]) -> None:
        """SQL that is sent to a server may use `${env:NAME}` only in `keys`, and only for its URL in `[secrets]`."""
        used = [(key, name) for key, text in table.options.items() for name in FROM_ENVIRONMENT.findall(text)]
        if self.trusted or not used:
            return
        allowed = self.services.secret_urls
        for key, name in used:
            if key not in keys:
                raise SqlError(f"'{key}' of {table.name} may not read this server's environment")
            if name not in allowed:
                advice = f'its config file needs {name} = "URL" under [secrets], with the URL to which it may be sent'
                raise SqlError(f"'{key}' of {table.name} may not read {name} of this server's environment; {advice}")
        for _, name in used:
            if origin_of(url()) != origin_of(
                allowed[name]
            ):  # The table's URL may itself hold the secret: do not show it.
                raise SqlError(
                    f"this server sends {name} only to {origin_of(allowed[name])}, and {table.name} is not there"
                )


class Connector(ConnectorDescriptor):
    """A kind of table. A subclass declares its options and capabilities, and builds its source, its sink or both.

    Sources and sinks are also built just to plan a job, so they open their connections at first use.
    """

    def validate(self, table: Table) -> None:
        """Raise `SqlError` or `FormatError` if the columns do not suit the options. It touches nothing outside."""

    def check_access(self, table: Table, context: ConnectorContext) -> None:
        """Raise `SqlError` if whoever sent the SQL may not reach what the table names.

        By default, SQL that is sent to a server may not use the connector at all.
        """
        if not context.trusted:
            raise SqlError(f"SQL that is sent to a server may not use the connector '{connector_name(table)}'")

    def infer_columns(self, table: Table, context: ConnectorContext) -> Inferred:
        """For a `CREATE TABLE` that lists no columns. By default, those of a topic's latest messages."""
        from rsqldb.connectors.inference.messages import infer_messages, sample_topic

        if topic := self.topic(table):
            return infer_messages(sample_topic(context.store, topic), table.options)
        if (topic := self.broker_topic(table)) and context.brokers:
            store = context.brokers.store_of(table, context.files)
            return infer_messages(sample_topic(store or context.store, topic), table.options)
        raise SqlError(f"the connector '{connector_name(table)}' cannot tell them, so declare them")

    def resume(self, table: Table, context: ConnectorContext) -> None:
        """Called for each table when a server starts, for work that goes on while no job reads the table."""

    def release(self, table: Table, context: ConnectorContext) -> None:
        """Free what was kept for a table that has been dropped or changed. An `Error` becomes a warning."""

    def source(self, scan: ScanSpec, context: ConnectorContext) -> Source:
        """Called only if the connector is `readable`."""
        raise NotImplementedError

    def sink(self, table: Table, write: SinkSpec, context: ConnectorContext) -> Sink:
        """Called only if the connector is `writable`."""
        raise NotImplementedError


def origin_of(url: str) -> str:
    """A URL's scheme, host and port, spelt in one way."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise SqlError(f"'{url}' is not a URL") from None
    default_port = {"http": ":80", "https": ":443", "postgresql": ":5432", "mysql": ":3306"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower().removesuffix(default_port)}"


def connector_of(table: Table) -> Connector:
    connector: Connector | None = connector_registry.find(name := connector_name(table))
    if connector is None:
        raise SqlError(f"{table.name} needs the connector '{name}', and no installed package has it")
    return connector
