import pytest

import rsqldb


@pytest.fixture
def db():
    with rsqldb.connect() as database:
        yield database


@pytest.fixture
def rows(db):
    return lambda sql: db.query(sql).to_polars().rows()
