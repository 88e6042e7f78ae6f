"""A thread pool that still works while the program exits."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class ThreadPool(ThreadPoolExecutor):
    """Runs work on the caller's thread once Python's pools refuse it, since jobs are closed after the main
    thread ends.
    """

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as refusal:
            if not str(refusal).startswith("cannot schedule"):
                raise
        done: Future[T] = Future()
        done.set_result(work(*args, **kwargs))
        return done
