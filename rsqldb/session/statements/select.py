"""SELECT and CANCEL QUERY.

A query takes no locks, so that no script waits for a slow reader. Instead it checks, just before it starts, that its
tables are still the ones that it was planned for, and is planned again if they are not.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from rsqldb.catalog import system
from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.catalog.describing import quoted_text
from rsqldb.catalog.tables import check_column_names
from rsqldb.common.errors import SqlError
from rsqldb.common.settings import Settings
from rsqldb.jobs import lineage
from rsqldb.jobs.record import JobRecord
from rsqldb.results.stream import NOT_IN_ORDER
from rsqldb.session.changes import planning, view_jobs
from rsqldb.session.database import Database
from rsqldb.session.locks import LockSet, Resource
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.progress import rejected_rows
from rsqldb.session.query import QueryCancelledError
from rsqldb.sql import planner
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.parser import statements as s
from rsqldb_engine.jobs.handle import counted
from rsqldb_storage.errors import Error

_LISTING_TIMEOUT_S = 1.0
"""Tables such as sys.jobs tell of all jobs. They wait a moment for them, and show a slow one as it stands."""


def prepare(prepared: PreparedScript, statement: s.Select) -> None:
    plan, entries = _plan(prepared, statement)
    follow = prepared.script.follows(statement)
    planning.warn_of_plan(prepared, plan, follow)
    if follow and plan.writes[0].order:
        prepared.warn(NOT_IN_ORDER)
    prepared.wait_after(partial(_run, prepared, statement, prepared.settings, plan, entries))


def cancel(prepared: PreparedScript, statement: s.CancelQuery) -> None:
    found = [query for query in prepared.database.queries.of() if query.id == statement.id.text]
    if not found:
        raise SqlError(f"no query {statement.id.text} is running; SHOW QUERIES lists them", statement.id.start)
    prepared.wait_after(partial(found[0].cancel, QueryCancelledError("by CANCEL QUERY")))


def _plan(prepared: PreparedScript, statement: s.Select) -> tuple[planner.Plan, Mapping[str, CatalogEntry]]:
    """With the lasting entries of the catalog that the plan rests on."""
    plan, catalog = planning.plan_of(prepared, statement), prepared.catalog
    check_column_names(plan.writes[0].columns, statement.query.start)
    keys = {name.casefold() for name in plan.relations} - catalog.temporary.keys()
    return plan, {key: catalog.lasting[key] for key in keys if key in catalog.lasting}


def _run(
    prepared: PreparedScript,
    statement: s.Select,
    settings: Settings,
    plan: planner.Plan,
    entries: Mapping[str, CatalogEntry],
) -> None:
    session, database, place = prepared.session, prepared.database, statement.query.start
    label, follow = f"the query at {place.file}:{place.line_and_column()[0]}", prepared.script.follows(statement)
    release_latches = partial(database.latches.release, prepared.lock_owner)

    replan = partial(_planned_again, prepared, statement, settings) if follow else None

    def give_up() -> bool:
        return prepared.abandoned or session.is_closed

    while True:
        latches = LockSet(shared={Resource("table", key) for key in entries})
        database.latches.acquire(prepared.lock_owner, latches)  # A view that is being created has its job after this.
        release_latches()
        view_jobs.bring_up_to_date(session, plan.tables, give_up)
        database.jobs.catch_up(plan.tables, give_up)
        if any(table.name in system.TABLES for table in plan.tables):
            database.jobs.catch_up_all(_LISTING_TIMEOUT_S)
        if give_up():
            raise QueryCancelledError
        planning.tell_of_missing_topics(session, plan.tables)
        database.latches.acquire(prepared.lock_owner, latches)
        try:
            if _is_current(database, entries):
                warnings = list(_gaps(database, plan.tables))
                session.run_query(
                    plan, settings, label, prepared.deliver, replan, warnings, release_latches, statement.query.text
                )
                return
        finally:
            release_latches()
        plan, entries = _plan_now(prepared, statement, settings)


@contextmanager
def _planned_again(prepared: PreparedScript, statement: s.Select, settings: Settings) -> Iterator[planner.Plan]:
    """For a subscription whose view has been replaced."""
    database, owner = prepared.database, object()
    while True:
        plan, entries = _plan_now(prepared, statement, settings)
        database.latches.acquire(owner, LockSet(shared={Resource("table", key) for key in entries}))
        try:
            if _is_current(database, entries):
                yield plan
                return
        finally:
            database.latches.release(owner)


def _plan_now(
    prepared: PreparedScript, statement: s.Select, settings: Settings
) -> tuple[planner.Plan, Mapping[str, CatalogEntry]]:
    current = PreparedScript(prepared.session, prepared.script.with_statements(()))
    current.settings = settings
    return _plan(current, statement)


def _is_current(database: Database, entries: Mapping[str, CatalogEntry]) -> bool:
    return all(database.catalog.records.get(key) is entry for key, entry in entries.items())


def _gaps(database: Database, tables: Sequence[Table]) -> Iterator[str]:
    """What the tables lack, on account of the jobs that fill them."""
    records = database.jobs.records
    stored = [table for table in tables if descriptor_of(table).writable]
    for view in {table.name: table for table in tables if table.view_key is not None}.values():
        if not view_jobs.job_of(records, view):
            yield f"the view {view.name} may be out of date, as its job is gone; CREATE it again"
    for job in lineage.upstream((job for job in records.values() if not job.is_insert_values), stored):
        yield from _gaps_of(database, job)


def _gaps_of(database: Database, job: JobRecord) -> Iterator[str]:
    status, name = database.jobs.status(job), quoted_text(job.name)
    if job.view and status in ("stopped", "failed", "paused", "retrying"):
        yield f"the view {job.writes[0]} may be out of date, as its job is {status}; see EXPLAIN JOB {name}"
    elif status in ("failed", "paused", "retrying") or (job.owns_sink and (status == "stopped" or job.pending)):
        yield f"{', '.join(job.writes)} may be out of date, as {job.label} is {status}; see EXPLAIN JOB {name}"
    with suppress(Error):  # The job's broker is down, or its plan cannot be built.
        if rejected := rejected_rows(database, job):
            yield (
                f"{', '.join(job.writes)} lacks {counted(rejected, 'row')} that {job.label} rejected; "
                f"see SELECT * FROM sys.rejects WHERE job = {name}"
            )
