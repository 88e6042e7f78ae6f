import secrets
from types import SimpleNamespace

import pytest
import trustme

from rsqldb_storage.settings import TopicConfig
from tests.server.protocols.kafka import raw
from tests.server.protocols.serving import wired
from tools.brokers.broker import PASSWORD, USER


@pytest.fixture(scope="package")
def ours(tmp_path_factory):
    with wired(tmp_path_factory.mktemp("open"), "kafka", "mqtt") as api:
        api.address = f"127.0.0.1:{api.ports['kafka']}"
        yield api


@pytest.fixture(scope="package")
def ours_twice(ours, tmp_path_factory):
    """Like the real broker's fixture, it has an open address and one that wants TLS and a password."""
    folder, authority = tmp_path_factory.mktemp("secure"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    config = f'[server]\ntls_cert = "server.pem"\n[users.{USER}]\ntoken = "{PASSWORD}"\naccess = "full"'
    with wired(folder, "kafka", config=config) as api:
        secure_address = f"127.0.0.1:{api.ports['kafka']}"
        yield SimpleNamespace(address=ours.address, secure_address=secure_address, ca_file=folder / "ca.pem")


@pytest.fixture(scope="module", params=["ours_twice", "kafka"], ids=["rsqldb", "kafka"])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def name():
    """For a topic or group that no other test has."""
    return f"wire-{secrets.token_hex(4)}"


@pytest.fixture
def client(ours):
    with raw.Client(ours.ports["kafka"]) as client:
        yield client


@pytest.fixture
def topic(ours, name):
    ours.store.create_topic(name, TopicConfig(shards=2))
    return name
