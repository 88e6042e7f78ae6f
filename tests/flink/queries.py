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
            "SELECT CAST(window_start AS STRING), SUM(v) FROM TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '30' SECOND) "
            "GROUP BY window_start, window_end",
        ],
    ),
]
