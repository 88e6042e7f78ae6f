"""A message's properties, `name \\1 value \\2 ...`, to and from the key, tag and headers of `Messages`.

KEYS, whole, is the key; TAGS is the tag; the rest are headers. An empty body is a missing value. What properties
cannot hold (an empty or binary key or tag, an empty value) travels in properties of our own.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import numpy as np

from rsqldb_storage.codecs.rocketmq.codes import MalformedError
from rsqldb_storage.codecs.rocketmq.splicing import ByteRanges, is_utf8, read_at, weave, weave_values
from rsqldb_storage.common.values import Integers, Mask, Values
from rsqldb_storage.messages import PLAIN_IN_JSON, Messages

T = TypeVar("T")

KEYS, TAGS = "KEYS", "TAGS"
MAX_BYTES = 32767
_HEX = {KEYS: "RSQLDB_KEY_HEX", TAGS: "RSQLDB_TAG_HEX"}
_EMPTY = "RSQLDB_EMPTY"
_NOT_HEADERS = (KEYS, TAGS, "WAIT", _EMPTY, *_HEX.values())


def parse(text: str) -> dict[str, str]:
    """One message's properties. Like RocketMQ, it passes over one that lacks a name or a value."""
    found = {}
    for entry in text.split("\2"):
        name, _, value = entry.partition("\1")
        if name and value:
            found[name] = value
    return found


def to_text(properties: Mapping[str, str]) -> str:
    return "".join(f"{name}\1{value}\2" for name, value in properties.items())


class Entries:
    """An index of a batch's properties: the position of each name and value."""

    def __init__(self, properties: Values) -> None:
        self._count = len(properties)
        self._data = data = properties.data.copy()
        data[properties.offsets[1:] - 1] = 2
        ends = np.flatnonzero(data == 2)
        starts = np.concatenate(([0], ends + 1))[:-1]
        ones = np.append(np.flatnonzero(data == 1), len(data))
        is_regular = len(ones) - 1 == len(filled := np.flatnonzero(starts < ends))
        starts, ends = starts[filled], ends[filled]
        middles = ones[:-1]
        if not (is_regular and (starts <= middles).all() and (middles < ends).all()):
            middles = ones[ones.searchsorted(starts)]
        sound = (starts < middles) & (middles < ends - 1)
        self._starts, self._middles, self._ends = starts[sound], middles[sound], ends[sound]
        self._name_sizes = self._middles - self._starts
        self._rows = np.repeat(np.arange(self._count), np.diff(self._starts.searchsorted(properties.offsets)))

    def column(self, name: str) -> Values | None:
        """The value of that property in each message; None if no message has it."""
        found = np.flatnonzero(self._named([name]))
        if not len(found):
            return None
        starts, sizes = np.zeros((2, self._count), np.int64)
        starts[self._rows[found]] = self._middles[found] + 1
        sizes[self._rows[found]] = self._ends[found] - self._middles[found] - 1
        return ByteRanges(self._data, starts, sizes).to_values(sizes == 0)

    def as_json(self, dropped: Collection[str]) -> Values | None:
        """For each message, an object of the properties that are not dropped, or a missing value if none is left."""
        kept = np.flatnonzero(~self._named(dropped))
        if not len(kept):
            return None
        rows, sizes = self._rows[kept], self._ends[kept] + 1 - self._starts[kept]
        data = ByteRanges(self._data, self._starts[kept], sizes).joined()
        row_sizes = np.bincount(rows, sizes, self._count).astype(np.int64)
        text = data.tobytes()
        if text.translate(None, PLAIN_IN_JSON) != b"\1\2" * len(kept) or not is_utf8(text):
            ends = np.cumsum(row_sizes)
            return Values.from_list(_to_json(text[end - size : end]) for end, size in zip(ends, row_sizes, strict=True))
        has_any = row_sizes > 0
        rests = ByteRanges(data, np.cumsum(row_sizes) - row_sizes, row_sizes - has_any)
        parts = [ByteRanges.constant(b'{"', has_any), rests, ByteRanges.constant(b'"}', has_any)]
        text = weave([*parts, ByteRanges.constant(b"\n", np.ones_like(has_any))]).tobytes()
        lines = Values.from_lines(text.replace(b"\1", b'":"').replace(b"\2", b'","'))
        return Values(lines.data, lines.offsets, None if has_any.all() else ~has_any)

    def to_messages(
        self, bodies: Values, times: Integers | None, offsets: Integers | None, dropped: Collection[str] | None
    ) -> Messages:
        """With None for `dropped`, there are no headers at all."""
        missing = bodies.lengths() == 0
        if missing.any() and (marks := self.column(_EMPTY)) is not None:
            missing &= marks.is_missing()
        values = Values(bodies.data, bodies.offsets, missing if missing.any() else None)
        headers = None if dropped is None else self.as_json([*_NOT_HEADERS, *dropped])
        return Messages(values, _text_or_hex(self, KEYS), _text_or_hex(self, TAGS), headers, None, times, offsets)

    def _named(self, names: Collection[str]) -> Mask:
        found = np.zeros(len(self._starts), np.bool_)
        raw_names = [name.encode() for name in names]
        for size in set(map(len, raw_names)):
            if len(alike := np.flatnonzero(self._name_sizes == size)):
                # With the separator, as numpy would pass over zeros at a name's end.
                present = read_at(self._data, self._starts[alike], f"S{size + 1}")
                found[alike] = np.any([present == name + b"\1" for name in raw_names if len(name) == size], axis=0)
        return found


