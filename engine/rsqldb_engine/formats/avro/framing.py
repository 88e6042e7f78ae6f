"""The record that a schema's messages hold, whose fields are a table's columns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.formats.avro import ID_OPTION, SCHEMA_OPTIONS, schema
from rsqldb_engine.formats.avro.schema import Type
from rsqldb_engine.formats.options import whole_number
from rsqldb_engine.formats.protocols import FormatError
from rsqldb_engine.formats.text.value_format import ValueFormat


@dataclass(frozen=True)
class Framing:
    record: Type
    branch: int | None
    """If the schema is a union of null and the record, as Flink makes them, the record's place in it."""

    @staticmethod
    def of(root: Type, columns: Collection[str], *, is_foreign: bool = False) -> "Framing":
        """A foreign schema is a writer's, which was not chosen to suit the table."""
        kinds = [member.kind for member in root.members]
        if root.kind == "union" and sorted(kinds) == ["null", "record"]:
            record = root.members[branch := kinds.index("record")]
            names = {name.lower() for name in record.names}
            if len(columns) != 1 or (is_foreign and all(column.lower() in names for column in columns)):
                return Framing(record, branch)
        if root.kind == "record":
            return Framing(root, None)
        if len(columns) != 1:
            raise FormatError(f"An Avro schema that is no record needs a table of one column, not {len(columns)}.")
        return Framing(Type("record", (root,), tuple(columns)), None)


def table_schema(options: Mapping[str, str], columns: Mapping[str, pl.DataType]) -> str:
    """The schema that the options give, or else one for the columns."""
    if "path" in options:
        raise FormatError("The format 'avro' is for the messages of topics. For files, use 'parquet'.")
    given = [options[name] for name in SCHEMA_OPTIONS if name in options]
    if len(given) > 1:
        raise FormatError(f"Give '{SCHEMA_OPTIONS[0]}' or '{SCHEMA_OPTIONS[1]}', not both.")
    return (
        given[0] if given else schema.derive(columns, (), dict.fromkeys(columns, ValueFormat.of(options, "UTC").unit))
    )


def given_id(options: Mapping[str, str]) -> int | None:
    return whole_number(options, ID_OPTION, 0, most=2**31 - 1) if ID_OPTION in options else None
