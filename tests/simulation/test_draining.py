"""A job that was drained goes on: its result is that of one run over the rows that it did not find late."""

import json

import pytest

from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from rsqldb_storage.store import Store
from tests.simulation import verdict
from tests.simulation.scenarios import SCENARIOS
from tests.simulation.simulation import Life
from tests.simulation.world import REJECTS, World


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["hop", "session", "cascade", "interval join", "over"])
def test_later_input_neither_repeats_a_window_nor_vanishes(name, seed):
    world = World(seed, SCENARIOS[name])
    world.boot()
    for _ in range(3):
        for _ in range(7):
            world.produce()
        Life(world).drain()
    rejects = [json.loads(value) for _, value in verdict.messages(world.store_of(REJECTS), REJECTS)[0]]
    rejected = {reject["message"].encode() for reject in rejects}
    with Store(background=False) as fresh:
        accepted = 0
        for topic in world.scenario.inputs:
            fresh.create_topic(topic, TopicConfig(shards=world.shards[topic]))
            for shard, messages in enumerate(verdict.messages(world.store_of(topic), topic)):
                values = [value for _, value in messages if value not in rejected]
                fresh.write(topic, Messages.of(values), shard=shard)
                accepted += len(values)
        verdict.run_undisturbed(world.scenario, lambda _: fresh, fresh)
        verdict.check_same_table("out", verdict.messages(world.store_of("out"), "out"), verdict.messages(fresh, "out"))
    assert accepted > len(rejected)
