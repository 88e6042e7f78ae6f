"""A job's counters, offsets and lag, whether it runs now, ran in this process or ran in an earlier one."""

from collections.abc import Sequence

from rsqldb.jobs.record import JobRecord
from rsqldb.session.database import Database
from rsqldb_engine.connectors.protocols import Shard, Source
from rsqldb_engine.runtime.log import job_reset
from rsqldb_engine.runtime.metrics import added_up
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.runtime.report import NodeReport
from rsqldb_engine.topology import Topology
from rsqldb_storage.errors import Error


def job_progress(
    database: Database, record: JobRecord, topology: Topology
) -> tuple[Sequence[NodeReport], Sequence[SourceOffsets]]:
    """What each node has counted since the job began, and each source's offsets."""
    jobs = database.jobs
    report = jobs.report(record.name)
    is_current = [node.label for node in report.nodes] == [node.label for node in topology.nodes]
    if is_current and (jobs.is_running(record.name) or record.error or not jobs.has_history(record)):
        return added_up(report.earlier, report.nodes), report.cursors
    return job_reset.standing(database.checkpoint_storage.store_of(record) or database.store, record.name, topology)


def unread(source: Source, cursor: SourceOffsets) -> dict[Shard, int]:
    """In the source's unit. Input that cannot be reached counts as none."""
    try:
        ends = source.end_offsets()
        starts = (
            source.start_offsets()
            if cursor.last_activity_us is None
            else {shard: source.earliest_offset(shard) for shard in ends}
        )
        positions = {**starts, **cursor.positions}
        return {shard: max(source.backlog(shard, positions.get(shard, end), end), 0) for shard, end in ends.items()}
    except Error:
        return {}


def rejected_rows(database: Database, record: JobRecord) -> int:
    """How many rows the job has rejected since it began."""
    jobs = database.jobs
    if jobs.is_running(record.name) or not jobs.has_history(record):
        report = jobs.report(record.name)
        return sum(node.rejected for node in (*report.earlier, *report.nodes))
    nodes, _ = job_progress(database, record, jobs.topology(record))
    return sum(node.rejected for node in nodes)
