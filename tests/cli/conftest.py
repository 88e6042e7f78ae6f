import pytest

from tests.cli.command import Command
from tests.storage.fixtures import engine, servers  # noqa: F401


@pytest.fixture
def rsqldb(tmp_path):
    return Command(tmp_path)
