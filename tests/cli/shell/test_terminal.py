import signal
from contextlib import ExitStack, closing

import pytest

from tests.cli.command import Command, signal_another_thread
from tests.cli.shell.screen import CTRL_C, CTRL_D, CTRL_R, UP, Screen
from tests.server.serving import served

TABLE = "CREATE TABLE payments (account STRING, amount BIGINT);"


@pytest.fixture(scope="module", params=["embedded", "remote"])
def opened(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shell")
    with ExitStack() as stack:
        where = ["--url", stack.enter_context(served(folder)).url] if request.param == "remote" else ["--data", "d"]
        screen = stack.enter_context(closing(Screen(folder, "shell", *where)))
        screen.run(f"{TABLE} INSERT INTO payments VALUES ('ada', 9007199254740993), ('bo', 2);")
        yield screen, Command(folder)


@pytest.fixture
def shell(opened):
    opened[0].clear()
    return opened[0]


@pytest.fixture
def second_terminal(opened):
    return opened[1]


def test_a_statement_spans_lines_until_its_semicolon(shell):
    text = shell.run("SELECT amount, ';\r' AS s -- ;\rFROM payments\rWHERE account = 'ada';")
    assert "   ...> FROM payments" in text
    assert "9007199254740993 | ;\\n" in text


def test_keywords_and_strings_have_colours(shell):
    shell.type("select x, 'y'")
    shell.expect("'y'")
    assert [shell.cells.buffer[0][column].fg for column in (8, 15, 19)] == ["blue", "default", "green"]
    shell.type(CTRL_C)
    shell.await_prompt()


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("sel", "select"),
        ("SELECT * FROM pay", "SELECT * FROM payments"),
        ("SELECT * FROM sys.reject_", "SELECT * FROM sys.reject_history"),
        ("SELECT amo", "SELECT amount"),
        ("SELECT 1 FROM payments AS p WHERE p.acc", "SELECT 1 FROM payments AS p WHERE p.account"),
        ("SELECT COALE", "SELECT COALESCE"),
        ("\\peek pay", "\\peek payments"),
    ],
)
def test_tab_completes(shell, typed, completed):
    shell.type(f"{typed}\t")
    shell.expect(f"rsqldb> {completed}")
    shell.type(CTRL_C)
    shell.await_prompt()


def test_faults_and_help_leave_the_shell_running(shell):
    assert "did you mean payments?" in shell.run("SELECT * FROM paymnts;")
    assert "did you mean \\peek?" in shell.run("\\peak x")
    assert "gone.sql: No such file" in shell.run("\\run gone.sql")
    assert "\\peek TOPIC" in shell.run("help")
    assert "COALESCE(" in shell.run("\\help coalesce")


def test_a_live_table_changes_in_place_until_ctrl_c(shell, second_terminal):
    shell.run("CREATE TABLE votes (who STRING); INSERT INTO votes VALUES ('x'), ('y');")
    shell.clear()
    shell.type("SELECT who, COUNT(*) AS n FROM votes GROUP BY who EMIT CHANGES;\r")
    shell.expect("x   | 1\ny   | 1\n 2 rows so far")
    second_terminal.produce("votes", {"who": "x"}, {"who": "\x1b]0;title\x07"})
    assert "x   | 1" not in shell.expect("3 rows so far")
    shell.type(CTRL_C)
    lines = [line.replace(" ", "") for line in shell.await_prompt().splitlines()]
    assert lines[-5:-1] == ["\\x1b]0;title\\x07|1", "x|2", "y|1", "(3rows)"]
    assert b"\x1b]0;title" not in shell.received
    assert "42" in shell.run("SELECT 6 * 7;")


@pytest.mark.parametrize("taken_by_another_thread", [False, True])
def test_ctrl_c_ends_a_printed_changelog(shell, taken_by_another_thread):
    shell.run("\\changelog on")
    shell.type("SELECT COUNT(*) FROM payments EMIT CHANGES;\r")
    shell.expect("+I")
    if taken_by_another_thread:
        signal_another_thread(shell.process, signal.SIGINT)
    else:
        shell.type(CTRL_C)
    assert "interrupted" in shell.await_prompt()
    shell.run("\\changelog off")
    assert "42" in shell.run("SELECT 6 * 7;")


