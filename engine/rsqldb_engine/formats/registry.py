"""The formats by name. A new format is one entry here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from rsqldb_engine.formats import confluent, protobuf
from rsqldb_engine.formats.avro import ID_OPTION, SCHEMA_OPTIONS
from rsqldb_engine.formats.cdc import binlog, debezium
from rsqldb_engine.formats.csv import dialect
from rsqldb_engine.formats.csv.encoder import CsvWriter
from rsqldb_engine.formats.csv.parser import CsvParser
from rsqldb_engine.formats.event_encoder import CANAL, DEBEZIUM, MAXWELL, ChangeEventEncoder, EventLayout
from rsqldb_engine.formats.json.parser import JsonParser
from rsqldb_engine.formats.json.writer import JsonWriter
from rsqldb_engine.formats.options import choice
from rsqldb_engine.formats.protocols import DecodeOptions, Decoder, EncodeOptions, Encoder, Field, FormatError
from rsqldb_engine.formats.raw import RawParser, RawWriter
from rsqldb_engine.formats.text.value_format import TIME_OPTIONS, ValueFormat, unit_of_precision
from rsqldb_engine.formats.upserts import RowDecoder, RowEncoder


@dataclass(frozen=True)
class _Format:
    decoder: Callable[[DecodeOptions], Decoder]
    encoder: Callable[[EncodeOptions], Encoder]
    options: frozenset[str]
    is_changelog: bool = False
    metadata: Collection[str] = ()
    uses_precision: bool = False
    """The declared precision of a time decides what its numbers count."""


def _json_decoder(reading: DecodeOptions) -> Decoder:
    return RowDecoder(JsonParser(reading.fields, ValueFormat.of(reading.options, reading.zone), reading.names), reading)


def _json_writer(writing: EncodeOptions) -> JsonWriter:
    return JsonWriter(writing.columns, writing.shown_zone, iso=_is_iso(writing.options))


def _is_iso(options: Mapping[str, str]) -> bool:
    standard = choice(options, f"{format_name(options)}.timestamp-format.standard", ("sql", "iso-8601"))
    return standard == "iso-8601"


def _json_encoder(writing: EncodeOptions) -> Encoder:
    return RowEncoder(_json_writer(writing), writing)


def _event_encoder(layout: EventLayout, writing: EncodeOptions) -> Encoder:
    return ChangeEventEncoder(layout, _json_writer(writing), writing)


def _json_options(name: str) -> frozenset[str]:
    return TIME_OPTIONS | {f"{name}.{option}" for option in _JSON_OPTIONS}


def _csv_decoder(reading: DecodeOptions) -> Decoder:
    cells = dialect.Dialect.of(reading.options, reading.names)
    return RowDecoder(CsvParser(reading.fields, cells, reading.options, reading.zone), reading)


def _avro() -> ModuleType:
    """Imported at first use, which keeps the start quick."""
    return import_module("rsqldb_engine.formats.schemas.avro")


def _protobuf(module: str = "schemas.protobuf") -> ModuleType:
    try:
        return import_module(f"rsqldb_engine.formats.{module}")
    except ImportError:
        raise FormatError("The format 'protobuf' needs an extra: pip install 'rsqldb[protobuf]'") from None


def _only_in_files(_: DecodeOptions | EncodeOptions) -> NoReturn:
    raise FormatError("The format 'parquet' is for files; set 'connector' = 'filesystem'.")


# Of Flink's options, only the standard of timestamps has an effect, on how they are written.
_JSON_OPTIONS = frozenset({"timestamp-format.standard", "ignore-parse-errors", "encode.decimal-as-plain-number"})
_PROTOBUF_OPTIONS = {protobuf.SCHEMA_OPTION, protobuf.MESSAGE_OPTION, "protobuf.ignore-parse-errors"}

_FORMATS = {
    "json": _Format(_json_decoder, _json_encoder, _json_options("json") | {"json.fail-on-missing-field"}),
    "csv": _Format(
        _csv_decoder, lambda writing: RowEncoder(CsvWriter(writing), writing), TIME_OPTIONS | dialect.OPTIONS
    ),
    "raw": _Format(
        lambda reading: RowDecoder(RawParser.of(reading), reading),
        lambda writing: RowEncoder(RawWriter(writing), writing),
        TIME_OPTIONS,
    ),
    "debezium-json": _Format(
        debezium.decoder,
        partial(_event_encoder, DEBEZIUM),
        _json_options("debezium-json") | debezium.OPTIONS,
        is_changelog=True,
        metadata=debezium.METADATA,
        uses_precision=True,
    ),
    "canal-json": _Format(
        binlog.canal_decoder,
        partial(_event_encoder, CANAL),
        _json_options("canal-json").union(binlog.CANAL_FILTERS),
        is_changelog=True,
        metadata=binlog.CANAL_METADATA,
    ),
    "maxwell-json": _Format(
        binlog.maxwell_decoder,
        partial(_event_encoder, MAXWELL),
        _json_options("maxwell-json"),
        is_changelog=True,
        metadata=binlog.MAXWELL_METADATA,
    ),
    "avro": _Format(
        lambda reading: _avro().decoder(reading),
        lambda writing: _avro().encoder(writing),
        TIME_OPTIONS | {SCHEMA_OPTIONS[0]},
        uses_precision=True,
    ),
    "avro-confluent": _Format(
        lambda reading: _avro().decoder(reading),
        lambda writing: _avro().encoder(writing),
        TIME_OPTIONS | {*SCHEMA_OPTIONS, ID_OPTION} | confluent.option_names("avro-confluent"),
        uses_precision=True,
    ),
    "protobuf": _Format(
        lambda reading: _protobuf().decoder(reading),
        lambda writing: _protobuf().encoder(writing),
        TIME_OPTIONS | _PROTOBUF_OPTIONS | confluent.option_names("protobuf"),
    ),
    "parquet": _Format(_only_in_files, _only_in_files, TIME_OPTIONS),
}

FORMATS = tuple(_FORMATS)
METADATA_KEYS = tuple(dict.fromkeys(key for each in _FORMATS.values() for key in each.metadata))


def format_name(options: Mapping[str, str]) -> str:
    return choice(options, "format", FORMATS) or "json"


def option_names(name: str) -> frozenset[str]:
    """The table options that a format reads, besides `format`."""
    return _FORMATS[name].options


def is_changelog(options: Mapping[str, str]) -> bool:
    """Whether messages can retract rows with no key."""
    return _FORMATS[format_name(options)].is_changelog


def metadata_keys(options: Mapping[str, str]) -> Collection[str]:
    """What the format offers to a column that is declared `METADATA FROM`."""
    return _FORMATS[format_name(options)].metadata


def uses_precision(options: Mapping[str, str]) -> bool:
    return _FORMATS[format_name(options)].uses_precision


def with_schema(options: Mapping[str, str], fields: Sequence[Field], not_null: Collection[str]) -> Mapping[str, str]:
    """The options, with a schema for these fields if the format needs one and has none."""
    columns = {field.name: field.dtype for field in fields}
    if format_name(options) == "protobuf" and protobuf.SCHEMA_OPTION not in options:
        return {**options, protobuf.SCHEMA_OPTION: _protobuf("protobuf.schema").derive(columns)}
    if not format_name(options).startswith("avro") or any(name in options for name in SCHEMA_OPTIONS):
        return options
    from rsqldb_engine.formats.avro.schema import derive

    units = dict.fromkeys(columns, ValueFormat.of(options, "UTC").unit)
    if "timestamp.unit" not in options:
        units |= {field.name: "us" for field in fields if unit_of_precision(field.precision or 0) != "ms"}
    return {**options, SCHEMA_OPTIONS[0]: derive(columns, not_null, units)}


def decoder(reading: DecodeOptions) -> Decoder:
    return _FORMATS[format_name(reading.options)].decoder(reading)


def encoder(writing: EncodeOptions) -> Encoder:
    return _FORMATS[format_name(writing.options)].encoder(writing)
