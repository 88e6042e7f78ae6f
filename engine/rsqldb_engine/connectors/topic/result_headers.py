"""The message headers by which a reader tells a job's rows from those of other producers.

`rsqldb.watermark.<column>` says that the job's watermark covers the column. Its value is empty, or, for a row that was
behind the watermark of its shard upstream, that watermark. `rsqldb.upsert` names the sink whose earlier message of the
same key this one replaces.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.core.batch import INDEX
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.core.topic_names import internal_topic
from rsqldb_engine.formats.protocols import Decoded
from rsqldb_engine.formats.text.spans import readable
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import JobStore

UPSERT_HEADER = "rsqldb.upsert"


def watermark_header(column: str) -> str:
    return "rsqldb.watermark." + quote(column.casefold(), safe="")


def upsert_writer(job: str, sink: int) -> str:
    return hashlib.sha256(f"{job}/{sink}".encode()).hexdigest()[:12]


def with_headers(messages: Messages, headers: Mapping[str, str | pl.Series]) -> Messages:
    """Add headers whose names and values need no escape. They replace those that a job copied from its input."""
    if messages.headers is None and all(isinstance(value, str) for value in headers.values()):
        text = "{" + ",".join(f'"{name}":"{value}"' for name, value in headers.items()) + "}"
        return replace(messages, headers=Values.repeat(text, len(messages)))
    members = [pl.format(f'"{name}":"{{}}"', pl.lit(value)) for name, value in headers.items()]
    if messages.headers is not None:
        own = pl.lit(readable(messages.headers)).str.strip_chars().str.strip_prefix("{").str.strip_suffix("}")
        own = own.str.replace_all(r'"rsqldb\.(upsert|watermark\.[^"]*)"\s*:\s*"[^"]*"\s*,?', "")
        members.append(own.str.strip_chars(", ").replace("", None))
    joined = pl.select(pl.format("{{{}}}", pl.concat_str(members, separator=",", ignore_nulls=True))).to_series()
    return replace(messages, headers=Values.from_arrow(joined.to_arrow()))


def upstream_watermarks(messages: Messages, column: str) -> pl.Series | None:
    """For each message: null if no job's watermark covers it, else the watermark by which it may be late."""
    if messages.headers is None:
        return None
    headers, name = readable(messages.headers), watermark_header(column)
    if headers.str.contains(f'"{name}":""', literal=True).fill_null(False).all():
        return pl.repeat(NO_WATERMARK, len(messages), dtype=pl.Int64, eager=True)
    values = _header(headers, name)
    return values.cast(pl.Int64, strict=False).fill_null(NO_WATERMARK).set(values.is_null(), None)


def upsert_writers(messages: Messages) -> pl.Series:
    """For each message, the `upsert_writer` that it names, or null."""
    if messages.headers is None:
        return pl.repeat(None, len(messages), dtype=pl.String, eager=True)
    return _header(readable(messages.headers), UPSERT_HEADER)


def upsert_keys(messages: Messages, shards: NDArray[np.int64]) -> pl.Series:
    """A key for each message: that of its row for a job's upsert, and one of its own for any other message."""
    position = pl.format("{}:{}", pl.lit(pl.Series(shards)), pl.lit(pl.Series(messages.offsets)))
    if messages.headers is None or messages.keys is None:
        return pl.select(position).to_series()
    writer = pl.lit(_header(readable(messages.headers), UPSERT_HEADER))
    return pl.select(pl.coalesce(writer + "/" + pl.lit(readable(messages.keys)), position)).to_series()


def with_upsert_deletes(decoded: Decoded, messages: Messages, deleted: str) -> Decoded:
    """Add a row for each delete that a job wrote. It has only `deleted`, as its key is not among the columns."""
    if messages.headers is None or not (is_empty := messages.values.is_missing()).any():
        return decoded
    is_delete = _header(readable(messages.headers), UPSERT_HEADER).is_not_null() & pl.Series(is_empty)
    numbers = pl.int_range(decoded.frame.height, eager=True) if decoded.index is None else decoded.index
    rows = decoded.frame.with_columns(numbers.alias(INDEX)).filter(~is_delete.gather(numbers))
    deletes = pl.DataFrame({INDEX: is_delete.arg_true().cast(numbers.dtype)}).with_columns(pl.lit(True).alias(deleted))
    rows = pl.concat([rows, deletes], how="diagonal").sort(INDEX, maintain_order=True)
    return Decoded(rows.drop(INDEX), rows[INDEX], decoded.errors)


def holds_upserts(store: JobStore, topic: str) -> bool:
    """Whether a job has written upserts to the topic under no primary key, so that it must be read as updating."""
    return store.has_topic(topic) and store.has_topic(upsert_marker(store, topic))


def declare_upserts(store: JobStore, topic: str) -> None:
    store.create_topic(topic, exist_ok=True)
    store.create_topic(upsert_marker(store, topic), exist_ok=True)


def upsert_marker(store: JobStore, topic: str) -> str:
    """An empty topic, whose existence is the flag. A later topic of the same name has another."""
    return internal_topic("upserts", f"{topic}.{hashlib.sha256(store.topic(topic).id.encode()).hexdigest()[:8]}")


def _header(headers: pl.Series, name: str) -> pl.Series:
    return headers.str.extract(f'"{pl.escape_regex(name)}"\\s*:\\s*"([^"]*)"')
