"""Conditions on the clock, on workers."""

from functools import partial, partialmethod
from random import Random

import pytest

from rsqldb_engine.cluster.rescale import Rescaler
from tests.engine.cluster.stepping import ElasticStepper
from tests.sql import test_moving_clock
from tests.sql.test_moving_clock import QUERIES, SECOND

world = test_moving_clock.world


@pytest.mark.parametrize("query", [QUERIES[1], QUERIES[4], QUERIES[5]])
def test_timers_survive_crashes_and_move_between_workers(world, monkeypatch, query):
    monkeypatch.setattr(Rescaler, "open", partialmethod(Rescaler.open, clock=world.now_us))
    random, job = Random(query), ElasticStepper(world.sandbox, world.sandbox.plan(f"{query} EMIT CHANGES"))
    for turn, workers in enumerate((2, 2, 3, 0, 2, 1)):
        job.settle = partial(job.run, workers, crash=turn % 3 == 0)
        for table in random.choices(["events", "users"], k=12 * (turn < 3)):
            world.add(table, random.randrange(6), random.randrange(4), world.now + random.randrange(-3, 3) * SECOND)
        world.check(job, query)
        world.now += SECOND
