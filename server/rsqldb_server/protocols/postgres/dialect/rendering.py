"""Builds tokens from templates, and writes tokens as our SQL."""

from bisect import bisect_right
from dataclasses import replace
from functools import lru_cache

from rsqldb.sql.parser.values import literal_of
from rsqldb_server.protocols.postgres.dialect.tokens import CLOSERS, Token, Tokens, tokenize


class Rendered:
    """Our SQL for a statement, and where in the client's text each piece of it came from."""

    def __init__(self, tokens: Tokens) -> None:
        self._parts: list[str] = []
        self._length = 0
        self._offsets: list[int] = []
        self._sources: list[int] = []
        self._add(tokens)
        self.text = "".join(self._parts)

    def source_offset(self, offset: int) -> int | None:
        index = bisect_right(self._offsets, offset) - 1
        return self._sources[index] if index >= 0 else None

    def _add(self, tokens: Tokens) -> None:
        for token in tokens:
            text = literal_of(token.text) if token.kind == "string" else token.text
            text = f"`{text.replace('`', '``')}`" if token.kind == "name" else text
            last = self._parts[-1][-1:] if self._parts else ""
            would_join = (last + text[:1]).isalnum() or last + text[:1] in ("--", "/*", "''", "``")
            self._write((token.space or " " * would_join) if self._parts else "")
            if token.start >= 0:
                self._offsets.append(self._length)
                self._sources.append(token.start)
            self._write(text)
            if token.kind == "group":
                self._add(token.items)
                self._write(CLOSERS[token.text])

    def _write(self, text: str) -> None:
        if text:
            self._parts.append(text)
            self._length += len(text)


def template(text: str, *arguments: Tokens) -> list[Token]:
    """The tokens of some SQL, with the arguments in place of `$1`, `$2` and so on."""
    return _filled(_tokens_of(text), arguments)


def string(text: str) -> list[Token]:
    return [Token("string", text)]


def sql(text: str) -> list[Token]:
    return [Token("sql", text)]


def joined(parts: list[list[Token]], separator: str = ",") -> list[Token]:
    return [token for part in parts for token in (Token("symbol", separator), *part)][1:]


@lru_cache(1024)
def _tokens_of(text: str) -> Tokens:
    return tokenize(f" {text}")


def _filled(tokens: Tokens, arguments: tuple[Tokens, ...]) -> list[Token]:
    filled: list[Token] = []
    for token in tokens:
        if token.kind == "parameter":
            filled += arguments[int(token.text[1:]) - 1]
        else:
            filled.append(replace(token, start=-1, items=tuple(_filled(token.items, arguments))))
    return filled
