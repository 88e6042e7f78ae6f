import json
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pytest

from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.formats import parsed
from rsqldb_engine.formats.protocols import MAX_MESSAGE_BYTES, MAX_NESTING
from rsqldb_storage.common.values import Values
from tests.engine.formats.decoding import as_casts, decode, encode, texts

NEW_YEAR = datetime(2025, 1, 1)
ROW = pl.Struct({"name": pl.String, "n": pl.Int32})


def both_ways(columns, message, **more):
    """A message's result, which must be the same alone, among its like, and when read from its text."""
    [alone] = decode(columns, [message], **more)
    many = decode(columns, [message] * 3, **more) + as_casts(columns, [message], **more)
    assert set(map(repr, many)) == {repr(alone)}
    return alone


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        (pl.Int32, "3", 3),
        (pl.Int32, '"3"', 3),
        (pl.Int32, '" -3 "', -3),
        (pl.Int32, "3.0", 3),
        (pl.Int32, "1e3", 1000),
        (pl.Int32, "null", None),
        (pl.Int64, "9223372036854775807", 2**63 - 1),
        (pl.Int64, '"2025-01-01 00:00:00"', 1735689600000),
        (pl.Float64, '"1.5"', 1.5),
        (pl.Float64, "-Infinity", float("-inf")),
        (pl.Decimal(21, 18), "123.456789012345678901", Decimal("123.456789012345678901")),
        (pl.Decimal(5, 2), "1.005", Decimal("1.01")),
        (pl.Decimal(5, 2), '"-1025e-3"', Decimal("-1.03")),
        (pl.Boolean, "true", True),
        (pl.Boolean, '"FALSE"', False),
        (pl.String, '""', ""),
        (pl.String, '"null"', "null"),
        (pl.String, "1.50", "1.50"),
        (pl.String, "true", "true"),
        (pl.String, r'{"a": [1, "x\"}"]}', r'{"a": [1, "x\"}"]}'),
        (pl.String, r'"\\\"\n\u00e9\ud83d\ude00 東京\\"', '\\"\né😀 東京\\'),
        (pl.String, '"a\tb\\n"', "a\tb\n"),
        (pl.Binary, '"AP8="', b"\x00\xff"),
        (pl.Date, '"2025-01-01"', date(2025, 1, 1)),
        (pl.Time, '"01:02:03.5"', time(1, 2, 3, 500_000)),
        (TIMESTAMP, '"2025-01-01T02:00:00+02:00"', NEW_YEAR),
        (TIMESTAMP, "1735689600000", NEW_YEAR),
        (TIMESTAMP, '"1735689600000"', NEW_YEAR),
        (pl.List(pl.Int32), '[1, "2", null]', [1, 2, None]),
        (pl.List(pl.Int32), "[ ]", []),
        (pl.List(pl.List(pl.String)), '[[], ["a", {}], null]', [[], ["a", "{}"], None]),
        (ROW, '{"NAME": "x", "other": [{}]}', {"name": "x", "n": None}),
        (pl.List(ROW), '[{"n": "1"}, null]', [{"name": None, "n": 1}, None]),
        (pl.Map(pl.String, pl.Int32), '{"a": 1, "A": "2", "a": 3}', {"a": 3, "A": 2}),
        (pl.Map(pl.Int32, pl.List(pl.Int32)), '{"1": [2]}', {1: [2]}),
        (pl.Map(pl.String, pl.Int32), "{}", {}),
    ],
)
def test_value(dtype, text, value):
    assert both_ways({"v": dtype}, f'{{"v": {text}}}') == (value,)


