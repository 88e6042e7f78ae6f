import pytest

from tests.cluster.network import Network


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network
