"""Reading a stream in the program: a run of its own that keeps nothing, as a bare SELECT is."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator

import polars as pl

from rsqldb_engine.api.graph import StreamInfo, StreamNode
from rsqldb_engine.api.io.sinks import as_changes, ending
from rsqldb_engine.api.udf.functions import Record, records_of
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.jobs.collect_sink import CollectSink
from rsqldb_engine.jobs.handle import JobHandle
from rsqldb_engine.operators.common.frames import uncancelled, where

Open = Callable[[StreamNode, Callable[[], None]], JobHandle]
"""Makes the job that ends in this node, and calls the function when that job has ended."""


class _Reader:
    """A job that fills a `CollectSink`."""

    def __init__(self, info: StreamInfo, open_job: Open) -> None:
        sink = CollectSink()
        self._handle = open_job(ending(info, "the program", lambda store: sink), sink.end)
        self._handle.on_stop = sink.end
        self._batches = iter(sink)
        self._handle.start()

    def take(self) -> pl.DataFrame | None:
        """None at the end."""
        if (batch := next(self._batches, None)) is None:
            self._handle.join()
        return batch

    def stop(self, *, wait: bool = True) -> None:
        self._handle.stop() if wait else self._handle.request_stop()


def collect(info: StreamInfo, open_job: Open) -> pl.DataFrame:
    reader, parts = _Reader(info, open_job), []
    try:
        while (batch := reader.take()) is not None:
            parts.append(batch)
    finally:
        reader.stop()
    if not parts:
        return pl.DataFrame(schema=info.fields)
    rows = pl.concat(parts, rechunk=True)
    return where(rows, uncancelled(rows)).drop(WEIGHT) if info.updating else rows


def iterate(info: StreamInfo, open_job: Open) -> Iterator[Record]:
    changes = as_changes(info)
    reader, thread = _Reader(info, open_job), threading.current_thread()
    try:
        while (batch := reader.take()) is not None:
            yield from records_of(changes(batch))
    finally:
        reader.stop(wait=threading.current_thread() is thread)  # The garbage collector may end it on the job's own.


async def iterate_async(info: StreamInfo, open_job: Open) -> AsyncIterator[Record]:
    changes = as_changes(info)
    reader = _Reader(info, open_job)
    try:
        while (batch := await asyncio.to_thread(reader.take)) is not None:
            for record in records_of(changes(batch)):
                yield record
    finally:
        await asyncio.to_thread(reader.stop)
