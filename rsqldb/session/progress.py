"""A job's counters, offsets and lag, whether it runs now, ran in this process or ran in an earlier one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rsqldb.jobs.record import JobRecord
from rsqldb.session.database import Database
from rsqldb_engine.connectors.protocols import Shard, Source
from rsqldb_engine.runtime.log import job_reset
from rsqldb_engine.runtime.metrics import added_up
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.runtime.report import JobReport, NodeReport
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
        return _totals(report), report.source_offsets
    return job_reset.standing(
        database.checkpoint_storage.store_of(record) or database.store, record.state_key, topology
    )


def unread(source: Source, offsets: SourceOffsets) -> dict[Shard, int]:
    """In the source's unit. Input that cannot be reached counts as none."""
    try:
        ends = source.end_offsets()
        starts = (
            source.start_offsets()
            if offsets.last_activity_us is None
            else {shard: source.earliest_offset(shard) for shard in ends}
        )
        positions = {**starts, **offsets.positions}
        return {shard: max(source.backlog(shard, positions.get(shard, end), end), 0) for shard, end in ends.items()}
    except Error:
        return {}


def job_counters(database: Database, record: JobRecord) -> JobReport:
    """Its report, with what each node has counted since the job began. These are the counts that users are shown."""
    jobs = database.jobs
    report = jobs.report(record.name)
    nodes = _totals(report)
    if record.plan and jobs.has_history(record) and not (nodes and jobs.is_running(record.name)):
        with suppress(Error):  # Its broker is down or its function is gone, which its status tells.
            nodes, _ = job_progress(database, record, jobs.topology(record))
    return replace(report, nodes=tuple(nodes), earlier=())


def rejected_rows(database: Database, record: JobRecord) -> int:
    return job_counters(database, record).rejected


def _totals(report: JobReport) -> Sequence[NodeReport]:
    """Before its first step, a run does not know its watermarks or the size of its state."""
    return added_up(report.earlier, report.nodes) if report.steps or not report.earlier else report.earlier
