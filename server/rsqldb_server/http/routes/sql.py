"""The routes for scripts, queries, their streams and sessions."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal

import polars as pl
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from pydantic import TypeAdapter
from starlette.concurrency import run_in_threadpool

from rsqldb.catalog import frames
from rsqldb.common.errors import SqlError
from rsqldb.results.stream import NOT_IN_ORDER, ResultStream
from rsqldb.session.executor import prepare
from rsqldb.session.script import GIVES_ROWS, Follow, Script
from rsqldb.sql.parser import statements as s
from rsqldb_server.clients import events
from rsqldb_server.clients.event_streams import EventStream
from rsqldb_server.clients.middleware import Principal
from rsqldb_server.clients.sessions import ClientSession
from rsqldb_server.errors import HttpError, described
from rsqldb_server.http import models, submissions
from rsqldb_server.http.replies.buffered_result import MEDIA_TYPES, BufferedResult
from rsqldb_server.http.requests.parameters import with_parameters
from rsqldb_server.http.routes.inputs import SQL_BODY, Payload, Settings, Sql, TheCaller, TheService, pairs, replies_as
from rsqldb_server.idempotency import request_id_of
from rsqldb_server.replication.routing import steer_script
from rsqldb_server.scripts import AcceptedScript, dry_run, is_reading
from rsqldb_server.service import Service, log_error

router = APIRouter(tags=["sql"])

TIMEOUT_S = 5.0
WARNING_HEADER = "RSQLDB-Warning"
_MAX_WARNING_HEADERS = 6
_MAX_HEADER_CHARACTERS = 500
"""Together they stay under the 4 KiB of headers that a proxy takes by default."""
_PARTS = TypeAdapter(dict[str, str])
_STREAMED = replies_as(events.JSON_LINES, events.SERVER_SENT_EVENTS, events.SPELLINGS["frames"].media_type)


@dataclass(frozen=True)
class SqlRequest:
    service: Service
    caller: Principal
    client_session: ClientSession
    script: Script

    def check_rights(self, job_id: str | None) -> None:
        if job_id or self.script.prune or not all(map(is_reading, self.script.statements)):
            self.caller.require_write()


def _sent(
    request: Request,
    service: TheService,
    caller: TheCaller,
    sql: Sql,
    session: str | None = None,
    var: Annotated[list[str] | None, Query(description="NAME=VALUE, for ${NAME}.")] = None,
    settings: Settings = None,
    file: Annotated[str, Query(description="The script's name in messages.", max_length=4096)] = "<sql>",
    repeatable: Annotated[
        bool, Query(description="Have a deployment skip the values that the last one inserted.")
    ] = True,
    folder: Annotated[bool, Query(description="The body is a JSON object of file names and their SQL.")] = False,
    deployment: Annotated[
        str | None, Query(description="Remember what it creates under this name.", max_length=4096)
    ] = None,
    prune: Annotated[bool, Query(description="Drop what only earlier scripts of the deployment created.")] = False,
    idempotency_key: Annotated[str | None, Header(description="Makes a retry of the script harmless.")] = None,
) -> SqlRequest:
    if prune and not deployment:
        raise HttpError(400, "`prune` needs the name of a `deployment`")
    script = Script(
        sql, file, pairs(var, "var"), "none", repeatable=repeatable, deployment=deployment or None, prune=prune
    )
    if idempotency_key:
        script = replace(script, request_id=request_id_of(caller.user, idempotency_key))
    if folder:
        script = replace(script, text="", parts=_parts(sql))
    elif sql.lstrip().startswith("{"):
        script = with_parameters(script)
    client_session = service.sessions.find(caller, session, pairs(settings, "set"))
    if not prune and all(map(is_reading, script.statements)):  # It deploys nothing, and its sender may only read.
        script = replace(script, deployment=None).with_statements(script.statements)
    steer_script(service, client_session, script, request)
    return SqlRequest(service, caller, client_session, script)


TheScript = Annotated[SqlRequest, Depends(_sent)]
JobId = Annotated[str | None, Query(description="Names the jobs: J for one statement, J@0, J@1, ... for several.")]


@router.post(
    "/scripts", openapi_extra=SQL_BODY, response_model=models.Submission, responses={202: {"model": models.Submission}}
)
async def submit(
    request: Request, sent: TheScript, job_id: JobId = None, wait: bool = False, dry_run: bool = False
) -> Response:
    """Check a script whole, then run it. Without `wait`, one that takes long and gives no rows goes on alone."""
    if dry_run:
        return Response(
            (await run_in_threadpool(validate, sent, job_id)).model_dump_json(), media_type="application/json"
        )
    outcome, accepted = await start(sent, replace(sent.script, job_id=job_id))
    done = await outcome.wait(request, None if wait or _gives_rows(sent.script) else TIMEOUT_S)
    if wait and done:
        await run_in_threadpool(submissions.catch_up, accepted.prepared)
    submission = await run_in_threadpool(submissions.of_run, sent.service, accepted.prepared, done)
    told = submission.model_dump(exclude={"results": True, "jobs": {"__all__": {"to_read", "to_rewrite"}}})
    told |= {"notes": outcome.said["note"], "warnings": outcome.said["warning"]}
    before = b'%b,"results":[' % json.dumps(told).encode()[:-1]
    return outcome.reply(before, b"}]}" if outcome.result_count else b"]}", 200 if done else 202)


@router.post("/validate", openapi_extra=SQL_BODY)
def validate(sent: TheScript, job_id: JobId = None) -> models.Submission:
    """Check a script, and say what it would change. Nothing is run."""
    sent.check_rights(job_id)
    accepted, refusal = dry_run(sent.service.scripts, sent.client_session.session, replace(sent.script, job_id=job_id))
    return submissions.of_dry_run(sent.service, accepted.prepared, refusal)


@router.post("/explain", openapi_extra=SQL_BODY)
def explain(sent: TheScript) -> models.Plan:
    """The plans of a script's queries and INSERTs. Nothing is run."""
    sent.check_rights(None)
    statements = [
        replace(each, body=s.Explain(each.body)) if isinstance(each.body, s.Select | s.Inserts) else each
        for each in sent.script.statements
    ]
    prepared = prepare(sent.client_session.session, sent.script.with_statements(statements))
    plans = [result_stream for result_stream in prepared.shown if list(result_stream.shape.columns) == ["plan"]]
    if not plans:
        raise SqlError("the script has no SELECT or INSERT to explain")
    text = "\n\n".join(frame.item() for result_stream in plans for frame in result_stream.result())
    return models.Plan(plan=text, warnings=prepared.warnings)


