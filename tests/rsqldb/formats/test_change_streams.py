"""Tables over the events of Debezium, Canal and Maxwell."""

import base64
import json
import random
from datetime import datetime, time
from decimal import Decimal

import pytest

import rsqldb
from rsqldb import Error

UNAVAILABLE = "__debezium_unavailable_value"


@pytest.fixture
def table(db):
    def create(columns, events, options="", format="debezium-json", name="t"):
        db.execute(f"CREATE TABLE {name} ({columns}) WITH ('format' = '{format}'{options})")
        db.produce(name, [json.dumps(event).encode() for event in events])

    return create


def event(op, before=None, after=None, second=0):
    return {"before": before, "after": after, "op": op, "source": {"ts_ms": second * 1000, "db": "shop"}}


def with_schema(value, **type_):
    row = {"type": "struct", "field": "after", "fields": [{"field": "v", **type_}]}
    return {"schema": {"type": "struct", "fields": [row]}, "payload": event("c", None, {"v": value})}


def test_each_message_is_read_by_its_own_schema(db, table, rows):
    db.execute("SET 'table.local-time-zone' = 'Asia/Tokyo'")
    units = {"Timestamp": 1000, "MicroTimestamp": 10**6, "NanoTimestamp": 10**9}
    events = [with_schema(n, type="int64", name=f"io.debezium.time.{name}") for name, n in units.items()]
    events.append(with_schema("1970-01-01T00:00:01Z", type="string", name="io.debezium.time.IsoTimestamp"))
    table("v TIMESTAMP(3)", events * 2)
    assert rows("SELECT v FROM t") == [(datetime(1970, 1, 1, 0, 0, 1),)] * 8


