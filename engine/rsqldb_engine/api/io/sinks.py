"""The sinks of the functional API: topics, files and callbacks."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from datetime import date, time
from decimal import Decimal
from functools import partial
from inspect import isawaitable
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.api.graph import PipelineBuilder, StreamInfo, StreamNode, StreamTime, column
from rsqldb_engine.api.io.sources import Options, check_topic, checked_options, declared, file_options
from rsqldb_engine.api.transforms.apply import reject
from rsqldb_engine.api.udf.calling import FAULTS, bisect, reason_for
from rsqldb_engine.api.udf.columns import as_record
from rsqldb_engine.api.udf.functions import UserFunction, records_of
from rsqldb_engine.connectors.files import FileSink
from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.connectors.stubs import RemoteSinkStub
from rsqldb_engine.connectors.topic.topics import TopicSink
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.changes import OP, label_changes
from rsqldb_engine.formats.protocols import EncodeOptions
from rsqldb_engine.topology import SinkNode, SinkTime
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import JobStore

in_callback: ContextVar[bool] = ContextVar("in_callback", default=False)
"""A job is waiting for the code that runs now, so that code must not wait for the job."""

_MESSAGES_A_WRITE = 10_000


def ending(
    info: StreamInfo,
    label: str,
    sink: Callable[[JobStore], Sink],
    logic: object = None,
    *,
    topic: EncodeOptions | None = None,
) -> StreamNode:
    """Only a `topic` can be written by workers."""
    columns, key = {name: pl.col(column(name)) for name in info.fields}, topic.key if topic else None

    times = _sink_times(info.time) if topic and info.time and not info.updating else ()
    upserts = bool(topic and info.updating and not registry.is_changelog(topic.options))

    def build(sink: Callable[[JobStore], Sink], builder: PipelineBuilder, inputs: tuple[int, ...]) -> int:
        return builder.add(SinkNode(label, sink(builder.store), inputs[0], columns, key, times, upserts))

    for_workers = None if topic else lambda: partial(build, lambda store: RemoteSinkStub())
    return StreamNode((info.node,), partial(build, sink), label, (logic,), for_workers=for_workers)


def _sink_times(time: StreamTime) -> tuple[SinkTime, ...]:
    """The fields whose watermark a topic's readers can go by."""
    lags = {} if time.revisable else {name: WatermarkLag(time.lag_us - ahead) for name, ahead in time.fields.items()}
    return tuple(SinkTime(name, lag, checks_lateness=not time.judged) for name, lag in lags.items())


def to_topic(
    info: StreamInfo, topic: str, key: str | Sequence[str] | None, format: str, options: Options | None
) -> StreamNode:
    check_topic(topic)
    names = (key,) if isinstance(key, str) else None if key is None else tuple(key)
    info.columns(names or ())
    given = checked_options(options, format, ["tag"])
    writing = EncodeOptions(info.fields, given, updating=info.updating, key=info.key if names is None else names)
    if info.updating and writing.key is None and not registry.is_changelog(given):
        raise PipelineError("this stream takes records back and has no key; give key=, or format='debezium-json'")
    encoder = registry.encoder(writing)
    logic = writing.key, sorted(given.items())
    return ending(
        info,
        f"topic {topic}",
        lambda store: TopicSink(store, topic, encoder, tag=given.get("tag")),
        logic,
        topic=writing,
    )


def to_file(info: StreamInfo, path: str | os.PathLike[str], format: str | None, options: Options | None) -> StreamNode:
    given = file_options(path, format, options)
    info = info if registry.is_changelog(given) else info.final("a file")
    writing = EncodeOptions(info.fields, given, updating=info.updating, key=info.key)
    FileSink(writing)  # It checks its options.
    return ending(info, f"file {given['path']}", lambda store: FileSink(writing), sorted(given.items()))


def as_changes(info: StreamInfo) -> Callable[[pl.DataFrame], pl.DataFrame]:
    """The stream's batches as a program gets them: with `OP` if it is updating."""
    if info.updating and OP in info.fields:
        raise PipelineError(f"{OP} tells the kind of each change, so a field cannot have that name; rename it")
    return lambda frame: label_changes(frame, info.key) if WEIGHT in frame.columns else frame


class CallbackSink(Sink):
    """A sink that calls a function for each record.

    It calls while encoding, the last moment at which a record can be rejected. A replayed step calls again.
    """

    def __init__(
        self, info: StreamInfo, function: UserFunction, loop: Callable[[], asyncio.AbstractEventLoop | None]
    ) -> None:
        """`loop` gives the event loop of the application, if there is one."""
        self._changes = as_changes(info)
        self._function = function
        self._loop = loop

    def encode(self, frame: pl.DataFrame, step: Step) -> None:
        frame, token = self._changes(frame), in_callback.set(True)
        try:
            if self._function.batched:
                errors = bisect(lambda start, count: self._call(frame.slice(start, count)), frame.height)
            else:
                errors = self._call_each(frame)
        finally:
            in_callback.reset(token)
        reject(frame, errors, {name: name for name in frame.columns}, step)

    def write(self, encoded: None, sequence: int) -> None:
        return

    def _call_each(self, frame: pl.DataFrame) -> dict[int, str]:
        errors = {}
        for place, record in enumerate(records_of(frame)):
            try:
                self._call(record)
            except FAULTS as error:
                errors[place] = reason_for(error)
        return errors

    def _call(self, argument: Any) -> None:
        result = self._function.call(argument)
        if result is not None and isawaitable(result):
            if loop := self._loop():
                asyncio.run_coroutine_threadsafe(_awaited(result), loop).result()
            else:
                asyncio.run(_awaited(result))


async def _awaited(result: Awaitable[Any]) -> None:
    await result


def produce(store: JobStore, topic: str, records: Iterable[Any] | pl.DataFrame) -> int:
    check_topic(topic)
    store.create_topic(topic, exist_ok=True)
    if isinstance(records, pl.DataFrame):
        fields = declared(records.schema)
        encoder = registry.encoder(EncodeOptions(fields))
        for part in records.cast(pl.Schema(fields)).iter_slices(_MESSAGES_A_WRITE):
            store.write(topic, encoder.encode(part).messages)
        return records.height
    count, remaining = 0, iter(records)
    while values := [_message(record) for record in islice(remaining, _MESSAGES_A_WRITE)]:
        store.write(topic, Messages.of(values))
        count += len(values)
    return count


def _message(record: Any) -> str | bytes:
    try:
        return record if isinstance(record, str | bytes) else json.dumps(record, default=_plain, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise PipelineError(f"a record cannot be written as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, date | time | Decimal) else dict(as_record(value))
