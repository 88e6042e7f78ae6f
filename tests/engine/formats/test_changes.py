"""Updating rows: their labels, upserts, and Debezium's events."""

import json
from datetime import date, datetime

import polars as pl
import pytest

from rsqldb_engine.formats.changes import label_changes
from rsqldb_engine.formats.keys import PLAIN_KEYS_OPTION
from rsqldb_engine.formats.protocols import FormatError
from tests.engine.formats.decoding import decode, encode, texts

COLUMNS = {"k": pl.Int32, "v": pl.String}
DEBEZIUM = {"format": "debezium-json"}
CHANGES = pl.DataFrame({"k": [1, 2, 3, 1], "v": ["new", "b", "c", "old"], "_weight": [1, 1, -1, -1]})


def test_labels():
    assert label_changes(CHANGES, ["k"]).rows() == [("-D", 3, "c"), ("-U", 1, "old"), ("+U", 1, "new"), ("+I", 2, "b")]
    assert label_changes(CHANGES, None)["_op"].to_list() == ["-D", "-D", "+I", "+I"]
    assert label_changes(CHANGES[[0, 3]], [])["_op"].to_list() == ["-U", "+U"]
    assert label_changes(CHANGES.drop("_weight"), ["k"])["_op"].to_list() == ["+I"] * 4


@pytest.mark.parametrize(
    ("name", "values"), [("json", ['{"k":1,"v":"new"}', '{"k":2,"v":"b"}']), ("csv", ["1,new", "2,b"])]
)
def test_an_update_is_one_upsert(name, values):
    messages = encode(CHANGES, {"format": name}, key=("k",))
    assert (texts(messages.keys), texts(messages.values)) == (["3", "1", "2"], [None, *values])
    read = decode(COLUMNS, texts(messages.values), {"format": name}, texts(messages.keys), key=("k",), deleted="gone")
    assert read == [(3, None, True), (1, "new", False), (2, "b", False)]


@pytest.mark.parametrize(
    "keys",
    [
        {"k": ["a", None, "", '{"k":"a"}', " {", "null", "\ufeffa", "a\r", "a\nb", '"a"', "\0a", "Struct{k=a}"]},
        {"k": [datetime(2025, 1, 1), None]},
        {"k": [b"\xff", b""]},
        {"k": [[1], []]},
        {"k": [1, None], "j": [None, "x"]},
    ],
)
def test_deletes_read_back_whatever_the_key(keys):
    frame = pl.DataFrame(keys)
    messages = encode(frame.with_columns(_weight=-1), key=tuple(keys))
    assert len(set(texts(messages.keys))) == frame.height
    read = decode(frame.schema, texts(messages.values), keys=texts(messages.keys), key=tuple(keys), deleted="gone")
    assert read == [(*row, True) for row in frame.rows()]


def test_keys_of_other_producers():
    keys = ['{"K": "7"}', "8", "x", None]
    read = decode(COLUMNS, [None] * 4, keys=keys, key=("k",), deleted="gone")
    assert read == [(7, None, True), (8, None, True), "column k: 'x' is not an INT", None]
    assert "JSON object with k, v" in decode(COLUMNS, [None], keys=["8"], key=("k", "v"), deleted="gone")[0]
    assert decode(COLUMNS, [None], keys=["8"]) == [None]


DAYS = {"type": "struct", "fields": [{"field": "k", "type": "int32", "name": "io.debezium.time.Date"}]}


@pytest.mark.parametrize(
    ("dtype", "key", "wanted"),
    [
        (pl.String, '"a\\u00e9"', "aé"),
        (pl.Int32, '"7"', 7),
        (pl.String, '"a" and "b"', '"a" and "b"'),
        (pl.String, "{6F96-19FF}", "{6F96-19FF}"),
        (pl.String, '{"schema": {"type": "struct"}, "payload": {"k": "a"}}', "a"),
        (pl.Int32, '{"schema": {"type": "int32"}, "payload": 7}', 7),
        (pl.Date, json.dumps({"schema": DAYS, "payload": {"k": 20089}}), date(2025, 1, 1)),
        (pl.String, b"\0\0\0\0\1\2a", "a"),
        (pl.Int32, b"\0\0\0\0\1\x0e", 7),
    ],
)
def test_keys_of_other_serializers(dtype, key, wanted):
    assert decode({"k": dtype}, [None], keys=[key], key=("k",), deleted="gone") == [(wanted, True)]


