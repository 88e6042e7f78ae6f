"""Exact results through `kill -9` of our process and of the broker, and through the loss of the data folder.

BROKER_KILLS=10 kills the ticket job more often.
"""

import os
import secrets
import shutil
from collections import Counter

import pytest

from tests.cli.command import SAMPLES
from tests.server.serving import until

KILLS = int(os.environ.get("BROKER_KILLS", "1"))
SMALL_STEPS = ("--set", "batch.max-rows=100", "--set", "checkpoint.interval=300 ms")


def await_more(store, topic, process):
    """Until the job has written to the topic once more."""

    def ends():
        assert process.poll() is None, process.stderr.read()
        return store.has_topic(topic) and [first < end and end for first, end in store.shard_bounds(topic)]

    before = ends()
    until(lambda: (now := ends()) and any(now) and now != before)


def kill(process):
    process.kill()
    process.wait()


def test_the_ticket_job_stays_exact(end, command, spawn):
    purchases, users, sink = "ticket_purchase_topic", "user_info_topic", "purchase_detail_sink"
    for topic, shards in ((purchases, 2), (users, 1), (sink, 2)):
        end.create(topic, shards)
    end.send_rows(users, [{"user_id": f"u{n}", "user_name": f"Name {n}"} for n in range(50)])
    bought = [{"ticket_id": f"t{n}", "user_id": f"u{n % 50}", "event_time": n} for n in range(6000)]
    end.send_rows(purchases, bought[:5000], shards=2)
    (command.folder / "broker.toml").write_text(end.config(timeout="3 s"))
    run = ("run", SAMPLES / "tickets/tickets.sql", "--data", "d", "--config", "broker.toml")

    with end.store() as store:
        for _ in range(KILLS):
            await_more(store, sink, process := spawn(*run, *SMALL_STEPS))
            kill(process)
        await_more(store, sink, process := spawn(*run, *SMALL_STEPS, "--follow"))
    end.broker.kill()
    try:
        until(lambda: "waits for its broker" in command.kept(f"EXPLAIN JOB '{sink}'").out)
    finally:
        end.broker.start()
    end.send_rows(purchases, bought[5000:], shards=2)
    until(lambda: command.kept("SELECT status FROM sys.jobs").rows == [("running",)])
    process.terminate()
    assert process.wait(60) == 0, process.stderr.read()
    assert command(*run).status == 0

    assert sorted(end.rows(sink)) == sorted((f"t{n}", f"Name {n % 50}", n) for n in range(6000))
    assert end.lag(sink, purchases) == 0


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
    end.send_rows(source, events[:3000], shards=2)
    run = ("run", "job.sql", "--config", "broker.toml")

    with end.store() as store:
        await_more(store, sink, process := spawn(*run, "--data", "d", *SMALL_STEPS, "--follow"))
        await_more(store, sink, process)
        kill(process)
        shutil.rmtree(command.folder / "d")
        await_more(store, sink, first := spawn(*run, "--data", "d", *SMALL_STEPS, "--follow"))
    second = command(*run, "--data", "other")
    assert second.status == 0, second.err
    end.send_rows(source, events[3000:], shards=2)
    assert first.wait(60) == 1
    assert "job counts failed" in first.stderr.read()

    (command.folder / "job.sql").write_text(script.replace("COUNT(*)", "SUM(k)"))
    assert "other SQL" in command(*run, "--data", "changed").err
    (command.folder / "job.sql").write_text(script)
    last = command(*run, "--data", "last", "--drain")
    assert last.status == 0, last.err
    counts = Counter((event["k"], event["ts"] // 60_000 % 60) for event in events)
    assert sorted(end.rows(sink)) == sorted((*window, count) for window, count in counts.items())
