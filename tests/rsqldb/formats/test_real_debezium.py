"""Real Debezium, with its default settings, on real PostgreSQL: our tables must equal PostgreSQL's."""

import json
import random
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from tests.isolation import skip_or_fail
from tools.brokers import jars, java

pytestmark = pytest.mark.brokers

# PostgreSQL's type, ours, and two values. A fifth item says how PostgreSQL shows what we hold.
TYPES = [
    ("boolean", "BOOLEAN", "true", "false"),
    ("smallint", "SMALLINT", "-32768", "7"),
    ("bigint", "BIGINT", "9223372036854775807", "-1"),
    ("real", "FLOAT", "1.5", "-0.25"),
    ("double precision", "DOUBLE", "1e300", "'-Infinity'"),
    ("numeric(10, 2)", "DECIMAL(10, 2)", "19.99", "-26588.88"),
    ("numeric(38, 10)", "DECIMAL(38, 10)", "1234567890123456789012345678.0123456789", "-0.0000000001"),
    ("numeric", "DECIMAL(20, 5)", "3.14159", "-1200"),
    ("numeric", "STRING", "1e50 + 0.5", "-0.001", "{}::text"),
    ("numeric(12)", "BIGINT", "123456789012", "0"),
    ("money", "DECIMAL(19, 2)", "12.34", "-0.5", "{}::numeric"),
    ("text", "STRING", "'é \"q\" \\ 😀'", "''"),
    ("varchar(9)", "STRING", "'1284'", "'null'"),
    ("bytea", "BYTES", "'\\x00ff10'", "''"),
    ("uuid", "STRING", "gen_random_uuid()", "gen_random_uuid()", "{}::text"),
    ("jsonb", "STRING", "'{\"a\": [1, 2]}'", "'7'", "{}::text"),
    ("jsonb", "ROW<a INT>", "'{\"a\": 1}'", "'{\"a\": null}'"),
    ("hstore", "MAP<STRING, STRING>", "'a=>1'", "'b=>2, c=>3'", "{}::jsonb"),
    ("mood", "STRING", "'glad'", "'sad'"),
    ("inet", "STRING", "'10.0.0.0/8'", "'::1'", "abbrev({})"),
    ("bit(10)", "STRING", "B'0100000011'", "B'0000000000'", "{}::text"),
    ("bit(10)", "INT", "B'0100000011'", "B'1111111111'", "{}::int"),
    ("date", "DATE", "'1969-12-31'", "'9999-12-31'"),
    ("time", "TIME(6)", "'00:00:01.000002'", "'23:59:59.999999'"),
    ("time(3)", "TIME(3)", "'00:00:01.002'", "'23:59:59.999'"),
    ("timestamp", "TIMESTAMP(6)", "'1974-05-06 07:08:09.123456'", "'2025-03-09 02:30:00'"),
    ("timestamp(3)", "TIMESTAMP(3)", "'1969-12-31 23:59:59.999'", "'9999-12-31 00:00:00'"),
    ("timestamptz", "TIMESTAMP_LTZ(6)", "'2025-01-31 14:05:00.000001+02'", "'1960-01-01 00:00:00+00'"),
    ("interval", "INTERVAL DAY TO SECOND", "'3 days 04:05:06.789'", "'-1 second'"),
    ("integer[]", "ARRAY<INT>", "'{1,NULL,3}'", "'{}'"),
    ("text[]", "ARRAY<STRING>", "'{a,\"b c\"}'", "'{}'"),
    ("numeric(5, 2)[]", "ARRAY<DECIMAL(5, 2)>", "'{1.5,-2.25}'", "'{0}'"),
    ("date[]", "ARRAY<DATE>", "'{2025-01-31}'", "'{1960-01-01,NULL}'"),
    ("timestamp[]", "ARRAY<TIMESTAMP(6)>", "'{\"2025-01-31 14:05:00.123456\"}'", "'{}'"),
]
NAMES = [f"c{number}" for number in range(len(TYPES))]
LONG_COLUMNS = {
    "note": ("text", "STRING"),
    "photo": ("bytea", "BYTES"),
    "doc": ("jsonb", "STRING"),
    "words": ("text[]", "ARRAY<STRING>"),
    "numbers": ("integer[]", "ARRAY<INT>"),
    "ids": ("uuid[]", "ARRAY<STRING>"),
    "pairs": ("hstore", "MAP<STRING, STRING>"),
}
LONG_SHOWN = "note, photo, doc::text, words, numbers, ids::text[], pairs::jsonb"


