"""For supervisors and Prometheus."""

from fastapi import APIRouter, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from rsqldb_server import models
from rsqldb_server.faults import Refused
from rsqldb_server.metrics import registry_of
from rsqldb_server.routes.inputs import TheService, replies_as

router = APIRouter(tags=["health"])


@router.get("/health")
@router.get("/health/live")
async def live() -> models.Health:
    """The process answers."""
    return models.Health()


@router.get("/health/ready")
def ready(service: TheService) -> models.Health:
    """It takes scripts and messages: it is not stopping, and its disk has room."""
    if service.scripts.stopping:
        raise Refused(503, "the server is stopping")
    if not service.database.store.has_room():
        raise Refused(503, "the data folder's disk is full")
    return models.Health()


@router.get("/metrics", response_class=Response, responses=replies_as("text/plain"))
def metrics(service: TheService) -> Response:
    return Response(generate_latest(registry_of(service)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
