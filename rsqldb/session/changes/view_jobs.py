"""Brings the jobs of materialized views up to date before a query reads them."""

from collections.abc import Iterable, Mapping

from rsqldb.jobs import lineage
from rsqldb.jobs.record import JobRecord
from rsqldb.session.progress import job_progress, unread
from rsqldb.session.session import Session
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.plan.properties.clock import follows_clock
from rsqldb_engine.jobs.handle import GiveUp, never
from rsqldb_engine.topology import SourceNode
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.settings import TopicConfig


def job_of(records: Mapping[str, JobRecord], view: Table) -> JobRecord | None:
    views = (job for job in records.values() if job.view and table_options.topic_of(view) in job.topics)
    return next(
        (
            job
            for job in views
            if table_options.topic_of(lineage.tables_of(job).writes[0]) == table_options.topic_of(view)
        ),
        None,
    )


def empty(store: DatabaseStore, view: Table) -> None:
    topic = str(table_options.topic_of(view))
    store.drop_topic(topic, missing_ok=True)
    store.create_topic(topic, TopicConfig(compact=bool(view.primary_key)))


def bring_up_to_date(session: Session, tables: Iterable[Table], give_up: GiveUp = never) -> bool:
    """Run the jobs of those that are views, where nothing runs them and they have input. Whether any ran."""
    views = {table.name: table for table in tables if table.view_key is not None}
    return any([_bring_up_to_date(session, view, give_up) for view in views.values()])  # noqa: C419  All must run.


def _bring_up_to_date(session: Session, view: Table, give_up: GiveUp) -> bool:
    jobs = session.database.jobs
    record = job_of(jobs.records, view)
    if record is None or record.state not in ("active", "finished") or jobs.is_running(record.name):
        return False
    plan = planner.unpack(record.plan)
    if not (
        bring_up_to_date(session, plan.tables, give_up) or follows_clock(plan.outputs) or _has_input(session, record)
    ):
        return False
    if not jobs.has_history(record):
        empty(session.database.store, view)
    session.wake_job(record, "follow" if session.mode == "follow" else "catch-up", give_up=give_up)
    return True


def _has_input(session: Session, record: JobRecord) -> bool:
    """After a kill, also steps whose output may not have been written."""
    database = session.database
    if record.state == "active" and (session.mode == "follow" or not database.jobs.report(record.name).steps):
        return True
    topology = database.jobs.topology(record)
    sources = [node.source for node in topology.nodes if isinstance(node, SourceNode)]
    _, source_offsets = job_progress(database, record, topology)
    return any(any(unread(*pair).values()) for pair in zip(sources, source_offsets, strict=True))
