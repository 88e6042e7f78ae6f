"""Converts a request's body to message values."""

import codecs
import re
import struct
import threading
from contextlib import ExitStack

import polars as pl

from rsqldb.client.producer import Destination
from rsqldb_engine.core.memory import BUDGET
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError
from rsqldb_storage.messages import Values

_ARROW_STARTS = (b"\xff\xff\xff\xff", b"ARROW1\0\0")
_ONE_DOCUMENT = re.compile(rb"\s*(\[\s*[{\n]|\{[ \t\r]*\n)")
_PIECE_BYTES = 4 << 20
_large_table = threading.RLock()
"""Tables of more than a piece take turns, as a body's own size does not tell what it needs."""


def values_of(body: bytes, media_type: str, target: Destination, settings: ServerSettings) -> Values:
    if "apache.arrow" in media_type or body.startswith(_ARROW_STARTS):
        return _from_arrow(body, target, settings)
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise HttpError(400, "the body is UTF-16; send it as UTF-8")
    body = body.removeprefix(codecs.BOM_UTF8)
    if media_type.startswith("application/json") and _ONE_DOCUMENT.match(body):
        raise HttpError(400, "each line is one message, so send JSON Lines, not an array or indented JSON")
    if len(body) > settings.max_body_messages:
        _check_count(body.count(b"\n") + (not body.endswith(b"\n")), settings)
    return Values.from_lines(body.replace(b"\r\n", b"\n") if b"\r" in body else body)


def _from_arrow(body: bytes, target: Destination, settings: ServerSettings) -> Values:
    import pyarrow as pa

    from rsqldb_server.http.requests import arrow_bodies

    limit_bytes = min(settings.max_result_bytes, max(settings.max_body_bytes, BUDGET.limit_bytes // 8))
    too_large = HttpError(413, f"an Arrow table may unpack to at most {limit_bytes:,} bytes; send it in parts")
    unreadable = (pa.ArrowException, OSError, ValueError, EOFError, struct.error)
    with ExitStack() as turn:
        try:
            if arrow_bodies.unpacks_to_more(body, _PIECE_BYTES):
                if arrow_bodies.unpacks_to_more(body, limit_bytes):
                    raise too_large
                turn.enter_context(_large_table)
            table = arrow_bodies.read_table(body)
            _check_count(table.num_rows, settings)
            if (size_bytes := arrow_bodies.expanded_bytes(table)) > limit_bytes:
                raise too_large
            if size_bytes > _PIECE_BYTES:
                turn.enter_context(_large_table)
            frame = pl.DataFrame(table)
        except (*unreadable, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise HttpError(400, f"the body is not an Arrow table that can be read: {error}") from None
        parts, encoded_bytes = [], 0
        for piece in frame.iter_slices(max(frame.height * _PIECE_BYTES // max(size_bytes, 1), 1)):
            for part in target.encoded(piece):
                parts.append(part)
                if (encoded_bytes := encoded_bytes + len(part.data)) > limit_bytes:
                    raise too_large
        return parts[0] if len(parts) == 1 else Values.concat(parts)


def _check_count(messages: int, settings: ServerSettings) -> None:
    if messages > (limit := settings.max_body_messages):
        raise HttpError(413, f"a body may have at most {limit:,} messages (max_body_messages); send it in parts")
