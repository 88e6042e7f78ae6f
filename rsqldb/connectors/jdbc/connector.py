"""The options and capabilities of `jdbc` tables."""

from collections.abc import Mapping
from types import MappingProxyType

from rsqldb.common import option_types as q
from rsqldb.common.errors import SqlError
from rsqldb.connectors.common.environment import unless_from_environment
from rsqldb.connectors.databases.address import LOGIN_OPTIONS, URL_EXAMPLE, parse_url
from rsqldb.connectors.databases.client import inferred_from
from rsqldb.connectors.jdbc.lookup import CACHE_OPTIONS, JdbcLookupSource
from rsqldb.connectors.jdbc.sink import JdbcSink
from rsqldb.connectors.jdbc.source import JdbcSource
from rsqldb.connectors.jdbc.target import target_of
from rsqldb.connectors.spi import (
    Connector,
    ConnectorContext,
    Inferred,
    OptionParser,
    ScanSpec,
    Sink,
    SinkSpec,
    Source,
    Table,
)

# Flink's scripts carry these. They tune its drivers and tasks, and change nothing here.
_WITHOUT_EFFECT = (
    "driver compatible-mode connection.max-retry-timeout scan.partition.column scan.partition.num"
    " scan.partition.lower-bound scan.partition.upper-bound scan.fetch-size scan.auto-commit lookup.max-retries"
    " lookup.partial-cache.cache-missing-key lookup.cache.caching-missing-key sink.buffer-flush.max-rows"
    " sink.buffer-flush.interval sink.max-retries sink.parallelism filter.handling.policy"
)
_OPTIONS: dict[str, OptionParser] = {
    "url": unless_from_environment(parse_url),
    "table-name": str,
    "sink.create-table": q.boolean,
    **LOGIN_OPTIONS,
    **CACHE_OPTIONS,
    **dict.fromkeys(_WITHOUT_EFFECT.split(), str),
}


class JdbcConnector(Connector):
    readable = writable = looks_up = True
    reads_upserts = False
    updates = "primary-key"
    required_options = MappingProxyType({"url": f"such as {URL_EXAMPLE}", "table-name": "the table in that database"})

    def options(self, table: Table) -> Mapping[str, OptionParser]:
        return _OPTIONS

    def location(self, table: Table) -> str:
        return table.options["table-name"]

    def identity_options(self, table: Table) -> Mapping[str, str]:
        return {key: table.options[key] for key in ("connector", "url", "table-name")}

    def validate(self, table: Table) -> None:
        if not table.options["table-name"].rpartition(".")[2].strip('"`') or "\0" in table.options["table-name"]:
            raise SqlError("'table-name' must be a table's name, which may follow its schema and a dot")

    def check_access(self, table: Table, context: ConnectorContext) -> None:
        if not context.trusted:
            target_of(table, context)

    def infer_columns(self, table: Table, context: ConnectorContext) -> Inferred:
        target = target_of(table, context)
        return inferred_from(target.address, target.schema, target.name, with_generated=True)

    def source(self, scan: ScanSpec, context: ConnectorContext) -> Source:
        return JdbcLookupSource(scan, context) if scan.lookup else JdbcSource(scan, context)

    def sink(self, table: Table, write: SinkSpec, context: ConnectorContext) -> Sink:
        return JdbcSink(table, write, context)
