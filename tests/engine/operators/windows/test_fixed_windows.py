"""Assigning fixed windows, and judging lateness by them."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from rsqldb_engine.core.batch import INSTANT, ORIGIN, SHARD_WATERMARK, TIMESTAMP, WEIGHT
from rsqldb_engine.core.step import REASON, Step
from rsqldb_engine.core.time import END_OF_TIME, NO_WATERMARK, WatermarkLag
from rsqldb_engine.core.windows import Windows
from rsqldb_engine.operators.windows.assign_windows import AssignWindows
from rsqldb_engine.operators.windows.drop_late import LATE, WORST_LATENESS_US, DropLate

SECOND = 1_000_000
HOUR = 3600 * SECOND
ZONE = "Europe/Berlin"
CLOCKS_FORWARD, CLOCKS_BACK = 1_743_296_400 * SECOND, 1_761_440_400 * SECOND
SHAPES = [
    Windows(5, 5),
    Windows(5, 5, offset_us=-12),
    Windows(6, 2, offset_us=1),
    Windows(7, 3),
    Windows(2, 5, offset_us=1),
    Windows(9, 3, offset_us=4, cumulative=True),
]


def windows_of(time, windows):
    size, step = windows.size_us, windows.step_us
    starts = [windows.offset_us + n * (size if windows.cumulative else step) for n in range(-30, 30)]
    lengths = range(step, size + 1, step) if windows.cumulative else [size]
    return [(start, start + length) for start in starts for length in lengths if start <= time < start + length]


def assign(rows, windows, keep=("t",)):
    operator = AssignWindows(time="t", windows=windows, keep=keep, start="since", end="until", stamp="stamp")
    return operator.process_batch([rows], Step(0, 0))


def judge(times, watermarks, windows, dtype=TIMESTAMP):
    step = Step(0, 0)
    rows = pl.DataFrame({"t": pl.Series(times, dtype=pl.Int64).cast(dtype), SHARD_WATERMARK: watermarks})
    kept = DropLate(time="t", windows=windows, judge=True, labels={"t": "placed"}).process_batch([rows], step)
    assert kept.columns == ["t"]
    return kept["t"].to_physical().to_list(), step


@pytest.mark.parametrize("windows", SHAPES)
def test_a_row_comes_once_for_each_window(windows):
    times = range(-20, 20)
    rows = assign(pl.DataFrame({"t": pl.Series(times).cast(TIMESTAMP)}), windows).cast(pl.Int64).rows()
    assert rows == [(time, start, end, end - 1000) for time in times for start, end in windows_of(time, windows)]


def test_weight_and_origin_pass_through():
    rows = pl.DataFrame({"t": pl.Series([3]).cast(TIMESTAMP), WEIGHT: [-1], ORIGIN: [7]})
    assert assign(rows, Windows(4, 2), keep=[]).select(WEIGHT, ORIGIN).rows() == [(-1, 7)] * 2


@pytest.mark.parametrize(
    ("instant_us", "size_us", "until", "closes_us"),
    [
        (CLOCKS_FORWARD, 24 * HOUR, datetime(2025, 3, 31), CLOCKS_FORWARD + 21 * HOUR),
        (CLOCKS_FORWARD - 1, HOUR, datetime(2025, 3, 30, 2), CLOCKS_FORWARD),
        (CLOCKS_FORWARD - 1, 3 * HOUR, datetime(2025, 3, 30, 3), CLOCKS_FORWARD),
        (CLOCKS_BACK - 1, HOUR, datetime(2025, 10, 26, 3), CLOCKS_BACK + HOUR),
        (CLOCKS_BACK, HOUR, datetime(2025, 10, 26, 3), CLOCKS_BACK + HOUR),
    ],
)
def test_windows_over_instants_follow_the_zone(instant_us, size_us, until, closes_us):
    rows = assign(pl.DataFrame({"t": pl.Series([instant_us]).cast(INSTANT)}), Windows(size_us, size_us, zone=ZONE))
    stamp = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=closes_us - 1000)
    assert rows.row(0)[1:] == (until - timedelta(microseconds=size_us), until, stamp)
    assert WatermarkLag(-1, zone=ZONE).latest_timer_us(rows["until"].to_physical().item()) == closes_us


@pytest.mark.parametrize("windows", [*SHAPES, None])
def test_a_row_is_late_once_its_earliest_window_has_closed(windows):
    def is_late(time, watermark):
        return time < watermark if windows is None else any(end <= watermark for _, end in windows_of(time, windows))

    pairs = [(time, watermark) for time in range(-10, 10) for watermark in [NO_WATERMARK, *range(-10, 10)]]
    kept, step = judge(*zip(*pairs, strict=True), windows)
    assert kept == [time for time, watermark in pairs if not is_late(time, watermark)]
    assert step.counts[LATE] == step.rejected[0].rows.height == len(pairs) - len(kept)


@pytest.mark.parametrize(
    ("behind_s", "text"), [(119, "119 s"), (150, "2.5 minutes"), (7200, "2 hours"), (2_443_390, "28.3 days")]
)
def test_lateness_is_given_in_a_unit_that_suits_it(behind_s, text):
    _, step = judge([0], [behind_s * SECOND], None)
    assert step.rejected[0].rows[REASON][0].startswith(f"late: its time is {text} behind")


def test_rejects_name_their_cause():
    kept, step = judge([None, SECOND // 2, 0, 0], [0, 2 * SECOND, 3 * SECOND, None], None)
    assert kept == [0]
    assert [reason for each in step.rejected for reason in each.rows[REASON]] == [
        "the row has no event time: placed is NULL",
        "late: its time is 1.5 s behind the watermark 1970-01-01 00:00:02.000",
        "late: its time is 3 s behind the watermark 1970-01-01 00:00:03.000",
    ]
    assert step.counts[WORST_LATENESS_US] == 3 * SECOND


def test_a_window_of_a_repeated_hour_stays_open_for_its_second_time():
    time, windows = CLOCKS_BACK - HOUR, Windows(HOUR // 2, HOUR // 2, zone=ZONE)
    kept, _ = judge(
        [time, time + 1, time + 2], [CLOCKS_BACK - 1, CLOCKS_BACK + 1, CLOCKS_BACK + HOUR // 2], windows, INSTANT
    )
    assert kept == [time, time + 1]


@pytest.mark.parametrize("change_us", [CLOCKS_FORWARD, CLOCKS_BACK])
def test_a_threshold_is_the_least_local_time_to_come(change_us):
    instants = pl.Series(range(change_us - 30 * HOUR, change_us + 3 * HOUR, HOUR // 4))
    local = instants.cast(INSTANT).dt.convert_time_zone(ZONE).dt.replace_time_zone(None).to_physical()
    watermark_lag = WatermarkLag(lag_us=5, zone=ZONE)
    assert [watermark_lag.threshold(instant, 0) + 5 for instant in instants] == local.cum_min(reverse=True).to_list()
    assert [watermark_lag.threshold(end, 0) for end in (NO_WATERMARK, END_OF_TIME)] == [NO_WATERMARK, END_OF_TIME]
