"""Reading a table's options, whose values are all text."""

from collections.abc import Collection, Mapping

from rsqldb_engine.formats.protocols import FormatError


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
