"""The options of a table: which there are, and what they let a query do with it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from rsqldb.catalog import topics
from rsqldb.common import option_types as q
from rsqldb.common.errors import SourceLocation, SqlError, SqlText, near_miss
from rsqldb.sql.ir import broker_options
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.connectors import console, datagen, files, subtopics
from rsqldb_engine.formats import registry

_OWN_CONNECTORS = ("topic", "filesystem", "datagen", "print", "blackhole")
CONNECTORS = (*_OWN_CONNECTORS, *broker_options.CONNECTORS)
SYSTEM = "system"
_OTHER_NAMES = {
    "data_format": "format",
    "value.format": "format",
    "properties.group.id": "group",
    "scan.watermark.idle-timeout": "watermark.idle-timeout",
}
_NO_REGISTRY = "no registry is asked; give the messages' schema in 'avro-confluent.schema'"
_FLINKS_ALONE = {
    "topic-pattern": f"a table reads one topic; {broker_options.ONE_TOPIC_ADVICE}",
    "avro-confluent.url": _NO_REGISTRY,
    "avro-confluent.schema-registry.url": _NO_REGISTRY,
}
_ANY_CASE = ("connector", "format")

Reader = Callable[[str], Any]
_TOPIC: dict[str, Reader] = {
    "topic": q.name,
    "tag": q.name,
    "group": q.name,
    "scan.startup.mode": q.one_of(
        "earliest",
        "latest",
        "offset",
        "timestamp",
        "group-offsets",
        earliest_offset="earliest",
        latest_offset="latest",
        specific_offsets="offset",
    ),
    "scan.startup.offset": q.whole_number,
    "scan.startup.specific-offsets": q.offsets_by_shard,
    "scan.startup.timestamp": q.instant_us,
    "scan.startup.timestamp-millis": q.instant_us,
    "scan.bounded.mode": q.one_of(
        "unbounded", "latest", "offset", "timestamp", latest_offset="latest", specific_offsets="offset"
    ),
    "scan.bounded.offset": q.whole_number,
    "scan.bounded.specific-offsets": q.offsets_by_shard,
    "scan.bounded.timestamp": q.instant_us,
    "scan.bounded.timestamp-millis": q.instant_us,
}
_EVENT_TIME: dict[str, Reader] = {
    "watermark.idle-timeout": q.duration_us,
    "watermark.quiet-timeout": q.duration_us,
    "watermark.max-ahead": q.duration_us,
}
_READERS = _TOPIC | _EVENT_TIME | broker_options.READERS | {"json.fail-on-missing-field": q.one_of("false")}


def connector_of(table: Table) -> str:
    return table.options.get("connector", "topic")


def has_messages(table: Table) -> bool:
    """Whether it is a topic, be it the database's or an outside broker's."""
    return connector_of(table) in ("topic", *broker_options.CONNECTORS)


def outside_topic_of(table: Table) -> str | None:
    return table.options.get("topic", table.name) if connector_of(table) in broker_options.CONNECTORS else None


def topic_of(table: Table) -> str | None:
    """Among the database's own topics."""
    if table.view_key is not None:
        return f"sys.view.{table.name.casefold()}"
    if topic_filter := filter_of(table):
        return subtopics.root_of(topic_filter)
    return table.options.get("topic", table.name) if connector_of(table) == "topic" else None


def location_of(table: Table) -> str | None:
    return topic_of(table) or outside_topic_of(table) or table.options.get("path")


def filter_of(table: Table) -> str | None:
    """Its topic, where that is an MQTT filter such as `sensors/+/temp`."""
    name = table.options.get("topic", "")
    return name if connector_of(table) == "topic" and subtopics.is_filter(name) else None


def tag_of(table: Table) -> str | None:
    """The tag that its own messages get, so that it can read them back."""
    first = table.options.get("tag", "*").split("||")[0].strip()
    return None if first == "*" else first


def value_of(table: Table, key: str) -> Any:
    return q.read(key, table.options[key], _READERS[key]) if key in table.options else None


def is_bounded(table: Table) -> bool:
    """Whether its input comes to an end, even where topics are kept."""
    if connector_of(table) == "datagen":
        return "number-of-rows" in table.options or "sequence" in map(str.lower, table.options.values())
    if has_messages(table):
        return value_of(table, "scan.bounded.mode") not in (None, "unbounded")
    return table.name != "sys.rejects" and "source.monitor-interval" not in table.options


def is_paced(table: Table) -> bool:
    return connector_of(table) == "datagen"


def is_readable(table: Table) -> bool:
    return connector_of(table) not in ("print", "blackhole")


def is_writable(table: Table) -> bool:
    return connector_of(table) not in ("datagen", SYSTEM) and not filter_of(table)


def update_support(table: Table) -> Literal["any", "keyed", "none"]:
    if table.changelog or not is_readable(table):
        return "any"
    return "keyed" if has_messages(table) else "none"


def key_of(spelling: str) -> str:
    key = spelling.strip().lower()
    if key.startswith("value.") and key.split(".")[1] in registry.FORMATS:
        return key.removeprefix("value.")
    return _OTHER_NAMES.get(key, key)


