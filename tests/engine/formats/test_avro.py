"""Avro, with fastavro at the other end."""

import io
import json
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import fastavro
import polars as pl
import pytest

from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.avro import schema as schemas
from rsqldb_engine.formats.avro.walk import MAX_ITEMS
from rsqldb_engine.formats.protocols import EncodeOptions, FormatError
from rsqldb_storage.common.values import Values
from tests.engine.formats.decoding import decode, encode, reading


def record(name="r", **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": type_} for n, type_ in fields.items()]}


def array(items):
    return {"type": "array", "items": items}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def options(schema, **more):
    return {"format": "avro", "avro.schema": json.dumps(schema), **more}


def packed(schema, value):
    fastavro.schemaless_writer(buffer := io.BytesIO(), schema, value)
    return buffer.getvalue()


def unpacked(schema, message):
    return fastavro.schemaless_reader(io.BytesIO(message), schema)


def encoded(frame, given):
    return registry.encoder(EncodeOptions(frame.schema, given)).encode(frame)


def random_type(chance, depth):
    """A schema, and a function that makes a value of it."""
    name, sized = f"n{chance.getrandbits(40)}", lambda bits: chance.getrandbits(bits) - 2 ** (bits - 1)
    moment = lambda: datetime(1970, 1, 1) + timedelta(milliseconds=sized(44))  # noqa: E731
    decimal = lambda bits: Decimal(f"{sized(chance.randint(1, bits))}e-2")  # noqa: E731
    leaves = [
        ("boolean", lambda: chance.random() < 0.5),
        ("int", lambda: sized(chance.randint(1, 32))),
        ("long", lambda: chance.choice([sized(chance.randint(1, 64)), -(2**63), 2**63 - 1])),
        ("float", lambda: sized(16) / 4),
        ("double", chance.random),
        ("string", lambda: "".join(chance.choices("a\né🎫\0", k=chance.choice([0, 3, 70])))),
        ("bytes", lambda: chance.randbytes(chance.randrange(4))),
        ({"type": "fixed", "name": name, "size": 3}, lambda: chance.randbytes(3)),
        ({"type": "enum", "name": name, "symbols": ["A", "B"]}, lambda: chance.choice("AB")),
        (logical("int", "date"), lambda: moment().date()),
        (logical("int", "time-millis"), lambda: moment().time()),
        (logical("long", "time-micros"), lambda: time(23, 59, 59, chance.randrange(10**6))),
        (logical("long", "timestamp-millis"), lambda: moment().replace(tzinfo=UTC)),
        (logical("long", "timestamp-micros"), lambda: moment().replace(tzinfo=UTC, microsecond=7)),
        (logical("bytes", "decimal", precision=38, scale=2), lambda: decimal(126)),
        (
            logical("fixed", "decimal", precision=9, scale=2, name=name, size=chance.choice([4, 20])),
            lambda: decimal(30),
        ),
    ]
    kind = chance.choice(["leaf", "leaf", "nullable", "array", "map", "record"] if depth else ["leaf"])
    if kind == "leaf":
        return chance.choice(leaves)
    if kind == "record":
        return random_record(chance, depth - 1)
    inner, make = random_type(chance, depth - 1)
    if kind == "array":
        return array(inner), lambda: [make() for _ in range(chance.randrange(4))]
    if kind == "map":
        return {"type": "map", "values": inner}, lambda: {f"k{n}": make() for n in range(chance.randrange(3))}
    union = inner if isinstance(inner, list) else chance.choice([["null", inner], [inner, "null"]])
    return union, lambda: make() if chance.random() < 0.7 else None


def random_record(chance, depth):
    fields = {f"f{number}": random_type(chance, depth) for number in range(chance.randint(1, 4))}
    schema = record(f"n{chance.getrandbits(40)}", **{name: type_ for name, (type_, _) in fields.items()})
    return schema, lambda: {name: make() for name, (_, make) in fields.items()}


@pytest.mark.parametrize("seed", range(60))
def test_any_schema_agrees_with_fastavro_and_a_damaged_message_spoils_no_other(seed):
    chance = random.Random(seed)
    schema, make = random_record(chance, 3)
    rows = [make() for _ in range(20)]
    messages, expected = [packed(schema, row) for row in rows], [tuple(row.values()) for row in rows]
    columns = schemas.parse(json.dumps(schema)).dtype.to_schema()
    assert decode(columns, messages, options(schema)) == expected

    decoder = registry.decoder(reading(columns, options(schema)))
    written = encode(decoder.decode(Values.from_list(messages)).frame, options(schema)).values.to_list()
    assert [unpacked(schema, message) for message in written] == rows

    damaged = []
    for message in messages:
        at = chance.randrange(len(message))
        noise = chance.choice([chance.randbytes(2), b"\xff" * 11, b"\xfe" + b"\xff" * 8 + b"\1", b"\xff" * 9 + b"\1"])
        damaged += [message[:at] + noise + message[at + 1 :], message[:-1] or b"\xff" * 30, message + b"\0", message]
    found = decode(columns, damaged, options(schema))
    assert found[3::4] == expected
    assert all(isinstance(reason, str) for reason in found[1::4] + found[2::4])
    assert [repr(decode(columns, [each], options(schema))[0]) for each in damaged[:12:4]] == [*map(repr, found[:12:4])]


def test_fields_are_matched_by_name_and_converted_as_in_any_format():
    schema = record(ID="long", At="long", Buyer=record("b", Name="string", age="int"), unused="bytes", n="string")
    columns = {"id": pl.Int16, "at": TIMESTAMP, "buyer": pl.Struct({"name": pl.String}), "n": pl.Int32, "no": pl.Date}
    row = {"ID": 7, "At": 1000, "Buyer": {"Name": "Ada", "age": 3}, "unused": b"\xff", "n": "12"}
    messages = [packed(schema, row), packed(schema, row | {"ID": 70_000}), None, b""]
    assert decode(columns, messages, options(schema)) == [
        (7, datetime(1970, 1, 1, 0, 0, 1), {"name": "Ada"}, 12, None),
        "column id: '70000' is not a SMALLINT",
        None,
        None,
    ]
    assert decode(columns, messages[:2], options(schema), wanted=["n"]) == [(12,), (12,)]
    assert decode(columns, [messages[0], b"\1"], options(schema), wanted=[])[0] == ()


def test_unions_names_and_blocks():
    point = record("point", x="int") | {"namespace": "geo"}
    schema = record(u=["null", "int", "string", point], again=array("geo.point"))
    rows = [{"u": value, "again": []} for value in (None, 5, "five", {"x": 1})]
    two_blocks = b"\0" + b"\x03\x04\x02\x04" + b"\x02\x06" + b"\0"
    found = decode(
        {"u": pl.String, "again": pl.String}, [*(packed(schema, r) for r in rows), two_blocks], options(schema)
    )
    assert found == [(None, "[]"), ("5", "[]"), ("five", "[]"), ('{"x":1}', "[]"), (None, '[{"x":1},{"x":2},{"x":3}]')]

    schema = record(u=["int", "null", "string", "long"])
    for values in (["5", None], [5, 2**40, None]):
        written = encode(pl.DataFrame({"u": values}), options(schema)).values.to_list()
        assert [unpacked(schema, message)["u"] for message in written] == values


EVENTS = ["null", record("made", id="int"), record("named", id="int", who="string"), record("gone", why="string")]


@pytest.mark.parametrize(
    ("union", "column", "expected"),
    [
        (["null", "string", "double", "long"], pl.Series([1, None], dtype=pl.Int32), [1, None]),
        (["boolean", "long"], pl.Series([1, 5], dtype=pl.Int16), [1, 5]),
        (["string", "int", "double"], pl.Series([2.0], dtype=pl.Float32), [2.0]),
        (["string", "int"], pl.Series([7, 2**40]), [7, str(2**40)]),
        (EVENTS, pl.Series([{"id": 1}, None]), [{"id": 1}, None]),
        (EVENTS, pl.Series([{"id": 1, "who": "a"}]), [{"id": 1, "who": "a"}]),
        (EVENTS, pl.Series([{"why": "b"}]), [{"why": "b"}]),
        (
            EVENTS,
            pl.Series(['{"id":1,"who":"a"}', None, '{"id":2}', '{"why":"b"}']),
            [{"id": 1, "who": "a"}, None, {"id": 2}, {"why": "b"}],
        ),
    ],
)
def test_a_value_takes_the_branch_that_keeps_it_as_it_is(union, column, expected):
    schema = record(u=union)
    written = encode(column.to_frame("u"), options(schema)).values.to_list()
    assert repr([unpacked(schema, message)["u"] for message in written]) == repr(expected)


def test_a_column_fills_one_of_two_fields_that_differ_in_case():
    schema = record(A=["null", "int"], a="int")
    assert unpacked(schema, encode(pl.DataFrame({"a": [1]}), options(schema)).values[0]) == {"A": None, "a": 1}


def test_a_schema_that_is_no_record_is_the_one_column():
    assert decode({"s": pl.String}, [b"\x04hi"], options("string")) == [("hi",)]


@pytest.mark.parametrize(
    ("type_", "dtype", "message", "reason"),
    [
        ("string", pl.String, b"\x02\xff", "column a: the text is not UTF-8"),
        ("string", pl.String, b'{"a":"text"}', "at the field a; is it JSON?"),
        ("string", pl.String, b"\0\0\0\0\1\x02a", "is its 'format' 'avro-confluent'?"),
        ("boolean", pl.Boolean, b"\2", "does not fit the Avro schema at the field a"),
        ("int", pl.Int64, packed("long", 2**31), "does not fit"),
        (logical("long", "timestamp-millis"), INSTANT, packed("long", 2**62), "timestamp-millis is out of range"),
        (logical("bytes", "decimal", precision=2), pl.Int32, b"\x02\x64", "more than 2 digits"),
        (logical("bytes", "decimal", precision=38), pl.String, b"\x22\1" + bytes(16), "more than 38 digits"),
        (array("null"), pl.String, packed("long", 2**60) + b"\0", f"more than {MAX_ITEMS:,} items"),
        (array("double"), pl.String, packed("long", 2**60) + b"\0", "does not fit"),
    ],
)
def test_a_bad_message_gets_its_reason(type_, dtype, message, reason):
    assert reason in decode({"a": dtype}, [message], options(record(a=type_)))[0]


def test_confluents_framing():
    given = options(record(a="int"), format="avro-confluent")
    messages = [b"\0\0\0\1\x07\x54", b"\0\0\0\0\x08\x54", b"\x54", b"\0\0"]
    first, second, *_ = decode({"a": pl.Int32}, messages, given)
    assert first == (42,)
    assert "schema id 8, and the topic's first has 263" in second
    with pytest.raises(FormatError, match=r"set 'avro-confluent\.schema-id'"):
        encode(pl.DataFrame({"a": [42]}), given)

    given["avro-confluent.schema-id"] = "263"
    assert encode(pl.DataFrame({"a": [42]}), given).values.to_list() == messages[:1]
    good, other, *bare = decode({"a": pl.Int32}, messages, given)
    assert (good, other) == ((42,), "the message has schema id 8, but 'avro-confluent.schema-id' is 263")
    assert all("lacks Confluent's header" in reason for reason in bare)


def test_a_derived_schema_has_nullable_fields_and_times_in_milliseconds():
    row = {"id": 1, "at": datetime(2025, 1, 31, 1, 2, 3, 4000), "day": date(2025, 1, 31), "tags": ["a", None]}
    frame = pl.DataFrame([row])
    given = registry.with_schema({"format": "avro"}, reading(frame.schema).fields, {"id"})
    schema = record(id="long", at=["null", "long"], day=["null", "int"], tags=["null", array(["null", "string"])])
    expected = packed(schema, row | {"at": 1738285323004, "day": 20119})
    assert encode(frame, given).values.to_list() == [expected]
    assert decode(frame.schema, [expected], given, wanted=["at"]) == [(row["at"],)]


def test_a_row_that_the_schema_refuses_is_marked_alone():
    symbols = {"type": "enum", "name": "e", "symbols": ["A"]}
    schema = record(n="int", e=["null", symbols], f=array({"type": "fixed", "name": "f", "size": 1}))
    frame = pl.DataFrame(
        [(1, "A", [b"x"]), (None, "A", []), (2**31, None, []), (1, "B", []), (1, None, [b"x", b"xy"]), (2, None, [])],
        {"n": pl.Int64, "e": pl.String, "f": pl.List(pl.Binary)},
        orient="row",
    )
    result = encoded(frame, options(schema))
    assert result.errors.to_list() == [
        None,
        "column n: the Avro schema does not allow NULL",
        "column n: '2147483648' is not an INT",
        "column e: 'B' is no symbol of the Avro enum",
        "column f: the Avro schema wants a value of 1 bytes",
        None,
    ]
    assert unpacked(schema, result.messages.values[5]) == {"n": 2, "e": None, "f": []}


def test_a_field_with_no_column_gets_its_default():
    defaults = {"s": "x", "b": "\xff", "day": 3, "l": [1, 2], "u": "first"}
    types = {"s": "string", "b": "bytes", "day": logical("int", "date"), "l": array("int"), "u": ["string", "null"]}
    schema = record(a="int", absent=["null", "int"])
    schema["fields"] += [{"name": name, "type": types[name], "default": defaults[name]} for name in defaults]
    [message] = encode(pl.DataFrame({"A": [1]}), options(schema)).values.to_list()
    assert unpacked(schema, message) == defaults | {"a": 1, "absent": None, "b": b"\xff", "day": date(1970, 1, 4)}


def test_a_default_may_have_logical_types_and_bytes_deep_inside():
    day, cents = logical("int", "date"), logical("bytes", "decimal", precision=4, scale=2)
    inner = record("inner", at=logical("long", "timestamp-millis"), price=["null", cents], raw="bytes")
    inner["fields"].append({"name": "day", "type": day, "default": 1})
    types = {"r": inner, "l": array(day), "m": {"type": "map", "values": day}, "none": array(day)}
    defaults = {"r": {"at": 1000, "price": "\xff", "raw": "\xfe"}, "l": [0, 2], "m": {"k": 3}, "none": []}
    schema = record("outer", a="int")
    schema["fields"] += [{"name": name, "type": types[name], "default": defaults[name]} for name in defaults]
    [message] = encode(pl.DataFrame({"a": [1]}), options(schema)).values.to_list()
    at, days = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC), [date(1970, 1, number) for number in range(1, 5)]
    assert unpacked(schema, message) == {
        "a": 1,
        "r": {"at": at, "price": Decimal("-0.01"), "raw": b"\xfe", "day": days[1]},
        "l": [days[0], days[2]],
        "m": {"k": days[3]},
        "none": [],
    }


