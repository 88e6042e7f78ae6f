"""The options with which a table's messages are read and written."""

from collections.abc import Mapping

from rsqldb.common.names import match_name
from rsqldb.common.types import SqlType
from rsqldb.sql.connector_factory import ScanSpec, SinkSpec
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Table, TableColumn
from rsqldb_engine.connectors.topic.metadata import Metadata
from rsqldb_engine.formats import confluent, registry
from rsqldb_engine.formats.keys import PLAIN_KEYS_OPTION
from rsqldb_engine.formats.protocols import DecodeOptions, EncodeOptions, Field


def format_options(table: Table) -> Mapping[str, str]:
    """A format that needs a schema gets one from all the table's columns, whichever of them a query uses."""
    left_out = key_columns(table) if leaves_out_key(table) else ()
    columns = [each for each in table.columns if not each.metadata and each.name not in left_out]
    options = {**_default_subject(table, table.options, "value"), **table.options}
    if table.view_key is not None:
        options[PLAIN_KEYS_OPTION] = "true"
    return _with_schema(table, options, {column.name: column for column in columns})


def key_options(table: Table) -> Mapping[str, str]:
    """Those of the key's own format. It uses the value's registry, unless it names one itself."""
    name = key_format(table)
    own = {key.removeprefix("key."): text for key, text in table.options.items() if key.startswith(f"key.{name}.")}
    if name not in confluent.FORMATS:
        return {"format": name}
    if not confluent.registry_urls(own, name):
        shared = confluent.option_names(name) - {f"{name}.{confluent.SUBJECT}"}
        own = {key: text for key, text in table.options.items() if key in shared} | own
    options = {"format": name, **_default_subject(table, {"format": name}, "key"), **own}
    columns = {column.name: column for column in table.columns}
    return _with_schema(table, options, {name_in_key(table, each): columns[each] for each in key_columns(table)})


def _default_subject(table: Table, options: Mapping[str, str], side: str) -> dict[str, str]:
    if (name := registry.format_name(options)) not in confluent.FORMATS:
        return {}
    return {f"{name}.{confluent.SUBJECT}": f"{descriptor_of(table).location(table)}-{side}"}


def _with_schema(table: Table, options: Mapping[str, str], columns: Mapping[str, TableColumn]) -> Mapping[str, str]:
    fields = [Field(name, name, column.type.dtype, column.precision) for name, column in columns.items() if column.type]
    not_null = {name for name, column in columns.items() if column.not_null or column.name in table.primary_key}
    return registry.with_schema(options, fields, not_null)


def physical_columns(table: Table) -> dict[str, SqlType]:
    return {column.name: column.type for column in table.columns if column.type and not column.metadata}


def metadata_columns(scan: ScanSpec) -> dict[str, Metadata]:
    """Those that the connector fills. The decoder fills those of the format."""
    columns = {name: column for name, column in scan.columns.items() if not column.format_metadata}
    return {name: Metadata(c.metadata, c.type.dtype) for name, c in columns.items() if c.metadata and c.type}


def full_scan(table: Table) -> ScanSpec:
    """A scan of every physical column. Building its decoder checks the format's options."""
    columns = {f"c{at}": column for at, column in enumerate(table.columns) if column.type and not column.metadata}
    return ScanSpec(table, columns, "deleted" if table.changelog or table.primary_key else None, "UTC")


def decode_options(scan: ScanSpec) -> DecodeOptions:
    table = scan.table
    typed = [(name, column, column.type.dtype) for name, column in scan.columns.items() if column.type]
    fields = tuple(Field(c.name, name, dtype, c.precision) for name, c, dtype in typed if not c.metadata)
    metadata = tuple(Field(c.format_metadata, name, dtype) for name, c, dtype in typed if c.format_metadata)
    names = tuple(physical_columns(table))
    return DecodeOptions(
        fields, names, format_options(table), scan.zone, table.primary_key, scan.deleted, metadata=metadata
    )


def encode_options(write: SinkSpec) -> EncodeOptions:
    assert write.table is not None
    physical = physical_columns(write.table)
    columns = {name: type_.dtype for name, type_ in write.columns.items() if name in physical}
    key = write.table.view_key or write.key
    hidden = {name: type_.dtype for name, type_ in (write.hidden_key or {}).items()}
    return EncodeOptions(columns, format_options(write.table), write.zone, write.updating, key, hidden_key=hidden)


def key_columns(table: Table) -> tuple[str, ...]:
    """The columns that make up a message's key, where the table says how to write it."""
    if "key.fields" not in table.options:
        return table.primary_key if "key.format" in table.options else ()
    declared = [column.name for column in table.columns if column.type and not column.metadata]
    given = [name.strip() for name in table.options["key.fields"].replace(",", ";").split(";")]
    return tuple(match_name(name, declared) or name for name in given)


def key_format(table: Table) -> str:
    return table.options.get("key.format", "json").strip().lower()


def name_in_key(table: Table, column: str) -> str:
    return column.removeprefix(table.options.get("key.fields-prefix", ""))


def leaves_out_key(table: Table) -> bool:
    return table.options.get("value.fields-include", "").strip().lower() == "except_key"
