"""psycopg and asyncpg: values, parameters, transactions, cursors, COPY and cancellation."""

import asyncio
import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import asyncpg
import psycopg
import pytest
from psycopg import errors

from tests.server.serving import until

VALUES = {
    "boolean": True,
    "int2": -7,
    "int4": 2**31 - 1,
    "int8": -(2**63),
    "real": 1.5,
    "double precision": -1e300,
    "numeric(20, 5)": Decimal("-120000.00340"),
    "text": 'it\'s \\ ${x} $1 \t\r\n"żółw", 🐢',
    "bytea": b"\x00\xff\\",
    "date": date(1999, 12, 31),
    "time": time(1, 2, 3, 400),
    "timestamp": datetime(2026, 1, 2, 3, 4, 50),
    "timestamp with time zone": datetime(1970, 1, 1, 0, 0, 0, 1, UTC),
    "int8[]": [1, None, -3],
    "text[]": ["", "NULL", None, 'a"b\\, {c}'],
}
ROW = tuple(VALUES.values())


def create_every_type(db, name):
    columns = ", ".join(f"c{number} {type_}" for number, type_ in enumerate(VALUES))
    db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, {columns}); CREATE INDEX ON {name} (c1)")


@pytest.mark.parametrize("mark", ["t", "b"])
def test_every_type_goes_in_and_out(db, mark):
    create_every_type(db, table := f"every_{mark}")
    rows = [(1, *ROW), (2, *[None] * len(ROW))]
    db.cursor().executemany(f"INSERT INTO {table} VALUES ({', '.join([f'%{mark}'] * len(rows[0]))})", rows)
    cursor = db.cursor(binary=mark == "b")
    assert cursor.execute(f"SELECT * FROM {table} ORDER BY id").fetchall() == rows
    for row in rows * 2:  # Look-ups write their row by another path.
        assert cursor.execute(f"SELECT * FROM {table} WHERE id = %s", row[:1]).fetchall() == [row]
    length = timedelta(days=-2, seconds=5)
    sql = f"SELECT %{mark}, MAP['a', 1.5], ARRAY[ARRAY[1]], NULL, 'Infinity'::float8, 0.00"
    assert cursor.execute(sql, [length]).fetchone() == (length, {"a": 1.5}, [[1]], None, float("inf"), Decimal("0.00"))


def test_asyncpg(db, url):
    create_every_type(db, "every_async")

    async def main():
        async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool, pool.acquire() as connection:
            marks = ", ".join(f"${number}" for number in range(2, len(ROW) + 2))
            assert await connection.execute(f"INSERT INTO every_async VALUES ($1, {marks})", 1, *ROW) == "INSERT 0 1"
            await connection.copy_records_to_table("every_async", records=[(2, *ROW)])
            rows = await connection.fetch(
                "SELECT * FROM every_async WHERE id = ANY($1) ORDER BY id LIMIT $2", [1, 2], 5
            )
            assert list(map(tuple, rows)) == [(1, *ROW), (2, *ROW)]
            sql = "SELECT count(*) FROM orders o WHERE o.amount BETWEEN $1 AND $2 AND ts > $3"
            assert dict(await connection.fetchrow(sql, 1, 30, datetime(2026, 1, 1, tzinfo=UTC))) == {"count": 2}
            for _ in range(3):
                assert await connection.fetchval("SELECT n FROM totals WHERE customer = $1", "ann") == 2
            async with connection.transaction():
                assert [
                    row["id"] async for row in connection.cursor("SELECT id FROM orders ORDER BY 1", prefetch=2)
                ] == [1, 2, 3]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT '7'::int4 + 1, 1.5::text, '{1,2}'::int[], 'x'::varchar(5)", (8, "1.5", [1, 2], "x")),
        ('SELECT "customer" FROM public."orders" WHERE customer ILIKE \'b%\'', ("Bob",)),
        ("SELECT to_char(ts, 'FMDD Mon YYYY \"at\" HH24:MI') FROM orders WHERE id = 1", ("2 Jan 2026 at 03:04",)),
        (
            "SELECT date_trunc('hour', ts::timestamp + INTERVAL '56 minutes') FROM orders WHERE id = 1",
            (datetime(2026, 1, 2, 4),),
        ),
        ("SELECT '1 day 02:00'::interval, E'a\\tb', $x$it's$x$ /* a /* b */ */", (timedelta(hours=26), "a\tb", "it's")),
        (
            "SELECT 'abc' ~ '^a', 'abc' !~* 'B', 2 = ANY(ARRAY[1, 2]), 2 <> ALL('{1,2}'::int[])",
            (True, False, True, False),
        ),
        ("SELECT sum(n) FROM generate_series(1, 4) AS n", (10,)),
        ("SHOW server_encoding", ("UTF8",)),
    ],
)
def test_everyday_spellings(db, sql, expected):
    assert db.execute(sql).fetchall() == [expected]


