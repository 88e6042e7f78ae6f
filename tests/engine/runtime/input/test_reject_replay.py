"""Rejected messages reach a mended job exactly once, wherever it crashes."""

import json
import logging
import random
from collections import Counter
from contextlib import suppress

import polars as pl
import pytest

from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.grouped import Aggregate
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.runtime.log import job_reset
from rsqldb_engine.runtime.options import CheckpointStorage
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_storage.settings import StoreConfig
from rsqldb_storage.store import Store
from tests.engine.runtime.rig import Rig, hundred_divided_by_v
from tests.simulation.state_disk import SimulatedStateDisk
from tests.storage.simulated_disk import Crash, SimulatedDisk

ROWS = [{"k": "a", "v": number % 2} for number in range(6)]


class Machine(Rig):
    def __init__(self, seed):
        self.disk, self.state_disk, self.rng = SimulatedDisk(seed), SimulatedStateDisk(), random.Random(seed)
        self.now_us = 0

    def boot(self):
        self.store = Store("/data", StoreConfig(flush="async"), disk=self.disk, background=False)
        self.storage, self.rejects = (
            CheckpointStorage(self.store, self.state_disk),
            RejectsTopic(self.store, "sys.rejects"),
        )

    def reboot(self, power_cut):
        self.disk, self.state_disk = self.disk.restart(power_cut=power_cut), self.state_disk.restart(self.rng)
        self.boot()

    def count(self, mended):
        first = Calc(condition=None, outputs=None, keep=("k",), labels={}) if mended else hundred_divided_by_v(("k",))
        call = AggregateCall(function="count", argument=None, output="n", dtype=pl.Int64())
        counting = Aggregate(
            schema={"k": pl.String()}, keys=("k",), calls=(call,), updating=False, closing=None, ttl_us=None, labels={}
        )
        columns = {"k": pl.String(), "n": pl.Int64()}
        return self.chain(self.source(), first, counting, columns=columns, updating=True, key=("k",))


@pytest.mark.parametrize(
    ("rebuild", "power_cut", "interval_s"), [(False, False, 1e3), (False, True, 0), (True, True, 1e3)]
)
def test_a_crash_at_any_write_neither_loses_nor_repeats_a_message(rebuild, power_cut, interval_s, caplog):
    caplog.set_level(logging.ERROR)
    for crash_at in range(200):
        machine = Machine(crash_at)
        machine.boot()
        machine.produce("in", [*ROWS, "broken"])
        machine.run(machine.count(mended=False))
        if rebuild:
            job_reset.rebuild("job", machine.storage)
        options = {"replay_until": machine.rejects.next_offset, "max_rows": 2, "checkpoint_interval_s": interval_s}
        machine.disk.crash_after(crash_at)
        crashed = True
        with suppress(Crash):
            machine.run(machine.count(mended=True), **options)
            crashed = False
        machine.reboot(power_cut)
        machine.run(machine.count(mended=True), **options)

        counts = machine.read("out", "n")
        assert counts == sorted(set(counts)), crash_at
        assert counts[-1] == len(ROWS), crash_at
        standing = Counter()
        for reject in machine.read("sys.rejects"):
            standing[reject["message"]] += -1 if reject["withdrawn"] else 1
        assert standing == {json.dumps(ROWS[0]): 0, "broken": 1}, crash_at
        if not crashed:
            break
    assert 5 < crash_at < 199
