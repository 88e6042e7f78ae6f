import random
from datetime import UTC, date, datetime, time

import polars as pl
import pytest

from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.formats.text.from_text import from_text, read_text
from rsqldb_engine.formats.text.to_text import to_text
from rsqldb_engine.formats.text.value_format import ValueFormat

IN_MESSAGE = ValueFormat.of({}, "UTC")


def cast(text, dtype, zone="UTC"):
    return pl.select(from_text(pl.lit(text, pl.String), dtype, zone)).item()


@pytest.mark.parametrize(
    "text",
    [
        "2025-01-13 14:05:00",
        "2025-01-13T14:05",
        "2025-01-13t14:05:00,000z",
        "2025-01-13T14:05:00.000000000Z",
        "2025-01-13 16:05:00 +0200",
        "2025-01-13T08:35:00-05:30",
        "2025-01-13T15:05:00+01:00[Europe/Paris]",
        "2025-01-13 14:05:00 UTC",
        " 2025/1/13 14:05 ",
        "20250113T140500Z",
        "13.01.2025 14:05",
        "13/01/2025 14:05",
        "1/13/2025 2:05:00 PM",
        "13-Jan-2025 14:05",
        "January 13, 2025 2:05 pm",
        "Mon, 13 Jan 2025 14:05:00 GMT",
        "2025年1月13日 14:05",
        "1736777100000",
        "1.7367771e12",
    ],
)
def test_spellings_of_a_timestamp(text):
    assert read_text(pl.Series([text]), TIMESTAMP, IN_MESSAGE).item() == datetime(2025, 1, 13, 14, 5)


@pytest.mark.parametrize(
    "text", ["", "soon", "01-02-03 00:00:00", "2025-13-01", "2025-01-01 25:00", "1/2/2025", "1e30"]
)
def test_what_is_no_timestamp(text):
    assert read_text(pl.Series([text]), TIMESTAMP, IN_MESSAGE).item() is None


@pytest.mark.parametrize(
    ("unit", "text"), [("s", "1.5"), ("seconds", "1.5"), ("ms", "1500"), ("us", "1500000"), ("ns", "1500000999")]
)
def test_units(unit, text):
    times = read_text(pl.Series([text]), TIMESTAMP, ValueFormat.of({"timestamp.unit": unit}, "UTC"))
    assert times.item() == datetime(1970, 1, 1, 0, 0, 1, 500_000)


def test_a_time_reads_the_same_alone_and_among_others():
    rng = random.Random(1)
    texts = []
    for _ in range(300):
        text = rng.choice(["2025-01-31 23:59:59", "2024-02-29T00:00:00.123456", "2025-01-01T10:20:30.5+02:00"])
        at = rng.randrange(len(text) + 1)
        texts.append(
            text[:at] + rng.choice(["", "0", "6", "9", ".", "Z", "+01:00"]) + text[at + rng.choice([0, 1, 30]) :]
        )
    together = read_text(pl.Series(texts), TIMESTAMP, ValueFormat()).to_physical()
    assert 50 < together.null_count() < 250
    assert [read_text(pl.Series([text]), TIMESTAMP, ValueFormat()).to_physical().item() for text in texts] == list(
        together
    )


def test_a_cast_takes_no_number_for_a_time_and_no_time_for_a_number():
    assert [cast("1736777100000", TIMESTAMP), cast("2025-01-13", pl.Int64()), cast("13.01.2025", pl.Date())] == [
        None
    ] * 3
    assert [cast("2025-01-13 10:00", pl.Date()), cast("2:05 PM", pl.Time())] == [date(2025, 1, 13), time(14, 5)]


@pytest.mark.parametrize(
    ("local", "instant"),
    [("2025-03-09 02:30:00", datetime(2025, 3, 9, 7, 30)), ("2025-11-02 01:30:00", datetime(2025, 11, 2, 5, 30))],
)
def test_local_times_that_the_clocks_skip_or_repeat(local, instant):
    assert cast(local, INSTANT, "America/New_York") == instant.replace(tzinfo=UTC)


def test_six_digits_are_shown_only_where_there_are_microseconds():
    times = pl.Series([0, 1000, 1, -1, None]).cast(TIMESTAMP).to_frame()
    assert times.select(to_text(pl.first(), TIMESTAMP)).to_series().to_list() == [
        "1970-01-01 00:00:00.000",
        "1970-01-01 00:00:00.001",
        "1970-01-01 00:00:00.000001",
        "1969-12-31 23:59:59.999999",
        None,
    ]
