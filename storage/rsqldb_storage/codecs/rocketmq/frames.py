"""A request or a reply, and its frame: length, kind and length of the header, header, body."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rsqldb_storage.codecs.rocketmq.codes import MalformedError

VERSION = 479  # How release 5.3.3 numbers itself.
MAX_FRAME_BYTES = 16 << 20  # What RocketMQ's own peers take.
MAX_HEADER_BYTES = 1 << 20
REPLY, ONE_WAY = 1, 2

_JSON, _BINARY = 0, 1
_JAVA = 0  # Some requests are refused to clients in other languages.
_LENGTHS = struct.Struct(">iI")
_FIXED = struct.Struct(">hBhiiI")  # Code, language, version, opaque, flag, the remark's length.
_SHORT, _INT = struct.Struct(">H"), struct.Struct(">I")


@dataclass(slots=True)
class Command:
    """A request or a reply. RocketMQ calls it a RemotingCommand."""

    code: int
    fields: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    remark: str = ""
    opaque: int = 0  # Pairs a reply with its request.
    flag: int = 0
    version: int = VERSION
    is_binary: bool = True  # Whether the header travels in binary rather than as JSON.

    @property
    def is_reply(self) -> bool:
        return bool(self.flag & REPLY)

    @property
    def is_one_way(self) -> bool:
        return bool(self.flag & ONE_WAY)

    def reply(
        self, code: int = 0, fields: Mapping[str, object] | None = None, body: bytes = b"", remark: str = ""
    ) -> Command:
        return Command(code, as_fields(fields or {}), body, remark, self.opaque, REPLY, VERSION, self.is_binary)

    def text(self, name: str) -> str:
        if name not in self.fields:
            raise MalformedError(f"a RocketMQ frame with code {self.code} lacks the field '{name}'")
        return self.fields[name]

    def integer(self, name: str, default: int | None = None) -> int:
        """A field as a number of 64 bits."""
        try:
            if -(2**63) <= (number := int(self.fields[name])) < 2**63:
                return number
        except KeyError:
            return int(self.text(name)) if default is None else default
        except ValueError:
            pass
        raise MalformedError(f"the field '{name}' of a RocketMQ frame is no whole number: {self.fields[name][:40]!r}")


def as_fields(values: Mapping[str, object]) -> dict[str, str]:
    """Each value as Java would print it. None is left out."""
    return {
        name: "true" if value is True else "false" if value is False else str(value)
        for name, value in values.items()
        if value is not None
    }


def encode(command: Command) -> bytes:
    header = _binary_header(command) if command.is_binary else _json_header(command)
    lengths = _LENGTHS.pack(4 + len(header) + len(command.body), command.is_binary << 24 | len(header))
    return b"".join((lengths, header, command.body))


class FrameReader:
    """Cuts a stream of bytes into commands. After a MalformedError, the stream is of no further use."""

    def __init__(self, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self.max_frame_bytes = max_frame_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> Iterator[Command]:
        """The commands that are now whole. Those that the caller does not take come again with the next call."""
        self._buffer += data
        return iter(self._next, None)

    def _next(self) -> Command | None:
        buffer = self._buffer
        if len(buffer) < _LENGTHS.size:
            return None
        size, _ = _sizes(buffer)
        if size > self.max_frame_bytes:
            raise MalformedError(f"a RocketMQ frame has {size} bytes, and the limit is {self.max_frame_bytes}")
        if len(buffer) < 4 + size:
            return None
        with memoryview(buffer) as view:
            frame = bytes(view[: 4 + size])
        del buffer[: 4 + size]
        return decode(frame)


def decode(frame: bytes) -> Command:
    """One whole frame, with its length."""
    try:
        body_at = 8 + _sizes(frame)[1]
        return (_from_binary if frame[4] == _BINARY else _from_json)(frame[8:body_at], frame[body_at:])
    except (ValueError, struct.error, RecursionError) as error:
        raise MalformedError(f"the header of a RocketMQ frame is malformed: {error}") from None


def _sizes(frame: bytes | bytearray) -> tuple[int, int]:
    """Of all that follows the length, and of the header."""
    size, mark = _LENGTHS.unpack_from(frame)
    header_bytes = mark & 0xFFFFFF
    if mark >> 24 > _BINARY or header_bytes > size - 4 or header_bytes > MAX_HEADER_BYTES:
        raise MalformedError(f"the bytes {frame[:8].hex(' ')} do not begin a frame of RocketMQ's protocol")
    return size, header_bytes


def _binary_header(command: Command) -> bytes:
    parts: list[bytes] = []
    for name, value in command.fields.items():
        raw_name, raw_value = name.encode(), value.encode()
        parts += (_SHORT.pack(len(raw_name)), raw_name, _INT.pack(len(raw_value)), raw_value)
    fields, remark = b"".join(parts), command.remark.encode(errors="replace")
    fixed = _FIXED.pack(command.code, _JAVA, command.version, command.opaque, command.flag, len(remark))
    return b"".join((fixed, remark, _INT.pack(len(fields)), fields))


def _from_binary(header: bytes, body: bytes) -> Command:
    code, _, version, opaque, flag, remark_bytes = _FIXED.unpack_from(header)
    at = _FIXED.size + remark_bytes
    remark = header[_FIXED.size : at].decode()
    end = at + 4 + _INT.unpack_from(header, at)[0]
    at += 4
    fields = {}
    while at < end:
        name_end = at + 2 + _SHORT.unpack_from(header, at)[0]
        value_end = name_end + 4 + _INT.unpack_from(header, name_end)[0]
        fields[header[at + 2 : name_end].decode()] = header[name_end + 4 : value_end].decode()
        at = value_end
    if at != end or end > len(header):
        raise ValueError("a field runs past its end")
    return Command(code, fields, body, remark, opaque, flag, version, True)


def _json_header(command: Command) -> bytes:
    header = {
        "code": command.code,
        "extFields": command.fields,
        "flag": command.flag,
        "language": "JAVA",
        "opaque": command.opaque,
        "remark": command.remark or None,
        "version": command.version,
    }
    return _to_json(header).encode()


def _from_json(text: bytes, body: bytes) -> Command:
    whole = text.decode().strip(" \t\r\n")
    header, end = _parse_json(whole)
    if end < len(whole):
        raise ValueError("something follows its JSON")
    if type(header) is not dict or "code" not in header:
        raise ValueError("it is no JSON object with a code")
    code, opaque, flag, version = (
        header["code"],
        header.get("opaque", 0),
        header.get("flag", 0),
        header.get("version", 0),
    )
    for number in (code, opaque, flag, version):
        if type(number) is not int or not -(2**31) <= number < 2**31:
            raise ValueError("its code, opaque, flag and version must be whole numbers of 32 bits")
    fields, remark = header.get("extFields") or {}, header.get("remark") or ""
    if type(fields) is not dict or type(remark) is not str:
        raise ValueError("its extFields must be an object, and its remark text")
    try:
        "".join(fields.values())
    except TypeError:  # The C++ client sends numbers bare.
        fields = as_fields(fields)
    if b"\\ud" in text or b"\\uD" in text:  # Half a surrogate pair could be neither stored nor sent on.
        "".join([*fields, *fields.values(), remark]).encode()
    return Command(code, fields, body, remark, opaque, flag, version, False)


_to_json = json.JSONEncoder(separators=(",", ":")).encode
_parse_json = json.JSONDecoder(strict=False).raw_decode
