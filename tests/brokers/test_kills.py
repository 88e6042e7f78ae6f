"""Exact results through `kill -9` of our process and of the broker, and through the loss of the data folder.

BROKER_KILLS=10 kills the ticket job more often.
"""

import os
import secrets
import shutil
from collections import Counter
from itertools import pairwise

import pytest

from tests.cli.command import SAMPLES
from tests.server.serving import until

KILLS = int(os.environ.get("BROKER_KILLS", "1"))
SMALL_STEPS = ("--set", "batch.max-rows=100", "--set", "checkpoint.interval=300 ms")
TIMEOUT_S = 180  # For a process to start, or to get over a broker that just has, on a busy machine.

pytestmark = pytest.mark.timeout(600)


class Sink:
    """Each run gets new input, and is awaited by rows that only this input can give.

    So it does not matter how far the run before it got, nor when that one's last write lands.
    """

    def __init__(self, store, topic):
        self._store, self._topic = store, topic
        self._reached, self._rows = {}, 0

    def await_more_than(self, rows, process):
        until(lambda: self._count(process) > rows, TIMEOUT_S)

    def _count(self, process):
        assert process.poll() is None, process.stderr.read()
        for shard, (first, end) in enumerate(self._store.shard_bounds(self._topic)):
            while (offset := max(first, self._reached.get(shard, 0))) < end:
                messages, self._reached[shard] = self._store.read(self._topic, shard, offset, end_offset=end)
                self._rows += len(messages)
        return self._rows


def kill(process):
    process.kill()
    process.wait()


def test_the_ticket_job_stays_exact(end, command, spawn):
    purchases, users, sink = "ticket_purchase_topic", "user_info_topic", "purchase_detail_sink"
    for topic, shards in ((purchases, 2), (users, 1), (sink, 2)):
        end.create(topic, shards)
    end.send_rows(users, [{"user_id": f"u{n}", "user_name": f"Name {n}"} for n in range(50)])
    bought = [{"ticket_id": f"t{n}", "user_id": f"u{n % 50}", "event_time": n} for n in range(6000)]
    (config := command.folder / "broker.toml").write_text(end.config(timeout="10 s"))  # It is waited out once.
    run = ("run", SAMPLES / "tickets/tickets.sql", "--data", "d", "--config", "broker.toml")

    with end.store() as store:
        written, cuts = Sink(store, sink), [5000 * number // (KILLS + 1) for number in range(KILLS + 2)]
        for start, stop in pairwise(cuts):
            end.send_rows(purchases, bought[start:stop], shards=2)
            written.await_more_than(start, process := spawn(*run, *SMALL_STEPS, "--follow"))
            if stop < 5000:
                kill(process)
    end.broker.kill()
    try:
        until(lambda: "waits for its broker" in command.kept(f"EXPLAIN JOB '{sink}'").out, TIMEOUT_S)
    finally:
        end.broker.start()
    end.send_rows(purchases, bought[5000:], shards=2)
    until(lambda: command.kept("SELECT status FROM sys.jobs").rows == [("running",)], TIMEOUT_S)
    process.terminate()
    assert process.wait(TIMEOUT_S) == 0, process.stderr.read()
    config.write_text(config.read_text().replace('"10 s"', '"60 s"'))
    last = command(*run)
    assert last.status == 0, last.err

    assert sorted(end.rows(sink)) == sorted((f"t{n}", f"Name {n % 50}", n) for n in range(6000))
    assert end.lag(sink, purchases) == 0


def counts(events):
    return Counter((event["k"], event["ts"] // 60_000 % 60) for event in events)


@pytest.mark.parametrize("way", ["connector", "database"])
def test_a_windowed_job_goes_on_from_an_empty_folder_and_fences_its_earlier_copy(end, command, spawn, way):
    if not end.target.kind.keeps_jobs:
        pytest.skip("this broker keeps no job's state")
    source, sink, namespace = end.topic(2), end.topic(2), secrets.token_hex(4)
    (command.folder / "broker.toml").write_text(end.config() if way == "database" else "")

    def options(topic):
        return f"'topic' = '{topic}'" if way == "database" else end.table_options(topic, namespace=namespace)

    script = f"""
        SET 'watermark.idle-timeout' = '0 s';
        CREATE TABLE events (k INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ({options(source)});
        CREATE TABLE counts (k INT, at BIGINT, n BIGINT) WITH ({options(sink)});
        INSERT INTO counts SELECT k, MINUTE(window_start), COUNT(*)
        FROM TABLE(TUMBLE(TABLE events, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY k, window_start, window_end;
    """
    (command.folder / "job.sql").write_text(script)
    events = [{"k": n % 7, "ts": 1_800_000_000_000 + n * 700} for n in range(4000)]
    end.send_rows(source, events[:2000], shards=2)
    run, following = ("run", "job.sql", "--config", "broker.toml"), (*SMALL_STEPS, "--follow")

    with end.store() as store:
        written = Sink(store, sink)
        written.await_more_than(len(counts(events[:600])), process := spawn(*run, "--data", "d", *following))
        kill(process)
        shutil.rmtree(command.folder / "d")
        end.send_rows(source, events[2000:3000], shards=2)
        written.await_more_than(len(counts(events[:2000])), first := spawn(*run, "--data", "d", *following))
    second = command(*run, "--data", "other")
    assert second.status == 0, second.err
    end.send_rows(source, events[3000:], shards=2)
    assert first.wait(TIMEOUT_S) == 1
    assert "job counts failed" in first.stderr.read()

    (command.folder / "job.sql").write_text(script.replace("COUNT(*)", "SUM(k)"))
    assert "other SQL" in command(*run, "--data", "changed").err
    (command.folder / "job.sql").write_text(script)
    last = command(*run, "--data", "last", "--drain")
    assert last.status == 0, last.err
    assert sorted(end.rows(sink)) == sorted((*window, count) for window, count in counts(events).items())
