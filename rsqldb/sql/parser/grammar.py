"""Feeds a statement's tokens to the parser of grammar.lark, each as whatever the parser can take at that point."""

from collections.abc import Collection
from functools import cache
from importlib.resources import files

from lark import Lark, Token, Tree, UnexpectedToken

from rsqldb.common.errors import SqlError, SqlText, near_miss
from rsqldb.sql.parser.lexer import end_of, start_of, unquoted
from rsqldb.sql.parser.unsupported import naming_unsupported

_END = "$END"
_PIECES = {
    "NAME": "a name",
    "PATH": "a name",
    "KEY": "a name",
    "VALUE": "a value",
    "STRING": "text in single quotes",
    "TYPE": "a type",
    "EXPRESSION": "an expression",
    "QUERY": "a query",
    _END: "the end of the statement",
}
_QUERY_STARTS = ("SELECT", "WITH", "VALUES")
_AFTER_A_TYPE = frozenset(
    [
        "NOT",
        "NULL",
        "PRIMARY",
        "CONSTRAINT",
        "METADATA",
        "COMMENT",
        "FIRST",
        "AFTER",
        "DEFAULT",
        "UNIQUE",
        "CHECK",
        "REFERENCES",
    ]
)
_UNSUPPORTED = (
    *("MERGE", "UPSERT", "CALL", "GRANT", "REVOKE", "ANALYZE", "LOAD", "UNLOAD"),
    *("COMMIT", "ROLLBACK", "ADD JAR", "COMPILE PLAN", "EXECUTE PLAN", "INSERT OVERWRITE", "ALTER VIEW"),
    *("CATALOG", "CATALOGS", "DATABASE", "DATABASES", "SCHEMA", "ALTER FUNCTION", "USING JAR", "MODULES", "JARS"),
    *("INDEX", "MODEL", "STREAM", "MATERIALIZED TABLE", "PARTITIONS"),
    *("PARTITION", "DEFAULT", "UNIQUE", "CHECK", "REFERENCES", "ENFORCED"),
    *("WITH SAVEPOINT", "ESTIMATED_COST", "CHANGELOG_MODE", "JSON_EXECUTION_PLAN", "PLAN_ADVICE"),
)
_UNSUPPORTED_ELEMENTS = (
    "FOREIGN KEY",
    "UNIQUE (",
    "CHECK (",
    "PERIOD FOR",
    "PARTITION (",
    "DISTRIBUTION BY",
    "DISTRIBUTION INTO",
)


@cache
def _parser() -> Lark:
    return Lark(files(__package__).joinpath("grammar.lark").read_text("utf-8"), parser="lalr", lexer="basic")


@cache
def _phrases() -> dict[str, tuple[str, ...]]:
    return {terminal.name: tuple(terminal.pattern.value.split()) for terminal in _parser().terminals}


def parse(tokens: list[Token], script: SqlText) -> Tree[Token]:
    start = start_of(tokens[0])
    with naming_unsupported(SqlText(script.text[start : end_of(tokens[-1])], script.place(start))):
        return _parse(tokens, script)


def _parse(tokens: list[Token], script: SqlText) -> Tree[Token]:
    parser = _parser().parse_interactive("")
    reader = _Reader(tokens, script)
    while True:
        choices = parser.choices()  # type: ignore[no-untyped-call]
        if len(choices.keys() & _PIECES.keys() - {_END}) > 1:  # LALR merges states, so choices may be too many.
            choices = parser.accepts()  # type: ignore[no-untyped-call]
        expected = [name for name in choices if name in _PIECES or name in _phrases()]
        at = reader.at
        token = reader.take(expected)
        try:
            tree: Tree[Token] = parser.feed_token(token)
        except UnexpectedToken as refusal:
            reader.at = at
            raise reader.fault(refusal.expected) from None
        if token.type == _END:
            return tree


