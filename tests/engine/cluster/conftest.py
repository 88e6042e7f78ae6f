import pytest

from rsqldb_engine.cluster import rescale
from rsqldb_engine.cluster.worker_pool import LocalWorkerProvider


@pytest.fixture(autouse=True)
def workers_are_threads(monkeypatch):
    """All but Ray is as on a cluster, the gateway's sockets included. tests/cluster has the real thing."""
    monkeypatch.setattr(rescale, "provider_at", lambda address: LocalWorkerProvider())
    monkeypatch.setenv("RAY_ADDRESS", "unused:1")
