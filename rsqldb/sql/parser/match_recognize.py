"""Parses the clause `MATCH_RECOGNIZE` and its row pattern."""

from typing import Any

from sqlglot import TokenType, exp

from rsqldb.sql.parser.scalar_parser import ScalarParser
from rsqldb_engine.operators.patterns.pattern import Pattern

MAX_PATTERN_SIZE = 10_000

_QUANTIFIERS = {TokenType.STAR: (0, None), TokenType.PLUS: (1, None), TokenType.PLACEHOLDER: (0, 1)}
_PATTERN_ENDS = (TokenType.PIPE, TokenType.R_PAREN)
_SKIPS = ("PAST LAST ROW", "TO NEXT ROW", "TO FIRST", "TO LAST", "TO")


class MatchRecognizeParser(ScalarParser):
    """The clause's node has the `pattern`, its `variables`, the `skip` and `all_rows` in its `meta`.

    Its `pattern` argument is the interval of WITHIN, and `after` the variable to skip to.
    """

    _is_in_clause = False

    def _is_at_match_recognize(self) -> bool:
        return self._curr.token_type == TokenType.VAR and self._curr.text.upper() == "MATCH_RECOGNIZE"

    def _match_recognize(self, table: exp.Expr) -> exp.Expr:
        token = self._curr
        self.expect("MATCH_RECOGNIZE", "(")
        was_in_clause, self._is_in_clause = self._is_in_clause, True
        parts: dict[str, Any] = {"this": table}
        parts["partition_by"] = self._parse_csv(self._value) if self._match(TokenType.PARTITION_BY) else []
        parts["order"] = self._parse_order() or self.expected("ORDER BY")
        parts["measures"] = self._parse_csv(self._measure) if self._accept("MEASURES") else []
        all_rows = self._choice("ONE ROW PER MATCH", "ALL ROWS PER MATCH") == "ALL ROWS PER MATCH"
        self._refuse_any("WITH UNMATCHED ROWS", "SHOW EMPTY MATCHES", "OMIT EMPTY MATCHES")
        # Flink's default differs from the standard's.
        skip = "TO NEXT ROW"
        if self._accept("AFTER", "MATCH", "SKIP"):
            skip = self._choice(*_SKIPS) or self.expected("PAST LAST ROW, TO NEXT ROW, TO FIRST or TO LAST")
            parts["after"] = None if skip.endswith("ROW") else self._name_part()
        self.expect("PATTERN")
        variables: list[str] = []
        pattern = self._whole_pattern(variables)
        parts["pattern"] = self._value() if self._accept("WITHIN") else None
        self._refuse_any("SUBSET")
        parts["define"] = self._parse_csv(self._definition) if self._accept("DEFINE") else []
        self.expect(")")
        self._is_in_clause = was_in_clause
        node = self._at(token, exp.MatchRecognize(**parts))
        skip = "to last" if skip == "TO" else skip.lower()
        node.meta.update(pattern=pattern, variables=variables, skip=skip, all_rows=all_rows)
        return node

    def _refuse_any(self, *phrases: str) -> None:
        token = self._curr
        if phrase := self._choice(*phrases):
            self.refuse(f"{phrase} is not supported in MATCH_RECOGNIZE", token)

    def _measure(self) -> exp.Expr:
        value = self._value()
        if not self._accept("AS") and self._curr.token_type not in (TokenType.VAR, TokenType.IDENTIFIER):
            self.expected("AS and a name for the measure")
        return exp.Alias(this=value, alias=self._name_part())

    def _definition(self) -> exp.Expr:
        token, name = self._curr, self._name_part()
        self.expect("AS")
        return self._at(token, exp.Alias(this=self._value(), alias=name))

    def _prefixed(self) -> exp.Expr | None:
        third = self._tokens[min(self._index + 2, len(self._tokens) - 1)] if self._is_in_clause else None
        is_before_call = third and third.token_type == TokenType.L_PAREN and self._next.token_type in self.FUNC_TOKENS
        if not (is_before_call and (word := self._choice("RUNNING", "FINAL"))):
            return super()._prefixed()
        call = super()._prefixed() or self.expected("a function")
        call.meta["final"] = word == "FINAL"
        return call

    def _whole_pattern(self, variables: list[str]) -> Pattern:
        token = self._curr
        pattern = self._group(variables)
        if not pattern.shortest:
            self.refuse("the pattern can match no rows at all; at least one variable must be required", token)
        if pattern.size > MAX_PATTERN_SIZE:
            self.refuse(
                f"a pattern may have at most {MAX_PATTERN_SIZE:,} variables, with its counts written out", token
            )
        return pattern

    def _group(self, variables: list[str]) -> Pattern:
        self.expect("(")
        choices = [self._sequence(variables)]
        while self._match(TokenType.PIPE):
            choices.append(self._sequence(variables))
        self.expect(")")
        return choices[0] if len(choices) == 1 else Pattern("alternation", tuple(choices))

    def _sequence(self, variables: list[str]) -> Pattern:
        parts = [self._quantified(variables)]
        while self._curr and self._curr.token_type not in _PATTERN_ENDS:
            parts.append(self._quantified(variables))
        return Pattern("sequence", tuple(parts))

    def _quantified(self, variables: list[str]) -> Pattern:
        token = self._curr
        body = self._group(variables) if token.token_type == TokenType.L_PAREN else self._variable(variables)
        if self._curr.token_type in _QUANTIFIERS:
            least, most = _QUANTIFIERS[self._curr.token_type]
            self._advance()
        elif self._curr.token_type == TokenType.L_BRACE and self._next.token_type != TokenType.DASH:
            least, most = self._counts()
        else:
            return body
        if most is None and not body.shortest:
            self.refuse("a group that can match no rows cannot repeat without an upper bound", token)
        return Pattern("repetition", (body,), least=least, most=most, greedy=not self._match(TokenType.PLACEHOLDER))

    def _variable(self, variables: list[str]) -> Pattern:
        token = self._curr
        if token.token_type == TokenType.L_BRACE and self._next.token_type == TokenType.DASH:
            self.refuse("excluding rows with {- -} is not supported in MATCH_RECOGNIZE")
        if token.token_type != TokenType.IDENTIFIER and token.text.upper() in ("^", "$", "PERMUTE"):
            self.refuse(f"{token.text.upper()} is not supported in a pattern")
        if token.token_type != TokenType.IDENTIFIER and not token.text.isidentifier():
            self.expected("a pattern variable")
        name = self._name_part().name
        known = [variable.casefold() for variable in variables]
        if name.casefold() not in known:
            variables.append(name)
        return Pattern("variable", variable=[*known, name.casefold()].index(name.casefold()))

    def _counts(self) -> tuple[int, int | None]:
        token = self._curr
        self.expect("{")
        least = self._count()
        most = self._count() if self._match(TokenType.COMMA) else least or 0
        self.expect("}")
        if most is not None and most < max(least or 0, 1):
            self.refuse("a quantifier's upper bound must be at least 1, and at least its lower bound", token)
        return least or 0, most

    def _count(self) -> int | None:
        if self._curr.token_type != TokenType.NUMBER:
            return None
        if not self._curr.text.isdecimal() or len(self._curr.text) > 9:
            self.expected("a whole number of at most 9 digits")
        self._advance()
        return int(self._prev.text)