@pytest.mark.parametrize(
    ("dtype", "text", "reason"),
    [
        (pl.Int32, "3.5", "column v: 3.5 is not an INT"),
        (pl.Int32, "2147483648", "column v: 2147483648 is not an INT"),
        (pl.Int32, '"many"', 'column v: "many" is not an INT'),
        (pl.Int32, "true", "true is not an INT"),
        (pl.Int32, "[1]", "[1] is not an INT"),
        (pl.Int64, "9223372036854775808", "not a BIGINT"),
        (pl.Int64, "3.5", "not a BIGINT"),
        (pl.Float32, "1e39", "not a FLOAT"),
        (pl.Decimal(3, 1), "99.95", "not a DECIMAL(3, 1)"),
        (pl.String, r'"\ud800"', "not valid Unicode"),
        (pl.String, r'"\x"', "not valid Unicode"),
        (TIMESTAMP, '"2025-02-30 00:00:00"', "not a TIMESTAMP"),
        (TIMESTAMP, "1735689600000000", "'timestamp.unit'"),
        (pl.Date, '"01/02/2025"', "'date.order'"),
        (pl.List(pl.Int32), "1", "column v: 1 is not an ARRAY"),
        (pl.List(ROW), '[{"n": "x"}]', 'column v[].n: "x" is not an INT'),
        (pl.Map(pl.Int32, pl.Int32), '{"x": 1}', 'column v (a key): "x" is not an INT'),
    ],
)
def test_a_bad_value_is_a_fault_only_where_it_is_wanted(dtype, text, reason):
    columns, message = {"v": dtype, "w": pl.Int32}, f'{{"v": {text}, "w": 1}}'
    assert reason in both_ways(columns, message)
    assert both_ways(columns, message, wanted=["w"]) == (1,)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ('{"v": 2oops}', "not valid JSON"),
        ('{"v": 1} {"v": 2}', "more than one value"),
        ('{"v": 1,}', "not valid JSON"),
        ('{"v": "1}', "not closed"),
        ('{"v": [1}', "brackets"),
        ("[1]", "not a JSON object"),
        ("null", "not a JSON object"),
        (b'{"v": "\xff"}', "not UTF-8"),
        ('{"v":' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "nested more than"),
    ],
)
@pytest.mark.parametrize("wanted", [["v"], []])
def test_a_broken_message_costs_itself_alone(message, reason, wanted):
    good = ['{"v": 1}'] * 40
    results = decode({"v": pl.Int32}, [*good, message, *good], wanted=wanted)
    assert reason in results.pop(len(good))
    assert set(results) == {(1,) * len(wanted)}


@pytest.mark.parametrize("extra", [0, 1])
def test_the_nesting_limit(extra):
    result = both_ways({"v": pl.Int32}, '{"x":' * (MAX_NESTING + extra) + "1" + "}" * (MAX_NESTING + extra))
    assert result == (f"the JSON is nested more than {MAX_NESTING} deep" if extra else (None,))


def test_a_message_above_the_size_limit_is_refused():
    results = decode({"v": pl.Int32}, ['{"v":1}', b"[" * (MAX_MESSAGE_BYTES + 1), '{"v":2}'])
    assert results[::2] == [(1,), (2,)]
    assert "above the limit" in results[1]


def test_blanks_marks_and_line_ends():
    messages = ['\ufeff{"v":1}\r', "", " \t\r", None, '{\n  "v": 2\n}\n', "{}"]
    assert decode({"v": pl.Int32}, messages) == [(1,), None, None, None, (2,), (None,)]


@pytest.mark.parametrize(
    ("message", "value"),
    [
        ('{"ÜBER": 1}', 1),
        (r'{"\u00fcber": 1}', 1),
        ('{"über": 1, "ÜBER": 2}', 1),
        ('{"Über": 1, "ÜBER": 2}', 2),
        ('{"über": 1, "über": 2}', 2),
        ('{"x": {"über": 1}}', None),
    ],
)
def test_names(message, value):
    assert both_ways({"über": pl.Int32}, message) == (value,)


@pytest.mark.parametrize("wanted", [["t", "T"], ["t"], ["T"]])
def test_columns_that_differ_only_in_case_match_exactly(wanted):
    rows = [{"t": 1, "T": 2}, {"T": 3}, {"t": 4}]
    results = decode({"t": pl.Int32, "T": pl.Int32}, [json.dumps(row) for row in rows], wanted=wanted)
    assert results == [tuple(map(row.get, wanted)) for row in rows]


def test_times_follow_the_zone_and_the_unit():
    columns = {"local": TIMESTAMP, "instant": INSTANT}
    messages = ['{"local": 1735689600, "instant": "2025-01-01 09:00:00"}']
    results = decode(columns, messages, {"timestamp.unit": "s"}, zone="Asia/Tokyo")
    assert results == [(datetime(2025, 1, 1, 9), NEW_YEAR.replace(tzinfo=UTC))]


def random_message(rng, separators):
    values = [1, 0, -7, 2.5, 123456789012, "3", "", "x", 'a"b\\', "}{,:", None, True] * 2
    values += [[1, {"a": []}], [], {}, {"a": "b"}, {"a": {"b": "]"}, "c": 1}, {"a": {"b": [1]}, "c": 1}]
    row = {name: rng.choice(values) for name in ("a", "b", "a_rather_long_name", "c") if rng.random() < 0.8}
    text = json.dumps(row, separators=separators)
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice([*'{}[]",: 01.e-', "", "", '""', ',"c":1']) + text[at + rng.randrange(2) :]
    return text


