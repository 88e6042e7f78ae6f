"""MQTT as a part of the server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rsqldb_server.wire.mqtt import state
from rsqldb_server.wire.mqtt.client import Client
from rsqldb_server.wire.mqtt.hub import Hub
from rsqldb_server.wire.mqtt.publishing import confirmed
from rsqldb_server.wire.port import Port


@asynccontextmanager
async def serve(port: Port) -> AsyncIterator[None]:
    records = await asyncio.to_thread(state.load, port.store)
    receipts = await asyncio.to_thread(confirmed, port.store, records["receipt"])
    hub = Hub(port, records.pop("retained"))
    hub.start(records, receipts, await asyncio.to_thread(hub.feeds.ends, None) if records["session"] else [])
    del records
    await port.gatherer.result_of(lambda: None)
    tasks = [port.loop.create_task(work) for work in (hub.feeds.run(), hub.retained.sweep())]
    try:
        async with port.accepting(lambda: Client(port, hub)):
            yield
            hub.stop()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
