"""Streams. Each method gives a new one, and leaves its own as it is, so a stream may feed any number of steps."""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import polars as pl

from rsqldb_engine.api import reading
from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.api.graph import Duration, StreamInfo, length_us
from rsqldb_engine.api.io import sinks
from rsqldb_engine.api.io.sources import Options
from rsqldb_engine.api.transforms import aggregates, joining, records
from rsqldb_engine.api.transforms.grouping import KeyGrouping, SessionWindows
from rsqldb_engine.api.udf.context import Context
from rsqldb_engine.api.udf.functions import Calculator, Record, UserFunction, as_function, plain_function, result_type
from rsqldb_engine.api.udf.packing import packer
from rsqldb_engine.core.windows import Windows

if TYPE_CHECKING:
    from rsqldb_engine.api.pipeline import Pipeline

MAX_WINDOWS_A_RECORD = 100_000


class Stream:
    """Records with the same fields. Made by a pipeline's `from_` methods."""

    def __init__(self, pipeline: "Pipeline", info: StreamInfo) -> None:
        self._pipeline = pipeline
        self._info = info

    @property
    def schema(self) -> pl.Schema:
        """The fields and their types."""
        return pl.Schema(self._info.fields)

    def filter(self, condition: Calculator, /) -> "Stream":
        """The records for which the condition is true."""
        return self._then(records.filtered(self._info, condition))

    def map(self, /, *unnamed: Calculator, **named: Calculator) -> "Stream":
        """Add or replace fields, and keep the others. A function with no name gives a record, whose fields are set."""
        return self._then(records.mapped(self._info, unnamed, named))

    def flat_map(self, /, *unnamed: Calculator, **named: Calculator) -> "Stream":
        """As `map` with one argument, which gives a list or is a generator: a record for each element."""
        given = [*((None, each) for each in unnamed), *named.items()]
        if len(given) != 1:
            raise PipelineError("flat_map takes one expression or function, as in flat_map(word=split)")
        return self._then(records.flat_mapped(self._info, *given[0]))

    def select(self, /, *fields: str, **renamed: str) -> "Stream":
        """Keep only these fields, in this order. `new="old"` renames one."""
        self._info.columns(fields)
        return self._then(records.selected(self._info, {name: name for name in fields} | renamed))

    def branch(self, *conditions: Calculator) -> tuple["Stream", ...]:
        """A stream for each condition, and one for the rest. A record goes to the first whose condition it meets."""
        return tuple(map(self._then, records.branched(self._info, conditions)))

    def union(self, *others: "Stream") -> "Stream":
        """The records of all the streams, which must have the same fields."""
        return self._then(records.united([self._info, *(self._pipeline._own(each, Stream)._info for each in others)]))

    def key_by(self, /, *fields: str, **computed: Calculator) -> "KeyedStream":
        """Group by fields, and by new ones that are computed as in `map`. With none, all records are one group."""
        if not all(isinstance(field, str) for field in fields):
            raise PipelineError("key_by takes the names of fields; a computed key needs a name, as in key_by(name=f)")
        self._info.columns(fields)
        keys = tuple(dict.fromkeys([*fields, *computed]))
        return KeyedStream(self._pipeline, KeyGrouping(records.mapped(self._info, (), computed), keys))

    def to_topic(
        self,
        topic: str,
        *,
        key: str | Sequence[str] | None = None,
        format: str = "json",
        options: Options | None = None,
    ) -> None:
        """Write each record exactly once. `key` names the fields that make a message's key."""
        self._pipeline._add(sinks.to_topic(self._info, topic, key, format, options))

    def to_file(
        self, path: str | os.PathLike[str], *, format: str | None = None, options: Options | None = None
    ) -> None:
        """Append each record exactly once to a file or a folder. The name's ending tells the format."""
        self._pipeline._add(sinks.to_file(self._info, path, format, options))

    def for_each(self, function: Callable[[Record], object] | UserFunction, /) -> None:
        """Call a function, which may be async, with each record. After a crash it may get the last ones again."""
        sink = sinks.CallbackSink(self._info, as_function(function), lambda: self._pipeline._loop)
        self._pipeline._add(sinks.ending(self._info.final(), "callback", lambda store: sink))

    def collect(self) -> pl.DataFrame:
        """Run just this stream over the input so far, from its start, and give the final result. Nothing is kept."""
        return reading.collect(self._info, partial(self._pipeline._open_reading, "drain"))

    def __iter__(self) -> Iterator[Record]:
        """As `collect`, but gives records as they come, and follows topics until the loop is left."""
        return reading.iterate(self._info, partial(self._pipeline._open_reading, "follow"))

    def __aiter__(self) -> AsyncIterator[Record]:
        return reading.iterate_async(self._info, partial(self._pipeline._open_reading, "follow"))

    def __repr__(self) -> str:
        return f"Stream({', '.join(f'{name}: {dtype}' for name, dtype in self._info.fields.items())})"

    def _then(self, info: StreamInfo) -> "Stream":
        return Stream(self._pipeline, info)


