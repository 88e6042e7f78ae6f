"""Wakes our readers when other clients write to a broker."""

import threading
from collections.abc import Callable

from rsqldb_storage.common.notify import Watchers
from rsqldb_storage.errors import Error

_SHORTEST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.2
_PARTING_S = 1.0


class Poller:
    """Polls the end offsets of watched topics: often while they change, and less often while they do not."""

    def __init__(self, watchers: Watchers, ends_of: Callable[[str], object]) -> None:
        self._watchers, self._ends_of = watchers, ends_of
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="rsqldb broker watch", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        """Stops polling, without waiting for a broker that is down."""
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(_PARTING_S)

    def _run(self) -> None:
        seen: dict[str, object] = {}
        pause_s = _SHORTEST_PAUSE_S
        while not self._stopping.wait(pause_s):
            before, seen = seen, {}
            pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)
            for topic in self._watchers.topics():
                seen[topic] = self._look(topic)
                if seen[topic] != before.get(topic):
                    self._watchers.wake(topic)
                    pause_s = _SHORTEST_PAUSE_S

    def _look(self, topic: str) -> object:
        """Polls once. An error counts as a change, so that the reader wakes and meets it too."""
        try:
            return self._ends_of(topic)
        except Error as error:
            return type(error)
