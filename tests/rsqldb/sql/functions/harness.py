"""Binding and evaluating one expression over a frame."""

import polars as pl
from sqlglot import exp

from rsqldb.common.errors import SqlText
from rsqldb.sql.binder.exprs.scalars import ScalarBinder
from rsqldb.sql.functions.compiler import evaluate
from rsqldb.sql.ir.expressions import Column
from rsqldb.sql.parser.scalar_parser import parse
from rsqldb.sql.parser.type_names import parse_type


class TableBinder(ScalarBinder):
    """Knows the columns of a declaration such as `a INT, b STRING`."""

    def __init__(self, sql, declared="", zone="UTC"):
        self.warnings = []
        super().__init__(SqlText.of(sql), zone, lambda message, place: self.warnings.append(f"{place}: {message}"))
        self.columns = columns_of(declared)

    def names_column(self, node):
        return node.parts[0].name in self.columns

    def column(self, node):
        if not self.names_column(node):
            return super().column(node)
        value = self.columns[node.parts[0].name]
        for part in node.parts[1:]:
            value = self.field(value, part.name, part)
        return value

    def bound(self):
        return self.bind(parse(self.text, into=exp.Condition))


def columns_of(declared):
    if not declared:
        return {}
    row = parse_type(SqlText.of(f"ROW<{declared}>"))
    return {name: Column(i, type_, name) for i, (name, type_) in enumerate(zip(row.names, row.members, strict=True))}


def bind(sql, declared="", zone="UTC"):
    return TableBinder(sql, declared, zone).bound()


def run(sql, declared, frame, zone="UTC"):
    """Each row's `value`, and the `reason` why it fails."""
    expression = bind(sql, declared, zone)
    columns = columns_of(declared)
    return checked(expression, frame.select(pl.col(n).cast(c.type.dtype).alias(c.name) for n, c in columns.items()))


def checked(expression, frame):
    outcome = evaluate(expression, frame)
    assert outcome.height == frame.height
    assert outcome["value"].dtype == expression.type.dtype
    return outcome
