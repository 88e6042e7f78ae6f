"""The thread that keeps one slot's topic up to date, for all the jobs and queries that read its tables."""

import logging
import math
import selectors
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from rsqldb.connectors.cdc.log import ChangeLog, LogSettings, Position, PositionLostError, open_log
from rsqldb.connectors.cdc.topic import CaptureState, ChangeTopic
from rsqldb.connectors.cdc.writer import ChangeWriter
from rsqldb.connectors.databases.client import DatabaseError
from rsqldb.connectors.databases.schema import RemoteColumn
from rsqldb_engine.connectors.job_context import RemoteDownError
from rsqldb_engine.core.errors import JobError
from rsqldb_storage.errors import Error, UnavailableError

_UPKEEP_S = 5.0
_POLL_S = 0.05
_LONGEST_RETRY_S = 2.0
_RETRY_AFTER_ERROR_S = 30.0
_SILENT_WAIT_S = 2.0
_STOP_TIMEOUT_S = 10.0

_log = logging.getLogger("rsqldb.jobs")


@dataclass(eq=False)
class Subscription:
    """One source's use of a table."""

    key: str
    schema: str | None
    name: str
    columns: tuple[RemoteColumn, ...]
    """Those that it declares, as the source has them now."""
    with_snapshot: bool
    may_snapshot_again: bool
    """After changes have been lost."""
    chunk_rows: int | None
    heartbeat_s: float | None
    wake: Callable[[], None]
    is_admitted: bool = False
    target: Position | None = None
    ready: threading.Event = field(default_factory=threading.Event)
    """Set once the topic has all that the source had when it subscribed, or there is an `error`."""
    error: Error | None = None
    needed_offset: int = 0
    """Compaction must not go past this."""


class _StoppedError(Exception):
    pass


class Capture:
    def __init__(self, topic: ChangeTopic, settings: LogSettings, keys_in_use: Callable[[], Collection[str]]) -> None:
        self.topic, self.settings = topic, settings
        self.state: CaptureState = topic.state()
        """As last saved. Readers go by this."""
        self.outage: RemoteDownError | None = None
        self.lag_bytes = 0
        self.is_streaming = False
        self.subscriptions: tuple[Subscription, ...] = ()
        self.keys_in_use = keys_in_use
        self.should_prune = True
        self.lock = threading.Lock()
        self._stopping = threading.Event()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._log: ChangeLog | None = None
        self._paused_at_s: float | None = None
        topic.store.flush([topic.name])
        self._thread = threading.Thread(target=self._run, name="change capture", daemon=True)
        self._thread.start()

    def subscribe(self, subscription: Subscription, settings: LogSettings) -> None:
        """The settings' login has just been proved, so the next session uses it."""
        with self.lock:
            subscription.needed_offset = self.state.visible_end
            self.settings, self.subscriptions = settings, (*self.subscriptions, subscription)
        self._wake()

    def unsubscribe(self, subscription: Subscription) -> None:
        with self.lock:
            self.subscriptions = tuple(each for each in self.subscriptions if each is not subscription)

    def prune(self) -> None:
        """Have it forget the tables that nothing uses any more."""
        self.should_prune = True
        self._wake()

    def close(self) -> None:
        self._stopping.set()
        self._wake()
        self._thread.join(_POLL_S * 10)
        if self._thread.is_alive() and (log := self._log):
            log.interrupt()
        self._thread.join(_STOP_TIMEOUT_S)
        self._bell.close()

    def _wake(self) -> None:
        with suppress(OSError):
            self._bell.send(b"!")

    def wait(self, timeout_s: float, *sockets: int) -> None:
        """Until the time is over, a socket has data, or another thread has news."""
        with selectors.DefaultSelector() as selector:
            for each in (self._alarm.fileno(), *sockets):
                selector.register(each, selectors.EVENT_READ)
            if any(key.fd == self._alarm.fileno() for key, _ in selector.select(max(timeout_s, 0))):
                self._alarm.recv(4096)
        if self._stopping.is_set():
            raise _StoppedError

    def _run(self) -> None:
        pause_s = _POLL_S
        with self._alarm, suppress(_StoppedError):
            while True:
                began_s, settings = time.monotonic(), self.settings
                try:
                    with closing(open_log(settings, self._pause)) as self._log:
                        _Session(self, self._log).run()
                    pause_s = _POLL_S
                except _StoppedError:
                    return
                except UnavailableError as error:
                    has_worked = time.monotonic() - began_s > _UPKEEP_S
                    pause_s = _POLL_S if has_worked else min(2 * pause_s, _LONGEST_RETRY_S)
                    self.report_outage(RemoteDownError(str(error)))
                except Exception as error:
                    if settings == self.settings:  # Otherwise a new subscriber has brought another login.
                        pause_s = _RETRY_AFTER_ERROR_S
                        self._fail(error)
                finally:
                    self.is_streaming = False
                self.wait(pause_s)

    def _pause(self, reason: str) -> None:
        self._paused_at_s = self._paused_at_s or time.monotonic()
        if time.monotonic() > self._paused_at_s + _SILENT_WAIT_S:
            self.report_outage(RemoteDownError(f"{self.settings.address}: {reason}"))
        self.wait(_POLL_S / 5)

    def report_outage(self, outage: RemoteDownError | None) -> None:
        if outage is None:
            self._paused_at_s = None
        elif self.outage is None and not self._stopping.is_set():
            _log.warning("change capture waits: %s", outage)
        if outage or self.outage:
            self.outage = outage
            self.notify()

    def _fail(self, error: Exception) -> None:
        if not self.subscriptions and not self._stopping.is_set():
            _log.warning("change capture has failed: %s", error, exc_info=not isinstance(error, Error))
        reported = JobError(str(error) if isinstance(error, Error) else f"change capture broke down: {error!r}")
        reported.__cause__ = error
        for subscription in self.subscriptions:
            subscription.error = reported
            subscription.ready.set()
        self.notify()

    def notify(self) -> None:
        for subscription in self.subscriptions:
            subscription.wake()


