"""The order in which things become durable: input, step record, output, checkpoint.

Each may rest on those before it and on nothing after, so whatever a crash leaves can be finished by replaying the
step log from the checkpoint. Within one commit log the order of writing is enough; elsewhere it takes a flush.
"""

from collections.abc import Sequence
from typing import Any

from rsqldb_engine.connectors.protocols import Sink, Source
from rsqldb_engine.runtime.checkpoint.recovery import checkpoint_note
from rsqldb_engine.runtime.checkpoint.step_log import CheckpointRecord, StepLog
from rsqldb_engine.runtime.offsets import Progress
from rsqldb_engine.runtime.step_record import StepRecord
from rsqldb_engine.state.checkpoint.checkpoints import Snapshot
from rsqldb_engine.state.job import JobState

Output = Sequence[tuple[Sink, Any]]


class Committer:
    def __init__(self, log: StepLog, sources: Sequence[Source], sinks: Sequence[Sink], state: JobState) -> None:
        self._log = log
        self._sources = sources
        self._sinks = sinks
        self._state = state

    def commit_step(self, record: StepRecord, output: Output, *, logged: bool) -> None:
        durability_domain = self._log.durability_domain()
        if not logged:
            for source, move in zip(self._sources, record.moves, strict=True):
                if (move.takes or move.found) and (
                    durability_domain is None or source.durability_domain() is not durability_domain
                ):
                    source.flush()
            self._log.add_step(record)
        # Where a job starts to read, as from the latest message, is decided once and for all.
        starts = any(move.found for move in record.moves)
        if starts or any(
            durability_domain is None or sink.durability_domain() is not durability_domain for sink, _ in output
        ):
            self._log.flush()
        for sink, encoded in output:
            sink.write(encoded, record.number)

    def snapshot(self, progress: Progress) -> Snapshot:
        """A checkpoint begins between two steps, on the operators' thread."""
        return self._state.snapshot(checkpoint_note(self._log, progress))

    def flush_steps(self) -> None:
        """It goes on once the steps that it covers are committed, and before the next is."""
        self._log.flush()
        for sink in self._sinks:
            sink.flush()

    def commit_checkpoint(self, snapshot: Snapshot, progress: Progress, tally: Any) -> None:
        """It ends beside later steps."""
        self._state.write(snapshot)
        self._log.add_mark(CheckpointRecord(self._log.mark.generation, progress, has_state=True, tally=tally))
