"""What a new job means for the readers of its sinks: they wait for its watermark, and read its upserts as such."""

from functools import partial
from itertools import chain

from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.jobs.record import JobRecord
from rsqldb.session.prepared_script import PrepareAgainError, PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.plan.graph import nodes_of
from rsqldb.sql.plan.nodes import Scan
from rsqldb_engine.connectors.topic.result_headers import declare_upserts
from rsqldb_engine.connectors.watermark_log import expecting_writer


def declare(prepared: PreparedScript, writer: JobRecord, plan: planner.Plan, place: SourceLocation) -> None:
    """Have the script read a new job's sinks as it writes them. Refuse the job if another reads one as appends."""
    store = prepared.database.store
    for topic, sinks in plan.time_columns.items():
        # Or the backlog of an earlier job of the script would close the windows that this one's rows belong to.
        prepared.contexts.append(expecting_writer(store, topic, writer.name, [*chain.from_iterable(sinks)]))
    for topic, times in plan.upserted_topics.items():
        is_known, prepared.upsert_topics[topic] = topic in prepared.upsert_topics, times
        others = (job for job in prepared.jobs.values() if job.name != writer.name and job.state != "finished")
        for job in (*(job for job in others if topic in job.topics), writer):
            if not (job.plan and _reads_as_appends(planner.unpack(job.plan), topic)):
                continue
            if not is_known:
                raise PrepareAgainError  # An earlier statement may read the table as appends.
            raise SqlError(
                f"{writer.label} would update rows of the topic {topic}, which {job.label} reads as rows that only "
                "append, so it would count every version of a row. Drop that job, and create it again after this one",
                place,
            )
        prepared.defer(partial(declare_upserts, store, topic))


def _reads_as_appends(plan: planner.Plan, topic: str) -> bool:
    scans = (node for node in nodes_of(plan.outputs) if isinstance(node, Scan))
    return any(scan.deleted is None and table_options.topic_of(scan.table) == topic for scan in scans)
