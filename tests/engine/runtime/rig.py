"""Small jobs over JSON topics with the fields `k`, `v` and `t` (seconds), on a clock that the test moves."""

import json
import time
from dataclasses import replace

import polars as pl

from rsqldb_engine.connectors.topic.topics import TopicSink, TopicSource
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.core.time import Trigger, WatermarkLag
from rsqldb_engine.core.windows import Windows
from rsqldb_engine.formats.protocols import DecodeOptions, EncodeOptions, Field
from rsqldb_engine.formats.registry import decoder, encoder
from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.grouped import Aggregate
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.windows.assign_windows import AssignWindows
from rsqldb_engine.operators.windows.drop_late import DropLate
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.runtime.task import open_task
from rsqldb_engine.state.backend.rocksdb import RocksDbBackend
from rsqldb_engine.topology import EventTime, OperatorNode, SinkNode, SourceNode, Topology
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig

SECOND = 1_000_000
COLUMNS = {"k": pl.String(), "v": pl.Int64(), "t": pl.Int64()}
LABELS = {name: name for name in COLUMNS}
JSON = {"format": "json"}


def event_time(**options):
    time_us = CompiledExpressions(((pl.col("t") * SECOND).alias("us"),))
    return EventTime(time_us, time_us, **options)


def at(*seconds):
    return [{"t": t} for t in seconds]


def values(*numbers):
    return [{"v": v} for v in numbers]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def hundred_divided_by_v(keep=()):
    quotient = (100 // pl.col("v")).alias("v")
    formula = CompiledExpressions((quotient,), failed=pl.col("v").eq_missing(0), reason=pl.lit("division by zero"))
    return Calc(condition=None, outputs=formula, keep=keep, labels=LABELS)


class Spy(Operator):
    """Passes its first input on, and notes what each step gave it."""

    def __init__(self):
        self.batches = []
        self.watermarks = []

    def process_batch(self, batches, step):
        self.batches.append(batches)
        return batches[0]

    def on_watermark(self, watermark_us, step):
        self.watermarks.append(watermark_us)


class Rig:
    def __init__(self, store, folder):
        self.store = store
        self.state_folder = folder / "state"
        self.storage = CheckpointStorage(store, RocksDbBackend(self.state_folder))
        self.rejects = RejectsTopic(store, "sys.rejects")
        self.now_us = 1000 * SECOND

    def topic(self, name, shards=1, **config):
        self.store.create_topic(name, TopicConfig(shards=shards, **config))

    def produce(self, topic, rows, shard=0, **columns):
        self.store.create_topic(topic, exist_ok=True)
        messages = Messages.of([row if isinstance(row, str | bytes) else json.dumps(row) for row in rows])
        self.store.write(topic, replace(messages, **columns), shard=shard)

    def read(self, topic="out", *fields):
        if not self.store.has_topic(topic):
            return []
        rows = []
        for shard in range(self.store.topic(topic).config.shards):
            offset, end = self.store.bounds(topic, shard)
            while offset < end:
                messages, offset = self.store.read(topic, shard, offset)
                rows += [value and json.loads(value) for value in messages.values.to_list()]
        if len(fields) == 1:
            return [row[fields[0]] for row in rows]
        return [tuple(row[field] for field in fields) for row in rows] if fields else rows

    def source(self, topic="in", event_time=None, backlog_first=False, **options):
        reading = DecodeOptions(
            tuple(Field(name, name, dtype) for name, dtype in COLUMNS.items()), tuple(COLUMNS), JSON
        )
        source = TopicSource(self.store, topic, decoder(reading), **options)
        return SourceNode(topic, source, event_time, backlog_first=backlog_first)

    def sink(self, place, columns=COLUMNS, topic="out", metadata=None, **writing):
        written = {name: dtype for name, dtype in columns.items() if name not in (metadata or {})}
        sink = TopicSink(self.store, topic, encoder(EncodeOptions(written, JSON, **writing)), metadata=metadata)
        return SinkNode(topic, sink, place, {name: pl.col(name) for name in columns})

    def chain(self, source, *operators, columns=COLUMNS, **sink):
        nodes = [OperatorNode(type(each).__name__, each, (place,)) for place, each in enumerate(operators)]
        return Topology((source, *nodes, self.sink(len(nodes), columns, **sink)))

    def copy(self, **options):
        return self.chain(self.source(**options))

    def windowed_count(self, processing_time=False, **time_options):
        """The rows in each ten seconds, as `start` in seconds and `n`."""
        windows = Windows(10 * SECOND, 10 * SECOND)
        time_us = pl.col("_now").dt.epoch("us") if processing_time else pl.col("t") * SECOND
        stamp = CompiledExpressions((time_us.cast(TIMESTAMP).alias("ts"),), reads_clock=processing_time)
        seconds = CompiledExpressions(((pl.col("end").dt.epoch("s") - 10).alias("start"),))
        return self.chain(
            self.source(event_time=None if processing_time else event_time(**time_options)),
            Calc(condition=None, outputs=stamp, keep=(), labels={}),
            DropLate(time="ts", windows=windows, judge=not processing_time, labels={}),
            AssignWindows(time="ts", windows=windows, keep=(), start=None, end="end", stamp=None),
            Aggregate(
                schema={"end": TIMESTAMP},
                keys=("end",),
                calls=(AggregateCall(function="count", argument=None, output="n", dtype=pl.Int64()),),
                updating=False,
                closing=Trigger("end", WatermarkLag(lag_us=-1, processing_time=processing_time)),
                ttl_us=None,
                labels={},
            ),
            Calc(condition=None, outputs=seconds, keep=("n",), labels={}),
            columns={"start": pl.Int64(), "n": pl.Int64()},
        )

    def windows(self):
        return self.read("out", "start", "n")

    def open(self, topology, kept=True, **options):
        storage = self.storage if kept else None
        return open_task(
            "job", topology, JobOptions(**options), rejects=self.rejects, storage=storage, clock=lambda: self.now_us
        )

    def run(self, topology, crash=False, **options):
        with self.open(topology, **options) as run:
            self.settle(run)
            if not crash:
                run.checkpoint()
            return run.report()

    def settle(self, run):
        while not run.finished and run.step():
            pass

    def job(self, build, name="job", kept=True, **options):
        return JobRunner(
            name, build, JobOptions(**options), rejects=self.rejects, storage=self.storage if kept else None
        )
