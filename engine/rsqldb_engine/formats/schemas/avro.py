"""The formats `avro` and `avro-confluent`."""

from functools import cached_property, partial

from rsqldb_engine.formats.avro import ID_OPTION, schema
from rsqldb_engine.formats.avro.encoder import RecordWriter
from rsqldb_engine.formats.avro.framing import Framing, given_id, table_schema
from rsqldb_engine.formats.avro.parser import AvroParser, table_framing
from rsqldb_engine.formats.confluent import HEADER_BYTES, framing
from rsqldb_engine.formats.confluent.client import SchemaRegistry
from rsqldb_engine.formats.parsed import Parsed, Parser
from rsqldb_engine.formats.protocols import DecodeOptions, Decoder, EncodeOptions, Encoder, FormatError
from rsqldb_engine.formats.text.value_format import ValueFormat
from rsqldb_engine.formats.upserts import CheckedEncoder, RowDecoder
from rsqldb_engine.formats.writer_schemas import writer_parser
from rsqldb_storage.common.values import Values

_CONFLUENT = "avro-confluent"
_PLAIN_ADVICE = "; is its 'format' plain 'avro'?"


def decoder(reading: DecodeOptions) -> Decoder:
    is_framed = reading.options["format"].lower() == _CONFLUENT
    own = AvroParser(reading, table_framing(reading), is_framed=is_framed)
    if not is_framed:
        return RowDecoder(own, reading)
    registry, only_id = SchemaRegistry.of(reading.options, _CONFLUENT), given_id(reading.options)
    if registry is None and only_id is None:
        return RowDecoder(_FirstIdParser(reading, own), reading)

    def parser_for(schema_id: int) -> Parser:
        if only_id not in (None, schema_id):
            raise FormatError(f"the message has schema id {schema_id}, but '{ID_OPTION}' is {only_id}")
        return own if registry is None else writer_parser(registry, reading, schema_id)

    return RowDecoder(framing.FramedParser(reading.fields, parser_for, _PLAIN_ADVICE), reading)


class _FirstIdParser:
    """With no registry and no id, the table's schema is taken to be that of the oldest message that fits it."""

    def __init__(self, reading: DecodeOptions, own: Parser) -> None:
        self._reading, self._own = reading, own
        self._framed = framing.FramedParser(reading.fields, self._parser_for, _PLAIN_ADVICE)
        self._first_seen: int | None = None

    def parse(self, values: Values) -> Parsed:
        if self._first_stored is None and self._first_seen is None:
            self._first_seen = self._first_id(values)
        if self._first_stored is None and self._first_seen is None:  # None fits, and the schema can tell why.
            return framing.FramedParser(self._reading.fields, lambda _: self._own, _PLAIN_ADVICE).parse(values)
        return self._framed.parse(values)

    @cached_property
    def _first_stored(self) -> int | None:
        """From the topic's start, so that a job which resumes further on decides as it did before."""
        read = self._reading.first_messages
        return None if read is None else self._first_id(read())

    def _first_id(self, values: Values) -> int | None:
        is_framed, ids = framing.headers(values)
        if not len(rows := is_framed.nonzero()[0]):
            return None
        fitting = self._own.parse(framing.without_prefix(values, rows, HEADER_BYTES)).decoded().index
        fitting_ids = ids[rows] if fitting is None else ids[rows[fitting.to_numpy()]]
        return int(fitting_ids[0]) if len(fitting_ids) else None

    def _parser_for(self, schema_id: int) -> Parser:
        first = self._first_seen if self._first_stored is None else self._first_stored
        if schema_id != first:
            raise FormatError(
                f"the message has schema id {schema_id}, and the topic's first has {first}; set '{_CONFLUENT}.url' to "
                f"your schema registry to read both, or '{ID_OPTION}' to the id of the table's schema"
            )
        return self._own


def encoder(writing: EncodeOptions) -> Encoder:
    text = table_schema(writing.options, writing.columns)
    value_format = ValueFormat.of(writing.options, writing.zone)
    writer = RecordWriter(Framing.of(schema.parse(text), writing.columns), writing.columns, value_format)
    if writing.options["format"].lower() != _CONFLUENT:
        return CheckedEncoder(writer, writing)
    if (schema_id := given_id(writing.options)) is not None:
        return CheckedEncoder(writer, writing, partial(framing.header, schema_id))
    if (registry := SchemaRegistry.of(writing.options, _CONFLUENT)) is None:
        advice = f"set '{ID_OPTION}' to the schema's id, or '{_CONFLUENT}.url' to your schema registry"
        raise FormatError(f"To write '{_CONFLUENT}', {advice}.")
    return CheckedEncoder(writer, writing, lambda: framing.header(registry.register("AVRO", text)))
