"""The health checks and the metrics route, for supervisors and Prometheus."""

from fastapi import APIRouter, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from rsqldb_server.errors import HttpError
from rsqldb_server.http import models
from rsqldb_server.http.metrics import registry_of
from rsqldb_server.http.routes.inputs import TheService, replies_as
from rsqldb_server.replication import protocol
from rsqldb_server.replication.status import Replication, ReplicationMetrics, details_of

router = APIRouter(tags=["health"])


class Health(models.Health):
    replication: Replication | None = None


@router.get("/health", response_model_exclude_none=True)
@router.get("/health/live", response_model_exclude_none=True)
async def live(service: TheService) -> Health:
    """The process answers."""
    return Health(replication=details_of(service.replica))


@router.get("/health/ready", response_model_exclude_none=True)
def ready(service: TheService) -> Health:
    """It takes scripts and messages: it is not stopping, its disk has room, and it has any server that it needs."""
    if service.scripts.stopping:
        raise HttpError(503, "the server is stopping")
    if not service.database.store.has_room():
        raise HttpError(503, "the data folder's disk is full")
    status = details_of(service.replica)
    if status and not status.connected and (status.role == "follower" or status.mode == "sync"):
        raise HttpError(
            503, f"the server does not hear from {'its leader' if status.role == 'follower' else 'a follower'}"
        )
    if status and not status.position:
        raise HttpError(503, "the server is still making its first copy")
    return Health(replication=status)


@router.get(protocol.PROOF_PATH, include_in_schema=False)
async def prove(service: TheService, challenge: str) -> Response:
    """For the database's other servers, before they send their token."""
    if (database := service.database.store.role.replica_state.database) is None:
        raise HttpError(404, "this database is not replicated")
    return Response(status_code=204, headers={protocol.PROOF_HEADER: protocol.proof(database, challenge)})


@router.get("/metrics", response_class=Response, responses=replies_as("text/plain"))
def metrics(service: TheService) -> Response:
    registry = registry_of(service)
    if status := details_of(service.replica):
        registry.register(ReplicationMetrics(status))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
