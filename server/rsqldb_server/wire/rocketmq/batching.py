"""A batch send, for the store. Where its messages have the same properties, as is usual, it goes by the column.

The codec's array operations would cost more than all else for the few dozen messages that a batch often has.
"""

import struct
from itertools import chain, repeat

import numpy as np

from rsqldb_server.wire.rocketmq import mapping
from rsqldb_server.wire.rocketmq.mapping import Note
from rsqldb_server.wire.rows import PRIVATE_MARK, Row
from rsqldb_storage.brokers.rocketmq.codec.batches import OVERHEAD_BYTES
from rsqldb_storage.brokers.rocketmq.codec.errors import MalformedError
from rsqldb_storage.brokers.rocketmq.codec.properties import KEYS, MAX_BYTES, TAGS
from rsqldb_storage.brokers.rocketmq.codec.splicing import is_utf8
from rsqldb_storage.messages import Messages, Values

_MAX_BATCH_BYTES = 8 << 20  # Twice what RocketMQ takes. Tiny messages swell tenfold as rows.
_FRONT = struct.Struct(">I8xiI")  # The size, the flag and the body's size.
_PLAIN_IN_JSON = bytes(byte for byte in range(32, 256) if byte not in b'"\\')


def convert(batch: bytes, note: Note, time_ms: int) -> Messages | list[Row]:
    bodies, texts, flags = _cut(batch)
    notes = {flag: Note(note.born_ms, flag, note.reconsume_times).text() for flag in set(flags)}
    if len(notes) == 1 and all(bodies) and (columns := _columns(texts)):
        return _messages(bodies, columns, notes[flags[0]], time_ms)
    return [
        mapping.to_row(body, text.decode(errors="replace"), notes[flag], time_ms)
        for body, text, flag in zip(bodies, texts, flags, strict=True)
    ]


def _cut(batch: bytes) -> tuple[list[bytes], list[bytes], list[int]]:
    if not 0 < len(batch) <= _MAX_BATCH_BYTES:
        raise MalformedError(f"a batch must have at least one message, and at most {_MAX_BATCH_BYTES} bytes")
    bodies, texts, flags = [], [], []
    at, last, front_at, front_bytes = 0, len(batch) - OVERHEAD_BYTES, _FRONT.unpack_from, _FRONT.size
    while at <= last:
        size, flag, body_bytes = front_at(batch, at)
        body_end = at + front_bytes + body_bytes
        if not 0 <= size - body_bytes - OVERHEAD_BYTES <= MAX_BYTES:
            break
        bodies.append(batch[at + front_bytes : body_end])
        at += size
        texts.append(batch[body_end + 2 : at])
        flags.append(flag)
    if at != len(batch):
        raise MalformedError(f"the sizes in a batch do not add up, near its message {len(bodies) + 1}")
    return bodies, texts, flags


def _columns(texts: list[bytes]) -> dict[bytes, list[bytes]] | None:
    """Each property's values, if all messages have the same properties in the same order, and none needs care."""
    ending = b"" if texts[0].endswith(b"\2") else b"\2"  # Clients differ.
    whole, count = (ending + b"\n").join([*texts, b""]), texts[0].count(1)
    if whole.translate(None, _PLAIN_IN_JSON) != (b"\1\2" * count + b"\n") * len(texts) or not is_utf8(whole):
        return None
    parts = whole.replace(b"\2\n", b"\1").replace(b"\2", b"\1").split(b"\1")[:-1]
    names, values = parts[::2], parts[1::2]
    if not all(parts) or names != names[:count] * len(texts) or whole.count(b"\2\n") != len(texts):
        return None
    if any(name.startswith(PRIVATE_MARK) or name in mapping.ESCAPES for name in map(bytes.decode, names[:count])):
        return None
    return {name: values[number::count] for number, name in enumerate(names[:count])}


def _messages(bodies: list[bytes], columns: dict[bytes, list[bytes]], note: str, time_ms: int) -> Messages:
    keys, tags = columns.pop(KEYS.encode(), None), columns.pop(TAGS.encode(), None)
    columns.pop(b"WAIT", None)
    columns[mapping.NOTE.encode()] = [note.encode()] * len(bodies)
    pattern = b"{" + b",".join(b'"' + name.replace(b"%", b"%%") + b'":"%b"' for name in columns) + b"}\n"
    headers = Values.from_lines(pattern * len(bodies) % tuple(chain.from_iterable(zip(*columns.values(), strict=True))))
    unique_keys = columns.get(mapping.UNIQUE_KEY.encode())
    if keys and b" " in b"".join(keys):
        index_keys: Values | None = Values.from_list(map(mapping.index_keys_of, keys, unique_keys or repeat(None)))
    else:
        index_keys = _lines(unique_keys)
    ends = np.cumsum(np.fromiter(chain([-1], map(len, bodies)), np.int64, len(bodies) + 1) + 1)
    values = Values(np.frombuffer(b"\n".join([*bodies, b""]), np.uint8), ends)
    return Messages(values, _lines(keys), _lines(tags), headers, index_keys, np.full(len(bodies), time_ms))


def _lines(items: list[bytes] | None) -> Values | None:
    return None if items is None else Values.from_lines(b"\n".join([*items, b""]))
