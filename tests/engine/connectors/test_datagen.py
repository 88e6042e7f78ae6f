from decimal import Decimal

import polars as pl
import pytest

from rsqldb_engine.connectors import datagen
from rsqldb_engine.formats.protocols import FormatError
from tests.engine.formats.decoding import reading
from tests.engine.formats.files import drain
from tests.engine.formats.test_json import EVERY_TYPE

FAST = {"rows-per-second": "1000000", "number-of-rows": "200"}


def source(columns, options, **more):
    return datagen.DatagenSource(reading(columns, options, **more))


def test_a_replay_gives_the_same_rows_of_every_type():
    columns = {**EVERY_TYPE.schema, "big": pl.Int64, "wide": pl.Decimal(38, 0), "double": pl.Float64}
    first, second = source(columns, FAST), source(columns, FAST)
    piece = first.read(0, (0, 0), first.end_offsets()[0], 50, 1 << 20)
    frame = first.decode([piece]).frame
    assert (frame.schema, sum(frame.null_count().row(0)), frame["big"].n_unique()) == (pl.Schema(columns), 0, 50)
    start = second.read(0, (0, 0), piece.end, 20, 1 << 20)
    assert second.decode([start, second.read(0, start.end, piece.end, 50, 1 << 20)]).frame.equals(frame)


def test_field_options():
    columns = {"Id": pl.Int32, "n": pl.Int8, "price": pl.Decimal(5, 2), "s": pl.String}
    given = {"id.kind": "sequence", "id.start": "-1", "id.end": "98", "n.min": "1", "n.max": "3"}
    given |= {"price.min": "1.5", "price.max": "2", "s.length": "4", "s.null-rate": "0.5"}
    options = FAST | {f"fields.{name}": value for name, value in given.items()}
    assert set(options) <= datagen.option_names(columns)
    ids, numbers, prices, texts = zip(*drain(source(columns, options))[0], strict=True)
    assert (ids, set(numbers)) == (tuple(range(-1, 99)), {1, 2, 3})
    assert Decimal("1.5") <= min(prices) < max(prices) <= 2
    assert {text and len(text) for text in texts} == {None, 4}
    assert drain(source(columns, options, wanted=["n"]))[0] == [(number,) for number in numbers]


def test_rows_come_at_the_rate_and_go_on_after_a_restart(monkeypatch):
    seconds = [1000]
    monkeypatch.setattr(datagen.time, "time_ns", lambda: seconds[0] * 10**9)
    options, positions = {"rows-per-second": "10", "number-of-rows": "25"}, {}
    for counts in ([1, 10], [1, 10, 3]):
        running = source({"v": pl.Int32}, options)
        for count in counts:
            assert (running.wake_at_us() is None) == (count == 3)
            assert len(drain(running, positions)[0]) == count
            seconds[0] += 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rows-per-second": "0"}, "rows-per-second"),
        ({"fields.v.max": "300"}, "fields.v.max"),
        ({"fields.v.min": "5", "fields.v.max": "4"}, "fields.v.max"),
        ({"fields.v.kind": "sequence"}, "fields.v.start"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(FormatError, match=named):
        source({"v": pl.Int8}, options)
