"""Real databases for any test. A test makes a database of its own, and leaves a server that it stops running again."""

import pytest

from tests.isolation import skip_or_fail
from tools.databases import MariaDb, MissingDatabaseError, MySql, Postgres


def started(kind, settings=None):
    try:
        return kind(settings)
    except MissingDatabaseError as error:
        skip_or_fail(str(error))


@pytest.fixture(scope="session")
def postgres():
    with started(Postgres) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with started(MariaDb) as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with started(MySql) as server:
        yield server
