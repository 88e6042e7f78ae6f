"""Random row patterns over random rows, compared with a plain recursive matcher."""

import json
import random
from collections import Counter
from fractions import Fraction

import pytest

import rsqldb
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.operators.patterns import matcher
from tests.sql.sandbox import Sandbox, Stepper

NAMES = "ABC"
QUANTIFIERS = {
    "": (1, 1),
    "*": (0, None),
    "+": (1, None),
    "?": (0, 1),
    "{2}": (2, 2),
    "{2,}": (2, None),
    "{,2}": (0, 2),
}
SKIPS = ["PAST LAST ROW", "TO NEXT ROW", "TO LAST B", "TO FIRST B"]


def values(path, name=None):
    return [row["v"] for variable, row in path if name in (None, variable)]


def known(path, name=None):
    return [value for value in values(path, name) if value is not None]


def nth(items, place):
    return items[place] if -len(items) <= place < len(items) else None


def less(a, b):
    return a is not None and b is not None and a < b


def mean(items):
    return Fraction(sum(items), len(items)) if items else None


def minus(a, b):
    return None if a is None or b is None else a - b


def gap(a, b):
    return minus(a, b) and abs(a - b)


# X is the variable that is being defined, and the path ends with its row.
CONDITIONS = {
    "X.v < 5": lambda path, x: less(values(path)[-1], 5),
    "v > 2": lambda path, x: less(2, values(path)[-1]),
    "X.v > PREV(X.v)": lambda path, x: less(path[-1][1]["before"], values(path)[-1]),
    "X.v - 2 < LAST(A.v)": lambda path, x: less(minus(values(path)[-1], nth(values(path, "A"), -1)), 2),
    "LAST(X.v, 1) IS NULL OR X.v > LAST(X.v, 1)": lambda path, x: (
        (earlier := nth(values(path, x), -2)) is None or less(earlier, values(path)[-1])
    ),
    "ABS(X.v - FIRST(v)) < 4": lambda path, x: less(gap(values(path)[-1], values(path)[0]), 4),
    "SUM(X.v) < 14": lambda path, x: bool(known(path, x)) and sum(known(path, x)) < 14,
    "AVG(v) < 5.5": lambda path, x: less(mean(known(path)), 5.5),
    "AVG(X.d) > 3.3": lambda path, x: less(Fraction(33, 10), mean(known(path, x))),
    "MAX(X.s) < '7' AND COUNT(*) < 6": lambda path, x: less(max(known(path, x), default=None), 7) and len(path) < 6,
    "NOT (X.s = FIRST(s, 1))": lambda path, x: bool(gap(values(path)[-1], nth(values(path), 1))),
    "TIMESTAMPDIFF(SECOND, FIRST(ts), X.ts) < 4": lambda path, x: path[-1][1]["ts"] - path[0][1]["ts"] < 4000,
    "COUNT(DISTINCT v) < 4": lambda path, x: len(set(known(path))) < 4,
    "POWER(X.v - FIRST(v), 2) < 16": lambda path, x: less(gap(values(path)[-1], values(path)[0]), 4),
}
MEASURES = (
    "FIRST(id) AS head, LAST(id) AS tail, LAST(B.id, 1) AS b,"
    " FINAL SUM(A.v) AS a, COUNT(C.*) AS c, CLASSIFIER() AS name"
)


def random_pattern(rng, depth=0):
    """Its text, and its alternatives: each a list of a variable or a group, its counts, and whether it is greedy."""
    texts, choices = [], []
    for _ in range(rng.choice([1, 1, 1, 2])):
        parts, words = [], []
        for _ in range(rng.randint(1, 3)):
            text, body = (
                random_pattern(rng, depth + 1) if depth < 1 and rng.random() < 0.25 else [rng.choice(NAMES)] * 2
            )
            quantifier = rng.choice(list(QUANTIFIERS))
            greedy = not quantifier or rng.random() < 0.7
            words.append(text + quantifier + "?" * (not greedy))
            parts.append((body, *QUANTIFIERS[quantifier], greedy))
        texts.append(" ".join(words))
        choices.append(parts)
    if any(all(least == 0 for _, least, _, _ in parts) for parts in choices):
        return random_pattern(rng, depth)
    return f"({' | '.join(texts)})", choices


