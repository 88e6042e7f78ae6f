"""A database of its own on each real server, and RSQLDB as a process that can be killed."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

SERVERS = ["postgres", "mariadb", "mysql"]


class Remote:
    def __init__(self, server):
        self.server, self.database = server, server.create_database()
        self.is_postgres = server.name == "postgres"

    def execute(self, *statements, parameters=None):
        with closing(self.server.connect(self.database)) as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement, parameters)
            return [tuple(row) for row in cursor.fetchall()] if cursor.description else []

    @property
    def origin(self):
        return f"{'postgresql' if self.is_postgres else 'mysql'}://{self.server.host}:{self.server.port}"

    def jdbc(self, table, **more):
        return self._options(
            connector="jdbc", url=f"jdbc:{self.origin}/{self.database}", **{"table-name": table}, **more
        )

    def cdc(self, table, **more):
        own = (
            {"connector": "postgres-cdc", "slot.name": self.database}
            if self.is_postgres
            else {"connector": "mysql-cdc"}
        )
        where = {"hostname": self.server.host, "port": self.server.port, "database-name": self.database}
        return self._options(**(own | where | {"table-name": table} | more))

    def _options(self, **options):
        options = {"username": self.server.user, "password": self.server.password} | options
        pairs = (f"""'{key}' = '{str(value).replace("'", "''")}'""" for key, value in options.items())
        return f"WITH ({', '.join(pairs)})"


@pytest.fixture(params=SERVERS)
def remote(request):
    return Remote(request.getfixturevalue(request.param))


@pytest.fixture(params=SERVERS[1:])
def my(request):
    return Remote(request.getfixturevalue(request.param))


@pytest.fixture
def pg(postgres):
    return Remote(postgres)


@pytest.fixture
def spawn(tmp_path):
    """Starts `rsqldb run --follow` on the folder `data`."""
    processes = []

    def spawn(sql):
        (tmp_path / "job.sql").write_text(sql)
        command = [Path(sys.executable).with_name("rsqldb"), "run", "job.sql", "--data", "data", "--follow"]
        with (tmp_path / "log").open("ab") as log:
            processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.wait()
    if processes:
        print((tmp_path / "log").read_text())
