"""A random query, cut at random places into stored results, gives the answer of the whole query and of DuckDB.

RSQLDB_SEEDS=0:2000 runs other seeds, and more of them.
"""

import os
from collections import Counter
from datetime import datetime, timedelta
from random import Random

import duckdb
import pytest

import rsqldb
from tests.sql.random_queries import TIMED_TABLES, Queries, TimedQueries, spellings

SEEDS = range(*map(int, os.environ.get("RSQLDB_SEEDS", "0:40").split(":")))
COLUMNS = "k INT, v INT, s STRING"
WATERMARK = ", WATERMARK FOR ts AS ts - INTERVAL '3' SECOND"


class Cuts:
    """Stores parts of a query, each under a name that DuckDB knows as a view."""

    def __init__(self, random):
        self.random = random
        self.parts = []

    def maybe(self, query, declared=None):
        """`declared` has the columns of a table that could take its rows."""
        if self.random.random() < 0.35:
            return f"({query})"
        kind = self.random.choice(("MATERIALIZED VIEW", "TABLE", *["INSERT"] * bool(declared)))
        self.parts.append((f"cut{len(self.parts)}", kind, query, declared, self.random.choice((1, 1, 3))))
        return self.parts[-1][0]

    def statements(self, *, stored):
        """With `stored` off, the parts are plain views, whose names begin with `plain_`."""
        for name, kind, query, declared, shards in self.parts:
            ours = spellings(query)[0]
            if not stored:
                yield f"CREATE VIEW plain_{name} AS {ours.replace('cut', 'plain_cut')}"
            elif kind == "MATERIALIZED VIEW":
                yield f"CREATE MATERIALIZED VIEW {name} AS {ours}"
            else:
                yield f"CREATE TOPIC {name} WITH ('shards' = '{shards}')"
                fill = f"({declared}); INSERT INTO {name}" if kind == "INSERT" else "AS"
                yield f"CREATE TABLE {name} {fill} {ours}"


class CutQueries(TimedQueries):
    def __init__(self, random, cuts, watermark):
        super().__init__(random, lambda: f"SELECT * FROM {cuts.maybe(self.timed())} t")
        self.cuts = cuts
        self.watermark = watermark

    def table(self):
        table = super().table()
        for _ in range(self.pick(1, 1, 2)):
            table = self.cuts.maybe(f"SELECT * FROM {table} t", f"{COLUMNS}, ts TIMESTAMP(3){self.watermark}")
        return table

    def windowed(self, table, time="ts"):
        if time != "ts":
            table = self.cuts.maybe(table[1:-1])
        rows = super().windowed(table, time)
        return self.cuts.maybe(f"SELECT * FROM {rows} t") if self.watermark and self.pick(True, False) else rows

    def timed(self):
        """A temporal join needs a WATERMARK."""
        return super().timed() if self.watermark else self.pick(self.fixed_windows, self.fixed_windows, self.sessions)()


class Pipeline:
    def __init__(self, seed, folder, settings=""):
        self.random = random = Random(seed)
        self.folder = folder
        self.watermark = WATERMARK if seed % 4 else ""
        self.cuts = Cuts(random)
        timed = CutQueries(random, self.cuts, self.watermark)
        self.query = Queries(random, timed.leaf).query(depth=random.choice((0, 0, 1)))
        self.shards = {table: random.choice((1, 2, 4)) for table in TIMED_TABLES}
        self.newest_s = dict.fromkeys(TIMED_TABLES, 9)
        self.oracle = duckdb.connect(config={"threads": 1})
        self.oracle.execute("SET TimeZone = 'UTC'")
        ours = spellings(self.query)[0]
        statements = [f"SET 'batch.max-rows' = '{random.choice((2, 1000))}'", *filter(None, [settings])]
        for table, shards in self.shards.items():
            self.oracle.execute(f"CREATE TABLE {table} ({COLUMNS}, ts TIMESTAMP)")
            statements.append(f"CREATE TOPIC {table} WITH ('shards' = '{shards}')")
            statements.append(f"CREATE TABLE {table} ({COLUMNS}, ts TIMESTAMP(3){self.watermark})")
        for name, _, query, *_ in self.cuts.parts:
            self.oracle.execute(f"CREATE VIEW {name} AS {spellings(query)[1]}")
        statements += [*self.cuts.statements(stored=True), f"CREATE MATERIALIZED VIEW stacked AS {ours}"]
        statements += self.cuts.statements(stored=False)
        statements.append(f"CREATE MATERIALIZED VIEW whole AS {ours.replace('cut', 'plain_cut')}")
        self.script = ";\n".join(statements)
        print(self.script)
        self.db = rsqldb.connect(folder)

    def restart(self):
        self.db.close()
        self.db = rsqldb.connect(self.folder)
        self.db.execute(self.script)

    def produce(self, table):
        """Rows are out of order by up to 3 s, and by more where no WATERMARK promises otherwise."""
        random = self.random
        for _ in range(random.choice((1, 3, 8))):
            self.newest_s[table] += random.choice((0, 0, 1, 2, 6))
            ts = datetime(1970, 1, 1) + timedelta(
                seconds=self.newest_s[table] - random.randrange(4 if self.watermark else 10)
            )
            row = {
                "k": random.choice((0, 1, 2, None)),
                "v": random.randrange(-1, 6),
                "s": random.choice("pq"),
                "ts": str(ts),
            }
            self.oracle.execute(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", list(row.values()))
            # Of two versions with one time, the later counts, which only their shard can tell.
            self.db.produce(table, [row | {"key": str(row["k" if table == "views" else "v"])}], key="key")

    def rows(self, name):
        return Counter(map(tuple, self.db.query(f"SELECT * FROM {name}")))

    def run(self):
        self.db.execute(self.script)
        for _ in range(6):
            stalled = self.random.choice((None, None, *TIMED_TABLES))
            for table in TIMED_TABLES:
                if table != stalled:
                    self.produce(table)
            if self.random.random() < 0.2:
                self.restart()
            if self.watermark:
                assert self.rows("stacked") == self.rows("whole")
        for job in (*(name for name, *_ in self.cuts.parts), "stacked", "whole"):
            self.db.execute(f"STOP JOB {job} WITH DRAIN")
        expected = Counter(self.oracle.execute(spellings(self.query)[1]).fetchall())
        assert self.rows("stacked") == expected
        assert self.rows("whole") == expected
        assert self.rows("sys.rejects") == Counter()


def check(seed, folder, monkeypatch, settings=""):
    pipeline = Pipeline(seed, folder, settings)
    # Every pause then outlasts the default idle timeout, as a stall of minutes would. No probe waits for such versions.
    if seed % 2 and "SYSTEM_TIME" not in pipeline.script:
        monkeypatch.setattr("rsqldb.connectors.factory.DEFAULT_IDLE_TIMEOUT_US", 1)
    try:
        pipeline.run()
    finally:
        pipeline.db.close()


@pytest.mark.parametrize("seed", SEEDS)
def test_pipeline(seed, tmp_path, monkeypatch):
    check(seed, tmp_path / "data", monkeypatch)
