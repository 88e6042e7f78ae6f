"""Refuses a change that would compute again from input that has expired."""

from collections.abc import Iterable

from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.jobs import lineage
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.progress import job_progress
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.connectors.topic.topics import TopicSource
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.topology import SourceNode


def check_input_is_whole(prepared: PreparedScript, job: str, reads: Iterable[Table], place: SourceLocation) -> None:
    """`reads` are the tables that the job will read again."""
    database = prepared.database
    record = database.jobs.records.get(job)
    if prepared.settings["on-expired"] == "skip" or not (record and record.plan and database.jobs.has_history(record)):
        return
    read_before = set(map(_rows_of, lineage.tables_of(record).reads))
    tables = {descriptor_of(table).location(table): table for table in reads if _rows_of(table) in read_before}
    topology = database.jobs.topology(record)
    sources = [node.source for node in topology.nodes if isinstance(node, SourceNode)]
    for source, offsets in zip(sources, job_progress(database, record, topology)[1], strict=True):
        if not (isinstance(source, TopicSource) and source.name in tables):
            continue
        if _can_expire(prepared, tables[source.name]) and _has_lost_input(source, offsets):
            raise SqlError(
                f"job {job} would compute its result again, but messages of {source.name} that it had read have "
                "expired, so the result would lack them. To continue without them: SET 'on-expired' = 'skip'",
                place,
            )


def _rows_of(table: Table) -> tuple[str | None, str | None]:
    return descriptor_of(table).location(table), table.storage


def _can_expire(prepared: PreparedScript, table: Table) -> bool:
    """Compaction moves a topic's first offset too, but deletes no row of its table."""
    store, topic = prepared.database.store, descriptor_of(table).topic(table)
    if topic is None:
        return not table.primary_key
    if not store.has_topic(topic):
        return False
    config = store.topic(topic).config
    has_retention = config.retention_ms is not None or config.retention_bytes is not None
    return has_retention or not config.compact


def _has_lost_input(source: TopicSource, offsets: SourceOffsets) -> bool:
    shards = source.end_offsets().keys() & offsets.shards.keys()
    read = {shard: at for shard in shards if (at := offsets.shards[shard]).position != at.origin}
    return any(source.backlog(shard, at.origin, source.earliest_offset(shard)) > 0 for shard, at in read.items())
