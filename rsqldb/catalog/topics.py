"""Topics as users name, configure and list them. Imports no Polars."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from rsqldb.common import option_types as q
from rsqldb.common.errors import SourceLocation, SqlError, SqlText, near_miss
from rsqldb_storage.protocol import DatabaseStore


def _milliseconds(text: str) -> int:
    return q.duration_us(text) // 1000


def _or_none(reader: Callable[[str], int]) -> Callable[[str], int | None]:
    return lambda text: None if text.lower() == "none" else reader(text)


OPTIONS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "shards": ("shards", q.whole_number),
    "storage_type": ("storage_type", str.lower),
    "flush": ("flush", q.one_of("sync", "async")),
    "compression": ("compression", q.one_of("none", "lz4", "zstd")),
    "retention.time": ("retention_ms", _or_none(_milliseconds)),
    "retention.size": ("retention_bytes", _or_none(q.size_bytes)),
    "compact": ("compact", q.boolean),
    "compact.keep-deletes": ("tombstone_retention_ms", _milliseconds),
    "max-message-size": ("max_message_bytes", q.size_bytes),
}
"""Each with the field of `TopicConfig` that it sets."""
_STRATEGY = {"strategy": ("strategy", q.one_of("migrate", "drop"))}


def check_name(name: str, place: SourceLocation | None = None) -> None:
    q.read("a topic's name", name, q.name, place)
    if name.startswith("sys."):
        raise SqlError(f"{name}: topics whose names start with sys. belong to the database", place)


def statement_with_options(
    verb: Literal["CREATE", "ALTER"], topic: str, options: Mapping[str, object]
) -> tuple[str, dict[str, str]]:
    """SQL and its variables, through which any text stays text."""
    variables = {"topic": topic}
    for at, (key, value) in enumerate(options.items()):
        variables |= {f"key{at}": key, f"value{at}": str(value)}
    listed = ", ".join(f"'${{key{at}}}' = '${{value{at}}}'" for at in range(len(options)))
    clause = f" {'WITH' if verb == 'CREATE' else 'SET'} ({listed})" if options else ""
    return f"{verb} TOPIC '${{topic}}'{clause}", variables


def read_options(pairs: Iterable[tuple[SqlText, SqlText]], *, altering: bool) -> dict[str, Any]:
    known = OPTIONS | _STRATEGY if altering else OPTIONS
    fields: dict[str, Any] = {}
    for spelling, value in pairs:
        if (key := spelling.text.lower()) not in known:
            advice = near_miss(key, known) or f"; there are {', '.join(known)}"
            raise SqlError(f"a topic has no option '{spelling.text}'{advice}", spelling.start)
        field, reader = known[key]
        if field in fields:
            raise SqlError(f"the option '{key}' is given twice", spelling.start)
        fields[field] = q.read(key, value.text, reader, value.start)
    return fields


def lift_broker_limits(store: DatabaseStore, name: str, unlimited: dict[str, Any]) -> None:
    """Undo the default retention that an outside broker gives a new topic. `unlimited` maps settings to None."""
    if any(getattr(store.topic(name).config, field) is not None for field in unlimited):
        store.alter_topic(name, **unlimited)
