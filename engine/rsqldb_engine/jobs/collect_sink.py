"""The sink that hands a job's output to the program: that of a SELECT, or of a stream that is read."""

import threading
from collections import deque
from collections.abc import Iterator

import polars as pl

from rsqldb_engine.connectors.protocols import Sink

_MAX_WAITING_FRAMES = 2


class CollectSink(Sink):
    """Hands frames from a query's thread to a reader, and holds the query back while the reader is behind."""

    has_reader = True

    def __init__(self) -> None:
        self._frames: deque[pl.DataFrame] = deque()
        self._changed = threading.Condition()
        self._ended = False

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or len(self._frames) < _MAX_WAITING_FRAMES)
            if encoded.height and not self._ended:
                self._frames.append(encoded)
                self._changed.notify_all()

    def end(self, *, discard: bool = False) -> None:
        with self._changed:
            self._ended = True
            if discard:
                self._frames.clear()
            self._changed.notify_all()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or self._frames)
                if not self._frames:
                    return
                frame = self._frames.popleft()
                self._changed.notify_all()
            yield frame
