"""Checks a table's options against its connector and format, and answers what a query may do with the table."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rsqldb.common import connector_registry
from rsqldb.common import option_types as q
from rsqldb.common.errors import SourceLocation, SqlError, SqlText, near_miss
from rsqldb.sql.ir.connector_descriptor import (
    OptionLocations,
    OptionParser,
    UpdateSupport,
    connector_name,
    descriptor_of,
)
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.formats import registry

_ALIASES = {
    "data_format": "format",
    "value.format": "format",
    "properties.group.id": "group",
    "scan.watermark.idle-timeout": "watermark.idle-timeout",
}
_FORMAT_PARSERS: dict[str, OptionParser] = {"json.fail-on-missing-field": q.one_of("false")}
_ANY_CASE = ("connector", "format")
_EVENT_TIME: dict[str, OptionParser] = {
    "watermark.idle-timeout": q.duration_us,
    "watermark.quiet-timeout": q.duration_us,
    "watermark.max-ahead": q.duration_us,
}


def topic_of(table: Table) -> str | None:
    """The topic of this database that holds the table's rows, if one does."""
    return descriptor_of(table).topic(table)


def is_system(table: Table) -> bool:
    return connector_name(table) == connector_registry.SYSTEM


def is_bounded(table: Table) -> bool:
    """Whether the table's input comes to an end, even where topics are persistent."""
    return descriptor_of(table).is_bounded(table)


def is_readable(table: Table) -> bool:
    return descriptor_of(table).readable


def is_writable(table: Table) -> bool:
    return descriptor_of(table).is_writable(table)


def update_support(table: Table) -> UpdateSupport:
    return "any" if table.changelog else descriptor_of(table).updates


def value_of(table: Table, key: str, default: Any = None) -> Any:
    """An option's parsed value."""
    return q.read(key, table.options[key], _parsers(table)[key]) if key in table.options else default


def key_of(spelling: str) -> str:
    """An option's canonical key."""
    key = spelling.strip().lower().replace("avro-confluent.schema-registry.", "avro-confluent.")
    if key.startswith("value.") and key.split(".")[1] in registry.FORMATS:
        return key.removeprefix("value.")
    return _ALIASES.get(key, key)


def with_options(table: Table, overrides: Mapping[str, str], place: SourceLocation) -> Table:
    """The table as an OPTIONS hint changes it. A new scan mode replaces the options of the old one."""
    if is_system(table):
        raise SqlError(f"{table.name} takes no options", place)
    if any(key_of(key) == "scan.startup.mode" for key in overrides):
        table = _without(table, "scan.startup.")
    if any(key_of(key) == "scan.bounded.mode" for key in overrides):
        table = _without(table, "scan.bounded.")
    return configured(table, [(SqlText(key, place), SqlText(value, place)) for key, value in overrides.items()], place)


def _without(table: Table, prefix: str) -> Table:
    return replace(table, options={key: value for key, value in table.options.items() if not key.startswith(prefix)})


def configured(table: Table, given: Iterable[tuple[SqlText, SqlText]], place: SourceLocation) -> Table:
    """The table with more options, all checked. An error in an option that it had already points at `place`."""
    options = dict(table.options)
    keys: dict[str, SourceLocation] = {}
    values = dict.fromkeys(options, place)
    for spelling, value in given:
        key = key_of(spelling.text)
        if key in keys:
            raise SqlError(f"the option '{key}' is given twice", spelling.start)
        options[key] = value.text.strip().lower() if key in _ANY_CASE else value.text
        keys[key], values[key] = spelling.start, value.start
    table = replace(table, options=options)
    options |= descriptor_of(table).implied_options(table, {key: options[key] for key in keys})
    values = dict.fromkeys(options, place) | values
    locations = OptionLocations(place, dict.fromkeys(options, place) | keys, values)
    _check_choices(table, locations)
    connector, parsers = descriptor_of(table), _parsers(table)
    for key, text in options.items():
        if key not in parsers:
            raise SqlError(_unknown(key, table), locations.keys[key])
        q.read(key, text, parsers[key], values[key])
    for key, meaning in connector.required_options.items():
        if not options.get(key):
            raise SqlError(f"a {connector_name(table)} table needs '{key}': {meaning}", place)
    connector.check_options(table, locations)
    is_changelog = connector.is_changelog(table) or (connector.has_format and registry.is_changelog(options))
    return replace(table, changelog=is_changelog)


def _check_choices(table: Table, locations: OptionLocations) -> None:
    name = connector_name(table)
    if is_system(table) or connector_registry.find(name) is None:
        q.read("connector", name, q.one_of(*connector_registry.names()), locations.values["connector"])
    if "format" in table.options:
        q.read("format", table.options["format"], q.one_of(*registry.FORMATS), locations.values["format"])


def _parsers(table: Table) -> dict[str, OptionParser]:
    """Every option that the table may set. A format checks its own when it is built."""
    connector = descriptor_of(table)
    parsers: dict[str, OptionParser] = {"connector": str, **(_EVENT_TIME if connector.readable else {})}
    if connector.has_format:
        keys = ("format", *registry.option_names(registry.format_name(table.options)))
        parsers |= {key: _FORMAT_PARSERS.get(key, str) for key in keys}
    return {**parsers, **connector.options(table)}


def _unknown(key: str, table: Table) -> str:
    if advice := descriptor_of(table).unsupported_options.get(key):
        return f"there is no option '{key}': {advice}"
    choices = [("connector", name) for name in connector_registry.BUILT_IN]
    choices += [("format", name) for name in registry.FORMATS]
    for option, value in choices:
        if key in _parsers(replace(table, options={**table.options, option: value})):
            return f"the option '{key}' does not apply to this table; it goes with '{option}' = '{value}'"
    known = _parsers(table)
    advice = near_miss(key, [*known, *_ALIASES]) or f"; this table takes {', '.join(sorted(known))}"
    return f"there is no option '{key}'{advice}"
