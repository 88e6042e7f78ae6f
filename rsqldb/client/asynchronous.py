"""`connect_async()`: the Python API for asyncio. Each call runs the blocking one on a thread."""

import asyncio
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

from rsqldb.client.connection import Connection, connect
from rsqldb.client.results import Change, Result, Subscription
from rsqldb.sql.udf.decorators import Code
from rsqldb_storage.errors import Error

Variables = Mapping[str, object] | None


def connect_async(
    location: str | os.PathLike[str] | list[str] | tuple[str, ...] | None = None, **options: Any
) -> "AsyncConnection":
    """As `connect()`. Await the result, or use it in `async with`."""
    return AsyncConnection(partial(connect, location, **options))


class AsyncConnection:
    """Has the methods of `Connection`, awaited. Tasks may share it. A cancelled call still runs to its end."""

    def __init__(self, open_connection: Callable[[], Connection]) -> None:
        self._open_connection = open_connection
        self._opening: asyncio.Future[Connection] | None = None

    async def execute(
        self, sql: str, variables: Variables = None, *, parameters: Sequence[object] = ()
    ) -> Result | None:
        return await asyncio.to_thread((await self._connection()).execute, sql, variables, parameters=parameters)

    async def query(self, sql: str, variables: Variables = None, *, parameters: Sequence[object] = ()) -> Result:
        return await asyncio.to_thread((await self._connection()).query, sql, variables, parameters=parameters)

    def subscribe(self, sql: str, variables: Variables = None, **options: Any) -> "AsyncSubscription":
        """The subscription starts when it is awaited, entered or iterated."""
        return AsyncSubscription(self, lambda connection: connection.subscribe(sql, variables, **options))

    async def produce(self, target: str, rows: Any, *, key: str | None = None, tag: str | None = None) -> int:
        return await asyncio.to_thread((await self._connection()).produce, target, rows, key=key, tag=tag)

    async def register(self, name: str, frame: Any) -> None:
        await asyncio.to_thread((await self._connection()).register, name, frame)

    async def function(self, code: Code, name: str | None = None) -> Code:
        return await asyncio.to_thread((await self._connection()).function, code, name)

    async def close(self) -> None:
        if self._opening:
            await asyncio.to_thread((await self._connection()).close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._connection()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _connection(self) -> Connection:
        self._opening = self._opening or asyncio.ensure_future(asyncio.to_thread(self._open_connection))
        return await asyncio.shield(self._opening)


class AsyncSubscription:
    """A `Subscription` for `async for`. A wait that is cancelled, as by a time-out, loses no change."""

    def __init__(self, connection: AsyncConnection, start: Callable[[Connection], Subscription]) -> None:
        self._connection = connection
        self._start = start
        self._starting: asyncio.Future[Subscription] | None = None
        self._fetching: asyncio.Future[bool] | None = None
        self._thread = ThreadPoolExecutor(1, "rsqldb subscription")
        """Its own, as a wait for changes has no end and would use up asyncio's few threads."""

    @property
    def warnings(self) -> list[str]:
        if not (self._starting and self._starting.done()):
            raise Error("the subscription has not started; await it first")
        return self._starting.result().warnings

    async def ack(self) -> None:
        await asyncio.to_thread((await self._subscription()).ack)

    async def close(self) -> None:
        if self._starting:
            await asyncio.to_thread((await self._subscription()).close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._subscription()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        subscription = await self._subscription()
        while self._fetching or not subscription.has_fetched:
            self._fetching = self._fetching or asyncio.wrap_future(self._thread.submit(subscription.fetch))
            await asyncio.wait([fetching := self._fetching])
            self._fetching = None
            if not fetching.result():
                raise StopAsyncIteration
        if (change := next(subscription, None)) is None:
            raise StopAsyncIteration
        return change

    async def _subscription(self) -> Subscription:
        connection = await self._connection._connection()
        self._starting = self._starting or asyncio.ensure_future(asyncio.to_thread(self._start, connection))
        return await asyncio.shield(self._starting)
