"""The sources of the functional API: topics, files, iterables and callbacks."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from rsqldb_engine.api.errors import PipelineError, unknown
from rsqldb_engine.api.graph import (
    TIME,
    Duration,
    PipelineBuilder,
    StreamInfo,
    StreamNode,
    StreamTime,
    column,
    length_us,
)
from rsqldb_engine.api.io.iterables import CallbackSource, Emit, ListSource
from rsqldb_engine.api.udf.calling import FAULTS, reason_for
from rsqldb_engine.api.udf.columns import as_record
from rsqldb_engine.api.udf.types import Fields, dtype_of, fields_of
from rsqldb_engine.connectors.files import OPTIONS, FileSource
from rsqldb_engine.connectors.files.endings import data_ending, format_of
from rsqldb_engine.connectors.files.source import MONITOR_OPTION
from rsqldb_engine.connectors.protocols import Source
from rsqldb_engine.connectors.stubs import RemoteSourceStub
from rsqldb_engine.connectors.topic.metadata import Metadata
from rsqldb_engine.connectors.topic.topics import TopicSource
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.protocols import DecodeOptions, Field
from rsqldb_engine.topology import EventTime, SourceNode, Strategy
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.settings import check_name

Options = Mapping[str, str]

_IDLE, _QUIET, _AHEAD = _WATERMARK_OPTIONS = tuple(
    f"watermark.{name}" for name in ("idle-timeout", "quiet-timeout", "max-ahead")
)
_METADATA = ("key", "tag", "shard", "offset", "time", "headers")
_TEXT_ENDINGS = (".txt", ".log")


@dataclass(frozen=True)
class SourceTime:
    """A source's event time settings."""

    field: str | None
    delay: Duration | None


def declared(schema: Any) -> Fields:
    if not (fields := fields_of(dtype_of(schema))):
        raise PipelineError(f"a schema names at least one field and its type, as {{'word': str}} does, not {schema!r}")
    return fields


def checked_options(options: Options | None, format: str, others: Collection[str] = ()) -> dict[str, str]:
    """With the format among them."""
    known = [*registry.option_names(registry.format_name({"format": format})), *others]
    for name, value in (options or {}).items():
        if name not in known:
            raise unknown("option", name, sorted(known))
        if not isinstance(value, str):
            raise PipelineError(f"the option {name!r} takes text, as in SQL, not {value!r}")
    return {**(options or {}), "format": format}


def file_options(
    path: str | os.PathLike[str], format: str | None, options: Options | None, others: Collection[str] = ()
) -> dict[str, str]:
    format = (
        format or format_of(os.fspath(path)) or ("raw" if data_ending(os.fspath(path)) in _TEXT_ENDINGS else "json")
    )
    return checked_options(options, format, [*others, *(OPTIONS - {"path", MONITOR_OPTION})]) | {
        "path": os.fspath(path)
    }


def of_topic(
    topic: str, fields: Fields, timing: SourceTime, format: str, metadata: Mapping[str, str], options: Options | None
) -> StreamInfo:
    check_topic(topic)
    for name, kind in metadata.items():
        if name not in fields or kind not in _METADATA:
            raise unknown("field", name, fields) if name not in fields else unknown("metadata", kind, _METADATA)
    given = checked_options(options, format, [*_WATERMARK_OPTIONS, "tag"])
    decoder = registry.decoder(_reading({name: fields[name] for name in fields if name not in metadata}, given))
    wanted = {column(name): Metadata(kind, fields[name]) for name, kind in metadata.items()}

    def source(store: JobStore) -> Source:
        return TopicSource(store, topic, decoder, metadata=wanted, tags=given.get("tag"))

    return _info(
        f"topic {topic}",
        source,
        fields,
        timing,
        given | {f"metadata.{n}": k for n, k in metadata.items()},
        is_topic=True,
    )


def of_file(
    path: str | os.PathLike[str], fields: Fields, timing: SourceTime, format: str | None, options: Options | None
) -> StreamInfo:
    given = file_options(path, format, options, [*_WATERMARK_OPTIONS, MONITOR_OPTION])
    reading = _reading(fields, given)
    FileSource(reading)  # It checks its options.
    return _info(
        f"file {given['path']}",
        lambda store: FileSource(reading),
        fields,
        timing,
        given,
        ends=MONITOR_OPTION not in given,
    )


def records_in(given: Any) -> Iterable[Any] | pl.DataFrame:
    """A pandas or Arrow table becomes a Polars frame, as iterating over it would give its columns."""
    if hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns"):
        return pl.DataFrame(given)
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise PipelineError(f"records come in a list, another iterable or a frame, not in a {type(given).__name__}")
    return given