@pytest.mark.parametrize(
    ("sql", "sqlstate", "at"),
    [
        ("SELECT 1::int8, nope FROM orders", "42703", "nope"),
        ('SELECT id FROM orders WHERE customer = "ann"', "42703", '"ann"'),
        ("SELECT 1; SELECT * FROM nope", "42P01", "nope"),
        ("SELECT nope(1)", "42883", "nope"),
        ("SELECT 1 + FROM orders", "42601", "FROM"),
        ("SELECT 'a", "42601", "'a"),
        ("SELECT customer ->> 'a' FROM orders", "0A000", "->>"),
        ("LISTEN news", "0A000", "LISTEN"),
        ("GRANT ALL ON orders TO ann", "0A000", "GRANT"),
    ],
)
def test_an_error_has_its_sqlstate_and_position(db, sql, sqlstate, at):
    with pytest.raises(psycopg.Error) as raised:
        db.execute(sql)
    assert (raised.value.sqlstate, raised.value.diag.statement_position) == (sqlstate, str(sql.index(at) + 1))
    assert db.execute("SELECT 1").fetchone() == (1,)


def test_rejected_rows_come_as_a_notice(db):
    notices = []
    db.add_notice_handler(lambda notice: notices.append((notice.severity, notice.message_primary)))
    assert len(db.execute("SELECT 1 / (id - 1) FROM orders").fetchall()) == 2
    assert [severity for severity, text in notices if "1 row" in text] == ["WARNING"]


def test_a_rollback_of_a_write_is_an_error(url):
    with psycopg.connect(url) as db:
        db.execute("SELECT 1")
        db.rollback()
        db.execute("CREATE TABLE kept (n int)")
        db.commit()
        db.execute("INSERT INTO kept VALUES (1)")
        with pytest.raises(errors.FeatureNotSupported, match="ROLLBACK"):
            db.rollback()
        db.read_only = True
        with pytest.raises(errors.ReadOnlySqlTransaction):
            db.execute("INSERT INTO kept VALUES (2)")
        assert db.execute("SELECT n FROM kept").fetchall() == [(1,)]


