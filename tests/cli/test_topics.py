import json
import time

import pytest

from rsqldb_cli.commands import produce

DATA = ("--data", "d")


@pytest.mark.parametrize("block_bytes", [1, 5, 1 << 20])
@pytest.mark.parametrize("text", ["é\n\nb\r c\nd\n", "\ufeffé\r\n\r\nb\r c\r\nd"])
def test_lines_come_back_however_they_were_saved(rsqldb, monkeypatch, text, block_bytes):
    monkeypatch.setattr(produce, "_BLOCK_BYTES", block_bytes)
    assert rsqldb("produce", "t", *DATA, stdin=text).err == "produced 4 messages to t\n"
    assert rsqldb("consume", "t", *DATA).out == "é\n\nb\r c\nd\n"


def test_keys_tags_and_offsets(rsqldb):
    assert rsqldb("produce", "t", *DATA, "--key-separator", ":", "--offsets", stdin="a:1:x\nb:\n").out == "0\t0\t1\n"
    rsqldb("produce", "t", *DATA, "--key", "a", "--tag", "red", stdin="2\n")
    assert "no key for 1" in rsqldb("produce", "t", *DATA, "--key-field", "id", stdin='{"ID": 7}\noops\n').err

    def consume(*options):
        return rsqldb("consume", "t", *DATA, *options).out.splitlines()

    assert consume("--keys") == ["a\t1:x", "b\t", "a\t2", '7\t{"ID": 7}', "\toops"]
    assert consume("--key", "a", "--offsets", "--tags") == ["0\t0\t\t1:x", "0\t2\tred\t2"]
    assert consume("--tag", "blue || red") == consume("--offset", "2", "--limit", "1") == ["2"]
    assert consume("--since", "2999-01-01") == consume("--limit", "0") == []
    assert [consume("--group", "g", "--limit", "3") for _ in range(3)] == [["1:x", "", "2"], ['{"ID": 7}', "oops"], []]
    assert rsqldb("topic", "reset", "t", *DATA, "--group", "g", "--offset", "4").status == 0
    assert consume("--group", "g") == ["oops"]


def test_a_delayed_message_comes_at_its_time(rsqldb):
    rsqldb("produce", "t", *DATA, "--deliver-at", "2999-01-01", stdin="future")
    rsqldb("produce", "t", *DATA, "--deliver-at", time.time_ns() // 1_000_000 + 200, stdin="soon")
    assert rsqldb("consume", "t", *DATA, "--follow", "--limit", "1").out == "soon\n"
    assert rsqldb("consume", "t", *DATA).out == "soon\n"


def test_a_key_without_a_value_deletes(rsqldb):
    rsqldb("produce", "t", *DATA, "--key-field", "k", stdin='{"k": 1}\n{"k": 2}\n')
    rsqldb("produce", "t", *DATA, "--key-separator", r"\t", stdin="1\t\n")
    assert rsqldb.kept("CREATE TABLE t (k INT PRIMARY KEY); SELECT * FROM t").rows == [(2,)]


def test_a_bad_line_is_named_and_those_before_it_are_kept(rsqldb):
    rsqldb("topic", "create", "t", *DATA, "max-message-size=10")
    outcome = rsqldb("produce", "t", *DATA, stdin=f"[1]\n{'x' * 50}\n[2]\n")
    assert outcome.status == 1
    assert "produced 1 message" in outcome.err
    assert "line 2: it is longer than the 10 bytes" in outcome.err
    assert "UTF-16" in rsqldb("produce", "t", *DATA, stdin="[3]".encode("utf-16")).err
    assert rsqldb("consume", "t", *DATA).out == "[1]\n"


def test_the_life_of_a_topic(rsqldb):
    def topic(*arguments):
        return rsqldb("topic", *arguments, *DATA)

    assert topic("create", "../t", "shards=2", "retention.time=1d").status == 0
    rsqldb("produce", "../t", *DATA, "--shard", "1", "--key", "k", stdin="v\n")
    assert "can only grow" in topic("alter", "../t", "shards=1").err
    assert "needs 'strategy'" in topic("alter", "../t", "storage_type=rocksdb").err
    assert "did you mean shards?" in topic("alter", "../t", "shard=3").err
    assert topic("alter", "../t", "storage_type=rocksdb", "strategy=migrate", "retention.size=1 MiB").status == 0
    [listed] = topic("list", "--format", "jsonl").rows
    assert (*listed[:4], *listed[5:]) == ("../t", "rocksdb", 2, 1, False, 86_400_000, 1 << 20)
    assert [row[:3] for row in topic("describe", "../t", "--format", "jsonl").rows] == [(0, 0, 0), (1, 0, 1)]
    [found] = topic("find", "../t", "--key", "k", "--format", "jsonl").rows
    assert found[2:] == ("k", None, None, "v")
    for options in (["--id", found[0]], ["--since", found[1]], ["--until", "2999-01-01"]):
        assert topic("find", "../t", *options, "--format", "jsonl").rows == [found]
    assert rsqldb("verify", *DATA).out == "no faults found\n"
    assert topic("drop", "../t").status == 0
    assert "no topic" in rsqldb("consume", "../t", *DATA).err


def test_verify_reports_damage(rsqldb):
    rsqldb.produce("t", {"v": "precious"})
    rsqldb.produce("t", {"v": "later"})
    [segment] = [file for file in rsqldb.folder.glob("d/**/*") if file.is_file() and b"precious" in file.read_bytes()]
    segment.write_bytes(segment.read_bytes().replace(b"precious", b"prec1ous"))
    outcome = rsqldb("verify", *DATA)
    assert outcome.status == 1
    assert segment.name in outcome.out + outcome.err


def test_tags_and_scan_options(rsqldb):
    for value in range(4):
        rsqldb("produce", "t", *DATA, "--tag", "ab"[value % 2], stdin=json.dumps({"v": value}))
    rsqldb.kept("CREATE TABLE t (v INT); CREATE TABLE b (v INT) WITH (topic = t, tag = b); INSERT INTO b VALUES (4)")

    def values(hint):
        return [value for (value,) in rsqldb.kept(f"SELECT v FROM t /*+ OPTIONS({hint}) */").rows]

    assert rsqldb.kept("SELECT v FROM b").rows == [(1,), (3,), (4,)]
    assert values("'scan.startup.mode' = 'latest-offset'") == []
    assert values("'scan.startup.mode' = 'offset', 'scan.startup.offset' = '3'") == [3, 4]
    assert values("'scan.startup.mode' = 'timestamp', 'scan.startup.timestamp' = '2999-01-01'") == []
    bounded = "'scan.bounded.mode' = 'specific-offsets', 'scan.bounded.specific-offsets' = 'partition:0,offset:2'"
    assert values(bounded) == [0, 1]
