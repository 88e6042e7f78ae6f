#!/usr/bin/env python3
"""Compare the result of each Nexmark query on `rsqldb run` with DuckDB's batch answer (PyPI: duckdb).

usage: check.py DATA_DIR [qN ...]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
from suite import QUERIES, TABLES, command, read_queries

DEPENDS_ON_CLOCK = {"q12"}
BATCH_FORMS = read_queries("oracle.sql")
WINDOW = re.compile(r"TABLE\((?:TUMBLE|HOP)\(TABLE (\w+), DESCRIPTOR\(`dateTime`\), (.*?)\)\)")
MACROS = """
CREATE MACRO date_format(t, pattern) AS
    strftime(t, CASE pattern WHEN 'yyyy-MM-dd' THEN '%Y-%m-%d' ELSE '%H:%M' END);
CREATE MACRO split_index(text, mark, i) AS string_split(text, mark)[i + 1];
CREATE MACRO match_or_null(text, pattern, i) AS
    CASE WHEN regexp_matches(text, pattern) THEN regexp_extract(text, pattern, i) END;
"""


def table_columns() -> dict[str, dict[str, str]]:
    bodies = re.findall(r"CREATE TABLE (\w+) \((.*?)\)\s+WITH", TABLES, re.S)
    return {name: dict(re.findall(r"(\w+)`? (BIGINT|STRING|TIMESTAMP)", body)) for name, body in bodies}


def load(data: Path) -> duckdb.DuckDBPyConnection:
    db = duckdb.connect()
    db.execute(MACROS)
    for name, columns in table_columns().items():
        db.execute(f"CREATE TABLE {name} AS FROM read_json(?, columns = {columns})", [str(data / f"{name}.jsonl")])
    return db


def windowed(call: re.Match[str]) -> str:
    seconds = [int(number) for number in re.findall(r"\d+", call[2])]
    slide, size = seconds[0], seconds[-1]
    return f"""(
        SELECT *, time_bucket(to_seconds({slide}), dateTime, TIMESTAMP '1970-01-01') - to_seconds(back) AS window_start,
            window_start + to_seconds({size}) AS window_end
        FROM {call[1]}, range(0, {size}, {slide}) AS steps(back))"""


def batch_sql(name: str) -> str:
    translated = WINDOW.sub(windowed, QUERIES[name]).replace("`", '"').replace("REGEXP_EXTRACT", "match_or_null")
    return BATCH_FORMS.get(name, translated)


def difference(db: duckdb.DuckDBPyConnection, name: str, output: Path) -> str | None:
    db.execute(f"CREATE OR REPLACE TABLE wanted AS {batch_sql(name)}")
    columns = {column: kind for column, kind, *_ in db.execute("DESCRIBE wanted").fetchall()}
    db.execute(f"CREATE OR REPLACE TABLE got AS FROM read_json(?, format = 'nd', columns = {columns})", [str(output)])
    listed = ", ".join(f'"{column}"' + ("::FLOAT" if kind == "DOUBLE" else "") for column, kind in columns.items())
    missing, surplus = (
        db.execute(f"SELECT {listed} FROM {one} EXCEPT ALL SELECT {listed} FROM {other}").fetchall()
        for one, other in (("wanted", "got"), ("got", "wanted"))
    )
    if missing or surplus:
        return f"{len(missing)} rows missing, {len(surplus)} surplus, such as {missing[:1]} and {surplus[:1]}"[:500]
    return None


def fault(db: duckdb.DuckDBPyConnection, name: str, data: Path) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "result.jsonl")
        with output.open("wb") as file:
            call = [*command(QUERIES[name] + ";", data, Path(scratch)), "--format", "jsonl"]
            done = subprocess.run(call, stdout=file, stderr=subprocess.PIPE, text=True)
        return f"exit {done.returncode}: {done.stderr[-300:]}" if done.returncode else difference(db, name, output)


def main(data: Path, names: list[str]) -> int:
    db = load(data)
    names = names or [name for name in QUERIES if name not in DEPENDS_ON_CLOCK]
    errors = [f"{name}: {found}" for name in names if (found := fault(db, name, data))]
    print(*errors, f"{len(names) - len(errors)} passed, {len(errors)} failed", sep="\n")
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]) if len(sys.argv) > 1 else __doc__)
