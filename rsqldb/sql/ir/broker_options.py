"""The options of a table on an outside broker, as far as they can be checked without reaching it."""

from collections.abc import Callable, Mapping
from typing import Any

from rsqldb.common import option_types as q
from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.formats import registry
from rsqldb_storage.brokers import BROKERS, address, names
from rsqldb_storage.brokers.broker import BrokerKind
from rsqldb_storage.errors import SettingError

UPSERT_KAFKA = "upsert-kafka"
OFFSET_RESET = "properties.auto.offset.reset"
CONNECTORS = (*BROKERS, UPSERT_KAFKA)
ONE_TOPIC_ADVICE = "create a table for each, and a view with UNION ALL"

_ALWAYS_EXACT = q.one_of("exactly-once", "at-least-once", "none")
READERS: dict[str, Callable[[str], Any]] = {
    "key.format": q.one_of("json", "raw"),
    "key.fields": str,
    "key.fields-prefix": str,
    "value.fields-include": q.one_of("all", "except_key"),
    OFFSET_RESET: q.one_of("earliest", "latest"),
    # Flink's scripts carry these. They change nothing.
    "sink.delivery-guarantee": _ALWAYS_EXACT,
    "sink.semantic": _ALWAYS_EXACT,
    "sink.transactional-id-prefix": str,
    "sink.partitioner": q.one_of("default", "fixed", "round-robin"),
    "sink.transaction-naming-strategy": str,
    "sink.parallelism": q.whole_number,
    "scan.parallelism": q.whole_number,
    "sink.buffer-flush.max-rows": q.whole_number,
    "sink.buffer-flush.interval": str,
    "scan.topic-partition-discovery.interval": str,
    "key.json.ignore-parse-errors": q.boolean,
    "key.json.fail-on-missing-field": q.one_of("false"),
    "key.json.timestamp-format.standard": str,
}


def kind_of(table: Table) -> BrokerKind | None:
    connector = table.options.get("connector")
    return address.kind_named(connector.removeprefix("upsert-")) if connector in CONNECTORS else None


def connection_options(table: Table) -> dict[str, str]:
    """Those that say how to reach its broker."""
    if (kind := kind_of(table)) is None:
        return {}
    given = table.options.items()
    return {key: text for key, text in given if key != OFFSET_RESET and address.is_option(kind, key)}


def without_login(table: Table) -> Mapping[str, str]:
    """The options that decide which messages it has. A password may change while a job keeps its state."""
    kind, connection = kind_of(table), connection_options(table)
    return {
        key: text
        for key, text in table.options.items()
        if key not in connection or (kind and key == kind.address_option)
    }


def known(table: Table) -> set[str]:
    if (kind := kind_of(table)) is None:
        return set()
    own = (option for option in kind.options if not option.endswith("."))
    return {*READERS, *address.COMMON_OPTIONS, kind.address_option, *own, *connection_options(table)}


def key_columns(table: Table) -> tuple[str, ...]:
    """Those that make up a message's key, where the table says how to write it."""
    if "key.fields" not in table.options:
        return table.primary_key if "key.format" in table.options else ()
    declared = {column.name.casefold(): column.name for column in table.columns if column.type and not column.metadata}
    given = [name.strip() for name in table.options["key.fields"].replace(",", ";").split(";")]
    return tuple(declared.get(name.casefold(), name) for name in given)


def key_format(table: Table) -> str:
    return table.options.get("key.format", "json").strip().lower()


def name_in_key(table: Table, column: str) -> str:
    return column.removeprefix(table.options.get("key.fields-prefix", ""))


def leaves_out_key(table: Table) -> bool:
    return table.options.get("value.fields-include", "").strip().lower() == "except_key"


def check(table: Table, place: SourceLocation) -> None:
    if (kind := kind_of(table)) is None:
        return
    if ";" in table.options.get("topic", ""):
        raise SqlError(f"a table reads one topic; {ONE_TOPIC_ADVICE}", place)
    if names.OWN_PREFIX in table.options.get("group", ""):
        raise SqlError(f"groups with {names.OWN_PREFIX} in their names belong to the database", place)
    try:
        names.check_topic_name(kind, table.options.get("topic", table.name))
        address.timeout_s(table.options.get("timeout", address.DEFAULT_TIMEOUT))
        if "${" not in (namespace := table.options.get("namespace", names.DEFAULT_NAMESPACE)):
            names.check_namespace(namespace)
    except SettingError as fault:
        raise SqlError(str(fault), place) from None
    if not kind.has_tags and ("tag" in table.options or any(column.metadata == "tag" for column in table.columns)):
        raise SqlError(f"messages on {kind.title} have no tags", place)
    if table.options["connector"] == UPSERT_KAFKA and not table.primary_key:
        raise SqlError(f"the connector '{UPSERT_KAFKA}' needs a PRIMARY KEY", place)
    if reason := _fault_of_key(table):
        raise SqlError(reason, place)


def _fault_of_key(table: Table) -> str | None:
    key, physical = key_columns(table), [column.name for column in table.columns if column.type and not column.metadata]
    if not key:
        needs_key = "key.format" in table.options or leaves_out_key(table)
        return (
            "say which columns make up the key: give 'key.format', with 'key.fields' or a PRIMARY KEY"
            if needs_key
            else None
        )
    if unknown := [name for name in key if name not in physical]:
        return f"'key.fields' names '{unknown[0]}', which is not a physical column of {table.name}"
    if table.primary_key and set(key) != set(table.primary_key):
        return "the primary key is the message's key, so 'key.fields' cannot name other columns"
    if any(column.metadata == "key" and not column.virtual for column in table.columns):
        return "the key is written from its fields, so a column of the metadata 'key' must be VIRTUAL"
    if len(key) > 1 and key_format(table) == "raw":
        return "'key.format' = 'raw' is for a key of one column; use 'json'"
    if leaves_out_key(table) and (registry.is_changelog(table.options) or len(key) == len(physical)):
        return "'value.fields-include' = 'EXCEPT_KEY' needs a column besides the key, and a format that is no changelog"
    prefix = table.options.get("key.fields-prefix", "")
    if prefix and not (leaves_out_key(table) and all(name.startswith(prefix) and name != prefix for name in key)):
        return f"'key.fields-prefix' needs 'value.fields-include' = 'EXCEPT_KEY', and key columns that start {prefix}"
    return None