@router.post("/query", openapi_extra=SQL_BODY, response_model=models.Rows, responses=replies_as(*MEDIA_TYPES.values()))
async def query(
    request: Request, sent: TheScript, format: Literal["json", "jsonl", "csv", "arrow"] = "json"
) -> Response:
    """The rows of a script's last result, for the data so far.

    What it lacks is told in `warnings` or, in formats other than JSON, in `RSQLDB-Warning` headers.
    """
    if not await run_in_threadpool(_gives_rows, sent.script):
        raise SqlError("a query needs a statement that gives rows; /api/v1/scripts takes any")
    outcome, _ = await start(sent, sent.script, BufferedResult(sent.service.settings, format, keeps_all=False))
    if not await outcome.wait(request):
        raise HttpError(400, "the client has left")
    warnings = outcome.said["warning"]
    if format == "json":
        return outcome.reply(after=b',"warnings":%b}' % json.dumps(warnings).encode() if warnings else b"}")
    reply = outcome.reply()
    for text in warnings[-_MAX_WARNING_HEADERS:]:
        reply.headers.append(WARNING_HEADER, _header_value(text))
    return reply


@router.post("/streams", openapi_extra=SQL_BODY, response_class=Response, responses=_STREAMED)
async def open_stream(
    sent: TheScript,
    follow: Annotated[Follow, Query(description="Which queries go on: those with EMIT CHANGES, all or none.")] = "emit",
    changelog: bool = False,
    resumable: bool = False,
    interactive: Annotated[bool, Query(description="For an editor: resumable, in short replies.")] = False,
    job_id: JobId = None,
    format: Annotated[Literal["jsonl", "sse", "frames"], Query(description="`frames` is our own client's.")] = "jsonl",
) -> Response:
    """Run a script, and tell its notes and rows as events."""
    if resumable or interactive:
        sent.service.streams.check_room()
    encoder = events.SPELLINGS[format]
    if interactive and format != "frames":
        encoder = replace(encoder, result=events.interactive_result)
    stream = EventStream(sent.caller.user, encoder, resumable or interactive, interactive)
    sent = replace(sent, script=replace(sent.script, follow=follow, changelog=changelog, interactive=interactive))
    await run_in_threadpool(_start_stream, sent, stream, job_id)
    return sent.service.streams.reply(stream)