class _Session:
    """The capture's work, for as long as one connection to the source lasts."""

    def __init__(self, capture: Capture, log: ChangeLog) -> None:
        self._capture, self._log = capture, log
        self._writer = ChangeWriter(capture.topic, log)
        if self._writer.state != capture.state:  # The last session may have ended before its last save was durable.
            capture.topic.store.flush([capture.topic.name])
        capture.state = self._writer.state
        self._is_resumed: set[str] = set()
        self._heartbeat: tuple[Position, int] | None = None
        self._heartbeat_at_s = self._confirmed_at_s = 0.0
        self._upkeep_at_s = time.monotonic()

    def run(self) -> None:
        """Returns if the position or a table is lost, as what follows needs a new connection."""
        writer, log = self._writer, self._log
        try:
            if writer.state.position is not None:
                if log.identity() != writer.state.server:
                    raise PositionLostError(f"{log.settings.address} is another server than before")
                self._start(writer.state.position)
                writer.resume()
            while self._turn():
                pass
        except PositionLostError as error:
            self._capture.is_streaming = False
            writer.roll_back()
            writer.state = replace(writer.state, position=None, consistent_at=())
            for name in writer.state.tables:
                writer.update(name, status="lost", reason=str(error))
            self._save()

    def _start(self, position: Position) -> None:
        self._log.start(position)
        self._capture.is_streaming = True
        self._capture.report_outage(None)

    def _turn(self) -> bool:
        self._capture.wait(0)
        self._admit()
        tables = self._writer.state.tables
        pending = (name for status in ("copying", "wanted") for name in tables if tables[name].status == status)
        if name := next(pending, None):
            try:
                self._copy(name) if tables[name].status == "copying" else self._prepare(name)
            except DatabaseError as error:  # The other tables go on.
                self._capture.is_streaming = False
                self._writer.roll_back()
                self._writer.update(name, status="lost", reason=str(error))
                for subscription in self._subscribers(name):
                    subscription.error = error
                self._save()
                self._release_failed()
                return False
        elif self._capture.is_streaming:
            self._stream()
        else:
            self._capture.report_outage(None)
            self._capture.wait(_RETRY_AFTER_ERROR_S)
        return True

    def _subscribers(self, name: str) -> list[Subscription]:
        return [each for each in self._capture.subscriptions if each.key == name and not each.error]

    def _admit(self) -> None:
        """Mark the tables that need a snapshot for their subscribers."""
        writer = self._writer
        for each in self._capture.subscriptions:
            table = writer.state.tables.get(each.key)
            if each.error:
                continue
            if table is None:
                writer.add(each.key, each.schema, each.name, each.with_snapshot)
            elif table.status == "lost":
                if each.may_snapshot_again or not table.was_live:
                    writer.update(each.key, status="wanted", with_snapshot=table.with_snapshot or each.with_snapshot)
            elif not each.is_admitted and (
                (each.with_snapshot and not table.with_snapshot) or (table.layout and not self._covers(each))
            ):
                writer.update(each.key, status="wanted", with_snapshot=table.with_snapshot or each.with_snapshot)
            each.is_admitted = True
        if self._capture.should_prune:
            self._prune()
        if writer.state.tables != self._capture.state.tables:
            self._save()
        self._release_failed()

    def _covers(self, subscription: Subscription) -> bool:
        """A column that was added to the source has values which the log never told."""
        remote = self._writer.remote(subscription.key)
        return set(subscription.columns) <= set(remote.columns) and self._log.is_current(remote)

    def _prune(self) -> None:
        writer, self._capture.should_prune = self._writer, False
        used = {*self._capture.keys_in_use(), *(each.key for each in self._capture.subscriptions)}
        for name in writer.state.tables.keys() - used:
            remote = writer.remote(name) if writer.state.tables[name].layout else None
            writer.remove(name)
            others = (writer.remote(other) for other, table in writer.state.tables.items() if table.layout)
            if remote and str(remote) not in map(str, others):
                with suppress(DatabaseError):  # Its changes are ignored either way.
                    self._log.exclude(remote)

    def _prepare(self, name: str) -> None:
        writer, log, table = self._writer, self._log, self._writer.state.tables[name]
        log.include(log.inspect(table.schema, table.name))
        if not self._capture.is_streaming:
            writer.state = replace(writer.state, server=log.identity(), position=(position := log.begin()))
            self._save()
            self._start(position)
        # An older change must not be applied over the snapshot, as it may lack a column that was added since.
        position, _ = log.now()
        while not writer.has_reached(position):
            self._receive(_POLL_S, is_awaited=True)
        log.wait_until_visible(writer.state.position or position)
        self._capture.report_outage(None)
        writer.begin_snapshot(name, log.inspect(table.schema, table.name))
        self._is_resumed.add(name)
        self._save()

    def _copy(self, name: str) -> None:
        writer, table = self._writer, self._writer.state.tables[name]
        if name not in self._is_resumed and self._log.inspect(table.schema, table.name) != writer.remote(name):
            return writer.update(name, status="wanted")
        self._is_resumed.add(name)
        writer.copy_chunk(name, next((each.chunk_rows for each in self._subscribers(name) if each.chunk_rows), None))
        self._save(flush=False)  # The position has not moved, and a chunk that is lost is read again.
        return self._keep_up()

    def _stream(self) -> None:
        writer, subscriptions, now_s = self._writer, self._capture.subscriptions, time.monotonic()
        waiting = [each for each in subscriptions if each.is_admitted and not each.ready.is_set()]
        beat_s = self._heartbeat_at_s + min((each.heartbeat_s or math.inf for each in subscriptions), default=math.inf)
        if any(each.target is None for each in waiting) or (now_s >= beat_s and not self._heartbeat):
            position, time_ms = self._log.now()
            for each in waiting:
                each.target = each.target or position
            if now_s >= beat_s:
                self._heartbeat, self._heartbeat_at_s, beat_s = (position, time_ms), now_s, now_s
            self._confirmed_at_s = 0.0
        targets = [each.target or () for each in waiting] + ([self._heartbeat[0]] if self._heartbeat else [])
        is_awaited = bool(targets) or not writer.is_consistent
        is_there = writer.is_consistent and any(map(writer.has_reached, targets))
        timeout_s = 0 if is_there else _POLL_S if is_awaited else min(beat_s, self._upkeep_at_s) - now_s
        self._receive(timeout_s, is_awaited=is_awaited and not is_there)
        if writer.is_consistent:
            for each in waiting:
                if writer.has_reached(each.target or ()):
                    each.ready.set()
        self._keep_up()

    def _receive(self, timeout_s: float, *, is_awaited: bool) -> None:
        """With `is_awaited`, the server is asked how far it has read, as it may have nothing to send."""
        writer = self._writer
        if is_awaited and time.monotonic() > self._confirmed_at_s + _POLL_S:
            self._confirm(wants_reply=True)
        self._capture.wait(timeout_s, self._log.fileno())
        progress = writer.apply_log()
        if self._heartbeat and writer.is_consistent and writer.has_reached(self._heartbeat[0]):
            writer.advance_time(self._heartbeat[1])
            self._heartbeat = None
        if writer.has_news or (progress and progress.is_urgent) or writer.saved is not self._capture.state:
            self._save()

    def _keep_up(self) -> None:
        """What is due every few seconds, even if the captured tables are quiet."""
        writer, capture = self._writer, self._capture
        if time.monotonic() < self._upkeep_at_s:
            return
        self._upkeep_at_s = time.monotonic() + _UPKEEP_S
        for name, table in writer.state.tables.items():
            if table.status == "live" and not self._log.is_current(writer.remote(name)):
                writer.update(name, status="wanted")
        self._save() if writer.state != writer.saved else self._confirm()
        capture.lag_bytes = self._log.lag_bytes(writer.saved.position or ())
        with capture.lock:
            needed = min([capture.state.visible_end, *(each.needed_offset for each in capture.subscriptions)])
        capture.topic.hold(needed)

    def _save(self, *, flush: bool = True) -> None:
        """The source may forget changes only once they are durable here."""
        before, self._capture.state = self._capture.state, self._writer.save(flush=flush)
        if self._capture.is_streaming and self._writer.saved.position is not None:
            self._confirm()
        if (before.visible_end, before.tables) != (self._capture.state.visible_end, self._capture.state.tables):
            self._capture.notify()

    def _confirm(self, *, wants_reply: bool = False) -> None:
        assert self._capture.state.position is not None
        self._log.confirm(self._capture.state.position, wants_reply=wants_reply)
        if wants_reply:
            self._confirmed_at_s = time.monotonic()

    def _release_failed(self) -> None:
        for each in self._capture.subscriptions:
            table = self._writer.state.tables.get(each.key)
            if each.is_admitted and not each.error and table and table.status == "lost":
                advice = "To take a new snapshot, run the job or a query of the table with SET 'on-expired' = 'skip'"
                each.error = JobError(f"changes of {each.name} have been lost: {table.reason}.\n{advice}")
            if each.error:
                each.ready.set()
                each.wake()
