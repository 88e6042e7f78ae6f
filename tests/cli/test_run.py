import pytest

from tests.cli.command import SAMPLES

COUNTS = "CREATE TABLE t (k STRING); INSERT INTO t VALUES ('a'), ('b'), ('a');"
CLICKS = [
    ("2025-03-14 09:00:00.000", "home", 3, 2, 7.5),
    ("2025-03-14 09:00:00.000", "prices", 2, 2, 42.25),
    ("2025-03-14 09:01:00.000", "home", 1, 1, 3.5),
    ("2025-03-14 09:01:00.000", "signup", 1, 1, 45.5),
    ("2025-03-14 09:02:00.000", "signup", 1, 1, 60.0),
]


@pytest.mark.parametrize(("file", "format"), [("clicks.jsonl", "json"), ("clicks.csv", "csv")])
def test_the_click_sample(rsqldb, file, format):
    variables = ["--var", f"file={SAMPLES / 'clicks' / file}", "--var", f"format={format}"]
    assert rsqldb("run", SAMPLES / "clicks/clicks.sql", "--format", "jsonl", *variables).rows == CLICKS


def test_a_table_lines_up_wide_characters_and_shows_controls_as_text(rsqldb):
    outcome = rsqldb.run("SELECT * FROM (VALUES ('東京', 7, 'a\x1b[2Jb'), ('[b]x', 1234, NULL)) AS t (city, n, note)")
    assert outcome.out.splitlines() == [
        "city |    n | note",
        "-----+------+----------",
        "東京 |    7 | a\\x1b[2Jb",
        "[b]x | 1234 | NULL",
        "(2 rows)",
    ]


def test_an_empty_result_keeps_its_header(rsqldb):
    sql = f"{COUNTS} SELECT k FROM t WHERE k = 'z'"
    assert rsqldb.run(sql).out == "k\n-\n(0 rows)\n"
    assert rsqldb.run(sql, "--format", "csv").out == "k\n"


def test_json_lines_keep_order_timestamps_and_decimals(rsqldb):
    sql = "SELECT TIMESTAMP '2025-01-01 00:00:00' AS z, 123.456789012345678901 AS a"
    assert rsqldb.run(sql, "--format", "jsonl").out == '{"z":"2025-01-01 00:00:00.000","a":123.456789012345678901}\n'


def test_a_changelog_shows_each_change(rsqldb):
    sql = f"{COUNTS} SELECT k, COUNT(*) AS n FROM t GROUP BY k"
    outcome = rsqldb.run(sql, "--format", "jsonl", "--changelog", "--set", "batch.max-rows=1")
    assert outcome.rows == [("+I", "a", 1), ("+I", "b", 1), ("-U", "a", 1), ("+U", "a", 2)]


def test_a_result_is_sorted_by_columns_that_it_does_not_show(rsqldb):
    sql = f"{COUNTS} SELECT k FROM t GROUP BY k ORDER BY COUNT(*)"
    assert rsqldb.run(sql, "--format", "jsonl", "--set", "batch.max-rows=1").rows == [("b",), ("a",)]


def test_a_script_is_checked_whole_before_any_of_it_runs(rsqldb):
    outcome = rsqldb.kept(f"{COUNTS}\nSELECT 1;\nSELECT kk FROM t;")
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("error: script.sql:3:8: ")
    assert outcome.err.endswith("did you mean k?\n  SELECT kk FROM t;\n         ^\n")
    assert rsqldb.kept("SHOW TABLES; SHOW TOPICS").rows == []


def test_rejects_are_counted_explained_and_listed(rsqldb):
    (rsqldb.folder / "in.jsonl").write_text('{"v": 1}\n{"v": "many"}\n')
    table = "CREATE TABLE t (v INT) WITH ('connector' = 'filesystem', 'path' = 'in.jsonl');"
    outcome = rsqldb.kept(f"{table} SELECT v FROM t; SELECT `offset`, message FROM sys.rejects")
    assert outcome.rows == [(1,), (2, '{"v": "many"}')]
    assert "rejected 1 row" in outcome.err
    assert "many" in outcome.err
    assert rsqldb.kept("SELECT * FROM sys.rejects").rows == []
    failed = rsqldb.kept("SELECT v FROM t", "--set", "on-error=fail")
    assert failed.status == 1
    assert "many" in failed.err


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run"], 2, "SCRIPT.sql"),
        (["run", "script.sql", "--follow", "--drain"], 2, "--drain"),
        (["run", "script.sql", "--set", "x"], 2, "equals sign"),
        (["run", "script.sql", "--format", "xml"], 2, "jsonl"),
        (["run", "script.sql", "--set", "batch.max-row=1"], 1, "did you mean batch.max-rows?"),
        (["run", "missing.sql"], 1, "missing.sql: No such file"),
        (["run", "."], 1, "directory"),
        (["run", "wide.sql"], 1, "wide.sql:1: the script is not UTF-8"),
        (["run", "script.sql", "--data", "script.sql"], 1, "script.sql"),
        (["run", "script.sql", "--config", "script.sql"], 1, "script.sql: "),
        (["consume", "t", "--data", "nowhere"], 1, "nowhere is not a data folder"),
        (["produce", "sys.jobs", "--data", "d"], 1, "belong to the database"),
    ],
)
def test_wrong_calls_and_surroundings(rsqldb, arguments, status, words):
    (rsqldb.folder / "script.sql").write_text("SELECT 1")
    (rsqldb.folder / "wide.sql").write_text("SELECT 1", "utf-16")
    outcome = rsqldb(*arguments)
    assert (outcome.status, outcome.out) == (status, "")
    assert words in outcome.err


def test_flink_tuning_is_accepted_with_a_note(rsqldb):
    outcome = rsqldb.run("SET 'parallelism.default' = '4'; SET table.exec.state.ttl = '1 h'; SET", "--format", "jsonl")
    assert ("state.ttl", "1 h") in outcome.rows
    assert "'parallelism.default' tunes Flink" in outcome.err
