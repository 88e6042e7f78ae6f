import pytest

from tests.cli.command import Command
from tests.server.serving import served


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("RSQLDB_TOKEN", raising=False)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, a small script could be left to go on alone."""
    for routes in ("sql", "jobs"):
        monkeypatch.setattr(f"rsqldb_server.http.routes.{routes}.TIMEOUT_S", 60)


@pytest.fixture
def api(tmp_path):
    with served(tmp_path) as server:
        yield server


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)
