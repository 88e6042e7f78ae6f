"""The checks for columns that are NULL because the JSON messages call their field something else."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches

import polars as pl

from rsqldb.catalog.describing import quoted_name
from rsqldb.session.diagnosis import words
from rsqldb.session.diagnosis.evidence import Evidence, SourceEvidence
from rsqldb.session.diagnosis.model import Finding
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb_engine.formats.registry import format_name

_PARSED_MESSAGES = 200
_MAX_FIELDS = 2_000
_MAX_DEPTH = 3
_LEAST_LIKENESS = 0.75
_LEAST_RUN = 100
"""So many NULLs in a row at the end of the sample are no accident, whatever the new field is called."""

Path = tuple[str, ...]


def null_columns(evidence: Evidence) -> Iterator[Finding]:
    for each in evidence.inputs:
        table = each.scan.table
        if not descriptor_of(table).has_format or "json" not in format_name(table.options):
            continue
        frame = each.sample.frame
        read = {declared.name: frame[column.name] for column, declared in each.scan.fields if not declared.metadata}
        if frame.height and (nulls := [name for name, values in read.items() if values.null_count() == frame.height]):
            yield from _misspelt(evidence, each, nulls, all_null=len(nulls) == len(read))
        for name, values in read.items():
            if 0 < values.null_count() < frame.height:
                yield from _renamed(evidence, each, name, values.is_null())


def _renamed(evidence: Evidence, read: SourceEvidence, name: str, is_null: pl.Series) -> Iterator[Finding]:
    """The messages that give NULL lack the column's field, and have one that the others lack."""
    table, messages = read.scan.table, read.sample.messages["message"]
    lacking, having = (
        _paths_in(messages.filter(chosen).tail(_PARSED_MESSAGES).drop_nulls(), table.changelog)
        for chosen in (is_null, ~is_null)
    )
    declared = {column.name.casefold() for column in table.columns}
    new = [path for path in lacking if path not in having and path[0].casefold() not in declared]
    has_stopped = len(is_null) > _LEAST_RUN and is_null.tail(_LEAST_RUN).all() and (name,) not in lacking
    if path := _closest(name, new) or (new[0] if has_stopped and len(new) == 1 else None):
        field = ".".join(map(quoted_name, path))
        problem = (
            f"The column {name} of {table.name} is NULL in {int(is_null.sum()):,} of the {len(is_null):,} rows that "
            f"were sampled. Their messages have the field {words.cut('.'.join(path))}, which the others lack."
        )
        fix = (
            f"If a producer has renamed it, add {quoted_name(path[0])} to the table, "
            f"read COALESCE({quoted_name(name)}, {field}) in the query"
        )
        yield Finding("renamed-field", read.stage.place, problem, evidence.start_again(fix))


def _misspelt(evidence: Evidence, read: SourceEvidence, nulls: list[str], all_null: bool) -> Iterator[Finding]:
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
        yield Finding(
            "null-column",
            place,
            problem,
            evidence.start_again(f"{declare} and compute the column as {column} AS {field}"),
        )
    if all_null and absent and unknown and not meant and len(unknown) == len(paths):
        fields = words.listed((words.cut(path[0]) for path in unknown if not path[1:]), 10)
        problem = f"The columns of {table.name} are always NULL: the messages have other fields, namely {fields}."
        yield Finding(
            "null-column", place, problem, evidence.start_again("Name the columns as the fields or correct the topic")
        )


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
