"""Reading a stream in the program: a run of its own that keeps nothing, as a bare SELECT is."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress

import polars as pl

from rsqldb_engine.api.graph import StreamInfo, StreamNode
from rsqldb_engine.api.handle import PipelineHandle
from rsqldb_engine.api.io.sinks import as_changes, ending
from rsqldb_engine.api.udf.functions import Record, records_of
from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.operators.common.frames import uncancelled, where

Start = Callable[[StreamNode], PipelineHandle]

_TIMEOUT_S = 0.02


class _CollectSink(Sink):
    """Hands batches to the program, and makes the job wait while that is behind."""

    def __init__(self, flow: StreamInfo, start: Start) -> None:
        self._batches: queue.Queue[pl.DataFrame] = queue.Queue(2)
        self._running: PipelineHandle | None = None
        self._running = start(ending(flow, "the program", lambda store: self))

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        while not (self._running and self._running.stopping):
            with suppress(queue.Full):
                return self._batches.put(encoded, timeout=_TIMEOUT_S)
        return None

    def take(self) -> pl.DataFrame | None:
        """None at the end."""
        assert self._running is not None
        while not (self._running.over and self._batches.empty()):
            with suppress(queue.Empty):
                return self._batches.get(timeout=_TIMEOUT_S)
        self._running.wait()
        return None

    def stop(self, *, wait: bool = True) -> None:
        assert self._running is not None
        self._running.halt() if wait else self._running.ask_to_stop()


def collect(flow: StreamInfo, start: Start) -> pl.DataFrame:
    tap, parts = _CollectSink(flow, start), []
    try:
        while (batch := tap.take()) is not None:
            parts.append(batch)
    finally:
        tap.stop()
    if not parts:
        return pl.DataFrame(schema=flow.fields)
    rows = pl.concat(parts, rechunk=True)
    return where(rows, uncancelled(rows)).drop(WEIGHT) if flow.updating else rows


def iterate(flow: StreamInfo, start: Start) -> Iterator[Record]:
    changes = as_changes(flow)
    tap, reader = _CollectSink(flow, start), threading.current_thread()
    try:
        while (batch := tap.take()) is not None:
            yield from records_of(changes(batch))
    finally:
        tap.stop(wait=threading.current_thread() is reader)  # The garbage collector may end it on the job's own.


async def iterate_async(flow: StreamInfo, start: Start) -> AsyncIterator[Record]:
    changes = as_changes(flow)
    tap = _CollectSink(flow, start)
    try:
        while (batch := await asyncio.to_thread(tap.take)) is not None:
            for record in records_of(changes(batch)):
                yield record
    finally:
        await asyncio.to_thread(tap.stop)
