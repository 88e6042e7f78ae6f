"""INSERT and EXPLAIN."""

from dataclasses import replace

from rsqldb.catalog.frames import is_frame
from rsqldb.common.errors import SqlError, SqlText
from rsqldb.common.types import STRING
from rsqldb.jobs.record import JobRecord
from rsqldb.session.changes import matching, planning, stored_results, upgrades
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.statements import values
from rsqldb.sql import planner
from rsqldb.sql.parser import statements as s


def explain(prepared: PreparedScript, statement: s.Explain) -> None:
    plan = planning.plan_of(prepared, statement.work)
    for warning in plan.warnings:
        prepared.warn(warning)
    prepared.show(
        {"plan": STRING},
        [[planner.explain(plan, prepared.settings["parallelism"] if isinstance(statement.work, s.Inserts) else 0)]],
        verbatim=True,
    )


def insert(prepared: PreparedScript, statement: s.Inserts, sql: SqlText) -> None:
    plan = planning.plan_of(prepared, statement)
    if all(map(is_frame, plan.tables)):  # Such rows are values too.
        values.insert(prepared, plan, sql)
        return
    prepared.mark_as_deployment()
    name = matching.job_name(prepared, [write.table for write in plan.writes if write.table], sql)
    run_job(prepared, plan, sql, name)


def run_job(prepared: PreparedScript, plan: planner.Plan, sql: SqlText, name: str) -> None:
    """Go on with the job of this name, change it, or create it."""
    record, old = planning.record_of(prepared, plan, sql, name), prepared.jobs.get(name)
    planning.prepare_to_run(prepared, record, plan, sql.start)
    if old and not prepared.database.jobs.has_history(old) and old.state != "active":
        old = None
    if old and planner.same_meaning(planner.unpack(old.plan), plan):
        planning.continue_job(prepared, old, sql)
        return
    stored_results.declare(prepared, record, plan, sql.start)
    if old:
        record = _changed(prepared, old, record, plan, sql)
    elif name not in prepared.database.jobs.records:
        record = prepared.database.checkpoint_storage.adopt(record, prepared.settings["pipeline.on-change"], sql.start)
        record = replace(record, staged=upgrades.keyed_sinks(plan)) if record.pending == "rebuild" else record
    planning.put_job(prepared, record, old, sql)


def _changed(prepared: PreparedScript, old: JobRecord, new: JobRecord, plan: planner.Plan, sql: SqlText) -> JobRecord:
    if old.view:
        raise SqlError(f"job {old.name} keeps a materialized view; give this one another 'pipeline.name'", sql.start)
    choice = upgrades.choose(prepared, old, plan, sql.start)
    prepared.note(f"job {old.name} has changed, and continues as '{choice}' says")
    return upgrades.upgraded(prepared, old, new, plan, choice, sql.start)
