"""SELECT and CANCEL QUERY.

A query takes no locks, so that no script waits for a slow reader. Instead it checks, just before it starts, that its
tables are still the ones that it was planned for, and is planned again if they are not.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from rsqldb.catalog import system
from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.catalog.tables import check_column_names
from rsqldb.common.errors import SqlError
from rsqldb.common.settings import Settings
from rsqldb.jobs.consistent_reads import ConsistentRead
from rsqldb.results.stream import NOT_IN_ORDER, ResultStream
from rsqldb.session.changes import planning, view_jobs
from rsqldb.session.database import Database
from rsqldb.session.locks import LockSet, Resource
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.query import QueryCancelledError
from rsqldb.session.reads import cached_scans, direct
from rsqldb.session.reads.cached_scans import Caches
from rsqldb.session.reads.gaps import gaps
from rsqldb.sql import planner
from rsqldb.sql.parser import statements as s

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
        read = ConsistentRead(database.jobs, () if follow else plan.tables)

        def on_started(read: ConsistentRead = read) -> None:
            release_latches()
            read.release_once_read()

        try:
            read.hold(give_up)
            caches = {} if follow or prepared.script.changelog else cached_scans.load(database, plan, settings)
            caches = {cached: cache for cached, cache in caches.items() if read.is_at_rest(cached.scan.table)}
            answer = _answer_from_cache(plan, caches, entries)
            rows = {} if answer else cached_scans.snapshots(caches)
            if read.cut is None:
                database.latches.acquire(prepared.lock_owner, latches)
            elif not database.latches.try_acquire(prepared.lock_owner, latches):
                continue  # The latch's owner may be waiting for a job that this query holds.
            if _is_current(database, entries):
                warnings, sql = [*gaps(database, plan.tables), *read.warnings], statement.query.text
                if answer is None:
                    session.run_query(
                        plan, settings, label, prepared.deliver, replan, warnings, on_started, sql, rows, read.cut
                    )
                    return
                release_latches()
                read.release()
                for text in warnings:
                    session.listener.on_warning(text)
                prepared.deliver(replace(answer, warnings=warnings))
                return
        finally:
            release_latches()
            read.release()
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


def _answer_from_cache(plan: planner.Plan, caches: Caches, entries: Mapping[str, CatalogEntry]) -> ResultStream | None:
    indexed = {index.columns[0] for entry in entries.values() for index in entry.indexes}
    frame = direct.answer(plan, caches, indexed)
    return None if frame is None else ResultStream(replace(plan.writes[0], updating=False, order=()), [frame])
