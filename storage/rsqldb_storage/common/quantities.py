"""The parsers of durations and sizes, for every option and setting.

Each raises ValueError with the words that follow "must be", so that the caller can name the option.
"""

import re
from collections.abc import Mapping
from decimal import Decimal

_LARGEST = 2**62
_DURATION_UNITS_US = {
    **dict.fromkeys(("", "ms", "msec", "msecs", "milli", "millis", "millisecond", "milliseconds"), 1000),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1_000_000),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60_000_000),
    **dict.fromkeys(("h", "hour", "hours"), 3_600_000_000),
    **dict.fromkeys(("d", "day", "days"), 86_400_000_000),
}
_SIZE_UNITS = {"": 1, "b": 1, "bytes": 1} | {
    prefix + ending: 1024**power for power, prefix in enumerate("kmgt", 1) for ending in ("", "b", "ib")
}


def duration_us(text: str) -> int:
    """A bare number counts milliseconds, as in Flink."""
    return _scaled(text, _DURATION_UNITS_US, "a length of time, such as '500 ms', '30 s' or '7 d'")


def size_bytes(text: str) -> int:
    """A kilobyte has 1024 bytes however it is written, as in Flink."""
    return _scaled(text, _SIZE_UNITS, "a size, such as '64 KiB' or '2 GiB'")


def _scaled(text: str, units: Mapping[str, int], wanted: str) -> int:
    found = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?)\s*([a-z]*)", text.strip().lower())
    if not found or found[2] not in units or Decimal(found[1]) * units[found[2]] > _LARGEST:
        raise ValueError(wanted)
    return int(Decimal(found[1]) * units[found[2]])
