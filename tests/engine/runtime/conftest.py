import pytest

from rsqldb_storage.store import Store
from tests.engine.runtime.rig import Rig


@pytest.fixture
def rig(tmp_path):
    with Store(tmp_path, background=False) as store:
        rig = Rig(store, tmp_path)
        yield rig
        rig.storage.state_disk.close()