class Groups:
    """What can be computed of groups of records."""

    def __init__(self, pipeline: "Pipeline", grouping: KeyGrouping) -> None:
        self._pipeline = pipeline
        self._grouping = grouping

    def count(self, *, name: str = "count") -> Stream:
        """How many records each group has."""
        return Stream(self._pipeline, self._grouping.summarized({name: aggregates.COUNT}))

    def sum(self, value: Calculator | str, /, *, name: str = "sum") -> Stream:
        """The sum of a field, or of what an expression or a function gives. Nulls are skipped."""
        return self._summary("sum", value, name)

    def min(self, value: Calculator | str, /, *, name: str = "min") -> Stream:
        """The least value, taken as in `sum`."""
        return self._summary("min", value, name)

    def max(self, value: Calculator | str, /, *, name: str = "max") -> Stream:
        """The greatest value, taken as in `sum`."""
        return self._summary("max", value, name)

    def reduce(self, function: Callable[[Record, Record], Any], /) -> Stream:
        """Combine each group's records into one with the same fields, by `function(so_far, record)`."""
        combine = plain_function(function)
        if combine.batched:
            raise PipelineError("reduce takes two records at a time; for batches, use aggregate(initial, function)")
        return Stream(self._pipeline, self._grouping.folded(combine, None, pl.Struct(self._grouping.info.fields)))

    @overload
    def aggregate(self, /, **aggregates: pl.Expr) -> Stream: ...

    @overload
    def aggregate(self, initial: Any, function: Callable[[Any, Record], Any] | UserFunction, /) -> Stream: ...

    def aggregate(self, /, *fold: Any, **named: pl.Expr) -> Stream:
        """Named aggregates, such as `total=pl.col("amount").sum()`; or an initial value and `function(so_far, record)`.

        The function's last result becomes the field `value`, or, if it is a record, the fields that it has.
        """
        if named and not fold:
            fields = self._grouping.info.fields
            summaries = {name: aggregates.summary_of(expression, fields) for name, expression in named.items()}
            return Stream(self._pipeline, self._grouping.summarized(summaries))
        if named or len(fold) != 2 or isinstance(fold[0], pl.Expr):
            raise PipelineError("aggregate takes name=expression, ..., or else an initial value and a function")
        try:
            initial, function = packer()(fold[0]), plain_function(fold[1])
        except TypeError as error:
            raise PipelineError(str(error)) from None
        return Stream(self._pipeline, self._grouping.folded(function, initial, result_type(function)))

    def _summary(self, function: str, value: Calculator | str, name: str) -> Stream:
        summary = aggregates.summary(function, value, self._grouping.info.fields)
        return Stream(self._pipeline, self._grouping.summarized({name: summary}))


class WindowedStream(Groups):
    """Records grouped by key and window. A result has `window_start` and `window_end`, and comes at the end."""


class KeyedStream(Groups):
    """Records grouped by key. With no window, an aggregate's result is updated as records come."""

    def tumble(self, size: Duration, *, offset: Duration = "0 s") -> WindowedStream:
        """Windows that follow one another. They start at multiples of `size` since 1970 in UTC, plus `offset`."""
        return self.hop(size, every=size, offset=offset)

    def hop(self, size: Duration, *, every: Duration, offset: Duration = "0 s") -> WindowedStream:
        """Windows of one size, of which one starts `every` so often."""
        windows = Windows(length_us("size", size, least_us=1), length_us("every", every, least_us=1))
        if windows.max_per_row > MAX_WINDOWS_A_RECORD:
            raise PipelineError(f"a record may be in at most {MAX_WINDOWS_A_RECORD:,} windows; make every= longer")
        windows = replace(windows, offset_us=length_us("offset", offset))
        return WindowedStream(self._pipeline, self._grouping.windowed(windows))

    def session(self, gap: Duration) -> WindowedStream:
        """Windows that end when a key has had no record for longer than `gap`."""
        return WindowedStream(
            self._pipeline, self._grouping.windowed(SessionWindows(length_us("gap", gap, least_us=1)))
        )

    def join(
        self,
        other: "KeyedStream",
        *,
        how: Literal["inner", "left", "right", "full"] = "inner",
        within: Duration | None = None,
    ) -> Stream:
        """Pair the records with equal keys whose times are at most `within` apart. Without that, all are kept."""
        within_us = None if within is None else length_us("within", within)
        theirs = self._pipeline._own(other, KeyedStream)._grouping
        return Stream(self._pipeline, joining.joined(self._grouping, theirs, how, within_us))

    def lookup(self, table: "KeyedStream", *, how: Literal["inner", "left"] = "inner") -> Stream:
        """Pair each record with the table's latest one for its key. What the table holds already is read first."""
        theirs = self._pipeline._own(table, KeyedStream)._grouping
        return Stream(self._pipeline, joining.looked_up(self._grouping, theirs, how))

    def process(
        self,
        on_record: Callable[[Record, Context], Any] | UserFunction,
        on_timer: Callable[[str, Context], Any] | UserFunction | None = None,
    ) -> Stream:
        """Call `on_record(record, context)` and `on_timer(name, context)` in the order of time. Both yield results.

        A result has the key, and what was yielded: a record's fields, or any other value as `value`.
        """
        return Stream(self._pipeline, self._grouping.processed(on_record, on_timer))
