"""Seeded random columns, with NULLs and extremes."""

import random
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache

import polars as pl

from tests.rsqldb.sql.functions.harness import columns_of

ROWS = 400
DECLARED = """tiny TINYINT, small SMALLINT, i INT, j INT, big BIGINT, large BIGINT, n INT, f FLOAT, x DOUBLE, y DOUBLE,
    d DECIMAL(10, 2), e DECIMAL(18, 6), wide DECIMAL(38, 10), s STRING, t STRING, digits STRING, p BOOLEAN, q BOOLEAN,
    data BYTES, day DATE, clock TIME, ts TIMESTAMP, later TIMESTAMP, instant TIMESTAMP_LTZ,
    span INTERVAL DAY TO SECOND, months INTERVAL YEAR TO MONTH, a ARRAY<INT>, b ARRAY<INT>, words ARRAY<STRING>,
    m MAP<STRING, INT>, r ROW<id INT, name STRING>, doc STRING"""


def _integer(rng, bits):
    limit = 2 ** (bits - 1)
    spread = 2 ** rng.randrange(bits)
    return rng.choice([-limit, limit - 1, 0, -1, 1, *(rng.randrange(-spread, spread) for _ in range(8))])


def decimal_value(rng, precision, scale):
    length = rng.randint(1, precision)
    digits = rng.choice([0, 10**length - 1, 5 * 10 ** (length - 1), 2, *(rng.randrange(10**length) for _ in range(4))])
    return Decimal(f"{rng.choice('+-')}{digits}e-{scale}")


def _float(rng):
    extremes = [0.0, -0.0, 0.5, -2.5, 1e30, -1e-30, float("inf"), float("nan")]
    return rng.choice(extremes) if rng.random() < 0.2 else rng.uniform(-1, 1) * 10 ** rng.randint(0, 6)


def _text(rng):
    return "".join(rng.choices("aab B,é𝄞%_.(\\1\n", k=rng.choice([0, 1, 1, 2, 5, 20])))


def _moment(rng):
    if rng.random() < 0.05:
        return rng.choice([datetime.min, datetime.max, datetime(1970, 1, 1), datetime(2024, 2, 29)])
    return datetime(1970, 1, 1) + timedelta(microseconds=rng.randrange(-(10**15), 2 * 10**15))


def _array(rng, element):
    return [None if rng.random() < 0.1 else element() for _ in range(rng.randrange(5))]


_VALUES = {
    "tiny": lambda rng: _integer(rng, 8),
    "small": lambda rng: _integer(rng, 16),
    **dict.fromkeys(("i", "j", "months"), lambda rng: _integer(rng, 32)),
    **dict.fromkeys(("big", "large", "span"), lambda rng: _integer(rng, 64)),
    "n": lambda rng: rng.randint(-3, 8),
    **dict.fromkeys("fxy", _float),
    "d": lambda rng: decimal_value(rng, 10, 2),
    "e": lambda rng: decimal_value(rng, 18, 6),
    "wide": lambda rng: decimal_value(rng, 38, 10),
    **dict.fromkeys("st", _text),
    "digits": lambda rng: rng.choice(["", "x", " 7", "-0", str(_integer(rng, 64))]),
    **dict.fromkeys("pq", lambda rng: rng.random() < 0.5),
    "data": lambda rng: rng.randbytes(rng.randrange(3)),
    "day": lambda rng: date.fromordinal(_moment(rng).toordinal()),
    "clock": lambda rng: rng.choice([time.min, time.max, _moment(rng).time()]),
    **dict.fromkeys(("ts", "later", "instant"), _moment),
    **dict.fromkeys("ab", lambda rng: _array(rng, lambda: rng.randrange(4))),
    "words": lambda rng: _array(rng, lambda: _text(rng)),
    "m": lambda rng: [{"key": _text(rng), "value": value} for value in _array(rng, lambda: 1)],
    "r": lambda rng: {"id": rng.choice([1, None]), "name": _text(rng)},
    "doc": lambda rng: rng.choice(['{"a": [1, {"b": "x"}]}', '{"a": "é"}', '{"a": 7}', "[]", "{", "", "[" * 500]),
}


@cache
def sample_frame():
    rng = random.Random(7)
    columns = {name: [None if rng.random() < 0.1 else make(rng) for _ in range(ROWS)] for name, make in _VALUES.items()}
    frame = pl.DataFrame(columns, schema_overrides={"wide": pl.Decimal(38, 10)})
    return frame.select(pl.col(name).cast(column.type.dtype) for name, column in columns_of(DECLARED).items())
