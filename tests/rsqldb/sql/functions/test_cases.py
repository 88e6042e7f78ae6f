"""The cases in `cases/`, one a line: `expression => result`.

A result is a value as `shown` writes it, with `:: TYPE` where the type matters; `fails: text` for a row that is
rejected; or `refused: text` for an expression that does not bind. A line `zone NAME` sets the zone for the rest.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from sqlglot import exp

from rsqldb.common.errors import SqlError
from rsqldb.sql.functions import can_fail, fold, show
from rsqldb.sql.functions.literals import to_polars
from rsqldb.sql.functions.registry import FUNCTIONS
from rsqldb.sql.ir.expressions import Column, Literal
from rsqldb.sql.parser.literal_parser import TYPED_LITERAL
from tests.rsqldb.sql.functions.harness import TableBinder, bind, checked

FILES = sorted(Path(__file__).with_name("cases").glob("*.txt"))
TWO_ROWS = pl.DataFrame({"unused": [1, 2]})


def read_cases():
    for path in FILES:
        zone = "UTC"
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
            if line.startswith("zone "):
                zone = line.removeprefix("zone ")
            elif line and not line.startswith("#"):
                yield pytest.param(*line.rsplit(" => ", 1), zone, id=f"{path.stem}:{number}")


def shown(value):
    match value:
        case None | bool():
            return {None: "NULL", True: "TRUE", False: "FALSE"}[value]
        case str():
            return f"'{value}'"
        case bytes():
            return f"X'{value.hex().upper()}'"
        case Decimal():
            return f"{value:f}"
        case datetime() if value.tzinfo:
            return f"{value.replace(tzinfo=None)}Z"
        case date() | time() | timedelta():
            return str(value)
        case list():
            return f"[{', '.join(map(shown, value))}]"
        case dict():
            return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    return repr(value)


def assert_row(outcome, row, expected):
    reason = outcome["reason"][row]
    if expected.startswith("fails: "):
        assert expected.removeprefix("fails: ") in (reason or "no failure")
    else:
        assert (reason, shown(outcome["value"].to_list()[row])) == (None, expected)


class ColumnsForLiterals(TableBinder):
    """Puts each constant that was written into a column, so that kernels are tried on columns too."""

    def __init__(self, sql, zone):
        super().__init__(sql, zone=zone)
        self.values = {}

    def relational(self, node):
        is_constant = isinstance(node, exp.Literal | exp.Null | exp.Boolean | exp.HexString | exp.Neg | exp.Cast)
        if not is_constant or "start" not in node.meta or isinstance(node.parent, exp.Interval | exp.Escape):
            return None
        if isinstance(node, exp.Cast) and not node.meta.get(TYPED_LITERAL):
            return None
        literal = TableBinder(self.text.text, zone=self.zone).bind(node)
        if not isinstance(literal, Literal):
            return None
        column = Column(len(self.values), literal.type)
        self.values[column.name] = to_polars(literal)
        return column

    def frame(self):
        """The values; then each of them NULL in turn; then the values again."""
        rows = pl.DataFrame({"row": range(len(self.values) + 2)})
        holes = enumerate(self.values.items(), 1)
        return rows.with_columns(pl.when(pl.col("row") != row).then(value).alias(name) for row, (name, value) in holes)


@pytest.mark.parametrize(("sql", "expected", "zone"), list(read_cases()))
def test_case(sql, expected, zone):
    if expected.startswith("refused: "):
        with pytest.raises(SqlError, match=re.escape(expected.removeprefix("refused: "))) as refusal:
            bind(sql, zone=zone)
        assert refusal.value.place is not None
        return
    expected, _, type_name = expected.partition(" :: ")
    expression = bind(sql, zone=zone)
    assert str(expression.type) == type_name or not type_name
    assert show(expression)
    assert_row(checked(expression, TWO_ROWS), 1, expected)
    assert_row(checked(fold(expression), TWO_ROWS), 1, expected)

    binder = ColumnsForLiterals(sql, zone)
    try:
        on_columns = binder.bound()
    except SqlError as error:
        assert "constant" in error.reason
        return
    frame = binder.frame()
    outcome = checked(on_columns, frame)
    checked(on_columns, frame.clear())
    if expected.startswith("fails: "):
        assert can_fail(on_columns)
    if on_columns.type == expression.type:
        assert_row(outcome, 0, expected)
        assert_row(outcome, -1, expected)
    for row in range(1, frame.height - 1):
        assert checked(on_columns, frame.slice(row, 1)).equals(outcome.slice(row, 1)), "batching changed the result"


def test_every_named_function_has_a_case():
    text = "".join(path.read_text("utf-8") for path in FILES).upper()
    named = [entry for entry in FUNCTIONS.values() if not (entry.internal or entry.syntax or entry.volatile)]
    assert [entry.name for entry in named if not re.search(rf"\b{entry.name.upper()}\b", text)] == []
