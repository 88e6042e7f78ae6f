"""Passing a job's watermark on to the readers of its sinks."""

from collections.abc import Sequence

from rsqldb_engine.connectors.watermark_log import WriterProgress, WriterState
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.runtime.dataflow import Dataflow, OperatorInstance
from rsqldb_engine.runtime.input.batch_scheduler import MicroBatch
from rsqldb_engine.topology import SinkTime, Topology, topic_sinks


class WatermarkPublisher:
    """Appends to the watermark log of each sink that gets an event time, after the rows that an entry covers."""

    def __init__(self, job: str, topology: Topology, dataflow: Dataflow) -> None:
        self._instances = dataflow.sinks
        self._sinks = [
            (rank, node, sink, sink.announce(job, rank_in_topic, [time.column for time in node.times]))
            for rank, node, sink, rank_in_topic in topic_sinks(topology.nodes)
            if node.times
        ]
        self._staged: list[WriterProgress] = []

    @property
    def has_readers(self) -> bool:
        return bool(self._sinks)

    def stage(self, taken: MicroBatch) -> None:
        """Note the watermarks after the step that has just run."""
        if taken.sources and not taken.record.muted:
            self._staged = [_progress(self._instances[rank], node.times, taken) for rank, node, _, _ in self._sinks]

    def publish(self) -> None:
        """Call it once the output of the staged step is written."""
        for (_, _, sink, log), progress in zip(self._sinks, self._staged, strict=False):
            log.publish(progress, sink.written_ends)


def _progress(sink: OperatorInstance, times: Sequence[SinkTime], taken: MicroBatch) -> WriterProgress:
    live = [taken.sources[rank] for rank in sink.sources if not taken.record.moves[rank].ended]
    state: WriterState = "ended" if sink.ended else "idle" if all(source.idle for source in live) else "running"
    watermarks = {time.column.casefold(): _threshold(time, sink.watermark_us) for time in times}
    return WriterProgress(state, watermarks, tuple(sorted({job for source in live for job in source.upstream})))


def _threshold(time: SinkTime, watermark_us: int) -> int:
    threshold_us = time.watermark_lag.threshold(watermark_us, 0)
    if threshold_us <= NO_WATERMARK:
        return NO_WATERMARK
    if time.checks_lateness:  # The column may hold the time cut to milliseconds.
        return threshold_us // 1000 * 1000
    return -(-threshold_us // time.grain_us) * time.grain_us
