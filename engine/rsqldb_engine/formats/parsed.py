"""Columns with one row for each message, and what went wrong on the way to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from rsqldb_engine.connectors.protocols import INDEX
from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.core.step import REASON
from rsqldb_engine.core.thread_pool import ThreadPool
from rsqldb_engine.formats.protocols import MAX_MESSAGE_BYTES, Decoded, Field
from rsqldb_engine.formats.spans import Spans, blocks, count_within, invalid_utf8
from rsqldb_engine.formats.times import time_hint
from rsqldb_engine.formats.value_format import ValueFormat
from rsqldb_storage.common.values import Bytes, Integers, Mask, Values

Faults = list[pl.DataFrame]
"""Frames of `INDEX` and `REASON`. Of a message's several faults, the first counts."""

BLOCK_BYTES = 4 << 20
"""Messages are parsed in blocks that stay in the processor's cache from one pass to the next."""

# glibc keeps free memory up to twice the largest allocation that it has seen freed (mallopt(3), M_MMAP_THRESHOLD).
# Without this one, each block's working arrays go back to the system and are faulted in again, a fifth of all the time.
np.empty(4 * BLOCK_BYTES, np.uint8)

# numpy lets go of the interpreter's lock in each pass, so a few threads do parse blocks side by side.
_THREADS = min(pl.thread_pool_size(), 4)
_PARSERS = ThreadPool(_THREADS, "parser")
_LEAST_SHARE_BYTES = 1 << 20

_SHOWN_CHARACTERS = 60
_TYPE_NAMES: dict[type[pl.DataType], str] = {
    pl.Boolean: "a BOOLEAN",
    pl.Int8: "a TINYINT",
    pl.Int16: "a SMALLINT",
    pl.Int32: "an INT",
    pl.Int64: "a BIGINT",
    pl.Float32: "a FLOAT",
    pl.Float64: "a DOUBLE",
    pl.String: "valid Unicode text",
    pl.Binary: "BYTES in base64",
    pl.Date: "a DATE",
    pl.Time: "a TIME",
    pl.Datetime: "a TIMESTAMP",
    pl.Duration: "an INTERVAL",
    pl.List: "an ARRAY",
    pl.Map: "a MAP",
    pl.Struct: "a ROW",
}


@dataclass(frozen=True)
class Parsed:
    frame: pl.DataFrame
    """The row of a message that is blank or has a fault means nothing."""
    blank: Mask
    faults: Faults

    def decoded(self) -> Decoded:
        if not self.faults and not self.blank.any():
            return Decoded(self.frame)
        faults = first_faults(self.faults)
        kept = ~self.blank
        if faults is not None:
            kept[faults[INDEX].to_numpy()] = False
        return Decoded(self.frame.filter(pl.Series(kept)), pl.Series(INDEX, kept.nonzero()[0]), faults)


class Parser(Protocol):
    """A format in which a message is one row."""

    def parse(self, values: Values) -> Parsed: ...


def parse_in_blocks(parse_block: Parser, values: Values, fields: Sequence[Field]) -> Parsed:
    def parse(block: Values) -> Parsed:
        return _too_large(block, fields) if len(block.data) > MAX_MESSAGE_BYTES + 1 else parse_block.parse(block)

    share_bytes = len(values.data) // _THREADS + _LEAST_SHARE_BYTES // 16
    pieces = list(blocks(values, min(max(share_bytes, _LEAST_SHARE_BYTES), BLOCK_BYTES)))
    if len(pieces) == 1:
        return parse(pieces[0])
    parts = list(_PARSERS.map(parse, pieces))
    blank = np.concatenate([part.blank for part in parts])
    firsts = np.cumsum([0] + [len(part.blank) for part in parts]).tolist()
    faults = [
        frame.with_columns(pl.col(INDEX) + first)
        for part, first in zip(parts, firsts, strict=False)
        for frame in part.faults
    ]
    frame = pl.concat([part.frame for part in parts], rechunk=True) if fields else pl.DataFrame(height=len(blank))
    return Parsed(frame, blank, faults)


def nulls(dtype: pl.DataType, count: int, name: str = "") -> pl.Series:
    return pl.Series(name, dtype=dtype).clear(count)


def faults_at(where: Mask, reason: str | pl.Series) -> Faults:
    if not where.any():
        return []
    index = pl.Series(INDEX, where.nonzero()[0])
    reasons = pl.Series([reason]).new_from_index(0, len(index)) if isinstance(reason, str) else reason
    return [pl.DataFrame([index, reasons.alias(REASON)])]


def moved(faults: Faults, owners: Integers) -> Faults:
    """The faults of parts, as faults of the wholes that own them."""
    return [frame.with_columns(pl.Series(INDEX, owners[frame[INDEX].to_numpy()])) for frame in faults]


def first_faults(faults: Faults) -> pl.DataFrame | None:
    if not faults:
        return None
    return pl.concat(faults).unique(INDEX, keep="first", maintain_order=True).sort(INDEX)


def misfit(place: str, text: pl.Series, dtype: pl.DataType, spelling: ValueFormat) -> pl.Series:
    """Why each text is no value of the type."""
    value = pl.first().fill_null("")
    shown = pl.when(value.str.len_chars() > _SHOWN_CHARACTERS).then(value.str.head(_SHOWN_CHARACTERS) + "...")
    if isinstance(dtype, pl.Decimal):
        kind = f"a DECIMAL({dtype.precision}, {dtype.scale})"
    else:
        kind = _TYPE_NAMES.get(type(dtype), "NULL")
    reason = pl.lit(f"column {place}: ") + shown.otherwise(value) + pl.lit(f" is not {kind}")
    if isinstance(dtype, pl.Date | pl.Datetime):
        reason = pl.concat_str(
            reason, time_hint(value.str.strip_chars("\"'"), spelling), separator=": ", ignore_nulls=True
        )
    return text.to_frame().select(reason).to_series()


def set_aside_invalid_text(data: Bytes, spans: Spans) -> tuple[Spans, Faults]:
    """The spans, with those that are not UTF-8 made empty, and their faults."""
    invalid = invalid_utf8(data)
    if not len(invalid):
        return spans, []
    broken = count_within(invalid, spans) > 0
    faults = faults_at(broken, "the text is not UTF-8; save it as UTF-8")
    return Spans(spans.starts, np.where(broken, spans.starts, spans.ends)), faults


def _too_large(block: Values, fields: Sequence[Field]) -> Parsed:
    reason = f"the message has {len(block.data) - 1:,} bytes, above the limit of {MAX_MESSAGE_BYTES:,}"
    frame = frame_of([nulls(field.dtype, 1, field.column) for field in fields], 1)
    return Parsed(frame, np.zeros(1, np.bool_), faults_at(np.ones(1, np.bool_), reason))
