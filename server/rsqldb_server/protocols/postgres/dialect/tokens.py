"""Splits PostgreSQL's SQL into statements of tokens, in which brackets nest."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, cast

from rsqldb.sql.parser.lexer import MAX_SCRIPT_CHARACTERS, MAX_STATEMENT_CHARACTERS
from rsqldb.sql.parser.tokens import MAX_NESTING
from rsqldb_server.protocols.postgres.errors import SYNTAX_ERROR, PostgresError

Kind = Literal["word", "name", "string", "number", "parameter", "symbol", "group", "sql"]

_SPACE = re.compile(r"(?:\s++|--[^\n\r]*+|/\*\+(?:'[^']*+'|(?!\*/)[^'])*+\*/)*+")
_TOKEN = re.compile(
    r"""(?P<escaped>[eE]'(?:[^'\\]++|\\.|'')*+')|(?P<sql>[xX]'[^']*+')|(?P<string>'(?:[^']++|'')*+')
    |(?P<dollars>(?P<tag>\$(?:[^\W\d]\w*+)?\$).*?(?P=tag))|(?P<name>"(?:[^"]++|"")*+"|`(?:[^`]++|``)*+`)
    |(?P<parameter>\$[0-9]{1,5}\b)|(?P<number>(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)
    |(?P<word>\w[\w$@]*+)|(?P<symbol>::|!?~~?\*?|->>?|\#>>?|@>|<@|&&|<=>|[<>!=]=|<>|=>|\|\||[^'"`$])""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_ESCAPE = re.compile(r"(?s)\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)")
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
CLOSERS = {"(": ")", "[": "]"}


@dataclass(frozen=True, slots=True)
class Token:
    """A token, or a `group` of them in brackets. One of kind `sql` is a piece of our own SQL."""

    kind: Kind
    text: str
    """For a string or a quoted name, what it stands for. For a group, its opening bracket."""
    start: int = -1
    """Its offset in the client's text, or -1 if the translation has added it."""
    space: str = " "
    """What stands before it."""
    items: tuple["Token", ...] = ()
    key: str = field(init=False)
    """A bare word in lower case, a symbol, or a group's bracket. Empty for anything else."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", self.text.lower() if self.kind in ("word", "symbol", "group") else "")

    @property
    def is_name(self) -> bool:
        return self.kind in ("word", "name")


Tokens = Sequence[Token]
NOTHING = Token("sql", "")


def at(tokens: Tokens, index: int) -> Token:
    """`NOTHING` outside the list."""
    return tokens[index] if 0 <= index < len(tokens) else NOTHING


def keys(tokens: Tokens, start: int, count: int) -> str:
    return " ".join(token.key for token in tokens[start : start + count])


def split(tokens: Tokens, *separators: str) -> list[list[Token]]:
    parts: list[list[Token]] = [[]]
    for token in tokens:
        parts.append([]) if token.key in separators else parts[-1].append(token)
    return parts if tokens else []


def walk(tokens: Tokens) -> Iterator[Token]:
    for token in tokens:
        yield token
        if token.items:
            yield from walk(token.items)


def unescaped(text: str) -> str:
    """Resolves backslash escapes. Those in octal and hexadecimal are bytes of UTF-8."""

    def character(found: re.Match[str]) -> str:
        code = found[1]
        if code[0] in "uU" and len(code) > 1:
            return chr(int(code[1:], 16))
        if code[0] in "01234567" or len(code) > 1:
            byte = (int(code[1:], 16) if code[0] == "x" else int(code, 8)) & 0xFF
            return chr(byte if byte < 0x80 else 0xDC00 + byte)
        return _CONTROLS.get(code, code)

    try:
        return _ESCAPE.sub(character, text).encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise PostgresError("22021", "the escapes in this text are not valid UTF-8") from None


def statements(text: str) -> list[list[Token]]:
    """A statement set is one statement, with its semicolons."""
    if len(text) > MAX_SCRIPT_CHARACTERS:
        raise PostgresError("54000", f"a script has at most {MAX_SCRIPT_CHARACTERS:,} characters")
    found: list[list[Token]] = []
    is_in_set = False
    for tokens in filter(None, split(tokenize(text), ";")):
        if is_in_set:
            found[-1] += [Token("symbol", ";"), *tokens]
        else:
            found.append(tokens)
        is_in_set = keys(tokens, 0, 2) != "end" and (is_in_set or keys(tokens, 1, 2) == "statement set")
    return found


def tokenize(text: str) -> list[Token]:
    levels: list[list[Token]] = [[]]
    offset = statement_start = 0
    while (start := _after_space(text, offset)) < len(text):
        if not (found := _TOKEN.match(text, start)):
            raise PostgresError(SYNTAX_ERROR, "this quote is never closed", start)
        between = text[offset:start]
        token, offset = _token(found, between if "/*+" in between or not between.strip() else " "), found.end()
        statement_start = offset if token.key == ";" else statement_start
        if offset - statement_start > MAX_STATEMENT_CHARACTERS:
            raise PostgresError("54000", f"a statement has at most {MAX_STATEMENT_CHARACTERS:,} characters; use COPY")
        if token.key in CLOSERS:
            if len(levels) > MAX_NESTING:
                raise PostgresError("54001", f"a statement may be nested at most {MAX_NESTING} deep", start)
            levels.append([token])
        elif token.key in (")", "]"):
            opener, *items = levels.pop() if len(levels) > 1 else [NOTHING]
            if CLOSERS.get(opener.key) != token.key:
                raise PostgresError(SYNTAX_ERROR, "this bracket closes nothing", start)
            levels[-1].append(replace(opener, kind="group", items=tuple(items)))
        else:
            levels[-1].append(token)
    if len(levels) > 1:
        raise PostgresError(SYNTAX_ERROR, "this bracket is never closed", levels[-1][0].start)
    if "/*+" in text[offset:]:
        levels[0].append(Token("sql", "", offset, text[offset:]))
    return levels[0]


def _after_space(text: str, offset: int) -> int:
    """Comments nest."""
    while text.startswith("/*", offset := cast(re.Match[str], _SPACE.match(text, offset)).end()):
        depth = 0
        for mark in _COMMENT_MARK.finditer(text, offset):
            if not (depth := depth + (1 if mark[0] == "/*" else -1)):
                offset = mark.end()
                break
        else:
            raise PostgresError(SYNTAX_ERROR, "this comment is never closed", offset)
    return offset


def _token(found: re.Match[str], space: str) -> Token:
    kind, text = str(found.lastgroup), found[0]
    if kind == "escaped":
        kind, text = "string", unescaped(re.sub(r"(?s)(\\.)|''", lambda part: part[1] or "'", text[2:-1]))
    elif kind == "dollars":
        kind, text = "string", text[len(found["tag"]) : -len(found["tag"])]
    elif kind in ("string", "name"):
        text = text[1:-1].replace(text[0] * 2, text[0])
    return Token(cast(Kind, kind), text, found.start(), space)
