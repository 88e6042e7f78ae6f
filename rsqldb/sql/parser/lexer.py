"""The lexer: it splits a script into tokens and statements."""

import re
from collections.abc import Iterator
from functools import cache

from lark import Lark, Token

from rsqldb.common.errors import SourceLocation, SqlError, SqlText

MAX_SCRIPT_CHARACTERS = 16 * 2**20
MAX_STATEMENT_CHARACTERS = 2**20

STRING = r"'[^']*(?:''[^']*)*'"
QUOTED = r'`[^`]*(?:``[^`]*)*`|"[^"]*(?:""[^"]*)*"'
COMMENT = r"--[^\n]*|\/\*(?!\+)[\s\S]*?\*\/"
_TOKENS = rf"""
start: (WORD | STRING | QUOTED | UNCLOSED | SYMBOL)*
WORD.2: /\w[\w@$]*/
STRING.2: /{STRING}/
QUOTED.2: /{QUOTED}/
COMMENT.2: /{COMMENT}/
UNCLOSED.1: /['"`]|\/\*(?!\+)/
SYMBOL: /\/\*\+|\S/
%ignore COMMENT
%ignore /\s+/
"""


def prepare(text: str, file: str) -> SqlText:
    """A script as an editor may have saved it, with plain line ends."""
    if len(text) > MAX_SCRIPT_CHARACTERS:
        raise SqlError(f"{file} is longer than a script may be, {MAX_SCRIPT_CHARACTERS:,} characters")
    return SqlText.of(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), file)


@cache
def _lexer() -> Lark:
    return Lark(_TOKENS, parser=None, lexer="basic")


def start_of(token: Token) -> int:
    return token.start_pos or 0


def end_of(token: Token) -> int:
    return start_of(token) + len(token)


def unquoted(token: Token) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token.type in ("STRING", "QUOTED") else str(token)


def fingerprint(text: str) -> str:
    """The same for two pieces of SQL that differ only in spacing, comments and the letter case of bare words."""
    return " ".join(token.casefold() if token.type == "WORD" else token for token in _lexer().lex(text))


def split(script: SqlText) -> Iterator[list[Token]]:
    """The tokens of each statement, less its semicolon."""
    statement: list[Token] = []
    opened: list[Token] = []
    for token in _lexer().lex(script.text):
        if token.type == "UNCLOSED":
            what = "comment" if token == "/*" else "quote"
            raise SqlError(f"this {what} is never closed", script.place(start_of(token)))
        if statement and (token == ";" or (not opened and _starts_another(token, statement))):
            _check_closed(opened, script)
            yield statement
            statement = []
        if token == ";":
            continue
        statement.append(token)
        _check_length(end_of(token) - start_of(statement[0]), script.place(start_of(statement[0])))
        if token == "(":
            opened.append(token)
        elif token == ")":
            if not opened:
                raise SqlError("this parenthesis closes nothing", script.place(start_of(token)))
            opened.pop()
    _check_closed(opened, script)
    if statement:
        yield statement


def _starts_another(token: Token, statement: list[Token]) -> bool:
    """The Java RSQLDB needs no semicolon between statements."""
    if token.type != "WORD" or len(token) != len("CREATE"):
        return False
    word, last = token.upper(), statement[-1].upper()
    if word == "SELECT":
        return last == ")" and statement[0].upper() == "CREATE" and not _has_query(statement)
    return word in ("CREATE", "INSERT") and len(statement) > 3 and last not in ("BEGIN", ".", "AS", ",")


def _has_query(statement: list[Token]) -> bool:
    return any(token.upper() in ("SELECT", "VALUES") for token in statement)


def _check_closed(opened: list[Token], script: SqlText) -> None:
    if opened:
        raise SqlError("this parenthesis is never closed", script.place(start_of(opened[-1])))


def _check_length(characters: int, place: SourceLocation) -> None:
    if characters > MAX_STATEMENT_CHARACTERS:
        limit = f"{MAX_STATEMENT_CHARACTERS:,} characters"
        raise SqlError(f"this statement is longer than {limit}; load many rows from a file or a topic", place)
