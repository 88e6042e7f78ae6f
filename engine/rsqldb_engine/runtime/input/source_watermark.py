"""A source's watermark, from those of its shards and of the jobs that write it."""

from collections.abc import Callable, Collection, Mapping

from rsqldb_engine.connectors.protocols import Position, Shard, Source
from rsqldb_engine.connectors.watermark_log import Writer
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.topology import EventTime

QUIET_TICK_US = 250_000


class SourceWatermark:
    """Decides how far a source's event time has come. The step log records the outcome, so a replay does not ask."""

    def __init__(self, job: str, event_time: EventTime, source: Source, is_caught_up: Callable[[Shard], bool]) -> None:
        self._job = job
        self._event_time = event_time
        self._is_caught_up = is_caught_up
        self.advances = event_time.strategy not in ("final", "batch")
        self._log = source.watermark_log(event_time.column) if event_time.column and self.advances else None
        self.writers: list[Writer] = []
        """The jobs whose watermarks it follows."""
        self.idle_shards: set[Shard] = set()
        self.silent = False
        """No shard has had a message for the idle timeout."""

    @property
    def idle(self) -> bool:
        """It does not hold back the other sources that it meets."""
        states = {writer.state for writer in self.writers}
        is_written = "running" in states or (not self._is_inherited and "idle" not in states)
        return (self.silent and self._event_time.table_idles) or bool(states and not is_written)

    @property
    def writers_ended(self) -> bool:
        """The source is the stored result of a job whose own input has ended."""
        return self._is_inherited and {writer.state for writer in self.writers} - {"dropped"} == {"ended"}

    @property
    def upstream(self) -> frozenset[str]:
        """The jobs that it waits for, directly or not."""
        return frozenset(job for writer in self._holding_writers for job in (writer.job, *writer.upstream))

    def poll(self) -> None:
        if self._log is not None:
            self._log.poll()

    def advance(
        self,
        offsets: SourceOffsets,
        positions: Mapping[Shard, Position],
        open_shards: Collection[Shard],
        now_us: int,
        *,
        has_ended: bool,
    ) -> int:
        """The watermark at these positions. `open_shards` may still give rows, and silence counts up to `now_us`."""
        if not self.advances:  # At the end, timers go by the last time that the input had.
            reached = (at.watermark_us for at in offsets.shards.values() if has_ended)
            return max(reached, default=NO_WATERMARK)
        self._find_idle(offsets, now_us)
        if self._log is not None:
            writers = self._log.writers({int(shard): at for shard, at in positions.items()})
            # Jobs in a cycle would wait for each other for ever.
            self.writers = [each for each in writers if self._job not in (each.job, *each.upstream)]
        by_shard = {shard: max(at.watermark_us, at.job_rows_us) for shard, at in offsets.shards.items()}
        highest_us = max(by_shard.values(), default=NO_WATERMARK)
        if self.writers:
            watermark_us = self._by_writers(offsets, highest_us, now_us)
        elif self._is_inherited and self._log is not None and not self._log.has_writers:
            watermark_us = NO_WATERMARK
        else:
            holding = (by_shard[shard] for shard in open_shards if shard not in self.idle_shards)
            watermark_us = min(holding, default=highest_us)
        quiet_us, timeout_us = self._quiet_us(offsets, now_us), self._event_time.quiet_close_us
        if timeout_us is not None and quiet_us is not None and quiet_us >= timeout_us and highest_us > NO_WATERMARK:
            return max(watermark_us, highest_us + quiet_us)
        return watermark_us

    def wake_at_us(self, offsets: SourceOffsets, now_us: int, windows_open: bool) -> int | None:
        """When the clock alone will next move the watermark."""
        event_time, active_us = self._event_time, offsets.last_activity_us
        if active_us is None or not self.advances:
            return None
        times = []
        if event_time.idle_timeout_us is not None and not self.silent:
            shards = [at for shard, at in offsets.shards.items() if shard not in self.idle_shards]
            latest = [active_us, *(at.last_activity_us for at in shards), *(at.other_rows_at_us for at in shards)]
            times += [due_us for at_us in latest if (due_us := at_us + event_time.idle_timeout_us) > now_us]
        if event_time.quiet_close_us is not None and windows_open:
            times.append(max(active_us + event_time.quiet_close_us, now_us + QUIET_TICK_US))
        return min(times, default=None)

    @property
    def _is_inherited(self) -> bool:
        return self._event_time.strategy == "inherited"

    @property
    def _holding_writers(self) -> list[Writer]:
        return [writer for writer in self.writers if writer.state == "running"]

    def _by_writers(self, offsets: SourceOffsets, highest_us: int, now_us: int) -> int:
        """The lowest of the running jobs, and of the shards in which other producers are active."""
        holding = [writer.watermark_us for writer in self._holding_writers]
        timeout_us = self._event_time.idle_timeout_us
        for shard, at in offsets.shards.items():
            is_active = timeout_us is None or now_us - at.other_rows_at_us < timeout_us or not self._is_caught_up(shard)
            if at.watermark_us > NO_WATERMARK and is_active:
                holding.append(at.watermark_us)
        if holding:
            return min(holding)
        reached_us = max(writer.watermark_us for writer in self.writers)
        may_go_on = self._is_inherited or any(writer.state == "idle" for writer in self.writers)
        return reached_us if may_go_on else max(reached_us, highest_us)

    def _quiet_us(self, offsets: SourceOffsets, now_us: int) -> int | None:
        """For how long no shard has had a message."""
        if offsets.last_activity_us is None or offsets.mute or not all(map(self._is_caught_up, offsets.shards)):
            return None
        return now_us - offsets.last_activity_us

    def _find_idle(self, offsets: SourceOffsets, now_us: int) -> None:
        if (timeout_us := self._event_time.idle_timeout_us) is None:
            return
        quiet = (shard for shard, at in offsets.shards.items() if now_us - at.last_activity_us >= timeout_us)
        self.idle_shards = set(filter(self._is_caught_up, quiet))
        quiet_us = self._quiet_us(offsets, now_us) if len(self.idle_shards) == len(offsets.shards) else None
        self.silent = quiet_us is not None and quiet_us >= timeout_us