def long_row(key):
    noise = random.Random(key)
    text, numbers = noise.randbytes(6000).hex(), [noise.randrange(2**31) for _ in range(3000)]
    ids = "ARRAY(SELECT gen_random_uuid() FROM generate_series(1, 500))"
    return f"""({key}, 0, '{text}', '\\x{text}', '"{text}"', '{{{text}}}', ARRAY{numbers}, {ids}, 'k=>{text}')"""


@pytest.fixture(scope="module")
def captured(postgres, tmp_path_factory):
    """The database, and the messages of each of its tables."""
    try:
        jars.folder("debezium")
    except jars.MissingBrokerError as error:
        skip_or_fail(str(error))
    database, folder = postgres.create_database(), tmp_path_factory.mktemp("debezium")
    first, second = (", ".join(each[place] for each in TYPES) for place in (2, 3))
    typed = ", ".join(f"{name} {each[0]}" for name, each in zip(NAMES, TYPES, strict=True))
    long = ", ".join(f"{name} {types[0]}" for name, types in LONG_COLUMNS.items())
    postgres.execute(
        database,
        f"""
        CREATE EXTENSION hstore; CREATE TYPE mood AS ENUM ('glad', 'sad');
        CREATE TABLE typed (id int PRIMARY KEY, {typed}); CREATE TABLE whole (LIKE typed);
        CREATE TABLE long (id int PRIMARY KEY, n int, {long}); CREATE TABLE long_whole (LIKE long);
        ALTER TABLE whole REPLICA IDENTITY FULL; ALTER TABLE long_whole REPLICA IDENTITY FULL;
        CREATE TABLE emptied (id int PRIMARY KEY); CREATE TABLE marks (id int PRIMARY KEY);
        INSERT INTO typed VALUES (1, {first}), (2, {second}), (3, {first}), (4, {first});
        INSERT INTO whole SELECT * FROM typed; INSERT INTO emptied VALUES (1), (2);
        INSERT INTO long VALUES {long_row(1)}; INSERT INTO long_whole SELECT * FROM long;
        """,
    )
    changes = [
        f"""
        INSERT INTO {table} VALUES (5, {first}), (6, {second}); INSERT INTO {table} (id) VALUES (7);
        UPDATE {table} SET ({", ".join(NAMES)}) = ({second}) WHERE id = 3;
        UPDATE {table} SET id = 8 WHERE id = 5; DELETE FROM {table} WHERE id = 4;
        INSERT INTO {long_table} VALUES {long_row(2)}; UPDATE {long_table} SET n = n + 1;
        UPDATE {long_table} SET n = n + 1, note = 'short' WHERE id = 2; UPDATE {long_table} SET n = n + 1;
        """
        for table, long_table in (("typed", "long"), ("whole", "long_whole"))
    ]
    changes.append("TRUNCATE emptied; INSERT INTO emptied VALUES (2), (3); INSERT INTO marks VALUES (1)")
    properties = {
        "name": "test",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "topic.prefix": "test",
        "plugin.name": "pgoutput",
        "slot.name": f"slot_{database}",
        "skipped.operations": "none",  # By default it skips truncations.
        **{f"database.{key}": getattr(postgres, key) for key in ("port", "user", "password")},
        "database.hostname": postgres.host,
        "database.dbname": database,
    }
    (folder / "properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    source = Path(__file__).with_name("DebeziumLines.java")
    command = java.command("debezium", "DebeziumLines", folder / "properties", sources=[source])
    messages, table = {}, None
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            for line in process.stdout:
                if event := json.loads(line):
                    table = event["payload"]["source"]["table"]
                messages.setdefault(table, []).append(line.strip() if event else b"")
                if changes:  # The slot is made before the snapshot, so it has these.
                    postgres.execute(database, ";".join(changes))
                    changes = []
                if table == "marks":
                    return database, messages
        finally:
            process.kill()
    pytest.fail("Debezium ended early")


def comparable(value):
    if isinstance(value, memoryview):
        return bytes(value)
    return value // timedelta(microseconds=1) if isinstance(value, timedelta) else value


@pytest.fixture
def check(db, rows, postgres, captured):
    database, messages = captured

    def compare(table, columns, shown, change=lambda message: message, options=""):
        db.execute("SET 'table.local-time-zone' = 'America/New_York'")
        db.execute(f"CREATE TABLE t ({columns}) WITH ('format' = 'debezium-json'{options})")
        db.produce("t", [change(message) for message in messages[table] if message])
        ours = rows("SELECT * FROM t ORDER BY id")
        assert rows("SELECT reason FROM sys.rejects") == []
        theirs = postgres.execute(database, f"SELECT {shown} FROM {table} ORDER BY id")
        for our_row, their_row in zip(ours, theirs, strict=True):
            assert list(map(comparable, our_row)) == list(map(comparable, their_row))

    return compare


def columns_of(types):
    declared = ", ".join(f"{name} {each[1]}" for name, each in types.items())
    return declared, ", ".join((*each, "{}")[4].format(name) for name, each in types.items())


@pytest.mark.parametrize(("table", "key"), [("typed", "PRIMARY KEY"), ("whole", "PRIMARY KEY"), ("whole", "")])
def test_every_common_type(check, table, key):
    declared, shown = columns_of(dict(zip(NAMES, TYPES, strict=True)))
    check(table, f"id INT {key}, {declared}", f"id, {shown}")


def test_with_no_schema_the_columns_tell_units_and_scales(check):
    types = {name: each for name, each in zip(NAMES, TYPES, strict=True) if not each[0].startswith("bit")}
    declared, shown = columns_of({name: each for name, each in types.items() if each[:2] != ("numeric", "STRING")})

    def without_schema(message):
        return json.dumps(json.loads(message)["payload"]).encode()

    precise = ", 'debezium-json.decimal.handling.mode' = 'precise'"
    check(
        "typed",
        f"id INT PRIMARY KEY, {declared}",
        f"id, {shown}",
        without_schema,
        precise,
    )


@pytest.mark.parametrize(("table", "key"), [("long", "PRIMARY KEY"), ("long_whole", "")])
def test_long_values_outlast_updates_that_leave_them_alone(check, captured, table, key):
    assert any(b"__debezium_unavailable_value" in message for message in captured[1]["long"])
    declared = ", ".join(f"{name} {types[1]}" for name, types in LONG_COLUMNS.items())
    check(table, f"id INT {key}, n INT, {declared}", f"id, n, {LONG_SHOWN}")


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_truncation_and_metadata(check, key):
    check("emptied", f"id INT {key}, origin STRING METADATA FROM 'value.source.table'", "id, 'emptied'")


def test_inferred_columns_follow_the_schema(db, rows, postgres, captured):
    database, messages = captured
    db.produce("t", [message for message in messages["whole"] if message])
    db.execute("CREATE TABLE t WITH ('format' = 'debezium-json')")
    logical = ("numeric(10, 2)", "date", "time", "timestamp", "timestamp(3)", "timestamptz", "interval", "date[]")
    names = ", ".join(name for name, each in zip(NAMES, TYPES, strict=True) if each[0] in logical)
    assert rows(f"SELECT {names} FROM t ORDER BY id") == postgres.execute(
        database, f"SELECT {names} FROM whole ORDER BY id"
    )
