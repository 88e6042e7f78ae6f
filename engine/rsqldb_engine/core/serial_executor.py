"""An executor with one thread and no queue, for the work that runs beside the operators."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from rsqldb_engine.core.thread_pool import ThreadPool

T = TypeVar("T")


class SerialExecutor(Generic[T]):
    """Runs one task at a time. To submit another, the caller waits for the last, which is the job's back pressure."""

    def __init__(self, name: str, *, threaded: bool) -> None:
        self.threaded = threaded
        self._executor = ThreadPool(1, name) if threaded else None
        self._pending: Future[T] | None = None

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def start(self, work: Callable[[], T]) -> Future[T]:
        self.wait()
        if self._executor is None:
            self._pending = Future()
            self._pending.set_result(work())
        else:
            self._pending = self._executor.submit(work)
        return self._pending

    def wait(self) -> T | None:
        """The result of the current task, if any. Its exception is raised here, by every call."""
        result = None if self._pending is None else self._pending.result()
        self._pending = None
        return result

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()
        self._pending = None
