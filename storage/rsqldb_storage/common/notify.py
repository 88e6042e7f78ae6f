"""Notifications and timers: readers sleep until a topic changes, and background tasks until they are due."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Self

from rsqldb_storage.errors import Error

logger = logging.getLogger("rsqldb.storage")

_RETRY_S = 1.0


class Watchers:
    """The registry of `Watch`es, which writers notify."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_topic: dict[str, frozenset[Watch]] = {}

    def add(self, watch: Watch) -> None:
        with self._lock:
            for topic in watch.topics:
                self._by_topic[topic] = self._by_topic.get(topic, frozenset()) | {watch}

    def remove(self, watch: Watch) -> None:
        with self._lock:
            for topic in watch.topics:
                self._by_topic[topic] = self._by_topic.get(topic, frozenset()) - {watch}
                if not self._by_topic[topic]:
                    del self._by_topic[topic]

    def wake(self, topic: str) -> None:
        for watch in self._by_topic.get(topic, ()):
            watch.wake()

    def topics(self) -> list[str]:
        return list(self._by_topic)

    def wake_all(self) -> None:
        for topic in self.topics():
            self.wake(topic)


class Watch:
    """A subscription to changes of some topics.

    Read until nothing is left, `wait`, and repeat: no change is missed. Close it, or use it in a `with`.
    """

    def __init__(self, watchers: Watchers, topics: Iterable[str], on_change: Callable[[], None] | None) -> None:
        self._watchers, self.topics, self._on_change = watchers, frozenset(topics), on_change
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()  # Unlike an Event, safe in a signal handler.
        watchers.add(self)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Sleep unless, or until, a topic has changed or `wake` was called since the last wait. False on time-out."""
        try:
            self._signals.get(timeout=None if timeout_s is None else max(0.0, timeout_s))
        except queue.Empty:
            return False
        return True

    def wake(self) -> None:
        if self._signals.empty():
            self._signals.put(None)
        if self._on_change is not None:
            self._on_change()

    def close(self) -> None:
        self._watchers.remove(self)
        self._signals.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ScheduledTask:
    """Runs a task on a thread of its own when it is due. The task gives the seconds until its next run, or None."""

    def __init__(self, name: str, task: Callable[[], float | None], enabled: bool) -> None:
        self._name, self._task, self._enabled = name, task, enabled
        self._changed = threading.Condition()
        self._due_s: float | None = None
        self._thread: threading.Thread | None = None

    def set(self, delay_s: float) -> None:
        """Run the task after this delay at the latest."""
        due_s, set_s = time.monotonic() + delay_s, self._due_s
        if set_s is not None and set_s <= due_s:  # The run that is due has not begun yet.
            return
        with self._changed:
            if self._enabled and (self._due_s is None or due_s < self._due_s):
                self._due_s = due_s
                self._changed.notify()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._run, name=f"rsqldb {self._name}", daemon=True)
                    self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._enabled = False
            self._changed.notify()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        last_error = ""
        while self._sleep_until_due():
            try:
                delay_s, last_error = self._task(), ""
            except Exception as error:
                if str(error) != last_error:
                    logger.warning("Will retry %s: %s.", self._name, error, exc_info=not isinstance(error, Error))
                delay_s, last_error = _RETRY_S, str(error)
            if delay_s is not None:
                self.set(delay_s)

    def _sleep_until_due(self) -> bool:
        with self._changed:
            while self._enabled and (self._due_s is None or self._due_s > time.monotonic()):
                self._changed.wait(None if self._due_s is None else min(self._due_s - time.monotonic(), 86_400))
            self._due_s = None
            return self._enabled
