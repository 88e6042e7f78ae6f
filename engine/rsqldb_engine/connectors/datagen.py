"""A source of generated rows, with the options of Flink's `datagen`.

A value depends on its column's name, its row's number and the time that its position records, so a replay repeats it.
"""

import math
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.connectors.protocols import DecodedBatch, RawBatch, Shard, Source
from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.core.zones import local_times
from rsqldb_engine.formats.options import choice, duration_ms, flag, whole_number
from rsqldb_engine.formats.protocols import DecodeOptions, FormatError
from rsqldb_engine.formats.text.spans import Spans, cut
from rsqldb_engine.formats.text.types import instance

_FIELD_OPTIONS = ("kind", "min", "max", "max-past", "length", "var-len", "start", "end", "null-rate")
_TICK_US = 100_000
_MAX_LENGTH = 1 << 16
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)

Place = tuple[int, ...]
"""The rows that have been read, and the time of the last. In an end: the rows due in this run, the time, and a 1."""

Bits = NDArray[np.uint64]


def option_names(columns: Iterable[str]) -> set[str]:
    fields = {f"fields.{column.lower()}.{option}" for column in columns for option in _FIELD_OPTIONS}
    return {"rows-per-second", "number-of-rows", "seed", *fields}


class DatagenSource(Source):
    name = "datagen"
    unit = "rows"

    def __init__(self, reading: DecodeOptions) -> None:
        options = reading.options
        self._reading = reading
        self._rate = whole_number(options, "rows-per-second", 10_000, least=1)
        self._seed = whole_number(options, "seed", 0)
        self._columns = [_Column(options, f"fields.{each.name.lower()}", reading.zone) for each in reading.fields]
        declared = (_Column(options, f"fields.{name.lower()}", reading.zone) for name in reading.names)
        limits = [len(sequence) for column in declared if (sequence := column.sequence())]
        limits += [whole_number(options, "number-of-rows", 0)] * ("number-of-rows" in options)
        self._total = min(limits, default=2**62)
        self.bounded = bool(limits)
        self._started_us = 0
        self._first_row: int | None = None
        self._row_bytes = max(self._rows(0, 1, 0).estimated_size(), 8)  # This also checks the options.

    def start_offsets(self) -> Mapping[Shard, Place]:
        return {0: (0, 0)}

    def end_offsets(self) -> Mapping[Shard, Place]:
        tick_us = self._tick_us()
        return {0: (self._due(tick_us), tick_us, 1)}

    def wake_at_us(self) -> int | None:
        tick_us = self._tick_us()
        return None if (self._first_row or 0) + self._due(tick_us) >= self._total else tick_us + _TICK_US

    def read(self, shard: Shard, start: Place, until: Place, max_rows: int, max_bytes: int) -> RawBatch | None:
        if len(until) > 2 and self._first_row is None:
            self._first_row = start[0]
        count = min(self.backlog(shard, start, until), max_rows, max(int(max_bytes // self._row_bytes), 1))
        if count <= 0:
            return None
        return RawBatch(shard, (start[0] + count, until[1]), count, int(count * self._row_bytes), start[0])

    def backlog(self, shard: Shard, start: Place, until: Place) -> int:
        return min(until[0] + ((self._first_row or 0) if len(until) > 2 else 0), self._total) - start[0]

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        frames = [self._rows(piece.payload, piece.count, piece.end[1]) for piece in pieces]
        frame = pl.concat(frames) if frames[0].width else pl.DataFrame(height=sum(piece.count for piece in pieces))

        def describe(index: pl.Series) -> pl.DataFrame:
            unknown = pl.lit(None, pl.String)
            return pl.select(shard=unknown, offset=index + pieces[0].payload + 1, message=unknown)

        return DecodedBatch(frame, describe)

    def _tick_us(self) -> int:
        """The time, in ticks from the first look, so that a job takes a step for each tick and not for each row."""
        now_us = time.time_ns() // 1000
        self._started_us = self._started_us or now_us
        return now_us - (now_us - self._started_us) % _TICK_US

    def _due(self, tick_us: int) -> int:
        return min(math.ceil(self._rate * (tick_us - self._started_us + _TICK_US) / 1e6), self._total)

    def _rows(self, first: int, count: int, now_us: int) -> pl.DataFrame:
        numbers = np.arange(first, first + count)
        bits = _mixed(numbers.astype(np.uint64), self._seed)
        columns = [
            column.values(field.dtype, numbers, bits, now_us).alias(field.column)
            for field, column in zip(self._reading.fields, self._columns, strict=True)
        ]
        if self._reading.deleted is not None:
            columns.append(pl.Series(self._reading.deleted, np.zeros(count, np.bool_)))
        return frame_of(columns, count)


@dataclass(frozen=True)
class _Column:
    options: Mapping[str, str]
    prefix: str
    zone: str

    def sequence(self) -> range | None:
        if choice(self.options, f"{self.prefix}.kind", ("random", "sequence")) != "sequence":
            return None
        names = [f"{self.prefix}.start", f"{self.prefix}.end"]
        if not all(name in self.options for name in names):
            raise FormatError(f"A sequence needs '{names[0]}' and '{names[1]}'.")
        start = whole_number(self.options, names[0], 0, least=-(2**63))
        return range(start, min(whole_number(self.options, names[1], 0, least=start) + 1, start + 2**62))

    def values(self, dtype: pl.DataType, numbers: NDArray[np.int64], bits: Bits, now_us: int) -> pl.Series:
        if sequence := self.sequence():
            is_countable = dtype.is_numeric() or dtype == pl.String
            if not is_countable or pl.Series([sequence[0], sequence[-1]]).cast(dtype, strict=False).has_nulls():
                raise FormatError(f"The sequence of '{self.prefix}' does not fit its column's type.")
            return pl.Series(numbers + sequence.start).cast(dtype)
        bits = _mixed(bits, zlib.crc32(self.prefix.encode()))
        values = self._random(dtype, bits, now_us)
        null_rate, _ = self._bounds("null-rate", "", Decimal(0), Decimal(1))
        if not null_rate:
            return values
        kept = pl.Series(_fractions(_mixed(bits, 1)) >= float(null_rate))
        return pl.select(pl.when(kept).then(values)).to_series()

    def _random(self, dtype: pl.DataType, bits: Bits, now_us: int) -> pl.Series:
        match dtype:
            case pl.Boolean():
                return pl.Series(bits % np.uint64(2) == 1)
            case pl.String() | pl.Binary():
                return self._text(bits).cast(dtype)
            case pl.Datetime() | pl.Date() | pl.Time():
                past_ms = (bits % np.uint64(duration_ms(self.options, f"{self.prefix}.max-past") + 1)).astype(np.int64)
                instants = pl.Series((now_us // 1000 - past_ms) * 1000).cast(INSTANT)
                local = pl.Series(local_times(instants.to_physical().to_numpy(), self.zone)).cast(TIMESTAMP)
                return instants if dtype == INSTANT else local.cast(dtype)
            case pl.Duration():
                return pl.Series((bits % np.uint64(86_400_000)).astype(np.int64) * 1000).cast(dtype)
            case pl.Struct():
                members = (self._member(each.name, each.dtype, bits, now_us) for each in dtype.fields)
                return pl.DataFrame(list(members)).to_struct()
            case pl.List() | pl.Map():
                return self._collection(dtype, bits, now_us)
        return self._numbers(dtype, bits)

    def _numbers(self, dtype: pl.DataType, bits: Bits) -> pl.Series:
        if dtype.is_integer():
            most = Decimal(pl.select(dtype.max()).item())  # type: ignore[attr-defined]
            low, high = self._bounds("min", "max", -most - 1, most)
            count = max(math.floor(high) - math.ceil(low) + 1, 1)
            offsets = bits if count == 2**64 else bits % np.uint64(count)
            return pl.Series(offsets.view(np.int64) + math.ceil(low)).cast(dtype)
        most = Decimal("3e38" if dtype == pl.Float32 else "8e307")
        if isinstance(dtype, pl.Decimal):
            most = Decimal("9" * min(dtype.precision, 15)).scaleb(max(dtype.precision - 15, 0) - dtype.scale)
        low, high = self._bounds("min", "max", -most, most)
        return pl.Series(float(low) + _fractions(bits) * float(high - low)).cast(dtype, strict=False)

    def _text(self, bits: Bits) -> pl.Series:
        length = whole_number(self.options, f"{self.prefix}.length", 100, most=_MAX_LENGTH)
        words = _mixed(_several(bits, length // 8 + 1), 2)
        digits = _HEX_DIGITS[words.astype("<u8").view(np.uint8) & 15]
        starts = np.arange(len(bits)) * digits.shape[1]
        varies = flag(self.options, f"{self.prefix}.var-len") and length
        lengths = (bits % np.uint64(length)).astype(np.int64) + 1 if varies else length
        return pl.Series(cut(digits.ravel(), Spans(starts, starts + lengths)))

    def _collection(self, dtype: pl.List | pl.Map, bits: Bits, now_us: int) -> pl.Series:
        length = whole_number(self.options, f"{self.prefix}.length", 3, least=1, most=1024)
        each = _several(bits, length).ravel()
        if isinstance(dtype, pl.List):
            items = self._member("element", dtype.inner, each, now_us)
        else:
            entries = self._member("key", dtype.key, each, now_us), self._member("value", dtype.value, each, now_us)
            items = pl.DataFrame(entries).to_struct()
        rows = pl.DataFrame({"row": np.arange(len(each)) // length, "items": items})
        lists = rows.group_by("row", maintain_order=True).agg("items")["items"]
        return lists if isinstance(dtype, pl.List) else lists.list.to_map()

    def _member(self, name: str, dtype: object, bits: Bits, now_us: int) -> pl.Series:
        member = replace(self, prefix=f"{self.prefix}.{name.lower()}")
        return member._random(instance(dtype), _mixed(bits, zlib.crc32(name.encode())), now_us).alias(name)

    def _bounds(self, low: str, high: str, least: Decimal, most: Decimal) -> tuple[Decimal, Decimal]:
        bounds = []
        for option, default in ((low, least), (high, most)):
            name = f"{self.prefix}.{option}"
            try:
                fits = least <= (value := Decimal(self.options.get(name, default))) <= most
            except InvalidOperation:
                fits = False
            if not fits:
                raise FormatError(f"'{name}' is '{self.options[name]}', but must be a number from {least} to {most}.")
            bounds.append(least := value)
        return bounds[0], bounds[1]


def _mixed(bits: Bits, salt: int) -> Bits:
    """SplitMix64."""
    bits = bits + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Bits = bits ^ (bits >> np.uint64(31))
    return mixed


def _several(bits: Bits, count: int) -> Bits:
    several: Bits = np.add.outer(bits, np.arange(count, dtype=np.uint64))
    return several


def _fractions(bits: Bits) -> NDArray[np.float64]:
    return (bits >> 11).astype(np.float64) / 2.0**53
