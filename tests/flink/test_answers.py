"""Compares our results with Flink's recorded answers. What Flink refuses, or fails on, has no answer to compare."""

import json
import re
from collections import Counter
from datetime import datetime, time
from decimal import Context, Decimal
from pathlib import Path

import polars as pl
import pytest

from rsqldb import SqlError
from rsqldb.common.types import TypeKind
from rsqldb.sql.ir.expressions import Column
from tests.flink import expressions, queries
from tests.flink.differences import DIFFERENCES
from tests.rsqldb.sql.functions.harness import TableBinder, checked
from tests.sql.sandbox import Sandbox, Stepper

PAGE = Path(__file__).parents[2] / "docs/reference/flink.md"
READERS = {
    TypeKind.DECIMAL: lambda value: f"{Decimal(value).normalize(Context(prec=38)):f}",
    TypeKind.FLOAT: lambda value: f"{float(value) + 0:.6g}",
    TypeKind.DOUBLE: lambda value: f"{float(value) + 0:.14g}",
    TypeKind.DATE: str,
    TypeKind.TIME: lambda value: str(time.fromisoformat(str(value))),
    TypeKind.TIMESTAMP: lambda value: str(datetime.fromisoformat(str(value))),
    TypeKind.TIMESTAMP_LTZ: lambda value: str(datetime.fromisoformat(str(value))),
    TypeKind.BYTES: lambda value: value.hex() if isinstance(value, bytes) else value,
}


def canonical(value, type_):
    """One form for a value from either engine."""
    if value is None:
        return None
    if type_.kind == TypeKind.ARRAY:
        return [canonical(element, type_.members[0]) for element in value]
    if type_.kind == TypeKind.MAP:
        return sorted(list(map(canonical, entry, type_.members)) for entry in dict(value).items())
    if type_.kind == TypeKind.ROW:
        return list(map(canonical, value.values() if isinstance(value, dict) else value, type_.members))
    return READERS.get(type_.kind, lambda value: value)(value)


def answered(suite):
    answers = suite.recorded()
    assert answers.keys() >= set(suite.items), "record the new answers: python -m tests.flink.record"
    return {item: answers[item] for item in suite.items if "error" not in answers[item]}


def expression_differences(suite, sandbox):
    table, rows = suite.tables["t"], pl.concat(sandbox.execute("SELECT * FROM t"))
    declared = sandbox.plan("SELECT * FROM t").writes[0].columns
    columns = {name: Column(place, type_) for place, (name, type_) in enumerate(declared.items())}
    rows = rows.rename({name: column.name for name, column in columns.items()})
    for sql, answer in answered(suite).items():
        binder = TableBinder(sql, zone=suite.zone)
        binder.columns = columns
        try:
            expression = binder.bound()
        except SqlError as error:
            yield f"{sql} => refused: {error.reason}"
            continue
        if "DECIMAL" in answer["type"] and not answer["type"].startswith(str(expression.type)):
            yield f"{sql} => type {expression.type}, not {answer['type']}"
        outcome = checked(expression, rows)
        for row, flink, ours, reason in zip(
            table.rows, answer["values"], *outcome.to_dict(as_series=False).values(), strict=True
        ):
            flink = json.dumps(canonical(flink, expression.type))
            ours = f"fails: {reason}" if reason else json.dumps(canonical(ours, expression.type))
            if ours != flink:
                yield f"{sql} of {json.dumps(list(row.values()))} => {ours}, not {flink}"


def query_differences(suite, sandbox):
    for number, (sql, answer) in enumerate(answered(suite).items()):
        try:
            plan = sandbox.plan(sql)
        except SqlError as error:
            yield f"{sql} => refused: {error.reason}"
            continue
        stepper = Stepper(sandbox, plan, name=f"query{number}")
        stepper.settle("drain")
        types = plan.writes[0].columns.values()
        ours, flink = (
            Counter(json.dumps(list(map(canonical, row, types))) for row in rows)
            for rows in (stepper.result().rows(), answer["rows"])
        )
        if ours != flink:
            yield f"{sql} => {sorted((ours - flink).elements())}, not {sorted((flink - ours).elements())}"


@pytest.mark.parametrize("suite", [*expressions.SUITES, *queries.SUITES], ids=lambda suite: suite.name)
def test_results_differ_from_flinks_only_as_listed(suite, tmp_path):
    compare = expression_differences if suite in expressions.SUITES else query_differences
    with Sandbox(tmp_path) as sandbox:
        sandbox.execute(";".join([f"SET 'table.local-time-zone' = '{suite.zone}'", *suite.statements(tmp_path)]))
        found = list(compare(suite, sandbox))
    listed = [pattern for by_suite in DIFFERENCES.values() for pattern in by_suite.get(suite.name, ())]
    unlisted = [line for line in found if not any(re.search(pattern, line) for pattern in listed)]
    assert not unlisted, "\n".join(unlisted)
    assert [pattern for pattern in listed if not any(re.search(pattern, line) for line in found)] == []


def test_the_docs_give_every_difference():
    assert [name for name in DIFFERENCES if f"| {name} |" not in PAGE.read_text("utf-8")] == []
