"""Tab completion."""

import re
from collections.abc import Iterator, Mapping

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from rsqldb.catalog.describing import quoted_text
from rsqldb_cli.shell import words
from rsqldb_cli.shell.help import COMMANDS, OUTLINES
from rsqldb_cli.shell.names import Names

Offers = Mapping[str, str]
"""Completions, each with a short description."""

_BEFORE_A_TABLE = ("FROM", "JOIN", "INTO", "TABLE", "VIEW", "DESCRIBE")
_MAX_TABLES_GUESSED = 20


class SqlCompleter(Completer):
    def __init__(self, names: Names) -> None:
        self._names = names

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor.lstrip()
        if before.startswith("\\run "):
            path = Document(before.removeprefix("\\run ").lstrip())
            yield from PathCompleter(expanduser=True).get_completions(path, complete_event)
            return
        typed, offers = self._in_command(before) if before.startswith("\\") else self._in_sql(before, document.text)
        for text, meaning in offers.items():
            if text.lstrip("`'").casefold().startswith(typed.casefold()):
                yield Completion(text, -len(typed), display_meta=meaning)

    def _in_command(self, before: str) -> tuple[str, Offers]:
        command, space, typed = before.rpartition(" ")
        if not space:
            return typed, {usage.split()[0]: meaning for usage, meaning in COMMANDS.items()}
        match command.strip():
            case "\\peek":
                return typed, dict.fromkeys(self._names.topics(), "topic")
            case "\\help":
                return typed, dict.fromkeys(OUTLINES, "statement") | {row[0]: row[1] for row in self._names.functions()}
            case "\\format":
                return typed, dict.fromkeys(("table", "jsonl", "csv"), "")
        return typed, {}

    def _in_sql(self, before: str, text: str) -> tuple[str, Offers]:
        last = [*words.TOKEN.finditer(before)][-1:]
        if last and last[0].end() == len(before) and last[0].lastgroup in ("unclosed", "comment"):
            return "", {}
        typed = re.split(r"[^\w.]", before)[-1]
        earlier = words.tokens_of(before.removesuffix(typed))
        previous = earlier[-1][0].upper() if earlier else ""
        if previous == "JOB":
            return typed, {bare_or_quoted(name): status for name, status in self._names.jobs().items()}
        if previous == "TOPIC":
            return typed, {bare_or_quoted(name): "topic" for name in self._names.topics()}
        if previous in _BEFORE_A_TABLE:
            return typed, self._names.tables() | _in_case_of(typed, dict.fromkeys(("TABLE", "TOPIC"), "keyword"))
        tables = self._tables_in(text)
        owner, dot, typed = typed.rpartition(".")
        if dot:
            return typed, self._names.columns(tables[owner.casefold()]) if owner.casefold() in tables else {}
        keywords = _in_case_of(typed, dict.fromkeys(sorted(words.KEYWORDS | words.TYPES), "keyword"))
        if previous in ("", ";", "SHOW", "CREATE", "DROP", "ALTER", "EMIT", "EXPLAIN"):
            return typed, keywords
        guessed = tables.values() or [name for name in self._names.tables() if "." not in name][:_MAX_TABLES_GUESSED]
        columns = {name: type_ for table in guessed for name, type_ in self._names.columns(table).items()}
        functions = {name: signature for name, signature, _ in self._names.functions()}
        return typed, columns | keywords | _in_case_of(typed, functions) | columns

    def _tables_in(self, text: str) -> dict[str, str]:
        """By their names and their aliases."""
        found = {}
        for table in self._names.tables():
            use = rf"(?<![\w.]){re.escape(table)}(?![\w.])(?:\s+FOR\s+SYSTEM_TIME\s+AS\s+OF\s+\S+)?(?:\s+AS\b)?\s*(\w*)"
            for alias in re.findall(use, text, re.IGNORECASE):
                found[table.casefold()] = found[alias.casefold()] = table
        return found


def bare_or_quoted(name: str) -> str:
    """A job's or topic's name, quoted if a statement needs that."""
    return name if name.isidentifier() else quoted_text(name)


def _in_case_of(typed: str, offers: Offers) -> dict[str, str]:
    return {text.lower() if typed.islower() else text.upper(): meaning for text, meaning in offers.items()}
