"""Golden plans: each file in `plans/` holds queries, with the plan after every optimizer pass that changed it.

RSQLDB_RECORD=1 writes the plans anew; read the difference before you commit it.
"""

import os
import re
from pathlib import Path

import pytest

from rsqldb.sql import planner
from rsqldb.sql.optimizer import PASSES
from rsqldb.sql.plan.describe import describe_plan
from rsqldb.sql.plan.graph import nodes_of
from rsqldb.sql.plan.stored import nodes_to_plain
from tests.sql.sandbox import Sandbox

FOLDER = Path(__file__).parent / "plans"
QUERY = re.compile(r"^> (.*)$", re.MULTILINE)
TABLES = """
    CREATE TABLE bids (item INT, price INT, note STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '4' SECOND);
    CREATE TABLE views (item INT, ms BIGINT);
    CREATE TABLE items (
        id INT, name STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts, PRIMARY KEY (id) NOT ENFORCED
    );
    CREATE TABLE counts (n BIGINT);
    CREATE MATERIALIZED VIEW totals AS SELECT item, note, SUM(price) AS total FROM bids GROUP BY item, note;
"""


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as opened:
        opened.execute(TABLES)
        yield opened


def story(plan):
    outputs = plan.logical
    parts = {"bound": describe_plan(outputs)}
    for step in PASSES:
        outputs = step(outputs)
        if (text := describe_plan(outputs)) != list(parts.values())[-1]:
            parts[step.__name__] = text
    return "".join(f"\n{name}:\n{text}\n" for name, text in parts.items())


@pytest.mark.parametrize("name", [step.__name__ for step in PASSES if step.__name__ != "number_columns"])
def test_pass(name, sandbox):
    path = FOLDER / f"{name}.txt"
    told = "\n".join(f"> {sql}\n{story(sandbox.plan(sql))}" for sql in QUERY.findall(path.read_text("utf-8")))
    if os.environ.get("RSQLDB_RECORD"):
        path.write_text(told, "utf-8")
    assert f"\n{name}:\n" in told
    assert told == path.read_text("utf-8")


def test_a_query_always_gets_the_same_columns(sandbox):
    sql = "SELECT item, COUNT(DISTINCT price + 1) FROM bids GROUP BY item"
    assert nodes_to_plain(sandbox.plan(sql).outputs) == nodes_to_plain(sandbox.plan(sql).outputs)


@pytest.mark.parametrize(
    ("calls", "arguments", "filters"),
    [
        ("COUNT(DISTINCT LOWER(note)), COUNT(DISTINCT LOWER(note)) FILTER (WHERE price > 1)", 1, 1),
        ("SUM(price * 2) FILTER (WHERE price > 1), COUNT(*) FILTER (WHERE price > 1)", 1, 1),
        ("SUM(price * 2) OVER (ORDER BY ts), MAX(price * 2) OVER (ORDER BY ts)", 1, 0),
        ("SUM(price * 2), MAX(price * 3)", 2, 0),
        ("MIN(RAND()) FILTER (WHERE RAND() > 0.5), MAX(RAND()) FILTER (WHERE RAND() > 0.5)", 2, 2),
    ],
)
def test_calls_read_one_column_for_equal_expressions_unless_random(calls, arguments, filters, sandbox):
    nodes = nodes_of(sandbox.plan(f"SELECT {calls} FROM bids").outputs)
    planned = [call for node in nodes for call in getattr(node, "calls", ())]
    assert len({call.argument for call in planned} - {None}) == arguments
    assert len({call.filter for call in planned} - {None}) == filters


def test_explain_says_what_each_operator_keeps(sandbox):
    sql = "SELECT item, SUM(price) FROM bids GROUP BY item, TUMBLE(ts, INTERVAL '1' HOUR)"
    text = planner.explain(sandbox.plan(sql))
    assert re.findall("== (.*) ==", text) == ["Logical plan", "Optimized plan", "Topology"]
    assert "keeps a row for each group; freed when its window closes" in text


@pytest.mark.parametrize(
    ("changed", "same_meaning", "same_state"),
    [
        ("select item,  sum(price) AS total from bids group by item /* why */ having SUM(price) > 1", True, True),
        ("SELECT item, SUM(price) AS total FROM bids GROUP BY item HAVING SUM(price) > 5", False, True),
        ("SELECT item + 1, SUM(price) * 2 FROM bids GROUP BY item", False, True),
        ("SELECT item, MAX(price) AS total FROM bids GROUP BY item HAVING MAX(price) > 1", False, False),
        ("SELECT price, SUM(item) AS total FROM bids GROUP BY price HAVING SUM(item) > 1", False, False),
        ("SELECT item, SUM(price + 1) AS total FROM bids GROUP BY item", False, False),
    ],
)
def test_a_changed_query_keeps_its_state_only_if_that_means_the_same(changed, same_meaning, same_state, sandbox):
    plan = sandbox.plan("SELECT item, SUM(price) AS total FROM bids GROUP BY item HAVING SUM(price) > 1")
    old, new = planner.unpack(planner.pack(plan)), sandbox.plan(changed)
    assert (planner.same_meaning(old, new), planner.same_state(old, new)) == (same_meaning, same_state)


def test_a_plan_of_a_newer_release_is_refused(sandbox, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(planner, "PLAN_FORMAT", planner.PLAN_FORMAT + 1)
        stored = planner.pack(sandbox.plan("SELECT item FROM bids"))
    with pytest.raises(planner.Error, match="newer RSQLDB"):
        planner.unpack(stored)


def test_views_that_each_use_the_last_twice_plan_in_linear_size(sandbox):
    steps = [f"v{n + 1} AS (SELECT a.item FROM v{n} a JOIN v{n} b ON a.item = b.item)" for n in range(25)]
    plan = sandbox.plan(f"WITH v0 AS (SELECT item FROM bids), {', '.join(steps)} SELECT * FROM v25")
    assert len(nodes_to_plain(plan.outputs)) < 100


def test_a_query_that_stacks_too_many_operators_is_refused(sandbox):
    steps = [f"v{n + 1} AS (SELECT DISTINCT item FROM v{n})" for n in range(300)]
    with pytest.raises(planner.SqlError, match="at most 250 operators"):
        sandbox.plan(f"WITH v0 AS (SELECT item FROM bids), {', '.join(steps)} SELECT * FROM v300")


def test_a_predicate_does_not_grow_with_each_view_that_it_passes(sandbox):
    steps = [f"v{n + 1} AS (SELECT COALESCE(note, UPPER(note), LOWER(note)) AS note FROM v{n})" for n in range(12)]
    first = "v0 AS (SELECT note FROM bids JOIN views USING (item))"
    plan = sandbox.plan(f"WITH {first}, {', '.join(steps)} SELECT * FROM v12 WHERE note > ''")
    assert len(describe_plan(plan.outputs)) < 20_000
