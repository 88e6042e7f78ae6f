"""Closing what a program has let go of without closing it."""

import threading
import weakref
from collections.abc import Callable


def close_when_dropped(owner: object, close: Callable[[], None]) -> "weakref.finalize[[], object]":
    """Or at exit. The garbage collector may run on any thread, also on one that `close` would wait for."""
    opener = threading.current_thread()

    def close_safely() -> None:
        if threading.current_thread() in (opener, threading.main_thread()):
            close()
        else:
            threading.Thread(target=close, name="rsqldb closing", daemon=False).start()

    return weakref.finalize(owner, close_safely)
