"""The routes for named subscriptions."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from rsqldb.client.named_subscription import GROUP, creating_script, table_name
from rsqldb.common.errors import SqlError
from rsqldb.session.changes import planning
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.script import Script
from rsqldb.sql.parser import statements as s
from rsqldb_server.errors import HttpError
from rsqldb_server.http.routes import messages, sql
from rsqldb_server.http.routes.inputs import SQL_BODY, TheService
from rsqldb_server.service import Service

router = APIRouter(tags=["subscriptions"])


@router.put("/subscriptions/{name}", status_code=204, openapi_extra=SQL_BODY)
async def create_subscription(request: Request, sent: sql.TheScript, name: str) -> None:
    """Start to keep the changes of a SELECT under this name, or go on doing so."""

    def script() -> Script:
        match [statement.body for statement in sent.script.statements]:
            case [s.Select() as select]:
                plan = planning.plan_of(PreparedScript(sent.client_session.session, sent.script), select)
                return creating_script(name, sent.script, plan.writes[0].columns)
        raise SqlError("a subscription needs one SELECT")

    outcome, _ = await sql.start(sent, await run_in_threadpool(script))
    await outcome.wait(request)


@router.get("/subscriptions/{name}", response_class=Response, responses=messages.REPLIES)
async def read_subscription(
    service: TheService, name: str, follow: bool = True, format: Literal["jsonl", "sse"] = "jsonl"
) -> Response:
    """The changes that have not been acknowledged: messages whose values are Debezium's events."""
    topic = _topic(service, name)
    offset = await run_in_threadpool(_acknowledged, service, topic)
    return await messages.reply_with(service, topic, messages.MessageFilter(format, follow, str(offset)))


@router.post("/subscriptions/{name}/ack", status_code=204)
def acknowledge(service: TheService, name: str, offset: Annotated[int, Query(ge=0)]) -> None:
    """Acknowledge the message at this offset, and all before it."""
    store, topic = service.database.store, _topic(service, name)
    if offset >= store.bounds(topic, 0).next_offset:
        raise HttpError(400, f"the subscription has no change at offset {offset} yet")
    store.commit_offsets(GROUP, topic, {0: max(offset + 1, _acknowledged(service, topic))})


def _topic(service: Service, name: str) -> str:
    if (table := table_name(name)) not in service.database.catalog.records:
        raise HttpError(404, f"there is no subscription {name}")
    return table


def _acknowledged(service: Service, topic: str) -> int:
    store = service.database.store
    return store.committed_offsets(topic, 0).get(GROUP, 0) if store.has_topic(topic) else 0
