"""Starts and stops PostgreSQL's protocol within the server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rsqldb_server.protocols.common.listener import Listener
from rsqldb_server.protocols.postgres.connection import PostgresConnection


@asynccontextmanager
async def serve(listener: Listener) -> AsyncIterator[None]:
    tls = listener.tls_context()
    async with listener.accepting(lambda: PostgresConnection(listener, tls), negotiates_tls=True):
        yield
