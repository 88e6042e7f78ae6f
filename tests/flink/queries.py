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


SUITES = [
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
