"""What a topic holds of one job's rows, and the messages that turn those into a new result."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import polars as pl

from rsqldb_engine.connectors.topic import result_headers
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.formats.protocols import Decoder, Encoder
from rsqldb_storage.errors import ExpiredError
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import JobStore

DELETED = "_is_retraction"
"""The column in which the decoder of a changelog marks the rows that are taken back."""

_OWN, _SEQUENCE, _PLACE = "_own", "_sequence", "_place"


@dataclass(frozen=True)
class TableContents:
    """How to read back a topic whose messages replace or retract one another."""

    key: tuple[str, ...]
    """The table's primary key. With none, upserts are keyed by their writer too."""
    changelog: Decoder | None
    """For a changelog format. It gives the sink's columns, and `DELETED`."""
    is_owned: bool
    """The table was made of the job's query, so a message that names no job counts as this job's."""
    tags: str | None = None
    first_offsets: Mapping[int, int] = field(default_factory=dict)
    query_key: tuple[str, ...] | None = None
    """The columns by which the sink's encoder pairs changes. Rows of an earlier query need not be unique in them."""
    keyless_encoder: Encoder | None = None
    """For a changelog with no primary key. It writes every change, and pairs none."""

    def is_surplus(self, changes: pl.DataFrame) -> pl.Series:
        """Which changes retract a further row of a key of the query. The sink's own encoder would drop them."""
        if self.query_key is None:
            return pl.repeat(False, changes.height, eager=True)
        key = [pl.col(name).alias(f"c{at}") for at, name in enumerate(self.query_key) if name in changes.columns]
        return changes.select((pl.col(WEIGHT) < 0) & ~pl.struct(WEIGHT, *key).is_first_distinct()).to_series()


class TopicContents:
    def __init__(self, store: JobStore, topic: str, table: TableContents, writer: str) -> None:
        """`writer` is the value of the upsert header that stands for the job."""
        self._store = store
        self._topic = topic
        self._table = table
        self._writer = writer

    def upsert_difference(self, wanted: Messages | None, earlier_keys: Values | None) -> tuple[Messages | None, Values]:
        """Those of the wanted messages that the topic lacks, and the keys of the job's that are no longer wanted.

        A message that names no job is the job's too if it has one of the `earlier_keys`.
        """
        earlier = pl.Series(dtype=pl.Binary) if earlier_keys is None else _binary(earlier_keys)
        held = pl.DataFrame(schema={"key": pl.Binary, "value": pl.Binary, _OWN: pl.Boolean, _SEQUENCE: pl.Int64})
        parts = [held]
        for messages, is_own in self._pages():
            page = _pairs(messages).with_columns(is_own, pl.Series(_SEQUENCE, messages.sequences_or_zeros(), pl.Int64))
            page = page.with_columns(pl.col(_OWN).fill_null(pl.col("key").is_in(earlier.implode())))
            parts.append(page if self._table.key else page.filter(_OWN))
            if sum(map(len, parts)) > 2 * len(parts[0]):
                parts = [_latest(parts, ["key"])]
        held = _latest(parts, ["key"]).filter(pl.col(_OWN) & pl.col("value").is_not_null()).drop_nulls("key")
        if wanted is None:
            return None, Values.from_arrow(held["key"].to_arrow())
        new = _pairs(wanted).with_row_index(_PLACE).unique("key", keep="last", maintain_order=True)
        lacking = new.join(held, on=["key", "value"], how="anti", maintain_order="left")
        stale = held.join(new, on="key", how="anti", maintain_order="left")
        return wanted.take(lacking[_PLACE].to_numpy()), Values.from_arrow(stale["key"].to_arrow())

    def changelog_difference(self, wanted: pl.DataFrame | None, previous: pl.DataFrame | None) -> pl.DataFrame:
        """The weighted rows that turn the job's rows into the wanted ones."""
        key = self._table.key
        if previous is None:
            parts = [self._retractions()]
        else:
            previous = previous.unique(key, keep="last", maintain_order=True) if key else previous
            parts = [previous.with_columns(pl.lit(-1, pl.Int8).alias(WEIGHT))]
        if wanted is not None:
            wanted = wanted.unique(key, keep="last", maintain_order=True) if key else wanted
            parts.append(wanted.with_columns(pl.lit(1, pl.Int8).alias(WEIGHT)))
        if not (present := [part for part in parts if part is not None]):
            return pl.DataFrame()
        changes = pl.concat(present, how="diagonal", rechunk=True)
        rows = pl.DataFrame([column.alias(f"c{at}") for at, column in enumerate(changes.drop(WEIGHT))])
        names, added = rows.columns, pl.col(WEIGHT) > 0
        surplus = pl.col(WEIGHT).cast(pl.Int64).sum().over(names)
        additions, removals = added.cum_sum().over(names), (~added).cum_sum().over(names)
        is_left = pl.when(added).then(additions <= surplus).otherwise(removals <= -surplus)
        return changes.filter(rows.with_columns(changes[WEIGHT]).select(is_left).to_series())

    def _retractions(self) -> pl.DataFrame | None:
        """Changes that together take back every row of the job's. Some of them cancel one another."""
        decoder, key, parts = self._table.changelog, list(self._table.key), []
        assert decoder is not None
        for messages, is_own in self._pages():
            decoded = decoder.decode(messages.values, messages.keys)
            about = pl.DataFrame([is_own, pl.Series(_SEQUENCE, messages.sequences_or_zeros(), pl.Int64)])
            parts.append(decoded.frame.hstack(about if decoded.index is None else about[decoded.index]))
        if not parts:
            return None
        rows = _latest(parts, key).filter(~pl.col(DELETED)) if key else pl.concat(parts)
        weights = pl.when(DELETED).then(1).otherwise(-1).cast(pl.Int8).alias(WEIGHT)
        return rows.filter(_OWN).with_columns(weights).drop(DELETED, _OWN, _SEQUENCE)

    def _pages(self) -> Iterator[tuple[Messages, pl.Series]]:
        """Each with whether the job wrote each of its messages, or null where that is not known."""
        store, topic, table = self._store, self._topic, self._table
        for shard, (first, end) in enumerate(store.shard_bounds(topic)):
            offset = max(first, table.first_offsets.get(shard, 0))
            while offset < end:
                try:
                    messages, offset = store.read(topic, shard, offset, end_offset=end, tags=table.tags)
                except ExpiredError as error:
                    offset = error.first_offset
                    continue
                if len(messages):
                    writers = result_headers.upsert_writers(messages)
                    is_own = (writers == self._writer).alias(_OWN)
                    yield messages, is_own.fill_null(True) if table.is_owned else is_own


def _pairs(messages: Messages) -> pl.DataFrame:
    keys = messages.keys or Values.repeat(None, len(messages))
    return pl.DataFrame({"key": _binary(keys), "value": _binary(messages.values)})


def _binary(values: Values) -> pl.Series:
    return pl.Series(values.to_arrow()).cast(pl.Binary)


def _latest(parts: list[pl.DataFrame], key: list[str]) -> pl.DataFrame:
    return pl.concat(parts).sort(_SEQUENCE, maintain_order=True).unique(key, keep="last", maintain_order=True)
