"""Tables without a primary key into which a job writes upserts. They are read as updating tables."""

from functools import partial

from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.jobs.record import JobRecord
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.plan.graph import nodes_of
from rsqldb.sql.ir.plan.nodes import Scan
from rsqldb_engine.connectors.result_headers import declare_upserts


class ReaderPlannedTooEarlyError(Exception):
    """An earlier statement of the script reads the table as appends, so the script must be prepared once more."""


def declare(prepared: PreparedScript, writer: JobRecord, plan: planner.Plan, place: SourceLocation) -> None:
    """Have the script read a new job's sinks as it writes them. Refuse the job if another reads one as appends."""
    for topic, times in plan.upserted_topics.items():
        is_known, prepared.upsert_topics[topic] = topic in prepared.upsert_topics, times
        others = (job for job in prepared.jobs.values() if job.name != writer.name and job.state != "finished")
        for job in (*(job for job in others if topic in job.topics), writer):
            if not (job.plan and _reads_as_appends(planner.unpack(job.plan), topic)):
                continue
            if not is_known:
                raise ReaderPlannedTooEarlyError
            raise SqlError(
                f"{writer.label} would update rows of the topic {topic}, which {job.label} reads as rows that only "
                "append, so it would count every version of a row. Drop that job, and create it again after this one",
                place,
            )
        prepared.defer(partial(declare_upserts, prepared.database.store, topic))


def _reads_as_appends(plan: planner.Plan, topic: str) -> bool:
    scans = (node for node in nodes_of(plan.outputs) if isinstance(node, Scan))
    return any(scan.deleted is None and table_options.topic_of(scan.table) == topic for scan in scans)
