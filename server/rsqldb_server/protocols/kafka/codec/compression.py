"""Decompresses a batch's records, up to a limit."""

from collections.abc import Iterator

import pyarrow as pa

from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_storage.common.varints import read_unsigned

_CODECS = {1: "gzip", 2: "snappy", 3: "lz4", 4: "zstd"}
_CHUNK_BYTES = 1 << 18
_LEAST_BLOCK_BYTES = 1024  # What an empty block counts as, since it takes time too.
_XERIAL_MAGIC = b"\x82SNAPPY\0"
_XERIAL_HEADER_BYTES = 16


class Unpacker:
    """Decompresses the batches of one request, which share the limit."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._used_bytes = max_bytes, 0

    def unpack(self, codec: int, packed: bytes) -> bytes:
        if codec not in _CODECS:
            raise RefusedError(Code.UNSUPPORTED_COMPRESSION_TYPE, f"there is no compression of number {codec}")
        name = _CODECS[codec]
        try:
            return b"".join(self._from_snappy(packed) if name == "snappy" else self._from_stream(name, packed))
        except (pa.ArrowException, OSError, ValueError, IndexError) as error:
            raise RefusedError(Code.INVALID_RECORD, f"the batch is not valid {name}: {error}") from None

    def _from_stream(self, codec: str, packed: bytes) -> Iterator[bytes]:
        self._use(0)
        with pa.CompressedInputStream(pa.BufferReader(packed), codec) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                self._use(len(chunk))
                yield chunk

    def _from_snappy(self, packed: bytes) -> Iterator[bytes]:
        for block in _snappy_blocks(packed):
            size_bytes, _ = read_unsigned(block, 0)
            self._use(max(size_bytes, _LEAST_BLOCK_BYTES))
            yield pa.decompress(block, size_bytes, "snappy", asbytes=True)

    def _use(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes
        if self._used_bytes > self._max_bytes:
            raise RefusedError(Code.MESSAGE_TOO_LARGE, f"a request may unpack to {self._max_bytes} bytes at most")


def _snappy_blocks(packed: bytes) -> Iterator[bytes]:
    """librdkafka sends one bare block. Java sends a header, and then blocks that each follow their length."""
    if not packed.startswith(_XERIAL_MAGIC):
        yield packed
        return
    at = _XERIAL_HEADER_BYTES
    while at < len(packed):
        start, at = at + 4, at + 4 + int.from_bytes(packed[at : at + 4])
        yield packed[start:at]
