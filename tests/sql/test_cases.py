"""The SQL tests, which are the files in `cases/`.

A case gives `tables` (each with `columns`, the `lines` of its file, and perhaps `options`) and `sql`, which ends in a
SELECT. It then gives the result `rows` as JSON arrays, with the number of `rejects`, or else an `error` pattern.
`ordered` rows must come in their order, `updating` says whether the result may take rows back, and `warning` is a
pattern. Tables at the top of a file serve each of its cases that names them.
"""

import json
import re
import tomllib
from collections import Counter
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pytest

from rsqldb import SqlError
from rsqldb.sql.parser.script import parse_script
from rsqldb_engine.formats.protocols import EncodeOptions
from rsqldb_engine.formats.registry import encoder
from tests.sql.sandbox import Sandbox, Stepper

TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?")
WAYS = {
    "one row a step": {"max_rows": 1},
    "two rows a step": {"max_rows": 2},
    "all at once": {},
    "in the smallest pieces": {"piece_bytes": 1},
    "restored between steps": {"max_rows": 2, "restores": True},
    "with no memory for state": {"max_rows": 1, "memory_limit_bytes": 1},
}


def load():
    for path in sorted((Path(__file__).parent / "cases").glob("*.toml")):
        file = tomllib.loads(path.read_text("utf-8"))
        for case in file["case"]:
            common = {n: table for n, table in file.get("tables", {}).items() if re.search(rf"\b{n}\b", case["sql"])}
            yield pytest.param(
                case | {"tables": common | case.get("tables", {})}, id=f"{path.stem}: {case.get('name', case['sql'])}"
            )


def canonical(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return tuple(map(canonical, value))
    return datetime.fromisoformat(value) if isinstance(value, str) and TIMESTAMP.fullmatch(value) else value


def parse_rows(text):
    return [canonical(json.loads(line, parse_float=Decimal)) for line in text.split("\n") if line.strip()]


def script_of(case, folder):
    statements = []
    for name, table in case["tables"].items():
        (folder / name).write_text(table["lines"], encoding="utf-8")
        options = {"connector": "filesystem", "path": folder / name, "format": "json"} | table.get("options", {})
        listed = ", ".join(f"'{key}' = '{value}'" for key, value in options.items())
        statements.append(f"CREATE TABLE {name} ({table['columns']}) WITH ({listed})")
    return ";\n".join([*statements, case["sql"]])


def printed(frame, zone):
    lines = encoder(EncodeOptions(dict(frame.schema), {"format": "json"}, zone, for_people=True)).encode(frame)
    return parse_rows(b"\n".join(lines.messages.values.to_list()).decode())


@pytest.mark.parametrize("case", list(load()))
def test_case(case, tmp_path):
    if "error" in case:
        with Sandbox(tmp_path) as sandbox, pytest.raises(SqlError, match=case["error"]) as refusal:
            sandbox.execute(script_of(case, tmp_path))
        assert refusal.value.place
        return
    for way, options in WAYS.items():
        (tmp_path / way).mkdir()
        with Sandbox(tmp_path / way) as sandbox:
            *before, last = parse_script(script_of(case, tmp_path))
            sandbox.execute(before)
            plan = sandbox.plan(last.body)
            stepper = Stepper(sandbox, plan, **options)
            stepper.settle("drain")
            rows, wanted = printed(stepper.result(), plan.settings.zone), parse_rows(case["rows"])
            assert rows == wanted if case.get("ordered") else Counter(rows) == Counter(wanted), way
            assert len(sandbox.rejects()) == case.get("rejects", 0), (way, sandbox.rejects())
    assert plan.writes[0].updating == case.get("updating", plan.writes[0].updating)
    assert re.search(case.get("warning", ""), "\n".join([*plan.warnings, *sandbox.listener.said]))
