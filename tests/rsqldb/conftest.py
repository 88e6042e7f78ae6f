import pytest

import rsqldb


@pytest.fixture
def db():
    with rsqldb.connect() as connection:
        yield connection
