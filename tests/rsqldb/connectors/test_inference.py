import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow.csv
import pytest

import rsqldb

TYPED = """SELECT n::BIGINT AS id, n + 0.5::DOUBLE AS price, n = 1 AS paid, 'it''s, "' || n AS note, '0' || n AS zip,
    DATE '2025-01-30' + n::INT AS day, TIME '14:05:00' AS clock, TIMESTAMP '2025-01-31 14:05:00.25' AS placed
    FROM range(3) numbers(n)"""
TYPES = ["BIGINT", "DOUBLE", "BOOLEAN", "STRING", "STRING", "DATE", "TIME", "TIMESTAMP"]


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rsqldb.connect() as db:
        yield db


def create(db, path, verb="CREATE"):
    db.execute(f"{verb} TABLE t WITH ('connector' = 'filesystem', 'path' = '{path}')")
    return {name: type_ for name, type_, *_ in db.query("DESCRIBE t")}


@pytest.mark.parametrize("path", ["a.csv", "a.tsv", "a.jsonl", "a.parquet", "array.json", "arrow.csv", "data"])
def test_the_columns_are_those_that_were_written(db, path):
    if path == "arrow.csv":
        pyarrow.csv.write_csv(duckdb.sql(TYPED).to_arrow_table(), path)
    else:
        duckdb.sql(f"COPY ({TYPED}) TO '{path}' {'(ARRAY true)' * path.startswith('array')}")
    assert create(db, path) == dict(zip(duckdb.sql(TYPED).columns, TYPES, strict=True))
    assert (
        list(db.query("SELECT * FROM t")) == list(db.query(f"SELECT * FROM '{path}'")) == duckdb.sql(TYPED).fetchall()
    )


def test_what_is_shown_creates_the_same_table(db):
    nested = (
        "SELECT {'a b': [1.5::DECIMAL(4, 2)], 'from': MAP {'k': 1}} AS \"my row\", 255::UTINYINT AS u, uuid() AS id"
    )
    duckdb.sql(f"COPY ({nested}) TO 'a.parquet'")
    columns, expected = create(db, "a.parquet"), list(db.query("SELECT * FROM t"))
    assert expected[0][:2] == ({"a b": [1.5], "from": {"k": 1}}, 255)
    [(statement,)] = db.query("SHOW CREATE TABLE t")
    db.execute(f"DROP TABLE t; {statement}")
    assert (create(db, "a.parquet"), list(db.query("SELECT * FROM t"))) == (columns, expected)


