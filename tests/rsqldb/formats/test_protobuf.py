"""Protobuf that Google's library writes and reads."""

import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest
from google.protobuf import message_factory

from rsqldb import Error
from rsqldb_engine.formats.protobuf.schema import compile_schema

SCHEMA = """
syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
message Other { string text = 1; }
message Order {
  enum State { NEW = 0; PAID = 1; }
  message Line { string item = 1; sint32 units = 2; State state = 3; }
  int64 id = 1;
  optional string note = 2;
  State state = 3;
  repeated Line lines = 4;
  map<string, double> rates = 5;
  google.protobuf.Timestamp placed = 6;
  google.protobuf.Int32Value rank = 7;
  uint64 big = 8;
  oneof payment { string card = 9; bytes coupon = 10; }
}
"""
COLUMNS = """id BIGINT, note STRING, state STRING, lines ARRAY<ROW<item STRING, units INT, state STRING>>,
rates MAP<STRING, DOUBLE>, placed TIMESTAMP_LTZ(6), `rank` INT, big DECIMAL(20, 0), card STRING, coupon BYTES"""
OWN_SCHEMA = f"'format' = 'protobuf', 'protobuf.schema' = '{SCHEMA}', 'protobuf.message-class-name' = 'shop.Order'"
PLACED = datetime(2025, 1, 31, 14, 5, 0, 123456, UTC)
LINES = [{"item": "é", "units": -2, "state": "PAID"}]
FULL = (-1, "", "PAID", LINES, {"a": 0.5}, PLACED, 0, Decimal(2**64 - 1), "visa", None)
EMPTY = (0, None, "NEW", [], {}, None, None, Decimal(0), None, None)


def message_class(text, name):
    return message_factory.GetMessageClass(compile_schema(text).pool.FindMessageTypeByName(name))


@pytest.fixture(scope="module")
def order():
    fields = {"id": -1, "note": "", "state": "PAID", "lines": LINES, "rates": {"a": 0.5}, "placed": PLACED}
    return message_class(SCHEMA, "shop.Order")(**fields, rank={"value": 0}, big=2**64 - 1, card="visa")


def test_read_and_written_as_googles_library_does(db, rows, messages, order):
    db.execute(f"CREATE TABLE t ({COLUMNS}) WITH ({OWN_SCHEMA}); CREATE TABLE u ({COLUMNS}) WITH ({OWN_SCHEMA})")
    framed = b"\0\0\0\0\7\2\2" + order.SerializeToString()
    db.produce("t", [order.SerializeToString(), b"\x12\x05a", b"", b'{"id": 1}', framed, b"\0\0\0\0\7\2\x08"])
    assert rows("SELECT * FROM t") == [FULL, EMPTY, FULL]
    assert rows("SELECT COUNT(*) FROM sys.rejects") == [(3,)]
    db.execute("INSERT INTO u SELECT * FROM t")
    assert [type(order).FromString(value) for value in messages("u")] == [order, type(order)(), order]


def test_damaged_messages_are_rejected_alone(db, rows, order):
    chance, sound = random.Random(1), order.SerializeToString()
    damaged = [sound[:at] + chance.randbytes(2) + sound[at + 1 :] for at in range(len(sound)) for _ in range(3)]
    db.execute(f"CREATE TABLE t ({COLUMNS}) WITH ({OWN_SCHEMA})")
    db.produce("t", [*damaged, b"\x12" + b"\xff" * 9 + b"\1", b"\x32\x0a\x08" + b"\xff" * 8 + b"\x7f", sound])
    read = rows("SELECT * FROM t")
    assert read[-1] == FULL
    assert len(read) + rows("SELECT COUNT(*) FROM sys.rejects")[0][0] == len(damaged) + 3


def test_a_row_that_the_schema_refuses_is_rejected(db, rows):
    db.execute(
        f"""
        CREATE TABLE t (state STRING, lines ARRAY<ROW<state STRING>>, big INT, card STRING, coupon STRING)
        WITH ({OWN_SCHEMA});
        INSERT INTO t (state) VALUES ('PAID'), ('LOST');
        INSERT INTO t (lines) VALUES (ARRAY[ROW('LOST')]), (ARRAY[ROW('NEW'), NULL]);
        INSERT INTO t (big, card, coupon) VALUES (-1, NULL, NULL), (1, 'a', 'b');
        """
    )
    assert rows("SELECT state FROM t") == [("PAID",)]
    reasons = "\n".join(reason for (reason,) in rows("SELECT reason FROM sys.rejects"))
    for part in ("column state: the", "lines.state: the", "cannot hold NULL", "unsigned", "oneof payment"):
        assert part in reasons


