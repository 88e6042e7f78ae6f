from importlib import import_module

import pytest

from rsqldb_storage.settings import BROKERS
from tests.cli.command import Command


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.brokers) for name in BROKERS])
def end(request):
    official = import_module(f"tests.brokers.{request.param}_end").OfficialEnd
    return official(request.getfixturevalue(request.param))


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)


@pytest.fixture
def spawn(command):
    """Starts `rsqldb`, and sees to it that the process ends with the test."""
    started = []

    def start(*arguments):
        started.append(command.spawn(*map(str, arguments)))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        print(*process.communicate())
