"""Real PostgreSQL, MariaDB and MySQL servers on loopback, set up for change data capture. `servers.sh` installs them.

with Postgres() as server, server.connect(server.create_database()) as connection: ...
"""

import getpass
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

HOST, USER, PASSWORD = "127.0.0.1", "tester", "test-secret"

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rsqldb"
_START_TIMEOUT_S = 120


class MissingDatabaseError(Exception):
    pass


def find(program: str, *folders: Path | str) -> str:
    if path := shutil.which(program, path=os.pathsep.join(map(str, folders))):
        return path
    raise MissingDatabaseError(f"{program} is not installed: run tools/servers.sh")


def postgres_program(name: str) -> str:
    return find(name, *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), os.environ["PATH"])


class DatabaseServer:
    """A server in a scratch folder. It can be stopped or killed, and started again on the same data and port."""

    name: str
    host, user, password = HOST, USER, PASSWORD
    _stop_signal = signal.SIGTERM

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        self.settings = dict(settings or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._run_as: dict[str, Any] = {}
        with ExitStack() as self._opened:
            self.folder = Path(self._opened.enter_context(tempfile.TemporaryDirectory(prefix=f"{self.name}-")))
            # While this socket is bound, Linux gives the port to nobody but a server that sets SO_REUSEADDR.
            reservation = self._opened.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((HOST, 0))
            self.port: int = reservation.getsockname()[1]
            self._initialize()
            self._opened = self._opened.pop_all()

    def connect(self, database: str | None = None) -> Any:
        """A connection in autocommit mode."""
        raise NotImplementedError

    def execute(self, database: str | None, sql: str, parameters: Any = None) -> list[tuple[Any, ...]]:
        with closing(self.connect(database)) as connection, connection.cursor() as cursor:
            cursor.execute(sql, parameters)
            return list(cursor.fetchall()) if cursor.description else []

    def create_database(self) -> str:
        name = f"db_{secrets.token_hex(4)}"
        self.execute(None, f"CREATE DATABASE {name}")
        return name

    def start(self) -> None:
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(self._command(), cwd=self.folder, stdout=log, stderr=log, **self._run_as)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while True:
            try:
                return self.connect().close()
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError(f"{self.name} did not start:\n{(self.folder / 'log').read_text()}") from error
                time.sleep(0.05)

    def stop(self) -> None:
        self._end(self._stop_signal)

    def kill(self) -> None:
        """End it with no clean shutdown, so that the next start recovers from the log."""
        self._end(signal.SIGKILL)

    def _end(self, how: int) -> None:
        if self._process is not None:
            self._process.send_signal(how)
            self._process.wait()

    def _initialize(self) -> None:
        raise NotImplementedError

    def _command(self) -> list[str]:
        raise NotImplementedError

    def _run(self, command: list[str], given: bytes = b"") -> None:
        done = subprocess.run(command, input=given, cwd=self.folder, capture_output=True, **self._run_as)
        if done.returncode:
            raise RuntimeError(f"{self.name} could not be set up:\n{(done.stdout + done.stderr).decode()}")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._opened.close()


class Postgres(DatabaseServer):
    name = "postgres"
    _stop_signal = signal.SIGINT

    def connect(self, database: str | None = None) -> Any:
        import psycopg

        return psycopg.connect(
            host=HOST, port=self.port, user=USER, password=PASSWORD, dbname=database or "postgres", autocommit=True
        )

    def kill(self) -> None:
        """An immediate shutdown: as a crash, but it leaves no child process behind."""
        self._end(signal.SIGQUIT)

    def _initialize(self) -> None:
        (self.folder / "password").write_text(PASSWORD)
        self._prefix: list[str] = []
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            if (real_user := Path("/proc/self/uid_map").read_text().split()[1]) != "0":
                self._prefix = ["unshare", f"--map-user={real_user}"]  # Root only of the tests' own namespace.
            else:
                self._run_as = {"user": "nobody", "extra_groups": []}
                shutil.chown(self.folder, "nobody")
        initdb = [*self._prefix, postgres_program("initdb"), "--pgdata=data", "--no-sync", "--no-locale"]
        self._run([*initdb, "--encoding=UTF8", f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256"])

    def _command(self) -> list[str]:
        settings = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": "", "wal_level": "logical"}
        settings |= {"max_replication_slots": 100, "max_wal_senders": 30, "fsync": "off", **self.settings}
        options = [f"--{key}={value}" for key, value in settings.items()]
        return [*self._prefix, postgres_program("postgres"), "-D", "data", *options]


class MariaDb(DatabaseServer):
    name = "mariadb"

    def connect(self, database: str | None = None) -> Any:
        import pymysql

        return pymysql.connect(
            host=HOST, port=self.port, user=USER, password=PASSWORD, database=database, autocommit=True
        )

    def _initialize(self) -> None:
        """As `mariadb-install-db` does, which needs programs that Debian's mariadb-server-core lacks."""
        self._base = [find("mariadbd", "/usr/sbin", os.environ["PATH"]), *self._files(), "--innodb-log-file-size=32M"]
        (self.folder / "data").mkdir()
        tables = next(Path("/usr/share").glob("m*/m*_system_tables.sql"))
        script = "CREATE DATABASE mysql;\nUSE mysql;\nSET @auth_root_socket = NULL;\n" + tables.read_text()
        script += tables.with_stem(f"{tables.stem}_data").read_text()
        self._run([*self._base, "--bootstrap"], script.encode())

    def _files(self) -> list[str]:
        return ["--no-defaults", f"--datadir={self.folder / 'data'}", f"--user={getpass.getuser()}"]

    def _command(self) -> list[str]:
        (self.folder / "init.sql").write_text(
            f"SET sql_log_bin = 0;\nCREATE USER IF NOT EXISTS {USER} IDENTIFIED BY '{PASSWORD}';\n"
            f"GRANT ALL ON *.* TO {USER} WITH GRANT OPTION;\n"
        )
        settings = {"bind-address": HOST, "port": self.port, "socket": "socket", "skip-name-resolve": "ON"}
        settings |= {"init-file": self.folder / "init.sql", "character-set-server": "utf8mb4", "server-id": 1}
        settings |= {"log-bin": "binlog", "binlog-format": "ROW", "innodb-flush-log-at-trx-commit": 2, **self.settings}
        return [*self._base, *(f"--{key}={value}" for key, value in settings.items())]


class MySql(MariaDb):
    name = "mysql"

    def _initialize(self) -> None:
        self._base = [find("mysqld", _CACHE / "mysql/bin"), *self._files()]
        self._run([*self._base, "--initialize-insecure"])
        self._base += ["--mysqlx=OFF", "--performance-schema=OFF"]