def test_an_insert_starts_a_background_job(shell, second_terminal):
    shell.run("CREATE TABLE raw (n INT); CREATE TABLE doubled (n INT);")
    assert "job doubled is running in the background" in shell.run("INSERT INTO doubled SELECT 2 * n FROM raw;")
    second_terminal.produce("raw", {"n": 4321})
    assert "8642" in shell.run("SELECT * FROM doubled;")
    assert "== Diagnosis ==" in shell.run("EXPLAIN JOB doubled;")


def test_peeking_drafts_a_table(shell, second_terminal):
    second_terminal.produce("web-clicks", {"page": "/\u009b2J", "order": 77})
    shell.type("\\peek web-clicks\r")
    shell.expect("WITH ('topic' = 'web-clicks');")
    shell.type("\r")
    shell.await_prompt()
    assert "/\\x9b2J |    77" in shell.run("SELECT * FROM web_clicks;")


def test_history_outlasts_a_bare_shell_and_keeps_no_secret(tmp_path):
    with closing(Screen(tmp_path)) as shell:
        assert "in memory" in shell.text
        shell.run("SELECT 111\r+ 222;")
        shell.run("SET 'password' = 'hunter2';")
        shell.type(CTRL_D)
        assert shell.process.wait(60) == 0
    history = tmp_path / ".rsqldb_history"
    assert "hunter2" not in history.read_text()
    assert history.stat().st_mode & 0o077 == 0
    with closing(Screen(tmp_path)) as shell:
        assert "333" in shell.run(UP + UP)
        assert "333" in shell.run(f"{CTRL_R}111\r")


def test_a_job_over_a_file_leaves_the_prompt_free(tmp_path):
    (tmp_path / "n.jsonl").write_text('{"n": 7}\n')
    (tmp_path / "gate.py").write_text(
        "import os, time\n"
        "def held(n: int) -> int:\n"
        "    while not os.path.exists('open'):\n"
        "        time.sleep(0.02)\n"
        "    return n\n"
    )
    with closing(Screen(tmp_path, "shell", "--data", "d")) as shell:
        shell.run("CREATE TABLE f (n INT) WITH ('connector' = 'filesystem', 'path' = 'n.jsonl');")
        shell.run("CREATE FUNCTION held AS 'gate.held'; CREATE TABLE o (n BIGINT);")
        assert "job o is running in the background" in shell.run("INSERT INTO o SELECT held(n) FROM f;")
        assert "running" in shell.run("SHOW JOBS;")
        shell.type(CTRL_D)
        shell.expect("waiting for job o to finish")
        (tmp_path / "open").touch()
        assert shell.process.wait(60) == 0
    assert Command(tmp_path).consume("o") == [(7,)]


def test_a_job_that_goes_by_the_clock_leaves_the_prompt_free(shell):
    shell.run("CREATE TABLE slow (n INT) WITH ('connector'='datagen', 'rows-per-second'='1', 'number-of-rows'='9999');")
    assert "job drip is running in the background" in shell.run("CREATE TABLE drip AS SELECT n FROM slow;")
    assert "is stopped" in shell.run("STOP JOB drip;")
    shell.run("RESUME JOB drip;")
    assert "is removed" in shell.run("DROP JOB drip;")


def test_order_by_is_warned_of_only_where_it_is_not_kept(shell):
    query = "SELECT amount FROM payments ORDER BY account DESC EMIT CHANGES;\r"
    shell.type(query)
    text = shell.expect("2 rows so far")
    shell.type(CTRL_C)
    shell.await_prompt()
    assert "warning" not in text
    assert text.index("  2\n") < text.index("9007199254740993")
    shell.run("\\format jsonl")
    shell.type(query)
    assert "not in the order of ORDER BY" in shell.expect('{"amount":2}')
    shell.type(CTRL_C)
    shell.await_prompt()
    shell.run("\\format table")
