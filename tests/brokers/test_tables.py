"""Tables whose 'connector' is a broker, with the broker's official client at their other ends."""

import json
import secrets
import time

from tests.brokers.ends import Note
from tests.server.serving import until


def test_keys_tags_headers_and_times_pass_through_and_the_group_shows_the_lag(end, command):
    source, sink, group = end.topic(2), end.topic(3), f"g_{secrets.token_hex(4)}"
    has_tags = end.target.kind.has_tags
    notes = [
        Note(b'{"n":%d}' % n, f"clé {n % 11}".encode(), "ab"[n % 2] if has_tags else None, {"h": f"é{n}"}, n % 2)
        for n in range(60)
    ]
    began_ms = time.time_ns() // 1_000_000
    end.send(source, notes)
    columns = "n INT, k STRING METADATA FROM 'key', h MAP<STRING, STRING> METADATA FROM 'headers'"
    columns += ", tag STRING METADATA" * has_tags
    script = f"""
        CREATE TABLE a ({columns}, ms BIGINT METADATA FROM 'timestamp') WITH ({end.table_options(source, group=group)});
        CREATE TABLE b ({columns}) WITH ({end.table_options(sink, namespace=group)});
        INSERT INTO b SELECT n, k, h{", tag" * has_tags} FROM a WHERE ms >= {began_ms};
    """
    assert command.kept(script).rows == []
    received = end.receive(sink)
    assert sorted(note[:4] for note in received) == sorted(note[:4] for note in notes)
    assert len({(note.key, note.shard) for note in received}) == 11
    assert len({note.shard for note in received}) > 1
    assert end.lag(group, source) == 0

    end.send_rows(source, [{"n": 60}, {"n": 61}], shards=2)
    assert end.lag(group, source) == 2
    assert sorted(command.kept("SELECT n FROM a /*+ OPTIONS('scan.startup.mode' = 'group-offsets') */").rows) == [
        (60,),
        (61,),
    ]
    assert command.kept("SELECT n FROM a /*+ OPTIONS('scan.startup.mode' = 'latest-offset') */").rows == []


def test_a_following_query_reads_new_shards(end, command, spawn):
    topic = end.topic()
    end.send_rows(topic, [{"n": 0}])
    sql = f"CREATE TABLE a (n INT) WITH ({end.table_options(topic)}); SELECT * FROM a EMIT CHANGES"
    (command.folder / "query.sql").write_text(sql)
    process = spawn("run", "query.sql", "--follow", "--format", "jsonl")
    assert json.loads(process.stdout.readline() or process.stderr.read())["n"] == 0
    end.grow(topic, 2)
    end.send_rows(topic, [{"n": 1}, {"n": 2}], shards=2)
    assert {json.loads(process.stdout.readline())["n"] for _ in range(2)} == {1, 2}
    process.terminate()
    assert until(lambda: process.poll() is not None)


def test_an_updating_result_reads_back_with_its_deletes(end, command):
    source, sink = end.topic(), end.topic(2)
    end.send_rows(source, [{"k": key} for key in "aabbc"])
    outcome = command.run(
        f"""
        SET 'batch.max-rows' = '2';
        CREATE TABLE a (k STRING) WITH ({end.table_options(source)});
        CREATE TABLE b (k STRING PRIMARY KEY NOT ENFORCED, n BIGINT) WITH ({end.table_options(sink)});
        INSERT INTO a VALUES ('a');
        INSERT INTO b SELECT k, COUNT(*) FROM a GROUP BY k HAVING COUNT(*) < 3;
        SELECT * FROM b ORDER BY k;
        """,
        "--format=jsonl",
    )
    assert outcome.rows == [("b", 2), ("c", 1)]


def test_a_missing_topic_is_named(end, command):
    outcome = command.run(f"CREATE TABLE a (n INT) WITH ({end.table_options('not_there')}); SELECT * FROM a")
    assert outcome.status == 1
    assert f"at {end.broker.address} has no topic 'not_there'" in outcome.err
