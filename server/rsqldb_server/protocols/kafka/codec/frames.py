"""Requests from bytes and replies to bytes, by the protocol's schemas and the field codecs of kafka-python.

Its own decoder of whole messages trusts its peer: it takes varints of any length and nulls anywhere, and copies the
rest of the frame for each tagged field. So the walk over a schema is here, where every read is checked and counted.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from kafka.protocol.api_key import ApiKey
from kafka.protocol.schemas import BaseField, StructField, load_json
from kafka.protocol.schemas.fields.codecs import Int32, String, UnsignedVarInt32

Fields: TypeAlias = Any
"""A decoded structure, with an attribute for each field of any version, named as in the schema but in snake case."""
Reply: TypeAlias = dict[str, Any]
"""Fields by name. Those left out take their defaults, and those that the version lacks are ignored."""

MAX_READS = 200_000  # An entry of one byte becomes an object of a hundred, so the size of a frame is no bound.
MAX_STRING_BYTES = 32_767  # Compact strings could be longer, but then not be sent back in an older version.
_HEADER = struct.Struct(">ihhi")


class Schema(NamedTuple):
    """One structure in one version."""

    fields: list[tuple[Any, Schema | None]]  # Those on the wire, in order, each with its entries' schema if it has one.
    defaults: dict[str, Any]
    version: int
    is_flexible: bool


class KafkaRequest(NamedTuple):
    api: str
    version: int
    correlation_id: int
    client_id: str
    body: Fields  # None in a version that is newer than the schemas.


class _Reader:
    def __init__(self, frame: bytes) -> None:
        self._frame, self._at, self._reads = frame, 0, 0

    def read(self, size_bytes: int) -> bytes:
        start, self._at, self._reads = self._at, self._at + size_bytes, self._reads + 1
        if not start <= self._at <= len(self._frame):
            raise ValueError("a field runs past the end of the frame")
        if self._reads > MAX_READS:
            raise ValueError("the request has too many entries")
        return self._frame[start : self._at]


def decode_request(frame: bytes) -> KafkaRequest:
    """From a frame with its length. Raises ValueError if it is malformed, or of a kind without a schema."""
    reader = _Reader(frame)
    _, key, version, correlation_id = _HEADER.unpack(reader.read(_HEADER.size))
    api, client_id = ApiKey(key).name, String().decode(reader) or ""
    if not 0 <= version <= _source(api + "Request")[1]:
        if api != "ApiVersions":
            raise ValueError(f"{api} has no version {version}")
        return KafkaRequest(api, version, correlation_id, client_id, None)
    layout = schema(api + "Request", version)
    _skip_tags(layout, reader)
    return KafkaRequest(api, version, correlation_id, client_id, _decode(layout, reader))


def encode_reply(request: KafkaRequest, reply: Reply) -> bytes:
    """With its length in front."""
    layout = schema(request.api + "Response", request.version)
    # A client reads the header of ApiVersions before it knows which versions we speak, so that one never changed.
    parts = [b"", Int32.encode(request.correlation_id), bytes(layout.is_flexible and request.api != "ApiVersions")]
    _encode(layout, reply, parts)
    parts[0] = Int32.encode(sum(map(len, parts)))
    return b"".join(parts)


def subscribed_topics(metadata: bytes) -> list[str]:
    """From what a consumer sends when it joins. Every version begins like the first."""
    reader = _Reader(metadata)
    reader.read(2)
    topics: list[str] = _decode(schema("ConsumerProtocolSubscription", 0), reader).topics
    return topics


def key_of(api: str) -> int:
    return int(ApiKey[api])


@cache
def schema(name: str, version: int) -> Schema:
    message, _, first_flexible = _source(name)
    return _schema(message, version, 0 <= first_flexible <= version)


@cache
def _source(name: str) -> tuple[Any, int, int]:
    """A message's fields, its last version, and its first with compact lengths and tagged fields, or -1."""
    try:
        source = load_json(name)
    except FileNotFoundError:
        raise ValueError(f"a {name} is not for a broker like this one") from None
    valid, flexible = (BaseField.parse_versions(source[kind]) for kind in ("validVersions", "flexibleVersions"))
    return StructField(source), valid[1], flexible[0]


def _schema(structure: Any, version: int, is_flexible: bool) -> Schema:
    fields = [
        (field, _schema(field, version, is_flexible) if field.is_struct() or field.is_struct_array() else None)
        for field in structure.untagged_fields(version)
    ]
    defaults = {name: None if field.is_struct() else field.default for name, field in structure.fields.items()}
    return Schema(fields, defaults, version, is_flexible)


def _decode(layout: Schema, reader: _Reader) -> Fields:
    found = dict(layout.defaults)
    for field, inner in layout.fields:
        if inner is None:
            value = field.decode(reader, layout.version, layout.is_flexible)
        elif field.is_array():
            count = UnsignedVarInt32.decode(reader) - 1 if layout.is_flexible else Int32.decode(reader)
            value = None if count < 0 else [_decode(inner, reader) for _ in range(count)]
        else:
            is_null = field.nullable_for_version_q(layout.version) and reader.read(1) == b"\xff"
            value = None if is_null else _decode(inner, reader)
        if type(value) is not int:
            _check(field, value, layout.version)
        found[field.name] = value
    _skip_tags(layout, reader)
    return SimpleNamespace(**found)


def _check(field: Any, value: object, version: int) -> None:
    if value is None and field.nullable_for_version_q(version):
        return
    for entry in value if isinstance(value, list) else [value]:
        if entry is None and not field.type_str.endswith("uuid"):  # The library gives None for an ID of zeros.
            raise ValueError(f"{field.name} is null")
        if isinstance(entry, str) and len(entry.encode()) > MAX_STRING_BYTES:
            raise ValueError(f"{field.name} is too long")


def _skip_tags(layout: Schema, reader: _Reader) -> None:
    for _ in range(UnsignedVarInt32.decode(reader) if layout.is_flexible else 0):
        UnsignedVarInt32.decode(reader)
        reader.read(UnsignedVarInt32.decode(reader))


def _encode(layout: Schema, reply: Mapping[str, Any], parts: list[bytes]) -> None:
    for field, inner in layout.fields:
        value = reply.get(field.name, layout.defaults[field.name])
        if type(value) is list and field.type_str == "records":  # In parts, as they are large.
            parts += [_length(layout, sum(map(len, value))), *value]
        elif inner is None or (value is None and field.is_array()):
            parts.append(field.encode(value, layout.version, layout.is_flexible))
        elif field.is_array():
            parts.append(_length(layout, len(value)))
            for entry in value:
                _encode(inner, entry, parts)
        else:
            parts.append(b"\xff")  # The only lone structures are optional, and no reply of ours has one.
    if layout.is_flexible:
        parts.append(b"\0")


def _length(layout: Schema, length: int) -> bytes:
    written: bytes = UnsignedVarInt32.encode(length + 1) if layout.is_flexible else Int32.encode(length)
    return written
