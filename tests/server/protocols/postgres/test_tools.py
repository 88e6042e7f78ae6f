"""psql, pgbench, SQLAlchemy, pandas and the JDBC driver, unmodified, and the queries of Grafana and Superset."""

import subprocess
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest
import sqlalchemy as sa

from tests.broker_fixtures import require_jars
from tools.brokers import jars
from tools.databases import postgres_program


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        (r"\dt", ["public|orders|table|rsqldb"]),
        (r"\d", ["public|totals|materialized view|rsqldb", "public|large|view|rsqldb"]),
        (r"\d orders", ["id|bigint||not null|", "amount|numeric(10,2)|||", "ts|timestamp with time zone|||"]),
        (r"\d totals", ["customer|text|||", "n|bigint|||"]),
        (r"\di", ["public|by_total|index|rsqldb|totals"]),
        (r"\dn", ["public|rsqldb"]),
        (r"\l", ["rsqldb|rsqldb|UTF8|C|C||libc|"]),
        (r"\copy (SELECT id, customer FROM orders) TO STDOUT CSV", ["3,Bob"]),
    ],
)
def test_psql(url, command, lines):
    assert set(lines) <= set(run(postgres_program("psql"), "-XA", url, "-c", command).splitlines())


def test_psql_shows_keys_and_indexes(url):
    shown = run(postgres_program("psql"), "-X", url, "-c", r"\d orders")
    assert '"orders_pkey" PRIMARY KEY, btree (id)' in shown
    assert '"by_customer" btree (customer)' in shown


@pytest.mark.parametrize("mode", ["simple", "extended", "prepared"])
def test_pgbench(url, mode, tmp_path):
    (script := tmp_path / "script").write_text(
        "\\set id random(1, 3)\nSELECT id AS found FROM orders WHERE id = :id \\gset\n"
    )
    report = run(postgres_program("pgbench"), "-n", "-M", mode, "-c", "4", "-t", "50", "-f", script, url)
    assert "processed: 200/200" in report


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_and_pandas(url, driver):
    engine = sa.create_engine(url.replace("postgresql", f"postgresql+{driver}"), poolclass=sa.NullPool)
    inspector = sa.inspect(engine)
    assert "orders" in inspector.get_table_names()
    assert (inspector.get_view_names(), inspector.get_schema_names()) == (["large"], ["information_schema", "public"])
    assert inspector.get_materialized_view_names() == ["totals"]
    assert inspector.get_view_definition("large") == "SELECT id FROM orders WHERE amount > 10"
    orders = sa.Table("orders", sa.MetaData(), autoload_with=engine)
    assert [(column.name, str(column.type), column.nullable) for column in orders.columns] == [
        ("id", "BIGINT", False),
        ("customer", "TEXT", False),
        ("amount", "NUMERIC(10, 2)", True),
        ("ts", "TIMESTAMP", True),
    ]
    assert (orders.primary_key.columns.keys(), orders.comment) == (["id"], "What was bought")
    assert [(index.name, index.columns.keys()) for index in orders.indexes] == [("by_customer", ["customer"])]
    frame = pd.read_sql(sa.select(orders.c.id).where(orders.c.customer == "ann").order_by(orders.c.id).limit(5), engine)
    assert frame["id"].tolist() == [1, 2]
    assert pd.DataFrame({"k": ["a", None], "v": [1.5, 2.0]}).to_sql(driver, engine, index=False)
    assert pd.read_sql(f"SELECT v FROM {driver}", engine)["v"].tolist() == [1.5, 2.0]


def test_the_jdbc_driver(port):
    require_jars("postgresql")
    printed = run(
        "java", "-cp", f"{jars.folder('postgresql')}/*", Path(__file__).with_name("JdbcClient.java"), str(port)
    )
    assert printed.splitlines() == [
        "table orders",
        "columns id:int8 customer:text amount:numeric ts:timestamptz",
        "key id",
        *["2 ann 20.00 2026-01-02T03:09:00Z"] * 7,
        "batch 2",
        "fetched 1 2 3",
        "error 42P01",
    ]


IN_SEARCH_PATH = """quote_ident(table_schema) IN (
    SELECT CASE WHEN trim(s[i]) = '"$user"' THEN user ELSE trim(s[i]) END
    FROM generate_series(
        array_lower(string_to_array(current_setting('search_path'),','),1),
        array_upper(string_to_array(current_setting('search_path'),','),1)
    ) as i, string_to_array(current_setting('search_path'),',') s)"""


@pytest.mark.parametrize(
    ("sql", "row"),
    [
        ("SELECT current_setting('server_version_num')::int/100 as version", (1500,)),
        ("SELECT extversion FROM pg_extension WHERE extname = 'timescaledb'", None),
        (
            f"""select quote_ident(table_name) as "table" from information_schema.tables
            where quote_ident(table_schema) not in ('information_schema', 'pg_catalog') and {IN_SEARCH_PATH}""",
            ("totals",),
        ),
        (
            f"""SELECT quote_ident(column_name) AS "column", data_type AS "type" FROM information_schema.columns
            WHERE CASE WHEN array_length(parse_ident('orders'),1) = 2
                THEN quote_ident(table_schema) = (parse_ident('orders'))[1]
                    AND quote_ident(table_name) = (parse_ident('orders'))[2]
                ELSE quote_ident(table_name) = 'orders' AND {IN_SEARCH_PATH} END""",
            ("ts", "timestamp with time zone"),
        ),
        (
            """SELECT floor(extract(epoch from ts)/300)*300 AS "time", avg(amount) AS "amount" FROM orders
            WHERE ts BETWEEN '2026-01-02T03:05:00.5Z' AND '2026-01-03T00:00:00Z' GROUP BY 1 ORDER BY 1""",
            (1767323100, 20),
        ),
        (
            """SELECT DATE_TRUNC('day', ts) AS ts, sum(amount) AS "SUM(amount)" FROM public.orders
            WHERE ts >= TO_TIMESTAMP('2026-01-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US')
                AND ts < TO_DATE('2026-02-01', 'YYYY-MM-DD')
            GROUP BY DATE_TRUNC('day', ts) ORDER BY "SUM(amount)" DESC LIMIT 10000""",
            (datetime(2026, 1, 2, tzinfo=UTC), Decimal("25.5")),
        ),
        ("SELECT datname FROM pg_database WHERE datistemplate = false", ("rsqldb",)),
    ],
)
def test_what_grafana_and_superset_send(db, sql, row):
    rows = db.execute(sql).fetchall()
    assert row in rows if row else not rows