class _Reader:
    def __init__(self, tokens: list[Token], script: SqlText) -> None:
        self.tokens = tokens
        self.script = script
        self.words = [token.upper() for token in tokens]
        self.at = 0

    def take(self, expected: Collection[str]) -> Token:
        if self.at == len(self.tokens):
            return Token(_END, "")
        start = start_of(self.tokens[self.at])
        if "QUERY" in expected and (length := self._query()):
            return Token("QUERY", self._cut(length), start)
        if phrases := [name for name in expected if name in _phrases() and self._reads(_phrases()[name])]:
            longest = max(phrases, key=lambda name: len(_phrases()[name]))
            self.at += len(_phrases()[longest])
            return Token(longest, " ".join(_phrases()[longest]), start)
        if not any(self._reads(element.split()) for element in _UNSUPPORTED_ELEMENTS):
            for kind in expected:
                if kind in _PIECES and (text := self._piece(kind)) is not None:
                    return Token(kind, text, start)
        raise self.fault(expected)

    def fault(self, expected: Collection[str]) -> SqlError:
        """Point at the first word that fits none of the phrases that could stand here."""
        phrases = [_phrases()[name] for name in expected if name in _phrases()]
        matched = max(map(self._matched, phrases), default=0)
        at = self.at + matched
        place = self.script.place(start_of(self.tokens[at]) if at < len(self.tokens) else end_of(self.tokens[-1]))
        for skipped in sorted({0, matched}):
            for refused in (*_UNSUPPORTED, *_UNSUPPORTED_ELEMENTS):
                if self._reads(refused.split(), skipped):
                    lead = self.words[: self.at + skipped] if self.at + skipped <= 2 else []
                    return SqlError(f"{' '.join([*lead, refused]).removesuffix(' (')} is not supported", place)
        words = {phrase[matched] for phrase in phrases if self._matched(phrase) == matched < len(phrase)} - {"/*+"}
        pieces = set() if matched else {_PIECES[name] for name in expected if name in _PIECES}
        *others, last = [*sorted(word if word.isalpha() else f'"{word}"' for word in words), *sorted(pieces)]
        wanted = f"{', '.join(others)} or {last}" if others else last
        if at == len(self.tokens):
            return SqlError(f"the statement ends where {wanted} should follow", place)
        found = self.tokens[at][:40]
        advice = near_miss(found, [*words, *(_QUERY_STARTS if "a query" in pieces else ())])
        return SqlError(f"unexpected {found}{advice or f'; expected {wanted}'}", place)

    def _matched(self, phrase: Collection[str], skipped: int = 0) -> int:
        ahead = self.words[self.at + skipped : self.at + skipped + len(phrase)]
        return next((n for n, (a, b) in enumerate(zip(phrase, ahead, strict=False)) if a != b), len(ahead))

    def _reads(self, phrase: Collection[str], skipped: int = 0) -> bool:
        return self._matched(phrase, skipped) == len(phrase)

    def _cut(self, length: int) -> str:
        first, last = self.tokens[self.at], self.tokens[self.at + length - 1]
        self.at += length
        return self.script.text[start_of(first) : end_of(last)]

    def _piece(self, kind: str) -> str | None:
        token = self.tokens[self.at]
        if kind in ("TYPE", "EXPRESSION"):
            length = self._balanced(is_type=kind == "TYPE")
            return self._cut(length) if length else None
        if kind in ("QUERY", _END) or (kind == "STRING" and token.type != "STRING"):
            return None
        if kind in ("KEY", "VALUE") and token.type in ("WORD", "SYMBOL"):
            length = self._unspaced()
            return self._cut(length) if length else None
        if token.type == "SYMBOL":
            return None
        self.at += 1
        if kind == "PATH" and self._reads(["."]) and self.at + 1 < len(self.tokens):
            self.at += 1
            return f"{unquoted(token)}.{self._piece(kind) or ''}"
        return unquoted(token)

    def _query(self) -> int:
        if next((word for word in self.words[self.at :] if word != "("), "") not in _QUERY_STARTS:
            return 0
        emits = self.words[-2:-1] == ["EMIT"] and self.words[-1] in ("CHANGES", "FINAL")
        return len(self.tokens) - self.at - 2 * emits

    def _unspaced(self) -> int:
        """A bare key or value such as batch.max-rows."""
        end = self.at
        while end < len(self.tokens) and self.words[end] not in ("=", ",", "(", ")"):
            if end > self.at and end_of(self.tokens[end - 1]) != start_of(self.tokens[end]):
                break
            end += 1
        return end - self.at

    def _balanced(self, is_type: bool) -> int:
        opening, closing = ("(<", ")>") if is_type else ("([", ")]")
        depth = 0
        for end in range(self.at, len(self.tokens)):
            word = self.words[end]
            comment = word == "COMMENT" and end + 1 < len(self.tokens) and self.tokens[end + 1].type == "STRING"
            if not depth and (word in (",", ")", "WHERE") or comment or (is_type and word in _AFTER_A_TYPE)):
                return end - self.at
            depth += (word in opening) - (word in closing)
        return len(self.tokens) - self.at
