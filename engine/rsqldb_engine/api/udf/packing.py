"""Serializes the Python values that users keep as state, as msgpack. Each comes back equal and of the same type."""

from collections import Counter, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import msgpack
import numpy as np

# A stored value names its type by the place in this table, so entries are only ever added, at the end.
_KINDS: tuple[tuple[type, Callable[[Any], Any], Callable[[Any], Any]], ...] = (
    (tuple, list, tuple),
    # Sorted, so that equal sets have equal bytes in every process: SQL takes an accumulator back by its bytes.
    (set, lambda items: sorted(items, key=packer()), set),
    (frozenset, lambda items: sorted(items, key=packer()), frozenset),
    (deque, lambda items: [list(items), items.maxlen], lambda plain: deque(*plain)),
    (Counter, dict, Counter),
    (datetime, datetime.isoformat, datetime.fromisoformat),
    (date, date.isoformat, date.fromisoformat),
    (time, time.isoformat, time.fromisoformat),
    (timedelta, lambda span: [span.days, span.seconds, span.microseconds], lambda plain: timedelta(*plain)),
    (Decimal, str, Decimal),
    (int, hex, lambda text: int(text, 16)),  # Only those beyond 64 bits get here.
)
_TAGS = {kind: (msgpack.ExtType(place, b""), plain) for place, (kind, plain, _) in enumerate(_KINDS)}


def packer() -> Callable[[Any], bytes]:
    """For one thread."""
    pack: Callable[[Any], bytes] = msgpack.Packer(default=_tagged, strict_types=True).pack
    return pack


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, list_hook=_untagged, strict_map_key=False)


def _tagged(value: Any) -> Any:
    if type(value) in _TAGS:
        tag, plain = _TAGS[type(value)]
        return [tag, plain(value)]
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(
        f"state cannot hold a {type(value).__name__}, only None, numbers, text, bytes and times, "
        "and lists, tuples, dicts, sets, deques and Counters of those"
    )


def _untagged(items: list[Any]) -> Any:
    return _KINDS[items[0].code][2](items[1]) if items and type(items[0]) is msgpack.ExtType else items
