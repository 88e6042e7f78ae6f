"""Varints as Kafka, Avro and MQTT write them, one at a time and in columns. Unless unsigned, they are zigzag."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rsqldb_storage.common.pieces import Piece, piece
from rsqldb_storage.common.values import Bytes, Integers, Mask

INT_BYTES, LONG_BYTES = 5, 10
PADDING = b"\0"  # Must follow what a Reader reads, as it takes two bytes at a time.
_LONG_MASK = 2**64 - 1


def read_unsigned(data: bytes, at: int, max_bytes: int = INT_BYTES) -> tuple[int, int]:
    """The number, and where it ends. Raises IndexError or ValueError if there is none."""
    number = 0
    for place in range(max_bytes):
        number |= (data[at + place] & 127) << 7 * place
        if data[at + place] < 128:
            return number & _LONG_MASK, at + place + 1
    raise ValueError("a varint is too long")


def read(data: bytes, at: int, max_bytes: int = INT_BYTES) -> tuple[int, int]:
    if (number := data[at]) < 128:
        at += 1
    elif (high := data[at + 1]) < 128:
        number, at = number - 128 + (high << 7), at + 2
    else:
        number, at = read_unsigned(data, at, max_bytes)
    return (number >> 1) ^ -(number & 1), at


def read_bytes(data: bytes, at: int) -> tuple[bytes | None, int]:
    """What follows its length. The end may lie outside the data."""
    size_bytes, at = read(data, at)
    return (None, at) if size_bytes < 0 else (data[at : at + size_bytes], at + size_bytes)


@lru_cache(1024)
def write(number: int) -> bytes:
    return write_unsigned((number << 1) ^ (number >> 63))


def write_unsigned(number: int) -> bytes:
    written = []
    while number > 127:
        written.append(number & 127 | 128)
        number >>= 7
    return bytes([*written, number])


def _short_varints() -> tuple[Integers, Integers]:
    """For any two bytes, the varint that they begin and its size, which is 0 if it is longer than they are."""
    high, low = np.divmod(np.arange(1 << 16), 256)
    doubled = np.where(low < 128, low, low - 128 + (high << 7))
    return (doubled >> 1) ^ -(doubled & 1), np.select([low < 128, high < 128], [1, 2])


_SHORT_NUMBERS, _SHORT_SIZES = _short_varints()
FIELD_BYTES: list[list[int]] = (
    ((_SHORT_SIZES + _SHORT_NUMBERS.clip(0)) * (_SHORT_SIZES > 0)).reshape(256, 256).T.tolist()
)
"""By a length's first and second byte, its size with that of what it counts. 0 if it has a third byte."""


class VarintReader:
    """Reads a varint at each of many positions."""

    def __init__(self, padded: bytes) -> None:
        self._data = np.frombuffer(padded, np.uint8)
        self._pairs = np.ndarray(len(padded) - 1, "<u2", padded, strides=(1,))

    def read(self, at: Integers, max_bytes: int = INT_BYTES) -> tuple[Integers, Integers]:
        """The numbers, and where they end, which may be outside the data. Raises IndexError or ValueError."""
        pairs = self._pairs[at].astype(np.intp)
        sizes = _SHORT_SIZES[pairs]
        if np.count_nonzero(sizes) == len(sizes):
            return _SHORT_NUMBERS[pairs], at + sizes
        return self._read_long(at, max_bytes)

    def _read_long(self, at: Integers, max_bytes: int) -> tuple[Integers, Integers]:
        digits = self._data[at]
        numbers, goes_on, at = (digits & 127).astype(np.int64), digits > 127, at + 1
        for place in range(1, max_bytes + 1):
            if not np.count_nonzero(goes_on):
                return (numbers.view(np.uint64) >> 1).view(np.int64) ^ -(numbers & 1), at
            digits = self._data.take(at, mode="clip") * goes_on
            numbers |= (digits & 127).astype(np.int64) << 7 * place
            at += goes_on
            goes_on = digits > 127
        raise ValueError("a varint is too long")


class VarintColumn(NamedTuple):
    """A column of numbers, encoded as varints."""

    digits: list[Bytes]  # For each byte position, each number's byte there.
    used: list[Mask | None]  # For each byte position, which numbers reach that far. None if all do.
    sizes: Bytes


def column(numbers: Integers) -> VarintColumn:
    """Of at least one number."""
    # The narrowest type that holds them makes each pass quicker.
    reach = max(int(numbers.max()), ~int(numbers.min()))
    bits = next(bits for bits in (8, 16, 32, 64) if reach < 1 << bits - 1)
    narrow = numbers.astype(f"int{bits}", copy=False)
    rest = ((narrow + narrow) ^ (narrow >> bits - 1)).view(f"uint{bits}")
    digits: list[Bytes] = []
    used: list[Mask | None] = [None]
    sizes = np.ones(len(numbers), np.uint8)
    for _ in range(reach.bit_length() // 7):
        goes_on = rest > 127
        digits.append(rest.astype(np.uint8) | goes_on.view(np.uint8) * np.uint8(128))
        used.append(None if np.count_nonzero(goes_on) == len(goes_on) else goes_on)
        sizes += goes_on.view(np.uint8)
        rest >>= 7
    return VarintColumn([*digits, rest.astype(np.uint8)], used, sizes)


def tail(numbers: VarintColumn) -> list[Piece]:
    """What follows each number's first byte, if any has more."""
    digits, used, sizes = numbers
    return [interleave([VarintColumn(digits[1:], used[1:], sizes - 1)])] if len(digits) > 1 else []


def interleave(columns: Sequence[VarintColumn]) -> Piece:
    """For each row, its bytes of all the columns."""
    digits = np.stack([digit for one in columns for digit in one.digits], axis=1)
    bounds = np.zeros(len(digits) + 1, np.int64)
    np.cumsum(sum(one.sizes for one in columns), dtype=np.int64, out=bounds[1:])
    if bounds[-1] == digits.size:
        return piece(digits.ravel(), bounds)
    used = np.ones(digits.shape, np.bool_)
    for place, mask in enumerate(mask for one in columns for mask in one.used):
        if mask is not None:
            used[:, place] = mask
    return piece(digits.ravel()[used.ravel()], bounds)
