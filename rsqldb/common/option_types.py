"""The types of settings and options. Each is a parser that raises ValueError with the words that follow "must be"."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from rsqldb.common.errors import SourceLocation, SqlError, near_miss
from rsqldb_engine.core.zones import zone_info, zone_names
from rsqldb_storage.common.quantities import duration_us as duration_us
from rsqldb_storage.common.quantities import size_bytes as size_bytes

T = TypeVar("T")


def read(key: str, text: str, reader: Callable[[str], T], place: SourceLocation | None = None) -> T:
    try:
        return reader(text.strip())
    except ValueError as wanted:
        described, _, advice = str(wanted).partition(";")
        raise SqlError(f"'{key}' must be {described}, not '{text}'{advice and ';' + advice}", place) from None


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError("a whole number")
    return int(text)


def ratio(text: str) -> float:
    if not re.fullmatch(r"[0-9]?\.[0-9]{1,18}|[01]", text) or float(text) > 1:
        raise ValueError("a number from 0 to 1, such as '0.05'")
    return float(text)


def offsets_by_shard(text: str) -> dict[int, int]:
    pairs = [
        re.fullmatch(r"partition:([0-9]{1,9}),offset:([0-9]{1,18})", part) for part in "".join(text.split()).split(";")
    ]
    if not all(pairs):
        raise ValueError("pairs such as 'partition:0,offset:42', with semicolons between")
    return {int(pair[1]): int(pair[2]) for pair in pairs if pair}


def above_zero(reader: Callable[[str], int]) -> Callable[[str], int]:
    def positive(text: str) -> int:
        if not (value := reader(text)):
            raise ValueError("above zero")
        return value

    return positive


def one_of(*choices: str, **aliases: str) -> Callable[[str], str]:
    """`aliases` gives other names for choices, with `_` for `-`."""

    def choose(text: str) -> str:
        chosen = aliases.get(text.lower().replace("-", "_"), text.lower())
        if chosen not in choices:
            raise ValueError(" or ".join(f"'{choice}'" for choice in choices) + near_miss(text, choices))
        return chosen

    return choose


def boolean(text: str) -> bool:
    return one_of("true", "false")(text) == "true"


def name(text: str) -> str:
    if not 0 < len(text) <= 200 or not text.isprintable():
        raise ValueError("1 to 200 printable characters")
    return text


def instant_us(text: str, zone: str = "UTC") -> int:
    """Epoch milliseconds, or a date and time, which is of `zone` unless it has an offset."""
    if re.fullmatch(r"[0-9]{1,15}", text):
        return int(text) * 1000
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("a time such as '2025-01-31 08:00:00', or epoch milliseconds") from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=zone_info(zone))
    return (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def time_zone(text: str) -> str:
    """The name in the time zone database. Flink's GMT+08:00 is its Etc/GMT-8."""
    if offset := re.fullmatch(r"(?:GMT|UTC)?([+-])([0-9]{1,2})(?::?00)?", text.upper()):
        text = f"Etc/GMT{-int(offset[1] + offset[2]):+}"
    if text == "UTC":
        return text
    known = {zone.casefold(): zone for zone in zone_names()}
    if text.casefold() not in known:
        raise ValueError(f"a time zone such as 'Europe/Paris' or 'GMT+08:00'{near_miss(text, known.values())}")
    return known[text.casefold()]
