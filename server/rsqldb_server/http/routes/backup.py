"""The route from which `rsqldb backup` reads a snapshot. It is no part of the public API."""

import msgpack
from fastapi import APIRouter
from pydantic import NonNegativeInt, TypeAdapter
from starlette.responses import StreamingResponse

from rsqldb_server.errors import HttpError
from rsqldb_server.http.routes.inputs import Payload, TheCaller, TheService
from rsqldb_storage.backup.snapshot import StoreSnapshot

router = APIRouter(include_in_schema=False)

_INVENTORY = TypeAdapter(dict[str, tuple[NonNegativeInt, bytes]])


@router.post("/backup")
def backup(service: TheService, caller: TheCaller, payload: Payload) -> StreamingResponse:
    """A snapshot holds the secrets in tables' options, so it takes more than the right to read."""
    caller.require_write()
    try:
        earlier = _INVENTORY.validate_python(msgpack.unpackb(payload))
    except ValueError:
        raise HttpError(400, "the body must list the files of the earlier backup, in msgpack") from None
    store = service.database.store
    snapshot = StoreSnapshot(store)
    store.flush()  # Or a power cut could leave the backup with writes that the database has lost.
    return StreamingResponse(map(msgpack.packb, snapshot.entries(earlier)), media_type="application/msgpack")
