"""Executes one input of the shell: SQL, or a backslash command."""

import os
import re
import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rsqldb.client.embedded import EmbeddedClient
from rsqldb.client.sql_client import SqlClient
from rsqldb.common.errors import near_miss
from rsqldb.results.stream import NOT_IN_ORDER, ResultStream
from rsqldb.session.script import PlannedJob, Script
from rsqldb_cli import stores
from rsqldb_cli.commands import run
from rsqldb_cli.options import OutputFormat
from rsqldb_cli.output import terminal
from rsqldb_cli.output.printing import Printer
from rsqldb_cli.shell import help, live, peek, words
from rsqldb_cli.shell.completion import bare_or_quoted
from rsqldb_cli.shell.names import Names
from rsqldb_storage.errors import Error

_PEEKED_CHARACTERS = 300


class ShellListener(run.StderrListener):
    def on_warning(self, text: str) -> None:
        if text != NOT_IN_ORDER:  # A live table is sorted, so the interpreter says this where it holds.
            super().on_warning(text)


class Interpreter:
    """Executes the shell's inputs on one connection."""

    def __init__(self, client: SqlClient, format: OutputFormat, *, interactive: bool) -> None:
        self.names = Names(client)
        self.draft = ""
        """What the next prompt starts with."""
        self._line = client
        self._format = format
        self._changelog = False
        self._interactive = interactive

    def tell_news(self) -> None:
        """Prints pending notices, such as jobs' rejects. A server sends them with the next script."""
        if isinstance(self._line, EmbeddedClient):
            self._line.session.tell()

    def take(self, text: str, file: str) -> None:
        """Executes one input. Raises EOFError when it is told to quit."""
        self.names.forget()
        if (command := words.as_command(text)) is not None:
            self._obey(command)
        elif words.tokens_of(text):
            self._run(Script(text, file, changelog=self._changelog, repeatable=False))

    def _obey(self, command: str) -> None:
        try:
            name, *arguments = shlex.split(command) or ["help"]
        except ValueError as error:
            raise Error(f"\\{command}: {str(error).lower()}") from None
        match name.lower(), arguments:
            case (("quit" | "q" | "exit"), _):
                raise EOFError
            case (("help" | "h" | "?"), _):
                terminal.write(help.explain(" ".join(arguments).strip(), self.names).encode())
            case "peek", [source]:
                self._peek(source)
            case "run", [file, *pairs] if all("=" in pair for pair in pairs):
                script = stores.read_script(Path(os.path.expanduser(file)), dict(p.split("=", 1) for p in pairs))  # noqa: PTH111
                self._run(replace(script, follow="emit", changelog=self._changelog))
            case "format", [("table" | "jsonl" | "csv") as format]:
                self._format = OutputFormat(format)
            case "changelog", [("on" | "off") as choice]:
                self._changelog = choice == "on"
            case _:
                usages = {usage.split()[0]: usage for usage in help.COMMANDS}
                if usage := usages.get(name := f"\\{name}"):
                    raise Error(f"it is used as {usage}")
                advice = near_miss(name, usages) or "; \\help lists them"
                raise Error(f"there is no command {name}{advice}")

    def _run(self, script: Script) -> None:
        printer, results = Printer(self._format, self._changelog), list[ResultStream]()
        with ExitStack() as queries:

            def show(result_stream: ResultStream) -> None:
                queries.callback(result_stream.close)
                results.append(result_stream)
                if not result_stream.endless:
                    printer.print(result_stream)

            jobs = [job for job in self._line.run(script, show) if not job.once]
            for job in jobs:
                self._announce(job)
            if self._interactive and not (jobs or results):
                terminal.say("OK")
            on_screen = self._interactive and sys.stdout.isatty() and self._format == OutputFormat.TABLE
            for result_stream in (each for each in results if each.endless):
                if on_screen and not self._changelog:
                    live.watch(result_stream)
                    continue
                if result_stream.shape.order:
                    terminal.say(f"warning: {NOT_IN_ORDER}")
                printer.print(result_stream)

    def _announce(self, job: PlannedJob) -> None:
        if (status := self.names.jobs().get(job.name)) == "running":
            advice = f"; see EXPLAIN JOB {bare_or_quoted(job.name)}" * self._interactive
            terminal.say(f"job {job.name} is running in the background{advice}")
        elif status:
            terminal.say(f"job {job.name}: {status}")

    def _peek(self, source: str) -> None:
        """The messages are comments, so that all of the output is SQL."""
        messages, statement = peek.peek(self._line, source)
        for message in messages:
            text = re.sub(r"\s", " ", message)
            cut = text[:_PEEKED_CHARACTERS] + "..." * (len(text) > _PEEKED_CHARACTERS)
            terminal.write(f"-- {terminal.inert(cut)}\n".encode())
        if self._interactive:
            terminal.say("This table fits them. Edit it if you like; Enter creates it, and Ctrl-C drops it.")
            self.draft = statement
        else:
            terminal.write(f"{statement}\n".encode())
