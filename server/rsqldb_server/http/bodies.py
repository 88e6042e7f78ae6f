"""Converts a request's body to message values."""

import codecs
import re

import polars as pl

from rsqldb.client.producer import Destination
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError
from rsqldb_storage.messages import Values

_ARROW_STARTS = (b"\xff\xff\xff\xff", b"ARROW1\0\0")
_ONE_DOCUMENT = re.compile(rb"\s*(\[\s*[{\n]|\{[ \t\r]*\n)")


def values_of(body: bytes, media_type: str, target: Destination, settings: ServerSettings) -> Values:
    if "apache.arrow" in media_type or body.startswith(_ARROW_STARTS):
        parts = list(target.encoded(_table(body, settings)))
        return parts[0] if len(parts) == 1 else Values.concat(parts)
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise HttpError(400, "the body is UTF-16; send it as UTF-8")
    body = body.removeprefix(codecs.BOM_UTF8)
    if media_type.startswith("application/json") and _ONE_DOCUMENT.match(body):
        raise HttpError(400, "each line is one message, so send JSON Lines, not an array or indented JSON")
    return Values.from_lines(body.replace(b"\r\n", b"\n") if b"\r" in body else body)


def _table(body: bytes, settings: ServerSettings) -> pl.DataFrame:
    import pyarrow as pa

    try:
        table = (pa.ipc.open_file if body.startswith(b"ARROW1") else pa.ipc.open_stream)(body).read_all()
        if table.num_rows > settings.max_body_bytes or table.nbytes > settings.max_result_bytes:
            raise HttpError(413, "this Arrow table is too large once it is unpacked; send it in parts")
        table.validate(full=True)
        return pl.DataFrame(table)
    except (pa.ArrowException, OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise HttpError(400, f"the body is not an Arrow table that can be read: {error}") from None
