"""The prompt: its keys, colours and history."""

import re
from collections.abc import Callable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.formatted_text.utils import split_lines
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import Lexer
from prompt_toolkit.styles import Style

from rsqldb.common.redaction import hide_secrets
from rsqldb_cli.shell import words
from rsqldb_cli.shell.completion import SqlCompleter
from rsqldb_cli.shell.names import Names

_STYLE = {
    "prompt": "bold",
    "keyword": "bold ansiblue",
    "type": "ansicyan",
    "string": "ansigreen",
    "unclosed": "ansigreen",
    "number": "ansimagenta",
    "comment": "italic ansibrightblack",
}


def open_prompt(names: Names) -> PromptSession[str]:
    return PromptSession(
        "rsqldb> ",
        multiline=True,
        prompt_continuation="   ...> ",
        lexer=_Highlighter(),
        style=Style.from_dict(_STYLE),
        completer=SqlCompleter(names),
        complete_while_typing=False,
        history=_history(),
        key_bindings=_keys(),
        enable_suspend=True,
    )


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def run_or_break_line(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
        elif words.is_complete(buffer.text):
            buffer.validate_and_handle()
        else:
            buffer.newline(copy_margin=False)

    return keys


class _Highlighter(Lexer):
    def lex_document(self, document: Document) -> Callable[[int], StyleAndTextTuples]:
        pieces: StyleAndTextTuples = []
        text, end = document.text, 0
        for token in words.TOKEN.finditer(text):
            pieces += [("", text[end : token.start()]), (f"class:{_kind(token)}", token[0])]
            end = token.end()
        return list(split_lines([*pieces, ("", text[end:])])).__getitem__


def _kind(token: re.Match[str]) -> str | None:
    word = token[0].upper()
    return "keyword" if word in words.KEYWORDS else "type" if word in words.TYPES else token.lastgroup


class _DiscreetHistory(FileHistory):
    """A history file in which secrets are hidden."""

    def store_string(self, string: str) -> None:
        super().store_string(hide_secrets(string))


def _history() -> History:
    try:
        path = Path.home() / ".rsqldb_history"
        path.touch(0o600)
    except (OSError, RuntimeError):  # A service account may have no home.
        return InMemoryHistory()
    return _DiscreetHistory(path)