def test_a_key_that_cannot_be_read_is_rejected():
    keys = [
        '{"id": "a"}',
        '{"schema": {}, "payload": {"id": "a"}}',
        "Struct{k=a}",
        '"\\x"',
        b"\0\0\0\7",
        b"\0" * 8,
        "a",
    ]
    *reasons, good = decode({"k": pl.String}, [None] * len(keys), keys=keys, key=("k",), deleted="gone")
    assert all("the key of the delete cannot be read" in reason for reason in reasons)
    assert good == ("a", True)


def test_the_keys_of_a_view_stay_as_they_were_stored():
    frame, options = pl.DataFrame({"k": ['"a"', "\0a"], "_weight": -1}), {PLAIN_KEYS_OPTION: "true"}
    assert (keys := texts(encode(frame, options, key=("k",)).keys)) == frame["k"].to_list()
    assert decode({"k": pl.String}, [None] * 2, options, keys, key=("k",), deleted="gone") == [(k, True) for k in keys]


def test_a_result_of_one_row_has_a_constant_key_and_one_with_no_key_is_refused():
    assert texts(encode(CHANGES[[0, 3]], key=()).keys) == ["{}"]
    with pytest.raises(FormatError, match="debezium-json"):
        encode(CHANGES)


def event(op, before=None, after=None):
    return json.dumps({"before": before, "after": after, "source": {"table": "t"}, "op": op})


@pytest.mark.parametrize("wrap", ["{}", '{{"schema": {{"type": "struct"}}, "payload": {}}}'])
def test_debezium_events(wrap):
    old, new = {"k": 1, "v": "a"}, {"K": "1", "v": "b"}
    events = [event("r", None, old), event("u", old, new), event("d", new), "null", event("c", None, {"k": "x"})]
    read = decode(COLUMNS, [*map(wrap.format, events), None], DEBEZIUM, deleted="gone")
    updated = [(1, "a", True), (1, "b", False)]
    assert read == [(1, "a", False), updated, (1, "b", True), None, 'column k: "x" is not an INT', None]


def test_debezium_under_a_key_removes_a_row_only_where_the_key_goes():
    events = [event("u", {"k": 1}, {"k": 1, "v": "a"}), event("u", None, {"k": 1}), event("u", {"k": 1}, {"k": 2})]
    read = decode(COLUMNS, events, DEBEZIUM, key=("k",), deleted="gone")
    assert read == [(1, "a", False), (1, None, False), [(1, None, True), (2, None, False)]]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (event("u", None, {}), "REPLICA IDENTITY"),
        (event("c"), "no 'after'"),
        ('{"k": 1}', "'op'"),
        ("{", "not valid JSON"),
    ],
)
def test_debezium_faults(message, reason):
    assert reason in decode(COLUMNS, [message], DEBEZIUM, deleted="gone", wanted=[])[0]


def test_debezium_counts_a_date_in_days():
    assert decode({"d": pl.Date}, [event("c", None, {"d": 20089})], DEBEZIUM, deleted="x") == [
        (date(2025, 1, 1), False)
    ]


def test_debezium_is_written_with_both_rows_of_an_update():
    assert texts(encode(CHANGES, DEBEZIUM, key=("k",)).values) == [
        '{"before":{"k":3,"v":"c"},"after":null,"op":"d"}',
        '{"before":{"k":1,"v":"old"},"after":{"k":1,"v":"new"},"op":"u"}',
        '{"before":null,"after":{"k":2,"v":"b"},"op":"c"}',
    ]
    assert [json.loads(text)["op"] for text in texts(encode(CHANGES, DEBEZIUM).values)] == list("ddcc")


@pytest.mark.parametrize("name", ["json", "csv", "raw", "debezium-json", "canal-json", "maxwell-json"])
def test_empty_batches(name):
    assert decode({"k": pl.Int32}, [], {"format": name}, key=("k",), deleted="gone") == []
    assert len(encode(CHANGES.drop("v").clear(), {"format": name}, key=("k",))) == 0


@pytest.mark.parametrize("name", ["json", "debezium-json", "canal-json", "maxwell-json"])
def test_the_iso_standard_writes_a_t(name):
    frame = pl.DataFrame({"at": [datetime(2025, 1, 1)], "all": [[datetime(2025, 1, 2)]]})
    [text] = texts(encode(frame, {"format": name, f"{name}.timestamp-format.standard": "ISO-8601"}).values)
    assert '{"at":"2025-01-01T00:00:00.000","all":["2025-01-02T00:00:00.000"]}' in text
