"""Threads for work that must also get done while the program ends."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class ThreadPool(ThreadPoolExecutor):
    """Python's pools refuse work once the main thread has ended, but jobs are closed later. The caller then does it."""

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as refusal:
            if not str(refusal).startswith("cannot schedule"):
                raise
        done: Future[T] = Future()
        done.set_result(work(*args, **kwargs))
        return done
