"""Parses scalar expressions into sqlglot trees in which every node has its location."""

import re
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar

from sqlglot import exp
from sqlglot.tokenizer_core import Token, TokenType

from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.sql.parser.literal_parser import LiteralParser
from rsqldb.sql.parser.tokens import MAX_NESTING, tokenize, too_deep
from rsqldb.sql.parser.unsupported import naming_unsupported

Item = TypeVar("Item")

MAX_TERMS = 10_000
"""Planning a chain of operators takes time with the square of its length."""

# How tightly operators hold their operands.
_OR, _AND, _NOT, _IS, _COMPARISON, _RANGE, _CONCATENATION, _SUM, _PRODUCT, _SIGN = range(10)
_BINARY: dict[TokenType, tuple[int, type[exp.Expr]]] = {
    TokenType.OR: (_OR, exp.Or),
    TokenType.AND: (_AND, exp.And),
    TokenType.EQ: (_COMPARISON, exp.EQ),
    TokenType.NEQ: (_COMPARISON, exp.NEQ),
    TokenType.LT: (_COMPARISON, exp.LT),
    TokenType.LTE: (_COMPARISON, exp.LTE),
    TokenType.GT: (_COMPARISON, exp.GT),
    TokenType.GTE: (_COMPARISON, exp.GTE),
    TokenType.LT_EQ_GT: (_COMPARISON, exp.NullSafeEQ),
    TokenType.DPIPE: (_CONCATENATION, exp.DPipe),
    TokenType.PLUS: (_SUM, exp.Add),
    TokenType.DASH: (_SUM, exp.Sub),
    TokenType.STAR: (_PRODUCT, exp.Mul),
    TokenType.SLASH: (_PRODUCT, exp.Div),
    TokenType.MOD: (_PRODUCT, exp.Mod),
}
_MATCHES: dict[TokenType, type[exp.Expr]] = {
    TokenType.LIKE: exp.Like,
    TokenType.ILIKE: exp.ILike,
    TokenType.SIMILAR_TO: exp.SimilarTo,
    TokenType.RLIKE: exp.RegexpLike,
}
_RANGES = {TokenType.BETWEEN, TokenType.IN, TokenType.OVERLAPS, *_MATCHES}
_QUANTIFIERS = {TokenType.EXISTS: exp.Exists, TokenType.ANY: exp.Any, TokenType.SOME: exp.Any, TokenType.ALL: exp.All}
_QUERY_STARTS = (TokenType.SELECT, TokenType.WITH, TokenType.VALUES)
_GROUPINGS = (TokenType.CUBE, TokenType.ROLLUP, TokenType.GROUPING_SETS)
_COLUMN_PARTS = ("this", "table", "db", "catalog")


