"""Percentiles and the other statistical aggregates give DuckDB's answers, or stay within their stated error."""

import json
from random import Random

import pytest

from tests.sql.random_queries import spellings
from tests.sql.sandbox import Sandbox, Stepper
from tests.sql.test_against_duckdb import World, start

CALLS = (
    "«PERCENTILE|QUANTILE_CONT»(v, 0.9)",
    "«PERCENTILE|QUANTILE_CONT»(v, 0)",
    "MEDIAN(v)",
    "MEDIAN(DISTINCT v)",
    "MEDIAN(v) FILTER (WHERE s <> 'p')",
    "«MEDIAN(s)|QUANTILE_DISC(s, 0.5)»",
    "«PERCENTILE_DISC|QUANTILE_DISC»(v, 0.3)",
    "«PERCENTILE_DISC(0.25) WITHIN GROUP (ORDER BY v DESC)|QUANTILE_DISC(v, -0.25)»",
    "«APPROX_PERCENTILE|QUANTILE_DISC»(v, 1)",
    "«APPROX_COUNT_DISTINCT(|COUNT(DISTINCT »s)",
    "«COUNT_IF(v > 1)|COUNT(*) FILTER (WHERE v > 1)»",
    "ARG_MAX(v, MOD(v * 3, 7))",
    "MIN_BY(s, s || CAST(v AS STRING))",
    "COVAR_POP(v, k + v)",
    "COVAR_SAMP(v, v * v)",
)
FRAMES = ("", "ORDER BY v NULLS FIRST", "ORDER BY v NULLS LAST RANGE BETWEEN 2 PRECEDING AND 1 FOLLOWING")


def rounded(rows):
    return sorted(repr([round(x, 6) + 0 if isinstance(x, float) else x for x in row]) for row in rows)


def compare(seed, table, sql, folder):
    ours, theirs = spellings(sql)
    with Sandbox(folder) as sandbox:
        world, stepper = World(Random(seed), sandbox), start(seed, sandbox, ours)
        for _ in range(14):
            world.change([table])
            stepper.settle()
            assert rounded(stepper.result().rows()) == rounded(world.answer(theirs).elements())
        stepper.close()


@pytest.mark.parametrize(("seed", "table"), [(0, "a"), (4, "a"), (1, "changes"), (5, "upserts"), (10, "changes")])
def test_in_groups(seed, table, tmp_path):
    calls = [*CALLS, "CORR(v, v * v)", "MODE() WITHIN GROUP (ORDER BY v DESC)", *["MODE(s)"] * (table == "a")]
    key = "" if seed == 1 else "k > 1"
    compare(seed, table, f"SELECT {key or 0}, {', '.join(calls)} FROM {table} {key and 'GROUP BY 1'}", tmp_path)


@pytest.mark.parametrize(("frame", "table"), list(zip(FRAMES, ("changes", "a", "upserts"), strict=True)))
def test_in_frames(frame, table, tmp_path):
    calls = ", ".join(f"{call} OVER (PARTITION BY k > 1 {frame})" for call in CALLS)
    compare(0, table, f"SELECT k, v, {calls} FROM {table}", tmp_path)


def answer(folder, rows, sql, **way):
    folder.mkdir(exist_ok=True)
    with Sandbox(folder) as sandbox:
        sandbox.execute("CREATE TABLE t (n BIGINT, x DOUBLE, s STRING)")
        sandbox.produce("t", list(map(json.dumps, rows)))
        stepper = Stepper(sandbox, sandbox.plan(sql), **way)
        stepper.settle("drain")
        return stepper.result().row(0)


def test_approximations_keep_their_error_at_any_batch_size(tmp_path):
    random, count = Random(1), 30_000
    rows = [{"n": n, "x": random.lognormvariate(0, 3), "s": f"user {n % 5000}"} for n in range(count)]
    sql = """SELECT APPROX_COUNT_DISTINCT(n), APPROX_COUNT_DISTINCT(x), APPROX_COUNT_DISTINCT(s),
        APPROX_PERCENTILE(x, ARRAY[0.07, 0.99]), PERCENTILE_DISC(x, ARRAY[0.07, 0.99]) FROM t"""
    *counts, approximate, exact = whole = answer(tmp_path / "whole", rows, sql)
    assert answer(tmp_path / "in steps", rows, sql, max_rows=1700) == whole
    assert counts == pytest.approx([count, count, 5000], rel=0.03)
    ordered = sorted(row["x"] for row in rows)
    assert exact == [ordered[2099], ordered[29_699]]
    assert approximate == pytest.approx(exact, rel=0.008)