def ways(body, path, extend):
    """The longer paths by which a variable or a group matches, the preferred first."""
    if isinstance(body, str):
        yield from extend(path, body)
    else:
        for parts in body:
            yield from ways_of_sequence(parts, 0, path, extend)


def ways_of_sequence(parts, taken, path, extend):
    if not parts:
        yield path
        return
    body, least, most, greedy = parts[0]
    if isinstance(body, str) and (least, most) == (0, 1) and any(later[1] for later in parts[1:]):
        greedy = False
    if taken >= least and not greedy:
        yield from ways_of_sequence(parts[1:], 0, path, extend)
    longer = list(ways(body, path, extend)) if taken != most else []
    for each in longer:
        yield from ways_of_sequence(parts, taken + 1, each, extend)
    is_possessive = isinstance(body, str) and most != 1
    if taken >= least and greedy and not (longer and is_possessive):
        yield from ways_of_sequence(parts[1:], 0, path, extend)


def expected(rows, pattern, conditions, skip, within_ms, all_rows):
    for key in {row["k"] for row in rows}:
        own = sorted((row for row in rows if row["k"] == key), key=lambda row: row["ts"])
        own = [row | {"before": before["v"]} for row, before in zip(own, [{"v": None}, *own], strict=False)]
        start = 0
        while start < len(own):

            def extend(path, name, rest=own[start:]):
                if len(path) < len(rest) and rest[len(path)]["ts"] - rest[0]["ts"] < within_ms:
                    longer = [*path, (name, rest[len(path)])]
                    if name not in conditions or CONDITIONS[conditions[name]](longer, name):
                        yield longer

            path = next(ways(pattern, [], extend), None)
            if path is None:
                start += 1
                continue
            total = sum(known(path, "A")) if known(path, "A") else None
            for length in range(1 if all_rows else len(path), len(path) + 1):
                part = path[:length]
                b = nth([row["id"] for name, row in part if name == "B"], -2)
                yield key, part[0][1]["id"], part[-1][1]["id"], b, total, len(values(part, "C")), part[-1][0]
            places = [place for place, (name, _) in enumerate(path) if name == "B"] or [len(path)]
            start += max(dict(zip(SKIPS, [len(path), 1, places[-1], places[0]], strict=True))[skip], 1)


