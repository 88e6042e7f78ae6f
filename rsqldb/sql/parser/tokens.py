"""Tokenizes SQL text for sqlglot."""

import re
from typing import ClassVar

import sqlglot.parser
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token, TokenType
from sqlglot.tokens import Tokenizer

from rsqldb.common.errors import SqlError, SqlText
from rsqldb_storage.errors import Error

if not sqlglot.parser.__file__.endswith((".py", ".pyc")):
    raise Error(
        "RSQLDB extends sqlglot's parser, which the compiled package sqlglotc does not allow; "
        "remove it with `pip uninstall sqlglotc` (sqlglot works without it)"
    )

MAX_NESTING = 64

_KEYWORDS = re.split(
    r",\s+",
    """/*+, ==, ::, ||, >=, <=, <>, !=, <=>, =>, ALL, AND, ANTI, ANY, AS, ASC, ASOF, BETWEEN, CASE, CLUSTER BY,
    CONNECT BY, CROSS, CUBE, DESC, DISTINCT, DISTRIBUTE BY, ELSE, END, ESCAPE, EXCEPT, EXISTS, FALSE, FETCH, FILTER,
    FIRST, FOR, FROM, FULL, GROUP BY, GROUPING SETS, HAVING, ILIKE, IN, INNER, INSERT, INTERSECT, INTERVAL, INTO, IS,
    JOIN, LATERAL, LEFT, LIKE, LIMIT, NATURAL, NEXT, NOT, NULL, OFFSET, ON, OR, ORDER BY, ORDINALITY, OUTER, OVER,
    OVERLAPS, PARTITION BY, PERCENT, PIVOT, QUALIFY, RANGE, RECURSIVE, RIGHT, RLIKE, ROLLUP, ROW, ROWS, SELECT, SEMI,
    SIMILAR TO, SOME, SORT BY, TABLE, TABLESAMPLE, THEN, TRUE, UNION, UNNEST, UNPIVOT, USING, VALUES, WHEN, WHERE,
    WINDOW, WITH""",
)
HINT_BODY = r"(?:'[^']*+'|(?!\*/)[^'])*+"
"""A glob in a hint's quotes may hold `*/`, which does not end the hint."""
_HINT = re.compile(rf"""'[^']*+'|`[^`]*+`|"[^"]*+"|--[^\n]*|/\*\+({HINT_BODY})\*/|/\*.*?(?:\*/|\Z)""", re.DOTALL)
_OPENERS = (TokenType.L_PAREN, TokenType.L_BRACKET)
_CLOSERS = (TokenType.R_PAREN, TokenType.R_BRACKET)


class SqlTokenizer(Tokenizer):
    """Knows only the keywords of queries, so that every other word may name a column."""

    KEYWORDS: ClassVar = {word: Tokenizer.KEYWORDS[word] for word in _KEYWORDS}
    IDENTIFIERS: ClassVar = ["`", '"']
    COMMANDS: ClassVar = set()
    NESTED_COMMENTS = False


def tokenize(text: SqlText) -> list[Token]:
    tokenizer = SqlTokenizer()
    try:
        tokens = tokenizer.tokenize(_HINT.sub(_ended_once, text.text) if "/*+" in text.text else text.text)
    except TokenError:
        read = tokenizer.tokens[-1].end + 1 if tokenizer.tokens else 0
        start = len(text.text) - len(text.text[read:].lstrip())
        raise SqlError("this quote or comment is never closed", text.place(start)) from None
    depth = 0
    for token in tokens:
        depth += (token.token_type in _OPENERS) - (token.token_type in _CLOSERS)
        if depth > MAX_NESTING:
            raise too_deep(text, token)
    return _with_names_that_start_with_digits(tokens)


def _ended_once(found: re.Match[str]) -> str:
    return f"/*+{found[1].replace('*/', '  ')}*/" if found[1] else found[0]


def _with_names_that_start_with_digits(tokens: list[Token]) -> list[Token]:
    """The Java RSQLDB takes `AS 2Sum`."""
    joined: list[Token] = []
    for token in tokens:
        before = [earlier.token_type for earlier in joined[-2:]]
        if before == [TokenType.ALIAS, TokenType.NUMBER] and token.token_type == TokenType.VAR:
            number = joined.pop()
            text = number.text + token.text
            token = Token(TokenType.VAR, text, token.line, token.col, number.start, token.end)
        joined.append(token)
    return joined


def too_deep(text: SqlText, token: Token) -> SqlError:
    return SqlError(f"a statement may be nested at most {MAX_NESTING} deep", text.place(token.start))
