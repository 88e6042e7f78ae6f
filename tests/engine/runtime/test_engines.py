"""Exactly-once on each storage engine."""

import shutil
from contextlib import contextmanager

import pytest

from rsqldb_engine.core.errors import DataLossError
from rsqldb_storage.store import Store
from tests.engine.runtime.rig import Rig, at, values
from tests.storage.fixtures import DURABLE_ENGINES


@contextmanager
def process(folder, config=None):
    with Store(folder, config, background=False) as store:
        rig = Rig(store, folder)
        try:
            yield rig
        finally:
            rig.storage.state_disk.close()


@pytest.mark.parametrize("engine", DURABLE_ENGINES)
def test_a_job_goes_on_after_a_crash_and_the_loss_of_its_state_folder(store_config, tmp_path):
    with process(tmp_path, store_config) as rig:
        rig.produce("in", at(1, 11))
        rig.run(rig.windowed_count())
        rig.produce("in", at(12, 21, 2, 22))
        rig.run(rig.windowed_count(), max_rows=2, crash=True)
    shutil.rmtree(rig.state_folder)
    with process(tmp_path, store_config) as rig:
        rig.produce("in", at(23))
        rig.run(rig.windowed_count(), mode="drain")
        assert (rig.windows(), rig.read("sys.rejects", "offset")) == ([(0, 1), (10, 2), (20, 3)], [4])


def test_a_topic_in_memory_is_read_anew_in_each_process(tmp_path):
    with process(tmp_path) as rig:
        rig.topic("in", storage_type="memory")
        rig.produce("in", values(1, 2))
        rig.run(rig.copy())
    with process(tmp_path) as rig:
        rig.produce("in", values(3))
        rig.run(rig.copy(), crash=True)
    with process(tmp_path) as rig:
        rig.produce("in", values(4))
        with pytest.raises(DataLossError):
            rig.run(rig.copy())
        rig.run(rig.copy(), skip_expired=True)
        assert rig.read("out", "v") == [1, 2, 3, 4]
