"""Resets a durable job that is not running: forgets it, has it rebuild its state, or rewinds it."""

from collections.abc import Sequence
from dataclasses import dataclass

from rsqldb_engine.connectors.protocols import Position, Shard, Source
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.runtime import metrics
from rsqldb_engine.runtime.dataflow import is_stateful
from rsqldb_engine.runtime.log import staged_rows
from rsqldb_engine.runtime.log.assignment import forget_assignment
from rsqldb_engine.runtime.log.recovery import changelog_of, match
from rsqldb_engine.runtime.log.step_log import CheckpointRecord, StepLog, log_topic, read_log
from rsqldb_engine.runtime.offsets import Backfill, Progress, ShardOffset, SourceOffsets
from rsqldb_engine.runtime.options import CheckpointStorage
from rsqldb_engine.runtime.report import NodeReport
from rsqldb_engine.state.job import drop_state
from rsqldb_engine.topology import OperatorNode, SourceNode, Topology
from rsqldb_storage.protocol import JobStore


@dataclass(frozen=True)
class Rewind:
    """A planned rewind."""

    description: tuple[str, ...]
    """What will be written again, a sentence a line."""
    start: Progress


def forget(name: str, topology: Topology | None, storage: CheckpointStorage) -> None:
    """Drop all that is kept of a job, so that one of its name starts afresh. Its output stays."""
    if topology is not None:
        release_input(name, topology)
    forget_assignment(storage.store, name)
    staged_rows.discard(storage.store, name)
    storage.store.drop_topic(log_topic(name), missing_ok=True)
    drop_state(name, storage.state_disk, changelog_of(storage, name))


def release_input(name: str, topology: Topology) -> None:
    """Releases the input that a topology's sources pin for the job. Its next run pins what it needs again."""
    for rank, node in enumerate(_sources(topology)):
        node.source.commit_offsets(name, rank, None)


def rebuild(name: str, storage: CheckpointStorage, staged: Sequence[int] = ()) -> None:
    """The next run, of any topology, builds its state from the input read so far, and writes only what follows."""
    reached = _reached(name, storage)
    source_offsets = tuple(
        _from_origins(offsets, offsets.mute or Backfill(offsets.positions, offsets.watermark_us))
        for offsets in reached.source_offsets
    )
    _start_again(name, storage, reached._replace(source_offsets=source_offsets), staged)


def plan_rewind(
    name: str,
    topology: Topology,
    storage: CheckpointStorage,
    *,
    time_us: int | None = None,
    offset: int | None = None,
    whole: bool = False,
) -> Rewind:
    """Go back to a message time, or to an offset of every shard. Tables that are looked up stay as they are.

    The state at that point is rebuilt from the input before it, with no output. With `whole`, that input is
    read even if the job has no state, as a staged sink needs the whole result.
    """
    if (time_us is None) == (offset is None):
        raise JobError("a job is rewound to a time or to an offset; give one of them")
    sources = _sources(topology)
    reached = _reached(name, storage)
    stateful = whole or any(isinstance(node, OperatorNode) and is_stateful(node) for node in topology.nodes)
    source_offsets, lines = [], []
    for node, offsets in zip(
        sources, match(reached.source_offsets, [node.source.name for node in sources]), strict=True
    ):
        source = node.source
        points = written = offsets.mute.positions if offsets.mute else offsets.positions
        if not node.backlog_first:
            points = {shard: source.locate(shard, time_us=time_us, offset=offset) for shard in written}
            lines += _describe(source, points, written)
        origins = {
            shard: _origin(source, shard, offsets.shards[shard].origin, point, lines) for shard, point in points.items()
        }
        shards = {s: ShardOffset(origins[s], origins[s] if stateful else points[s], reached.now_us) for s in points}
        backfill = Backfill(points, NO_WATERMARK) if stateful else None
        source_offsets.append(
            SourceOffsets(source.name, shards, last_activity_us=offsets.last_activity_us, mute=backfill)
        )
    if stateful:
        lines.append("The state is rebuilt from the earlier input first. Windows open at that point are written again.")
    return Rewind(tuple(lines), reached._replace(source_offsets=tuple(source_offsets), redone=None))


def rewind(name: str, storage: CheckpointStorage, plan: Rewind, staged: Sequence[int] = ()) -> None:
    if _reached(name, storage).step != plan.start.step:
        raise JobError(f"job '{name}' has run since its rewind was planned")
    _start_again(name, storage, plan.start, staged)


def standing(store: JobStore, name: str, topology: Topology) -> tuple[Sequence[NodeReport], Sequence[SourceOffsets]]:
    """Each node's counters at the last checkpoint, and each source's offsets after the logged steps."""
    last_checkpoint, steps = read_log(store, name)
    source_offsets = match(last_checkpoint.progress.source_offsets, [node.source.name for node in _sources(topology)])
    for _, record in steps:
        for offsets, move in zip(source_offsets, record.moves, strict=False):
            offsets.follow(move, record)
    return metrics.from_plain(last_checkpoint.counters, topology.nodes), source_offsets


def _sources(topology: Topology) -> Sequence[SourceNode]:
    return [node for node in topology.nodes if isinstance(node, SourceNode)]


def _reached(name: str, storage: CheckpointStorage) -> Progress:
    """Logged steps count as done, for a job that can no longer replay them."""
    last_checkpoint, steps = read_log(storage.store, name)
    progress = last_checkpoint.progress
    for _, record in steps:
        if len(record.moves) != len(progress.source_offsets):
            raise JobError(f"job '{name}' did not stop cleanly; run it as it was, or start it afresh")
        for offsets, move in zip(progress.source_offsets, record.moves, strict=True):
            offsets.follow(move, record)
        progress = Progress(
            record.number, record.now_us, progress.source_offsets, record.redo.end if record.redo else progress.redone
        )
    return progress


def _from_origins(offsets: SourceOffsets, mute: Backfill) -> SourceOffsets:
    shards = {shard: ShardOffset(at.origin, at.origin, at.last_activity_us) for shard, at in offsets.shards.items()}
    return SourceOffsets(offsets.name, shards, last_activity_us=offsets.last_activity_us, mute=mute)


def _origin(source: Source, shard: Shard, origin: Position, point: Position, lines: list[str]) -> Position:
    """Where to read from, to rebuild the state at a point."""
    first = source.earliest_offset(shard)
    if (gone := source.backlog(shard, origin, first)) > 0:
        lines.append(f"{source.name}, shard {shard}: {gone} {source.unit} have expired, and no longer count.")
        origin = first
    return point if source.backlog(shard, point, origin) > 0 else origin


def _describe(source: Source, points: dict[Shard, Position], written: dict[Shard, Position]) -> list[str]:
    again = sum(max(source.backlog(shard, point, written[shard]), 0) for shard, point in points.items())
    passed = sum(max(source.backlog(shard, written[shard], point), 0) for shard, point in points.items())
    lines = [f"{source.name}: the output of {again} {source.unit} will be written again."]
    return [*lines, f"{source.name}: {passed} unread {source.unit} will give no output."] if passed else lines


def _start_again(name: str, storage: CheckpointStorage, start: Progress, staged: Sequence[int]) -> None:
    """One entry in the log decides it. The next run drops the old state, by its generation."""
    log = StepLog(storage.store, name)
    staged_rows.begin(storage.store, name, log.last_checkpoint.generation + 1, staged)
    log.add_checkpoint(CheckpointRecord(log.last_checkpoint.generation + 1, start))