@pytest.mark.parametrize("seed", range(90))
def test_matches_are_those_of_a_recursive_search(seed, tmp_path):
    rng = random.Random(seed)
    text = ""
    while not all(name in text for name in NAMES):
        text, pattern = random_pattern(rng)
    conditions = {name: rng.choice(list(CONDITIONS)) for name in NAMES if name == "A" or rng.random() < 0.9}
    definitions = [f"{name} AS {condition.replace('X.', name + '.')}" for name, condition in conditions.items()]
    skip = rng.choice(SKIPS[: 3 if text.lstrip("(").startswith("B") else 4])
    within_s, all_rows = rng.choice([0, 0, 3, 8]), rng.random() < 0.3
    kind, clause = [
        ("watermark", ", WATERMARK FOR ts AS ts - INTERVAL '3' SECOND"),
        ("no watermark", ""),
        ("upserts", ", PRIMARY KEY (id) NOT ENFORCED"),
    ][seed % 3]
    with Sandbox(tmp_path) as sandbox:
        sandbox.execute(f"CREATE TABLE t (id INT, k INT, v INT, d DECIMAL(6, 2), s STRING, ts TIMESTAMP(3){clause})")
        query = f"""
            SELECT k, head, tail, b, a, c, name FROM t MATCH_RECOGNIZE (
                PARTITION BY k ORDER BY ts MEASURES {MEASURES} {"ALL ROWS PER MATCH" * all_rows}
                AFTER MATCH SKIP {skip} PATTERN {text} {f"WITHIN INTERVAL '{within_s}' SECOND" * bool(within_s)}
                DEFINE {", ".join(definitions)}
            )"""
        options = rng.choice([{}, {"restores": True}, {"piece_bytes": 256}, {"memory_limit_bytes": 1}])
        stepper, table, number = Stepper(sandbox, sandbox.plan(query, use="view"), **options), {}, 0
        for _ in range(6):
            rows = []
            for _ in range(rng.randint(1, 16)):
                number, v = number + 1, rng.choice([None, *range(10)])
                is_update = kind == "upserts" and table and rng.random() < 0.2
                row = {"id": rng.choice(list(table)) if is_update else number, "k": rng.choice([1, 1, None]), "v": v}
                ts = 1000 * (number // 2 + rng.randint(0, 2 if kind == "watermark" or rng.random() < 0.9 else 20))
                rows.append(row | {"d": v, "s": None if v is None else str(v), "ts": ts})
                table.pop(row["id"], None)
                table[row["id"]] = rows[-1]
            sandbox.produce("t", [json.dumps(row) for row in rows])
            stepper.settle()
            wanted = Counter(
                expected(list(table.values()), pattern, conditions, skip, 1000 * within_s or 10**9, all_rows)
            )
            assert kind == "watermark" or Counter(stepper.result().rows()) == wanted, query
        stepper.settle("drain")
        assert Counter(stepper.result().rows()) == wanted, query
        assert stepper.plan.writes[0].updating == (kind != "watermark")
        assert not sandbox.rejects()


def started(sandbox, clause):
    sandbox.execute("CREATE TABLE t (k INT, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts)")
    return Stepper(sandbox, sandbox.plan(f"SELECT * FROM t MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts {clause})"))


def test_within_decides_a_quiet_key_by_the_watermark(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        stepper = started(
            sandbox,
            "MEASURES COUNT(*) AS n AFTER MATCH SKIP PAST LAST ROW"
            " PATTERN (A{2,}) WITHIN INTERVAL '5' SECOND DEFINE A AS v = 1",
        )
        for k, v, ts, result in [(1, 1, 0, []), (1, 1, 1000, []), (2, 0, 4999, []), (2, 0, 5000, [(1, 2)])]:
            sandbox.produce("t", [json.dumps({"k": k, "v": v, "ts": ts})])
            stepper.settle()
            assert stepper.result().rows() == result
        stepper.close()


def test_a_long_run_that_fails_is_searched_once(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        stepper = started(
            sandbox, "MEASURES COUNT(*) AS n PATTERN ((A | B)+ C) DEFINE A AS v < 2, B AS v < 2, C AS v = 3"
        )
        runs = [*[1] * 100_000, 2, 1, 3]
        sandbox.produce("t", [f'{{"k": 1, "v": {v}, "ts": {ts}}}' for ts, v in enumerate(runs)])
        stepper.settle("drain")
        assert stepper.result().rows() == [(1, 2)]


def test_a_partial_match_has_a_limit(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        stepper = started(sandbox, "MEASURES COUNT(*) AS n PATTERN (A+ B) DEFINE A AS v = 1")
        sandbox.produce("t", ['{"k": 1, "v": 1, "ts": 1}'] * (matcher.MAX_MATCH_ROWS + 1))
        with pytest.raises(JobError, match=r"more than 1,000,000 rows.*WITHIN"):
            stepper.settle("drain")


def test_a_quantifier_is_no_parameter():
    with rsqldb.connect() as db:
        query = """
            SELECT n FROM (VALUES (1), (2), (3)) t (v) MATCH_RECOGNIZE (
                ORDER BY v MEASURES COUNT(*) + ? AS n PATTERN ((A B?)+? C) DEFINE C AS v = ?
            ) ORDER BY n LIMIT ?"""
        assert list(db.query(query, parameters=[10, 3, 1]).to_polars()["n"]) == [12]
