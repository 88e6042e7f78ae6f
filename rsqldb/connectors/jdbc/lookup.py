"""Looks up a step's keys in an outside table, for a join on processing time.

A durable job stores each answer in a topic of its own before it uses it, and a step that is replayed takes it from
there. So the step gives the same output, whatever has become of the table.
"""

import io
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from rsqldb.common import option_types as q
from rsqldb.common.metadata_table import pack, unpack
from rsqldb.connectors.jdbc import pushdown
from rsqldb.connectors.jdbc.query import ScanQuery, decode
from rsqldb.connectors.spi import ConnectorContext, JobContext, OptionParser, ScanSpec, Step
from rsqldb.sql.ir.table_options import value_of
from rsqldb_engine.connectors.job_context import source_topic
from rsqldb_engine.connectors.lookup import LookupSource
from rsqldb_engine.core.batch import INDEX
from rsqldb_engine.core.step import REASON
from rsqldb_engine.formats.text.spans import readable
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig

_MAX_ROWS = ("lookup.partial-cache.max-rows", "lookup.cache.max-rows")
_EXPIRY = ("lookup.partial-cache.expire-after-write", "lookup.cache.ttl", "lookup.partial-cache.expire-after-access")
CACHE_OPTIONS: dict[str, OptionParser] = {
    "lookup.cache": q.one_of("none", "partial"),
    **dict.fromkeys(_MAX_ROWS, q.whole_number),
    **dict.fromkeys(_EXPIRY, q.duration_us),
}

_DEFAULT_CACHE_ROWS = 10_000
_DEFAULT_EXPIRY_US = 60_000_000
_KEYS_PER_QUERY = 10_000
_FETCHED_AT, _MESSAGE = "_fetched_at", "_message"


_Question = tuple[int, int, int]
"""A step's number and time, and which of its look-ups it is. A step that a crash kept out of the step log comes again
with other input, and at another time."""


class _Answer(NamedTuple):
    rows: pl.DataFrame
    undecoded: pl.DataFrame
    """The text and the `REASON` of the rows that do not fit the declared types."""


class _Cache:
    """The rows of the keys that were fetched last, also of keys that have none."""

    def __init__(self, keys: pl.DataFrame, rows: pl.DataFrame, max_keys: int, expiry_us: int) -> None:
        self._on, self._max_keys, self._expiry_us = keys.columns, max_keys, expiry_us
        self._keys, self._rows = keys.clear().with_columns(pl.lit(0, pl.Int64).alias(_FETCHED_AT)), rows.clear()

    def find(self, keys: pl.DataFrame, now_us: int) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The rows that it has for the keys, and the keys that it does not know."""
        fresh = self._keys.tail(self._max_keys).filter(pl.col(_FETCHED_AT) > now_us - self._expiry_us)
        if fresh.height < self._keys.height:
            self._keys, self._rows = fresh, self._matching(self._rows, fresh)
        return self._matching(self._rows, keys), keys.join(fresh, on=self._on, how="anti")

    def add(self, keys: pl.DataFrame, rows: pl.DataFrame, now_us: int) -> None:
        self._keys = pl.concat(
            [self._keys, keys.with_columns(pl.lit(now_us, pl.Int64).alias(_FETCHED_AT))], rechunk=True
        )
        self._rows = pl.concat([self._rows, self._matching(rows, keys)], rechunk=True)

    def _matching(self, rows: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
        return rows.join(keys, on=self._on, how="semi", maintain_order="left")


class _AnswerLog:
    """A durable job's answers since its last checkpoint, by question."""

    def __init__(self, store: JobStore, topic: str) -> None:
        self._store, self._topic = store, topic
        self._offsets: dict[_Question, int] = {}
        store.create_topic(topic, TopicConfig(max_message_bytes=MAX_MESSAGE_BYTES), exist_ok=True)
        offset, end = store.bounds(topic, 0)
        while offset < end:
            messages, offset = store.read(topic, 0, offset, end_offset=end)
            if messages.keys is not None and messages.offsets is not None:
                for key, at in zip(messages.keys.to_list(), messages.offsets.tolist(), strict=True):
                    self._offsets[unpack(key or b"", topic, ())] = at

    def find(self, question: _Question) -> _Answer | None:
        if (offset := self._offsets.get(question)) is None:
            return None
        value = self._store.read(self._topic, 0, offset, max_messages=1).messages.values[0]
        return _Answer(*(pl.read_ipc_stream(data) for data in unpack(value or b"", self._topic, ())))

    def add(self, question: _Question, answer: _Answer, checkpointed_step: int) -> None:
        frames = [frame.write_ipc_stream(None, compression="lz4") for frame in answer]
        value = pack([data.getvalue() for data in frames if isinstance(data, io.BytesIO)])
        written = self._store.write(self._topic, Messages.of([value], [pack(question)]), shard=0, flush=True)
        self._offsets[question] = written[0].start
        if next(iter(self._offsets))[0] <= checkpointed_step:
            self._offsets = {asker: at for asker, at in self._offsets.items() if asker[0] > checkpointed_step}
            self._store.trim(self._topic, 0, min(self._offsets.values()))


