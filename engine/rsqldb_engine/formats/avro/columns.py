"""Reads the Avro values at given byte positions as a column. A `Walk` has validated their messages."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from rsqldb_engine.core.zones import DAY_US
from rsqldb_engine.formats.avro.schema import STRING, TIMES, Type
from rsqldb_engine.formats.avro.walk import Walk
from rsqldb_engine.formats.json.writer import plain_text
from rsqldb_engine.formats.parsed import RowErrors, errors_at, lists_of, moved, nulls
from rsqldb_engine.formats.text.spans import Spans, cut, readable, values_of
from rsqldb_engine.formats.text.value_format import computed
from rsqldb_storage.common.values import Integers, Mask

_FIRST_US, _LAST_US = -62_135_596_800 * 10**6, 253_402_300_800 * 10**6 - 1  # The years 1 to 9999.
_DECIMAL_BYTES = 16


class ColumnReader:
    def __init__(self, walk: Walk, place: str) -> None:
        self._walk, self._place = walk, place
        self.errors: RowErrors = []

    def column(self, type_: Type, at: Integers, messages: Integers) -> pl.Series:
        if type_.kind == "null" or not len(at):
            return nulls(type_.dtype, len(at))
        data = self._walk.data
        match type_.kind:
            case "boolean":
                return pl.Series(data[at] == 1)
            case "float" | "double":
                kind = np.dtype("<f4" if type_.kind == "float" else "<f8")
                return pl.Series(np.lib.stride_tricks.sliding_window_view(data, kind.itemsize)[at].view(kind).ravel())
            case "fixed":
                return self._of_bytes(type_, Spans(at, at + type_.size), messages)
            case "record":
                return self._records(type_, at, messages)
            case "array" | "map":
                return self._collections(type_, at, messages)
        number, after = self._walk.numbers(at)
        match type_.kind:
            case "bytes" | "string":
                return self._of_bytes(type_, Spans(after, after + number), messages)
            case "enum":
                return pl.Series(type_.names).gather(number)
            case "union":
                return self._branches(type_, number, after, messages)
        return self._times(type_, number, messages) if type_.logical else pl.Series(number).cast(type_.dtype)

    def _records(self, type_: Type, at: Integers, messages: Integers) -> pl.Series:
        fields = []
        for name, member in zip(type_.names, type_.members, strict=True):
            fields.append(self.column(member, at, messages).alias(name))
            at = self._past(member, at, messages)
        return pl.DataFrame(fields or None, height=len(at)).to_struct()

    def _collections(self, type_: Type, at: Integers, messages: Integers) -> pl.Series:
        found = [(at[:0], at[:0])]
        self._walk.item_counts[:] = 0
        self._walk.items(type_, at, messages, found)
        owners, places = (np.concatenate(parts) for parts in zip(*found, strict=True))
        order = owners.argsort(kind="stable")
        item = type_.members[0]
        if type_.kind == "map":
            item = Type("record", (STRING, item), ("key", "value"))
        items = self.column(item, places[order], messages[owners[order]])
        lists = lists_of(items, owners[order], len(at))
        return lists if type_.kind == "array" else lists.list.to_map()

    def _branches(self, union: Type, chosen: Integers, at: Integers, messages: Integers) -> pl.Series:
        parts, order = [nulls(union.dtype, 1)], np.zeros(len(at), np.int64)
        for number, branch in enumerate(union.members):
            if branch.kind != "null" and len(rows := np.flatnonzero(chosen == number)):
                part = self.column(branch, at[rows], messages[rows])
                if branch.dtype != union.dtype:
                    part = computed(part, plain_text(pl.first(), branch.dtype, None))
                if len(rows) == len(at):
                    return part
                order[rows] = np.arange(len(rows)) + sum(map(len, parts))
                parts.append(part.alias(""))
        return pl.concat(parts).gather(order)

    def _of_bytes(self, type_: Type, spans: Spans, messages: Integers) -> pl.Series:
        if type_.logical == "decimal":
            return self._decimals(type_, spans, messages)
        content = pl.Series(cut(self._walk.data, spans).view(pa.large_binary()))
        if type_.kind != "string":
            return content
        try:
            return content.cast(pl.String)
        except pl.exceptions.ComputeError:
            text = readable(values_of(content))
            self._fault((text.cast(pl.Binary) != content).to_numpy(), messages, "the text is not UTF-8")
            return text

    def _decimals(self, type_: Type, spans: Spans, messages: Integers) -> pl.Series:
        """From two's complement, most significant byte first."""
        data, sizes = self._walk.data, spans.ends - spans.starts
        fill = np.where((data[spans.starts] > 0x7F) & (sizes > 0), 0xFF, 0).astype(np.uint8)
        steps = np.arange(_DECIMAL_BYTES)
        digits = data.take(spans.ends[:, None] - 1 - steps, mode="clip")
        digits = np.where(steps < sizes[:, None], digits, fill[:, None])
        too_long = sizes > _DECIMAL_BYTES
        if too_long.any():  # The further bytes may only repeat the sign.
            others = np.cumsum([data != 0, data != 0xFF], axis=1)
            signs, last = fill // 0xFF, np.maximum(spans.ends - _DECIMAL_BYTES - 1, 0)
            differs = (others[signs, last] > others[signs, spans.starts]) | (data[spans.starts] != fill)
            too_long &= differs | ((digits[:, -1] ^ fill) > 0x7F)
        buffers: list[Any] = [None, pa.py_buffer(digits)]
        column = pl.Series(pa.Array.from_buffers(pa.decimal128(*type_.digits), len(spans), buffers))
        least, most = (pl.Series([sign * (10 ** type_.digits[0] - 1)], dtype=pl.Int128) for sign in (-1, 1))
        misfits = too_long | ((column.to_physical() > most) | (column.to_physical() < least)).to_numpy()
        self._fault(misfits, messages, f"the decimal has more than {type_.digits[0]} digits")
        return computed(column, pl.when(pl.Series(~misfits)).then(pl.first()))

    def _times(self, type_: Type, number: Integers, messages: Integers) -> pl.Series:
        _, dtype, unit_ns = TIMES[type_.logical or ""]
        first_us, last_us = (0, DAY_US - 1) if dtype == pl.Time else (_FIRST_US, _LAST_US)
        if unit_ns == 1:
            number, unit_ns = number // 1000, 1000
        unit_us = unit_ns // 1000
        misfits = (number < first_us // unit_us) | (number > last_us // unit_us)
        self._fault(misfits, messages, f"the {type_.logical} is out of range")
        factor = 1 if dtype == pl.Date else unit_ns if dtype == pl.Time else unit_us
        return pl.Series(np.where(misfits, 0, number) * factor).cast(dtype)

    def _past(self, type_: Type, at: Integers, messages: Integers) -> Integers:
        self._walk.item_counts[:] = 0  # They have been counted once.
        return self._walk.past(type_, at, messages)

    def _fault(self, where: Mask, messages: Integers, reason: str) -> None:
        self.errors += moved(errors_at(where, f"column {self._place}: {reason}"), messages)
