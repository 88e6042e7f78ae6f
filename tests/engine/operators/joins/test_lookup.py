from collections import Counter
from random import Random

import polars as pl
import pytest

from rsqldb_engine.core.batch import SHARD_WATERMARK, WEIGHT
from rsqldb_engine.operators.joins.lookup import LookupJoin
from rsqldb_engine.operators.joins.side import Side
from tests.engine.operators.change_streams import BATCH_SIZES, Changes, Driver, frame
from tests.engine.operators.joins import reference

PROBE = {"lk": pl.String(), "lv": pl.Int64()}
TABLE = {"rk": pl.String(), "rv": pl.Int64()}


def driver(kind, table, updating=False, condition="none", ttl_us=None, carried=()):
    join = LookupJoin(
        kind=kind,
        probe=Side(PROBE, ["lk"], updating),
        table=Side(TABLE, ["rk"], table == "updating"),
        latest_only=table == "latest",
        condition=reference.CONDITIONS[condition],
        outputs=[*PROBE, *TABLE],
        ttl_us=ttl_us,
        labels={name: name for name in (*PROBE, *TABLE)},
    )
    return Driver(join, [*PROBE, *TABLE, *carried], updating=updating)


def streams(random, table, updating):
    def make_row():
        return random.choice(["hot", "hot", "a", "b", "c", "d", None]), random.choice([0, 1, 2, 3, 4, None])

    return Changes(random, PROBE, make_row, updating), Changes(random, TABLE, make_row, table == "updating")


@pytest.mark.parametrize("condition", ["none", "failing"])
@pytest.mark.parametrize("updating", [False, True])
@pytest.mark.parametrize("table", ["latest", "all", "updating"])
@pytest.mark.parametrize("kind", ["inner", "left"])
def test_each_probe_sees_the_table_of_its_step(kind, table, updating, condition):
    for size in BATCH_SIZES:
        probes, changes = streams(Random(f"{kind} {table} {size}"), table, updating)
        run = driver(kind, table, updating, condition)
        answers, unmatched = [], 0
        for _ in range(8):
            batch = probes.batch(size)
            run.step(batch, changes.batch(min(size, 6)))
            rows = list({row[0]: row for row in changes.rows}.values()) if table == "latest" else changes.rows
            if batch is not None and updating:
                for row in batch.filter(pl.col(WEIGHT) < 0).drop(WEIGHT).rows():
                    answers.remove(next(answer for answer in answers if answer[0] == row))
                batch = batch.filter(pl.col(WEIGHT) > 0).drop(WEIGHT)
            for row in [] if batch is None else batch.rows():
                answers.append((row, *reference.join(kind, [row], rows, reference.equal_keys, condition, len(TABLE))))
                unmatched += not answers[-1][1]
            assert run.result == sum((result for _, result, _ in answers), Counter())
            assert run.rejects == sum((rejects for _, _, rejects in answers), Counter())
            assert run.counts["unmatched"] == unmatched


def test_a_left_join_keeps_the_probes_order_and_their_watermarks():
    run = driver("left", "latest", carried=[SHARD_WATERMARK])
    probes = frame({**PROBE, SHARD_WATERMARK: pl.Int64()}, [("b", 1, 10), ("a", 2, 20), (None, 3, 30)])
    rows = [row for row, _ in run.step(probes, frame(TABLE, [("a", 7), (None, 8), ("a", 9)]))]
    assert rows == [("b", 1, None, None, 10), ("a", 2, "a", 9, 20), (None, 3, None, None, 30)]


@pytest.mark.parametrize("table", ["latest", "updating"])
def test_retracts_only_what_it_wrote_when_rows_expire(table):
    probes, changes = streams(Random(table), table, True)
    run = driver("left", table, True, "failing", ttl_us=3)
    for now_us in range(30):
        run.step(probes.batch(6), changes.batch(6), now_us=now_us)
    run.step(None, None, now_us=100)
    assert run.rows_held("table", "ledger", "written", "rejected") == 0
