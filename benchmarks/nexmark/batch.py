"""The Nexmark queries on DuckDB, in one batch over the same JSON files.

DuckDB keeps no state, takes no checkpoint and has no result before the end, so it shows what the work costs at least.
"""

import re
import time
from pathlib import Path
from statistics import median

import duckdb
from check import MACROS, batch_sql, table_columns

_BY_PROCESSING_TIME = """
    SELECT bidder, COUNT(*), TIME_BUCKET(INTERVAL 10 SECOND, NOW()::TIMESTAMP) AS since, since + INTERVAL 10 SECOND
    FROM bid GROUP BY ALL
"""


def over_files(name: str) -> str:
    """The query that checks our answer, adapted to tables that are views of files."""
    if name == "q12":
        return _BY_PROCESSING_TIME
    sql = batch_sql(name)
    if "rowid" in sql:
        return re.sub(r"\bFROM bid\b", "FROM (SELECT *, ROW_NUMBER() OVER () AS rowid FROM bid)", sql)
    if name == "q7":  # It names the bids twice, and need decode them only once.
        return f"WITH bid AS MATERIALIZED (SELECT * EXCLUDE (channel, url) FROM main.bid) {sql}"
    return sql


def duckdb_seconds(data: Path, names: list[str], rounds: int) -> dict[str, float | None]:
    """`EXPLAIN ANALYZE` computes every column of the result, and drops it."""
    with duckdb.connect(config={"autoinstall_known_extensions": False, "preserve_insertion_order": False}) as db:
        db.execute(f"SET enable_progress_bar = false; {MACROS}")
        for table, columns in table_columns().items():
            db.execute(
                f"CREATE VIEW {table} AS FROM read_json('{data}/{table}.jsonl', format = 'nd', columns = {columns})"
            )

        def once(name: str) -> float:
            started = time.monotonic()
            db.execute(f"EXPLAIN ANALYZE {over_files(name)}").fetchall()
            return time.monotonic() - started

        return {name: median(once(name) for _ in range(rounds)) for name in names}