@router.get("/streams/{stream}", response_class=Response, responses=_STREAMED)
async def resume_stream(
    service: TheService,
    caller: TheCaller,
    stream: str,
    after: Annotated[int, Query(description="The last event that was received.")] = 0,
    last_event_id: Annotated[int | None, Header()] = None,
) -> Response:
    """Go on with a resumable stream."""
    found = service.streams.find(caller, stream)
    return service.streams.reply(found, after if last_event_id is None else last_event_id)


@router.delete("/streams/{stream}", status_code=204)
async def close_stream(service: TheService, caller: TheCaller, stream: str) -> None:
    """End a stream's query."""
    service.streams.close(service.streams.find(caller, stream))


@router.post("/sessions", status_code=201)
def open_session(service: TheService, caller: TheCaller, settings: Settings = None) -> models.Opened:
    """A session keeps settings and temporary tables from one script to the next."""
    return models.Opened(session=service.sessions.open(caller, pairs(settings, "set")))


@router.delete("/sessions/{session}", status_code=204)
def close_session(service: TheService, caller: TheCaller, session: str) -> None:
    service.sessions.close(caller, session)


@router.put("/sessions/{session}/tables/{table:name}", status_code=204)
def register_table(service: TheService, caller: TheCaller, session: str, table: str, rows: Payload) -> None:
    """Make the body, an Arrow IPC stream, a temporary table of the session."""
    caller.require_write()
    try:
        frame = pl.read_ipc_stream(rows)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise HttpError(400, "the body is not an Arrow IPC stream") from None
    frames.register(service.sessions.find(caller, session).session.temporary, table, frame)


async def start(
    sent: SqlRequest, script: Script, into: BufferedResult | None = None
) -> tuple[BufferedResult, AcceptedScript]:
    outcome = into or BufferedResult(sent.service.settings)

    def accept() -> AcceptedScript:
        sent.check_rights(script.job_id)
        return sent.service.start(sent.client_session, script, outcome.show, outcome.hear, outcome.end, outcome.begin)

    return outcome, await run_in_threadpool(accept)


def _start_stream(sent: SqlRequest, stream: EventStream, job_id: str | None) -> None:
    sent.check_rights(job_id)
    script = sent.script
    for statement in script.statements[:-1]:
        if isinstance(statement.body, s.Select) and script.follows(statement.body):
            raise SqlError("on a server, a query that never ends must be its script's last", statement.text.start)

    def begin(accepted: AcceptedScript) -> None:
        prepared = accepted.prepared
        stream.on_close = partial(setattr, prepared, "abandoned", True)
        has_state = bool(prepared.catalog.temporary) or prepared.settings != prepared.session.first_settings
        jobs = [job._asdict() for job in prepared.planned]
        stream.put({"event": "start", "stream": stream.name, "jobs": jobs, "session_has_state": has_state})

    def show(result_stream: ResultStream) -> None:
        stream.ends_with(result_stream.close)
        stream.progress = partial(_progress, result_stream)
        try:
            for event in stream.encoder.result(result_stream, script.changelog):
                if not stream.wait_for_room():
                    return
                stream.put(event)
            stream.put({"event": "end"})
        finally:
            stream.ends_with(lambda: None)
            result_stream.close()

    def end(fault: BaseException | None) -> None:
        if stream.closed:
            log_error(fault)
        else:
            stream.put({"event": "error", "error": described(fault)} if fault else {"event": "done"}, last=True)

    def hear(kind: str, text: str) -> None:
        if not (stream.interactive and text == NOT_IN_ORDER):
            stream.put({"event": kind, "text": text})

    sent.service.start(sent.client_session, replace(script, job_id=job_id), show, hear, end, begin)


def _progress(result_stream: ResultStream) -> dict[str, object]:
    report = result_stream.report()
    return {"read": int(report.messages_read), "rejected": int(report.rejected), "reasons": list(report.reject_reasons)}


def _header_value(text: str) -> str:
    """One line of printable ASCII, whatever a rejected message holds."""
    escaped = " ".join(text.split()).encode("unicode_escape").decode()
    return escaped[:_MAX_HEADER_CHARACTERS].rstrip()


def _gives_rows(script: Script) -> bool:
    return any(isinstance(statement.body, GIVES_ROWS) for statement in script.statements)


def _parts(sql: str) -> dict[str, str]:
    try:
        return _PARTS.validate_json(sql)
    except ValueError:
        raise HttpError(400, "with `folder`, the body is a JSON object of file names and their SQL") from None
