"""Keys in a format of their own, as Flink's tables for Kafka have them."""

import pytest

from tests.brokers.ends import Note
from tests.brokers.kafka_end import OfficialEnd
from tests.rsqldb.formats.registry_stand_in import Registry

KEY_ALONE = {"value.fields-include": "EXCEPT_KEY"}


@pytest.fixture
def end(kafka):
    return OfficialEnd(kafka)


@pytest.fixture
def run(end, command):
    def run(topic, columns, options, sql):
        return command.run(
            f"CREATE TABLE t ({columns}) WITH ({end.table_options(topic, **options)}); {sql}", "--format=jsonl"
        )

    return run


def test_a_message_with_no_key_or_part_of_one_has_nulls(end, run):
    topic, keys = end.topic(), [b'{"k":"a","j":1}', None, b'{"j":2}', b"no json"]
    end.send(topic, [Note(b'{"n":%d}' % n, key) for n, key in enumerate(keys)] + [Note(None, keys[0])])
    both = run(topic, "k STRING, j INT, n INT", {"key.fields": "k;j", **KEY_ALONE}, "SELECT * FROM t")
    assert both.rows == [("a", 1, 0), (None, None, 1), (None, 2, 2)]
    assert "rejected 1 row" in both.err
    raw = {"key.format": "raw", "key.fields": "k", **KEY_ALONE}
    read = run(topic, "k STRING, n INT", raw, "SELECT k FROM t; SELECT COUNT(*) FROM t").rows
    assert read == [*((key and key.decode(),) for key in keys), (4,)]


@pytest.mark.parametrize("more", [{}, KEY_ALONE])
def test_a_raw_key_that_looks_like_json_deletes_its_own_row(end, run, more):
    topic, odd = end.topic(), b'{"k":"a"}'
    rows = [Note(b'{"k":"a","n":1}', b"a"), Note(b'{"k":"{\\"k\\":\\"a\\"}","n":2}', odd)]
    end.send(topic, [Note(None, b"a"), *rows, Note(None, odd), Note(None)])
    outcome = run(topic, "k STRING PRIMARY KEY NOT ENFORCED, n INT", {"key.format": "raw", **more}, "SELECT * FROM t")
    assert (outcome.rows, outcome.err) == ([("a", 1)], "")


@pytest.mark.parametrize(("format", "value"), [("csv", b"x"), ("raw", b"x"), ("avro", b"\2\2x")])
def test_any_format_of_values_can_leave_out_a_key_with_a_prefix(end, run, format, value):
    topic, options = end.topic(), {"format": format, "key.format": "json", "key.fields-prefix": "k_", **KEY_ALONE}
    end.send(topic, [Note(value, b'{"id":1}'), Note(value, b'{"id":2}'), Note(None, b'{"id":1}')])
    sql = "INSERT INTO t VALUES (3, 'x'); SELECT * FROM t ORDER BY k_id"
    assert run(topic, "k_id INT PRIMARY KEY NOT ENFORCED, id STRING", options, sql).rows == [(2, "x"), (3, "x")]
    assert end.receive(topic)[-1][:2] == (value, b'{"id":3}')


def test_null_as_a_raw_key_is_no_key(end, run):
    topic, options = end.topic(), {"key.format": "raw", "key.fields": "k", **KEY_ALONE}
    sql = "INSERT INTO t VALUES (NULL, 1), ('', 2); SELECT * FROM t"
    assert run(topic, "k STRING, n INT", options, sql).rows == [(None, 1), ("", 2)]
    assert [note.key for note in end.receive(topic)] == [None, b""]


@pytest.mark.parametrize("more", [{}, KEY_ALONE])
def test_keys_and_values_in_avro_with_a_registry(end, run, more):
    with Registry() as registry:
        topic, formats = end.topic(), dict.fromkeys(("key.format", "value.format"), "avro-confluent")
        options = {**formats, "value.avro-confluent.url": registry.url, **more}
        columns = "k STRING, j INT, n INT, PRIMARY KEY (k, j) NOT ENFORCED"
        run(topic, columns, options, "INSERT INTO t VALUES ('a', 1, 10), ('b', 2, 20)")
        key_header = registry.register(f"{topic}-key", registry.subjects[f"{topic}-key"][0]["schema"])
        assert sorted(note.key for note in end.receive(topic)) == [key_header + b"\2a\2", key_header + b"\2b\4"]
        end.send(topic, [Note(None, key_header + b"\2a\2")])
        assert run(topic, columns, options, "SELECT * FROM t").rows == [("b", 2, 20)]
