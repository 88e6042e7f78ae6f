"""Compressed bodies. A producer compresses each by itself, and says how in the message's sysFlag."""

from __future__ import annotations

import zlib

from rsqldb_storage.codecs.rocketmq.codes import CODEC_BITS, COMPRESSED, MalformedError

MAX_UNPACKED_BYTES = 64 << 20
_CODECS = {0: "zlib", 1: "lz4", 2: "zstd", 3: "zlib"}  # Old clients know only zlib, and set no bits.
_PIECE_BYTES = 1 << 18


def unpack(body: bytes, sys_flag: int, max_bytes: int = MAX_UNPACKED_BYTES) -> bytes:
    """The body as it was before it was compressed, if it was."""
    if not sys_flag & COMPRESSED or not body:
        return body
    codec = _CODECS.get(number := (sys_flag & CODEC_BITS) >> 8)
    if codec is None:
        raise MalformedError(f"a RocketMQ message is compressed with the unknown codec {number}")
    try:
        plain = _inflate(body, max_bytes + 1) if codec == "zlib" else _read_frames(body, codec, max_bytes + 1)
    except (zlib.error, OSError) as error:
        raise MalformedError(f"the {codec} body of a RocketMQ message is damaged: {error}") from None
    if len(plain) > max_bytes:
        raise MalformedError(f"the {codec} body of a RocketMQ message unpacks to more than {max_bytes} bytes")
    return plain


def _inflate(body: bytes, max_bytes: int) -> bytes:
    stream = zlib.decompressobj()
    plain = stream.decompress(body, max_bytes)
    if len(plain) < max_bytes and not stream.eof:
        raise OSError("it is cut short")
    return plain


def _read_frames(body: bytes, codec: str, max_bytes: int) -> bytes:
    import pyarrow as pa

    plain = bytearray()
    with pa.CompressedInputStream(pa.BufferReader(body), codec) as stream:
        while len(plain) < max_bytes and (piece := stream.read(_PIECE_BYTES)):
            plain += piece
    return bytes(plain)
