"""CREATE FUNCTION, whom a function belongs to, and how a stored job finds it again."""

import re
import subprocess
import sys

import pytest

import rsqldb
from rsqldb.session import executor
from rsqldb.session.database import Database
from rsqldb.session.script import Script
from rsqldb.session.session import Session
from tests.sql.sandbox import Listener

RULES = "from shutil import which\n\ndef twice(n: int) -> int:\n    return n * 2\n"
JOB = "CREATE TABLE t (n INT); CREATE TABLE doubled AS SELECT twice(n) AS n FROM t;"


def refusal(message):
    return pytest.raises(rsqldb.Error, match=re.escape(message))


def twice(n: int) -> int:
    return n * 2


def test_create_show_and_drop(db, folder):
    (folder / "rules.py").write_text(RULES + "def half(n: int) -> float:\n    return n / 2\n")
    db.execute("CREATE FUNCTION f AS 'rules.twice'; CREATE FUNCTION F AS 'rules.twice' LANGUAGE PYTHON")
    with refusal("exists as 'rules.twice'; use CREATE OR REPLACE"):
        db.execute("CREATE FUNCTION f AS 'rules.half'")
    db.execute("CREATE FUNCTION IF NOT EXISTS f AS 'rules.half'")
    assert list(db.query("SHOW FUNCTIONS LIKE 'f'")) == [
        ("F", "F(n BIGINT) BIGINT", "A Python function, 'rules.twice'.")
    ]
    assert list(db.query("CREATE TEMPORARY SYSTEM FUNCTION f AS 'rules.half'; SELECT f(3)")) == [(1.5,)]
    assert list(db.query("DROP FUNCTION f; SELECT f(3)")) == [(6,)]
    db.execute("CREATE TABLE t (n INT); CREATE TABLE u AS SELECT f(n) AS n FROM t")
    with refusal("job u needs the function f"):
        db.execute("DROP FUNCTION f")
    db.execute("DROP JOB u; DROP FUNCTION f; DROP FUNCTION IF EXISTS f")
    with refusal("unknown function f"):
        db.query("SELECT f(1)")


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("'twice'", "named as 'module.function'"),
        ("'def f(): pass'", "named as 'module.function'"),
        ("'absent.f'", "1:22: cannot import absent: ModuleNotFoundError"),
        ("'rules.twise'", "has no twise; did you mean twice?"),
        ("'broken.f'", "cannot import broken: SyntaxError"),
        ("'rules.twice' LANGUAGE JAVA", "not in JAVA"),
    ],
)
def test_what_cannot_be_created(db, folder, rest, message):
    (folder / "rules.py").write_text(RULES)
    (folder / "broken.py").write_text("def")
    with refusal(message):
        db.execute(f"CREATE FUNCTION f AS {rest}")


def test_connections_share_no_function(db):
    db.function(twice)
    with rsqldb.connect() as other, refusal("unknown function twice"):
        other.query("SELECT twice(1)")


def test_modules_of_one_name_in_two_folders_stay_apart(folder, monkeypatch):
    for factor in (2, 3):
        (folder / str(factor)).mkdir()
        monkeypatch.chdir(folder / str(factor))
        (folder / str(factor) / "rules.py").write_text(RULES.replace("2", str(factor)))
        with rsqldb.connect() as db:
            assert list(db.query("CREATE FUNCTION f AS 'rules.twice'; SELECT f(1)")) == [(factor,)]


def test_a_stored_job_says_which_function_it_lacks(tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.function(twice)
        db.execute(JOB)
    with rsqldb.connect(tmp_path) as db:
        db.produce("t", [{"n": 4}])
        with refusal("needs the Python function twice, which this program has not registered"):
            db.execute("RESUME JOB doubled")

        def changed(n: int) -> str: ...

        db.function(changed, "twice")
        with refusal("it is now TWICE(n BIGINT) STRING"):
            db.execute("RESUME JOB doubled")
        db.function(twice)
        assert list(db.query("RESUME JOB doubled; SELECT n FROM doubled")) == [(8,)]
    with rsqldb.connect(tmp_path) as db:
        assert not db.query("DROP JOB doubled; SHOW JOBS")


def test_a_new_process_finds_the_module_beside_the_script(tmp_path):
    def run(script_name, sql=None):
        command = [sys.executable, "-m", "rsqldb_cli", "run", script_name, "--data", "data", "--format", "csv"]
        return subprocess.run(command, input=sql, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "app").mkdir()
    (tmp_path / "app/rules.py").write_text(RULES)
    (tmp_path / "app/job.sql").write_text(f"CREATE FUNCTION twice AS 'rules.twice'; {JOB}")
    assert run("app/job.sql").returncode == 0
    assert run("-", "INSERT INTO t VALUES (4); RESUME JOB doubled; SELECT n FROM doubled").stdout.split() == ["n", "8"]
    (tmp_path / "app/rules.py").unlink()
    lacking = run("-", "RESUME JOB doubled")
    assert lacking.returncode == 1 and "Traceback" not in lacking.stderr
    assert "needs the Python function twice: cannot import rules" in lacking.stderr


def test_only_allowed_modules_are_loaded_for_others(folder):
    def execute(sql):
        executor.execute(session, Script(sql), lambda feed: list(feed.result()))

    (folder / "rules.py").write_text(RULES + "_hidden = twice\n")
    (folder / "rules_too.py").write_text(RULES)
    (folder / "config.toml").write_text('[functions]\nmodules = ["rules"]\n')
    with Database(None, folder / "config.toml") as database:
        session = Session(database, Listener(), "drain")
        session.trusted = False
        with refusal("cannot import rules"):
            execute("CREATE FUNCTION f AS 'rules.twice'")
        sys.path.append(str(folder))
        execute("CREATE FUNCTION f AS 'rules.twice'; SELECT f(1)")
        for path in ("rules_too.twice", "rules.which", "rules._hidden"):
            with refusal(f"may not load {path}"):
                execute(f"CREATE FUNCTION g AS '{path}'")
        assert "rules_too" not in sys.modules
        session.trusted = True
        execute("CREATE FUNCTION g AS 'rules_too.twice'")
        database.functions.confined = True
        with refusal("may not load rules_too.twice"):
            execute("SELECT g(1)")


@pytest.mark.parametrize("setting", ['modules = "rules"', 'modules = ["a b"]', 'module = ["rules"]'])
def test_a_wrong_list_of_modules(tmp_path, setting):
    (tmp_path / "rsqldb.toml").write_text(f"[functions]\n{setting}\n")
    with refusal("[functions]"):
        rsqldb.connect(tmp_path)
