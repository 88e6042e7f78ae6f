import logging

import pytest

from tests.server.protocols.rocketmq.client import Client
from tests.server.protocols.serving import wired

_CONFIG = """
[server]
rocketmq_check_interval_s = 0.05
rocketmq_delay_levels_s = [0.01]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with wired(tmp_path_factory.mktemp("server"), "rocketmq", "kafka", "mqtt", config=_CONFIG) as api:
        yield api


@pytest.fixture
def client(server):
    with Client(server) as connected:
        yield connected


@pytest.fixture
def let_checks_pass(server, monkeypatch):
    """Stops the store's clock, as a transaction's checks would be used up within a second. This moves it on."""
    now_ms = server.store.clock()
    monkeypatch.setattr(server.store, "clock", lambda: now_ms)

    def let_pass(count):
        nonlocal now_ms
        for _ in range(count):
            now_ms += round(1000 * server.service.settings.rocketmq_check_interval_s)
            server.store.pending.deliver()

    return let_pass


@pytest.fixture(autouse=True)
def _no_request_fails_inside(caplog):
    yield
    ours = [record for record in caplog.get_records("call") if record.name.startswith("rsqldb")]
    assert not [record for record in ours if record.levelno >= logging.ERROR]
