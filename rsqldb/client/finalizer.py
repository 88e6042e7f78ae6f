"""Closes an object that a program has dropped without closing it."""

import threading
import weakref
from collections.abc import Callable


def close_when_dropped(owner: object, close: Callable[[], None]) -> "weakref.finalize[[], object]":
    """Closes it when it is collected, or at exit.

    The collector may run on any thread, also one that `close` would wait for.
    """
    opener = threading.current_thread()

    def close_safely() -> None:
        if threading.current_thread() in (opener, threading.main_thread()):
            close()
        else:
            threading.Thread(target=close, name="rsqldb closing", daemon=False).start()

    return weakref.finalize(owner, close_safely)