def with_options(table: Table, overrides: Mapping[str, str], place: SourceLocation) -> Table:
    """For an OPTIONS hint."""
    if connector_of(table) == SYSTEM:
        raise SqlError(f"{table.name} takes no options", place)
    if any(key_of(key) == "scan.startup.mode" for key in overrides):
        table = _without(table, "scan.startup.")
    if any(key_of(key) == "scan.bounded.mode" for key in overrides):
        table = _without(table, "scan.bounded.")
    return configured(table, [(SqlText(key, place), SqlText(value, place)) for key, value in overrides.items()], place)


def _without(table: Table, prefix: str) -> Table:
    return replace(table, options={key: value for key, value in table.options.items() if not key.startswith(prefix)})


def configured(table: Table, given: Iterable[tuple[SqlText, SqlText]], place: SourceLocation) -> Table:
    """The table with more options, all checked. `place` stands for those that it had already."""
    options = dict(table.options)
    places: dict[str, tuple[SourceLocation, SourceLocation]] = {}
    for spelling, value in given:
        key = key_of(spelling.text)
        if key in places:
            raise SqlError(f"the option '{key}' is given twice", spelling.start)
        options[key] = value.text.strip().lower() if key in _ANY_CASE else value.text
        places[key] = spelling.start, value.start
    places = dict.fromkeys(options, (place, place)) | places
    table = replace(table, options=options)
    _check_choices(table, places)
    known = _known(table)
    for key, text in options.items():
        if key not in known:
            raise SqlError(_unknown(key, table, known), places[key][0])
        if key in _READERS:
            q.read(key, text, _READERS[key], places[key][1])
    for side in ("scan.startup", "scan.bounded"):
        _check_scan(table, side, next((places[key][0] for key in places if key.startswith(side)), place))
    if "topic" in options:
        topics.check_name(options["topic"], places["topic"][1])
    if (wanted := filter_of(table)) and (
        not subtopics.is_well_formed(wanted) or subtopics.is_filter(topic_of(table) or "")
    ):
        reason = "a topic filter starts with a topic's name, has + for a whole level, and may end in /#"
        raise SqlError(f"{reason}, as in 'sensors/+/temp'", places["topic"][1])
    if connector_of(table) == "filesystem" and not options.get("path"):
        raise SqlError("a filesystem table needs 'path': a file, a folder or a glob", place)
    broker_options.check(table, place)
    return replace(table, changelog=_has_format(table) and registry.is_changelog(options))


def _has_format(table: Table) -> bool:
    return has_messages(table) or connector_of(table) == "filesystem"


def _check_choices(table: Table, places: Mapping[str, tuple[SourceLocation, SourceLocation]]) -> None:
    for key, choices in (("connector", CONNECTORS), ("format", registry.FORMATS)):
        if key in table.options:
            q.read(key, table.options[key], q.one_of(*choices), places[key][1])


def _known(table: Table) -> set[str]:
    own: dict[str, Iterable[str]] = {"filesystem": files.OPTIONS, "print": console.OPTIONS}
    known = {"connector", *own.get(connector_of(table), ()), *broker_options.known(table)}
    if has_messages(table):
        known.update(_TOPIC)
    if connector_of(table) == "datagen":
        known.update(datagen.option_names([column.name for column in table.columns]))
    if is_readable(table):
        known.update(_EVENT_TIME)
    if _has_format(table):
        known.update(("format", *registry.option_names(registry.format_name(table.options))))
    return known


def _unknown(key: str, table: Table, known: set[str]) -> str:
    if key in _FLINKS_ALONE:
        return f"there is no option '{key}': {_FLINKS_ALONE[key]}"
    connectors = [other for other in CONNECTORS if other in ("kafka", *_OWN_CONNECTORS)]
    checkpoint_storage = [("connector", other) for other in connectors] + [
        ("format", other) for other in registry.FORMATS
    ]
    for option, value in checkpoint_storage:
        if key in _known(replace(table, options={**table.options, option: value})):
            return f"the option '{key}' does not apply to this table; it goes with '{option}' = '{value}'"
    advice = near_miss(key, [*known, *_OTHER_NAMES]) or f"; this table takes {', '.join(sorted(known))}"
    return f"there is no option '{key}'{advice}"


def _check_scan(table: Table, side: str, place: SourceLocation) -> None:
    mode = value_of(table, f"{side}.mode")
    values = [key for key in table.options if key.startswith(f"{side}.") and key != f"{side}.mode"]
    for key in values:
        needed = "offset" if "offset" in key else "timestamp"
        if mode != needed:
            raise SqlError(f"'{key}' needs '{side}.mode' = '{needed}'", place)
    if mode == "group-offsets" and "group" not in table.options:
        raise SqlError(f"'{side}.mode' = '{mode}' needs 'group', which Flink calls 'properties.group.id'", place)
    if mode in ("offset", "timestamp") and len(values) != 1:
        raise SqlError(f"'{side}.mode' = '{mode}' needs one '{side}.{mode}'", place)
