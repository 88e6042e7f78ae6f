"""Turns the syntax of a scalar expression into a typed expression."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.sql.binder.exprs.literals import bytes_literal, interval_literal, unit_interval
from rsqldb.sql.functions import call, cast, fold, literals
from rsqldb.sql.functions.calls import is_callable_by_name, unknown_function
from rsqldb.sql.functions.compiler import CHAIN, PREVIOUS
from rsqldb.sql.ir.expressions import Call, Expression, Literal
from rsqldb.sql.parser.call_parser import WRITTEN_TYPE
from rsqldb.sql.parser.literal_parser import TYPED_LITERAL
from rsqldb.sql.parser.scalar_parser import place_of
from rsqldb.sql.parser.type_names import WrittenType

MAX_DEPTH = 140
"""Of the syntax tree of one expression, not counting runs of AND, OR and arithmetic."""

LINKS_PER_PIECE = 16

_Names = dict[type[exp.Expr], str]
_ARITHMETIC: _Names = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "mod", exp.DPipe: "||"}
COMPARISONS: _Names = {exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
_COMPARISONS = COMPARISONS | {exp.NullSafeEQ: "is_not_distinct_from", exp.NullSafeNEQ: "is_distinct_from"}
_MATCHES: _Names = {exp.Like: "like", exp.ILike: "ilike", exp.SimilarTo: "similar_to", exp.RegexpLike: "regexp"}
KEYWORD_FORMS = ("array", "map", "floor_to", "ceil_to", "is_json")
_BARE_FUNCTIONS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp", "pi")
_MISPLACED: _Names = {
    **dict.fromkeys((exp.Subquery, exp.Select, exp.Exists, exp.Any, exp.All, exp.In), "a subquery"),
    **dict.fromkeys((exp.IgnoreNulls, exp.RespectNulls), "IGNORE NULLS or RESPECT NULLS"),
    exp.Window: "OVER",
    exp.Filter: "FILTER",
    exp.WithinGroup: "WITHIN GROUP",
    exp.Distinct: "DISTINCT",
    exp.Order: "ORDER BY",
    exp.Star: "*",
    exp.Kwarg: "a named argument",
}


class ScalarBinder:
    """Binds expressions of constants. A subclass adds columns, aggregates and subqueries through the hooks."""

    def __init__(self, text: SqlText, zone: str, warn: Callable[[str, SourceLocation], None]) -> None:
        self.text = text
        self.zone = zone
        self.warn = warn
        self._depth = 0

    def column(self, node: exp.Column) -> Expression:
        """The value of a whole dotted name."""
        raise SqlError(f"unknown column {'.'.join(part.name for part in node.parts)}")

    def names_column(self, node: exp.Column) -> bool:
        return False

    def relational(self, node: exp.Expr) -> Expression | None:
        """The value of a node that only a query can give, or None for an ordinary one."""
        return None

    def bind(self, node: exp.Expr) -> Expression:
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                raise SqlError(f"an expression may be nested at most {MAX_DEPTH} deep")
            return self.relational(node) or self._scalar(node)
        except SqlError as error:
            error.place = error.place or place_of(node, self.text)
            raise
        finally:
            self._depth -= 1

    def field(self, expression: Expression, name: str, node: exp.Expr) -> Expression:
        return self._call_at(node, "field", expression, literals.string(name))

    def _call_at(self, node: exp.Expr, name: str, *arguments: Expression) -> Expression:
        try:
            return call(name, *arguments, zone=self.zone)
        except SqlError as error:
            raise SqlError(error.reason, place_of(node, self.text)) from None

    def _scalar(self, node: exp.Expr) -> Expression:
        if type(node) in _ARITHMETIC:
            return self._arithmetic(node)
        if type(node) in _COMPARISONS:
            return self._call_at(node, _COMPARISONS[type(node)], self.bind(node.this), self._compared(node.expression))
        if type(node) in _MATCHES:
            return self._match(node)
        match node:
            case exp.Paren():
                return self.bind(node.this)
            case exp.Column():
                return self._name(node)
            case exp.Anonymous():
                return self.function(node)
            case exp.And() | exp.Or():
                return self._connective(node)
            case exp.Not():
                return self._call_at(node, "not", self.bind(node.this))
            case exp.Is():
                name = "is_null" if isinstance(node.expression, exp.Null) else f"is_{node.expression.this}"
                return self._call_at(node, name, self.bind(node.this))
            case exp.Between():
                bounds = (self._compared(node.args[side]) for side in ("low", "high"))
                name = "between_symmetric" if node.args.get("symmetric") else "between"
                return self._call_at(node, name, self.bind(node.this), *bounds)
            case exp.In() if node.expressions:
                return self._call_at(node, "in", self.bind(node.this), *map(self._compared, node.expressions))
            case exp.Escape():
                return self._match(node.this, self.bind(node.expression))
            case exp.Overlaps():
                return self._call_at(node, "overlaps", self.bind(node.this), self.bind(node.expression))
            case exp.Case():
                return self._case(node)
            case exp.Cast():
                return self._cast(node)
            case exp.Tuple():
                return self._call_at(node, "row", *map(self.bind, node.expressions))
            case exp.Bracket():
                return self._call_at(node, "item", self.bind(node.this), self.bind(node.expressions[0]))
            case exp.Dot() if isinstance(node.expression, exp.Identifier):
                return self.field(self.bind(node.this), node.expression.name, node)
            case exp.Neg() if not (isinstance(node.this, exp.Literal) and node.this.is_number):
                return self._call_at(node, "negate", self.bind(node.this))
        return self._literal(node)

    def _literal(self, node: exp.Expr) -> Expression:
        match node:
            case exp.Null():
                return literals.NULL
            case exp.Boolean():
                return Literal(bool(node.this), types.BOOLEAN)
            case exp.Literal() if node.is_string:
                return literals.string(node.this)
            case exp.Literal() | exp.Neg():
                text = node.this if isinstance(node, exp.Literal) else f"-{node.this.this}"
                if (number := literals.number(text)) is None:
                    raise SqlError(f"{text[:50]} is not a number that any type can hold")
                return number
            case exp.HexString():
                return bytes_literal(node.this)
            case exp.Interval():
                return self._interval(node)
        raise SqlError(f"{_MISPLACED.get(type(node), node.key.upper())} is not supported here")

    def _interval(self, node: exp.Interval) -> Expression:
        amount, unit = self.bind(node.this), node.text("unit") or None
        if isinstance(amount, Literal) and amount.value is not None:
            return interval_literal(str(amount.value), unit)
        if unit is None:
            raise SqlError("an interval needs a unit, as in INTERVAL '5' MINUTE")
        return self._call_at(node, "*", unit_interval(unit), amount)

    def _name(self, node: exp.Column) -> Expression:
        if isinstance(node.this, exp.Star):
            raise SqlError("* is not supported here")
        is_bare = not node.table and not node.this.quoted and node.name.lower() in _BARE_FUNCTIONS
        return self._call_at(node, node.name) if is_bare and not self.names_column(node) else self.column(node)

    def _compared(self, node: exp.Expr) -> Expression:
        """The right side of a comparison, where the Java RSQLDB reads any quoted text as a string."""
        is_quoted = isinstance(node, exp.Column) and not node.table and node.this.args.get("quoted")
        if not isinstance(node, exp.Column) or not is_quoted or self.names_column(node):
            return self.bind(node)
        advice = f"no column is named {node.name}, so it is read as a string; write '{node.name}' to say so"
        self.warn(advice, place_of(node, self.text))
        return literals.string(node.name)

    def _match(self, node: exp.Expr, *escape: Expression) -> Expression:
        return self._call_at(node, _MATCHES[type(node)], self.bind(node.this), self._compared(node.expression), *escape)

    def function(self, node: exp.Anonymous, others: Iterable[str] = ()) -> Expression:
        """`others` are further names to offer in place of an unknown one."""
        name = node.name.lower()
        if name not in KEYWORD_FORMS and not is_callable_by_name(name):
            raise unknown_function(node.name, others)
        return self._call_at(node, node.name, *map(self.bind, node.expressions))

    def _connective(self, node: exp.Expr) -> Expression:
        operands, first = [], node
        while type(first) is type(node):
            operands.append(first.expression)
            first = first.this
        return self._call_at(node, node.key, *map(self.bind, [first, *reversed(operands)]))

    def _arithmetic(self, node: exp.Expr) -> Expression:
        """A run of operators is bound in a loop, and a long one is cut into pieces so that its tree stays shallow."""
        links = []
        while type(node) in _ARITHMETIC:
            links.append(node)
            node = node.this
        extra_depth = min(len(links), LINKS_PER_PIECE) - 1
        self._depth += extra_depth
        try:
            pieces, value = [], self.bind(node)
            for count, link in enumerate(reversed(links)):
                if count and count % LINKS_PER_PIECE == 0:
                    pieces.append(value)
                    value = Call(PREVIOUS, (), value.type)
                value = self._call_at(link, _ARITHMETIC[type(link)], value, self.bind(link.expression))
        finally:
            self._depth -= extra_depth
        return Call(CHAIN, (*pieces, value), value.type) if pieces else value

    def _case(self, node: exp.Case) -> Expression:
        subject = self.bind(node.this) if node.this else None
        parts: list[Expression] = []
        for branch in node.args["ifs"]:
            test = self.bind(branch.this)
            parts += [self._call_at(branch, "=", subject, test) if subject else test, self.bind(branch.args["true"])]
        default = node.args.get("default")
        return self._call_at(node, "case", *parts, *([self.bind(default)] if default else []))

    def _cast(self, node: exp.Cast) -> Expression:
        written: WrittenType = node.args["to"].meta[WRITTEN_TYPE]
        function = "try_cast" if isinstance(node, exp.TryCast) else "cast"
        value = cast(self.bind(node.this), written.type, self.zone, function=function)
        if node.meta.get(TYPED_LITERAL) and not isinstance(value := fold(value), Literal):
            raise SqlError(f"'{node.this.name}' is not a valid {written.type}")
        if written.type.is_timestamp:
            digits = types.UNSTATED_SECOND_DIGITS if written.size is None else written.size
            if node.meta.get(TYPED_LITERAL):
                digits = len(re.findall(r":[0-9]+\.([0-9]+)|$", node.this.name)[0])
            value = replace(value, type=value.type.with_digits(digits))
        if written.size is None or written.type.is_integer:
            return value
        return self._call_at(
            node, "sized", value, literals.integer(written.size), Literal(written.padded, types.BOOLEAN)
        )
