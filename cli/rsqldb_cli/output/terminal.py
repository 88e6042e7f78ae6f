"""Standard output, standard error, progress and signals."""

import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TextIO

from rsqldb_storage.errors import Error

CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
"""The characters that could control a terminal or reverse its text. Tabs and newlines cannot."""

_PROGRESS_DELAY_S = 1.0
_PROGRESS_INTERVAL_S = 0.2
_BAR_CELLS = 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_NUDGE_INTERVAL_S = 0.1

_screen = threading.RLock()
_pipe = threading.Lock()
_progress_cells = 0


class OutputClosed(Exception):
    """Nobody reads standard output any more."""


def inert(text: str) -> str:
    return re.sub(CONTROLS, lambda control: ascii(control[0])[1:-1], text)


def say(text: str) -> None:
    with _screen:
        _draw("")
        _write_to_stderr(f"{inert(text)}\n")


def write(data: bytes | memoryview) -> None:
    """Writes to standard output. A terminal gets no control characters; a pipe or a file gets every byte."""
    on_screen = sys.stdout.isatty()
    try:
        with _screen if on_screen else _pipe:  # A pipe that is not read must not hold up warnings.
            if on_screen:
                data = inert(bytes(data).decode(errors="replace")).encode()
                _draw("")
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except BrokenPipeError:
        _give_up(sys.stdout)
        raise OutputClosed from None
    except OSError as error:
        _give_up(sys.stdout)
        raise Error(f"cannot write to standard output: {error.strerror}") from None


def route_logs() -> None:
    logging.getLogger("rsqldb").addHandler(_Warnings(logging.WARNING))


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


def stop_on_signals() -> None:
    """SIGINT and SIGTERM raise KeyboardInterrupt once, and kill the second time.

    Call it after importing Polars, whose own handler would break off a job in the middle of a step.
    """

    def interrupt(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)
    wake_on_signals()


def wake_on_signals() -> None:
    """Handlers run on the main thread, which sleeps on if another thread took the signal, as one may after Ctrl-Z.

    An event loop on the main thread, such as a prompt's, sees to this itself, and undoes it when it ends.
    """
    signal.set_wakeup_fd(_start_nudging())


@cache
def _start_nudging() -> int:
    """Gives the descriptor to which the numbers of signals must be written."""
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.signal(signal.SIGURG, lambda *_: None)
    main_thread = threading.get_ident()

    def nudge() -> None:
        while True:
            if os.read(heard, 1)[0] in _STOP_SIGNALS:
                time.sleep(_NUDGE_INTERVAL_S)
                signal.pthread_kill(main_thread, signal.SIGURG)

    threading.Thread(target=nudge, name="rsqldb signals", daemon=True).start()
    return told


@contextmanager
def working(label: str, measure: Callable[[], tuple[int, int | None, str]]) -> Iterator[None]:
    """Shows progress on a terminal, once the work has taken a while. `measure` gives done, total and a few words."""
    if not sys.stderr.isatty():
        yield
        return
    over = threading.Event()

    def draw() -> None:
        elapsed_s = _PROGRESS_DELAY_S
        over.wait(_PROGRESS_DELAY_S)
        while not over.is_set():
            _draw(f"{inert(label)}  {_progress_line(*measure())}  {elapsed_s:.0f} s")
            over.wait(_PROGRESS_INTERVAL_S)
            elapsed_s += _PROGRESS_INTERVAL_S
        _draw("")

    painter = threading.Thread(target=draw, daemon=True)
    painter.start()
    try:
        yield
    finally:
        over.set()
        painter.join()


def _progress_line(done: int, total: int | None, words: str) -> str:
    if not total:
        return words
    share = min(done / total, 1)
    return f"[{'#' * int(share * _BAR_CELLS):{_BAR_CELLS}}] {share:4.0%}  {words}"


def _draw(line: str) -> None:
    global _progress_cells
    with _screen:
        if line or _progress_cells:
            line = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            _write_to_stderr(f"\r{' ' * _progress_cells}\r{line}")
            _progress_cells = len(line)


def _write_to_stderr(text: str) -> None:
    """Jobs and a server's threads must go on when nobody reads their log, or its disk is full."""
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except BrokenPipeError:
        _give_up(sys.stderr)
    except OSError:
        pass


def _give_up(stream: TextIO) -> None:
    """Abandons a broken stream, which Python would otherwise try to flush again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
