"""The large top-N, the dynamic filter and updating sessions stay exact on workers, through moves and crashes."""

from collections import Counter
from importlib import import_module
from random import Random

import pytest

from tests.engine.cluster.test_exactness import ElasticStepper, disturbed, sharded_world
from tests.sql.sandbox import Sandbox
from tests.sql.test_ordered_state import TABLES, comparison, sessions, top_n


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [top_n, comparison, sessions])
def test_the_result_is_that_of_batch_sql(kind, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("rsqldb.sql.optimizer.order_state"), "LARGE_LIMIT", 0)
    random = Random(seed)
    _, ours, theirs = kind(random)
    with Sandbox(tmp_path) as sandbox:
        world = sharded_world(random, sandbox, monkeypatch)
        stepper = ElasticStepper(sandbox, sandbox.plan(ours), **({"piece_bytes": 1} if seed % 2 else {}))
        for _ in range(5):
            world.change(TABLES)
            disturbed(random, stepper)
            assert Counter(stepper.result().rows()) == world.answer(theirs)
