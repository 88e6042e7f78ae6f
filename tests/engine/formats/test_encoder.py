"""The writer's kernel, byte for byte against Python's `json` and the texts of casts."""

import json
import random
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from rsqldb_engine.formats.json.writer import JsonWriter
from rsqldb_engine.formats.text.to_text import to_text

FIRST_US, LAST_US = -62135596800 * 10**6, 253402300800 * 10**6 - 1
ROW = pl.Struct({"a": pl.List(pl.List(pl.Int8)), "b": pl.String})
LETTERS = [*map(chr, range(36)), *'\\"/\x7fé价😀\u2028', *"abc" * 10]


def random_frame(rng, rows):
    def column(make, dtype):
        return pl.Series([None if rng.random() < 0.1 else make() for _ in range(rows)], dtype=dtype)

    def time_us():
        unit_us = rng.choice([1, 1000, 10**6, 86400 * 10**6])
        return rng.randrange(FIRST_US + 10**12, LAST_US - 10**12) // unit_us * unit_us

    floats = [float("nan"), float("inf"), -float("inf"), -0.0, 1e20, 1e-7, 0.1]
    return pl.DataFrame(
        {
            "self": column(
                lambda: rng.choice([-(2**63), 2**63 - 1, 0, rng.randint(-(2**63), 2**63 - 1) >> rng.randrange(64)]),
                pl.Int64,
            ),
            'a "b"\n价': column(lambda: rng.randint(-128, 127), pl.Int8),
            "^.*$": column(lambda: rng.choice(floats), pl.Float64),
            "single": column(lambda: rng.choice(floats), pl.Float32),
            "text": column(lambda: "".join(rng.choices(LETTERS, k=rng.choice([0, 1, 12, 13, 300]))), pl.String),
            "plain": column(lambda: "x" * rng.randrange(30), pl.String),
            "controls": column(lambda: "\x01" * rng.randrange(300), pl.String),
            "none": column(lambda: None, pl.String),
            "local": column(time_us, pl.Int64).cast(pl.Datetime("us")),
            "instant": column(time_us, pl.Int64).cast(pl.Datetime("us", "UTC")),
            "price": column(lambda: Decimal(rng.randint(-(10**9), 10**9)) / 100, pl.Decimal(20, 2)),
            "flag": column(lambda: rng.random() < 0.5, pl.Boolean),
            "list": column(lambda: ["a\n", None], pl.List(pl.String)),
            "row": column(lambda: {"a": rng.choice([None, [], [[1], None]]), "b": "é"}, ROW),
            "map": column(lambda: rng.choice([{}, {'"': None, "k": {"a": [], "b": None}}]), pl.Map(pl.String, ROW)),
            "null": column(lambda: None, pl.Null),
        }
    )


def written(frame, zone=None, iso=False):
    return JsonWriter(frame.schema, zone, iso=iso).write(frame).to_list()


def expected(frame, zone=None, iso=False):
    def spelled(column):
        if column.dtype.is_nested() or column.dtype in (pl.String, pl.Boolean):
            return [json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in column.to_list()]
        texts = column.to_frame().select(to_text(pl.first(), column.dtype, zone)).to_series().to_list()
        texts = [text.replace(" ", "T") if iso and text else text for text in texts]
        is_time = column.dtype.is_temporal()
        return ["null" if not text else f'"{text}"' if is_time or text[-1] in "Ny" else text for text in texts]

    names = [json.dumps(name, ensure_ascii=False) for name in frame.columns]
    rows = zip(*map(spelled, frame), strict=True)
    return [("{" + ",".join(map(":".join, zip(names, row, strict=True))) + "}").encode() for row in rows]


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Shanghai"])
def test_random_rows_whole_sliced_and_in_chunks(zone):
    frame = random_frame(random.Random(zone or ""), 700)
    for part in (frame, frame[3:], frame[11:12], frame[:0], frame[5:40].vstack(frame[100:203])):
        assert written(part, zone) == expected(part, zone)
    assert [json.loads(line)["text"] for line in written(frame, zone)] == frame["text"].to_list()


def test_iso_8601_has_a_t():
    frame = random_frame(random.Random(1), 50)
    assert written(frame, iso=True) == expected(frame, iso=True)
    assert written(pl.DataFrame({"t": [datetime(2025, 1, 2)]}), iso=True) == [b'{"t":"2025-01-02T00:00:00.000"}']


def test_integers_around_each_power_of_ten():
    numbers = [sign * (10**power + step) for power in range(19) for step in (-1, 0, 1) for sign in (1, -1)]
    assert written(pl.DataFrame({"n": numbers})) == [b'{"n":%d}' % number for number in numbers]


def test_texts_that_grow_sixfold():
    texts = ["\x01" * 5000, "", "a" * 100_000, "\x02" * 300_000]
    assert [json.loads(line)["s"] for line in written(pl.DataFrame({"s": texts}))] == texts


def test_every_day_of_four_centuries_and_both_ends():
    days = np.arange(-25_567, 121_000) * 86400 * 10**6
    frame = pl.DataFrame({"t": np.array([*days, FIRST_US, LAST_US])}).cast(pl.Datetime("us"))
    lines = written(frame)
    assert lines == expected(frame)
    assert lines[1000] == f'{{"t":"{datetime(1900, 1, 1) + timedelta(1000)}.000"}}'.encode()
    assert lines[-2:] == [b'{"t":"0001-01-01 00:00:00.000"}', b'{"t":"9999-12-31 23:59:59.999999"}']


@pytest.mark.parametrize("time_us", [FIRST_US - 1, LAST_US + 1])
def test_years_before_1_and_after_9999(time_us):
    frame = pl.DataFrame({"t": [0, time_us]}).cast(pl.Datetime("us"))
    assert JsonWriter(frame.schema, None).write(frame).to_list() == expected(frame)
