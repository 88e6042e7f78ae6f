"""Parses the literals of an expression: numbers, text, times and intervals."""

import re

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from rsqldb.sql.parser.call_parser import CallParser

TYPED_LITERAL = "typed_literal"
"""The key in `meta` that marks a cast written as DATE '...' or the like."""

_TYPED_TEXT = ("DATE", "TIME", "TIMESTAMP", "TIMESTAMP_LTZ", "TIMESTAMPTZ")
_INTERVAL_UNIT = re.compile(r"(?i)(YEAR|QUARTER|MONTH|WEEK|DAY|HOUR|MINUTE|(MILLI|MICRO)?SECOND)S?")


class LiteralParser(CallParser):
    def _literal(self) -> exp.Expr | None:
        token, following = self._curr, self._next
        if self._match_set((TokenType.STRING, TokenType.NATIONAL_STRING)):
            return exp.Literal.string(token.text)
        if self._match(TokenType.NUMBER):
            if self._curr.token_type == TokenType.VAR and self._curr.start == token.end + 1:
                self.refuse(f"{token.text}{self._curr.text} is not a number", token)
            return exp.Literal(this=token.text, is_string=False)
        if self._match_pair(TokenType.DOT, TokenType.NUMBER):
            return exp.Literal(this=f"0.{following.text}", is_string=False)
        if self._match(TokenType.NULL):
            return exp.Null()
        if self._match_set((TokenType.TRUE, TokenType.FALSE)):
            return exp.Boolean(this=token.token_type == TokenType.TRUE)
        if token.token_type == TokenType.INTERVAL:
            return self._interval()
        if token.token_type != TokenType.VAR:
            return None
        if following.token_type == TokenType.STRING and following.start == token.end + 1 and self._accept("X"):
            self._advance()
            return exp.HexString(this=following.text)
        if token.text.upper() in _TYPED_TEXT and (following.token_type == TokenType.STRING or self._zone_follows()):
            to = self._type_name()
            literal = exp.Cast(this=self._literal() or self.expected("a quoted time"), to=to)
            literal.meta[TYPED_LITERAL] = True
            return literal
        return None

    def _zone_follows(self) -> bool:
        words = [token.text.upper() for token in self._tokens[self._index + 1 : self._index + 3]]
        return words in (["WITH", "LOCAL"], ["WITH", "TIME"])

    def _interval(self) -> exp.Expr | None:
        """The unit is one word, two joined by TO, or absent where the text has it, as in INTERVAL '5 seconds'."""
        starts = (TokenType.STRING, TokenType.NUMBER, TokenType.L_PAREN)
        after = self._tokens[self._index + 2 : self._index + 4]
        is_signed = self._next.token_type in (TokenType.DASH, TokenType.PLUS) and len(after) == 2
        has_unit = any(_INTERVAL_UNIT.fullmatch(token.text) for token in after[is_signed : is_signed + 1])
        if self._next.token_type not in starts and not (
            has_unit and (is_signed or self._next.token_type == TokenType.VAR)
        ):
            return None
        self._advance()
        amount = self._parse_unary() or self.expected("an expression")
        unit = self._interval_unit()
        if unit and self._accept("TO"):
            unit += f" TO {self._interval_unit() or self.expected('a unit of time')}"
        return exp.Interval(this=amount, unit=unit and exp.Var(this=unit))

    def _interval_unit(self) -> str | None:
        unit = _INTERVAL_UNIT.fullmatch(self._curr.text) if self._curr.token_type == TokenType.VAR else None
        if unit is None:
            return None
        self._advance()
        if self._match_pair(TokenType.L_PAREN, TokenType.NUMBER):
            self.expect(")")
        return unit[1].upper()
