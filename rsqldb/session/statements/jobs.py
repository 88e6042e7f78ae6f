"""ALTER, STOP, RESUME, DROP, REWIND and EXPLAIN JOB, and REPLAY REJECTS."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from rsqldb.catalog.describing import quoted_text
from rsqldb.common import option_types as q
from rsqldb.common.errors import SqlError, near_miss
from rsqldb.common.settings import Settings
from rsqldb.common.types import STRING
from rsqldb.jobs.handle import counted
from rsqldb.jobs.parallelism import SCALING_SETTINGS, check_scaling
from rsqldb.jobs.record import JobRecord
from rsqldb.results.stream import ResultStream
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.session import Session
from rsqldb.session.statements.dml import in_background
from rsqldb.sql.parser import statements as s

_EXPLAIN_TIMEOUT_S = 1.0
"""A job with a long backlog is explained as it stands."""


def prepare(prepared: PreparedScript, command: s.JobCommand) -> None:
    record = _find(prepared, command)
    if record is None:
        return
    name, session, jobs = record.name, prepared.session, prepared.database.jobs
    if isinstance(command, s.ExplainJob):
        prepared.defer(partial(_explain, prepared, name))
    elif record.view and isinstance(command, s.DropJob | s.RewindJob):
        reason = f"job {name} keeps a materialized view; DROP MATERIALIZED VIEW removes both"
        raise SqlError(reason, command.name.start)
    elif isinstance(command, s.DropJob):
        del prepared.jobs[name]
        prepared.defer(partial(jobs.remove, name))
        prepared.note(f"job {name} is removed, with its state; what it wrote stays")
    elif not (jobs.has_history(record) and record.plan):
        raise SqlError(f"job {name} has ended, and kept no state to go on from", command.name.start)
    elif isinstance(command, s.AlterJob):
        prepared.jobs[name] = altered = _altered(prepared, record, command)
        prepared.defer(partial(_alter, session, name, altered.settings))
    elif isinstance(command, s.StopJob):
        prepared.jobs[name] = record if record.state == "finished" else replace(record, state="stopped")
        prepared.defer(partial(_stop, session, name, command.drain))
    elif isinstance(command, s.ResumeJob):
        check_scaling(prepared.settings, command.name.start, trusted=session.trusted)
        prepared.jobs[name] = replace(record, state="finished" if record.bounded else "active")
        background = in_background(prepared, record, command.name.start)
        prepared.defer(partial(_resume, session, name, command.skip_expired, background))
    elif isinstance(command, s.ReplayRejects):
        if record.state == "stopped":
            raise SqlError(f"job {name} is stopped; RESUME JOB {quoted_text(name)} first", command.name.start)
        prepared.defer(partial(_replay_rejects, session, name))
    else:
        read_time = partial(q.instant_us, zone=prepared.settings["table.local-time-zone"])
        offset = None if command.time else 0
        time_us = q.read("TIMESTAMP", command.time.text, read_time, command.time.start) if command.time else None
        offset = (
            q.read("OFFSET", command.offset.text, q.whole_number, command.offset.start) if command.offset else offset
        )
        prepared.defer(partial(_rewind, prepared, name, time_us, offset, command.confirmed))


def _find(prepared: PreparedScript, command: s.JobCommand) -> JobRecord | None:
    name = command.name.text
    alike = (job for job in prepared.jobs.values() if job.name.casefold() == name.casefold())
    record = prepared.jobs.get(name) or next(alike, None)
    if record or (isinstance(command, s.DropJob) and command.if_present):
        return record
    advice = near_miss(name, [job.name for job in prepared.jobs.values() if not job.is_insert_values])
    raise SqlError(f"there is no job {name}{advice or '; SHOW JOBS lists them'}", command.name.start)


def _explain(prepared: PreparedScript, name: str) -> None:
    from rsqldb.jobs.diagnosis import diagnose  # Few scripts need it, and all would wait for it to load.
    from rsqldb.jobs.workers import describe_workers

    database = prepared.database
    if run := database.jobs.running().get(name):
        run.job.catch_up(_EXPLAIN_TIMEOUT_S)
    if not (record := database.jobs.records.get(name)):
        raise SqlError(f"there is no job {name}; SHOW JOBS lists them")
    text, report = diagnose(database, record).text(), database.jobs.report(name)
    if report.workers and name in database.jobs.running():
        text += f"\n\n{describe_workers(report)}"
    prepared.request.show(ResultStream.of({"diagnosis": STRING}, [[text]], verbatim=True))


def _altered(prepared: PreparedScript, record: JobRecord, command: s.AlterJob) -> JobRecord:
    given = Settings()
    for key, value in command.settings:
        if key.text.strip().lower() not in SCALING_SETTINGS:
            names = ", ".join(f"'{name}'" for name in SCALING_SETTINGS)
            raise SqlError(f"ALTER JOB sets {names}; for '{key.text}', STOP JOB, SET it and RESUME JOB", key.start)
        given = given.changed(key.text.strip().lower(), value.text, value.start)
    settings = {**prepared.settings.only("ray.address"), **record.settings, **given.given}
    # An address that the job has already was given by somebody who may.
    is_known = settings.get("ray.address") == record.settings.get("ray.address")
    trusted = prepared.session.trusted or (is_known and "ray.address" in settings)
    check_scaling(Settings(settings), command.name.start, trusted=trusted)
    return replace(record, settings=settings)


def _alter(session: Session, name: str, settings: Mapping[str, str]) -> None:
    jobs = session.database.jobs
    jobs.rescale(name, settings)
    workers = Settings(settings)["parallelism"]
    where = f"on {counted(workers, 'worker')}" if workers else "in this process"
    is_running = jobs.status(jobs.records[name]) == "running"
    session.listener.on_notice(f"job {name} {'runs' if is_running else 'will run'} {where}")


def _replay_rejects(session: Session, name: str) -> None:
    jobs = session.database.jobs
    run = jobs.running().get(name)
    if run:
        run.catch_up()
    jobs.cancel(name)
    record = replace(jobs.records[name], replay_until=session.database.rejects.next_offset)
    session.run_job(record, "follow" if run else None)
    redone = jobs.report(name).redone
    session.listener.on_notice(f"job {name} was given {counted(redone, 'rejected message')} again")


def _stop(session: Session, name: str, drain: bool) -> None:
    jobs = session.database.jobs
    if drain:
        jobs.cancel(name)
        session.run_job(jobs.records[name], "drain")
    jobs.stop(name)
    session.listener.on_notice(f"job {name} is stopped until RESUME JOB {quoted_text(name)}")


def _resume(session: Session, name: str, skip_expired: bool, background: bool) -> None:
    jobs = session.database.jobs
    record = replace(jobs.records[name], settings={**jobs.records[name].settings, **session.settings.for_a_job()})
    if skip_expired:
        jobs.cancel(name)
        try:
            session.run_job(replace(record, settings={**record.settings, "on-expired": "skip"}), "catch-up")
        finally:  # Only this gap was agreed to, and not those to come.
            jobs.store(replace(jobs.records[name], settings=record.settings))
    if not skip_expired or session.mode != "catch-up":
        session.run_job(replace(jobs.records[name], settings=record.settings), background=background)


def _rewind(prepared: PreparedScript, name: str, time_us: int | None, offset: int | None, confirmed: bool) -> None:
    session, jobs = prepared.session, prepared.database.jobs
    was_running = name in jobs.running()
    try:
        lines = jobs.rewind(name, time_us=time_us, offset=offset, confirmed=confirmed)
        prepared.request.show(ResultStream.of({"rewind": STRING}, [["\n".join(lines)]], verbatim=True))
        session.listener.on_notice(
            f"job {name} is rewound" if confirmed else "nothing has changed yet: CONFIRM to rewind"
        )
    finally:
        if was_running:
            session.run_job(jobs.records[name], "follow")
