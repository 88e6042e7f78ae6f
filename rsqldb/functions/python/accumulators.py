"""An aggregate's class at work. Its objects travel and are stored as msgpack of their attributes.

A call is three steps: `add` puts one row into a new object, so that a row that raises fails alone; the operator merges
the objects of a group; and `result` reads the last one.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import msgpack

from rsqldb_engine.errors import JobError

FORMAT = 1

_EXTENSIONS: tuple[tuple[type, Callable[[Any], Any], Callable[[Any], Any]], ...] = (
    (tuple, list, tuple),
    # A row is taken back by its bytes, which must not depend on the order of a set in this process.
    (set, lambda items: sorted(items, key=_pack), set),
    (Counter, dict, Counter),
    (int, str, int),
    (Decimal, str, Decimal),
    (datetime, datetime.isoformat, datetime.fromisoformat),
    (date, date.isoformat, date.fromisoformat),
    (time, time.isoformat, time.fromisoformat),
    (timedelta, lambda length: [length.days, length.seconds, length.microseconds], lambda parts: timedelta(*parts)),
)
"""A type's place is its stored code."""
_CODES = {kind: code for code, (kind, _, _) in enumerate(_EXTENSIONS)}


class MergeError(Exception):
    """A merge raised earlier, so the group has no result."""


@dataclass(frozen=True)
class Accumulator:
    kind: Any

    def add(self, *arguments: Any) -> bytes:
        accumulator = self.kind()
        accumulator.add(*arguments)
        return self._store(accumulator)

    def merge(self, stored: Sequence[bytes]) -> bytes:
        """It stores a failure in place of the attributes."""
        try:
            merged = self._load(stored[0])
            for other in stored[1:]:
                merged.merge(self._load(other))
            return self._store(merged)
        except JobError:
            raise
        except Exception as fault:
            return _pack([FORMAT, str(fault) if isinstance(fault, MergeError) else f"{type(fault).__name__}: {fault}"])

    def result(self, stored: bytes | None) -> Any:
        return (self.kind() if stored is None else self._load(stored)).result()

    def _store(self, accumulator: Any) -> bytes:
        if is_dataclass(accumulator) and not hasattr(accumulator, "__dict__"):
            return _pack([FORMAT, {field.name: getattr(accumulator, field.name) for field in fields(accumulator)}])
        return _pack([FORMAT, vars(accumulator)])

    def _load(self, stored: bytes) -> Any:
        version, attributes = _unpack(stored)
        if version > FORMAT:
            raise JobError(f"an aggregate's state has format {version}, written by a newer RSQLDB; upgrade to run it")
        if isinstance(attributes, str):
            raise MergeError(attributes)
        accumulator = self.kind()
        for name, value in attributes.items():
            setattr(accumulator, name, value)
        return accumulator


def _pack(value: Any) -> bytes:
    packed: bytes = msgpack.Packer(default=_extended, strict_types=True, buf_size=256).pack(value)
    return packed


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_restored, strict_map_key=False)


def _extended(value: Any) -> Any:
    if (code := _CODES.get(type(value))) is None:
        raise TypeError(f"an aggregate cannot keep a {type(value).__name__}; use numbers, text, lists, sets and dicts")
    return msgpack.ExtType(code, _pack(_EXTENSIONS[code][1](value)))


def _restored(code: int, data: bytes) -> Any:
    return _EXTENSIONS[code][2](_unpack(data))
