"""What only RocketMQ does to a job."""

import pytest

from rsqldb_storage.brokers.rocketmq.groups import ConsumerOffsets
from tests.brokers.ends import Note
from tests.brokers.rocketmq_end import OfficialEnd
from tests.server.serving import until


def test_a_row_that_cannot_become_properties_is_rejected_alone(rocketmq, command):
    end = OfficialEnd(rocketmq)
    source, sink = end.topic(), end.topic()
    notes = [("a", "b"), ("a", "\x01"), ("k" * 40_000, "b"), ("\x02" * 20_000, "b"), ("a", "é" * 16_000), ("\x01", "b")]
    end.send_rows(source, [{"n": n, "k": key, "h": header} for n, (key, header) in enumerate(notes)])
    columns = "n INT, k STRING METADATA FROM 'key', h MAP<STRING, STRING> METADATA FROM 'headers'"
    ran = command.kept(f"""
        CREATE TABLE a (n INT, k STRING, h STRING) WITH ({end.table_options(source)});
        CREATE TABLE b ({columns}) WITH ({end.table_options(sink, namespace=sink)});
        INSERT INTO b SELECT n, k, MAP['h', h] FROM a;
    """)
    assert ran.status == 0
    assert end.rows(sink) == [(0,), (4,), (5,)]
    assert "rejected 3 rows" in ran.err
    assert "U+0001" in ran.err
    assert "bytes that RocketMQ allows" in ran.err


def test_a_groups_first_commits_all_stay(rocketmq):
    """The broker loses some of those that come at once, though only now and then."""
    end, offsets = OfficialEnd(rocketmq), {shard: shard + 1 for shard in range(16)}
    topic = end.topic(len(offsets))
    with end.store() as store:
        for number in range(50):
            store.commit_offsets(group := f"{topic}_{number}", topic, offsets)
            assert store.group_offsets(group, topic) == offsets


def test_a_topic_is_numbered_alike_however_far_the_first_to_see_it_got(rocketmq, monkeypatch):
    end, commit = OfficialEnd(rocketmq), ConsumerOffsets.commit
    topic = end.topic(3)
    end.send(topic, [Note(b"%d" % shard, shard=shard) for shard in range(3)])

    def commit_and_die(*arguments):
        commit(*arguments)
        raise SystemExit

    monkeypatch.setattr(ConsumerOffsets, "commit", commit_and_die)
    for _ in range(5):  # The topic's id, the number of its brokers, and the shard of each queue.
        with end.store() as store, pytest.raises(SystemExit):
            store.topic(topic)
    with end.store() as store:
        assert store.topic(topic).id == ""
        until(lambda: all(bounds.next_offset for bounds in store.shard_bounds(topic)))
        assert [store.read(topic, shard, 0).messages.values.to_list() for shard in range(3)] == [[b"0"], [b"1"], [b"2"]]
