"""Runs a query step by step on a changing number of workers."""

import os
import threading
from functools import partial

from rsqldb.jobs.parallelism import topology_factory_of
from rsqldb.sql import planner
from rsqldb_engine.cluster.rescale import Rescaler
from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions, ParallelismConfig
from tests.sql.sandbox import Stepper, Table

IS_LONG = bool(os.environ.get("RSQLDB_LONG_TESTS"))


class CollectedOnce(Sink):
    """It drops a step that it has, and refuses the removal of a row that earlier steps did not add."""

    def __init__(self):
        self.frames, self._sequence, self._table = [], 0, Table("the result")

    def write(self, encoded, sequence):
        if sequence > self._sequence:
            self._table.apply([encoded])
            self._sequence = sequence
            self.frames.append(encoded)


class ElasticStepper(Stepper):
    def __init__(self, sandbox, plan, **options):
        super().__init__(sandbox, plan, **options)
        self.sink = CollectedOnce()

    def run(self, workers, mode="follow", *, steps=None, crash=False):
        """Move to so many workers, and handle the input or take so many steps. Whether there may be more."""
        database, settings = self.sandbox.database, self.sandbox.session.settings
        connector_factory = database.connector_factory(settings, result=self.sink)
        make_factory = partial(
            topology_factory_of, planner.pack(self.plan), settings, connector_factory, database.store.config
        )
        build, storage = (
            partial(planner.lower, self.plan, connector_factory),
            CheckpointStorage(database.store, self.sandbox.disk),
        )
        options = JobOptions(mode=mode, checkpoint_interval_s=1e6, **self.options)
        job = Rescaler(
            self.name,
            build,
            options,
            ParallelismConfig(make_factory, workers),
            database.rejects,
            storage,
            threading.Event(),
        )
        try:
            with job.open() as run:
                taken = 0
                while (more := run.step() and not run.finished) and (taken := taken + 1) != steps:
                    pass
                if not crash:
                    run.checkpoint()
                self.report = run.report()
        finally:
            job.close()
        return more
