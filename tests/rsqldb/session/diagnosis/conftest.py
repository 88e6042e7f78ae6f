import pytest

from tests.rsqldb.session.diagnosis.bench import Bench


@pytest.fixture
def bench(tmp_path):
    opened = Bench(tmp_path / "data")
    yield opened
    opened.close()