@pytest.mark.parametrize("options", ["", "(FORMAT csv, HEADER)", "WITH CSV DELIMITER ';'", "(FORMAT binary)"])
def test_copy_reads_what_it_writes(db, options):
    source, target = (f"copy_{side}_{len(options)}" for side in ("from", "to"))
    create_every_type(db, source)
    create_every_type(db, target)
    rows = [(1, *ROW), (2, *[None] * len(ROW))]
    with db.cursor().copy(f"COPY {source} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)
    with db.cursor().copy(f"COPY {source} TO STDOUT {options}") as copy:
        data = b"".join(copy)
    with db.cursor().copy(f"COPY {target} FROM STDIN {options}") as copy:
        copy.write(data)
    assert db.execute(f"SELECT * FROM {target} ORDER BY id").fetchall() == rows


@pytest.mark.parametrize(
    ("data", "reason"), [("7\tx\nseven\ty\n", "row 2, column id"), ("7\t\\N\n", "NULL"), ("7\n", "columns")]
)
def test_a_bad_row_keeps_a_whole_copy_out(db, data, reason):
    with pytest.raises(psycopg.Error, match=reason), db.cursor().copy("COPY orders (id, customer) FROM STDIN") as copy:
        copy.write(data)
    assert db.execute("SELECT count(*) FROM orders").fetchone() == (3,)


def test_changes_stream_by_a_cursor_and_by_copy(db, url):
    db.execute("CREATE TABLE clicks (page text); INSERT INTO clicks VALUES ('a')")
    sql = "SELECT page, count(*) AS n FROM clicks GROUP BY page EMIT CHANGES"
    with psycopg.connect(url) as reader, reader.cursor("changes") as cursor:
        assert cursor.execute(sql).fetchmany(10) == [("+I", "a", 1)]
        db.execute("INSERT INTO clicks VALUES ('a')")
        assert cursor.fetchmany(10) == [("-U", "a", 1), ("+U", "a", 2)]
    with pytest.raises(errors.QueryCanceled), db.cursor().copy(f"COPY ({sql}) TO STDOUT") as copy:
        assert bytes(copy.read()).startswith(b"+I\ta\t")
        db.cancel_safe()
        list(copy)
    until(lambda: len(db.execute("SHOW QUERIES").fetchall()) == 0)


def test_a_statement_is_cancelled_by_request_or_by_its_time_out(db, url):
    with psycopg.connect(url, autocommit=True) as other:
        canceller = threading.Thread(
            target=lambda: until(lambda: other.execute("SHOW QUERIES").fetchall()) and db.cancel_safe()
        )
        canceller.start()
        with pytest.raises(errors.QueryCanceled):
            db.execute("SELECT * FROM orders EMIT CHANGES")
        canceller.join()
    db.execute("SET statement_timeout = '50ms'")
    with pytest.raises(errors.QueryCanceled, match="statement_timeout"):
        db.execute("SELECT * FROM orders EMIT CHANGES")


def test_jobs_and_our_own_statements(db):
    db.execute("""
        SET 'pipeline.name' = 'both'; SET TIME ZONE 'Asia/Tokyo';
        CREATE TABLE one (id bigint PRIMARY KEY); CREATE TABLE two (hour STRING, n INT PRIMARY KEY);
        BEGIN STATEMENT SET;
            INSERT INTO one SELECT id FROM orders WHERE id = 1;
            INSERT INTO two SELECT to_char(ts, 'HH24'), 1 FROM orders WHERE id = 1;
        END;
    """)
    assert db.execute("SELECT * FROM one, two").fetchall() == [(1, "12", 1)]
    assert "both" in [row[0] for row in db.execute("SHOW JOBS")]


def test_a_write_tells_how_many_rows_it_changed(db):
    db.execute("CREATE TABLE counted (k int PRIMARY KEY, n int)")
    writes = ["INSERT INTO counted VALUES (1, 0), (2, 0), (3, 0)", "UPDATE counted SET n = 1 WHERE k > 1"]
    assert [db.execute(sql).rowcount for sql in [*writes, "DELETE FROM counted WHERE n = 0"]] == [3, 2, 1]


@pytest.mark.parametrize(
    ("test", "pattern", "expected"),
    [
        ("LIKE %s", r"a\_b", ["a_b"]),
        ("NOT ILIKE '%%' || %s::text || '%%' AND TRUE", r"A\_", ["a\\_b", "axb"]),
        ("~~ lower(%s)", r"A\\_b", ["a\\_b"]),
        ("LIKE %s ESCAPE '!'", r"a\!_b", ["a\\_b"]),
    ],
)
def test_a_backslash_escapes_in_like(db, test, pattern, expected):
    sql = rf"SELECT k FROM (VALUES ('a_b'), ('axb'), ('a\_b')) AS t (k) WHERE k {test} ORDER BY k"
    assert [k for (k,) in db.execute(sql, [pattern])] == expected
