"""`rsqldb run`, and the commands that are one statement."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path

from rsqldb.client.http.address import Address, locate
from rsqldb.common.errors import SqlError
from rsqldb.common.listener import SessionListener
from rsqldb.results.stream import ResultStream
from rsqldb.session.database import Database
from rsqldb.session.executor import execute
from rsqldb.session.script import Script
from rsqldb.session.session import Session
from rsqldb_cli.options import OutputFormat, Target
from rsqldb_cli.output import terminal
from rsqldb_cli.output.printing import Printer
from rsqldb_engine.runtime.options import Mode
from rsqldb_engine.runtime.report import JobReport
from rsqldb_storage.errors import Error

INTERRUPTED = 130
_NEWS_INTERVAL_S = 5.0


def run(
    script: Script,
    data: Path | None,
    config: Path | None,
    mode: Mode = "catch-up",
    settings: Mapping[str, str] | None = None,
    format: OutputFormat = OutputFormat.TABLE,
    memory_limit: str | None = None,
) -> int:
    """Gives the exit status."""
    following = mode == "follow"
    script = replace(script, follow="emit" if following else "none")
    if address := locate(data, None):
        if mode == "drain":
            raise Error(f"another process runs the jobs of {data}; `rsqldb jobs stop --drain` closes a job's windows")
        return run_remotely(address, script, settings, format)
    output = _Output(Printer(format, script.changelog))
    script = script.with_statements(script.statements)  # A syntax error must not create the data folder.
    terminal.stop_on_signals()
    with (
        Database(data, config, memory_limit=memory_limit) as database,
        _reachable(database) if following else nullcontext(),
    ):
        session = Session(database, StderrListener(), mode, settings, side_by_side=following)
        try:
            execute(session, script, output.show)
            _follow(session, output)
        except KeyboardInterrupt:
            if not following:
                return INTERRUPTED
        finally:
            session.close()
    output.join()
    return int(output.failed or any(run.fault for run in session.runs))


def _tell_of_job(name: str, change: str) -> None:
    terminal.say(f"job {name} is left to the process that has the data folder open")


def run_remotely(
    address: Address,
    script: Script,
    settings: Mapping[str, str] | None,
    format: OutputFormat,
    *,
    on_job: Callable[[str, str], None] = _tell_of_job,
) -> int:
    from rsqldb.client.http.client import HttpClient

    terminal.stop_on_signals()
    output = _Output(Printer(format, script.changelog))
    with closing(HttpClient(address, StderrListener(), settings)) as line:
        try:
            for job in line.run(script, output.show):
                if not job.once:
                    on_job(job.name, job.change)
            output.join()
        except KeyboardInterrupt:
            return 0 if script.follow == "emit" else INTERRUPTED
    return int(output.failed)


def run_one(sql: str, variables: Mapping[str, str], where: Target, format: OutputFormat) -> int:
    """For a statement made of a command's arguments, whose errors have no place in any script."""
    script = Script(sql, variables=variables, follow="none")
    try:
        if where.url is not None:
            return run_remotely(Address.of(where.url), script, None, format)
        return run(script, where.data, where.config, format=format)
    except SqlError as error:
        raise Error(error.reason) from None


def _reachable(database: Database) -> AbstractContextManager[None]:
    from rsqldb_server.http.unix_socket import reachable

    return reachable(database)


def _follow(session: Session, output: "_Output") -> None:
    """Other commands can start jobs here too. One that they have stopped is waited for, as they may resume it."""
    jobs = session.database.jobs
    if running := [run for run in session.runs if not run.has_ended]:
        terminal.say(f"following {', '.join(run.label for run in running)}; Ctrl-C stops")

    def waits() -> list[Callable[[float], object]]:
        records = (jobs.records.get(run.job.name) for run in running)
        may_resume = any(record and record.state in ("active", "stopped", "paused") for record in records)
        return [*(run.wait for run in jobs.running().values()), *output.waits(), *[time.sleep] * may_resume]

    told_s = time.monotonic()
    while session.mode == "follow" and (pending := waits()):
        pending[0](_NEWS_INTERVAL_S)
        if time.monotonic() - told_s >= _NEWS_INTERVAL_S:
            told_s = time.monotonic()
            session.tell()


class StderrListener(SessionListener):
    def on_notice(self, text: str) -> None:
        terminal.say(text)

    def on_warning(self, text: str) -> None:
        terminal.say(f"warning: {text}")

    def on_progress(self, label: str, report: Callable[[], JobReport]) -> AbstractContextManager[object]:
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

    def show(self, result_stream: ResultStream) -> None:
        if result_stream.endless:
            self._threads.append(threading.Thread(target=self._print_aside, args=[result_stream], daemon=True))
            self._threads[-1].start()
        else:
            self._print(result_stream)

    def waits(self) -> list[Callable[[float], object]]:
        return [thread.join for thread in self._threads if thread.is_alive()]

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _print(self, result_stream: ResultStream) -> None:
        """A closed pipe ends the queries, but not the script's jobs."""
        try:
            if not self._closed:
                self._printer.print(result_stream)
        except terminal.OutputClosed:
            self._closed = True
        finally:
            result_stream.close()

    def _print_aside(self, result_stream: ResultStream) -> None:
        try:
            self._print(result_stream)
        except Error as error:
            self.failed = True
            terminal.say(f"error: {error}")
