import pytest

import rsqldb
from tests.rsqldb.formats.registry_stand_in import Registry


@pytest.fixture
def db():
    with rsqldb.connect() as database:
        yield database


@pytest.fixture
def rows(db):
    return lambda sql: db.query(sql).to_polars().rows()


@pytest.fixture
def registry():
    with Registry() as server:
        yield server


@pytest.fixture
def messages(db, rows):
    """The values in a topic."""

    def read(topic):
        db.execute(f"CREATE TABLE bytes_of_{topic} (b BYTES) WITH ('topic' = '{topic}', 'format' = 'raw')")
        return [value for (value,) in rows(f"SELECT b FROM bytes_of_{topic}")]

    return read
