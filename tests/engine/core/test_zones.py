from datetime import UTC, datetime, timedelta
from importlib.resources import files
from zoneinfo import ZoneInfo

import numpy as np
import pytest

import rsqldb
from rsqldb_engine.core import zones

EPOCH = datetime(1970, 1, 1)
US = timedelta(microseconds=1)
ZONES = ["America/Vancouver", "Africa/Casablanca", "Europe/Dublin", "Australia/Lord_Howe", "Pacific/Apia"]


def rules(zone):
    with files("tzdata.zoneinfo").joinpath(zone).open("rb") as file:
        return ZoneInfo.from_file(file)


def local(moment, zone):
    return moment.replace(tzinfo=UTC).astimezone(zone).replace(tzinfo=None)


def micros(moments):
    return np.array([(moment - EPOCH) // US for moment in moments])


@pytest.mark.parametrize("name", ZONES)
@pytest.mark.parametrize("year", [2, 1883, 2011, 2027, 2101, 2600, 9998])
def test_conversions_agree_with_tzdata(name, year):
    zone = rules(name)
    moments = [datetime(year, 1, 1) + timedelta(hours=hour) for hour in range(365 * 24)]
    assert (zones.local_times(micros(moments), name) == micros(local(each, zone) for each in moments)).all()
    assert (zones.first_instants(micros(moments), name) == micros(m - zone.utcoffset(m) for m in moments)).all()


@pytest.mark.parametrize(("spring", "autumn"), [((2025, 3, 30), (2025, 10, 26)), ((3225, 3, 30), (3225, 10, 26))])
def test_skipped_and_repeated_times(spring, autumn):
    times = micros([datetime(*spring, 2, 30), datetime(*autumn, 2, 30)])
    last = micros([datetime(*spring, 1) - US, datetime(*autumn, 1, 30)])
    assert zones.last_instants(times, "Europe/Paris").tolist() == last.tolist()
    before_change, shown_after = micros([datetime(*autumn, 0, 30), datetime(*autumn, 2)]).tolist()
    assert zones.least_local_time(before_change, "Europe/Paris") == shown_after


@pytest.mark.parametrize("name", ZONES[:3])
@pytest.mark.parametrize("day", [datetime(2027, 1, 2), datetime(2150, 7, 2)])
def test_sql_follows_tzdata(name, day):
    instants = [day + timedelta(minutes=30 + 60 * hour) for hour in range(24)]
    shown = [local(instant, rules(name)) for instant in instants]
    with rsqldb.connect() as db:
        db.execute(f"SET 'table.local-time-zone' = '{name}'; CREATE TABLE t (ts TIMESTAMP_LTZ(3))")
        db.produce("t", [{"ts": f"{instant}Z"} for instant in instants])
        days = db.query(
            "SELECT window_start, COUNT(*) FROM TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' DAY) "
            "GROUP BY window_start, window_end ORDER BY 1"
        )
        dates = [moment.date() for moment in shown]
        assert [(start.date(), n) for start, n in days] == [(date, dates.count(date)) for date in sorted(set(dates))]
        assert list(db.query(f"SELECT CONVERT_TZ('{instants[0]}', 'UTC', '{name}')")) == [(str(shown[0]),)]
