import pytest

from tests.cli.command import Command
from tests.server.serving import served


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("RSQLDB_TOKEN", raising=False)


@pytest.fixture
def api(tmp_path):
    with served(tmp_path) as server:
        yield server


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)
