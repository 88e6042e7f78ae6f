"""Debezium's placeholder for a long value that an update left unchanged, which PostgreSQL does not log."""

import base64
import hashlib
import json
import uuid

import polars as pl

from rsqldb_engine.formats.json.writer import plain_text

_TEXT = "__debezium_unavailable_value"
_BASE64 = base64.b64encode(_TEXT.encode()).decode()
_UUID = str(uuid.UUID(bytes=hashlib.md5(_TEXT.encode(), usedforsecurity=False).digest(), version=3))
_NESTED = [
    json.dumps(value, separators=(",", ":"))
    for value in ([_TEXT], [_BASE64], [_UUID], list(_TEXT.encode()), {_TEXT: _TEXT})
]

JSON_SPELLINGS = [*_NESTED, *map(json.dumps, (_TEXT, _BASE64, *_NESTED))]
"""How it stands in a message: for text, bytes, arrays and an hstore."""


def may_be_unavailable(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Binary | pl.List | pl.Map)


def is_unavailable(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Whether a decoded value is the placeholder."""
    if dtype == pl.Binary:
        return value.eq_missing(_TEXT.encode())
    return plain_text(value, dtype, None).is_in([_TEXT, _BASE64, *_NESTED]).fill_null(False)