def test_decimals_of_any_size_and_scale(table, rows):
    chance = random.Random(1)
    numbers = [(chance.randrange(-(10**size), 10**size), chance.randrange(-3, 8)) for size in range(60)]
    encoded = (base64.b64encode(n.to_bytes(n.bit_length() // 8 + 1, signed=True)).decode() for n, _ in numbers)
    values = [{"scale": scale, "value": text} for (_, scale), text in zip(numbers, encoded, strict=True)]
    table("v STRING", [with_schema(v, type="struct", name="io.debezium.data.VariableScaleDecimal") for v in values])
    assert sorted(Decimal(v) for (v,) in rows("SELECT v FROM t")) == sorted(Decimal(f"{n}e{-s}") for n, s in numbers)


@pytest.mark.parametrize(
    ("type_", "options", "value", "wanted"),
    [
        ("TIMESTAMP(3)", "", 1000, datetime(1970, 1, 1, 0, 0, 1)),
        ("TIMESTAMP(6)", "", 1000, datetime(1970, 1, 1, 0, 0, 0, 1000)),
        ("TIMESTAMP(6)", ", 'timestamp.unit' = 'ms'", 1000, datetime(1970, 1, 1, 0, 0, 1)),
        ("TIMESTAMP(3)", ", 'debezium-json.timestamp.units' = 'V: s'", 1, datetime(1970, 1, 1, 0, 0, 1)),
        ("TIMESTAMP(3)", "", 1735689600 * 10**6, "out of range as 'ms'"),
        ("TIMESTAMP", "", 1735689600 * 10**3, datetime(2025, 1, 1)),
        ("TIMESTAMP", "", 1735689600 * 10**6, datetime(2025, 1, 1)),
        ("TIMESTAMP", "", 137030400 * 10**6, "does not show its unit"),
        ("TIME", "", 3600 * 10**6, time(1)),
        ("TIME", "", 3600 * 10**3, "does not show its unit"),
        ("DECIMAL(9, 2)", "", "19.99", Decimal("19.99")),
        ("DECIMAL(9, 2)", "", "1224", "may be a decimal in base64"),
        ("DECIMAL(9, 2)", "", "B88=", "may be a decimal in base64"),
        ("DECIMAL(9, 2)", ", 'debezium-json.decimal.handling.mode' = 'string'", "1224", Decimal(1224)),
        ("DECIMAL(9, 2)", ", 'debezium-json.decimal.handling.mode' = 'precise'", "1224", Decimal("-26588.88")),
    ],
)
def test_a_value_with_no_schema_is_never_guessed(table, rows, type_, options, value, wanted):
    table(f"v {type_}", [event("c", None, {"v": value})], options)
    if isinstance(wanted, str):
        with pytest.raises(Error, match=wanted):
            rows("SELECT v FROM t")
    else:
        assert rows("SELECT v FROM t") == [(wanted,)]


def story(seed, keyed, seconds=120):
    """Random events, and the rows that they leave."""
    chance, held, events = random.Random(seed), {}, []
    for second in range(seconds):
        key, roll = chance.randrange(6), chance.random()
        row = {"k": key, "a": f"a{second}", "b": f"b{second}" if second % 3 else None}
        if roll < 0.04:
            events.append(event("t", second=second))
            held.clear()
        elif key not in held:
            events.append(event("c", None, row, second))
            held[key] = row, second
        elif roll < 0.25:
            events.append(event("d", held.pop(key)[0], second=second))
        else:
            old, unchanged = held[key][0], [name for name in "ab" if chance.random() < 0.5 and held[key][0][name]]
            events.append(event("u", None if keyed else old, row | dict.fromkeys(unchanged, UNAVAILABLE), second))
            held[key] = row | {name: old[name] for name in unchanged}, second
    return events, sorted((*row.values(), second * 1000) for row, second in held.values())


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_unchanged_values_truncations_and_metadata_at_any_batch_size(db, table, rows, key, batch):
    events, wanted = story(batch, bool(key))
    table(f"k INT {key}, a STRING, b STRING, at BIGINT METADATA FROM 'source.timestamp'", events)
    db.execute(f"SET 'batch.max-rows' = '{batch}'")
    assert rows("SELECT * FROM t ORDER BY k") == wanted
    assert rows("SELECT COUNT(*), SUM(at) FROM t") == [(len(wanted), sum(row[-1] for row in wanted))]
    assert rows("SELECT reason FROM sys.rejects") == []


@pytest.mark.parametrize("batch", [30, 1000])
def test_a_temporal_join_sees_whole_versions(db, table, rows, batch):
    time_column = "at TIMESTAMP(3) METADATA FROM 'source.timestamp', WATERMARK FOR at AS at"
    table(f"k INT PRIMARY KEY, a STRING, b STRING, {time_column}", story(7, True)[0])
    probes = [{"k": key, "second": second, "at": second * 1000 + 500} for second in range(120) for key in range(6)]
    table("k INT, `second` INT, at TIMESTAMP(3), WATERMARK FOR at AS at", probes, format="json", name="p")
    db.execute(f"SET 'batch.max-rows' = '{batch}'")
    joined = rows("SELECT p.`second`, t.k, a, b FROM p JOIN t FOR SYSTEM_TIME AS OF p.at ON p.k = t.k ORDER BY 1, 2")
    assert joined == [(second, *row[:3]) for second in range(120) for row in story(7, True, second + 1)[1]]


def test_an_unchanged_value_that_was_never_seen_is_rejected(table, rows):
    events = [event("c", None, {"k": 1, "a": "old"}), event("d", {"k": 1})]
    events += [event("u", None, {"k": key, "a": UNAVAILABLE}) for key in (1, 2, 2)]
    table("k INT PRIMARY KEY, a STRING", [*events, event("u", None, {"k": 2, "a": "new"})])
    assert rows("SELECT * FROM t") == [(2, "new")]
    assert ["no row before it" in reason for (reason,) in rows("SELECT reason FROM sys.rejects")] == [True] * 3


def test_repeated_events_need_a_primary_key(db, table, rows):
    db.execute("SET 'table.exec.source.cdc-events-duplicate' = 'true'")
    table("k INT PRIMARY KEY", [event("c", None, {"k": 1})] * 2)
    table("k INT", [], name="keyless")
    assert rows("SELECT COUNT(*) FROM t") == [(1,)]
    assert rows("SELECT * FROM sys.rejects") == []
    with pytest.raises(Error, match="keyless needs a PRIMARY KEY"):
        rows("SELECT * FROM keyless")


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_canal(table, rows, key):
    def change(kind, data=None, old=None, name="items"):
        return {"type": kind, "data": data, "old": old, "table": name, "es": 1000, "pkNames": ["k"]}

    events = [
        change("INSERT", [{"k": "9", "v": "9"}]),
        change("TRUNCATE"),
        change("INSERT", [{"k": "1", "v": None}, {"k": "2", "v": "1224"}, {"k": "3", "v": "3"}]),
        change("ALTER"),
        change("INSERT", [{"k": "no number"}], name="items_old"),
        change("UPDATE", [{"k": "1", "v": "4"}, {"k": "5", "v": "1224"}], [{"v": None}, {"k": "2"}]),
        change("DELETE", [{"k": "3", "v": "3"}]),
        change("INSERT", [{"k": "6"}, {"k": "x"}]),
        change("UPSERT", []),
    ]
    metadata = "at TIMESTAMP(3) METADATA FROM 'event-timestamp', pk ARRAY<STRING> METADATA FROM 'value.pk-names'"
    table(f"k INT {key}, v INT, {metadata}", events, ", 'canal-json.table.include' = 'item.'", "canal-json")
    origin = datetime(1970, 1, 1, 0, 0, 1), ["k"]
    assert rows("SELECT * FROM t ORDER BY k") == [(1, 4, *origin), (5, 1224, *origin)]
    misfit, unknown = (reason for (reason,) in rows("SELECT reason FROM sys.rejects"))
    assert 'column k: "x" is not an INT' in misfit
    assert "not a Canal change" in unknown


def test_canal_sends_a_character_for_each_byte_and_flink_sends_base64(table, rows):
    own = {"type": "INSERT", "mysqlType": {"b": "blob"}}
    events = [own | {"data": [{"b": "\0\xff"}, {"b": "abcd"}]}, {"type": "INSERT", "data": [{"b": "AP8="}]}]
    table("b BYTES", [*events, own | {"data": [{"b": "\u20ac"}]}], format="canal-json")
    assert rows("SELECT * FROM t") == [(b"\0\xff",), (b"abcd",), (b"\0\xff",)]
    assert rows("SELECT COUNT(*) FROM sys.rejects") == [(1,)]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_maxwell(table, rows, key):
    events = [
        {"type": "bootstrap-start", "data": {}},
        {"type": "bootstrap-insert", "data": {"k": 1, "v": None}, "ts": 1},
        {"type": "insert", "data": {"k": 2, "v": 2}, "ts": 2},
        {"type": "table-alter", "old": {}, "def": {}},
        {"type": "update", "data": {"k": 1, "v": 4}, "old": {"v": None}, "ts": 3},
        {"type": "delete", "data": {"k": 2, "v": 2}, "ts": 4},
    ]
    table(f"k INT {key}, v INT, at TIMESTAMP(3) METADATA FROM 'ingestion-timestamp'", events, format="maxwell-json")
    assert rows("SELECT * FROM t") == [(1, 4, datetime(1970, 1, 1, 0, 0, 3))]
    assert rows("SELECT reason FROM sys.rejects") == []


@pytest.mark.parametrize("format", ["canal-json", "maxwell-json"])
def test_an_updating_result_reads_back(db, rows, format):
    db.execute(
        f"""
        CREATE TABLE words (w STRING); INSERT INTO words VALUES ('a'), ('b'), ('a'), (NULL), ('a'), ('b');
        CREATE TABLE counts (w STRING, n BIGINT) WITH ('format' = '{format}');
        SET 'batch.max-rows' = '1';
        INSERT INTO counts SELECT w, COUNT(*) FROM words GROUP BY w HAVING COUNT(*) < 3;
        """
    )
    assert rows("SELECT * FROM counts ORDER BY n") == [(None, 1), ("b", 2)]


def test_a_precision_is_part_of_a_definition_only_where_the_format_uses_it(tmp_path):
    script = "CREATE TABLE t (at TIMESTAMP({})) WITH ('format' = 'debezium-json'); CREATE TABLE u (at TIMESTAMP({}))"
    for precisions in ((3, 3), (3, 6)):
        with rsqldb.connect(tmp_path) as db:
            db.execute(script.format(*precisions))
    with rsqldb.connect(tmp_path) as db, pytest.raises(Error, match="OR REPLACE"):
        db.execute(script.format(6, 3))


def test_the_declaration_keeps_precision_and_metadata(db, rows):
    db.execute(
        "CREATE TABLE t (a ARRAY<TIMESTAMP(6)>, b TIME, d STRING METADATA FROM 'source.database') "
        "WITH ('format' = 'debezium-json')"
    )
    [(shown,)] = rows("SHOW CREATE TABLE t")
    assert "a ARRAY<TIMESTAMP(6)>,\n  b TIME,\n  d STRING METADATA FROM 'value.source.database' VIRTUAL" in shown


@pytest.mark.parametrize(
    ("declaration", "reason"),
    [
        ("(d STRING METADATA FROM 'source.table')", "the format 'json' has no metadata 'source.table'"),
        ("(d STRING METADATA FROM 'source.tabel')", "source.table"),
        ("(a TIME) WITH ('format' = 'debezium-json', 'debezium-json.timestamp.units' = 'b:us')", "must list columns"),
        ("(a INT) WITH ('format' = 'canal-json', 'canal-json.table.include' = '(')", "not a regular expression"),
    ],
)
def test_refusals(db, declaration, reason):
    with pytest.raises(Error, match=reason):
        db.execute(f"CREATE TABLE t {declaration}")


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_events_count_in_the_order_of_writing_whatever_their_shards(db, rows, key, batch):
    events, wanted = story(7, bool(key))
    earlier = [event("c", None, {"k": number}) for number in range(10, 20)]
    db.execute("CREATE TOPIC t WITH ('shards' = '4')")
    db.execute(f"CREATE TABLE t (k INT {key}, a STRING, b STRING) WITH ('format' = 'debezium-json')")
    for each in (*earlier, event("t"), *events):  # Each write with no key goes to the next shard.
        db.produce("t", [json.dumps(each).encode()])
    db.execute(f"SET 'batch.max-rows' = '{batch}'")
    assert rows("SELECT * FROM t ORDER BY k") == [row[:3] for row in wanted]
