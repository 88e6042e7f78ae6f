"""Look-ups by key, such as `SELECT a, b FROM v WHERE k = ?`, which are answered with no parsing and no planning.

The text before WHERE is planned once. The key is then found in the table's row cache, which is up to date for as long
as no topic that feeds the table has changed.
"""

import re
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast
from weakref import finalize

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError, SqlText
from rsqldb.common.names import match_name
from rsqldb.common.types import SqlType
from rsqldb.jobs import lineage
from rsqldb.results.row_cache import RowCache, UnloadedError
from rsqldb.results.stream import ResultStream
from rsqldb.session.changes import view_jobs
from rsqldb.session.database import Database
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.query import QueryCancelledError
from rsqldb.session.reads import cached_scans
from rsqldb.session.reads.gaps import gaps
from rsqldb.session.session import Session
from rsqldb.sql import planner
from rsqldb.sql.connector_factory import SinkSpec
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.ir.table_options import topic_of
from rsqldb.sql.plan.nodes import Project
from rsqldb.sql.plan.properties.clock import follows_clock

_MAX_TEXT_CHARACTERS = 4_000
_MAX_PLANS = 1_000
_NAME = r'[^\W\d]\w*+|"[^"$]++"|`[^`$]++`'
_HEAD = re.compile(
    rf'\s*+(?P<head>SELECT\s[\w\s,.*"`]+?\sFROM\s++(?P<table>{_NAME})(?:\s++(?:AS\s++)?(?P<alias>{_NAME}))??)\s++WHERE\s',
    re.IGNORECASE,
)
_TEST = re.compile(
    rf"\s*+(?:(?P<table>{_NAME})\.)?(?P<column>{_NAME})\s*+=\s*+"
    r"(?:(?P<mark>\?|\$[1-9][0-9]{0,4}\b)|(?P<number>-?[0-9]{1,18}\b)|'(?P<text>(?:[^'$\r]|'')*+)')"
    r"(?:\s++AND\s|(?P<end>[\s;]*+\Z))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class LookupText:
    """A query that has the form of a look-up."""

    head: str
    """All before WHERE."""
    table: str
    columns: tuple[str, ...]
    slots: tuple[int, ...]
    """For each column, the place of its value among the parameters and then the `constants`."""
    constants: tuple[object, ...]
    parameters: int

    @staticmethod
    @lru_cache(1024)
    def of(sql: str) -> "LookupText | None":
        if len(sql) > _MAX_TEXT_CHARACTERS or not (head := _HEAD.match(sql)):
            return None
        tests: list[re.Match[str]] = []
        while not tests or tests[-1]["end"] is None:
            if not (test := _TEST.match(sql, (tests[-1] if tests else head).end())):
                return None
            tests.append(test)
        qualifiers = {_bare(test["table"]).casefold() for test in tests if test["table"]}
        marks = [test["mark"] for test in tests if test["mark"]]
        numbers = [at if mark == "?" else int(mark[1:]) - 1 for at, mark in enumerate(marks)]
        if qualifiers - {_bare(head["alias"] or head["table"]).casefold()} or len({m == "?" for m in marks}) > 1:
            return None
        given = [test for test in tests if not test["mark"]]
        constants = tuple(int(test["number"]) if test["number"] else test["text"].replace("''", "'") for test in given)
        count = max(numbers, default=-1) + 1
        ordered = (*(test for test in tests if test["mark"]), *given)
        columns, slots = tuple(_bare(test["column"]) for test in ordered), (*numbers, *range(count, count + len(given)))
        return LookupText(head["head"], _bare(head["table"]).casefold(), columns, slots, constants, count)


def _bare(name: str) -> str:
    return name[1:-1] if name[0] in '"`' else name


class KeyLookup:
    """The plan of a look-up, for one state of the catalog."""

    def __init__(
        self, database: Database, table: Table, zone: str, names: Mapping[str, str], key: Sequence[str]
    ) -> None:
        """`names` gives the table's name for each column of the result, and `key` that for each tested column."""
        declared = {column.name: cast(SqlType, column.type) for column in table.columns}
        self.columns = {name: declared[own] for name, own in names.items()}
        self.shape = SinkSpec(None, self.columns, False, None, zone)
        self._places = [list(declared).index(own) for own in names.values()]
        self._key = [(key.index(name), str if declared[name] == types.STRING else int) for name in table.primary_key]
        self._database, self._table, self._zone = database, table, zone
        self._follower: _Follower | None = None

    @property
    def warnings(self) -> list[str]:
        return self._follower.warnings if self._follower else []

    def key_of(self, text: LookupText, parameters: Sequence[object]) -> object | None:
        """None unless the values have the key's own types, as only then is SQL's comparison that of Python."""
        if len(parameters) != text.parameters:
            return None
        given, key = (*parameters, *text.constants), []
        for place, kind in self._key:
            if type(value := given[text.slots[place]]) is not kind:
                return None
            key.append(value)
        return key[0] if len(key) == 1 else tuple(key)

    def is_current(self) -> bool:
        """Whether a row can be read with no wait."""
        return self._follower is not None and self._follower.is_current(self._database)

    def bring_up_to_date(self, session: Session) -> bool:
        """False if the table has no row cache."""
        cache = self._database.row_caches.find(self._table, self._zone)
        if cache is None or not cache.is_loaded:
            return False
        if self._follower is None or self._follower.cache is not cache:
            self._follower = cache.follower = cache.follower or _Follower(cache)
        return self._follower.bring_up_to_date(session)

    def row(self, key: object) -> list[Any] | None:
        """Raises `UnloadedError` if the cache has just been unloaded."""
        assert self._follower is not None
        row = self._follower.cache.row(key)
        return None if row is None else [row[place] for place in self._places]

    def frame(self, key: object) -> pl.DataFrame:
        assert self._follower is not None
        columns = self._follower.cache.row_frame(key).get_columns()
        return pl.DataFrame(
            [columns[place].alias(name) for name, place in zip(self.columns, self._places, strict=True)]
        )


class _Counter:
    """Counts the changes of some topics."""

    def __init__(self) -> None:
        self.changes = 0
        self.seen = -1

    def add(self) -> None:
        self.changes += 1


class _Follower:
    """Knows whether a row cache has all that the jobs which feed its table make of their input."""

    def __init__(self, cache: RowCache) -> None:
        self.cache = cache
        self.warnings: list[str] = []
        self._lock = threading.Lock()
        self._inputs, self._own = _Counter(), _Counter()
        self._jobs: object = None
        self._watched_jobs: object = None
        self._unwatch: list[Any] = []
        self._feeders: list[str] = []
        self._is_watched = False
        """Whether the table changes only with the watched topics."""
        self._since_ns = 0

    def is_current(self, database: Database) -> bool:
        inputs, own = self._inputs, self._own
        is_quiet = inputs.seen == inputs.changes and own.seen == own.changes
        return is_quiet and self._jobs is database.jobs.records and self.cache.is_loaded

    def bring_up_to_date(self, session: Session) -> bool:
        """Readers that arrive during one refresh share the next."""
        asked_ns = time.monotonic_ns()
        with self._lock:
            if self._since_ns < asked_ns and not self.is_current(session.database):
                self._refresh(session)
            return self.cache.is_loaded

    def _refresh(self, session: Session) -> None:
        database, tables, since_ns = session.database, [self.cache.table], time.monotonic_ns()
        jobs = database.jobs.records
        if jobs is not self._watched_jobs:
            self._watch(database)
            self._watched_jobs = jobs
        inputs_seen = self._inputs.changes
        if self._inputs.seen != inputs_seen or self._jobs is not jobs:
            view_jobs.bring_up_to_date(session, tables)
            database.jobs.catch_up(tables, lambda: session.is_closed)
            self.warnings = list(gaps(database, tables))
        if session.is_closed:
            raise QueryCancelledError
        own_seen = self._own.changes
        self.cache.refresh()
        is_sound = all(database.jobs.status(jobs[name]) != "retrying" for name in self._feeders)
        self._inputs.seen, self._own.seen, self._since_ns = inputs_seen, own_seen, since_ns
        self._jobs = jobs if self._is_watched and is_sound else None

    def _watch(self, database: Database) -> None:
        feeders = lineage.upstream(database.jobs.records.values(), [self.cache.table])
        self._feeders = [job.name for job in feeders]
        topics = {topic_of(table) for job in feeders if job.state == "active" for table in lineage.tables_of(job).reads}
        self._is_watched = None not in topics and not any(
            follows_clock(planner.unpack(job.plan).outputs) for job in feeders
        )
        for close in self._unwatch:
            close()
        watches = [
            database.store.watch([topic for topic in topics if topic], self._inputs.add),
            database.store.watch([str(topic_of(self.cache.table))], self._own.add),
        ]
        self._unwatch = [finalize(self, watch.close) for watch in watches]


def answer(session: Session, sql: str, parameters: Sequence[object]) -> ResultStream | None:
    """None unless the query is a look-up that a row cache can answer now."""
    if not ((text := LookupText.of(sql)) and (lookup := plan(session, text))):
        return None
    if (key := lookup.key_of(text, parameters)) is None or not (
        lookup.is_current() or lookup.bring_up_to_date(session)
    ):
        return None
    try:
        frame = lookup.frame(key)
    except UnloadedError:
        return None
    for warning in lookup.warnings:
        session.listener.on_warning(warning)
    return ResultStream(lookup.shape, [frame], warnings=lookup.warnings)


def is_planned(session: Session, text: LookupText) -> bool:
    """Whether `plan` needs no work."""
    found = session.database.lookups.get(_plan_key(session, text))
    return found is not None and found[0] is session.database.catalog.records


def plan(session: Session, text: LookupText) -> KeyLookup | None:
    """None if the query is not a look-up of a whole key, in a table that can have a row cache."""
    database, key = session.database, _plan_key(session, text)
    found, records = database.lookups.get(key), database.catalog.records
    if found is None or found[0] is not records:
        if len(database.lookups) >= _MAX_PLANS:
            database.lookups.clear()
        found = database.lookups[key] = records, None if text.table in session.temporary else _planned(session, text)
    return cast(KeyLookup | None, found[1])


def _plan_key(session: Session, text: LookupText) -> object:
    return text.head, text.columns, tuple(session.settings.given.items()), text.table in session.temporary


def _planned(session: Session, text: LookupText) -> KeyLookup | None:
    prepared = PreparedScript(session)
    try:
        planned = planner.plan_select(SqlText.of(text.head), prepared.catalog, prepared.plan_settings)
    except SqlError:
        return None
    (sink,), scans = planned.outputs, cached_scans.cached_scans(planned)
    if len(scans) != 1 or (table := scans[0].scan.table).name.casefold() != text.table or planned.warnings:
        return None
    names: Mapping[Any, str] | None = scans[0].names
    if isinstance(node := sink.input, Project):
        names = cached_scans.through(node, scans[0].names, None)
        node = node.input
    declared = {column.name: column.type for column in prepared.catalog.table(SqlText.of(table.name)).columns}
    key = [match_name(name, declared) or "" for name in text.columns]
    if node is not scans[0].top or names is None or sorted(key) != sorted(table.primary_key):
        return None
    if not all((type_ := declared[name]) and (type_.is_integer or type_ == types.STRING) for name in key):
        return None
    outputs = {name: names[column] for name, column in sink.names}
    return KeyLookup(session.database, table, planned.settings.zone, outputs, key)
