"""What a new job means for the readers of its sinks: they wait for its watermark, and read its upserts as such."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.jobs.record import JobRecord
from rsqldb.session.prepared_script import PrepareAgainError, PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.plan.graph import nodes_of
from rsqldb.sql.plan.nodes import Node, Scan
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
            if not (job.plan and _reads_as_appends(nodes_of(planner.unpack(job.plan).outputs), topic)):
                continue
            if not is_known:
                raise PrepareAgainError  # An earlier statement may read the table as appends.
            raise SqlError(
                f"{writer.label} would update rows of the topic {topic}, which {job.label} reads as rows that only "
                "append, so it would count every version of a row. Drop that job, and create it again after this one",
                place,
            )
        for query in prepared.database.queries.of():
            # The queries of a view or a CREATE TABLE AS are told of its new rows when it is replaced.
            scans = [scan for scan in query.scans if not scan.table.storage]
            if query.stream.endless and _reads_as_appends(scans, topic):
                raise SqlError(
                    f"{writer.label} would update rows of the topic {topic}, which the subscription {query.id} reads "
                    "as rows that only append, so it would count every version of a row. "
                    f"End it with CANCEL QUERY {query.id}, and start it again after this job",
                    place,
                )
        prepared.defer(partial(declare_upserts, store, topic))


def _reads_as_appends(nodes: Iterable[Node], topic: str) -> bool:
    scans = (node for node in nodes if isinstance(node, Scan))
    return any(scan.deleted is None and table_options.topic_of(scan.table) == topic for scan in scans)
