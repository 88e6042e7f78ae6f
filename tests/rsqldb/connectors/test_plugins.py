"""The sample connector, built as a wheel of its own, is found through its entry point."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import rsqldb
from rsqldb.common import connector_registry
from rsqldb.connectors.spi import Connector

SAMPLE = Path(__file__).parents[3] / "samples" / "sqlite_connector"
TABLE = "CREATE TABLE people (id INT, name STRING) WITH ('connector' = 'sqlite', 'database' = 'people.db');"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=SAMPLE, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def run(wheel, tmp_path):
    def run(sql, installed=True):
        (tmp_path / "script.sql").write_text(sql)
        command = [Path(sys.executable).with_name("rsqldb"), "run", "script.sql", "--data", "data", "--format=csv"]
        path = {"PYTHONPATH": str(wheel)} if installed else {}
        return subprocess.run(command, cwd=tmp_path, env=os.environ | path, capture_output=True, text=True)

    return run


def test_a_package_adds_a_source_and_a_sink(run, tmp_path):
    done = run(f"{TABLE} INSERT INTO people VALUES (1, 'Ann'), (2, 'Bo'); SELECT name FROM people WHERE id > 1")
    assert done.stdout.split() == ["name", "Bo"], done.stderr
    with closing(sqlite3.connect(tmp_path / "people.db")) as connection:
        assert connection.execute("SELECT * FROM people").fetchall() == [(1, "Ann"), (2, "Bo")]

    missing = run("SHOW TABLES; SELECT * FROM people", installed=False)
    assert "people needs the connector 'sqlite', and no installed package has it" in missing.stderr
    assert run("DROP TABLE people", installed=False).returncode == 0


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        (TABLE.replace("'database'", "'databse'"), "there is no option 'databse'; did you mean database?"),
        (f"{TABLE} INSERT INTO people SELECT MAX(id), name FROM people GROUP BY name", "its connector only appends"),
    ],
)
def test_its_declarations_are_enforced(run, sql, error):
    assert error in run(sql).stderr


@pytest.mark.parametrize("name", connector_registry.BUILT_IN)
def test_built_in_connectors_use_the_same_interface(name):
    assert isinstance(connector_registry.find(name), Connector)


def test_the_system_connector_cannot_be_chosen():
    with rsqldb.connect() as db, pytest.raises(rsqldb.SqlError, match="'connector' must be 'topic' or"):
        db.execute("CREATE TABLE t (n INT) WITH ('connector' = 'system')")
