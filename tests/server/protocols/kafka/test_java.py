"""What Kafka's Java client and its console tools do, against this server and against Kafka itself."""

import re
from pathlib import Path

import pytest

from tests.broker_fixtures import require_jars
from tools.brokers import java
from tools.brokers.broker import PASSWORD, USER

pytestmark = pytest.mark.brokers

EXPECTED = {
    **dict.fromkeys(["none", "gzip", "snappy", "lz4", "zstd"], "[1999, true]"),
    "time": "[1, 100, null, {NAME-0=3}]",
    "rebalance": "[4, 2, 2, 4]",
    "commit": "[c, note, GroupSubscribedToTopicException, {}]",
    "topics": "[3, 1, NAME, TopicExistsException, UnknownTopicOrPartitionException]",
    "login": "[0, SaslAuthenticationException]",
    "tools": "[Created topic NAME., true, one two, NAME:0:2, NAME NAME 0 1 2 1 - - -]",
}


@pytest.fixture(scope="module")
def printed(broker):
    require_jars("kafka")
    arguments = [broker.address, broker.secure_address, broker.ca_file, USER, PASSWORD]
    return java.run(
        "kafka", "Scenarios", *arguments, sources=[Path(__file__).with_name("Scenarios.java")], timeout_s=240
    )


@pytest.mark.parametrize("scenario", EXPECTED)
def test_scenario(printed, scenario):
    assert dict(re.findall(r"^> (\w+): (.*)", printed, re.MULTILINE))[scenario] == EXPECTED[scenario], printed
