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


def create(rehearsal: PreparedScript, statement: s.CreateMaterializedView, sql: SqlText) -> None:
    creation, select = statement.creation, statement.select
    name, key = creation.name, creation.name.text.casefold()
    ddl.check_creation(creation)
    if creation.temporary:
        raise SqlError("a materialized view has a job, so it cannot be temporary", name.start)
    if key in rehearsal.catalog.temporary:
        raise SqlError(f"there is a temporary table or view {name.text} already", name.start)
    shape = planner.shape_of(select.query, rehearsal.catalog, rehearsal.plan_settings, emit_changes=select.emit_changes)
    ddl.check_view(creation, statement.columns, shape)
    table = tables.materialized(statement, shape)
    query = SqlText.of(select.query.text + "\nEMIT CHANGES" * select.emit_changes, f"view {name.text}")
    old = rehearsal.catalog.lasting.get(key)
    is_same = bool(old and _is_same(old, table, query))
    if old and not is_same and not ddl.may_replace(rehearsal, creation, old.relation, table):
        return
    if not is_same:
        ddl.define(rehearsal, {key: CatalogEntry(table, ddl.folded(shape), query=query)}, temporary=False)
    columns = tuple(SqlText(column.name, name.start) for column in table.columns)
    fill = s.InsertInto(name, (), columns, (None,) * len(columns), select)
    dml.insert(rehearsal, s.Inserts((fill,)), sql, renew_view=partial(_renew, rehearsal, creation, table, is_same))


def drop(rehearsal: PreparedScript, statement: s.DropRelation) -> None:
    view = rehearsal.catalog.find(statement.name.text)
    if isinstance(view, Table) and view.view_key is not None:
        _drop_job_and_rows(rehearsal, view, statement.name)
    ddl.drop(rehearsal, statement)


def _drop_job_and_rows(rehearsal: PreparedScript, view: Table, name: SqlText) -> None:
    if job := view_jobs.job_of(rehearsal.jobs, view):
        del rehearsal.jobs[job.name]
    rehearsal.refuse_if_needed(view.name, lambda other: table_options.topic_of(view) in other.topics, name.start)
    rehearsal.later(partial(_drop_rows, rehearsal.database, view))


def _is_same(old: CatalogEntry, table: Table, query: SqlText) -> bool:
    return bool(
        old.query and fingerprint(old.query.text) == fingerprint(query.text) and same_definition(old.relation, table)
    )


def _renew(rehearsal: PreparedScript, creation: s.Creation, view: Table, is_same: bool) -> None:
    """A view must equal its query, so a job that is new or has changed always starts from an empty topic."""
    job, place = view_jobs.job_of(rehearsal.jobs, view), creation.name.start
    if view.name in rehearsal.jobs and not job:
        raise SqlError(f"a materialized view names its job, and there is a job {view.name} already", place)
    is_allowed = creation.replace or rehearsal.settings["pipeline.on-change"] != "refuse"
    if job and is_same and not is_allowed and rehearsal.database.jobs.has_history(job):
        reason = f"the view {view.name} was made of other tables, views or settings; CREATE OR REPLACE computes it anew"
        raise SqlError(reason, place)
    _drop_job_and_rows(rehearsal, view, creation.name)
    rehearsal.later(partial(view_jobs.empty, rehearsal.database.store, view))


def _drop_rows(database: Database, view: Table) -> None:
    if job := view_jobs.job_of(database.jobs.records, view):
        database.jobs.remove(job.name)
    database.store.drop_topic(str(table_options.topic_of(view)), missing_ok=True)
