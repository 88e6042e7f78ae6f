"""The text of scripts."""

import pytest

from rsqldb import SqlError
from rsqldb.sql.parser import lexer
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.script import parse_script


def kinds(sql):
    return [type(statement.body) for statement in parse_script(sql)]


def fault(sql):
    with pytest.raises(SqlError) as raised:
        parse_script(sql)
    return raised.value


def test_semicolons_in_comments_and_quotes_end_nothing():
    [first, second] = parse_script("\ufeff-- a; b\r\nSELECT 'x;''y', `p;q` /* ; */ FROM t;;\r\nSELECT 2 -- ;")
    assert first.body.query.text == "SELECT 'x;''y', `p;q` /* ; */ FROM t"
    assert str(second.body.query.start) == "<sql>:3:1"


def test_the_java_dialect_needs_no_semicolons():
    sql = 'create table a (x INT) with (topic = "a") select x from a where x = 1 insert into a (x INT) values (1)'
    assert kinds(sql) == [s.CreateTable, s.Select, s.Inserts]


def test_keywords_can_be_names():
    names = ["watermark", "primary", "properties", "comment", "count", "position", "unique", "with"]
    [statement] = parse_script(f"CREATE TABLE if ({', '.join(f'{name} INT' for name in names)})")
    assert [column.name.text for column in statement.body.elements] == names


@pytest.mark.parametrize("opening", ["BEGIN STATEMENT SET;", "EXECUTE STATEMENT SET BEGIN"])
def test_a_statement_set_is_one_statement(opening):
    [statement] = parse_script(f"{opening} INSERT INTO a SELECT 1; INSERT INTO b (SELECT 2); END;")
    assert [insert.table.text for insert in statement.body.inserts] == ["a", "b"]


def test_a_trailing_hint_stays_with_its_query_and_emit_does_not():
    [statement] = parse_script("SELECT * FROM t /*+ OPTIONS('a' = 'b') */ emit changes")
    assert (statement.body.query.text[-2:], statement.body.emit_changes) == ("*/", True)


def test_variables_are_filled_in_outside_comments_and_stay_inside_their_quotes():
    [statement] = parse_script("SELECT '${a}', ${b} /* ${c} */ FROM t", variables={"a": "O'Hara", "b": "1 + 1"})
    assert statement.body.query.text == "SELECT 'O''Hara', 1 + 1 /* ${c} */ FROM t"


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("§SELEC 1", "did you mean SELECT?"),
        ("CREATE §TABEL t (a INT)", "did you mean TABLE?"),
        ("CREATE TABLE t (a§)", "expected AS or a type"),
        ("CREATE TABLE t §(a INT;", "never closed"),
        ("SELECT 1§)", "closes nothing"),
        ("SELECT §'a", "quote is never closed"),
        ("SELECT 1 §/* a", "comment is never closed"),
        ("SELECT '§${a}'", "--var a=VALUE"),
        ("DROP TABLE§", "ends where"),
        ("CREATE TABLE t (a INT) WITH ('a' = 'b' §'c' = 'd')", "unexpected 'c'"),
        ("§MERGE INTO t", "MERGE is not supported"),
        ("INSERT §OVERWRITE t SELECT 1", "INSERT OVERWRITE is not supported"),
        ("INSERT INTO t §PARTITION (a = 1) SELECT 1", "PARTITION is not supported"),
        ("CREATE MATERIALIZED §TABLE v AS SELECT 1", "MATERIALIZED TABLE is not supported"),
        ("§REPLACE TABLE t AS SELECT 1", "REPLACE TABLE is not supported"),
        ("CREATE TABLE t (a INT §DEFAULT 1)", "DEFAULT is not supported"),
        ("CREATE TABLE t (a INT, §UNIQUE (a))", "UNIQUE is not supported"),
        ("§BEGIN STATEMENT SET; INSERT INTO a SELECT 1", "no END"),
        ("BEGIN STATEMENT SET; §SELECT 1; END", "nothing else"),
        ("§END", "closes no statement set"),
    ],
)
def test_a_fault_has_its_place(sql, reason):
    error = fault(sql.replace("§", ""))
    assert reason in error.reason
    assert error.place.offset == sql.index("§")


def test_sizes_are_limited():
    assert "longer than" in fault(f"SELECT '{'x' * lexer.MAX_STATEMENT_CHARACTERS}'").reason
    assert "longer than" in fault(" " * (lexer.MAX_SCRIPT_CHARACTERS + 1)).reason
