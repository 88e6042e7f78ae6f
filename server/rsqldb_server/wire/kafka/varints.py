"""The zigzag varints of records: one at a time, and whole columns of them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rsqldb_server.wire.kafka.pieces import Piece, piece
from rsqldb_storage.values import Bytes, Integers

INT_BYTES, LONG_BYTES = 5, 10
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
    rest, written = (number << 1) ^ (number >> 63), bytearray()
    while rest > 127:
        written.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*written, rest])


def read_column(data: Bytes, at: Integers, max_bytes: int = INT_BYTES) -> tuple[Integers, Integers]:
    """The number at each place, and where it ends. A place outside the data gives nonsense, so check the ends."""
    digits = data.take(at, mode="clip")
    numbers, goes_on, at = (digits & 127).astype(np.int64), digits > 127, at + 1
    for place in range(1, max_bytes + 1):
        if not np.count_nonzero(goes_on):
            return (numbers.view(np.uint64) >> 1).view(np.int64) ^ -(numbers & 1), at
        digits = data.take(at, mode="clip") * goes_on
        numbers |= (digits & 127).astype(np.int64) << 7 * place
        at += goes_on
        goes_on = digits > 127
    raise ValueError("a varint is too long")


class Column:
    """Numbers as varints. `digits[p]` is the byte at place `p` of each, and `used[p]` whether it reaches that far."""

    def __init__(self, numbers: Integers) -> None:
        rest = ((numbers << 1) ^ (numbers >> 63)).view(np.uint64)
        self.digits: list[Bytes] = []
        self.used = [np.ones(len(numbers), np.bool_)]
        self.sizes = np.ones(len(numbers), np.uint8)
        while (goes_on := rest > 127).any():
            self.digits.append(rest.astype(np.uint8) | goes_on.view(np.uint8) * np.uint8(128))
            self.used.append(goes_on)
            self.sizes += goes_on
            rest >>= np.uint64(7)
        self.digits.append(rest.astype(np.uint8))


def interleave(columns: Sequence[Column]) -> Piece:
    """For each row, its bytes of all the columns."""
    digits = np.stack([digit for column in columns for digit in column.digits], axis=1)
    used = np.stack([mask for column in columns for mask in column.used], axis=1)
    bounds = np.zeros(len(digits) + 1, np.int64)
    np.cumsum(sum(column.sizes for column in columns), dtype=np.int64, out=bounds[1:])
    return piece(digits.ravel().compress(used.ravel()), bounds)
