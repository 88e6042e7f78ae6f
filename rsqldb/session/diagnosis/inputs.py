"""The checks for tables that give no rows, or none with a value in some column."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches

from rsqldb.catalog.describing import quoted_name, quoted_text
from rsqldb.common.errors import near_miss
from rsqldb.session.diagnosis import words
from rsqldb.session.diagnosis.evidence import Evidence, SourceEvidence
from rsqldb.session.diagnosis.model import Finding
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb_engine.formats.registry import format_name
from rsqldb_engine.jobs.handle import counted
from rsqldb_storage.errors import AccessError
from rsqldb_storage.protocol import DatabaseStore

_PARSED_MESSAGES = 200
_MAX_TOPICS = 1_000
_MAX_FIELDS = 2_000
_MAX_DEPTH = 3
_LEAST_LIKENESS = 0.75

Path = tuple[str, ...]


def nothing_read(evidence: Evidence) -> Iterator[Finding]:
    for each in evidence.inputs:
        if each.stage.counted.rows_in or each.sample.rows is not None or any(each.unread.values()):
            continue
        table = each.scan.table
        connector = descriptor_of(table)
        if topic := connector.topic(table):
            yield from _of_topic(evidence.database.store, each, topic)
        elif topic := connector.broker_topic(table):
            store = evidence.database.brokers.store_of(table, evidence.record.files)
            with suppress(AccessError):  # The job has failed for that, and says so.
                yield from _of_topic(store, each, topic)
        elif "path" in table.options and evidence.status != "failed":
            problem = f"There are no rows in {table.options['path']}."
            yield Finding("empty-file", each.stage.place, problem, f"Check the 'path' of {table.name}.")


def _of_topic(store: DatabaseStore, read: SourceEvidence, topic: str) -> Iterator[Finding]:
    table, place, messages = read.scan.table, read.stage.place, _messages_in(store, topic)
    start = table_options.value_of(table, "scan.startup.mode")
    again = "and run the job with SET 'pipeline.on-change' = 'afresh'"
    if table.view_key is not None:
        advice = f"EXPLAIN JOB {quoted_text(table.name)} says why."
        yield Finding("empty-topic", place, f"The view {table.name} has no rows.", advice)
    elif not messages:
        filled = [other.name for other in store.topics()[:_MAX_TOPICS] if _messages_in(store, other.name)]
        meant = near_miss(topic, filled)
        problem = f"The topic {topic} {'is empty' if store.has_topic(topic) else 'does not exist'}{meant or '.'}"
        advice = f"Produce to it, or set the 'topic' of {table.name}, in which letter case counts."
        others = f" These have messages: {words.listed(filled, 10)}." if filled else ""
        yield Finding("misspelt-topic" if meant else "empty-topic", place, problem, advice + others)
    elif start not in (None, "earliest") and all(at.origin == at.position for at in read.cursor.shards.values()):
        problem = (
            f"{table.name} is read from '{start}', so the job began after the {counted(messages, 'message')} "
            f"in the topic {topic}, and none has come since."
        )
        advice = f"Produce new messages. To read the old ones, set 'scan.startup.mode' = 'earliest' {again}."
        yield Finding("starts-at-latest", place, problem, advice)
    elif "tag" in table.options:
        problem = f"No message that the job has met in {topic} has the tag {quoted_text(table.options['tag'])}."
        yield Finding("no-such-tag", place, problem, f"Produce with that tag, or correct the option {again}.")


def _messages_in(store: DatabaseStore, topic: str) -> int:
    return sum(store.distance(topic, *bounds) for bounds in store.shard_bounds(topic)) if store.has_topic(topic) else 0


def null_columns(evidence: Evidence) -> Iterator[Finding]:
    for each in evidence.inputs:
        table = each.scan.table
        if not descriptor_of(table).has_format or "json" not in format_name(table.options):
            continue
        frame = each.sample.frame
        read = {declared.name: frame[column.name] for column, declared in each.scan.fields if not declared.metadata}
        if frame.height and (nulls := [name for name, values in read.items() if values.null_count() == frame.height]):
            yield from _misspelt(each, nulls, all_null=len(nulls) == len(read))


def _misspelt(read: SourceEvidence, nulls: list[str], all_null: bool) -> Iterator[Finding]:
    table, place = read.scan.table, read.stage.place
    paths = _paths_in(read.sample.messages["message"].tail(_PARSED_MESSAGES).drop_nulls(), table.changelog)
    declared = {column.name.casefold() for column in table.columns}
    unknown = [path for path in paths if path[0].casefold() not in declared]
    absent = [name for name in nulls if not any(path[0].casefold() == name.casefold() for path in paths)]
    meant = {name: path for name in absent if (path := _closest(name, unknown))}
    for name, path in meant.items():
        field, column = ".".join(map(quoted_name, path)), quoted_name(name)
        declare = (
            f"Declare {quoted_name(path[0])} as a ROW" if path[1:] else f"Name the column {field}, or declare that"
        )
        problem = (
            f"The column {name} of {table.name} is always NULL: the messages spell it {words.cut('.'.join(path))}."
        )
        yield Finding("null-column", place, problem, f"{declare} and compute the column: {column} AS {field}.")
    if all_null and absent and unknown and not meant and len(unknown) == len(paths):
        fields = words.listed((words.cut(path[0]) for path in unknown if not path[1:]), 10)
        problem = f"The columns of {table.name} are always NULL: the messages have other fields, namely {fields}."
        yield Finding("null-column", place, problem, "Name the columns as the fields, or check the topic.")


def _paths_in(messages: Iterable[str], changelog: bool) -> list[Path]:
    paths: dict[Path, None] = {}
    for message in messages:
        with suppress(ValueError, RecursionError, AttributeError):
            row = json.loads(message)
            paths |= dict.fromkeys(_paths(row.get("payload", row).get("after") if changelog else row, ()))
    return sorted(paths, key=len)[:_MAX_FIELDS]


def _paths(value: object, above: Path) -> Iterator[Path]:
    if isinstance(value, dict) and len(above) < _MAX_DEPTH:
        for name, member in value.items():
            yield (*above, name)
            yield from _paths(member, (*above, name))


def _closest(name: str, paths: list[Path]) -> Path | None:
    spellings = {_bare(text): path for path in reversed(paths) for text in ("".join(path), path[-1])}
    close = get_close_matches(_bare(name), spellings, n=1, cutoff=_LEAST_LIKENESS)
    # address2 beside address1 is another field, and no other spelling.
    if not close or re.findall(r"\d+", close[0]) != re.findall(r"\d+", name):
        return None
    return spellings[close[0]]


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())[:100]
