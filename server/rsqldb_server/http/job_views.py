"""Describes jobs for the routes and the metrics."""

from dataclasses import asdict

from rsqldb.common.errors import near_miss
from rsqldb.common.redaction import hide_secrets
from rsqldb.jobs.record import JobRecord
from rsqldb.session.database import Database
from rsqldb.session.progress import job_counters
from rsqldb_engine.runtime.report import JobReport, NodeReport, SourceReport
from rsqldb_engine.topology import Node, OperatorNode, SinkNode
from rsqldb_server.errors import HttpError
from rsqldb_server.http import models
from rsqldb_storage.errors import Error


def listed(database: Database) -> list[JobRecord]:
    return [job for job in database.jobs.records.values() if not (job.is_insert_values and job.state == "finished")]


def find(database: Database, name: str) -> JobRecord:
    if record := database.jobs.records.get(name):
        return record
    raise HttpError(404, f"there is no job {name}{near_miss(name, [job.name for job in listed(database)])}")


def lags(database: Database) -> dict[str, int]:
    """Each job's lag by its committed offsets, which also works for a job that is not running."""
    totals: dict[str, int] = {}
    for row in database.group_progress():
        totals[row.group] = totals.get(row.group, 0) + row.lag
    return totals


def summary(database: Database, record: JobRecord, committed_lags: dict[str, int]) -> models.Job:
    report, status = job_counters(database, record), database.jobs.status(record)
    error = record.error or (str(report.error) if status == "retrying" else None)
    backlog = sum(source.backlog for source in report.sources if source.unit == "messages")
    return models.Job(
        name=record.name,
        status=status,
        error=error and hide_secrets(error),
        reads=list(record.reads),
        writes=list(record.writes),
        messages_read=report.messages_read,
        rows_written=report.rows_written,
        rejected=report.rejected,
        rejected_all_input=report.rejected_all_input,
        lag=backlog if status == "running" else committed_lags.get(record.name, backlog),
        watermark_ms=_watermark_ms(report),
        state_bytes=sum(node.state_bytes for node in report.nodes),
    )


def detail(database: Database, record: JobRecord) -> models.JobDetail:
    report = job_counters(database, record)
    try:
        nodes = database.jobs.topology(record).nodes if record.plan else ()
    except Error:  # The job has failed for the same reason, and says so.
        nodes = ()
    counters = report.nodes if len(report.nodes) == len(nodes) else (None,) * len(nodes)
    is_running = record.name in database.jobs.running()
    return models.JobDetail(
        **summary(database, record, lags(database)).model_dump(),
        sql=record.sql,
        settings=dict(record.settings),
        nodes=[_node(at, *pair) for at, pair in enumerate(zip(nodes, counters, strict=True))],
        sources=[_source(source) for source in report.sources],
        workers=[models.Worker(**asdict(worker)) for worker in report.workers if is_running],
        skew=report.skew if is_running else None,
    )


def _node(at: int, node: Node, report: NodeReport | None) -> models.Node:
    shape = models.Node(id=at, kind="source", label=node.label, inputs=[])
    if isinstance(node, OperatorNode):
        shape = models.Node(id=at, kind="operator", label=node.label, inputs=list(node.inputs), keeps=node.state)
    elif isinstance(node, SinkNode):
        shape = models.Node(id=at, kind="sink", label=node.label, inputs=[node.input])
    if report is None:
        return shape
    numbers = {
        key: int(getattr(report, key)) for key in ("rows_in", "rows_out", "rejected", "state_rows", "state_bytes")
    }
    counts = {name: int(count) for name, count in report.counts.items()}
    return shape.model_copy(update={**numbers, "watermark_ms": _ms(report.watermark_us), "counts": counts})


def _source(source: SourceReport) -> models.Source:
    shards = [
        models.Shard(shard=str(each.shard), backlog=each.backlog, watermark_ms=_ms(each.watermark_us), idle=each.idle)
        for each in source.shards
    ]
    return models.Source(name=source.name, unit=source.unit, done=source.done, backlog=source.backlog, shards=shards)


def _watermark_ms(report: JobReport) -> int | None:
    times = (_ms(node.watermark_us) for node in report.nodes if node.kind == "source")
    return min((time_ms for time_ms in times if time_ms is not None), default=None)


def _ms(time_us: int | None) -> int | None:
    """A watermark in milliseconds. The lowest time means no watermark yet, and the highest a source that has ended."""
    return None if time_us is None or abs(time_us) >= 2**61 else int(time_us) // 1000
