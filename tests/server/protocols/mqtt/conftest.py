import pytest

from tests.server.protocols.serving import wired


@pytest.fixture
def server(tmp_path):
    with wired(tmp_path, "mqtt") as api:
        yield api
