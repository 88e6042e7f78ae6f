"""The format `protobuf`. No plain message starts with a zero byte, so each shows whether it has a header."""

from functools import partial

import numpy as np

from rsqldb_engine.formats.avro import pieces
from rsqldb_engine.formats.confluent import framing
from rsqldb_engine.formats.confluent.client import SchemaRegistry
from rsqldb_engine.formats.parsed import Parser
from rsqldb_engine.formats.protobuf.encoder import MessageWriter
from rsqldb_engine.formats.protobuf.parser import IndexedParser, ProtobufParser
from rsqldb_engine.formats.protobuf.schema import table_message
from rsqldb_engine.formats.protocols import DecodeOptions, Decoder, EncodeOptions, Encoder
from rsqldb_engine.formats.text.value_format import ValueFormat
from rsqldb_engine.formats.upserts import CheckedEncoder, RowDecoder
from rsqldb_engine.formats.writer_schemas import writer_parser


def decoder(reading: DecodeOptions) -> Decoder:
    _, _, message = table_message(reading.options, reading.types)
    if registry := SchemaRegistry.of(reading.options, "protobuf"):
        advice = "; to read plain messages, leave out 'protobuf.url'"
        return RowDecoder(
            framing.FramedParser(reading.fields, partial(writer_parser, registry, reading), advice), reading
        )
    # Fields go by their numbers, so the table's schema reads every version of it, whatever the id.
    indexed: Parser = IndexedParser(reading, message.file)
    return RowDecoder(
        framing.FramedParser(reading.fields, lambda _: indexed, ProtobufParser(reading, message)), reading
    )


def encoder(writing: EncodeOptions) -> Encoder:
    text, path, message = table_message(writing.options, writing.columns)
    writer = MessageWriter(message, writing.columns, ValueFormat.of(writing.options, writing.zone))
    if (registry := SchemaRegistry.of(writing.options, "protobuf")) is None:
        return CheckedEncoder(writer, writing)
    position = b"".join(pieces.numbers(np.array([0] if path == (0,) else [len(path), *path])).to_pylist())
    return CheckedEncoder(writer, writing, lambda: framing.header(registry.register("PROTOBUF", text)) + position)
