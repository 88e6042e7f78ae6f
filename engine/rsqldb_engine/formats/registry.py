"""The formats by name. A new format is one entry here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NoReturn

import polars as pl

from rsqldb_engine.formats.avro import ID_OPTION, SCHEMA_OPTIONS
from rsqldb_engine.formats.csv import dialect
from rsqldb_engine.formats.csv.encoder import CsvWriter
from rsqldb_engine.formats.csv.parser import CsvParser
from rsqldb_engine.formats.debezium import SCHEMA_OPTION, DebeziumDecoder, DebeziumEncoder
from rsqldb_engine.formats.json.parser import JsonParser
from rsqldb_engine.formats.json.writer import JsonWriter
from rsqldb_engine.formats.options import choice
from rsqldb_engine.formats.protocols import DecodeOptions, Decoder, EncodeOptions, Encoder, FormatError
from rsqldb_engine.formats.raw import RawParser, RawWriter
from rsqldb_engine.formats.upserts import RowDecoder, RowEncoder
from rsqldb_engine.formats.value_format import TIME_OPTIONS, ValueFormat


@dataclass(frozen=True)
class _Format:
    decoder: Callable[[DecodeOptions], Decoder]
    encoder: Callable[[EncodeOptions], Encoder]
    options: frozenset[str]


def _json_decoder(reading: DecodeOptions) -> Decoder:
    return RowDecoder(JsonParser(reading.fields, ValueFormat.of(reading.options, reading.zone), reading.names), reading)


def _json_encoder(writing: EncodeOptions) -> Encoder:
    return RowEncoder(JsonWriter(writing.columns, writing.shown_zone), writing)


def _csv_decoder(reading: DecodeOptions) -> Decoder:
    cells = dialect.Dialect.of(reading.options, reading.names)
    return RowDecoder(CsvParser(reading.fields, cells, reading.options, reading.zone), reading)


def _avro_decoder(reading: DecodeOptions) -> Decoder:
    from rsqldb_engine.formats.avro.parser import AvroParser

    return RowDecoder(AvroParser(reading), reading)


def _avro_encoder(writing: EncodeOptions) -> Encoder:
    from rsqldb_engine.formats.avro.encoder import AvroEncoder

    return AvroEncoder(writing)


def _only_in_files(_: DecodeOptions | EncodeOptions) -> NoReturn:
    raise FormatError("The format 'parquet' is for files; set 'connector' = 'filesystem'.")


# Flink's scripts carry these. Every spelling of a time is read, and a broken message is always set aside.
_JSON_OPTIONS = frozenset({"timestamp-format.standard", "ignore-parse-errors", "encode.decimal-as-plain-number"})

_FORMATS = {
    "json": _Format(
        _json_decoder,
        _json_encoder,
        TIME_OPTIONS | {f"json.{name}" for name in (*_JSON_OPTIONS, "fail-on-missing-field")},
    ),
    "csv": _Format(
        _csv_decoder, lambda writing: RowEncoder(CsvWriter(writing), writing), TIME_OPTIONS | dialect.OPTIONS
    ),
    "raw": _Format(
        lambda reading: RowDecoder(RawParser.of(reading), reading),
        lambda writing: RowEncoder(RawWriter(writing), writing),
        TIME_OPTIONS,
    ),
    "debezium-json": _Format(
        DebeziumDecoder,
        DebeziumEncoder,
        TIME_OPTIONS | {SCHEMA_OPTION} | {f"debezium-json.{name}" for name in _JSON_OPTIONS},
    ),
    "avro": _Format(_avro_decoder, _avro_encoder, TIME_OPTIONS | {SCHEMA_OPTIONS[0]}),
    "avro-confluent": _Format(_avro_decoder, _avro_encoder, TIME_OPTIONS | {*SCHEMA_OPTIONS, ID_OPTION}),
    "parquet": _Format(_only_in_files, _only_in_files, TIME_OPTIONS),
}

FORMATS = tuple(_FORMATS)


def format_name(options: Mapping[str, str]) -> str:
    return choice(options, "format", FORMATS) or "json"


def option_names(name: str) -> frozenset[str]:
    """The table options that a format reads, besides `format`."""
    return _FORMATS[name].options


def is_changelog(options: Mapping[str, str]) -> bool:
    """Whether messages can take rows back with no key."""
    return format_name(options) == "debezium-json"


def with_schema(
    options: Mapping[str, str], columns: Mapping[str, pl.DataType], not_null: Collection[str]
) -> Mapping[str, str]:
    """The options, with a schema for these columns if the format needs one and has none."""
    if not format_name(options).startswith("avro") or any(name in options for name in SCHEMA_OPTIONS):
        return options
    from rsqldb_engine.formats.avro.schema import derive

    return {**options, SCHEMA_OPTIONS[0]: derive(columns, not_null, ValueFormat.of(options, "UTC").unit)}


def decoder(reading: DecodeOptions) -> Decoder:
    return _FORMATS[format_name(reading.options)].decoder(reading)


def encoder(writing: EncodeOptions) -> Encoder:
    return _FORMATS[format_name(writing.options)].encoder(writing)