@pytest.mark.parametrize(
    ("content", "names", "expected"),
    [
        ("1,a\n2,b\n", "column1 column2", [(1, "a"), (2, "b")]),
        ("a,x\nb,x\n", "column1 column2", [("a", "x"), ("b", "x")]),
        ("1,,\n2,a,b\n", "column1 column2 column3", [(1, None, None), (2, "a", "b")]),
        ("Sales;;\n\nwho;sum;day\nAda;1.234,5;31.01.2025\n", "who sum day", [("Ada", 1234.5, date(2025, 1, 31))]),
        ("who;sum\nAda;1,250\nBob;2,5\n", "who sum", [("Ada", 1.25), ("Bob", 2.5)]),
        ('n\n"1,250"\n', "n", [("1,250",)]),
        ("d\n01/02/2025\n", "d", [("01/02/2025",)]),
        ("d\n01/02/2025\n01/13/2025\n", "d", [(date(2025, 1, 2),), (date(2025, 1, 13),)]),
        ("d\n2025-01-02\n2025-01-02 10:00\n", "d", [(datetime(2025, 1, 2),), (datetime(2025, 1, 2, 10),)]),
        (",a.b,n,N,n\n0,1,2,3,4\n", "column1 a_b n N n_2", [(0, 1, 2, 3, 4)]),
        ("id,2024,2025\n7,1,2\n8,3,4\n", "id 2024 2025", [(7, 1, 2), (8, 3, 4)]),
        ("n,phone\nNULL,+4412345678\n2,\n", "n phone", [(None, "+4412345678"), (2, None)]),
        ("a,b\n", "a b", []),
        ("ann,NA,3\nbob,4,4\n", "column1 column2 column3", [("ann", None, 3), ("bob", 4, 4)]),
        ("n,day\nNA,2025-01-02\n2,NA\n", "n day", [(None, date(2025, 1, 2)), (2, None)]),
        ("n,land\nNA,NO\n2,NA\n", "n land", [("NA", "NO"), ("2", "NA")]),
        ('n,price\n"1,250",19.99\n', "n price", [(1250, 19.99)]),
        ("n;price\n1.250;19,99\n", "n price", [(1250, 19.99)]),
        ("a,b\n01/02/2025,13/02/2025\n", "a b", [(date(2025, 2, 1), date(2025, 2, 13))]),
        ("id,n\n1,5\n2,6\nTotal,11\n", "id n", [(1, 5), (2, 6)]),
        ("kind,n\nnet,5\ntotal,6\n", "kind n", [("net", 5), ("total", 6)]),
        ("who,mass,size\n,kg,cm\nann,60,170\nbob,70,180\n", "who mass size", [("ann", 60, 170), ("bob", 70, 180)]),
        ("Key,Data,,More,,\na,b,c,d,e,f\n1,2,3,4,5,6\n", "a b c d e f", [(1, 2, 3, 4, 5, 6)]),
    ],
)
def test_csv_layouts(db, content, names, expected):
    Path("a.csv").write_text(content)
    assert list(create(db, "a.csv")) == names.split()
    assert list(db.query("SELECT * FROM t")) == expected


@pytest.mark.parametrize("path", ["a.csv", "a.jsonl"])
def test_a_late_value_of_another_type_costs_no_row(db, path):
    late = "SELECT n, IF(n < 149999, n::JSON, '0.5') AS x, IF(n < 149999, '1', '\"one\"')::JSON AS y, 'padding' AS z"
    duckdb.sql(f"COPY ({late} FROM range(150000) numbers(n)) TO '{path}'")
    assert list(db.query(f"SELECT COUNT(*), MIN(x) FILTER (WHERE n > 0), COUNT(y) FROM '{path}'")) == [
        (150000, 0.5, 150000)
    ]


def test_names_that_differ_in_case_are_one_column_unless_a_record_has_both(db):
    Path("a.json").write_text('{"t": 1, "T": "x", "id": 1}\n{"T": "y", "ID": 2}\n')
    assert create(db, "a.json") == {"t": "BIGINT", "T": "STRING", "id": "BIGINT"}
    assert list(db.query("SELECT * FROM t")) == [(1, "x", 1), (None, "y", 2)]


@pytest.mark.parametrize(("path", "head", "line"), [("a.csv", "n\n", "{}\n"), ("a.jsonl", "", '{{"n": {}}}\n')])
def test_numbers_keep_the_digits_that_a_double_would_lose(db, path, head, line):
    numbers = ["12345678901234567.89", "0.125", "7"]
    Path(path).write_text(head + "".join(map(line.format, numbers)))
    assert list(db.query(f"SELECT n FROM '{path}'")) == [(Decimal(number),) for number in numbers]
    Path(path).write_text(head + line.format(0.1 + 0.2))
    assert create(db, path) == {"n": "DOUBLE"}


def test_a_folder_has_the_columns_of_all_its_files(db):
    Path("1.csv").write_text("a,unit_price\n1,2\n")
    Path("2.csv").write_text("Unit Price,a,c\n4,3,9\n")
    assert list(db.query("SELECT * FROM '?.csv' ORDER BY a")) == [(1, 2, None), (3, 4, 9)]


def test_a_row_of_totals_gets_a_warning(db, caplog):
    Path("a.csv").write_text("who,n\nann,5\nbob,6\nTotal,11\n")
    with caplog.at_level("WARNING", "rsqldb"):
        db.query("SELECT SUM(n) FROM 'a.csv'")
    assert "the row 'Total' looks like a total" in caplog.text


