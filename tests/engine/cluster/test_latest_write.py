"""A table with a primary key ends with each key's latest write, whichever shard and message key it came with."""

import json
from functools import partial
from random import Random

import pytest

from rsqldb_storage.messages import Messages
from tests.engine.cluster.stepping import ElasticStepper
from tests.sql.sandbox import Sandbox, Stepper


def write_at_random(store, random, rows):
    for _ in range(12):
        values, keys = [], []
        for k in random.choices(range(8), k=random.randrange(1, 5)):
            rows[k] = None if random.random() < 0.3 else random.randrange(3)
            values.append(None if rows[k] is None else json.dumps({"k": k, "v": rows[k]}))
            keys.append(str(k) if rows[k] is None else random.choice([None, str(k), f"device {k}"]))
        store.write("t", Messages.of(values, keys), shard=random.choice([None, 0, 1, 2, 3]))


@pytest.mark.parametrize("how", ["at once", "in small steps", "on workers"])
@pytest.mark.parametrize("seed", range(2))
def test_the_latest_write_wins(tmp_path, how, seed):
    random, rows = Random(seed), {}
    with Sandbox(tmp_path) as sandbox:
        sandbox.execute("""CREATE TOPIC t WITH ('shards' = '4', 'compact' = 'true', 'compact.keep-deletes' = '0 s');
            CREATE TABLE t (k INT PRIMARY KEY, v INT)""")
        store, plan = sandbox.database.store, sandbox.plan("SELECT k, v FROM t")
        job = Stepper(sandbox, plan, **({} if how == "at once" else {"max_rows": 3, "restores": True}))
        if how == "on workers":
            job = ElasticStepper(sandbox, plan, max_rows=3)
        for workers in (2, 3, 0):
            write_at_random(store, random, rows)
            expected = sorted((k, v) for k, v in rows.items() if v is not None)
            (partial(job.run, workers, crash=workers == 3) if how == "on workers" else job.settle)()
            assert sorted(job.result().rows()) == expected
        job.close()
        store.release("job query, source 1", "t")
        before = sum(store.size_bytes("t", shard) for shard in range(4))
        store.clean()
        assert sum(store.size_bytes("t", shard) for shard in range(4)) < before
        assert sorted(row for frame in sandbox.execute("SELECT k, v FROM t") for row in frame.rows()) == expected
