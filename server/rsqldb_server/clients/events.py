"""Encodes results as events, in each streaming format."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgpack
import polars as pl

from rsqldb.client.http import wire
from rsqldb.common.serde import to_plain
from rsqldb.common.types import STRING, SqlType
from rsqldb.results.stream import ResultStream
from rsqldb_engine.formats.changes import OP
from rsqldb_engine.formats.protocols import EncodeOptions
from rsqldb_engine.formats.registry import encoder

JSON_LINES = "application/x-ndjson"
SERVER_SENT_EVENTS = "text/event-stream"
ARROW = "application/vnd.apache.arrow.stream"

Event = Mapping[str, Any]

_EVENT_BYTES = 256 << 10


@dataclass(frozen=True)
class EventEncoder:
    """How one format encodes events."""

    media_type: str
    event: Callable[[Event, int], bytes]
    heartbeat: bytes
    result: Callable[[ResultStream, bool], Iterator[Event]]
    """Encodes a result stream, as its changes or as its final rows."""


def writing_for_people(columns: Mapping[str, SqlType], zone: str, format: str) -> EncodeOptions:
    return EncodeOptions(
        {name: type_.dtype for name, type_ in columns.items()}, {"format": format}, zone, for_people=True
    )


def line_writer(writing: EncodeOptions) -> Callable[[pl.DataFrame], bytes]:
    encode = encoder(writing).encode
    return lambda frame: encode(frame).messages.values.data.tobytes()


def json_array(lines: bytes) -> bytes:
    """Rows are never parsed on the way, so their numbers stay exact."""
    return b"[" + lines[:-1].replace(b"\n", b",") + b"]"


def described_columns(columns: Mapping[str, SqlType]) -> list[dict[str, str]]:
    return [{"name": name, "type": str(type_)} for name, type_ in columns.items()]


def in_pieces(frames: Iterator[pl.DataFrame], piece_bytes: int = _EVENT_BYTES) -> Iterator[pl.DataFrame]:
    for frame in frames:
        yield from frame.iter_slices(max(int(frame.height * piece_bytes / max(frame.estimated_size(), 1)), 1))


def _json_result(result_stream: ResultStream, changelog: bool) -> Iterator[Event]:
    shape = result_stream.shape
    changes = (changelog and result_stream.live) or (result_stream.endless and shape.updating)
    columns, frames = (
        ({OP: STRING, **shape.columns}, result_stream.changes()) if changes else (shape.columns, result_stream.result())
    )
    traits = {
        "changes": changes,
        "key": shape.key,
        "endless": result_stream.endless,
        "verbatim": result_stream.verbatim,
    }
    yield {"event": "columns", "columns": described_columns(columns), **traits}
    write = line_writer(writing_for_people(columns, shape.zone, "json"))
    yield from ({"event": "rows", "rows": json_array(write(part))} for part in in_pieces(frames))


def interactive_result(result_stream: ResultStream, changelog: bool) -> Iterator[Event]:
    """As JSON. An endless query with ORDER BY gives its sort keys too, so that its reader can keep it sorted."""
    shape = result_stream.shape
    if not (result_stream.endless and shape.order):
        yield from _json_result(result_stream, changelog)
        return
    columns = {OP: STRING, **shape.columns}
    traits = {"changes": True, "key": shape.key, "endless": True, "order": list(map(asdict, shape.order))}
    yield {"event": "columns", "columns": described_columns(columns), **traits}
    write = None
    for part in in_pieces(result_stream.changes([key.column for key in shape.order])):
        write = write or line_writer(EncodeOptions(dict(part.schema), {"format": "json"}, shape.zone, for_people=True))
        yield {"event": "rows", "rows": json_array(write(part))}


def _frames_result(result_stream: ResultStream, changelog: bool) -> Iterator[Event]:
    """The binary format for our own client, which makes a `ResultStream` of it again."""
    shape, frames = result_stream.shape, iter(result_stream.frames)
    if not (changelog or result_stream.endless):
        shape, frames = replace(shape, updating=False, order=()), result_stream.result()
    traits = {"live": result_stream.live, "endless": result_stream.endless, "verbatim": result_stream.verbatim}
    yield {"event": "columns", "shape": to_plain(shape), **traits}
    # Changes stay in their steps, within which an update's two rows are paired.
    for frame in frames if shape.updating else in_pieces(frames):
        yield {"event": "rows", "arrow": frame.write_ipc_stream(None).getvalue()}


def _json(event: Event, number: int) -> bytes:
    if event["event"] == "rows":
        return b'{"event":"rows","id":%d,"rows":%b}' % (number, event["rows"])
    return json.dumps({"event": event["event"], "id": number, **event}, separators=(",", ":")).encode()


SPELLINGS = {
    "jsonl": EventEncoder(
        JSON_LINES, lambda event, n: _json(event, n) + b"\n", b'{"event":"heartbeat"}\n', _json_result
    ),
    "sse": EventEncoder(
        SERVER_SENT_EVENTS, lambda event, n: b"id: %d\ndata: %b\n\n" % (n, _json(event, n)), b":\n\n", _json_result
    ),
    "frames": EventEncoder(
        wire.MEDIA_TYPE,
        lambda event, n: msgpack.packb(event, unicode_errors="replace"),
        msgpack.packb({"event": "heartbeat"}),
        _frames_result,
    ),
}
