"""Formats values, times and durations for a finding."""

import re
from collections.abc import Iterable

import numpy as np
import polars as pl

from rsqldb.common.redaction import hide_secrets
from rsqldb_engine.core.zones import DAY_US, SECOND_US

SHOWN_VALUES = 5
_SHOWN_CHARACTERS = 60
_UNITS = (("DAY", "d", DAY_US), ("HOUR", "h", 3600 * SECOND_US), ("MINUTE", "min", 60 * SECOND_US))


def safe_to_show(text: str) -> str:
    """A message's text must not steer a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], hide_secrets(text))


def moment(time_us: int) -> str:
    return str(np.datetime64(time_us // 1000, "ms")).replace("T", " ").removesuffix(".000")


def length(length_us: int) -> str:
    for _, unit, size_us in _UNITS:
        if length_us >= 2 * size_us:
            return f"{round(length_us / size_us, 1):,g} {unit}"
    return f"{length_us / SECOND_US:g} s"


def interval(at_least_us: int) -> str:
    """As SQL, in whole seconds or more."""
    rounded_us = -(-at_least_us // SECOND_US) * SECOND_US
    unit, size_us = next(((u, size) for u, _, size in _UNITS if rounded_us % size == 0), ("SECOND", SECOND_US))
    return f"INTERVAL '{rounded_us // size_us}' {unit}"


def size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def listed(items: Iterable[str], most: int = SHOWN_VALUES) -> str:
    every = list(items)
    return ", ".join(every[:most]) + ", ..." * (len(every) > most)


def cut(text: str, most: int = _SHOWN_CHARACTERS) -> str:
    text = text.replace("\n", "\\n")
    return text if len(text) <= most else f"{text[:most]}..."


def examples(frame: pl.DataFrame) -> str:
    """Its first few distinct rows."""
    rows = frame.unique(maintain_order=True).head(SHOWN_VALUES + 1).rows()
    return listed(_value(row[0]) if len(row) == 1 else f"({', '.join(map(_value, row))})" for row in rows)


def _value(value: object) -> str:
    if value is None:
        return "NULL"
    return f"'{cut(value)}'" if isinstance(value, str) else cut(str(value))
