"""Every SQL case and random queries on workers, with rescales and crashes, give what one process gives."""

from collections import Counter
from itertools import cycle
from random import Random

import pytest

from rsqldb.sql.parser.script import parse_script
from rsqldb_engine.cluster.planning import assignments
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from tests.engine.cluster.stepping import IS_LONG, ElasticStepper
from tests.sql import test_against_duckdb as against_duckdb
from tests.sql import test_cases as cases
from tests.sql.random_queries import TABLES, TIMED_TABLES, Queries, TimedQueries, spellings
from tests.sql.sandbox import Sandbox

CASES = [case for case in cases.load() if "error" not in case.values[0]]
SEEDS = range(150 if IS_LONG else 6)


def on_topics(case, sandbox, folder):
    """Workers read topics. A table with options of its own stays a file, which the leader reads."""
    files = {name: table for name, table in case["tables"].items() if "options" in table}
    topics = {name: table for name, table in case["tables"].items() if name not in files}
    for name, table in topics.items():
        sandbox.produce(name, [line for line in table["lines"].split("\n") if line.strip()])
        sandbox.execute(f"CREATE TABLE {name} ({table['columns']})")
    return cases.script_of(case | {"tables": files}, folder)


def check_case(case, folder, script_in, run):
    with Sandbox(folder) as sandbox:
        *before, last = parse_script(script_in(sandbox))
        sandbox.execute(before)
        stepper = run(sandbox, plan := sandbox.plan(last.body))
        rows, wanted = cases.printed(stepper.result(), plan.settings.zone), cases.parse_rows(case["rows"])
        assert Counter(rows) == Counter(wanted)
        assert len(sandbox.rejects()) == case.get("rejects", 0), sandbox.rejects()


def at_once(workers, sandbox, plan):
    stepper = ElasticStepper(sandbox, plan)
    stepper.run(workers, "drain")
    return stepper


def rescaled_between_steps(sandbox, plan):
    stepper, counts = ElasticStepper(sandbox, plan, max_rows=2), cycle((0, 3, 2, 0, 1, 3))
    while stepper.run(next(counts), "drain", steps=1):
        pass
    return stepper


@pytest.mark.parametrize("workers", [1, 2, 3] if IS_LONG else [3])
@pytest.mark.parametrize("case", CASES[:: 1 if IS_LONG else 2])
def test_case(case, workers, tmp_path):
    check_case(case, tmp_path, lambda sandbox: on_topics(case, sandbox, tmp_path), lambda *it: at_once(workers, *it))


@pytest.mark.parametrize("case", CASES if IS_LONG else CASES[1::8])
def test_case_rescaled_between_steps(case, tmp_path):
    check_case(case, tmp_path, lambda sandbox: on_topics(case, sandbox, tmp_path), rescaled_between_steps)


@pytest.mark.parametrize("case", CASES[:: 1 if IS_LONG else 15])
def test_case_from_files(case, tmp_path):
    check_case(case, tmp_path, lambda sandbox: cases.script_of(case, tmp_path), lambda *it: at_once(2, *it))


def sharded_world(random, sandbox, monkeypatch):
    """Changes and views have one shard, as their order counts. Half the seeds find every table too large to copy."""
    store = sandbox.database.store
    for topic in ("a", "b", "upserts", "clicks"):
        store.create_topic(topic, TopicConfig(shards=3))
    sandbox.produce = lambda topic, values, keys=None: (
        store.create_topic(topic, exist_ok=True),
        store.write(topic, Messages.of(values, keys=keys)),
    )
    monkeypatch.setattr(assignments, "SMALL_MESSAGES", random.choice((-1, 1000)))
    return against_duckdb.World(random, sandbox)


def disturbed(random, stepper):
    stepper.run(random.choice((0, 1, 2, 2, 3, 3, 4)), crash=random.random() < 0.4)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_query(seed, tmp_path, monkeypatch):
    random = Random(seed)
    ours, theirs = spellings(Queries(random).query(depth=random.choice((1, 2, 3))))
    print(ours)
    with Sandbox(tmp_path) as sandbox:
        world = sharded_world(random, sandbox, monkeypatch)
        stepper = ElasticStepper(
            sandbox, sandbox.plan(ours), **({}, {"piece_bytes": 1}, {}, {"memory_limit_bytes": 1})[seed % 4]
        )
        for _ in range(6):
            world.change(TABLES)
            disturbed(random, stepper)
            assert Counter(stepper.result().rows()) == world.answer(theirs)
        assert sandbox.rejects() == []


@pytest.mark.parametrize("seed", SEEDS)
def test_query_on_event_time(seed, tmp_path, monkeypatch):
    random = Random(seed)
    ours, theirs = spellings(Queries(random, TimedQueries(random).timed).query(depth=random.choice((0, 0, 0, 1))))
    print(ours)
    with Sandbox(tmp_path) as sandbox:
        world = sharded_world(random, sandbox, monkeypatch)
        stepper = ElasticStepper(sandbox, sandbox.plan(ours + " EMIT CHANGES" * (random.random() < 0.25)))
        for _ in range(6):
            world.change(TIMED_TABLES * 2)
            disturbed(random, stepper)
        stepper.run(2, "drain")
        assert Counter(stepper.result().rows()) == world.answer(theirs)
        assert sandbox.rejects() == []