class ScalarParser(LiteralParser):
    """Takes over sqlglot's expressions, which hold many dialects' forms, and leaves it the clauses of queries."""

    FUNC_TOKENS: ClassVar = {*LiteralParser.FUNC_TOKENS, TokenType.ROW, TokenType.LEFT, TokenType.RIGHT}
    _depth = 0

    def raise_error(self, message: str, token: Token | None = None) -> NoReturn:
        if message.startswith("Expecting "):
            self.expected(message.removeprefix("Expecting "))
        if wanted := re.match(r"Expected (.+?) but got", message):
            self.expected(f"a {wanted[1]}")
        if message.startswith(("Invalid expression", "Required keyword")) or "<" in message:
            token = token or self._curr
            shown = self.sql[token.start : token.end + 1][:40]
            self.refuse(f"unexpected {shown}" if token else "the statement ends too early", token)
        self.refuse(message[0].lower() + message[1:], token)

    def _parse_csv(self, parse_method: Callable[[], Item | None], sep: TokenType = TokenType.COMMA) -> list[Item]:
        items: list[Item] = []
        while (item := parse_method()) is not None:
            items.append(item)
            if not self._match(sep):
                return items
        if (items and self._curr.token_type not in _GROUPINGS) or self._curr.token_type == sep:
            self.expected("an item of the list")
        return items

    def _parse_disjunction(self) -> exp.Expr | None:
        return self._operators(_OR)

    def _parse_bitwise(self) -> exp.Expr | None:
        return self._operators(_CONCATENATION)

    def _parse_term(self, *_: Any, **__: Any) -> exp.Expr | None:
        return self._operators(_SUM)

    def _parse_unary(self) -> exp.Expr | None:
        return self._operators(_SIGN)

    def _operators(self, weakest: int) -> exp.Expr | None:
        """An expression whose operators are all at least as tight as `weakest`."""
        self._depth += 1
        try:
            if self._depth > 2 * MAX_NESTING:
                raise too_deep(self.text, self._curr or self._prev)
            left, terms = self._prefixed(), 1
            while left is not None and (longer := self._continued(left, weakest)) is not None:
                left, terms = longer, terms + 1
                if terms > MAX_TERMS:
                    self.refuse(f"an expression may chain at most {MAX_TERMS:,} terms; a list after IN may be longer")
            return left
        finally:
            self._depth -= 1

    def _operand(self, weakest: int) -> exp.Expr:
        return self._operators(weakest) or self.expected("an expression")

    def _prefixed(self) -> exp.Expr | None:
        token = self._curr
        if self._match(TokenType.NOT):
            return self._at(token, exp.Not(this=self._operand(_NOT)))
        if self._match(TokenType.DASH):
            return self._at(token, exp.Neg(this=self._operand(_SIGN)))
        # Comparisons always heed letter case, which is all that BINARY asks for.
        is_binary = self._next.token_type in (TokenType.VAR, TokenType.IDENTIFIER, TokenType.STRING)
        if self._match(TokenType.PLUS) or (is_binary and self._accept("BINARY")):
            return self._operand(_SIGN)
        atom = self._atom()
        return atom and self._suffixed(atom if "start" in atom.meta else self._at(token, atom))

    def _continued(self, left: exp.Expr, weakest: int) -> exp.Expr | None:
        token, kind = self._curr, self._curr.token_type
        if kind in _BINARY and _BINARY[kind][0] >= weakest:
            self._advance()
            strength, node = _BINARY[kind]
            return self._at(token, node(this=left, expression=self._operand(strength + 1)))
        if weakest <= _IS and self._match(TokenType.IS):
            negated, test = self._match(TokenType.NOT), self._is_test(left)
        elif weakest <= _RANGE and (kind in _RANGES or (kind == TokenType.NOT and self._next.token_type in _RANGES)):
            negated, test = self._match(TokenType.NOT), self._range_test(left)
        else:
            return None
        self._at(token, test)
        return self._at(token, exp.Not(this=test)) if negated else test

    def _is_test(self, left: exp.Expr) -> exp.Expr:
        if self._accept("DISTINCT", "FROM"):
            return exp.NullSafeNEQ(this=left, expression=self._operand(_RANGE))
        if self._accept("JSON"):
            return self._is_json_form(left)
        if self._choice("NULL", "UNKNOWN"):
            return exp.Is(this=left, expression=exp.Null())
        truth = self._choice("TRUE", "FALSE") or self.expected("NULL, TRUE, FALSE, DISTINCT FROM or JSON")
        return exp.Is(this=left, expression=exp.Boolean(this=truth == "TRUE"))

    def _range_test(self, left: exp.Expr) -> exp.Expr:
        token = self._curr
        self._advance()
        if token.token_type == TokenType.BETWEEN:
            symmetric = self._choice("SYMMETRIC", "ASYMMETRIC") == "SYMMETRIC"
            low = self._operand(_CONCATENATION)
            self.expect("AND")
            return exp.Between(this=left, low=low, high=self._operand(_CONCATENATION), symmetric=symmetric or None)
        if token.token_type == TokenType.IN:
            inner = self._parenthesized()
            if isinstance(inner, exp.Subquery):
                return exp.In(this=left, query=inner)
            if not (inner.expressions or inner.this):
                self.refuse("IN needs at least one value", self._prev)
            return exp.In(this=left, expressions=inner.expressions or [inner.this])
        right = self._operand(_CONCATENATION)
        if token.token_type == TokenType.OVERLAPS:
            return exp.Overlaps(this=left, expression=right)
        test = self._at(token, _MATCHES[token.token_type](this=left, expression=right))
        return exp.Escape(this=test, expression=self._operand(_SIGN)) if self._match(TokenType.ESCAPE) else test

    def _suffixed(self, value: exp.Expr) -> exp.Expr:
        while True:
            token = self._curr
            if self._match(TokenType.L_BRACKET):
                value = self._at(token, exp.Bracket(this=value, expressions=[self._value()]))
                self.expect("]")
            elif self._match(TokenType.DOT):
                value = self._at(self._curr, exp.Dot(this=value, expression=self._name_part()))
            elif self._match(TokenType.DCOLON):
                value = self._at(token, exp.Cast(this=value, to=self._type_name()))
            else:
                return value

    def _atom(self) -> exp.Expr | None:
        kind, following = self._curr.token_type, self._next.token_type
        if kind == TokenType.L_PAREN:
            return self._parenthesized()
        if (literal := self._literal()) is not None:
            return literal
        if self._match(TokenType.STAR):
            return self._parse_star_ops()
        if self._match(TokenType.CASE):
            return self._case()
        if kind in _QUANTIFIERS and following == TokenType.L_PAREN:
            self._advance()
            inner = self._parenthesized()
            return _QUANTIFIERS[kind](this=inner.this if isinstance(inner, exp.Subquery) else self.expected("a query"))
        if following == TokenType.L_BRACKET and (name := self._choice("ARRAY", "MAP")):
            self._advance()
            collection = exp.Anonymous(this=name, expressions=self._parse_csv(self._parse_disjunction))
            self.expect("]")
            return collection
        if following == TokenType.L_PAREN:
            return self._parse_function_call()
        return self._column() if kind in self.ID_VAR_TOKENS or kind == TokenType.IDENTIFIER else None

    def _case(self) -> exp.Expr:
        subject = None if self._curr.token_type == TokenType.WHEN else self._value()
        branches: list[exp.Expr] = []
        while not branches or self._curr.token_type == TokenType.WHEN:
            self.expect("WHEN")
            tests = self._parse_csv(self._value) if subject else [self._value()]
            self.expect("THEN")
            result = self._value()
            branches += [exp.If(this=test, true=result if test is tests[0] else result.copy()) for test in tests]
        default = self._value() if self._match(TokenType.ELSE) else None
        self.expect("END")
        return exp.Case(this=subject, ifs=branches, default=default)

    def _parenthesized(self) -> exp.Expr:
        token = self._curr
        self.expect("(")
        inner: exp.Expr
        if self._curr.token_type in _QUERY_STARTS:
            inner = exp.Subquery(this=self._parse_select() or self.expected("a query"))
        elif len(items := self._parse_csv(self._parse_disjunction)) != 1:
            inner = exp.Tuple(expressions=items)
        elif isinstance(items[0], exp.Subquery):
            query = self._parse_query_modifiers(self._parse_set_operations(items[0]))
            inner = query if isinstance(query, exp.Subquery) else exp.Subquery(this=query)
        else:
            inner = exp.Paren(this=items[0])
        self.expect(")")
        return self._at(token, inner)

    def _name_part(self) -> exp.Expr:
        token = self._curr
        if self._match(TokenType.STAR):
            return self._at(token, self._parse_star_ops() or exp.Star())
        quoted = token.token_type == TokenType.IDENTIFIER
        if token.token_type == TokenType.STRING or not (quoted or re.fullmatch(r"[^\W\d][\w$]*|\$\w+", token.text)):
            self.expected("a name")
        self._advance()
        return self._at(token, exp.Identifier(this=token.text, quoted=quoted))

    def _column(self) -> exp.Expr:
        parts = [self._name_part()]
        while len(parts) < len(_COLUMN_PARTS) and self._match(TokenType.DOT):
            parts.append(self._name_part())
        return exp.Column(**dict(zip(_COLUMN_PARTS, reversed(parts), strict=False)))


def parse(
    text: SqlText, parser_class: type[ScalarParser] = ScalarParser, into: type[exp.Expr] | None = None
) -> exp.Expr:
    """Parse one statement or, with `into=exp.Condition`, one scalar expression."""
    parser = parser_class()
    parser.text = text
    tokens = tokenize(text)
    method = parser.EXPRESSION_PARSERS[into] if into else parser_class._parse_statement
    if into is exp.Condition:
        method = parser_class._value
    with naming_unsupported(text):
        parsed = parser._parse(method, tokens, text.text)
    trees = [tree for tree in parsed if not isinstance(tree, exp.Semicolon | None)]
    if len(trees) != 1:
        raise SqlError(f"expected one {'expression' if into else 'statement'}", text.place())
    return trees[0]


def place_of(node: exp.Expr, text: SqlText) -> SourceLocation:
    """Where a node stands: at its operator or name or, for a clause, at the first part of it that knows."""
    around: exp.Expr | None = node
    while around is not None:
        if (start := around.meta.get("start")) is not None:
            return text.place(start)
        if starts := [part.meta["start"] for part in around.walk() if part.meta.get("start") is not None]:
            return text.place(min(starts))
        around = around.parent
    return text.place()
