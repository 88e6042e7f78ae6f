"""A result that follows the clock must equal, at any instant, what a bare SELECT gives at that instant."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from random import Random

import pytest

from rsqldb.common.errors import SqlError
from rsqldb.sql.plan.properties.clock import follows_clock
from rsqldb_engine.runtime.task import open_task
from tests.sql import sandbox as sandboxes
from tests.sql.sandbox import Sandbox, Stepper

TABLES = """
    CREATE TABLE events (k INT, v INT, ts TIMESTAMP_LTZ(3), wall TIMESTAMP(3), ms BIGINT, d DATE);
    CREATE TABLE users (k INT PRIMARY KEY, v INT, ts TIMESTAMP_LTZ(3));
    CREATE VIEW aged AS SELECT k, v, NOW() - ts AS age FROM events;
"""
SECOND, HOUR = timedelta(seconds=1), timedelta(hours=1)
RECENT = "NOW() - INTERVAL '3' SECOND"
QUERIES = [
    f"SELECT k, v FROM events WHERE ts > {RECENT} AND v > 0",
    f"SELECT k, ts FROM users WHERE ts BETWEEN {RECENT} AND NOW()",
    f"SELECT v FROM users WHERE NOT (ts < {RECENT} OR ts >= NOW() + INTERVAL '2' SECOND) OR v = 1",
    f"SELECT k, COUNT(*) FROM events GROUP BY k HAVING MAX(ts) <= {RECENT}",
    f"SELECT COUNT(*) FILTER (WHERE ts > {RECENT}), SUM(CASE WHEN ts <= NOW() THEN v ELSE -1 END) FROM events",
    f"SELECT e.v, u.v FROM events e JOIN users u ON e.k = u.k AND e.ts > {RECENT} WHERE u.ts < NOW()",
    f"SELECT e.v, u.v FROM events e LEFT JOIN users u ON e.k = u.k AND u.ts > {RECENT} AND e.ts < NOW()",
    f"SELECT e.v, u.v FROM events e, users u WHERE e.k = u.k AND GREATEST(e.ts, u.ts) > {RECENT}",
    f"SELECT k FROM users u WHERE NOT EXISTS (SELECT 1 FROM events e WHERE e.k = u.k AND e.ts > {RECENT})",
    "SELECT a.k, b.v FROM aged a JOIN aged b ON a.k = b.k AND a.age < INTERVAL '2' SECOND"
    " WHERE b.age > a.v * INTERVAL '1' SECOND",
    "SELECT u.k FROM users u LEFT JOIN aged a ON a.k = u.k WHERE a.age IS NULL OR a.age < INTERVAL '2' SECOND",
    "SELECT k FROM events WHERE TIMESTAMPDIFF(SECOND, ts, NOW()) IN (0, 2) OR ms / 1000 = UNIX_TIMESTAMP() + 1",
    "SELECT k FROM events WHERE ts > NOW() - v * INTERVAL '1' SECOND AND wall < FLOOR(LOCALTIMESTAMP TO SECOND)",
    "SELECT k, LISTAGG(CAST(v AS STRING)), LAST_VALUE(v) FROM (SELECT k, v FROM events WHERE ts < NOW()) GROUP BY k",
    f"SELECT k, ts FROM events WHERE ts BETWEEN {RECENT} AND NOW() ORDER BY k LIMIT 3",
    f"SELECT k FROM events WHERE ts > (SELECT {RECENT})",
]


class World:
    def __init__(self, sandbox, monkeypatch, start):
        self.sandbox, self.now = sandbox, start
        monkeypatch.setattr(sandboxes, "open_task", partial(open_task, clock=self.now_us))
        self._answers = 0

    def now_us(self):
        return (self.now - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)

    def add(self, table, k, v, at):
        wall = at.replace(tzinfo=None).isoformat(" ", "milliseconds")
        row = {"k": k, "v": v, "ts": wall + "Z", "wall": wall, "ms": int(at.timestamp() * 1000), "d": wall[:10]}
        self.sandbox.produce(table, [json.dumps(row)])

    def follow(self, query, **options):
        return Stepper(self.sandbox, self.sandbox.plan(f"{query} EMIT CHANGES"), **options)

    def check(self, job, query):
        self._answers += 1
        answer = Stepper(self.sandbox, self.sandbox.plan(query), name=f"answer{self._answers}")
        answer.settle("drain")
        job.settle()
        assert Counter(job.result().rows()) == Counter(answer.result().rows()), self.now
        return job.result().rows()


@pytest.fixture
def world(tmp_path, monkeypatch):
    with Sandbox(tmp_path) as sandbox:
        sandbox.execute(TABLES)
        yield World(sandbox, monkeypatch, datetime(2025, 1, 1, tzinfo=UTC))


def state_rows(job):
    return sum(node.state_rows for node in job._run.report().nodes)


@pytest.mark.parametrize("query", QUERIES)
def test_it_equals_the_bare_select_at_every_instant(world, query):
    random = Random(query)
    job, results = world.follow(query, restores=QUERIES.index(query) % 2), set()
    for turn in range(10):
        for table in random.choices(["events", "users"], k=5 * (turn < 7 and turn != 3)):
            world.add(table, random.randrange(4), random.randrange(4), world.now + random.randrange(-4, 4) * SECOND)
        results.add(frozenset(Counter(world.check(job, query)).items()))
        world.now += random.choice([SECOND, SECOND, SECOND / 2, 2 * SECOND])
    job.close()
    assert len(results) > 1


@pytest.mark.parametrize(
    ("zone", "start", "stride", "condition"),
    [
        ("Europe/Paris", "2025-10-25 23:40", HOUR / 3, "wall > LOCALTIMESTAMP - INTERVAL '2' HOUR"),
        (
            "UTC",
            "2025-03-28 12:00",
            8 * HOUR,
            "ts - INTERVAL '28' DAY > NOW() - INTERVAL '1' MONTH",
        ),
        ("America/Lima", "2025-01-31 00:00", 7 * HOUR, "DATE_FORMAT(ts, 'yyyyMMdd') = DATE_FORMAT(NOW(), 'yyyyMMdd')"),
        ("UTC", "2024-12-31 00:00", 7 * HOUR, "CAST(d AS STRING) = CAST(CURRENT_DATE AS STRING)"),
        ("Asia/Tokyo", "2025-01-01 00:00", 7 * HOUR, "d = CURRENT_DATE OR d = CURRENT_DATE - INTERVAL '2' DAY"),
    ],
)
def test_the_calendar_and_clocks_that_are_put_back(world, zone, start, stride, condition):
    world.sandbox.execute(f"SET 'table.local-time-zone' = '{zone}'")
    world.now = datetime.fromisoformat(start).replace(tzinfo=UTC)
    for k in range(-6, 6):
        world.add("events", k, 0, world.now + k * stride)
    job = world.follow(query := f"SELECT k FROM events WHERE {condition}")
    results = []
    for _ in range(10):
        results.append(set(world.check(job, query)))
        world.now += stride
    job.close()
    assert any(later - earlier for earlier, later in pairwise(results))
    assert any(earlier - later for earlier, later in pairwise(results))


@pytest.mark.parametrize("condition", [f"ts > {RECENT}", "TIMESTAMPDIFF(SECOND, ts, NOW()) < 3"])
def test_a_row_leaves_at_its_microsecond_and_is_freed_also_by_the_join(world, condition):
    world.add("events", 1, 1, world.now)
    world.add("events", 2, 1, world.now - HOUR)
    job = world.follow(f"SELECT k FROM events JOIN (VALUES (1), (2)) AS known (k) USING (k) WHERE {condition}")
    job.settle()
    held = state_rows(job)
    world.now += 3 * SECOND - timedelta(microseconds=1)
    assert not job._run.step()
    assert job.result().rows() == [(1,)]
    world.now += timedelta(microseconds=1)
    job.settle()
    assert (job.result().rows(), held, state_rows(job)) == ([], 4, 2)
    job.close()


def test_a_row_is_rejected_while_its_condition_fails(world):
    world.add("users", 1, 0, world.now)
    job = world.follow("SELECT k FROM users WHERE CASE WHEN ts >= NOW() THEN 1 / v > 0 ELSE TRUE END")
    job.settle()
    assert (job.result().rows(), len(world.sandbox.rejects())) == ([], 1)
    world.now += SECOND
    job.settle()
    job.close()
    assert (job.result().rows(), world.sandbox.rejects()) == ([(1,)], [])


@pytest.mark.parametrize(
    "query",
    [
        "SELECT k FROM events WHERE HOUR(ts) = HOUR(NOW())",
        "SELECT k FROM events WHERE CAST(wall AS TIME) < CURRENT_TIME",
        "SELECT k FROM events WHERE DATE_FORMAT(ts, 'dd.MM.yyyy') = DATE_FORMAT(NOW(), 'dd.MM.yyyy')",
        "SELECT k FROM events WHERE v * UNIX_TIMESTAMP() > ms",
        "SELECT CASE WHEN ts > NOW() THEN NOW() END FROM events",
        "SELECT k FROM aged GROUP BY k HAVING MIN(age) > INTERVAL '1' SECOND",
        "SELECT k FROM users u WHERE EXISTS (SELECT 1 FROM events e WHERE e.k = u.k AND LEAST(e.ts, u.ts) > NOW())",
    ],
)
def test_what_cannot_be_kept_current_is_refused_but_answered_once(world, query):
    with pytest.raises(SqlError, match=r"cannot be kept current.*PROCTIME\(\)"):
        world.sandbox.plan(f"{query} EMIT CHANGES")
    assert not follows_clock(world.sandbox.plan(query).outputs)


@pytest.mark.parametrize(
    ("statement", "moves"),
    [
        (f"INSERT INTO out SELECT k, v FROM events WHERE ts > {RECENT}", False),
        (f"INSERT INTO out SELECT k, SUM(v) FROM events WHERE ts > {RECENT} GROUP BY k", True),
        (f"INSERT INTO out SELECT k, v FROM users WHERE ts > {RECENT}", True),
        ("INSERT INTO out SELECT k, v FROM users WHERE ts > PROCTIME() - INTERVAL '3' SECOND", False),
    ],
)
def test_only_a_job_whose_result_updates_follows_the_clock(world, statement, moves):
    (plan,) = world.sandbox.execute(f"CREATE TABLE out (k INT PRIMARY KEY, v INT); EXPLAIN {statement}")
    assert ("Temporal filter" in plan.item()) == moves
