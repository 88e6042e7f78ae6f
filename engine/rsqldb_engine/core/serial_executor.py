"""An executor with no queue, for the work that runs beside the operators."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

T = TypeVar("T")


class SerialExecutor(Generic[T]):
    """Runs one task at a time. To submit another, the caller waits for the last, which is the job's back pressure.

    Each task has a thread of its own, so an idle job holds none. A task takes far longer than starting a thread does.
    """

    def __init__(self, name: str, *, threaded: bool) -> None:
        self.threaded = threaded
        self._name = name
        self._pending: Future[T] | None = None

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def start(self, work: Callable[[], T]) -> Future[T]:
        self.wait()
        future = Future[T]()
        if not self.threaded:
            future.set_result(work())
        else:
            try:
                threading.Thread(target=_complete, args=(future, work), name=self._name, daemon=True).start()
            except RuntimeError:  # Python starts no thread while it exits, which is when a program's jobs are closed.
                _complete(future, work)
        self._pending = future
        return future

    def wait(self) -> T | None:
        """The result of the current task, if any. Its exception is raised here, by every call."""
        result = None if self._pending is None else self._pending.result()
        self._pending = None
        return result

    def close(self) -> None:
        if self._pending is not None:
            wait([self._pending])
        self._pending = None


def _complete(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
