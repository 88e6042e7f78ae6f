"""One set of scenarios for RocketMQ's own Java client and mqadmin, run against the real broker and against us."""

import re
from pathlib import Path

import pytest
import trustme

from tests.broker_fixtures import require_jars
from tests.server.protocols.serving import WiredProcess, wired
from tools.brokers import java
from tools.brokers.broker import PASSWORD, USER

SOURCES = sorted(Path(__file__).with_name("java").glob("*.java"))
SCENARIOS = [name for source in SOURCES for name in re.findall(r"public static void (\w+)\(Target", source.read_text())]
CONFIG = f"""
[server]
rocketmq_check_interval_s = 1

[users.{USER}]
token = "{PASSWORD}"
access = "full"

[users.clerk-user]
token = "clerk-secret"
topics = {{ inbox = "write", outbox = "read" }}
groups = ["office"]
"""

# By default a client gives a connection 3 s to open, and leaves its groups for 30 s if one request is slow.
TIMEOUT = [f"-Dcom.rocketmq.remoting.client.{it}" for it in ("connect.timeout=60000", "closeSocketIfTimeout=false")]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def verdicts(secure_rocketmq, tmp_path_factory):
    with WiredProcess(tmp_path_factory.mktemp("ours"), "rocketmq", config=CONFIG) as ours:
        servers = {secure_rocketmq.address: "rocketmq", f"127.0.0.1:{ours.ports['rocketmq']}": "rsqldb"}
        flags = [*TIMEOUT, f"-Denrol={secure_rocketmq.address}", f"-Duser.home={ours.log.parent}"]
        printed = java.run("rocketmq", "Scenarios", *servers, sources=SOURCES, flags=flags, timeout_s=500)
        assert "Traceback" not in ours.log.read_text()
    lines = re.findall(r"(?m)^(127\S+) (\w+) (.*)", printed)
    return {(servers[address], name): verdict.replace("\\n", "\n") for address, name, verdict in lines}


@pytest.mark.parametrize("server", ["rocketmq", "rsqldb"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(verdicts, scenario, server):
    if (verdict := verdicts[server, scenario]) != "ok":
        pytest.fail(verdict, pytrace=False)


@pytest.mark.brokers
def test_the_java_client_over_tls_finds_the_advertised_host(tmp_path):
    require_jars("rocketmq")
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    config = '[server]\ntls_cert = "both.pem"\nadvertised_host = "localhost"'
    with wired(tmp_path, "rocketmq", config=config) as ours:
        command = ["SendOne", f"127.0.0.1:{ours.ports['rocketmq']}", "sealed", "hush"]
        assert "SEND_OK" in java.run("rocketmq", *command, sources=SOURCES, flags=[*TIMEOUT, "-Dtls.enable=true"])
        assert ours.store.read("sealed", 0, 0).messages.values[0] == b"hush"
