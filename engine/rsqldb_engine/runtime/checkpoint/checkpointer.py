"""When a kept job takes a checkpoint, and on which thread each part of that runs."""

import time
from collections.abc import Callable, Sequence

from rsqldb_engine.core.serial_executor import SerialExecutor
from rsqldb_engine.runtime import metrics
from rsqldb_engine.runtime.checkpoint.committer import Committer
from rsqldb_engine.runtime.input.source_reader import SourceReader
from rsqldb_engine.runtime.offsets import Progress
from rsqldb_engine.runtime.report import NodeReport


class Checkpointer:
    def __init__(
        self,
        committer: Committer,
        feeds: Sequence[SourceReader],
        writer: SerialExecutor[None],
        saver: SerialExecutor[None],
        interval_s: float,
        now_us: int,
        wake: Callable[[], None] | None,
        counted: Callable[[], Sequence[NodeReport]],
    ) -> None:
        self._committer = committer
        self._feeds = feeds
        self._writer = writer
        self._saver = saver
        self._interval_us = int(min(interval_s, 1e9) * 1e6)
        self._saved_us = now_us
        self._wake = wake
        self._counted = counted
        self.taken = (0, 0.0)
        """How many checkpoints, and the seconds that they took."""
        self.unsaved: Progress | None = None
        """The job after its last step, unless a checkpoint has that."""

    def due_us(self) -> int | None:
        return None if self.unsaved is None or self._saver.busy else self._saved_us + self._interval_us

    def start_if_due(self, now_us: int) -> None:
        if not self._saver.busy:
            self._saver.wait()
            # A clock that was set back must not put checkpoints off.
            if not 0 <= now_us - self._saved_us < self._interval_us:
                self.start(now_us)

    def finish(self, now_us: int) -> None:
        self.start(now_us)
        self._saver.wait()

    def start(self, now_us: int) -> None:
        if (progress := self.unsaved) is None:
            return
        self._saver.wait()
        began_s = time.perf_counter()
        snapshot = self._committer.snapshot(progress)
        stepped, delivered = self._counted(), list[NodeReport]()

        def flush() -> None:
            self._committer.flush_steps()
            delivered.extend(self._counted())

        flushed = self._writer.start(flush)

        def save() -> None:
            flushed.result()
            self._committer.commit_checkpoint(
                snapshot, progress, metrics.to_plain(metrics.with_deliveries(stepped, delivered))
            )
            for feed, cursor in zip(self._feeds, progress.cursors, strict=True):
                feed.hold(cursor.positions)
            self.taken = self.taken[0] + 1, self.taken[1] + time.perf_counter() - began_s

        self.unsaved, self._saved_us = None, now_us
        saving = self._saver.start(save)
        if wake := self._wake:
            saving.add_done_callback(lambda _: wake())
