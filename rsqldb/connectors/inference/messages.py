"""The columns of JSON messages."""

import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError, near_miss
from rsqldb.common.types import SqlType
from rsqldb.connectors.inference.inferred import Inferred, by_field, can_be_named, can_be_row, left_out
from rsqldb.connectors.inference.text import DATE_ORDER, exact_type, integer_type, settling_options, time_type
from rsqldb_engine.formats.cdc.connect import ConnectType, parse_schema
from rsqldb_engine.formats.cdc.logical_types import natural_type

if TYPE_CHECKING:
    from rsqldb_storage.protocol import TopicStore

SAMPLE_BYTES = 4 << 20
RAW = Inferred({"line": types.STRING}, {"format": "raw"})

_SAMPLE_MESSAGES = 1000
_MAX_DEPTH = 4
_MAX_COLUMNS = 2000
_MAX_ROW_FIELDS = 200
_TIME_TYPES = (types.DATE, types.TIME, types.TIMESTAMP, types.INTERVAL)


def sample_topic(store: "TopicStore", topic: str) -> list[bytes]:
    """The latest values of each shard."""
    if not store.has_topic(topic):
        raise SqlError(f"there is no topic {topic}{near_miss(topic, [other.name for other in store.topics()])}")
    shards, values = store.topic(topic).config.shards, []
    for shard in range(shards):
        first_offset, next_offset = store.bounds(topic, shard)
        start = max(first_offset, next_offset - _SAMPLE_MESSAGES // shards - 1)
        messages, _ = store.read(topic, shard, start, max_messages=_SAMPLE_MESSAGES, max_bytes=SAMPLE_BYTES // shards)
        values += [value for value in messages.values.to_list() if value]
    if not values:
        raise SqlError(f"the topic {topic} has no messages to go by")
    return values


def infer_messages(values: Sequence[bytes], options: Mapping[str, str]) -> Inferred:
    """With no format in the options, it also knows Debezium's events, and takes anything else for `raw`."""
    given = options.get("format")
    if given == "raw":
        return RAW
    if given not in (None, "json", "debezium-json"):
        raise SqlError(f"they are not inferred for the format '{given}'")
    rows = objects = [found for found in map(_object, values) if found is not None]
    events = [payload if isinstance(payload := each.get("payload"), dict) else each for each in objects]
    added: dict[str, str] = {}
    if given == "debezium-json" or (given is None and events and all(map(_is_change_event, events))):
        added["format"] = "debezium-json"
        rows = [row for each in events if isinstance(row := each.get("after") or each.get("before"), dict)]
    fields = by_field(rows)
    named = [name for name in fields if can_be_named(name)][:_MAX_COLUMNS]
    if given is None and (not named or len(objects) * 2 < len(values)):
        return RAW
    if not named:
        raise SqlError("its input holds no JSON object with fields")
    others = len(values) - len(objects)
    remarks = [f"{others} of {len(values)} messages are not JSON objects, and would be rejected."] * bool(others)
    texts = [
        _strings(fields[name]) for name in named if _type(fields[name][:_SAMPLE_MESSAGES], options, 1) == types.STRING
    ]
    added |= settling_options(texts, options, [DATE_ORDER])
    options = {**options, **added}
    columns = {name: _type(fields[name], options, 1) for name in named}
    if "format" in added and isinstance(schema := objects[-1].get("schema"), dict):
        row = parse_schema(json.dumps(schema, default=float)).member("after")
        columns = {name: _logical_type(row.member(name)) or type_ for name, type_ in columns.items()}
    remarks += left_out([name for name in fields if name not in columns])
    return Inferred(columns, added, tuple(remarks))


def _logical_type(field: ConnectType) -> SqlType | None:
    """What a change event's schema says of a field whose JSON is only a number or base64."""
    if field.items is not None:
        return (element := _logical_type(field.items)) and types.array_of(element)
    if field.logical is None:
        return None
    dtype = natural_type(field.logical, field.parameters)
    if isinstance(dtype, pl.Decimal):
        return types.decimal(dtype.precision, dtype.scale)
    return next((each for each in _TIME_TYPES if each.dtype == dtype), types.STRING)


def _is_change_event(message: Mapping[str, Any]) -> bool:
    return "op" in message and any(isinstance(message.get(side), dict) for side in ("before", "after"))


def _object(value: bytes) -> dict[str, Any] | None:
    try:
        found = json.loads(value, parse_float=Decimal)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _strings(values: Sequence[Any]) -> pl.Series:
    return pl.Series([value for value in values if isinstance(value, str) and value.isprintable()], dtype=pl.String)


def _type(values: Sequence[Any], options: Mapping[str, str], depth: int) -> SqlType:
    """STRING where nothing else fits all of them, since it takes any JSON."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {bool}:
        return types.BOOLEAN
    if kinds == {int}:
        return integer_type(pl.Series([str(min(values)), str(max(values))]))
    if kinds and kinds <= {int, float, Decimal}:
        return exact_type(pl.Series(list(map(str, values)))) or types.DOUBLE
    if kinds == {str} and all(map(str.isprintable, values)):
        return time_type(pl.Series(values), options) or types.STRING
    if kinds == {list} and depth < _MAX_DEPTH:
        return types.array_of(_type([item for items in values for item in items], options, depth + 1))
    if kinds == {dict} and depth < _MAX_DEPTH:
        fields = by_field(values)
        if len(fields) <= _MAX_ROW_FIELDS and can_be_row(fields):
            return types.row_of({name: _type(found, options, depth + 1) for name, found in fields.items()})
    return types.STRING
