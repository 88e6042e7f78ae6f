"""The format of storage's small records: a CRC-32, a version and msgpack."""

from __future__ import annotations

from typing import Any

import msgpack
from zlib_ng.zlib_ng import crc32

from rsqldb_storage.common.disk import Buffer
from rsqldb_storage.errors import CorruptionError, StorageError

VERSION = 2


def pack(content: Any) -> bytes:
    body: bytes = bytes([VERSION]) + msgpack.packb(content)
    return crc32(body).to_bytes(4, "little") + body


def unpack(data: Buffer, place: object) -> Any:
    if len(data) < 5 or crc32(data[4:]) != int.from_bytes(data[:4], "little"):
        raise CorruptionError(f"{place} is damaged: its CRC does not match")
    check_version(data[4], place)
    return msgpack.unpackb(data[5:], strict_map_key=False)


def check_version(version: int, place: object) -> None:
    if version > VERSION:
        raise StorageError(f"{place} has format {version}, and this release reads up to {VERSION}: upgrade rsqldb")
