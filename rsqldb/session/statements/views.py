"""CREATE and DROP MATERIALIZED VIEW. Such a view is a table that only its job writes, in a topic of the database's."""

from functools import partial

from rsqldb.catalog import tables
from rsqldb.catalog.catalog import CatalogEntry, same_definition
from rsqldb.common.errors import SqlError, SqlText
from rsqldb.session.database import Database
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.statements import ddl, dml, view_jobs
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.lexer import fingerprint


def create(prepared: PreparedScript, statement: s.CreateMaterializedView, sql: SqlText) -> None:
    creation, select = statement.creation, statement.select
    name, key = creation.name, creation.name.text.casefold()
    ddl.check_creation(creation)
    if creation.temporary:
        raise SqlError("a materialized view has a job, so it cannot be temporary", name.start)
    if key in prepared.catalog.temporary:
        raise SqlError(f"there is a temporary table or view {name.text} already", name.start)
    shape = planner.shape_of(
        select.query, prepared.catalog, prepared.plan_settings, emit_changes=select.emit_changes, use="view"
    )
    ddl.check_view(creation, statement.columns, shape)
    table = tables.materialized(statement, shape)
    query = SqlText.of(select.query.text + "\nEMIT CHANGES" * select.emit_changes, f"view {name.text}")
    old = prepared.catalog.lasting.get(key)
    is_same = bool(old and _is_same(old, table, query))
    if old and not is_same and not ddl.may_replace(prepared, creation, old.relation, table):
        return
    if not is_same:
        ddl.define(prepared, {key: CatalogEntry(table, ddl.folded(shape), query=query)}, temporary=False)
    columns = tuple(SqlText(column.name, name.start) for column in table.columns)
    fill = s.InsertInto(name, (), columns, (None,) * len(columns), select)
    dml.insert(prepared, s.Inserts((fill,)), sql, renew_view=partial(_renew, prepared, creation, table, is_same))


def drop(prepared: PreparedScript, statement: s.DropRelation) -> None:
    view = prepared.catalog.find(statement.name.text)
    if isinstance(view, Table) and view.view_key is not None:
        _drop_job_and_rows(prepared, view, statement.name)
    ddl.drop(prepared, statement)


def _drop_job_and_rows(prepared: PreparedScript, view: Table, name: SqlText) -> None:
    prepared.lock("table", view.name)
    prepared.lock("job", view.name)
    if job := view_jobs.job_of(prepared.jobs, view):
        del prepared.jobs[job.name]
    prepared.refuse_if_needed(view.name, lambda other: table_options.topic_of(view) in other.topics, name.start)
    prepared.defer(partial(_drop_rows, prepared.database, view))


def _is_same(old: CatalogEntry, table: Table, query: SqlText) -> bool:
    return bool(
        old.query and fingerprint(old.query.text) == fingerprint(query.text) and same_definition(old.relation, table)
    )


def _renew(prepared: PreparedScript, creation: s.Creation, view: Table, is_same: bool) -> None:
    """A view must equal its query, so a job that is new or has changed always starts from an empty topic."""
    job, place = view_jobs.job_of(prepared.jobs, view), creation.name.start
    if view.name in prepared.jobs and not job:
        raise SqlError(f"a materialized view names its job, and there is a job {view.name} already", place)
    is_allowed = creation.replace or prepared.settings["pipeline.on-change"] != "refuse"
    if job and is_same and not is_allowed and prepared.database.jobs.has_history(job):
        reason = f"the view {view.name} was made of other tables, views or settings; CREATE OR REPLACE computes it anew"
        raise SqlError(reason, place)
    _drop_job_and_rows(prepared, view, creation.name)
    prepared.defer(partial(view_jobs.empty, prepared.database.store, view))


def _drop_rows(database: Database, view: Table) -> None:
    if job := view_jobs.job_of(database.jobs.records, view):
        database.jobs.remove(job.name)
    topic = str(table_options.topic_of(view))
    database.queries.evict(topic, f"the view {view.name} was dropped or replaced")
    database.store.drop_topic(topic, missing_ok=True)
