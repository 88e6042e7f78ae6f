"""Parses function calls. Each becomes an `exp.Anonymous`; the standard's keyword forms become plain calls too."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar

from sqlglot import exp
from sqlglot.parser import Parser
from sqlglot.tokenizer_core import Token, TokenType

from rsqldb.common.errors import SqlError, SqlText
from rsqldb.sql.parser.type_names import TypeReader

Node = TypeVar("Node", bound=exp.Expr)

WRITTEN_TYPE = "written_type"
"""The key under which a node that stands for a type keeps its `WrittenType` in `meta`."""

_QUOTED = (TokenType.STRING, TokenType.IDENTIFIER)
_TRIMS = {"BOTH": "BTRIM", "LEADING": "LTRIM", "TRAILING": "RTRIM"}
_JSON_KINDS = ("VALUE", "SCALAR", "ARRAY", "OBJECT")


def _call(name: str, *arguments: exp.Expr | str) -> exp.Anonymous:
    return exp.Anonymous(this=name, expressions=[exp.Literal.string(a) if isinstance(a, str) else a for a in arguments])


class CallParser(Parser):
    text: SqlText

    FUNCTIONS: ClassVar = {}
    NO_PAREN_FUNCTIONS: ClassVar = {}
    NO_PAREN_FUNCTION_PARSERS: ClassVar = {}
    FUNCTION_PARSERS: ClassVar[dict[str, Callable[..., Any]]] = {
        "CAST": lambda self: self._cast_form(exp.Cast),
        "TRY_CAST": lambda self: self._cast_form(exp.TryCast),
        "EXTRACT": lambda self: self._extract_form(),
        "TRIM": lambda self: self._trim_form(),
        "POSITION": lambda self: self._position_form(),
        "SUBSTRING": lambda self: self._keyword_form("SUBSTRING", "FROM", "FOR"),
        "OVERLAY": lambda self: self._keyword_form("OVERLAY", "PLACING", "FROM", "FOR"),
        "FLOOR": lambda self: self._rounding_form("FLOOR"),
        "CEIL": lambda self: self._rounding_form("CEIL"),
        "CEILING": lambda self: self._rounding_form("CEIL"),
        "TIMESTAMPADD": lambda self: self._unit_form("TIMESTAMPADD"),
        "TIMESTAMPDIFF": lambda self: self._unit_form("TIMESTAMPDIFF"),
        "JSON_VALUE": lambda self: self._json_value_form(),
        "JSON_QUERY": lambda self: self._json_query_form(),
        "JSON_EXISTS": lambda self: self._json_exists_form(),
        "JSON_OBJECT": lambda self: self._json_object_form(),
        "JSON_ARRAY": lambda self: self._json_array_form(),
        "JSON_OBJECTAGG": lambda self: self._json_objectagg_form(),
        "JSON_ARRAYAGG": lambda self: self._json_arrayagg_form(),
    }
    """What stands between the parentheses, for the functions whose arguments are more than a list."""

    def refuse(self, reason: str, token: Token | None = None) -> NoReturn:
        token = token or self._curr
        raise SqlError(reason, self.text.place(token.start if token else len(self.sql.rstrip())))

    def expected(self, what: str) -> NoReturn:
        found = self.sql[self._curr.start : self._curr.end + 1][:40] if self._curr else "the end"
        self.refuse(f"expected {what}, but found {found}")

    def expect(self, *words: str) -> None:
        if not self._accept(*words):
            self.expected(" ".join(words))

    def _accept(self, *words: str) -> bool:
        return self._curr.token_type not in _QUOTED and bool(self._match_text_seq(*words))

    def _choice(self, *phrases: str) -> str | None:
        return next((phrase for phrase in phrases if self._accept(*phrase.split())), None)

    def _at(self, token: Token, node: Node) -> Node:
        node.meta["start"] = token.start
        return node

    def _value(self) -> exp.Expr:
        return self._parse_disjunction() or self.expected("an expression")

    def _word(self, what: str) -> str:
        if self._curr.token_type not in (TokenType.VAR, TokenType.STRING):
            self.expected(what)
        self._advance()
        return self._prev.text.upper()

    def _type_name(self) -> exp.Expr:
        start = self._curr.start if self._curr else len(self.sql)
        reader = TypeReader(self.text, start)
        written = reader.read()
        while self._curr and self._curr.start < reader.offset:
            self._advance()
        node = exp.Var(this=self.sql[start : reader.offset])
        node.meta[WRITTEN_TYPE] = written
        return node

    def _parse_function_call(self, *_: Any, **__: Any) -> exp.Expr | None:
        name = self._curr
        is_name = name.token_type in self.FUNC_TOKENS or name.token_type == TokenType.VAR
        if not is_name or self._next.token_type != TokenType.L_PAREN:
            return None
        self._advance(2)
        form = self.FUNCTION_PARSERS.get(name.text.upper())
        call = form(self) if form else _call(name.text, *self._parse_arguments())
        self.expect(")")
        return self._parse_window(self._at(name, call))

    def _parse_arguments(self) -> list[exp.Expr]:
        """`DISTINCT`, `ORDER BY` and `IGNORE NULLS` wrap arguments as they do in sqlglot's own aggregates."""
        token = self._curr
        arguments: list[exp.Expr]
        if self._match(TokenType.DISTINCT):
            arguments = [self._at(token, exp.Distinct(expressions=self._parse_csv(self._value)))]
        else:
            self._match(TokenType.ALL)
            arguments = self._parse_csv(self._parse_argument)
        if arguments:
            arguments[-1] = self._parse_order(self._parse_respect_or_ignore_nulls(arguments[-1])) or arguments[-1]
        return arguments

    def _parse_argument(self) -> exp.Expr | None:
        if self._next.token_type != TokenType.FARROW:
            return self._parse_disjunction()
        name = self._curr
        self._advance(2)
        return self._at(
            name, exp.Kwarg(this=exp.Var(this=name.text), expression=self._parse_argument() or self._value())
        )

    def _further_arguments(self) -> list[exp.Expr]:
        return self._parse_csv(self._value) if self._match(TokenType.COMMA) else []

    def _cast_form(self, kind: type[exp.Cast]) -> exp.Expr:
        value = self._value()
        self.expect("AS")
        return kind(this=value, to=self._type_name())

    def _extract_form(self) -> exp.Expr:
        unit = self._word("a unit of time")
        self.expect("FROM")
        return _call("EXTRACT", unit, self._value())

    def _trim_form(self) -> exp.Expr:
        is_column = self._next.token_type in (TokenType.R_PAREN, TokenType.COMMA)
        side = None if is_column else self._choice(*_TRIMS)
        name = _TRIMS[side or "BOTH"]
        if self._accept("FROM"):
            return _call(name, self._value())
        first = self._value()
        return (
            _call(name, self._value(), first)
            if self._accept("FROM")
            else _call(name, first, *self._further_arguments())
        )

    def _position_form(self) -> exp.Expr:
        part = self._parse_bitwise() or self.expected("an expression")
        self.expect("IN")
        return _call("LOCATE", part, self._value(), *([self._value()] if self._accept("FROM") else []))

    def _keyword_form(self, name: str, *separators: str) -> exp.Expr:
        arguments = [self._value()]
        for separator in separators:
            if not self._choice(separator, ","):
                break
            arguments.append(self._value())
        return _call(name, *arguments)

    def _rounding_form(self, name: str) -> exp.Expr:
        value = self._value()
        if self._accept("TO"):
            return _call(f"{name}_TO", value, self._word("a unit of time"))
        return _call(name, value, *self._further_arguments())

    def _unit_form(self, name: str) -> exp.Expr:
        return _call(name, self._word("a unit of time"), *self._further_arguments())

    def _json_and_path(self) -> tuple[exp.Expr, exp.Expr]:
        document = self._value()
        self.expect(",")
        return document, self._value()

    def _behaviours(self, *choices: str) -> list[exp.Expr | str]:
        """What to do ON EMPTY and ON ERROR, each as a word and the value that goes with DEFAULT."""
        chosen: dict[str, list[exp.Expr | str]] = {}
        while choice := self._choice(*choices):
            default = self._value() if choice == "DEFAULT" else exp.Null()
            event = self._choice(*(e for e in ("ON EMPTY", "ON ERROR") if e not in chosen))
            chosen[event or self.expected("ON EMPTY or ON ERROR")] = [choice, default]
        return [part for event in ("ON EMPTY", "ON ERROR") for part in chosen.get(event, ["NULL", exp.Null()])]

    def _json_value_form(self) -> exp.Expr:
        document, path = self._json_and_path()
        sample = exp.Cast(this=exp.Null(), to=self._type_name()) if self._accept("RETURNING") else ""
        return _call("JSON_VALUE", document, path, sample, *self._behaviours("NULL", "ERROR", "DEFAULT"))

    def _json_query_form(self) -> exp.Expr:
        document, path = self._json_and_path()
        sample = exp.Cast(this=exp.Null(), to=self._type_name()) if self._accept("RETURNING") else ""
        wrapper = self._choice("WITHOUT", "WITH CONDITIONAL", "WITH UNCONDITIONAL", "WITH")
        if wrapper:
            self._accept("ARRAY")
            self.expect("WRAPPER")
        on_empty, _, on_error, _ = self._behaviours("NULL", "ERROR", "EMPTY ARRAY", "EMPTY OBJECT")
        return _call("JSON_QUERY", document, path, sample, wrapper or "WITHOUT", on_empty, on_error)

    def _json_exists_form(self) -> exp.Expr:
        document, path = self._json_and_path()
        if on_error := self._choice("TRUE", "FALSE", "UNKNOWN", "ERROR"):
            self.expect("ON", "ERROR")
        return _call("JSON_EXISTS", document, path, on_error or "FALSE")

    def _on_null(self) -> str | None:
        return self._choice("NULL ON NULL", "ABSENT ON NULL")

    def _json_entry(self) -> list[exp.Expr]:
        if self._next.text.upper() not in ("VALUE", ":", ",") or self._next.token_type in _QUOTED:
            self._accept("KEY")
        key = self._value()
        if not self._choice("VALUE", ":", ","):
            self.expected("VALUE")
        return [key, self._value()]

    def _json_objectagg_form(self) -> exp.Expr:
        entry = self._json_entry()
        return _call("JSON_OBJECTAGG", self._on_null() or "NULL ON NULL", *entry)

    def _json_arrayagg_form(self) -> exp.Expr:
        arguments = self._parse_arguments()
        if len(arguments) != 1 or (isinstance(arguments[0], exp.Distinct) and len(arguments[0].expressions) != 1):
            self.refuse("JSON_ARRAYAGG takes one value")
        return _call("JSON_ARRAYAGG", self._on_null() or "ABSENT ON NULL", *arguments)

    def _json_object_form(self) -> exp.Expr:
        parts: list[exp.Expr] = []
        while self._curr.token_type != TokenType.R_PAREN and (not parts or self._match(TokenType.COMMA)):
            parts += self._json_entry()
        return _call("JSON_OBJECT", self._on_null() or "NULL ON NULL", *parts)

    def _json_array_form(self) -> exp.Expr:
        elements = self._parse_csv(self._parse_disjunction)
        return _call("JSON_ARRAY", self._on_null() or "ABSENT ON NULL", *elements)

    def _is_json_form(self, value: exp.Expr) -> exp.Expr:
        return _call("IS_JSON", value, self._choice(*_JSON_KINDS) or "VALUE")
