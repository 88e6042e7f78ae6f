"""A column of byte strings in numpy buffers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Integers: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

NEWLINE = 10
_SMALL_TAKE_BYTES = 8192  # Up to here, gathering byte by byte is quicker than a call to Arrow.
_HASH_BASE = 0x9E3779B97F4A7C15
_FIRST_POWERS = np.cumprod(np.full(1024, _HASH_BASE, np.uint64))
_WORD = 2**64 - 1


@dataclass(frozen=True, slots=True, eq=False)
class Values:
    """Byte strings in one buffer, each followed by a newline, so that a line reader takes `data` as it is.

    Value `i` is `data[offsets[i] : offsets[i + 1] - 1]`; `offsets` runs from 0 to `len(data)`. A missing value is an
    empty line that `missing` marks. A value may itself hold newlines: see `is_one_per_line`. Never change the buffers.
    """

    data: Bytes
    offsets: Integers
    missing: Mask | None = None

    @staticmethod
    def from_lines(buffer: bytes | bytearray | memoryview | Bytes) -> Values:
        """One value a line, sharing the buffer. Only `\\n` ends a line, and the last may lack it."""
        data = np.frombuffer(buffer, np.uint8)
        if len(data) and data[-1] != NEWLINE:
            data = np.append(data, np.uint8(NEWLINE))
        ends = (data == NEWLINE).nonzero()[0]
        offsets = np.zeros(len(ends) + 1, np.int64)
        np.add(ends, 1, out=offsets[1:])
        return Values(data, offsets)

    @staticmethod
    def from_list(items: Iterable[bytes | str | None]) -> Values:
        items = list(items)
        with suppress(TypeError):  # Plain bytes, as clients of brokers give them, need no loop.
            data = np.frombuffer(b"\n".join([*cast(list[bytes], items), b""]), np.uint8)
            sizes = np.fromiter(map(len, cast(list[bytes], items)), np.int64, len(items))
            offsets = np.zeros(len(items) + 1, np.int64)
            np.add.accumulate(sizes + 1, out=offsets[1:])
            return Values(data, offsets)
        encoded = [item.encode() if isinstance(item, str) else item or b"" for item in items]
        offsets = np.cumsum([0, *(len(item) + 1 for item in encoded)], dtype=np.int64)
        missing = np.array([item is None for item in items]) if None in items else None
        return Values(np.frombuffer(b"\n".join([*encoded, b""]), np.uint8), offsets, missing)

    @staticmethod
    def from_arrow(array: Any) -> Values:
        """From an Arrow array of strings or binaries of any kind, chunked or not. Nulls become missing values."""
        import pyarrow as pa
        import pyarrow.compute as pc

        array = array.cast(pa.large_binary())
        if isinstance(array, pa.ChunkedArray):
            array = array.combine_chunks()
        missing = None
        if array.null_count:
            missing = np.frombuffer(array.is_null().cast(pa.uint8()).buffers()[1], np.bool_, len(array))
        # Made from buffers, since Arrow imports pandas to convert a Python object.
        newline = Values.from_list([b""]).to_arrow(keep_newlines=True)[0]
        empty = Values.from_list([b""]).to_arrow()[0]
        return _from_arrow_lines(pc.binary_join_element_wise(array, empty, newline, null_handling="replace"), missing)

    @staticmethod
    def repeat(item: bytes | str | None, count: int) -> Values:
        line = Values.from_list([item]).data
        offsets = np.arange(count + 1, dtype=np.int64) * len(line)
        return Values(np.tile(line, count), offsets, np.ones(count, np.bool_) if item is None else None)

    @staticmethod
    def concat(parts: Sequence[Values]) -> Values:
        """A copy of all the parts, end to end."""
        if not parts:
            return Values.from_list([])
        offsets = np.zeros(sum(map(len, parts)) + 1, np.int64)
        row = base = 0
        for part in parts:
            end = row + len(part.offsets) - 1
            np.add(part.offsets, base, out=offsets[row : end + 1])
            row, base = end, base + len(part.data)
        missing = None
        if any(part.missing is not None for part in parts):
            missing = np.concatenate([part.is_missing() for part in parts])
        return Values(np.concatenate([part.data for part in parts]), offsets, missing)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes | None:
        index = range(len(self))[index]
        if self.missing is not None and self.missing[index]:
            return None
        return self.data[self.offsets[index] : self.offsets[index + 1] - 1].tobytes()

    def to_list(self) -> list[bytes | None]:
        data = self.data.tobytes()
        if self.missing is None and self.is_one_per_line():
            return cast(list[bytes | None], data.split(b"\n")[:-1])
        bounds = self.offsets.tolist()
        return [None if gone else data[bounds[i] : bounds[i + 1] - 1] for i, gone in enumerate(self.is_missing())]

    def to_arrow(self, *, keep_newlines: bool = False) -> Any:
        """A `large_binary` array, with nulls for missing values. With `keep_newlines` nothing is copied."""
        import pyarrow as pa

        valid = None if self.missing is None else pa.py_buffer(np.packbits(~self.missing, bitorder="little"))
        buffers = [valid, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        lines = pa.Array.from_buffers(pa.large_binary(), len(self), buffers)
        if keep_newlines:
            return lines
        import pyarrow.compute as pc

        return pc.binary_slice(lines, 0, -1)

    def is_missing(self) -> Mask:
        return np.zeros(len(self), np.bool_) if self.missing is None else self.missing

    def is_one_per_line(self) -> bool:
        """Whether no value holds a newline of its own."""
        return int(np.count_nonzero(self.data == NEWLINE)) == len(self)

    def lengths(self) -> Integers:
        return self.offsets[1:] - self.offsets[:-1] - 1

    def slice(self, start: int, stop: int) -> Values:
        """The values from `start` up to `stop`, sharing the buffer."""
        offsets = self.offsets[min(start, len(self)) : stop + 1]
        missing = None if self.missing is None else self.missing[start:stop]
        return Values(self.data[offsets[0] : offsets[-1]], offsets - offsets[0] if start else offsets, missing)

    def take(self, indices: NDArray[np.integer[Any]]) -> Values:
        missing = None if self.missing is None else self.missing[indices]
        starts = self.offsets[indices]
        sizes = self.offsets[indices + 1] - starts
        offsets = np.concatenate(([0], np.cumsum(sizes)))
        if offsets[-1] <= _SMALL_TAKE_BYTES:
            places = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
            return Values(self.data[places], offsets, missing)
        import pyarrow as pa

        rows = pa.Array.from_buffers(pa.int64(), len(indices), [None, pa.py_buffer(indices.astype(np.int64))])
        return _from_arrow_lines(Values(self.data, self.offsets).to_arrow(keep_newlines=True).take(rows), missing)

    def equals(self, item: bytes) -> Mask:
        """Which values are `item`."""
        found: Mask = (self.lengths() == len(item)) & ~self.is_missing()
        if item and found.any():
            windows = np.lib.stride_tricks.sliding_window_view(self.data, len(item))
            found[found] = (windows[self.offsets[:-1][found]] == np.frombuffer(item, np.uint8)).all(axis=1)
        return found

    def hashes(self) -> NDArray[np.uint64]:
        """A hash of each value. It picks shards and is stored in the key index, so it can never change.

        The line's bytes, each plus one, are a polynomial's coefficients modulo 2**64; SplitMix64's last step mixes it.
        """
        if not len(self):
            return np.zeros(0, np.uint64)
        if len(self) == 1 and len(self.data) <= len(_FIRST_POWERS):  # A lone message: each numpy call would count.
            one = int(_FIRST_POWERS[: len(self.data)].dot(self.data + np.uint64(1)))
            one = (one ^ (one >> 30)) * 0xBF58476D1CE4E5B9 & _WORD
            one = (one ^ (one >> 27)) * 0x94D049BB133111EB & _WORD
            return np.array([one ^ (one >> 31)], np.uint64)
        starts = self.offsets[:-1]
        sizes = self.offsets[1:] - starts
        powers = np.cumprod(np.full(int(sizes.max()), _HASH_BASE, np.uint64))
        if len(powers) * len(self) == len(self.data):  # All of one length, as IDs are.
            sums: NDArray[Any] = np.einsum("ij,j->i", self.data.reshape(len(self), -1), powers) + powers.sum()
        else:
            places = np.arange(len(self.data)) - np.repeat(starts, sizes)
            sums = np.add.reduceat(powers[places] * (self.data + np.uint16(1)), starts)
        mixed: NDArray[np.uint64] = (sums ^ (sums >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> 31
        return mixed


def _from_arrow_lines(lines: Any, missing: Mask | None) -> Values:
    if not len(lines):
        return Values.from_list([])
    offsets = np.frombuffer(lines.buffers()[1], np.int64)[lines.offset : lines.offset + len(lines) + 1]
    data = np.frombuffer(lines.buffers()[2], np.uint8)
    return Values(data[offsets[0] : offsets[-1]], offsets - offsets[0], missing)