class JdbcLookupSource(LookupSource):
    def __init__(self, scan: ScanSpec, context: ConnectorContext) -> None:
        self.name = scan.table.options["table-name"]
        self._scan, self._store = scan, context.store
        self._query = ScanQuery(scan, context)
        self._empty = pl.DataFrame(schema={name: c.type.dtype for name, c in scan.columns.items() if c.type})
        self._job = JobContext()
        self._log: _AnswerLog | None = None
        self._asked: _Question = (0, 0, 0)
        self._caches: dict[tuple[str, ...], _Cache] = {}
        table = scan.table
        max_keys, expiry_us = (
            next((value_of(table, k) for k in keys if k in table.options), None) for keys in (_MAX_ROWS, _EXPIRY)
        )
        is_cached = value_of(table, "lookup.cache", "none" if max_keys is expiry_us is None else "partial") == "partial"
        self._cache_keys = (_DEFAULT_CACHE_ROWS if max_keys is None else max_keys) if is_cached else 0
        self._expiry_us = _DEFAULT_EXPIRY_US if expiry_us is None else expiry_us

    def attach(self, job: JobContext, rank: int) -> None:
        self._job = job
        self._log = _AnswerLog(self._store, source_topic("answers", job.name, rank)) if job.durable else None

    def look_up(self, keys: pl.DataFrame, step: Step) -> pl.DataFrame:
        number, now_us, count = self._asked
        self._asked = step.number, step.now_us, count + 1 if (number, now_us) == (step.number, step.now_us) else 0
        if (answer := self._log.find(self._asked) if self._log else None) is None:
            answer = self._cached(keys, step.now_us) if self._cache_keys and keys.width else self._fetch(keys)
            if self._log:
                self._log.add(self._asked, answer, self._job.checkpointed_step)
        step.reject(answer.undecoded, pl.col(REASON), {_MESSAGE: self.name})
        return answer.rows

    def close(self) -> None:
        self._query.close()

    def _cached(self, keys: pl.DataFrame, now_us: int) -> _Answer:
        if (cache := self._caches.get(tuple(keys.columns))) is None:
            cache = self._caches[tuple(keys.columns)] = _Cache(keys, self._empty, self._cache_keys, self._expiry_us)
        known, missing = cache.find(keys, now_us)
        fetched = self._fetch(missing)
        rows = fetched.rows.join(missing, on=keys.columns, how="semi", maintain_order="left")
        if missing.height:
            cache.add(missing, rows, now_us)
        return _Answer(pl.concat([known, rows]), fetched.undecoded)

    def _fetch(self, keys: pl.DataFrame) -> _Answer:
        if keys.width and not keys.height:
            return _Answer(self._empty, pl.DataFrame(schema={_MESSAGE: pl.String, REASON: pl.String}))
        return self._job.retry(partial(self._ask, keys), lambda: self._query.was_reached)

    def _ask(self, keys: pl.DataFrame) -> _Answer:
        columns = dict(zip(self._scan.columns, self._query.columns(), strict=True))
        declared = {name: column.type for name, column in self._scan.columns.items() if column.type}
        usable = [
            name for name in keys.columns if pushdown.can_compare(columns[name], declared[name], is_equality=True)
        ]
        answers = [self._answer([], None)]
        if not usable:
            return self._answer(list(self._query.rows()), None)
        for part in keys.select(usable).unique(maintain_order=True).iter_slices(_KEYS_PER_QUERY):
            if wanted := pushdown.comparison([columns[name] for name in usable], "in", part):
                answers.append(self._answer(list(self._query.rows([wanted])), part))
        return _Answer(*(pl.concat(frames) for frames in zip(*answers, strict=True)))

    def _answer(self, blocks: Sequence[Values], keys: pl.DataFrame | None) -> _Answer:
        """A collation may give one row for the keys of two queries, so each keeps only the rows of its own keys."""
        text = Values.concat(blocks)
        decoded = decode(self._scan, self._query.columns(), text)
        rows = decoded.frame
        if keys is not None:
            rows = rows.join(keys, on=keys.columns, how="semi", maintain_order="left")
        errors = decoded.errors
        index = np.zeros(0, np.int64) if errors is None else errors[INDEX].to_numpy()
        reasons = pl.Series(dtype=pl.String) if errors is None else errors[REASON]
        return _Answer(rows, pl.DataFrame({_MESSAGE: readable(text.take(index)), REASON: reasons}))
