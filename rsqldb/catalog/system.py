"""The system tables, such as `sys.jobs`, which describe the database itself."""

from contextlib import suppress

from rsqldb.common.connector_registry import SYSTEM
from rsqldb.common.types import BIGINT, BOOLEAN, INT, STRING, TIMESTAMP_LTZ, SqlType
from rsqldb.sql.ir.relations import Table, TableColumn
from rsqldb_storage.errors import UnknownTopicError
from rsqldb_storage.protocol import DatabaseStore


def _table(name: str, columns: dict[str, SqlType], changelog: bool = False) -> Table:
    declared = tuple(TableColumn(column, type_) for column, type_ in columns.items())
    return Table(name, declared, options={"connector": SYSTEM}, changelog=changelog)


_OF_A_REJECT = {
    "job": STRING,
    "reason": STRING,
    "source": STRING,
    "shard": STRING,
    "offset": BIGINT,
    "message": STRING,
    "time": TIMESTAMP_LTZ,
    "status": STRING,
}
REJECTS = _table("sys.rejects", _OF_A_REJECT, changelog=True)
REJECT_HISTORY = _table("sys.reject_history", _OF_A_REJECT)
TOPICS = _table(
    "sys.topics",
    {
        "topic": STRING,
        "storage_type": STRING,
        "shards": INT,
        "messages": BIGINT,
        "bytes": BIGINT,
        "compact": BOOLEAN,
        "retention_ms": BIGINT,
        "retention_bytes": BIGINT,
    },
)
GROUPS = _table(
    "sys.groups",
    {
        "group_name": STRING,
        "topic": STRING,
        "shard": INT,
        "offset": BIGINT,
        "next_offset": BIGINT,
        "lag": BIGINT,
        "member": STRING,
    },
)
JOBS = _table(
    "sys.jobs", {"job": STRING, "status": STRING, "reads": STRING, "writes": STRING, "error": STRING, "sql": STRING}
)
QUERIES = _table(
    "sys.queries",
    {
        "id": STRING,
        "follows": BOOLEAN,
        "running_ms": BIGINT,
        "messages_read": BIGINT,
        "rows_written": BIGINT,
        "state_bytes": BIGINT,
        "memory_bytes": BIGINT,
        "statement": STRING,
    },
)

TABLES = {table.name: table for table in (REJECTS, REJECT_HISTORY, TOPICS, GROUPS, JOBS, QUERIES)}


def columns_of(table: Table) -> dict[str, SqlType]:
    return {column.name: column.type for column in table.columns if column.type}


def topic_rows(store: DatabaseStore, *, internal: bool = False) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for topic in store.topics(internal=internal):
        name, config = topic.name, topic.config
        with suppress(UnknownTopicError):  # It was dropped meanwhile, as jobs do with their own topics.
            messages = sum(store.distance(name, *bounds) for bounds in store.shard_bounds(name))
            size_bytes = sum(store.size_bytes(name, shard) for shard in range(config.shards))
            kept = config.compact, config.retention_ms, config.retention_bytes
            rows.append((name, config.storage_type, config.shards, messages, size_bytes, *kept))
    return rows


def group_rows(store: DatabaseStore) -> list[tuple[object, ...]]:
    return list(store.groups.describe())
