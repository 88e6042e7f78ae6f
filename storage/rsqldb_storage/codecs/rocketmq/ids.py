"""A host as messages carry it, and the id of a stored message: its broker's host and a position, in hex."""

from __future__ import annotations

import ipaddress
import re

from rsqldb_storage.codecs.rocketmq.codes import MalformedError

_ID = re.compile(r"[0-9A-Fa-f]{32}(?:[0-9A-Fa-f]{24})?")


def pack_host(ip: str, port: int) -> bytes:
    """8 bytes, or 20 for IPv6."""
    return ipaddress.ip_address(ip).packed + port.to_bytes(4, "big")


def message_id(host: bytes, position: int) -> str:
    return (host + position.to_bytes(8, "big", signed=True)).hex().upper()


def position_of(id_text: str) -> int:
    if not _ID.fullmatch(id_text):
        raise MalformedError(f"{id_text[:60]!r} is not the id of a stored RocketMQ message")
    return int.from_bytes(bytes.fromhex(id_text[-16:]), "big", signed=True)
