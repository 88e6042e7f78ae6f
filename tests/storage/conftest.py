import pytest

from rsqldb_storage.store import Store
from tests.storage.fixtures import engine, servers, store_config  # noqa: F401
from tests.storage.simulated_disk import Clock


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_store(tmp_path, clock):
    """Opens the test's folder, after closing the store that had it."""
    opened = []

    def reopen(config=None, **options):
        while opened:
            opened.pop().close()
        opened.append(Store(tmp_path / "data", config, **{"clock": clock, "background": False} | options))
        return opened[0]

    yield reopen
    for store in opened:
        store.close()
