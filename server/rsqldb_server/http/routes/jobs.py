"""The routes for jobs and their rejects."""

from typing import Annotated

import polars as pl
from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from rsqldb.session.diagnosis import Diagnosis, diagnose
from rsqldb.session.script import Script
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb_engine.runtime.rejects.ledger import newest_open
from rsqldb_engine.runtime.rejects.rejects import TIME
from rsqldb_server.clients.sessions import ClientSession
from rsqldb_server.errors import HttpError
from rsqldb_server.http import job_views, models
from rsqldb_server.http.replies.buffered_result import BufferedResult
from rsqldb_server.http.routes import messages
from rsqldb_server.http.routes.inputs import TheService
from rsqldb_server.http.routes.sql import TIMEOUT_S
from rsqldb_server.service import Service

router = APIRouter(tags=["jobs"])


@router.get("/jobs")
def list_jobs(service: TheService) -> list[models.Job]:
    lags = job_views.lags(service.database)
    return [job_views.summary(service.database, record, lags) for record in job_views.listed(service.database)]


@router.get("/jobs/{job:name}")
def inspect_job(service: TheService, job: str) -> models.JobDetail:
    """With its topology and each node's counters."""
    return job_views.detail(service.database, job_views.find(service.database, job))


@router.get("/jobs/{job:name}/diagnosis")
def diagnose_job(service: TheService, job: str) -> Diagnosis:
    """What EXPLAIN JOB says, as data. It reads a sample of the job's input."""
    return diagnose(service.database, job_views.find(service.database, job))


@router.post("/jobs/{job:name}/stop")
def stop_job(service: TheService, job: str, drain: bool = False) -> models.Job:
    """`drain` first reads all input and closes its windows."""
    job_views.find(service.database, job)
    service.execute("STOP JOB '${job}'" + " WITH DRAIN" * drain, job=job)
    return _summary(service, job)


@router.post("/jobs/{job:name}/resume")
async def resume_job(request: Request, service: TheService, job: str, skip_expired: bool = False) -> models.Job:
    job_views.find(service.database, job)
    script = Script("RESUME JOB '${job}'" + " SKIP EXPIRED" * skip_expired, "<request>", {"job": job})
    outcome, client_session = BufferedResult(service.settings), ClientSession(service.database, None, {})
    await run_in_threadpool(service.start, client_session, script, outcome.show, outcome.hear, outcome.end)
    await outcome.wait(request, TIMEOUT_S)
    return await run_in_threadpool(_summary, service, job)


@router.delete("/jobs/{job:name}", status_code=204)
def remove_job(service: TheService, job: str) -> None:
    """Forget a job and its state. What it wrote stays."""
    job_views.find(service.database, job)
    service.execute("DROP JOB '${job}'", job=job)


@router.get("/jobs/{job:name}/output", response_class=Response, responses=messages.REPLIES)
async def read_output(service: TheService, job: str, choice: messages.TheChoice) -> Response:
    """The messages of the topic that the job writes."""
    return await messages.reply_with(service, await run_in_threadpool(_output_topic, service, job), choice)


@router.get("/rejects")
def list_rejects(
    service: TheService, job: str | None = None, limit: Annotated[int, Query(ge=1, le=10_000)] = 100
) -> list[models.Reject]:
    """The latest open rejects, newest first. `SELECT * FROM sys.rejects` reaches all."""
    found = newest_open(service.database.rejects, job, limit).with_columns(time_ms=pl.col(TIME).dt.epoch("ms"))
    return [models.Reject(**fields) for fields in found.select(*models.Reject.model_fields).iter_rows(named=True)]


def _summary(service: Service, job: str) -> models.Job:
    database = service.database
    return job_views.summary(database, job_views.find(database, job), job_views.lags(database))


def _output_topic(service: Service, job: str) -> str:
    record = job_views.find(service.database, job)
    writes = planner.unpack(record.plan).writes if record.plan else ()
    topics = {topic for write in writes if write.table and (topic := table_options.topic_of(write.table))}
    if len(topics) != 1:
        raise HttpError(400, f"job {job} writes {len(topics)} topics, not one; read its tables instead")
    return topics.pop()
