"""Random statements from several threads give what some order of them gives in a model that takes one at a time."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import pytest

import rsqldb
from tests.server.serving import served

TABLES, VIEWS = ("t0", "t1"), ("m0", "m1")
REFUSED = "refused"


@dataclass(frozen=True)
class Model:
    tables: dict = field(default_factory=dict)
    """Each table's variant of columns."""
    views: dict = field(default_factory=dict)
    """What each view reads."""
    sums: dict = field(default_factory=dict)
    """By topic, which outlasts its table."""

    def apply(self, kind, name, other):
        """Gives the outcome and the next model."""
        known = {**self.tables, **self.views}
        if kind == "select":
            return self.sum_of(name) if name in known else REFUSED, self
        if kind == "insert" and name in known:
            return None, replace(self, sums={**self.sums, name: self.sums.get(name, 0) + other})
        if kind == "create" and known.get(name, other) == other and (name in TABLES or other in known):
            scope = "tables" if name in TABLES else "views"
            return None, replace(self, **{scope: {**getattr(self, scope), name: other}})
        if kind == "drop" and name in known and name not in self.views.values():
            return None, replace(self, tables=without(self.tables, name), views=without(self.views, name))
        return REFUSED, self

    def sum_of(self, name):
        return self.sum_of(self.views[name]) if name in self.views else self.sums.get(name, 0)


def without(mapping, key):
    return {other: value for other, value in mapping.items() if other != key}


def random_statement(rng):
    table, view = rng.choice(TABLES), rng.choice(VIEWS)
    columns, source, value = rng.choice(["a INT", "a INT, b INT"]), rng.choice([*TABLES, "m0"]), rng.randint(1, 10**6)
    source = table if source == view else source
    return rng.choice(
        [
            (f"CREATE TABLE {table} ({columns})", ("create", table, columns)),
            (f"DROP TABLE {table}", ("drop", table, None)),
            (f"CREATE MATERIALIZED VIEW {view} AS SELECT SUM(a) AS a FROM {source}", ("create", view, source)),
            (f"CREATE MATERIALIZED VIEW {view} AS SELECT SUM(a) AS a FROM {source}", ("create", view, source)),
            (f"DROP MATERIALIZED VIEW {view}", ("drop", view, None)),
            (f"INSERT INTO {table} (a) VALUES ({value})", ("insert", table, value)),
            (f"SELECT COALESCE(SUM(a), 0) FROM {view}", ("select", view, None)),
        ]
    )


def outcome_of(db, sql):
    try:
        result = db.execute(sql)
    except rsqldb.SqlError:
        return REFUSED
    except rsqldb.Error as fault:
        assert "was dropped" in str(fault)  # A query that was too slow counts as coming after the DROP.
        return REFUSED
    return None if result is None else next(iter(result))[0]


def models_after(model, statements, outcomes):
    for order in itertools.permutations(zip(statements, outcomes, strict=True)):
        reached = model
        for (_, effect), outcome in order:
            expected, reached = reached.apply(*effect)
            if expected != outcome:
                break
        else:
            yield reached


def check(db, seed, rounds, threads=4):
    rng, models, barrier = random.Random(seed), [Model()], threading.Barrier(threads)

    def send(statement):
        barrier.wait()
        return outcome_of(db, statement[0])

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(rounds):
            statements = [random_statement(rng) for _ in range(threads)]
            outcomes = list(pool.map(send, statements))
            names = sorted(row[0] for row in db.query("SHOW TABLES"))
            jobs = sorted((row["job"], row["reads"], row["status"]) for row in db.query("SHOW JOBS"))
            before, models = models, []
            for after in (after for model in before for after in models_after(model, statements, outcomes)):
                fits = names == sorted([*after.tables, *after.views])
                if fits and jobs == sorted((*view, "running") for view in after.views.items()) and after not in models:
                    models.append(after)
            assert models, (before, statements, outcomes, names, jobs)


@pytest.mark.parametrize("seed", [1, 2])
def test_threads_on_one_connection(tmp_path, seed):
    with rsqldb.connect(tmp_path / "d" if seed % 2 else None) as db:
        check(db, seed, rounds=50)


def test_clients_of_a_server(tmp_path):
    with served(tmp_path) as api, rsqldb.connect(api.url) as db:
        check(db, seed=3, rounds=30)
