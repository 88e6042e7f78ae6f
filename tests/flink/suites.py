"""Suites of expressions or of whole queries over given rows, with Flink's recorded answers."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

ANSWERS = Path(__file__).with_name("answers")


@dataclass(frozen=True)
class Table:
    columns: str
    """As in CREATE TABLE, so it may have a WATERMARK."""
    rows: list[dict]
    """Each becomes a line of JSON."""


@dataclass(frozen=True)
class Suite:
    """Whole queries. An answer is the query's final rows, in any order."""

    name: str
    tables: dict[str, Table]
    items: list[str]
    zone: str = "UTC"

    def statements(self, folder):
        """Writes the tables' files, and gives the statements that declare them, which both engines take."""
        statements = []
        for name, table in self.tables.items():
            path = folder / f"{self.name}.{name}.json"
            path.write_text("".join(json.dumps(row) + "\n" for row in table.rows))
            options = f"'connector' = 'filesystem', 'path' = '{path}', 'format' = 'json'"
            statements.append(f"CREATE TABLE {name} ({table.columns}) WITH ({options})")
        return statements

    @property
    def digest(self):
        return hashlib.sha256(repr((self.tables, self.zone)).encode()).hexdigest()[:16]

    def recorded(self):
        """Flink's answers by item. Those for other rows do not count."""
        path = ANSWERS / f"{self.name}.jsonl"
        head, *answers = map(json.loads, path.read_text("utf-8").splitlines()) if path.exists() else [{}]
        return {answer.pop("sql"): answer for answer in answers} if head.get("input") == self.digest else {}

    def record(self, answers):
        lines = [{"input": self.digest}, *({"sql": item, **answers[item]} for item in self.items)]
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        (ANSWERS / f"{self.name}.jsonl").write_text(text, "utf-8")


class ExpressionSuite(Suite):
    """Expressions over the table `t`. An answer is a type, and a value for each row."""

    @classmethod
    def of(cls, name, columns, rows, expressions, zone="UTC"):
        """`columns` maps names to types, and each row is a tuple."""
        declared = ", ".join(f"{column} {type_}" for column, type_ in columns.items())
        table = Table(declared, [dict(zip(columns, row, strict=True)) for row in rows])
        return cls(name, {"t": table}, list(dict.fromkeys(expressions)), zone)