@pytest.mark.parametrize("header", [b"", b"\0\0\0\0\7"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_union_of_null_and_a_record_has_the_records_columns(header, order):
    schema, row = ["null", record(a="int", s="string")][::order], {"a": 1, "s": "x"}
    given = options(schema) | ({"format": "avro-confluent", "avro-confluent.schema-id": "7"} if header else {})
    [message] = encode(pl.DataFrame([row]), given).values.to_list()
    assert message == header + packed(schema, row)
    columns = {"a": pl.Int32, "s": pl.String}
    assert decode(columns, [header + packed(schema, None), message], given) == decode(columns, [b"", message], given)
    assert decode(columns, [message], given) == [(1, "x")]
    assert "neither null nor the record" in decode(columns, [header + b"\4\2\2x"], given)[0]


def doubling(times):
    fields = {"f0": record("t0", a="int")}
    return record(**fields, **{f"f{n}": record(f"t{n}", a=f"t{n - 1}", b=f"t{n - 1}") for n in range(1, times)})


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ("{'type': 'record'}", "is not JSON"),
        (json.dumps(record(a="integer")), "at the field a, there is no type 'integer'"),
        (json.dumps(record(a={"type": "array"})), "is no complete type"),
        (json.dumps({"type": "record", "name": "r"}), "needs fields"),
        (json.dumps(record(a=["null", "r"])), "contains itself"),
        (json.dumps(doubling(40)), "up to 10,000 types"),
        ("[" * 5000 + "]" * 5000, "nested up to"),
        (json.dumps(record(b="int")), "no field for the column a"),
        (json.dumps(record(a="int", b="int")), "field b of the Avro schema has no column"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_schema_is_refused(schema, complaint):
    with pytest.raises(FormatError, match=complaint):
        encode(pl.DataFrame({"a": [1]}), {"format": "avro", "avro.schema": schema})