def test_a_json_date_shows_its_order(db):
    Path("a.json").write_text('[{"d": "01/02/2025"}, {"d": "13/02/2025"}]')
    assert list(db.query("SELECT d FROM 'a.json'")) == [(date(2025, 2, 1),), (date(2025, 2, 13),)]


def test_the_user_hears_why_a_column_is_text(db, caplog):
    Path("a.csv").write_text('n,m,s\n1,"1,200",a\n2,3,b\n3,4,c\nmany,5,d\n')
    with caplog.at_level("INFO", "rsqldb"):
        assert set(create(db, "a.csv").values()) == {"STRING"}
    assert caplog.messages == [
        "t: n is text, as it has 'many' among its numbers",
        "t: m is text, as its values are ambiguous; set 'csv.decimal-separator' to '.' or ','",
    ]


def test_files_are_joined_windowed_and_read_with_options(db):
    Path("orders.csv").write_text("who,ts\nAda,2025-01-01 10:00:00\n")
    Path("people.txt").write_text("Ada|7\n")
    people = "'people.txt' /*+ OPTIONS('format' = 'csv', 'csv.header' = 'false') */ p"
    assert list(db.query(f"SELECT orders.who, column2 FROM 'orders.csv' JOIN {people} ON who = column1")) == [
        ("Ada", 7)
    ]
    windows = "SELECT window_end FROM TUMBLE(TABLE 'ord*.csv', DESCRIPTOR(ts), INTERVAL '1' DAY)"
    assert list(db.query(windows)) == [(datetime(2025, 1, 2),)]
    db.execute("CREATE VIEW v AS SELECT * FROM 'people.txt'; CREATE TABLE copied AS SELECT * FROM v")
    assert list(db.query("SELECT * FROM copied")) == [("Ada|7",)]


def test_a_script_reads_the_file_that_it_writes(db):
    db.execute(
        "CREATE TABLE o (n INT) WITH ('connector' = 'filesystem', 'path' = 'o.csv'); INSERT INTO o VALUES (1);"
        "CREATE TABLE copied AS SELECT * FROM 'o.csv'"
    )
    assert list(db.query("SELECT * FROM copied")) == [(1,)]


def test_a_table_keeps_its_columns_until_it_is_replaced(db):
    Path("a.json").write_text('{"n": 1}')
    assert create(db, "a.json") == {"n": "BIGINT"}
    Path("a.json").write_text('{"n": 1.5}')
    assert create(db, "a.json") == {"n": "BIGINT"}
    assert create(db, "a.json", "CREATE OR REPLACE") == {"n": "DOUBLE"}


def test_a_topic_gives_its_columns_to_a_table_with_a_key(db):
    db.produce("prices", [json.dumps({"k": "a", "n": n}).encode() for n in (1, 2)])
    db.execute("CREATE TABLE t (PRIMARY KEY (k) NOT ENFORCED) WITH ('topic' = 'prices'); CREATE TABLE prices")
    assert list(db.query("SELECT k, COUNT(*) FROM t GROUP BY k")) == [("a", 1)]
    assert list(db.query("SELECT SUM(n) FROM prices")) == [(3,)]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT * FROM 'nowhere.csv'", "no file or folder nowhere.csv"),
        ("SELECT * FROM 'empty.csv'", "empty.csv is empty"),
        ("SELECT * FROM 'text.json'", "no JSON object"),
        ("SELECT * FROM 'text.parquet'", "cannot be read as Parquet"),
        ("SELECT * FROM ''", "needs 'path'"),
        ("SELECT * FROM 'ftp://host/a.csv'", "must be a file"),
        ("CREATE TABLE t", "no topic t"),
        ("CREATE TABLE t WITH ('connector' = 'datagen')", "declare them"),
    ],
)
def test_what_cannot_be_inferred_says_why(db, sql, message):
    for name, content in (("empty.csv", ""), ("text.json", "a,b\n"), ("text.parquet", "a,b\n")):
        Path(name).write_text(content)
    with pytest.raises(rsqldb.Error, match=message):
        db.execute(sql)
