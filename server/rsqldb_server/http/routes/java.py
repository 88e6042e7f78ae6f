"""The Java RSQLDB's routes."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel

from rsqldb.catalog.catalog import kind_of
from rsqldb.session.script import Script
from rsqldb_server.errors import HttpError, java_reply
from rsqldb_server.http import job_views
from rsqldb_server.http.routes import sql
from rsqldb_server.http.routes.inputs import SQL_BODY, Sql, TheCaller, TheService
from rsqldb_server.http.routes.jobs import resume_job, stop_job
from rsqldb_server.job_ids import JobIdEntry
from rsqldb_server.service import Service

router = APIRouter(tags=["java"])

JobId = Annotated[str, Query(alias="jobId")]


class Reply(BaseModel):
    code: int
    status: str
    message: str
    data: Any
    success: bool


@router.post("/submit", openapi_extra=SQL_BODY)
async def submit(
    request: Request,
    service: TheService,
    caller: TheCaller,
    text: Sql,
    job_id: JobId = "",
    start_job: Annotated[bool, Query(alias="startJob")] = True,
) -> Reply:
    """Gives an id for each statement. A SELECT is a job that fills the topic `ID_output`."""
    if not text.strip():
        raise HttpError(400, "the body holds no SQL")
    script = Script(text, follow="none", job_id=job_id or None, start=start_job, java=True)
    sent = sql.SqlRequest(service, caller, service.sessions.find(caller, None), script)
    outcome, accepted = await sql.start(sent, script)
    await outcome.wait(request, sql.TIMEOUT_S)
    records = service.database.jobs.records
    for job in accepted.prepared.planned:
        if (record := records.get(job.name)) and record.state in ("failed", "paused") and start_job:
            raise HttpError(400, f"the script is stored, but {record.label} has {record.state}: {record.error}")
    return _success(list(accepted.entries))


@router.post("/queryAll")
def query_all(service: TheService) -> Reply:
    return _success([_described(service, name, entry) for name, entry in _entries(service).items()])


@router.post("/queryById")
def query_by_id(service: TheService, job_id: JobId = "") -> Reply:
    return _success(_described(service, job_id, _entry(service, job_id)))


@router.post("/terminate")
def terminate(service: TheService, job_id: JobId = "") -> Reply:
    entry = _entry(service, job_id)
    if _status(service, entry) != "RUNNING":
        raise HttpError(400, f"jobId=[{job_id}] is terminated already")
    if entry.job and _is_job(service, entry):
        stop_job(service, entry.job)
    else:
        service.scripts.submitted.write({job_id: replace(entry, stopped=True)})
    return _success(job_id)


@router.post("/restart")
async def restart(request: Request, service: TheService, job_id: JobId = "") -> Reply:
    entry = _entry(service, job_id)
    if _status(service, entry) == "RUNNING":
        raise HttpError(400, f"jobId=[{job_id}] is running already")
    if entry.job and _is_job(service, entry):
        await resume_job(request, service, entry.job)
    if job_id in service.scripts.submitted.records:
        service.scripts.submitted.write({job_id: replace(entry, stopped=False)})
    return _success(job_id)


@router.post("/remove")
def remove(service: TheService, job_id: JobId = "") -> Reply:
    """Removing the id of a CREATE drops its table or view, and no message."""
    entry = _entry(service, job_id)
    if _status(service, entry) == "RUNNING":
        raise HttpError(400, f"jobId=[{job_id}] is running, terminate it first")
    if entry.job:
        service.execute("DROP JOB IF EXISTS '${job}'", job=entry.job)
    others = {(other.relation or "").casefold() for name, other in _entries(service).items() if name != job_id}
    key = (entry.relation or "").casefold()
    if key not in others and (defined := service.database.catalog.records.get(key)):
        service.execute(f"DROP {kind_of(defined.relation)} `${{name}}`", name=defined.relation.name)
    service.scripts.submitted.write({job_id: None})
    return _success(job_id)


def _success(data: object) -> Reply:
    return Reply(**java_reply(200, data))


def _entries(service: Service) -> dict[str, JobIdEntry]:
    """The entries by id. A job that was not submitted by these routes is listed under its name."""
    entries = dict(service.scripts.submitted.records)
    known = {entry.job for entry in entries.values()}
    jobs = job_views.listed(service.database)
    return {job.name: JobIdEntry(job.sql, job.name) for job in jobs if job.name not in known} | entries


def _entry(service: Service, job_id: str) -> JobIdEntry:
    if not job_id.strip():
        raise HttpError(400, "jobId is indispensable.")
    if (entry := _entries(service).get(job_id)) is None:
        raise HttpError(400, f"there is no job with jobId=[{job_id}]")
    return entry


def _is_job(service: Service, entry: JobIdEntry) -> bool:
    """Whether it is a job. An INSERT of values that has finished is not."""
    record = service.database.jobs.records.get(entry.job or "")
    return not (record and record.is_insert_values and record.state == "finished")


def _status(service: Service, entry: JobIdEntry) -> str:
    if not entry.job or not _is_job(service, entry):
        return "STOPPED" if entry.stopped else "RUNNING"
    if record := service.database.jobs.records.get(entry.job):
        return "RUNNING" if record.state == "active" else "STOPPED"
    return "RUNNING" if service.scripts.will_start(entry.job) else "REMOVED"


def _described(service: Service, job_id: str, entry: JobIdEntry) -> dict[str, str]:
    return {"jobId": job_id, "sql": entry.sql, "status": _status(service, entry)}
