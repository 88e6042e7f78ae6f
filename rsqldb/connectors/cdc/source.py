"""Reads one table out of its capture's topic."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import cast

import numpy as np
import polars as pl

from rsqldb.common import option_types as q
from rsqldb.connectors.cdc import options
from rsqldb.connectors.cdc.capture import Capture, Subscription
from rsqldb.connectors.cdc.captures import Captures
from rsqldb.connectors.cdc.decoding import ChangeDecoder
from rsqldb.connectors.cdc.log import LogSettings, open_log
from rsqldb.connectors.cdc.topic import SNAPSHOT_TIME_MS, CaptureState, ChangeTopic, tags_of
from rsqldb.connectors.common.format_options import physical_columns
from rsqldb.connectors.databases.schema import RemoteColumn
from rsqldb.connectors.spi import ConnectorContext, DecodedBatch, JobContext, RawBatch, ScanSpec, Shard, Source
from rsqldb.sql.ir.table_options import value_of
from rsqldb_engine.connectors.topic.metadata import Metadata
from rsqldb_engine.connectors.topic.topics import TopicPosition, TopicSource
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.formats.protocols import Decoder
from rsqldb_engine.formats.text.spans import readable
from rsqldb_engine.formats.text.times import as_local
from rsqldb_storage.errors import NotLeaderError
from rsqldb_storage.messages import Messages

_DEFAULT_HEARTBEAT_S = 1.0
_WAIT_SLICE_S = 0.05


class CdcSource(Source):
    """One shard. It ends at the topic's last commit, and a step ends at a commit too."""

    bounded = False

    def __init__(self, scan: ScanSpec, context: ConnectorContext) -> None:
        table = scan.table
        self.name = table.options["table-name"]
        self._scan, self._context, self._key = scan, context, options.key_of(table)
        self._topic = ChangeTopic(context.store, options.topic_of(table))
        self._decoder = ChangeDecoder(scan, self._topic)
        # Asking for metadata makes it read whole messages, with their tags and times.
        whole = {"": Metadata("time", pl.Int64())}
        self._messages = TopicSource(context.store, self._topic.name, cast(Decoder, None), metadata=whole)
        self._with_snapshot = value_of(table, options.STARTUP_MODE, "initial") == "initial"
        interval = options.first_of(table, options.HEARTBEAT)
        self._heartbeat_s = q.duration_us(interval) / 1e6 if interval else None
        self._has_commit_time = any(column.metadata == "time" for column in scan.columns.values())
        self._job: JobContext | None = None
        self._capture: Capture | None = None
        self._subscription: Subscription | None = None
        self._wake: Callable[[], None] = lambda: None
        self._state: CaptureState | None = None
        self._is_own: dict[int, bool] = {}

    def attach(self, job: JobContext, rank: int) -> None:
        self._job = job

    def transaction_log(self) -> object:
        return self._topic.name

    def start_offsets(self) -> Mapping[Shard, TopicPosition]:
        ends = self.end_offsets() if self._state is None else self._ends()
        return {0: self.earliest_offset(0)} if ends and self._with_snapshot else ends

    def earliest_offset(self, shard: Shard) -> TopicPosition:
        table = (self._state or self._topic.state()).tables.get(self._key)
        return self._topic.id, table.first_offset if table else 0

    def end_offsets(self) -> Mapping[Shard, TopicPosition]:
        """A job's first call waits until the topic has all that the source has now."""
        if self._job is not None and self._subscription is None:
            self._subscribe(self._job)
        if self._job is not None and self._capture is not None and self._subscription is not None:
            self._state = self._capture.state
            if self._subscription.error:
                raise self._subscription.error
            self._job.report_outage(self, self._capture.outage)
        elif self._topic.store.has_topic(self._topic.name):
            self._state = self._topic.state()
        return self._ends()

    def step_end(self, start: TopicPosition, until: TopicPosition) -> TopicPosition:
        state = self._capture.state if self._capture else self._topic.state()
        return (until[0], self._topic.step_end(start[1], until[1], state)) if start[0] == until[0] else until

    def read(
        self, shard: Shard, start: TopicPosition, until: TopicPosition, max_rows: int, max_bytes: int
    ) -> RawBatch | None:
        if (page := self._messages.read(shard, start, until, max_rows, max_bytes)) is None:
            return None
        if self._subscription is not None:
            self._subscription.needed_offset = max(self._subscription.needed_offset, page.end[1])
        messages: Messages = page.payload
        tags = tags_of(messages)
        runs = tags[np.flatnonzero(np.diff(tags, prepend=0))]
        kept = np.isin(tags, [number for number in set(runs.tolist()) if self._owns(number)])
        if not self._with_snapshot:
            kept &= messages.times != SNAPSHOT_TIME_MS
        messages = messages.filter(kept)
        return replace(page, count=len(messages), size_bytes=messages.size_bytes, payload=messages)

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        messages: Messages = pieces[0].payload if len(pieces) == 1 else Messages.concat([p.payload for p in pieces])
        decoded = self._decoder.decode(messages)

        def describe(index: pl.Series) -> pl.DataFrame:
            chosen = messages.take(index.to_numpy())
            return pl.select(shard=pl.lit("0"), offset=pl.Series(chosen.offsets), message=readable(chosen.values))

        return DecodedBatch(decoded.frame, describe, decoded.index, decoded.errors)

    def heartbeat(self, positions: Mapping[Shard, TopicPosition]) -> pl.DataFrame | None:
        """The source's clock stands for the commit time. It stands for other times only if the user has said so."""
        if not (self._heartbeat_s or self._has_commit_time) or self._state is None or positions != self._ends():
            return None
        now_us, row = pl.lit(self._state.time_ms * 1000, pl.Int64), []
        for name, column in self._scan.columns.items():
            dtype = column.type.dtype if column.type else pl.Null()
            value: pl.Expr = pl.lit(None)
            if column.metadata == "time":
                value = now_us // 1000 if dtype.is_numeric() else now_us.cast(INSTANT)
            elif self._heartbeat_s and isinstance(dtype, pl.Datetime):
                value = now_us if dtype.time_zone else as_local(now_us, self._scan.zone)
            row.append(value.cast(dtype, strict=False).alias(name))
        return pl.select(row)

    def backlog(self, shard: Shard, start: TopicPosition, until: TopicPosition) -> int:
        return self._messages.backlog(shard, start, until)

    def locate(self, shard: Shard, *, time_us: int | None = None, offset: int | None = None) -> TopicPosition:
        return self._messages.locate(shard, time_us=time_us, offset=offset)

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        self._wake = wake
        # On a follower there is no capture, and the topic grows by itself.
        return self._messages.watch(lambda: None if self._capture else wake())

    def commit_offsets(self, job: str, rank: int, positions: Mapping[Shard, TopicPosition] | None) -> None:
        self._messages.commit_offsets(job, rank, positions)

    def close(self) -> None:
        if self._capture is not None and self._subscription is not None:
            self._capture.unsubscribe(self._subscription)

    def _ends(self) -> dict[Shard, TopicPosition]:
        return {0: (self._topic.id, self._state.visible_end)} if self._state and self._state.visible_end else {}

    def _owns(self, number: int) -> bool:
        if number not in self._is_own:
            layout = self._topic.layout(number) if number > 0 else None
            is_own = layout is not None and layout.table == self._key
            table = (self._state or self._topic.state()).tables.get(self._key)
            # An earlier layout may lack a column: the snapshot that followed has replaced its rows.
            if layout and is_own and table and number >= table.layout:
                layout.remote.columns_named(physical_columns(self._scan.table))
            self._is_own[number] = is_own
        return self._is_own[number]

    def _subscribe(self, job: JobContext) -> None:
        table, context = self._scan.table, self._context
        target = options.target_of(table, context)
        subscription = Subscription(
            self._key,
            target.schema,
            target.name,
            job.retry(lambda: self._inspect(target), lambda: False),
            self._with_snapshot,
            context.settings["on-expired"] == "skip" or not context.services.persistent,
            value_of(table, options.CHUNK_ROWS),
            self._heartbeat_s or (_DEFAULT_HEARTBEAT_S if self._has_commit_time else None),
            lambda: self._wake(),
        )
        self._subscription = subscription
        try:
            self._capture = capture = context.services.get(Captures).subscribe(table, context, subscription)
        except NotLeaderError:
            if self._topic.store.has_topic(self._topic.name):
                return
            raise

        def wait_until_ready() -> None:
            while not subscription.ready.wait(_WAIT_SLICE_S):
                job.sleep(0)
                if outage := capture.outage:
                    raise outage
                job.report_outage(wait_until_ready, None)

        job.retry(wait_until_ready, lambda: True)

    def _inspect(self, target: options.CdcTarget) -> tuple[RemoteColumn, ...]:
        """With the table's own login, which must be able to read it whatever login the capture has."""
        with closing(open_log(LogSettings(target.address, ""))) as log:
            remote = log.inspect(target.schema, target.name)
        table = self._scan.table
        if table.primary_key and {c.name for c in remote.columns_named(table.primary_key)} != set(remote.key):
            raise JobError(f"the primary key of {table.name} must be that of {remote}: ({', '.join(remote.key)})")
        return remote.columns_named(physical_columns(table))
