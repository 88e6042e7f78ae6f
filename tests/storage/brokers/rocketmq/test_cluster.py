"""What takes a cluster of its own: a second broker, and messages that expire."""

import pytest

from rsqldb_storage.brokers.names import OWN_PREFIX
from rsqldb_storage.brokers.rocketmq import internal_topics
from rsqldb_storage.errors import BrokerDownError, CorruptionError, ExpiredError
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import TopicConfig
from tests.cluster.network import wait_until
from tests.engine.cluster.stepping import IS_LONG
from tests.storage.brokers.rocketmq.access import await_queues, new_topic, read_shards, values
from tools.brokers.rocketmq import RocketMQ

pytestmark = [pytest.mark.brokers, pytest.mark.xdist_group("rocketmq")]


class SecondBroker(RocketMQ):
    broker_name = "broker-0"  # It sorts before the first.

    def _start(self):
        main = "org.apache.rocketmq.broker.BrokerStartup"
        self._launch(main, "-c", self._write_config("broker.conf", self._broker_settings() | self.settings))
        self._wait_for_line(main, "boot success")


@pytest.fixture(scope="module")
def cluster(start_broker):
    yield (broker := start_broker(RocketMQ))
    broker.kill()


def test_own_topics_outlast_the_brokers_retention(cluster, connect, monkeypatch):
    adapter = connect(cluster.address)
    users, log, state = new_topic(adapter), new_topic(adapter, own=True), new_topic(adapter, own=True, compact=True)
    adapter.write(log, Messages.of("abcd"), 0, ProducerSequence("w", 3, 8))
    adapter.trim(log, 0, 2)
    large = b"x" * (adapter.describe(state).config.max_message_bytes - 2)
    adapter.write(state, Messages.of(["old", "gone", large, "new", None], [b"\0", "b", "c", b"\0", "b"]), 0, None)
    uncopied = f"{OWN_PREFIX}other-topic"  # In a namespace that the adapter's own thread does not look after.
    adapter.create_topic(uncopied, TopicConfig())
    adapter.write(uncopied, Messages.of("a"), 0, None)
    await_queues(adapter, uncopied)
    monkeypatch.setattr(internal_topics, "_DELETES_KEPT_MS", 0)
    for filler in ([b"x"], [large] * 4):  # After the second, the broker is in its next file. So a copy is copied.
        adapter.write(users, Messages.of(filler), 0, None)
        with monkeypatch.context() as patch:
            patch.setattr(internal_topics, "_COPIES_PER_RETENTION", 10**12)
            for topic in (log, state):
                adapter._refresher.copy_what_is_due(topic)
    adapter.write(state, Messages.of(["later"], ["d"]), 0, None)
    adapter.close()
    cluster.kill()
    min((cluster.folder / "store" / "commitlog").iterdir()).unlink()  # As retention does, but not before a minute.
    cluster.start()

    adapter = connect(cluster.address)
    (found,) = read_shards(adapter, state, 1)
    assert (found.values.to_list(), found.offsets.tolist()) == ([large, b"new", b"later"], [2, 3, 5])
    assert values(adapter, log) == [b"c", b"d"]
    assert adapter.last_stamp(log, 0, "w") == ProducerSequence("w", 3, 8)
    with pytest.raises(CorruptionError, match="fileReservedTime"):
        adapter.bounds(uncopied)
    with pytest.raises(ExpiredError, match="have expired"):
        adapter.read(users, 0, 0, 4, 10, 1 << 20)


@pytest.mark.skipif(not IS_LONG, reason="RSQLDB_LONG_TESTS=1 runs it: the broker deletes nothing in its first minute")
def test_a_pull_that_meets_the_deletion_of_a_file_skips_nothing_unnoticed(start_broker, connect):
    always = ";".join(f"{hour:02}" for hour in range(24))
    # So the second file goes well after the broker has corrected its queues, which it does every ten seconds.
    settings = {"fileReservedTime": 0, "deleteWhen": always, "deleteCommitLogFilesInterval": 2000}
    broker = start_broker(RocketMQ, settings=settings)
    adapter = connect(broker.address)
    topic = new_topic(adapter)
    adapter.write(topic, Messages.of([b"x" * (3 << 20)] * 11), 0, None)  # Five fill a file.
    await_queues(adapter, topic)

    def has_expired():
        try:
            assert adapter.read(topic, 0, 9, 11, 2, 8 << 20).messages.offsets[0] == 9
        except (BrokerDownError, ExpiredError) as fault:
            return isinstance(fault, ExpiredError)

    wait_until(has_expired, "the second file to expire", 200)
    broker.kill()


def test_shards_keep_their_numbers_as_brokers_come_and_go(cluster, start_broker, connect):
    adapter = connect(cluster.address)
    topic = new_topic(adapter, 2)
    adapter.write(topic, Messages.of("a"), 1, None)
    await_queues(adapter, topic)
    second = start_broker(SecondBroker, settings={"namesrvAddr": cluster.address})
    adapter._topics.create_on(second.broker_address, topic, 2)
    wait_until(lambda: adapter.describe(topic).config.shards == 4, "the second broker's queues")
    adapter.alter_topic(topic, TopicConfig(shards=4), TopicConfig(shards=6))
    other = connect(cluster.address)
    assert [len(shard) for shard in read_shards(other, topic)] == [0, 1, 0, 0, 0, 0]

    # "f" hashes to 102, so Java takes the first of six queues in the order of their brokers' names.
    assert other.write(topic, Messages.of("v", "f"), None, ProducerSequence("w", 1, 1)) == {2: range(1)}
    own = new_topic(adapter, own=True)
    second.kill()
    wait_until(lambda: len(adapter._routes.shares(topic)) == 1, "the name server to notice")
    for name in (topic, own):
        with pytest.raises(BrokerDownError, match="on a broker that is down"):
            connect(cluster.address).describe(name)