def test_with_no_schema_the_columns_make_one(db, rows):
    columns = "k INT PRIMARY KEY, d DECIMAL(5, 2), a DATE, b TIME, c TIMESTAMP, e INTERVAL DAY TO SECOND, r ROW<n INT>"
    db.execute(f"CREATE TABLE t ({columns}) WITH ('format' = 'protobuf')")
    full = (1, Decimal("1.50"), date(2025, 1, 31), time(1, 2), datetime(2025, 1, 1), timedelta(hours=1), {"n": None})
    db.produce("t", [dict(zip("kdabcer", full, strict=True)), {"k": 0}])
    assert rows("SELECT * FROM t ORDER BY k") == [(0, *[None] * 6), full]


def test_a_date_or_time_that_no_column_can_hold_is_rejected(db, rows):
    schema = """syntax = "proto3"; import "google/type/date.proto"; import "google/protobuf/timestamp.proto";
        message M { google.type.Date born = 1; map<string, google.type.Date> days = 2;
        repeated google.protobuf.Timestamp seen = 3; }"""
    columns = "born DATE, days MAP<STRING, DATE>, seen ARRAY<TIMESTAMP_LTZ>"
    db.execute(f"CREATE TABLE t ({columns}) WITH ('format' = 'protobuf', 'protobuf.schema' = '{schema}')")
    epoch, birthday = {"year": 1970, "month": 1, "day": 1}, {"month": 5, "day": 6}
    given = [{"born": birthday}, {"days": {"a": birthday}}, {"seen": [{"seconds": 10**12}]}, {"born": epoch}]
    db.produce("t", [b"\x08", *(message_class(schema, "M")(**fields).SerializeToString() for fields in given)])
    assert rows("SELECT * FROM t") == [(date(1970, 1, 1), {}, [])]


def test_the_types_that_kafka_connect_imports(db, rows, registry):
    schema = """syntax = "proto3"; import "confluent/meta.proto"; import "confluent/type/decimal.proto";
        message M { confluent.type.Decimal price = 1
        [(confluent.field_meta) = {params: [{key: "scale", value: "2"}]}]; }"""
    db.execute(f"CREATE TABLE t (price DECIMAL(5, 2)) WITH ('format' = 'protobuf', 'protobuf.url' = '{registry.url}')")
    header = registry.register("t-value", schema, "PROTOBUF") + b"\0"
    priced = message_class(schema, "M")(price={"value": (-1999).to_bytes(2, signed=True), "scale": 2})
    db.produce("t", [header + priced.SerializeToString(), header])
    assert rows("SELECT * FROM t") == [(Decimal("-19.99"),), (None,)]


def test_proto2_has_defaults(db, rows):
    schema = 'syntax = "proto2"; message M { optional int32 a = 1 [default = 7]; optional int32 b = 2; }'
    db.execute(f"CREATE TABLE t (a INT, b INT) WITH ('format' = 'protobuf', 'protobuf.schema' = '{schema}')")
    db.produce("t", [b"\x10\1", b"\x08\1"])
    assert rows("SELECT * FROM t") == [(7, 1), (1, None)]


def test_with_a_registry(db, rows, registry, messages, order):
    url = f"'protobuf.url' = '{registry.url}'"
    db.execute(f"CREATE TABLE t (id BIGINT, item STRING) WITH ('format' = 'protobuf', {url})")
    first = registry.register("t-value", SCHEMA, "PROTOBUF")
    registry.register("parts", 'syntax = "proto3"; message Part {}', "PROTOBUF")
    later = 'syntax = "proto3"; import "lib/part.proto"; message Order { Part part = 1; int32 id = 2; }'
    references = [{"name": "lib/part.proto", "subject": "parts", "version": 1}]
    second = registry.register("t-value", later, "PROTOBUF", references)
    line = order.lines[0].SerializeToString()
    db.produce("t", [first + b"\2\2" + order.SerializeToString(), second + b"\0\x10\5", first + b"\4\2\0" + line])
    assert rows("SELECT * FROM t") == [(-1, None), (5, None), (None, "é")]

    db.execute(f"CREATE TABLE u (id BIGINT) WITH ({OWN_SCHEMA}, {url}); INSERT INTO u VALUES (3)")
    assert messages("u") == [first + b"\2\2\x08\3"]
    assert registry.subjects["u-value"] == [{"schema": SCHEMA, "schemaType": "PROTOBUF"}]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("'protobuf.schema' = 'message {'", "not valid: line 1"),
        ("'protobuf.schema' = 'message M {}', 'protobuf.message-class-name' = 'N'", "no message 'N'; it has M"),
        ("'protobuf.schema' = 'message M {}'", "no field for the column n"),
        ("'protobuf.url' = 'localhost:8081'", "the registry's address"),
    ],
)
def test_refusals(db, options, reason):
    with pytest.raises(Error, match=reason):
        db.execute(f"CREATE TABLE t (n INT) WITH ('format' = 'protobuf', {options}); INSERT INTO t VALUES (1)")
