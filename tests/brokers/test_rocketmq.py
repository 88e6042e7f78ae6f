"""What only RocketMQ does to a job."""

from tests.brokers.rocketmq_end import OfficialEnd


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
