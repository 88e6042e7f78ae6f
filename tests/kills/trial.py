"""Real `rsqldb run` processes under `kill -9`, against an undisturbed run of the same script and input."""

import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from rsqldb_engine.runtime.log.step_log import log_topic, read_log
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from rsqldb_storage.store import Store
from tests.simulation.verdict import check_same_table, final_table, messages

COMMAND = [str(Path(sys.executable).with_name("rsqldb")), "run"]
EVENT = "(id BIGINT, k STRING, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '2' SECOND)"
TABLES = f"""
SET 'watermark.idle-timeout' = '0 s';
CREATE TABLE a {EVENT};
CREATE TABLE b {EVENT};
CREATE TABLE joined (id BIGINT, other BIGINT) WITH ('format' = 'debezium-json');
CREATE TABLE sessions (k STRING, began TIMESTAMP(3), n BIGINT);
CREATE TABLE best (k STRING, id BIGINT, place BIGINT) WITH ('format' = 'debezium-json');
CREATE TABLE totals (k STRING, total BIGINT, kinds BIGINT, PRIMARY KEY (k) NOT ENFORCED);
CREATE TABLE shares (id BIGINT, share INT) WITH ('connector' = 'filesystem', 'path' = '${{OUT}}');
"""
JOBS = """
INSERT INTO joined SELECT a.id, b.id FROM a LEFT JOIN b ON a.k = b.k AND a.v = b.v;
INSERT INTO sessions SELECT k, window_start, COUNT(*)
    FROM TABLE(SESSION(TABLE a PARTITION BY k, DESCRIPTOR(ts), INTERVAL '20' SECOND))
    GROUP BY k, window_start, window_end;
INSERT INTO best SELECT k, id, place
    FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY v DESC, id) AS place FROM a) WHERE place <= 3;
INSERT INTO totals SELECT k, SUM(v), COUNT(DISTINCT v) FROM a GROUP BY k;
INSERT INTO shares SELECT id, 1000 / v FROM a;
"""
TOPICS = ("joined", "sessions", "best", "totals", "sys.rejects")
ROWS_PER_KILL = 900


class Trial:
    """Five jobs in one process. Each kill comes while they are at work on input that has just been added."""

    def __init__(self, folder, seed):
        self._folder = folder
        self._rng = random.Random(seed)
        self._produced = 0
        self._script = folder / "jobs.sql"

    def kill_once(self, *, lose_state):
        self._produce()
        # The jobs catch up one after another, so each gets its turn to be the first.
        jobs = JOBS.split(";")[:-1]
        self._script.write_text(TABLES + ";".join(self._rng.sample(jobs, len(jobs))))
        data = self._folder / "killed"
        with subprocess.Popen(
            self._command("killed", "--follow", *self._slow_settings()), stderr=subprocess.PIPE
        ) as run:
            try:
                self._wait_for_writes(data / "store", run, self._rng.choice([3, 10, 20, 40]))
                time.sleep(self._rng.random() * 0.05)
            finally:
                run.kill()
        if lose_state:
            shutil.rmtree(data / "state", ignore_errors=True)

    def steps_to_replay(self):
        with Store(self._folder / "killed") as store:
            logs = (topic.name for topic in store.topics(internal=True) if topic.name.startswith(log_topic("")))
            return sum(len(read_log(store, name.removeprefix(log_topic("")))[1]) for name in logs)

    def check(self):
        for name in ("killed", "undisturbed"):
            done = subprocess.run(self._command(name, "--drain"), capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        with Store(self._folder / "killed") as killed, Store(self._folder / "undisturbed") as undisturbed:
            assert killed.verify() == []
            for topic in TOPICS:
                assert final_table(messages(undisturbed, topic))
                check_same_table(topic, messages(killed, topic), messages(undisturbed, topic))
        assert self._lines("undisturbed")
        assert self._lines("killed") == self._lines("undisturbed")

    def _command(self, name, *options):
        places = ["--data", str(self._folder / name), "--var", f"OUT={self._folder / name}-files"]
        return [*COMMAND, str(self._script), *places, *options]

    def _slow_settings(self):
        rows, interval_ms = self._rng.choice([50, 150]), self._rng.choice([1, 50, 1000])
        return ["--set", f"batch.max-rows={rows}", "--set", f"checkpoint.interval={interval_ms} ms"]

    def _lines(self, name):
        files = (self._folder / f"{name}-files").glob("[!._]*")
        return Counter(line for file in files for line in file.read_text().splitlines())

    def _produce(self):
        writes = [(topic, shard, self._events()) for topic, shard in (("a", 0), ("a", 1), ("b", 0))]
        self._produced += ROWS_PER_KILL
        for name in ("killed", "undisturbed"):
            with Store(self._folder / name) as store:
                for topic, shards in {"a": 2, "b": 1, "totals": 3}.items():
                    store.create_topic(topic, TopicConfig(shards=shards), exist_ok=True)
                for topic, shard, lines in writes:
                    store.write(topic, Messages.of(lines), shard=shard)

    def _events(self):
        rng, lines = self._rng, []
        for moment in range(self._produced, self._produced + ROWS_PER_KILL, 3):
            time_ms = 100 * moment - rng.choice([0] * 20 + [1000, 5000])
            event = {"id": rng.getrandbits(60), "k": f"k{rng.randrange(100)}", "v": rng.randrange(200), "ts": time_ms}
            lines.append("broken" if rng.random() < 0.005 else json.dumps(event))
        return lines

    def _wait_for_writes(self, store_folder, run, count):
        """Starting takes longer than the work, so a kill at a random time would mostly hit an import."""
        deadline, last = time.monotonic() + 60, _last_change(store_folder)
        while count and time.monotonic() < deadline:
            assert run.poll() is None, run.stderr.read().decode()
            time.sleep(0.01)
            if (now := _last_change(store_folder)) != last:
                count, last, deadline = count - 1, now, time.monotonic() + 1


def _last_change(folder):
    try:
        return max(file.stat().st_mtime_ns for file in folder.rglob("*"))
    except FileNotFoundError:
        return None


def run_trial(folder, seed, kills):
    """Gives how many of the kills left steps to replay."""
    trial, cut_short = Trial(folder, seed), 0
    for kill in range(kills):
        trial.kill_once(lose_state=kill % 3 == 1)
        cut_short += bool(trial.steps_to_replay())
    trial.check()
    return cut_short
