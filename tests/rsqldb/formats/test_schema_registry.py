"""Avro that fastavro writes and reads, by the schemas in a registry."""

import io
import json
from datetime import date, datetime
from decimal import Decimal

import fastavro
import polars as pl
import pytest

from rsqldb import Error
from tests.engine.formats.decoding import decode
from tests.server.serving import served

LOGIN = ", 'avro-confluent.basic-auth.user-info' = 'me:hush'"


def record(name="Payment", /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": each} for key, each in fields.items()]}


def packed(schema, row):
    fastavro.schemaless_writer(buffer := io.BytesIO(), fastavro.parse_schema(schema), row)
    return buffer.getvalue()


def avro(registry, more=""):
    return f"WITH ('format' = 'avro-confluent', 'avro-confluent.url' = '{registry.url}'{more})"


def test_an_evolved_topic_is_read_whole(db, rows, registry):
    versions = [
        (record(amount="int", fee="long"), {"amount": 50, "fee": 3}),
        (record(fee="long", amount="long", gone="string"), {"amount": 51, "fee": 4, "gone": "x"}),
        (
            ["null", record(amount="double", who=record("Who", id="int", name="string"))],
            {"amount": 52.0, "who": {"id": 1, "name": "Ada"}},
        ),
    ]
    db.execute(f"CREATE TABLE t (amount BIGINT, fee BIGINT, who ROW<name STRING, age INT>) {avro(registry)}")
    written = [registry.register("t-value", schema) + packed(schema, row) for schema, row in versions]
    db.produce("t", [*written, b"\0\0\0\0\x63\2", written[0] + b"\0", b"{}", *written])
    assert rows("SELECT * FROM t") == [(50, 3, None), (51, 4, None), (52, None, {"name": "Ada", "age": None})] * 2
    assert len(registry.requests) == 4
    unknown, long, bare = (reason for (reason,) in rows("SELECT reason FROM sys.rejects"))
    assert "schema id 99, which the schema registry" in unknown
    assert "goes on after" in long
    assert "lacks Confluent's header" in bare


def test_the_tables_schema_resolves_as_fastavro_does(db, rows, registry):
    writer = record(old="int", kept="float")
    fields = [
        {"name": "new", "type": "long", "aliases": ["old"]},
        {"name": "kept", "type": "double"},
        {"name": "day", "type": {"type": "int", "logicalType": "date"}, "default": 1},
        {"name": "tags", "type": {"type": "array", "items": "string"}, "default": ["a"]},
        {"name": "note", "type": ["null", "string"], "default": None},
    ]
    reader, payload = {**writer, "fields": fields}, packed(writer, {"old": 7, "kept": 0.5})
    schema = f", 'avro-confluent.schema' = '{json.dumps(reader)}'"
    columns = "`new` BIGINT, kept DOUBLE, `day` DATE, tags ARRAY<STRING>, note STRING"
    db.execute(f"CREATE TABLE t ({columns}) {avro(registry, schema)}")
    db.produce("t", [registry.register("t-value", writer) + payload])
    wanted = fastavro.schemaless_reader(io.BytesIO(payload), writer, reader) | {"day": date(1970, 1, 2)}
    assert db.query("SELECT * FROM t").to_polars().to_dicts() == [wanted]


def test_aliases_and_defaults_apply_within_rows_arrays_and_maps(db, registry):
    def schema(*fields):
        item = {"type": "record", "name": "Item", "fields": list(fields)}
        return record(one=["null", item], many={"type": "array", "items": "Item"}, by={"type": "map", "values": "Item"})

    writer = schema({"name": "old", "type": "int"})
    reader = schema({"name": "n", "type": "long", "aliases": ["old"]}, {"name": "u", "type": "string", "default": "kg"})
    values = [
        {"one": {"old": 1}, "many": [{"old": 2}, {"old": 3}], "by": {"k": {"old": 4}}},
        {"one": None, "many": [], "by": {}},
    ]
    item, option = "ROW<n BIGINT, u STRING>", f", 'avro-confluent.schema' = '{json.dumps(reader)}'"
    db.execute(f"CREATE TABLE t (`one` {item}, many ARRAY<{item}>, `by` MAP<STRING, {item}>) {avro(registry, option)}")
    payloads = [packed(writer, value) for value in values]
    db.produce("t", [registry.register("t-value", writer) + payload for payload in payloads])
    wanted = [fastavro.schemaless_reader(io.BytesIO(payload), writer, reader) for payload in payloads]
    assert db.query("SELECT * FROM t").to_polars().to_dicts() == wanted


def test_references_between_schemas(db, rows, registry):
    registry.register("money/v1", record("Money", cents="long"))
    references = [{"name": "Money", "subject": "money/v1", "version": 1}]
    db.execute(f"CREATE TABLE t (price ROW<cents INT>) {avro(registry)}")
    db.produce("t", [registry.register("t-value", record(price="Money"), references=references) + b"\x0e"])
    assert rows("SELECT * FROM t") == [({"cents": 7},)]


def test_writing_registers_the_schema_and_keeps_microseconds(db, rows, registry, messages):
    registry.require_login("me:hush")
    login = LOGIN + ", 'avro-confluent.basic-auth.credentials-source' = 'USER_INFO'"
    db.execute(f"CREATE TABLE t (fine TIMESTAMP(6), coarse TIMESTAMP(3), d DECIMAL(5, 2)) {avro(registry, login)}")
    assert registry.requests == []
    db.execute(
        "INSERT INTO t VALUES (TIMESTAMP '2025-01-01 00:00:00.123456', TIMESTAMP '2025-01-01 00:00:00.123', 1.5)"
    )
    row = datetime(2025, 1, 1, 0, 0, 0, 123456), datetime(2025, 1, 1, 0, 0, 0, 123000), Decimal("1.50")
    [message], [registered] = messages("t"), registry.subjects["t-value"]
    assert message[:5] == b"\0\0\0\0\1"
    assert tuple(fastavro.schemaless_reader(io.BytesIO(message[5:]), json.loads(registered["schema"])).values()) == row
    assert rows("SELECT * FROM t") == [row]


def test_a_registry_that_fails_costs_no_message(db, rows, registry):
    schema = record(n="int")
    db.execute(f"CREATE TABLE t (n INT) {avro(registry)}; CREATE TABLE frozen (n INT) {avro(registry)}")
    db.produce("t", [registry.register("t-value", schema) + packed(schema, {"n": 1})])
    with pytest.raises(Error, match="incompatible"):
        db.execute("INSERT INTO frozen VALUES (1)")
    registry.require_login("me:hush")
    with pytest.raises(Error, match="status 401"):
        rows("SELECT * FROM t")
    registry.authorization, registry.failures = "Bearer hush", 1
    assert rows("SELECT * FROM t /*+ OPTIONS('avro-confluent.bearer-auth.token' = 'hush') */") == [(1,)]
    assert rows("SELECT reason FROM sys.rejects") == []


def test_with_no_registry_a_second_id_is_rejected_wherever_reading_starts(db, rows):
    db.execute("CREATE TABLE t (amount BIGINT NOT NULL, fee BIGINT NOT NULL) WITH ('format' = 'avro-confluent')")
    db.produce("t", [b"\0\0\0\0\7", b"\0\0\0\0\1\x64\x06", b"\0\0\0\0\2\x06\x64", b"\0\0\0\0\1\x66\x06"])
    assert rows("SELECT * FROM t") == [(50, 3), (51, 3)]
    assert rows("SELECT * FROM t /*+ OPTIONS('scan.startup.mode' = 'offset', 'scan.startup.offset' = '2') */") == [
        (51, 3)
    ]


def test_the_key_of_a_delete_is_read_by_its_own_schema(registry):
    key, other = record(b="string", a="int"), record(id="int")
    keys = [
        registry.register("t-key", key) + packed(key, {"a": 1, "b": "x"}),
        registry.register("u-key", other) + b"\2",
    ]
    options = {"format": "avro-confluent", "avro-confluent.url": registry.url}
    good, bad = decode({"a": pl.Int32, "b": pl.String}, [None] * 2, options, keys, key=("a", "b"), deleted="gone")
    assert good == (1, "x", True)
    assert "it has no value for a, b" in bad


def test_sql_that_is_sent_to_a_server_reaches_only_allowed_registries(tmp_path, registry):
    registry.require_login("me:hush")
    with_login = registry.url.replace("//", "//me:hush@")
    with served(tmp_path, f'[message_storage]\nallowed_urls = ["{registry.url}"]') as api:
        api.submit(f"CREATE TABLE t (n INT) WITH ('format' = 'avro-confluent', 'avro-confluent.url' = '{with_login}')")
        api.submit(f"CREATE TABLE u (n INT) {avro(registry, LOGIN)}")
        api.submit("INSERT INTO t VALUES (1)")
        assert "1" in str(api.query("SELECT n FROM t"))
        asked, elsewhere = len(registry.requests), registry.url.replace("127.0.0.1", "localhost")
        for sql in (
            f"CREATE TABLE v (n INT) WITH ('format' = 'avro-confluent', 'avro-confluent.url' = '{elsewhere}')",
            f"CREATE TABLE v (n INT) WITH ('format' = 'protobuf', 'protobuf.url' = '{registry.url},{elsewhere}')",
            f"SELECT * FROM t /*+ OPTIONS('avro-confluent.url' = '{elsewhere}') */",
            f"ALTER TABLE t SET ('avro-confluent.schema-registry.url' = '{elsewhere}')",
        ):
            assert "allowed_urls" in str(api.refusal(sql))
        assert len(registry.requests) == asked
        shown = [api.query(sql) for sql in ("SHOW CREATE TABLE t", "SHOW CREATE TABLE u", "EXPLAIN SELECT * FROM t")]
        registry.require_login("someone:else")
        shown.append(api.refusal("SELECT * FROM t"))
    assert "status 401" in str(shown)
    assert "hush" not in str(shown)
