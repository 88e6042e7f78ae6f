"""Whatever the layout, a collection answers as a plain list would. STATE_SEEDS=2000 runs a longer search."""

import os

import pytest

from rsqldb_engine.state import index
from rsqldb_engine.state.job import JobState
from tests.engine.state.model import Trial

SEEDS = int(os.environ.get("STATE_SEEDS", 40))


def run_trial(seed, disk):
    trial = Trial(seed)
    limit = trial.random.choice([None, None, 1, 20_000])
    state = JobState("job", disk=disk, memory_limit_bytes=limit)
    trial.open(state.scope(0))
    saved = None
    for _ in range(20):
        state.begin_step(trial.tick())
        for _ in range(3):
            trial.act()
        if saved is not None and trial.random.random() < 0.7:
            # The steps since the snapshot must not show in it.
            snapshot, rows, now_us = saved
            state.write(snapshot)
            saved = None
            if trial.random.random() < 0.5:
                state.close()
                state = JobState("job", disk=disk, memory_limit_bytes=limit)
                trial.open(state.scope(0))
                trial.rows, trial.now_us = rows, now_us
                trial.check_all()
        if trial.random.random() < 0.3:
            saved = state.snapshot(None), list(trial.rows), trial.now_us
    trial.check_all()
    state.close()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_answers_equal_a_plain_list(seed, disk, miniature):
    run_trial(seed, disk)


@pytest.mark.parametrize("seed", range(SEEDS, SEEDS + SEEDS // 4))
def test_answers_do_not_rest_on_the_hash(seed, disk, miniature, monkeypatch):
    true_hash = index.hash_rows
    monkeypatch.setattr(index, "hash_rows", lambda *given: true_hash(*given) >> 63 << 63)
    run_trial(seed, disk)
