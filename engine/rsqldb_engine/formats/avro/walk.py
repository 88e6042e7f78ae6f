"""Finds the byte positions of values in many Avro messages at once. Nothing in a message is trusted."""

import numpy as np

from rsqldb_engine.core.arrays import expand
from rsqldb_engine.formats.avro.schema import STRING, Type
from rsqldb_storage.common.values import Bytes, Integers, Values

MAX_ITEMS = 65_536
"""In all of a message's arrays and maps. Each takes a turn of a loop, unless all are of one size."""

_BROKEN = 1 << 40
"""A place past every message's end, where a walk that has gone wrong stays."""
_WIDTHS = {"null": 0, "float": 4, "double": 8}
_LONGEST_NUMBER_BYTES = 10


class Walk:
    """A scan over a batch of messages. Its methods take positions in `data`, each with the number of its message."""

    def __init__(self, values: Values) -> None:
        self.data: Bytes = values.data
        self.ends = values.offsets[1:] - 1
        self.item_counts = np.zeros(len(values), np.int64)

    def numbers(self, at: Integers) -> tuple[Integers, Integers]:
        """The zigzag varint at each place, and the place after it."""
        byte = self.data.take(at, mode="clip")
        bits, after = (byte & 0x7F).astype(np.uint64), at + 1
        longer = np.flatnonzero(byte > 0x7F)
        for size in range(1, _LONGEST_NUMBER_BYTES):
            if not len(longer):
                break
            which = slice(None) if len(longer) == len(at) else longer
            byte = self.data.take(after[which], mode="clip")
            bits[which] |= (byte & 0x7F).astype(np.uint64) << np.uint64(7 * size)
            after[which] += 1
            longer = longer[byte > (1 if size == _LONGEST_NUMBER_BYTES - 1 else 0x7F)]
        after[longer] = _BROKEN
        return (bits >> np.uint64(1)).view(np.int64) ^ -(bits & np.uint64(1)).view(np.int64), after

    def past(self, type_: Type, at: Integers, messages: Integers) -> Integers:
        """The position after each value. It is beyond its message's end if the value is not valid."""
        if (width := _width(type_)) is not None or not len(at):
            return at + (width or 0)
        match type_.kind:
            case "record":
                for member in type_.members:
                    at = self.past(member, at, messages)
                return at
            case "array" | "map":
                return self.items(type_, at, messages, None)
            case "boolean":
                return np.where(self.data.take(at, mode="clip") > 1, _BROKEN, at + 1)
        number, after = self.numbers(at)
        match type_.kind:
            case "int":
                return np.where(number.astype(np.int32) != number, _BROKEN, after)
            case "enum":
                return np.where((number < 0) | (number >= len(type_.names)), _BROKEN, after)
            case "bytes" | "string":
                return np.where(number < 0, _BROKEN, after + np.minimum(number, _BROKEN))
            case "union":
                return self._past_branches(type_, number, after, messages)
        return after

    def items(
        self, type_: Type, at: Integers, messages: Integers, found: list[tuple[Integers, Integers]] | None
    ) -> Integers:
        """As `past`, for arrays or maps. `found` gets places of items, each beside the number of its collection."""
        item = type_.members[0] if type_.kind == "array" else Type("record", (STRING, type_.members[0]))
        width, at, unfinished = _width(item), at.copy(), np.arange(len(at))
        while len(unfinished := unfinished[at[unfinished] <= self.ends[messages[unfinished]]]):
            counts, at[unfinished] = self.numbers(at[unfinished])
            sized = unfinished[counts < 0]  # Such a block also tells its size in bytes.
            at[sized] = self.numbers(at[sized])[1]
            unfinished, counts = unfinished[counts != 0], np.abs(counts[counts != 0].clip(-(2**31), 2**31))
            np.add.at(self.item_counts, messages[unfinished], 1 if width else counts)
            at[unfinished[self.item_counts[messages[unfinished]] > MAX_ITEMS]] = _BROKEN
            if width is None:
                self._pass_items(item, at, messages, unfinished, counts, found)
                continue
            if found is not None:
                steps = expand(np.zeros_like(counts), counts)[1] * width
                found.append((unfinished.repeat(counts), at[unfinished].repeat(counts) + steps))
            at[unfinished] += counts * min(width, 2**31)
        return np.minimum(at, _BROKEN)

    def _pass_items(
        self,
        item: Type,
        at: Integers,
        messages: Integers,
        owners: Integers,
        counts: Integers,
        found: list[tuple[Integers, Integers]] | None,
    ) -> None:
        while (going := (counts > 0) & (at[owners] <= self.ends[messages[owners]])).any():
            owners, counts = owners[going], counts[going] - 1
            if found is not None:
                found.append((owners, at[owners]))
            at[owners] = self.past(item, at[owners], messages[owners])

    def _past_branches(self, union: Type, chosen: Integers, at: Integers, messages: Integers) -> Integers:
        after = np.full(len(at), _BROKEN)
        for number, branch in enumerate(union.members):
            rows = np.flatnonzero(chosen == number)
            if len(rows) == len(at):
                return self.past(branch, at, messages)
            after[rows] = self.past(branch, at[rows], messages[rows])
        return after


def _width(type_: Type) -> int | None:
    """In bytes, if all its values have the same and any bytes are valid."""
    if type_.kind == "record":
        widths = [_width(member) for member in type_.members]
        return None if None in widths else sum(filter(None, widths))
    return type_.size if type_.kind == "fixed" else _WIDTHS.get(type_.kind)
