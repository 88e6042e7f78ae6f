import json

import pytest

from rsqldb_cli.shell.words import is_complete


def shell(rsqldb, text, *options):
    return rsqldb("shell", "--data", "d", "--format", "jsonl", *options, stdin=text)


def test_piped_input_gives_only_results(rsqldb):
    text = "\ufeffCREATE TABLE t (s STRING);\r\nINSERT INTO t\r\nVALUES('a;');\r\n\\format csv\r\nSELECT s FROM t"
    outcome = rsqldb(stdin=text)
    assert (outcome.status, outcome.out.split(), outcome.err) == (0, ["s", "a;"], "")


def test_the_first_fault_ends_it_and_names_its_line(rsqldb):
    outcome = shell(rsqldb, "SELECT 1 AS a;\n\nSELECT\n  nope;\nSELECT 2;\n")
    assert (outcome.status, outcome.out) == (1, '{"a":1}\n')
    assert "<stdin>:4:3" in outcome.err
    assert "<stdin>:2: the script is not UTF-8" in shell(rsqldb, b"\nSELECT '\xe9';").err


def test_typed_values_are_inserted_each_time_and_a_files_once(rsqldb):
    (rsqldb.folder / "my job.sql").write_text("CREATE TABLE t (n INT); INSERT INTO t VALUES (${n});")
    text = "\\run 'my job.sql' n=1\n" * 2 + "INSERT INTO t VALUES (2);\n" * 2 + "SELECT * FROM t;\n\\quit\nnonsense;"
    assert shell(rsqldb, text).rows == [(1,), (2,), (2,)]


def test_jobs_are_named_and_stop_with_the_shell(rsqldb):
    outcome = shell(rsqldb, "CREATE TABLE a (n INT);\nCREATE TABLE b AS SELECT * FROM a;\nINSERT INTO a VALUES (5);")
    assert "job b is running in the background" in outcome.err
    assert "jobs stop with the shell" in outcome.err
    assert rsqldb.consume("b") == [(5,)]


@pytest.mark.parametrize(
    ("text", "complete"),
    [
        ("SELECT 1; -- done", True),
        ("SELECT 'it''s;", False),
        ("SELECT 1 /* ;", False),
        ("SELECT `a;", False),
        ("SELECT 1; SELECT", False),
        ("BEGIN STATEMENT SET; INSERT INTO a SELECT CASE WHEN b THEN 1 END;", False),
        ("EXECUTE STATEMENT SET BEGIN INSERT INTO a VALUES (1); END;", True),
        ("\\peek it's", True),
    ],
)
def test_when_input_is_complete(text, complete):
    assert is_complete(text) == complete


def proposed(rsqldb, *messages):
    lines = [each if isinstance(each, str) else json.dumps(each) for each in messages]
    rsqldb("produce", "a-topic", "--data", "d", stdin="\n".join(lines))
    proposal = shell(rsqldb, "\\peek a-topic").out
    return proposal, shell(rsqldb, f"{proposal}SELECT * FROM a_topic;").rows


def test_a_proposed_table_reads_its_topic(rsqldb):
    proposal, rows = proposed(
        rsqldb,
        {"id": 2**70, "Price": 1, "at": "2025-01-31T14:05:00", "user": {"tags": ["a"]}, "from": True, "mixed": 1},
        {"id": 1, "price": 2.5, "at": None, "day": "2025-01-31", "mixed": "x", "a.b": 1, "${x}\n": 1},
        "broken",
    )
    for part in ("id DECIMAL(38, 0)", "Price DOUBLE", "at TIMESTAMP", "ROW<tags ARRAY<STRING>>", "`from` BOOLEAN"):
        assert part in proposal
    assert "1 of 3 messages" in proposal
    assert "left out: 'a.b'" in proposal
    assert rows == [
        (2**70, 1.0, "2025-01-31 14:05:00.000", {"tags": ["a"]}, True, "1", None),
        (1, 2.5, None, None, None, "x", "2025-01-31"),
    ]


def test_a_file_is_peeked_at(rsqldb, tmp_path):
    (tmp_path / "my orders.csv").write_text("who;sum\nAda;1,5\n")
    proposal = shell(rsqldb, "\\peek 'my orders.csv'").out
    assert proposal.startswith('-- {"who": "Ada", "sum": 1.5}\nCREATE TABLE my_orders (')
    assert shell(rsqldb, f"{proposal}SELECT * FROM my_orders;").rows == [("Ada", 1.5)]


def test_change_events_are_proposed_as_debezium(rsqldb):
    _, rows = proposed(rsqldb, {"op": "c", "after": {"n": 1}}, {"op": "u", "before": {"n": 1}, "after": {"n": 2}})
    assert rows == [(2,)]


def test_other_text_is_proposed_as_raw(rsqldb):
    assert proposed(rsqldb, "GET /", "[" * 5000)[1] == [("GET /",), ("[" * 5000,)]
    assert "did you mean a-topic?" in shell(rsqldb, "\\peek atopic").err
