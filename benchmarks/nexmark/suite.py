"""The Nexmark queries, and how to run one through `rsqldb`."""

import re
import sys
from pathlib import Path

HERE = Path(__file__).parent
RSQLDB = [sys.executable, "-m", "rsqldb_cli"]
TABLES = (HERE / "tables.sql").read_text()


def read_queries(name: str) -> dict[str, str]:
    return dict(re.findall(r"^-- ([pq]\d+):[^\n]*\n(.*?);", (HERE / name).read_text(), re.M | re.S))


QUERIES = read_queries("queries.sql")
WITH_PATTERNS = QUERIES | read_queries("patterns.sql")
"""Nexmark has no row patterns. Ours run only when they are named, and DuckDB cannot run them."""


def command(sql: str, data: Path, scratch: Path) -> list[str]:
    script = scratch / "job.sql"
    script.write_text(f"{TABLES}\n{sql}\n")
    return [*RSQLDB, "run", str(script), "--var", f"data={data}"]