def check_topic(topic: object) -> None:
    if not isinstance(topic, str):
        raise PipelineError(f"a topic is named by a text, not by {topic!r}")
    check_name("topic", topic)


def is_listed(records: object) -> bool:
    """Whether it can be read again from any position."""
    return isinstance(records, list | tuple | pl.DataFrame)


def of_iterable(records: Iterable[Any] | pl.DataFrame, schema: Any, timing: SourceTime) -> StreamInfo:
    if isinstance(records, list | tuple | pl.DataFrame):
        fields = declared(_inferred(records) if schema is None else schema)
        if isinstance(records, pl.DataFrame) and (missing := fields.keys() - records.columns):
            raise unknown("column", min(missing), records.columns)
        return _info("list", lambda store: ListSource(records, fields), fields, timing, {}, ends=True)
    if schema is None:
        raise PipelineError("give a schema, such as {'word': str}; only a list or a frame shows its own")

    def feed(emit: Emit) -> None:
        for record in records:
            emit(record)

    return of_callback(feed, declared(schema), timing)


def of_callback(feed: Callable[[Emit], object], fields: Fields, timing: SourceTime) -> StreamInfo:
    return _info("callback", lambda store: CallbackSource(feed, fields), fields, timing, {})


def timed(
    info: StreamInfo, field: str, *, lag_us: int = 0, judged: bool = False, revisable: bool = False
) -> StreamInfo:
    """With `TIME` from a field that the watermark follows."""
    outputs = {TIME: _time_us(info.fields, field).cast(TIMESTAMP)}
    return replace(
        info.derive(f"time {field}", outputs, info.schema),
        time=StreamTime(info.fields[field], lag_us, judged, revisable, {field: 0}),
    )


def _inferred(records: Sequence[Any] | pl.DataFrame) -> Fields:
    if isinstance(records, pl.DataFrame):
        return records.schema
    try:
        return pl.from_dicts(list(map(as_record, records)), infer_schema_length=None).schema
    except FAULTS as error:
        raise PipelineError(f"give a schema, as the records do not show one: {reason_for(error)}") from None


def _reading(fields: Fields, options: Options) -> DecodeOptions:
    if registry.is_changelog(options):
        raise PipelineError("a stream of changes is read through SQL: declare a table, and use from_sql")
    return DecodeOptions(
        tuple(Field(name, column(name), dtype) for name, dtype in fields.items()), tuple(fields), options
    )


def _info(
    label: str,
    source: Callable[[JobStore], Source],
    fields: Fields,
    timing: SourceTime,
    options: Options,
    *,
    is_topic: bool = False,
    ends: bool = False,
) -> StreamInfo:
    delay_us = 0 if timing.delay is None else length_us("delay", timing.delay)
    if delay_us and timing.field is None:
        raise PipelineError("delay= needs time=, the field that holds each record's time")
    strategy: Strategy = "declared" if timing.delay is not None else "final" if ends else "revisable"
    event_time = None
    if timing.field is not None:
        event_time = _event_time(_time_us(fields, timing.field), delay_us, options)
        event_time = replace(event_time, strategy=strategy, column=timing.field)

    def build(source: Callable[[JobStore], Source], builder: PipelineBuilder, inputs: tuple[int, ...]) -> int:
        return builder.add(SourceNode(label, source(builder.store), event_time))

    for_workers = None if is_topic else lambda: partial(build, lambda store: RemoteSourceStub())
    logic = dict(fields), delay_us, sorted(options.items())
    info = StreamInfo(StreamNode((), partial(build, source), label, logic, for_workers=for_workers), fields)
    return info if timing.field is None else timed(info, timing.field, revisable=strategy == "revisable")


def _time_us(fields: Fields, field: str) -> pl.Expr:
    if field not in fields:
        raise unknown("field", field, fields)
    if not isinstance(fields[field], pl.Datetime):
        raise PipelineError(
            f"the time field {field!r} is of type {fields[field]}; declare it as datetime, "
            "which a topic or a file may spell as ISO 8601 or as epoch milliseconds"
        )
    return pl.col(column(field)).cast(pl.Int64)


def _event_time(time_us: pl.Expr, delay_us: int, options: Options) -> EventTime:
    lengths_us = {name: length_us(name, options[name]) for name in _WATERMARK_OPTIONS if name in options}
    usual = EventTime(CompiledExpressions((time_us - delay_us,)), CompiledExpressions((time_us,)))
    idle_us = lengths_us.get(_IDLE, usual.idle_timeout_us) or None
    return replace(
        usual,
        idle_timeout_us=idle_us,
        table_idles=_IDLE in lengths_us,
        quiet_close_us=lengths_us.get(_QUIET),
        max_ahead_us=lengths_us.get(_AHEAD),
    )
