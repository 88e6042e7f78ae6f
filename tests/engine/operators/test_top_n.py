from collections import Counter
from itertools import count
from random import Random

import polars as pl
import pytest

from rsqldb_engine.core.batch import SHARD_WATERMARK
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.time import END_OF_TIME, Trigger, WatermarkLag
from rsqldb_engine.operators.ranking.top_n import TopN
from tests.engine.operators.change_streams import BATCH_SIZES, Changes, Driver, frame

SCHEMA = {"part": pl.Int64(), "score": pl.Float64(), "name": pl.String(), "id": pl.Int64()}
COLUMNS = list(SCHEMA)
RANKINGS = ("row_number", "rank", "dense_rank")
NAMES = ["a common prefix, then 1", "a common prefix, then 2", "b", "", None]


def driver(*, output_updating=True, carried=(), **options):
    defaults = {"partition": ["part"], "order": [], "ranking": "row_number", "limit": 1, "rank": None}
    defaults |= {"updating": False, "closing": None, "first_wins": False, "ttl_us": None}
    top = TopN(schema=SCHEMA, **(defaults | options))
    return Driver(top, [*COLUMNS, *([top.rank] if top.rank else []), *carried], updating=output_updating)


def random_options(random, ranking):
    names = random.sample(["score", "name", "part"], random.randint(0, 3))
    if ranking == "row_number":
        names.append("id")
    limit = random.choice([1, 1, 2, 4, 30])
    return {
        "partition": random.choice([["part"], ["part"], []]),
        "order": [SortKey(name, random.random() < 0.5, random.random() < 0.5) for name in names],
        "ranking": ranking,
        "limit": limit,
        "rank": random.choice([None, "place"]),
    }


def stream(random, updating, make_part=None):
    ids = count()

    def make_row():
        part = make_part() if make_part else random.choice([1, 1, 1, 2, 3, None])
        return part, random.choice([-1.5, 0.0, 2.0, 2.25, float("inf"), None]), random.choice(NAMES), next(ids)

    return Changes(random, SCHEMA, make_row, updating)


def expected(rows, top):
    for key in reversed(top.order):
        place = COLUMNS.index(key.column)
        nulls = [row for row in rows if row[place] is None]
        others = sorted((r for r in rows if r[place] is not None), key=lambda r, p=place: r[p], reverse=key.descending)
        rows = others + nulls if key.nulls_last else nulls + others
    result, seen = Counter(), {}
    for row in rows:
        values = tuple(row[COLUMNS.index(key.column)] for key in top.order)
        ahead = seen.setdefault(row[0] if top.partition else None, [])
        ahead.append(values)
        rank = {"row_number": len(ahead), "rank": ahead.index(values) + 1, "dense_rank": len(set(ahead))}[top.ranking]
        if rank <= top.limit:
            result[(*row, rank) if top.rank else row] += 1
    return result


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("updating", [False, True])
@pytest.mark.parametrize("ranking", RANKINGS)
def test_equals_a_full_sort_after_every_step(ranking, updating, seed):
    random = Random(f"{ranking} {updating} {seed}")
    run, rows = driver(updating=updating, **random_options(random, ranking)), stream(random, updating)
    for _ in range(10):
        changes = run.step(rows.batch(BATCH_SIZES[seed % len(BATCH_SIZES)]))
        assert run.result == expected(rows.rows, run.operator)
        assert len({row for row, _ in changes}) == len(changes), "a row that stays is removed and added again"


@pytest.mark.parametrize("ranking", RANKINGS)
def test_equal_rows_of_an_updating_input_each_take_a_place(ranking):
    random = Random(ranking)
    rows = Changes(random, SCHEMA, lambda: (1, float(random.randint(0, 4)), "a", 0), True)
    order = [SortKey("score"), SortKey("name"), SortKey("id")]
    run = driver(updating=True, ranking=ranking, order=order, limit=3, rank="place")
    for _ in range(20):
        run.step(rows.batch(6))
        assert run.result == expected(rows.rows, run.operator)


@pytest.mark.parametrize("size", BATCH_SIZES)
@pytest.mark.parametrize("limit", [1, 5, 0])
def test_the_first_rows_win_for_good(limit, size):
    run = driver(first_wins=True, limit=limit, rank="place", output_updating=False)
    rows = stream(Random(size), False)
    for _ in range(10):
        run.step(rows.batch(size))
        assert run.result == expected(rows.rows, run.operator)


def test_the_first_rows_carry_their_watermark():
    run = driver(first_wins=True, output_updating=False, carried=[SHARD_WATERMARK])
    rows = [(2, 0.0, "a", 0, 10), (1, 0.0, "b", 1, 20), (2, 0.0, "c", 2, 30)]
    assert run.step(frame({**SCHEMA, SHARD_WATERMARK: pl.Int64()}, rows)) == [(rows[0], 1), (rows[1], 1)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("early", [False, True])
def test_a_partition_closes_and_is_freed(early, seed):
    random, watermark_us = Random(seed), 0
    options = random_options(random, RANKINGS[seed % 3]) | {"partition": ["part"]}
    run = driver(closing=Trigger("part", WatermarkLag(), early), output_updating=early, **options)
    rows = stream(random, False, lambda: watermark_us + random.randint(0, 3))
    for _ in range(10):
        batch = rows.batch(12)
        watermark_us += random.randint(0, 2)
        run.step(batch, watermark_us=watermark_us)
        assert run.result == expected([row for row in rows.rows if early or row[0] < watermark_us], run.operator)
    run.step(None, watermark_us=run.operator.latest_timer_us() or END_OF_TIME)
    assert run.result == expected(rows.rows, run.operator)
    assert run.rows_held("top") == 0


def test_a_partition_closes_by_the_clock():
    run = driver(
        closing=Trigger("part", WatermarkLag(processing_time=True)), order=[SortKey("id")], output_updating=False
    )
    run.step(frame(SCHEMA, [(10, 0.0, "a", 2), (10, 0.0, "b", 1)]), now_us=5)
    assert run.step(None, now_us=run.operator.wake_at_us()) == [((10, 0.0, "b", 1), 1)]


def test_an_append_only_input_leaves_only_the_top_rows_in_the_state():
    run = driver(order=[SortKey("id", descending=True)], limit=3)
    for start in range(0, 500, 100):
        run.step(frame(SCHEMA, [(number % 2, 0.0, "a", number) for number in range(start, start + 100)]))
    assert run.rows_held("top") == 6


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("updating", [False, True])
def test_retracts_only_what_it_wrote_when_rows_expire(updating, seed):
    random = Random(seed)
    run = driver(updating=updating, ttl_us=2, **random_options(random, RANKINGS[seed % 3]))
    rows = stream(random, updating)
    for now_us in range(25):
        run.step(rows.batch(4), now_us=now_us)
    run.step(None, now_us=100)
    assert run.rows_held("top") == 0
