"""Converts between RocketMQ's messages and the store's. The codec's `properties` has the rules, for whole columns."""

from typing import NamedTuple

import numpy as np
from pydantic_core import from_json, to_json

from rsqldb_server.protocols.common.rows import PRIVATE_MARK, Row
from rsqldb_server.protocols.rocketmq import positions
from rsqldb_storage.codecs.rocketmq import properties, stored
from rsqldb_storage.codecs.rocketmq.properties import KEYS, TAGS
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.store import Topic

UNIQUE_KEY = "UNIQ_KEY"
NOTE = PRIVATE_MARK + "rocketmq"
ESCAPES = ("RSQLDB_KEY_HEX", "RSQLDB_TAG_HEX", "RSQLDB_EMPTY")
_LEFT_OUT = "RSQLDB_LEFT_OUT"
_TRACING = b"MSG_REGION\1DefaultRegion\2TRACE_ON\1true\2"  # A consumer traces only messages that have these.


class ExtraProperties(NamedTuple):
    """The message fields that only RocketMQ has. They are stored as a private header."""

    born_ms: int
    flag: int = 0
    reconsume_times: int = 0

    def text(self) -> str:
        return f"{self.born_ms} {self.flag} {self.reconsume_times}"

    @staticmethod
    def of(headers: dict[str, str], time_ms: int) -> "ExtraProperties":
        try:
            born_ms, flag, reconsume_times = map(int, headers[NOTE].split())
        except (KeyError, ValueError):
            return ExtraProperties(time_ms)
        is_sound = abs(born_ms) < 2**63 and -(2**31) <= min(flag, reconsume_times) <= max(flag, reconsume_times) < 2**31
        return ExtraProperties(born_ms, flag, reconsume_times) if is_sound else ExtraProperties(time_ms)


def to_row(body: bytes, text: str, note: str, time_ms: int) -> Row:
    """From a body, and the text of its properties."""
    found = properties.parse(text)
    value: bytes | None = body or None
    key = found.pop(KEYS, "").encode() or None
    tag = found.pop(TAGS, "").encode() or None
    found.pop("WAIT", None)
    if "RSQLDB_" in text:
        key_hex, tag_hex, is_empty = (found.pop(name, None) for name in ESCAPES)
        value, key, tag = body if is_empty else value, _from_hex(key_hex, key), _from_hex(tag_hex, tag)
    if PRIVATE_MARK in text:
        found = {name: item for name, item in found.items() if not name.startswith(PRIVATE_MARK)}
    found[NOTE] = note
    return value, key, tag, to_json(found), index_keys_of(key, found.get(UNIQUE_KEY, "").encode()), time_ms


def index_keys_of(key: bytes | None, unique_key: bytes | None) -> bytes | None:
    """KEYS may be several, with spaces between them."""
    if key and b" " in key:
        return b"\n".join(filter(None, [*key.split(b" "), unique_key]))
    return unique_key or None


def with_note(headers: dict[str, str], note: ExtraProperties) -> bytes:
    return to_json(headers | {NOTE: note.text()})


def headers_of(packed: bytes | None) -> dict[str, str]:
    """Python can store any bytes there, and one such message must not stop a queue."""
    try:
        headers = from_json(packed) if packed else {}
    except ValueError:
        return {}
    return {name: item for name, item in headers.items() if type(item) is str} if type(headers) is dict else {}


def encode(name: str, topic: Topic, shard: int, messages: Messages, packed_address: bytes) -> bytes:
    """Messages that were read, as a pull or a query gives them. `name` is the client's for the topic."""
    assert messages.offsets is not None
    return encode_at(name, shard, messages, packed_address, positions.of_offset_zero(topic, shard))


def encode_at(name: str, shard: int, messages: Messages, packed_address: bytes, first_position: int) -> bytes:
    assert messages.times is not None
    assert messages.offsets is not None
    headers = list(map(headers_of, messages.headers.to_list())) if messages.headers else [{}] * len(messages)
    notes = np.array(list(map(ExtraProperties.of, headers, messages.times.tolist())), np.int64)
    columns = properties.of_messages(Messages(messages.values, messages.keys, messages.tags)).to_list()
    return stored.encode(
        name,
        messages.values,
        Values.from_list(map(_properties, headers, columns)),
        host=packed_address,
        queue_id=shard,
        offsets=messages.offsets,
        positions=first_position + messages.offsets,
        born_ms=notes[:, 0],
        stored_ms=messages.times,
        flags=notes[:, 1],
        reconsume_times=notes[:, 2],
    )


def _from_hex(code: str | None, otherwise: bytes | None) -> bytes | None:
    try:
        return otherwise if code is None else bytes.fromhex(code.removeprefix("0x"))
    except ValueError:
        return otherwise


def _properties(headers: dict[str, str], key_and_tag: bytes | None) -> bytes:
    """Other protocols allow what RocketMQ's properties cannot hold. That is left out, and counted in one of them."""
    shown = {name: item for name, item in headers.items() if name[:1] != PRIVATE_MARK and name not in (KEYS, TAGS)}
    text = properties.to_text(shown).encode()
    whole = b"".join((_TRACING, text, key_and_tag or b""))
    if len(whole) <= properties.MAX_BYTES and text.count(1) == text.count(2) == len(shown):
        return whole
    entries = [entry + b"\2" for entry in (key_and_tag or b"").split(b"\2") if entry]
    entries += sorted((properties.to_text({name: item}).encode() for name, item in shown.items()), key=len)
    kept, left_out = bytearray(_TRACING), 0
    for entry in entries:
        if entry.count(1) == entry.count(2) == 1 and len(kept) + len(entry) <= properties.MAX_BYTES - 32:
            kept += entry
        else:
            left_out += 1
    return bytes(kept) + properties.to_text({_LEFT_OUT: str(left_out)}).encode()
