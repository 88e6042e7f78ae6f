"""The `rsqldb` command with threads in place of Ray's workers. Both kinds store the same."""

import runpy

from rsqldb_engine.cluster import rescale
from rsqldb_engine.cluster.worker_pool import LocalWorkerProvider

if __name__ == "__main__":
    rescale.provider_at = lambda address: LocalWorkerProvider()
    runpy.run_module("rsqldb_cli", run_name="__main__")
