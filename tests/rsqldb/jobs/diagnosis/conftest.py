import pytest

from tests.rsqldb.jobs.diagnosis.bench import Bench


@pytest.fixture
def bench(tmp_path):
    opened = Bench(tmp_path / "data")
    yield opened
    opened.close()
