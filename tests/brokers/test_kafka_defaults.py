"""On Kafka, no default of ours or of the broker costs data."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from confluent_kafka.admin import ConfigResource, ResourceType

from rsqldb_storage.messages import Messages
from tests.brokers.kafka_end import OfficialEnd
from tests.server.serving import served, until
from tools.brokers.broker import HOST
from tools.brokers.kafka import Kafka


@pytest.fixture
def end(kafka):
    return OfficialEnd(kafka)


def setting(end, topic, name):
    [answer] = end.admin.describe_configs([ConfigResource(ResourceType.TOPIC, topic)]).values()
    return answer.result(60)[name].value


def test_no_retention_means_none_and_a_keyed_result_never_expires(end, tmp_path):
    plain, kept, keyed, copy = (f"t_{secrets.token_hex(4)}" for _ in range(4))
    with served(tmp_path, end.config()) as api:
        api.submit(f"""
            CREATE TOPIC {plain}; CREATE TOPIC {kept} WITH ('retention.time' = 'none');
            CREATE TABLE {plain} (k STRING); CREATE TABLE {copy} AS SELECT * FROM {plain};
            CREATE TABLE {keyed} AS SELECT k, COUNT(*) AS n FROM {plain} GROUP BY k
        """)
        api.submit(f"CREATE TOPIC {kept} WITH ('retention.time' = 'none')")
    assert [setting(end, topic, "retention.ms") for topic in (plain, kept, copy)] == ["604800000", "-1", "-1"]
    assert setting(end, keyed, "cleanup.policy") == "compact"


def test_a_row_that_kafka_would_refuse_is_a_reject(end, command):
    source, sink, now_ms = end.topic(), f"t_{secrets.token_hex(4)}", time.time_ns() // 1_000_000
    end.create(sink, 1, **{"cleanup.policy": "compact", "message.timestamp.before.max.ms": "86400000"})
    hours = {"ahead": 2, "soon": 0.5, None: 0, "behind": -25, "recent": -2}
    end.send_rows(source, [{"k": key, "ms": now_ms + int(offset * 3_600_000)} for key, offset in hours.items()])
    done = command.kept(f"""
        CREATE TABLE a (k STRING, ms BIGINT) WITH ({end.table_options(source)});
        CREATE TABLE b (v STRING, k STRING METADATA FROM 'key', ms BIGINT METADATA FROM 'timestamp')
            WITH ({end.table_options(sink, namespace=sink)});
        INSERT INTO b SELECT k, k, ms FROM a;
    """)
    assert done.status == 0, done.err
    assert end.rows(sink) == [("soon",), ("recent",)]
    reasons = str(command.kept("SELECT reason FROM sys.rejects").rows)
    assert all(cause in reasons for cause in ("ahead than the 3600000 ms", "has no key", "back than the 86400000 ms"))


def test_our_own_topics_get_up_to_three_replicas(kafka, tmp_path):
    """It has a cluster of its own, and names `kafka` only to run with that broker's tests."""
    with ExitStack() as stack:
        first = stack.enter_context(Kafka(tmp_path / "1"))
        end = OfficialEnd(first)

        def replication(name):
            with end.store() as store:
                place = store.create_topic(name).place
                store.write(name, Messages.of(["a"]))
            replicas = end.admin.list_topics(place, 60).topics[place].partitions[0].replicas
            return len(replicas), setting(end, place, "min.insync.replicas")

        assert replication("sys.alone") == (1, "1")
        others = [Kafka(tmp_path / str(number)) for number in (2, 3)]
        for number, other in enumerate(others, 2):
            other.settings |= {
                "process.roles": "broker",
                "node.id": number,
                "listeners": f"PLAINTEXT://{other.address}",
            }
            other.settings["controller.quorum.voters"] = f"1@{HOST}:{first.port + 1}"
            stack.callback(other.kill)
        with ThreadPoolExecutor() as pool:
            list(pool.map(Kafka.start, others))
        until(lambda: len(end.admin.describe_cluster().result(60).nodes) == 3)
        assert replication("sys.replicated") == (3, "2")
        assert replication("a_users_topic") == (1, "1")
