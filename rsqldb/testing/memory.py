"""A database for tests, in which every outside table is a topic in memory.

Scripts are still planned as they are written.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from typing import Any

from rsqldb.common import connector_registry
from rsqldb.common.errors import SqlError
from rsqldb.connectors.factory import TableConnectorFactory
from rsqldb.connectors.file_access import FileAccess
from rsqldb.connectors.spi import ConnectorContext, Inferred
from rsqldb.session.database import Database
from rsqldb.sql.connector_factory import ScanSpec, SinkSpec
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.connector_descriptor import DATABASE_METADATA, connector_name
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.parser import statements as s
from rsqldb_engine.connectors.protocols import Sink, Source
from rsqldb_engine.formats import registry
from rsqldb_storage.store import Store

_STORAGE_OPTIONS = ("storage_type", "strategy")


def in_memory(table: Table) -> Table:
    """The table as a topic in memory, unless its rows are this database's own already."""
    if connector_name(table) in (connector_registry.DEFAULT, connector_registry.SYSTEM):
        return table
    if not table_options.is_readable(table):
        return replace(table, options={"format": "debezium-json"}, changelog=True)
    format_name = registry.format_name(table.options)
    own = () if format_name == "parquet" else ("format", *registry.option_names(format_name))
    kept = {
        key: value for key, value in table.options.items() if key in (*own, "topic") or key.startswith("watermark.")
    }
    if path := table.options.get("path"):  # Tables of one path see one another's rows.
        kept["topic"] = "file-" + sha256(os.fsencode(os.path.normpath(path))).hexdigest()[:12]
    return replace(table, options=kept)


def with_topics_in_memory(statement: s.Statement) -> s.Statement:
    if not isinstance(body := statement.body, s.CreateTopic | s.AlterTopic):
        return statement
    kept = tuple(pair for pair in body.options if pair[0].text.lower() not in _STORAGE_OPTIONS)
    return replace(statement, body=replace(body, options=kept))


class _MemoryConnectorFactory(TableConnectorFactory):
    def source(self, read: ScanSpec) -> Source:
        # The name of the topic stands in for those of an outside database, schema and table.
        columns = {
            n: replace(c, metadata="topic") if c.metadata in DATABASE_METADATA else c for n, c in read.columns.items()
        }
        return super().source(replace(read, table=in_memory(read.table), columns=columns))

    def sink(self, write: SinkSpec) -> Sink:
        return super().sink(replace(write, table=write.table and in_memory(write.table)))


class MemoryDatabase(Database):
    def __init__(self, clock_us: Callable[[], int]) -> None:
        super().__init__(store=Store(clock=lambda: clock_us() // 1000, background=False))

    def check_reach(self, table: Table, access: FileAccess | None) -> None:
        """Nothing is reached from here."""

    def infer_columns(self, table: Table, context: ConnectorContext) -> Inferred:
        if "path" not in table.options and not table_options.topic_of(table):
            raise SqlError("a test reaches no outside system, so declare them")
        return super().infer_columns(table, context)

    def connector_factory(self, *arguments: Any, **named: Any) -> TableConnectorFactory:
        return _MemoryConnectorFactory(**vars(super().connector_factory(*arguments, **named)))
