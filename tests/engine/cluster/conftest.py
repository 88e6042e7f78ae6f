import pytest

from rsqldb_engine.cluster import elastic
from rsqldb_engine.cluster.crew import Threads


@pytest.fixture(autouse=True)
def workers_are_threads(monkeypatch):
    """All but Ray is as on a cluster, the gateway's sockets included. tests/cluster has the real thing."""
    monkeypatch.setattr(elastic, "agency_at", lambda address: Threads())
    monkeypatch.setenv("RAY_ADDRESS", "unused:1")
