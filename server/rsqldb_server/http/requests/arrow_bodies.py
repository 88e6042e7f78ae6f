"""Reads an Arrow table from a request's body, after checking how large it would become.

A small body can stand for a huge table: by compression, by dictionaries and views that repeat a long value, and by
columns of nulls, which take no bytes. pyarrow has no limit on any of these, so the sizes are read from the IPC
metadata first. Field numbers are those of the format's Message.fbs and File.fbs.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

FILE_MAGIC = b"ARROW1"

_MESSAGE_HEADER = 2
_DICTIONARY_ID, _DICTIONARY_DATA, _DICTIONARY_IS_DELTA = range(3)
_BATCH_LENGTH, _BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION = range(4)
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_OLD_COMPRESSION = b"ARROW:experimental_compression"
_BYTES_PER_ARRAY = 256
"""What an array of a batch takes in memory, even if it is empty."""


class _FlatTable(NamedTuple):
    """A table in a FlatBuffer. Bad offsets raise struct.error or ValueError."""

    data: bytes
    start: int

    @staticmethod
    def root(data: bytes) -> _FlatTable:
        return _FlatTable(data, struct.unpack_from("<I", data)[0])

    def place(self, field: int) -> int | None:
        vtable = self.start - self._read("<i", self.start)
        slot = 4 + 2 * field
        offset = self._read("<H", vtable + slot) if slot < self._read("<H", vtable) else 0
        return self.start + offset if offset else None

    def integer(self, field: int) -> int:
        return 0 if (at := self.place(field)) is None else self._read("<q", at)

    def flag(self, field: int) -> bool:
        return (at := self.place(field)) is not None and self._read("<B", at) != 0

    def table(self, field: int) -> _FlatTable:
        if (at := self.place(field)) is None:
            raise ValueError("its metadata is incomplete")
        return _FlatTable(self.data, at + self._read("<I", at))

    def structs(self, field: int, words: int) -> list[list[int]]:
        """A vector of structs, each as so many 64-bit integers."""
        if self.place(field) is None:
            return []
        start = self.table(field).start
        vector = np.frombuffer(self.data, "<i8", self._read("<I", start) * words, start + 4)
        rows: list[list[int]] = vector.reshape(-1, words).tolist()
        return rows

    def _read(self, layout: str, at: int) -> int:
        return int(struct.unpack_from(layout, self.data, at)[0])


def unpacks_to_more(body: bytes, limit_bytes: int) -> bool:
    """Whether reading the body would take more than so many bytes. Nothing is unpacked."""
    size_bytes = used_bytes = 0
    unused: Counter[int] = Counter()  # By dictionary, the bytes that came since the last batch.
    used: Counter[int] = Counter()
    for message in _messages(body):
        if message.type == "dictionary":
            header = _header(message)
            number, message_bytes = header.integer(_DICTIONARY_ID), _unpacked_bytes(message)
            if not header.flag(_DICTIONARY_IS_DELTA):
                used_bytes -= used.pop(number, 0)
                unused.pop(number, 0)
            unused[number] += message_bytes
            size_bytes += message_bytes
        elif message.type == "record batch":  # Each batch can end up with its own copy of the dictionaries.
            size_bytes += _unpacked_bytes(message) + used_bytes
            used_bytes += unused.total()
            used.update(unused)
            unused.clear()
        if size_bytes > limit_bytes:
            return True
    return False


def read_table(body: bytes) -> Any:
    table = (pa.ipc.open_file if body.startswith(FILE_MAGIC) else pa.ipc.open_stream)(body).read_all()
    table.validate(full=True)
    return table


def expanded_bytes(table: Any) -> int:
    """About how large the table is with every value, and its field's name, written out in each row."""
    names_bytes = table.num_rows * sum(map(len, table.column_names))
    return int(names_bytes + sum(_expanded_bytes(chunk) for column in table.columns for chunk in column.chunks))


def _messages(body: bytes) -> Iterator[Any]:
    if not body.startswith(FILE_MAGIC):
        yield from pa.ipc.MessageReader.open_stream(body)
        return
    # A file is read by its footer, which may name a batch many times.
    end = len(body) - len(FILE_MAGIC) - 4
    footer = _FlatTable.root(body[end - struct.unpack_from("<i", body, end)[0] : end])
    for offset, _, _ in (*footer.structs(_FOOTER_DICTIONARIES, 3), *footer.structs(_FOOTER_BATCHES, 3)):
        yield pa.ipc.read_message(pa.py_buffer(body)[offset:])


def _header(message: Any) -> _FlatTable:
    metadata = message.metadata.to_pybytes()
    if _OLD_COMPRESSION in metadata:
        raise ValueError("it is compressed in the way of Arrow 0.17")
    return _FlatTable.root(metadata).table(_MESSAGE_HEADER)


def _unpacked_bytes(message: Any) -> int:
    batch = _header(message)
    if message.type == "dictionary":
        batch = batch.table(_DICTIONARY_DATA)
    nodes, buffers = batch.structs(_BATCH_NODES, 2), batch.structs(_BATCH_BUFFERS, 2)
    is_compressed = batch.place(_BATCH_COMPRESSION) is not None
    buffer_bytes = 0
    for offset, length in buffers:
        # A compressed buffer starts with its plain length, or with -1 if it was left as it is.
        plain = struct.unpack_from("<q", message.body, offset)[0] if is_compressed and length else 0
        buffer_bytes += max(length, plain, 0)
    values = max(batch.integer(_BATCH_LENGTH), sum(max(length, 0) for length, _ in nodes))
    return max(buffer_bytes, values) + _BYTES_PER_ARRAY * max(len(nodes), 1)


def _expanded_bytes(array: Any) -> int:
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _expanded_bytes(array.storage)
    if types.is_dictionary(kind):
        if (lengths := _lengths(array.dictionary)) is not None:
            return int(pc.sum(lengths.take(array.indices)).as_py() or 0) + len(array)
        is_flat = not kind.value_type.num_fields and not isinstance(kind.value_type, pa.BaseExtensionType)
        return len(array) * (_expanded_bytes(array.dictionary) // (max(len(array.dictionary), 1) if is_flat else 1))
    if (lengths := _lengths(array)) is not None:
        return int(pc.sum(lengths).as_py() or 0) + len(array)
    if types.is_struct(kind):
        return sum(len(array) * len(field.name) + _expanded_bytes(array.field(at)) for at, field in enumerate(kind))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind) or types.is_map(kind):
        return len(array) + _expanded_bytes(array.values)
    if kind.num_fields:
        raise ValueError(f"the type {kind} is not supported")
    return int(max(array.nbytes, len(array)))


def _lengths(array: Any) -> Any:
    """The length of each text or binary value. None for other types."""
    kind = array.type
    if kind in (pa.string_view(), pa.binary_view()):  # A view has 16 bytes, and starts with its length.
        views = np.frombuffer(array.buffers()[1] or b"", "<u4", 4 * len(array), 16 * array.offset)
        return pa.array(views[::4])
    is_text = kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return pc.binary_length(array) if is_text else None