def to_messages(
    bodies: Values,
    properties: Values,
    times: Integers | None = None,
    offsets: Integers | None = None,
    *,
    dropped: Collection[str] = (),
) -> Messages:
    """The properties named in `dropped` are left out of the headers."""
    return Entries(properties).to_messages(bodies, times, offsets, dropped)


def of_messages(messages: Messages) -> Values:
    """Each message's properties. A header that they cannot hold raises MalformedError."""
    count = len(messages)
    parts = [] if messages.headers is None else [ByteRanges.of(_of_headers(messages.headers))]
    for name, column in ((KEYS, messages.keys), (TAGS, messages.tags)):
        if column is not None:
            parts += _of_column(name, column)
    if (is_empty := (messages.values.lengths() == 0) & ~messages.values.is_missing()).any():
        parts.append(ByteRanges.constant(to_text({_EMPTY: "true"}).encode(), is_empty))
    return weave_values(parts) if parts and count else Values.repeat(b"", count)


def malformed(messages: Messages) -> Mask:
    """The messages for which `of_messages` would raise."""
    if messages.headers is None or _converts(_of_headers, messages.headers):
        return np.zeros(len(messages), np.bool_)
    return np.array([not _converts(_of_object, item) for item in messages.headers.to_list()])


def _converts(convert: Callable[[T], object], headers: T) -> bool:
    try:
        convert(headers)
    except MalformedError:
        return False
    return True


def _to_json(text: bytes) -> str | None:
    found = parse(text.decode(errors="replace"))
    return json.dumps(found, ensure_ascii=False, separators=(",", ":")) if found else None


def _text_or_hex(entries: Entries, name: str) -> Values | None:
    texts, in_hex = entries.column(name), entries.column(_HEX[name])
    if in_hex is None:
        return texts
    plain = [None] * len(in_hex) if texts is None else texts.to_list()
    return Values.from_list(
        _from_hex(code) if code else text for text, code in zip(plain, in_hex.to_list(), strict=True)
    )


def _from_hex(code: bytes) -> bytes:
    try:
        return bytes.fromhex(code.decode().removeprefix("0x"))
    except ValueError:
        return code


def _of_column(name: str, column: Values) -> list[ByteRanges]:
    present = ~column.is_missing()
    if _is_text(column.data.tobytes()) and column.lengths()[present].all():
        opening = ByteRanges.constant(f"{name}\1".encode(), present)
        return [opening, ByteRanges.of(column), ByteRanges.constant(b"\2", present)]
    return [ByteRanges.of(Values.from_list(_entry(name, item) for item in column.to_list()))]


def _entry(name: str, item: bytes | None) -> str:
    if item is None:
        return ""
    return to_text({name: item.decode()} if item and _is_text(item) else {_HEX[name]: f"0x{item.hex()}"})


def _is_text(data: bytes) -> bool:
    return b"\1" not in data and b"\2" not in data and is_utf8(data)


def _of_headers(headers: Values) -> Values:
    text = headers.data.tobytes()
    if b"\\" not in text and _is_text(text):  # With no escapes, every quote is one of JSON's own.
        for old, new in (('":"', "\1"), ('": "', "\1"), ('","', "\2"), ('", "', "\2"), ('"}\n', "\2\n")):
            text = text.replace(old.encode(), new.encode())
        text = (b"\n" + text).replace(b"\n{}", b"\n").replace(b'\n{"', b"\n")[1:]
        if b'"' not in text and len(lines := Values.from_lines(text)) == len(headers):
            return lines
    return Values.from_list(_of_object(item) for item in headers.to_list())


def _of_object(item: bytes | None) -> bytes:
    try:
        found = {name: value for name, value in json.loads(item or b"{}").items() if value is not None}
        text = to_text(found).encode(errors="replace")
    except (ValueError, AttributeError, RecursionError):
        raise MalformedError(f"a message's headers are not a JSON object: {(item or b'')[:60]!r}") from None
    if text.count(1) != len(found) or text.count(2) != len(found):
        raise MalformedError("a header holds the character U+0001 or U+0002, which RocketMQ's properties cannot")
    return text
