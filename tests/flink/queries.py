"""The suites of whole queries."""

import random

from tests.flink.suites import Suite, Table


def readings(seed, count):
    """Rows in the order of their times, no two of which are equal."""
    chance = random.Random(seed)
    rows = [
        {"k": chance.choice("ab"), "v": chance.randrange(10), "ts": f"2025-01-01 00:{n // 20:02}:{n % 20 * 3:02}"}
        for n in range(count)
    ]
    return Table("k STRING, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts", rows)


CONDITIONS = [
    "X.v < 5",
    "X.v > 3",
    "X.v < 8",
    "MOD(X.v, 2) = 0",
    "LAST(X.v, 1) IS NULL OR X.v > LAST(X.v, 1)",
    "SUM(X.v) < 14",
    "COUNT(X.v) < 3 AND X.v > 1",
    "ABS(X.v - FIRST(A.v)) < 4",
]
SKIPS = ["", *(f"AFTER MATCH SKIP {skip}" for skip in ("PAST LAST ROW", "TO NEXT ROW", "TO LAST C", "TO FIRST C"))]


def patterns(seed, count):
    """Those that Flink takes: a sequence of variables whose last is not greedy."""
    chance = random.Random(seed)
    for _ in range(count):
        first = chance.choice(["", "", "+", "+?", "{2}", "{2,}"])
        second = chance.choice(["", "+", "*", "+?", "*?", "?", "{2}", "{1,2}", "{2,}?"])
        within = chance.choice(["", "", " WITHIN INTERVAL '18' SECOND"])
        defined = ", ".join(f"{name} AS {chance.choice(CONDITIONS).replace('X.', name + '.')}" for name in "ABC")
        yield (
            "SELECT * FROM t MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts MEASURES FIRST(A.ts) AS began, "
            f"COUNT(A.v) AS a, SUM(B.v) AS b, C.ts AS ended {chance.choice(SKIPS)} "
            f"PATTERN (A{first} B{second} C){within} DEFINE {defined})"
        )


SUITES = [
    Suite("patterns", {"t": readings(2, 60)}, list(patterns(3, 70))),
    Suite(
        "relational",
        {"t": readings(1, 40)},
        [
            "SELECT k, COUNT(*), SUM(v), MAX(ts) FROM t GROUP BY k",
            "SELECT k, CAST(MAX(ts) AS STRING), CAST(MIN(CAST(ts AS TIMESTAMP(0))) AS STRING) FROM t GROUP BY k",
            "SELECT k, AVG(v) FROM t GROUP BY k",
            "SELECT k, AVG(v * 1.5), SUM(v * 0.25), VAR_POP(v * 1e0), STDDEV_SAMP(v * 1e0) FROM t GROUP BY k",
            "SELECT k, LISTAGG(CAST(v AS STRING)), FIRST_VALUE(NULLIF(v, 9)), LAST_VALUE(v) FROM t GROUP BY k",
            "SELECT ts, LAG(v, 1) OVER w, SUM(v) OVER w FROM t WINDOW w AS (PARTITION BY k ORDER BY ts)",
            "SELECT k, window_start, window_end, COUNT(*) "
            "FROM SESSION(TABLE t PARTITION BY k, DESCRIPTOR(ts), INTERVAL '6' SECOND) "
            "GROUP BY k, window_start, window_end",
            "SELECT CAST(window_start AS STRING), SUM(v) FROM TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '30' SECOND) "
            "GROUP BY window_start, window_end",
        ],
    ),
]
