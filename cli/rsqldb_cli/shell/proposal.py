"""Proposes a CREATE TABLE that fits a topic's latest messages."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rsqldb.catalog.describing import quoted_text
from rsqldb.client.sql_client import SqlClient
from rsqldb.common.errors import near_miss
from rsqldb_cli.shell.words import sql_name
from rsqldb_storage.errors import Error

_SAMPLE_MESSAGES = 1000
_SAMPLE_BYTES = 4 << 20
_DEEPEST_TYPE = 4
_MAX_FIELDS = 200
_TIMES = {
    "DATE": r"\d{4}-\d\d-\d\d",
    "TIMESTAMP(3)": r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*",
    "TIMESTAMP_LTZ(3)": r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*(Z|[+-]\d\d:?\d\d)",
}


def sample(line: SqlClient, topic: str) -> list[bytes]:
    """The latest values of each shard."""
    store = line.store
    if not store.has_topic(topic):
        raise Error(f"there is no topic {topic}{near_miss(topic, [other.name for other in store.topics()])}")
    shards, values = store.topic(topic).config.shards, []
    for shard in range(shards):
        first_offset, next_offset = store.bounds(topic, shard)
        start = max(first_offset, next_offset - _SAMPLE_MESSAGES // shards - 1)
        messages, _ = store.read(topic, shard, start, max_messages=_SAMPLE_MESSAGES, max_bytes=_SAMPLE_BYTES // shards)
        values += [value for value in messages.values.to_list() if value]
    if not values:
        raise Error(f"the topic {topic} has no messages to go by")
    return values


def propose(topic: str, values: Sequence[bytes]) -> str:
    objects = [found for found in map(_object, values) if found is not None]
    options, remarks = {"topic": topic}, []
    if objects and all("op" in each and ("before" in each or "after" in each) for each in objects):
        options["format"] = "debezium-json"
        rows = [row for each in objects if isinstance(row := each.get("after") or each.get("before"), dict)]
    else:
        rows = objects
    fields = _fields(rows)
    columns = {name: _type(found, 1) for name, found in list(fields.items())[:_MAX_FIELDS] if _can_be_named(name)}
    if not columns or len(objects) * 2 < len(values):
        columns, options["format"] = {"line": "STRING"}, "raw"
    else:
        if others := len(values) - len(objects):
            remarks.append(f"{others} of {len(values)} messages are not JSON objects, and would be rejected.")
        if left_out := [name for name in fields if name not in columns]:
            remarks.append(f"Fields left out: {', '.join(map(ascii, left_out[:10]))}{', ...' * (len(left_out) > 10)}")
    elements = ",\n".join(f"    {sql_name(name)} {type_}" for name, type_ in columns.items())
    settings = ", ".join(f"'{key}' = {quoted_text(value)}" for key, value in options.items())
    table = sql_name(re.sub(r"\W", "_", topic))
    return "".join(f"-- {remark}\n" for remark in remarks) + f"CREATE TABLE {table} (\n{elements}\n) WITH ({settings});"


def _object(value: bytes) -> dict[str, Any] | None:
    try:
        found = json.loads(value)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _fields(objects: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each field's values, under the letter case in which its name first appeared."""
    spellings: dict[str, str] = {}
    fields: dict[str, list[Any]] = {}
    for each in objects:
        for name, value in each.items():
            fields.setdefault(spellings.setdefault(name.casefold(), name), []).append(value)
    return fields


def _can_be_named(name: str) -> bool:
    return name.isprintable() and name.strip().lower() not in ("", "_weight") and not re.search(r"\.|\$\{", name)


def _type(values: Sequence[Any], depth: int) -> str:
    """STRING where nothing else fits all of them, since it takes any JSON."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {bool}:
        return "BOOLEAN"
    if kinds == {int}:
        bits = max(value.bit_length() for value in values)
        return "BIGINT" if bits < 64 else "DECIMAL(38, 0)" if bits < 127 else "STRING"
    if float in kinds and kinds <= {int, float}:
        return "DOUBLE"
    if kinds == {str}:
        return next((type_ for type_, form in _TIMES.items() if all(_is_time(form, v) for v in values)), "STRING")
    if kinds == {list} and depth < _DEEPEST_TYPE:
        return f"ARRAY<{_type([item for items in values for item in items], depth + 1)}>"
    if kinds == {dict} and depth < _DEEPEST_TYPE:
        fields = _fields(values)
        if 0 < len(fields) <= _MAX_FIELDS and all(map(_can_be_named, fields)):
            return f"ROW<{', '.join(f'{sql_name(name)} {_type(found, depth + 1)}' for name, found in fields.items())}>"
    return "STRING"


def _is_time(form: str, text: str) -> bool:
    try:
        return bool(re.fullmatch(form, text) and datetime.fromisoformat(text))
    except ValueError:
        return False
