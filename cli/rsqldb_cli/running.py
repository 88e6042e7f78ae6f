"""`rsqldb run`, and the commands that are one statement."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from rsqldb.audience import Audience
from rsqldb.database import Database
from rsqldb.errors import SqlError, SqlText
from rsqldb.execution import script
from rsqldb.execution.rehearsal import Request
from rsqldb.execution.session import Session
from rsqldb.results.feed import Feed
from rsqldb.syntax.lexer import MAX_SCRIPT_CHARACTERS
from rsqldb.syntax.script import parse_script
from rsqldb.syntax.statements import Body, Statement
from rsqldb_cli import stores, terminal
from rsqldb_cli.arguments import OutputFormat
from rsqldb_cli.printing import Printer
from rsqldb_engine.runtime.options import Mode as Mode
from rsqldb_engine.runtime.report import JobReport
from rsqldb_storage.errors import Error

INTERRUPTED = 130
_NEWS_INTERVAL_S = 5.0
_MAX_CHARACTER_BYTES = 4


def read_script(path: Path, variables: Mapping[str, str]) -> list[Statement]:
    name = "<stdin>" if str(path) == "-" else str(path)
    with stores.open_input(path) as file:
        data = file.read(MAX_SCRIPT_CHARACTERS * _MAX_CHARACTER_BYTES + 1)
    try:
        return parse_script(data.decode(), name, variables)
    except UnicodeDecodeError as fault:
        line = data.count(b"\n", 0, fault.start) + 1
        raise Error(f"{name}:{line}: the script is not UTF-8; save it in that encoding") from None


def run(
    statements: Sequence[Statement],
    data: Path | None,
    config: Path | None,
    mode: Mode = "catch-up",
    settings: Mapping[str, str] | None = None,
    format: OutputFormat = OutputFormat.TABLE,
    changelog: bool = False,
) -> int:
    """Gives the exit status."""
    terminal.stop_on_signals()
    following = mode == "follow"
    output = _Output(Printer(format, changelog))
    with Database(data, config) as database:
        session = Session(database, _StandardError(), mode, settings, side_by_side=following)
        try:
            script.execute(session, Request(statements, output.show, lambda select: following and select.emit_changes))
            _follow(session, output)
        except KeyboardInterrupt:
            if not following:
                return INTERRUPTED
        finally:
            session.close()
    output.join()
    return int(output.failed or any(run.fault for run in session.runs))


def run_one(body: Body, data: Path, config: Path | None, format: OutputFormat = OutputFormat.TABLE) -> int:
    """For a statement made of a command's arguments, whose faults have no place in any script."""
    try:
        return run([Statement(SqlText.of(""), body)], data, config, format=format)
    except SqlError as fault:
        raise Error(fault.reason) from None


def _follow(session: Session, output: "_Output") -> None:
    if running := [run for run in session.runs if not run.wait(0)]:
        terminal.say(f"following {', '.join(run.label for run in running)}; Ctrl-C stops")
    told_s = time.monotonic()
    while waits := [*(run.wait for run in running if not run.wait(0)), *output.waits()]:
        waits[0](_NEWS_INTERVAL_S)
        if time.monotonic() - told_s >= _NEWS_INTERVAL_S:
            told_s = time.monotonic()
            session.tell()


class _StandardError(Audience):
    def note(self, text: str) -> None:
        terminal.say(text)

    def warn(self, text: str) -> None:
        terminal.say(f"warning: {text}")

    def watching(self, label: str, report: Callable[[], JobReport]) -> AbstractContextManager[object]:
        return terminal.working(label, lambda: _progress(report()))


def _progress(report: JobReport) -> tuple[int, int | None, str]:
    """Sources count in their own units, so the largest of them stands for the job."""
    words = f"{sum(source.messages for source in report.sources):,} read, {report.rows_written:,} written"
    done, total = max(((s.done, s.done + s.backlog) for s in report.sources), key=lambda at: at[1], default=(0, 0))
    return done, total, words


class _Output:
    """Prints results. Those that never end get a thread each, so that the script goes on."""

    def __init__(self, printer: Printer) -> None:
        self.failed = False
        self._printer = printer
        self._threads: list[threading.Thread] = []
        self._closed = False

    def show(self, feed: Feed) -> None:
        if feed.endless:
            self._threads.append(threading.Thread(target=self._print_aside, args=[feed], daemon=True))
            self._threads[-1].start()
        else:
            self._print(feed)

    def waits(self) -> list[Callable[[float], object]]:
        return [thread.join for thread in self._threads if thread.is_alive()]

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _print(self, feed: Feed) -> None:
        """A closed pipe ends the queries, but not the script's jobs."""
        try:
            if not self._closed:
                self._printer.print(feed)
        except terminal.OutputClosed:
            self._closed = True
        finally:
            feed.close()

    def _print_aside(self, feed: Feed) -> None:
        try:
            self._print(feed)
        except Error as fault:
            self.failed = True
            terminal.say(f"error: {fault}")
