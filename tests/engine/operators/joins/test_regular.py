from collections import Counter
from random import Random

import polars as pl
import pytest

from rsqldb_engine.operators.joins import search
from rsqldb_engine.operators.joins.regular import Join
from rsqldb_engine.operators.joins.side import Side
from tests.engine.operators.change_streams import Changes, Driver, frame
from tests.engine.operators.joins import reference

LEFT = {"lk": pl.String(), "lv": pl.Int64()}
RIGHT = {"rk": pl.String(), "rv": pl.Int64()}
UPDATING = [(False, False), (True, False), (False, True), (True, True)]


def driver(kind, updating, condition="none", *, keyed=True, null_safe=False, ttl_us=None):
    outputs = reference.output_columns(kind, LEFT, RIGHT)
    join = Join(
        kind=kind,
        left=Side(LEFT, ["lk"] * keyed, updating[0]),
        right=Side(RIGHT, ["rk"] * keyed, updating[1]),
        null_safe=[null_safe] * keyed,
        condition=reference.CONDITIONS[condition],
        outputs=outputs,
        mark="found" if kind == "mark" else None,
        ttl_us=ttl_us,
        labels={name: name for name in (*LEFT, *RIGHT)},
    )
    return Driver(join, outputs + ["found"] * (kind == "mark"), updating=any(updating) or kind not in ("inner", "semi"))


def streams(random, updating):
    def make_row():
        return random.choice(["hot", "hot", "a", "b", "c", "d", None]), random.choice([0, 1, 2, 3, 4, None])

    return Changes(random, LEFT, make_row, updating[0]), Changes(random, RIGHT, make_row, updating[1])


@pytest.mark.parametrize("condition", reference.CONDITIONS)
@pytest.mark.parametrize("updating", UPDATING)
@pytest.mark.parametrize("kind", reference.KINDS)
def test_equals_nested_loops_after_every_step(kind, updating, condition):
    for size, keyed, null_safe in ((1, True, False), (3, False, False), (6, True, True), (16, True, False)):
        left, right = streams(Random(f"{kind} {updating} {condition} {size}"), updating)
        run = driver(kind, updating, condition, keyed=keyed, null_safe=null_safe)

        def meet(one, other, keyed=keyed, null_safe=null_safe):
            return not keyed or reference.equal_keys(one, other, null_safe)

        for _ in range(9):
            run.step(left.batch(size), right.batch(size))
            result, rejects = reference.join(kind, left.rows, right.rows, meet, condition, len(RIGHT))
            assert run.result == result
            if kind in ("semi", "anti", "mark"):  # Equal right rows are tried once.
                assert run.rejects.keys() == rejects.keys()
            else:
                assert run.rejects == rejects


@pytest.mark.parametrize("kind", ["full", "anti"])
def test_slices_do_not_show_in_the_output_or_its_order(kind, monkeypatch):
    logs = []
    for most_pairs in (10**6, 7):
        monkeypatch.setattr(search, "MAX_PAIRS", most_pairs)
        left, right = streams(Random(1), (True, True))
        run = driver(kind, (True, True), "failing")
        for _ in range(8):
            run.step(left.batch(20), right.batch(20))
        logs.append(run.log)
    assert logs[0] == logs[1]


@pytest.mark.parametrize("updating", UPDATING)
@pytest.mark.parametrize("kind", reference.KINDS)
def test_retracts_only_what_it_wrote_when_rows_expire(kind, updating):
    left, right = streams(Random(f"{kind} {updating}"), updating)
    run = driver(kind, updating, "plain" if kind in ("left", "anti") else "none", ttl_us=3)
    for now_us in range(25):
        run.step(left.batch(5), right.batch(5), now_us=now_us)
    run.step(None, None, now_us=100)
    assert run.rows_held("left", "right") == 0


def test_a_partner_that_is_updated_causes_no_pad():
    run = driver("left", (False, True))
    assert run.step(frame(LEFT, [("a", 1)]), frame(RIGHT, [("a", 1)], [1])) == [(("a", 1, "a", 1), 1)]
    changes = run.step(None, frame(RIGHT, [("a", 1), ("a", 2)], [-1, 1]))
    assert changes == [(("a", 1, "a", 1), -1), (("a", 1, "a", 2), 1)]


def test_a_semi_join_of_append_only_inputs_keeps_only_right_keys_and_waiting_rows():
    run = driver("semi", (False, False))
    run.step(frame(LEFT, [("a", 1), ("b", 1)]), None)
    run.step(frame(LEFT, [("a", 2)]), frame(RIGHT, [("a", value) for value in range(100)]))
    assert (run.rows_held("left"), run.rows_held("right")) == (1, 1)


@pytest.mark.parametrize("updating", [False, True])
def test_counts_rows_that_have_no_columns(updating):
    side = Side({}, [], updating)
    join = Join(
        kind="full", left=side, right=side, null_safe=[], condition=None, outputs=[], mark=None, ttl_us=None, labels={}
    )
    run = Driver(join, [], updating=True)
    run.step(frame({}, [()] * 3, [1] * 3 if updating else None), None)
    assert run.result == Counter({(): 3})
    run.step(None, frame({}, [()] * 2, [1] * 2 if updating else None))
    assert run.result == Counter({(): 6})
