"""A table's options for Avro: its schema, and Confluent's framing, which is a zero and the schema's id."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.formats.avro import ID_OPTION, SCHEMA_OPTIONS, schema
from rsqldb_engine.formats.avro.schema import Type
from rsqldb_engine.formats.options import whole_number
from rsqldb_engine.formats.protocols import FormatError
from rsqldb_engine.formats.value_format import ValueFormat

HEADER_BYTES = 5


@dataclass(frozen=True)
class Framing:
    record: Type
    is_confluent: bool
    schema_id: int | None
    branch: int | None
    """If the schema is a union of null and the record, as Flink makes them, the record's place in it."""

    @staticmethod
    def of(options: Mapping[str, str], columns: Mapping[str, pl.DataType]) -> "Framing":
        if "path" in options:
            raise FormatError("The format 'avro' is for the messages of topics. For files, use 'parquet'.")
        given = [options[name] for name in SCHEMA_OPTIONS if name in options]
        if len(given) > 1:
            raise FormatError(f"Give '{SCHEMA_OPTIONS[0]}' or '{SCHEMA_OPTIONS[1]}', not both.")
        record = schema.parse(given[0] if given else schema.derive(columns, (), ValueFormat.of(options, "UTC").unit))
        kinds, branch = [member.kind for member in record.members], None
        if record.kind == "union" and sorted(kinds) == ["null", "record"] and len(columns) != 1:
            record = record.members[branch := kinds.index("record")]
        if record.kind != "record":
            if len(columns) != 1:
                raise FormatError(f"An Avro schema that is no record needs a table of one column, not {len(columns)}.")
            record = Type("record", (record,), tuple(columns))
        schema_id = whole_number(options, ID_OPTION, 0, most=2**31 - 1) if ID_OPTION in options else None
        return Framing(record, options["format"].lower() == "avro-confluent", schema_id, branch)
