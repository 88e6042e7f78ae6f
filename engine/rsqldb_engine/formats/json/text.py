"""The text that JSON values hold."""

import polars as pl

from rsqldb_engine.formats.spans import Spans, cut
from rsqldb_engine.formats.value_format import computed, overlay
from rsqldb_storage.common.values import Bytes, Mask

QUOTE = ord('"')

_PLAIN_UNIT = r"u(?:[0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2})"
_SURROGATE_PAIR = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPED_WELL = rf'^(?:[^\\]|\\(?:["\\/bfnrt]|{_PLAIN_UNIT}|{_SURROGATE_PAIR}))*$'
_CONTROLS = {chr(code): f"\\u{code:04x}" for code in range(32)}


def texts(data: Bytes, spans: Spans, present: Mask | None = None) -> pl.Series:
    """The contents of strings, and other values as they are written. A bad escape gives null."""
    quoted = spans.is_filled() & (data[spans.starts] == QUOTE)
    text = pl.Series(cut(data, Spans(spans.starts + quoted, spans.ends - quoted), present))
    escaped = text.str.contains("\\", literal=True).fill_null(False) & pl.Series(quoted)
    return overlay(text, escaped, _unescaped(text.filter(escaped))) if escaped.any() else text


def _unescaped(text: pl.Series) -> pl.Series:
    sound = pl.when(pl.first().str.contains(_ESCAPED_WELL)).then(pl.first().str.replace_many(_CONTROLS))
    return computed(text, ('"' + sound + '"').str.json_decode(pl.String))
