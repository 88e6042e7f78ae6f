"""The shell's two loops: at a terminal, and over piped input."""

import signal
import sys
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import patch_stdout

from rsqldb.client.embedded import EmbeddedClient
from rsqldb.client.sql_client import open_client
from rsqldb.common.redaction import hide_secrets
from rsqldb.jobs.controller import JobController
from rsqldb.sql.parser.lexer import MAX_SCRIPT_CHARACTERS
from rsqldb_cli.commands.run import INTERRUPTED
from rsqldb_cli.options import OutputFormat
from rsqldb_cli.output import terminal
from rsqldb_cli.shell import words
from rsqldb_cli.shell.editing import open_prompt
from rsqldb_cli.shell.interpreter import Interpreter, ShellListener
from rsqldb_server.http.unix_socket import reachable
from rsqldb_storage.errors import Error


def run_shell(data: Path | None, url: str | None, config: Path | None, format: OutputFormat) -> int:
    """Gives the exit status."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Polars' own would break off a job's step.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(INTERRUPTED))
    terminal.wake_on_signals()
    interactive = sys.stdin.isatty()
    settings = {"table.dml-sync": "false"} if interactive else None  # Piped statements count on one another's work.
    with ExitStack() as opened:
        line = opened.enter_context(closing(open_client(data, url, ShellListener(), config=config, settings=settings)))
        if isinstance(line, EmbeddedClient):
            opened.enter_context(reachable(line.session.database))
        interpreter = Interpreter(line, format, interactive=interactive)
        embedded = isinstance(line, EmbeddedClient)
        try:
            with suppress(EOFError):
                if interactive:
                    terminal.say(
                        f"RSQLDB {version('rsqldb')}, {_partitioning(data, url, embedded)}. \\help tells more."
                    )
                    _converse(interpreter)
                else:
                    _read_pipe(interpreter)
            if isinstance(line, EmbeddedClient):
                _finish_jobs_that_end(line.session.database.jobs)
        except KeyboardInterrupt:
            if isinstance(line, EmbeddedClient):
                line.session.database.jobs.close()
            return INTERRUPTED
        if embedded and data:
            _tell_of_stopping_jobs(interpreter)
    return 0


def _partitioning(data: Path | None, url: str | None, embedded: bool) -> str:
    if url:
        return f"connected to {hide_secrets(url)}"
    if data:
        return f"in the data folder {data}" if embedded else f"connected to the process that has {data} open"
    return "in memory: nothing is stored without --data DIR"


def _converse(interpreter: Interpreter) -> None:
    with create_app_session(output=create_output(always_prefer_tty=True)):
        prompt = open_prompt(interpreter.names)
        while True:
            draft, interpreter.draft, text = interpreter.draft, "", ""
            try:
                interpreter.tell_news()
                text = _ask(prompt, draft)
                interpreter.take(text, "<input>")
            except KeyboardInterrupt:
                if text:
                    terminal.say("\ninterrupted")
            except Error as error:
                terminal.say(f"error: {error}")
            except OSError as error:
                if not error.filename:
                    raise
                terminal.say(f"error: {error.filename}: {error.strerror}")


def _ask(prompt: PromptSession[str], draft: str) -> str:
    try:
        with patch_stdout():  # What jobs say appears above the prompt.
            return prompt.prompt(default=draft)
    finally:
        terminal.wake_on_signals()


def _read_pipe(interpreter: Interpreter) -> None:
    """Each statement runs as soon as it is whole, and the first error ends the shell."""
    lines: list[str] = []
    number = characters = 0

    def take() -> None:
        text = "\n" * (number - len(lines)) + "".join(lines)  # So that an error names its line of the whole input.
        lines.clear()
        interpreter.take(text, "<stdin>")

    while data := sys.stdin.buffer.readline(MAX_SCRIPT_CHARACTERS + 1):
        try:
            line = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise Error(f"<stdin>:{number + 1}: the script is not UTF-8; save it in that encoding") from None
        number, characters = number + 1, len(line) + (characters if lines else 0)
        lines.append(line)
        if characters > MAX_SCRIPT_CHARACTERS or (
            (len(lines) == 1 or ";" in line) and words.is_complete("".join(lines))
        ):
            take()
    take()


def _finish_jobs_that_end(jobs: JobController) -> None:
    for name, run in jobs.running().items():
        if (record := jobs.records.get(name)) and record.bounded and not record.rate_limited:
            terminal.say(f"waiting for {run.label} to finish; Ctrl-C stops it")
            run.wait()


def _tell_of_stopping_jobs(interpreter: Interpreter) -> None:
    interpreter.names.forget()
    if jobs := [name for name, status in interpreter.names.jobs().items() if status == "running"]:
        terminal.say(f"jobs stop with the shell, and continue with RESUME JOB or `rsqldb serve`: {', '.join(jobs)}")
