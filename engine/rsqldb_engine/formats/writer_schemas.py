"""The parser for the schema that a registry holds under an id."""

import polars as pl

from rsqldb_engine.formats.avro import parser as avro
from rsqldb_engine.formats.confluent import FORMATS
from rsqldb_engine.formats.confluent.client import SchemaRegistry
from rsqldb_engine.formats.confluent.framing import FramedParser
from rsqldb_engine.formats.json.parser import JsonParser
from rsqldb_engine.formats.parsed import Parser
from rsqldb_engine.formats.protocols import DecodeOptions, FormatError
from rsqldb_engine.formats.text.value_format import TIME_OPTIONS, ValueFormat


def writer_parser(registry: SchemaRegistry, reading: DecodeOptions, schema_id: int) -> Parser:
    """It reads what follows the header, whichever kind of schema the writer used."""
    schema = registry.schema(schema_id)
    if schema is None:
        raise FormatError(f"the message has schema id {schema_id}, which {registry} does not know")
    try:
        match schema.kind:
            case "AVRO":
                return avro.writer_parser(reading, schema.text, [text for _, text in schema.references])
            case "PROTOBUF":
                from rsqldb_engine.formats.protobuf.parser import IndexedParser
                from rsqldb_engine.formats.protobuf.schema import compile_schema

                return IndexedParser(reading, compile_schema(schema.text, schema.references))
    except FormatError as error:
        raise FormatError(f"the schema with id {schema_id} cannot be used: {error}") from None
    return JsonParser(reading.fields, ValueFormat.of(reading.options, reading.zone))


def key_parser(reading: DecodeOptions) -> Parser:
    """For the keys of deletes. With no registry, only a key of one column leaves no doubt about its Avro schema."""
    fields = tuple(reading.key_fields())
    options = {name: text for name, text in reading.options.items() if name in TIME_OPTIONS}
    keys = DecodeOptions(fields, options=options, zone=reading.zone)
    prefixes = (f"{side}{name}" for side in ("key.", "") for name in FORMATS)
    registry = next(filter(None, (SchemaRegistry.of(reading.options, prefix) for prefix in prefixes)), None)

    def parser_for(schema_id: int) -> Parser:
        if registry is not None:
            return writer_parser(registry, keys, schema_id)
        (field, *others) = fields
        if others or not (field.dtype == pl.String or field.dtype.is_integer()):
            raise FormatError(f"it has schema id {schema_id}, and the table names no schema registry")
        return avro.writer_parser(keys, '"string"' if field.dtype == pl.String else '"long"', ())

    return FramedParser(fields, parser_for, "")
