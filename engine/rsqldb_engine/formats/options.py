"""Reads a format's table options, whose values are all text."""

import re
from collections.abc import Collection, Mapping

from rsqldb_engine.formats.protocols import FormatError

_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
_LONGEST_MS = 10**12


def choice(options: Mapping[str, str], name: str, choices: Collection[str]) -> str | None:
    value = options.get(name)
    if value is None or value.lower() in choices:
        return value and value.lower()
    raise FormatError(f"'{name}' is '{value}', but must be one of {', '.join(repr(each) for each in choices)}.")


def flag(options: Mapping[str, str], name: str) -> bool | None:
    value = choice(options, name, ("true", "false"))
    return None if value is None else value == "true"


def whole_number(options: Mapping[str, str], name: str, default: int, least: int = 0, most: int = 2**63 - 1) -> int:
    if name not in options:
        return default
    try:
        if least <= (value := int(options[name])) <= most:
            return value
    except ValueError:
        pass
    raise FormatError(f"'{name}' is '{options[name]}', but must be a whole number from {least:,} to {most:,}.")


def size_bytes(options: Mapping[str, str], name: str) -> int:
    text = options.get(name, "0")
    if not (match := re.fullmatch(r"\s*([0-9]{1,13})\s*(?:([kmgt])(?:i?b)?|b|bytes)?\s*", text.lower())):
        raise FormatError(f"'{name}' is '{text}', but must be a size, such as '512 KB' or '128 MB'.")
    return int(match[1]) << 10 * " kmgt".index(match[2] or " ")


def duration_ms(options: Mapping[str, str], name: str) -> int:
    text = options.get(name, "0")
    match = re.fullmatch(r"\s*([0-9]{1,13})\s*(?:(ms|s|min|m|h|d)(?:(?:ec|econd|ute|our|ay)s?)?)?\s*", text.lower())
    if not match or (length_ms := int(match[1]) * _UNITS_MS[match[2] or "ms"]) > _LONGEST_MS:
        raise FormatError(f"'{name}' is '{text}', but must be a length of time, such as '500 ms', '5 s' or '1 h'.")
    return length_ms
