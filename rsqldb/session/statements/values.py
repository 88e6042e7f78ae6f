"""INSERT ... VALUES, and an INSERT that reads only registered data frames.

A deployment is run again and again, so it skips the values that the last deployment inserted into that table. Any other
script inserts every time. Values that must not be inserted twice are a job, whose record stays when it has finished.
"""

import hashlib
from dataclasses import replace
from functools import partial

from rsqldb.catalog.frames import FRAME_OPTION
from rsqldb.common.errors import SqlText
from rsqldb.jobs.controller import JobController
from rsqldb.jobs.record import JobRecord
from rsqldb.session.changes import matching, planning
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.lexer import fingerprint
from rsqldb_engine.jobs.handle import counted

KNOWN_BY_CONTENT = ""
"""The request id of a script that release 0.1.0 left unfinished, whose values were recorded as a deployment's are."""

_OF_A_REQUEST = ":request-"


def insert(prepared: PreparedScript, plan: planner.Plan, sql: SqlText) -> None:
    script = prepared.script
    is_named = script.request_id == KNOWN_BY_CONTENT or bool(script.java and script.job_id)  # Once for each Java id.
    is_deployed = (prepared.is_deployment or is_named) and script.repeatable and not _follows_emptying(prepared, plan)
    record = replace(planning.record_of(prepared, plan, sql, _name(prepared, plan, sql, is_deployed)), reads=())
    planning.prepare_to_run(prepared, record, plan, sql.start)
    prepared.has_planned_values = True
    if is_deployed:
        for table in record.writes:
            prepared.lock("values of the table", table)
        if not is_named:
            prepared.before_commit(partial(_forget_earlier_deployments, prepared, record.writes))
    elif script.request_id is None and script.start is not False:
        prepared.defer(partial(_insert_now, prepared, record, plan))
        return
    old = prepared.jobs.get(record.name)
    if old and old.state == "finished":
        prepared.plan_job(record, "unchanged", sql)
        prepared.note(f"{sql.start}: skipped, as these values were inserted into {', '.join(old.writes)} before")
    elif old and prepared.database.jobs.has_history(old):
        planning.continue_job(prepared, old, sql)
    else:
        planning.put_job(prepared, record, None, sql)


def _follows_emptying(prepared: PreparedScript, plan: planner.Plan) -> bool:
    """Whether the script has deleted all rows of the table, and with them the last deployment's values."""
    earlier = (statement.body for statement in prepared.statements[: len(prepared.steps) - 1])
    deletes = (body for body in earlier if isinstance(body, s.ChangeRows) and not (body.assignments or body.condition))
    emptied = {body.table.text.casefold() for body in deletes}
    return all(write.table and write.table.name.casefold() in emptied for write in plan.writes)


def _insert_now(prepared: PreparedScript, record: JobRecord, plan: planner.Plan) -> None:
    rows = prepared.session.insert_values(record, plan)
    if prepared.script.interactive:
        prepared.session.listener.on_notice(f"inserted {counted(rows, 'row')} into {', '.join(record.writes)}")


def forget_request(jobs: JobController, request_id: str) -> None:
    """Once nobody will run the request again."""
    for job in jobs.records.values():
        if job.is_insert_values and job.state != "active" and f"{_OF_A_REQUEST}{_digest(request_id)}" in job.name:
            jobs.remove(job.name)


def _name(prepared: PreparedScript, plan: planner.Plan, sql: SqlText, is_deployed: bool) -> str:
    """Values are known by what they are and where they go, or else by their request."""
    sinks, request_id = [write.table for write in plan.writes if write.table], prepared.script.request_id
    if request_id is not None and not is_deployed:
        name = f"{matching.sinks_name(sinks)}{_OF_A_REQUEST}{_digest(request_id)}"
    else:
        places = [descriptor_of(table).location(table) for table in sinks]
        places += filter(None, [prepared.job_id(sql), *(table.storage for table in sinks)])
        places += [table.options[FRAME_OPTION] for table in plan.tables]
        name = f"{matching.sinks_name(sinks)}:{_digest(repr([fingerprint(sql.text), places]))}"
    taken = prepared.matched_jobs.setdefault(name, [])
    taken.append(f"{name}-{len(taken) + 1}" if taken else name)
    return taken[-1]


def _forget_earlier_deployments(prepared: PreparedScript, tables: tuple[str, ...]) -> None:
    jobs, own = prepared.database.jobs, {name for names in prepared.matched_jobs.values() for name in names}
    for job in jobs.records.values():
        is_done = job.is_insert_values and job.state == "finished" and _OF_A_REQUEST not in job.name
        if is_done and job.name not in own and not set(tables).isdisjoint(job.writes):
            jobs.remove(job.name)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
