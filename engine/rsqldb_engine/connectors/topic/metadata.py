"""Metadata columns: a message's key, tag, shard, offset, time and headers."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.connectors.topic.result_headers import upsert_keys
from rsqldb_engine.connectors.topic.subtopics import names_of
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.formats.text.spans import readable
from rsqldb_storage.messages import Messages, Values

UPSERT_KEY = "upsert-key"


@dataclass(frozen=True)
class Metadata:
    """One metadata column."""

    kind: str
    """One of key, tag, shard, offset, time, headers, topic and `UPSERT_KEY`."""
    dtype: pl.DataType
    """A time in a number is epoch milliseconds, and in a timestamp without a zone it is UTC."""


def read_metadata(
    messages: Messages, shards: NDArray[np.int64], wanted: Mapping[str, Metadata], topic: str = ""
) -> pl.DataFrame:
    return pl.DataFrame([_column(messages, shards, metadata, topic).alias(name) for name, metadata in wanted.items()])


def with_metadata(messages: Messages, rows: pl.DataFrame, kinds: Mapping[str, str]) -> Messages:
    """Give each message the metadata in its row."""
    for name, kind in kinds.items():
        column = rows.get_column(name)
        if kind == "time":
            messages = replace(messages, times=_epoch_ms(column))
        elif kind == "headers":
            messages = replace(messages, headers=_values(_json(column)))
        elif kind == "tag":
            messages = replace(messages, tags=_values(column))
        elif kind == "key":
            messages = replace(messages, keys=_values(column))
    return messages


def _column(messages: Messages, shards: NDArray[np.int64], metadata: Metadata, topic: str) -> pl.Series:
    dtype = metadata.dtype
    if metadata.kind == UPSERT_KEY:
        return upsert_keys(messages, shards)
    if metadata.kind == "topic":
        return names_of(topic, messages).cast(dtype, strict=False)
    if metadata.kind == "time" and not dtype.is_numeric():
        return (pl.Series(messages.times) * 1000).cast(INSTANT).cast(dtype, strict=False)
    numbers = {"shard": shards, "offset": messages.offsets, "time": messages.times}
    if metadata.kind in numbers:
        return pl.Series(numbers[metadata.kind]).cast(dtype, strict=False)
    values = {"key": messages.keys, "tag": messages.tags, "headers": messages.headers}[metadata.kind]
    if values is None:
        return pl.repeat(None, len(messages), dtype=dtype, eager=True)
    if dtype == pl.Binary:
        return pl.Series(values.to_arrow())
    if isinstance(dtype, pl.Map):
        return readable(values).str.json_decode(pl.Map(pl.String, pl.String)).cast(dtype, strict=False)
    return readable(values).cast(dtype, strict=False)


def _values(column: pl.Series) -> Values:
    return Values.from_arrow((column if column.dtype == pl.Binary else column.cast(pl.String)).to_arrow())


def _json(column: pl.Series) -> pl.Series:
    if not isinstance(column.dtype, pl.Map):
        return column
    wrapped = column.cast(pl.Map(pl.String, pl.String)).alias("h").to_frame().to_struct().struct.json_encode()
    return wrapped.str.strip_prefix('{"h":').str.strip_suffix("}").replace("null", None)


def _epoch_ms(column: pl.Series) -> NDArray[np.int64]:
    """A row with no time gets that of the write."""
    times = column.cast(pl.Int64) if column.dtype.is_numeric() else column.dt.epoch("ms")
    return times.fill_null(time.time_ns() // 1_000_000).to_numpy()