def agrees_with_python(message, result):
    if not message.strip():
        return result is None
    try:
        row = json.loads(message, parse_int=str, parse_float=str)
    except ValueError as error:
        return isinstance(result, str) or "escape" in str(error)  # A bad escape matters only in a wanted field.
    if not isinstance(row, dict):
        return isinstance(result, str)
    for name, text in zip("abc", result, strict=True):
        value = row.get(name)
        if text != value and json.loads(text, parse_int=str, parse_float=str) != value:
            return False
    return True


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_damaged_messages_read_as_python_reads_them_in_any_batch(separators, monkeypatch):
    rng = random.Random(1)
    messages = [random_message(rng, separators) for _ in range(10_000)]
    columns = dict.fromkeys("abc", pl.String)
    results = decode(columns, messages)
    assert [pair for pair in zip(messages, results, strict=True) if not agrees_with_python(*pair)] == []
    assert [decode(columns, [message])[0] for message in messages[:100]] == results[:100]
    monkeypatch.setattr(parsed, "BLOCK_BYTES", 50_000)
    assert decode(columns, messages) == results


@pytest.mark.parametrize("size_bytes", [3 << 20, 9 << 20, 16 << 20])
def test_each_thread_parses_as_many_blocks_as_the_others(size_bytes, monkeypatch):
    monkeypatch.setattr(parsed, "_THREADS", 2)
    values = Values.repeat(b"x" * 299, size_bytes // 300)
    counts = [count for _, count in parsed.map_blocks(len, values)]
    assert sum(counts) == len(values)
    assert len(counts) % 2 == 0
    assert min(counts) > 0.9 * max(counts)


EVERY_TYPE = pl.DataFrame(
    [
        pl.Series("^s.*$", ['é"\n\\', None]),
        pl.Series("i", [-1, None], pl.Int8),
        pl.Series("f", [0.1, None], pl.Float32),
        pl.Series("inf", [float("inf"), None]),
        pl.Series("d", [Decimal("12345678901234567890.10"), None], pl.Decimal(30, 2)),
        pl.Series("b", [True, None]),
        pl.Series("bytes", [b"\xff", None]),
        pl.Series("day", [date(25, 1, 2), None]),
        pl.Series("time", [time(1, 2, 3), None]),
        pl.Series("ts", [NEW_YEAR, None]),
        pl.Series("at", [NEW_YEAR.replace(microsecond=1), None], INSTANT),
        pl.Series("span", [-timedelta(days=1, seconds=1), None]),
        pl.Series("list", [[{"name": "x", "n": None}, None], None], pl.List(ROW)),
        pl.Series("map", [{1: [NEW_YEAR]}, None], pl.Map(pl.Int32, pl.List(TIMESTAMP))),
    ]
)


def test_every_type_is_written_and_reads_back():
    written = texts(encode(EVERY_TYPE, zone="Asia/Tokyo").values)
    assert written[0] == (
        r'{"^s.*$":"é\"\n\\","i":-1,"f":0.1,"inf":"Infinity","d":12345678901234567890.10,"b":true,"bytes":"/w==",'
        '"day":"0025-01-02","time":"01:02:03","ts":"2025-01-01 00:00:00.000","at":"2025-01-01 00:00:00.000001Z",'
        '"span":"-1 00:00:01.000","list":[{"name":"x","n":null},null],"map":{"1":["2025-01-01 00:00:00.000"]}}'
    )
    assert decode(EVERY_TYPE.schema, written, zone="America/Lima") == EVERY_TYPE.rows()


@pytest.mark.parametrize("column", EVERY_TYPE, ids=EVERY_TYPE.columns)
def test_each_type_alone_reads_back(column):
    assert decode({column.name: column.dtype}, texts(encode(column.to_frame()).values)) == column.to_frame().rows()
    assert len(encode(column.to_frame().clear())) == 0


def test_a_row_is_written_the_same_beside_a_nan():
    frame = pl.DataFrame({"f": [1e21, 1e-7, 1e15, 1e16, 5e-5, -0.0, float("nan")], "s": "\x01\u2028/"})
    assert texts(encode(frame).values)[:-1] == texts(encode(frame[:-1]).values)


@pytest.mark.parametrize("column", EVERY_TYPE, ids=EVERY_TYPE.columns)
def test_a_row_is_written_the_same_in_a_large_batch(column):
    many = pl.concat([column.to_frame()] * 600)
    assert texts(encode(many).values) == texts(encode(column.to_frame()).values) * 600


def test_results_show_instants_in_the_zone():
    frame = pl.DataFrame({"at": [NEW_YEAR]}, {"at": INSTANT})
    assert texts(encode(frame, zone="Asia/Tokyo", for_people=True).values) == ['{"at":"2025-01-01 09:00:00.000"}']
