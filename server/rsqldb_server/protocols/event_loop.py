"""The event loop thread on which all wire protocols run."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from importlib import import_module
from types import ModuleType

from rsqldb_server.protocols.common.group_commit import GroupCommitter
from rsqldb_server.protocols.common.listener import Listener
from rsqldb_server.service import Service
from rsqldb_storage.errors import Error

Serve = Callable[[Listener], AbstractAsyncContextManager[None]]


@contextmanager
def answering(service: Service, listeners: Mapping[str, socket.socket]) -> Iterator[None]:
    protocols: dict[str, Serve] = {name: _load(f"rsqldb_server.protocols.{name}.server").serve for name in listeners}
    opened = AsyncExitStack()

    async def start() -> None:
        group_committer = GroupCommitter(service.database.store, loop)
        opened.push_async_callback(loop.shutdown_default_executor)
        opened.push_async_callback(group_committer.close)
        for name, serve in protocols.items():
            await opened.enter_async_context(serve(Listener(name, listeners[name], service, group_committer)))

    loop: asyncio.AbstractEventLoop = _load("uvloop").new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="rsqldb wire", daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield
    finally:
        asyncio.run_coroutine_threadsafe(opened.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _load(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise Error(f"the wire protocols need {error.name}: pip install 'rsqldb[protocols]'") from None
