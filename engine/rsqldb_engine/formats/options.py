"""Reads a format's table options, whose values are all text."""

from collections.abc import Callable, Collection, Mapping

from rsqldb_engine.formats.protocols import FormatError
from rsqldb_storage.common import quantities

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
    return _quantity(options, name, quantities.size_bytes)


def duration_ms(options: Mapping[str, str], name: str) -> int:
    if (length_ms := _quantity(options, name, quantities.duration_us) // 1000) > _LONGEST_MS:
        raise FormatError(f"'{name}' is '{options[name]}', but must be a length of time below 30 years.")
    return length_ms


def _quantity(options: Mapping[str, str], name: str, parse: Callable[[str], int]) -> int:
    try:
        return parse(options.get(name, "0").strip())
    except ValueError as wanted:
        raise FormatError(f"'{name}' is '{options[name]}', but must be {wanted}.") from None
