"""The word count sample, as a real process."""

import json
import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

from rsqldb_engine import Pipeline
from rsqldb_engine.runtime.log.step_log import read_log
from rsqldb_storage.store import Store

SAMPLE = Path(__file__).parents[3] / "samples/word_count"
COMMAND = [sys.executable, str(SAMPLE / "word_count.py")]
# The sample in small steps, each of which says that it has begun, so that a kill finds it at work.
IN_SMALL_STEPS = f"""
import runpy
from functools import partial
import rsqldb_engine
from rsqldb_engine.runtime.dataflow import Dataflow

rsqldb_engine.Pipeline = partial(rsqldb_engine.Pipeline, max_rows=5)
run = Dataflow.run
Dataflow.run = lambda *arguments: print(flush=True) or run(*arguments)
runpy.run_path({COMMAND[1]!r})
"""


def counts_in(folder):
    counts = Pipeline("reader", folder / "data").from_topic(
        "counts", {"word": str, "window_start": datetime, "count": int}
    )
    return sorted(counts.collect().rows())


def counts_of(sentences):
    minutes = [(each["text"].lower(), datetime.fromisoformat(each["ts"]).replace(second=0)) for each in sentences]
    counts = Counter((word, minute) for text, minute in minutes for word in re.findall(r"\w+", text))
    return sorted((*key, count) for key, count in counts.items())


def test_the_sample(tmp_path):
    lines = (SAMPLE / "sentences.jsonl").read_text().splitlines()
    Pipeline("writer", tmp_path / "data").produce("sentences", lines)
    subprocess.run([*COMMAND, "--drain"], cwd=tmp_path, check=True)
    assert counts_in(tmp_path) == counts_of(map(json.loads, lines))


def test_it_stays_exact_through_kills(tmp_path):
    rng, sentences, unsaved = random.Random(1), [], 0
    for kill in range(6):
        times = (
            datetime(2025, 1, 1) + timedelta(seconds=3 * (len(sentences) + n) + rng.randrange(5)) for n in range(1500)
        )
        new = [{"text": " ".join(rng.choices("abcdefgh", k=4)), "ts": str(ts)} for ts in times]
        sentences += new
        Pipeline("writer", tmp_path / "data").produce("sentences", new)
        with subprocess.Popen(
            [sys.executable, "-c", IN_SMALL_STEPS, "--follow"], cwd=tmp_path, stdout=subprocess.PIPE
        ) as job:
            for _ in range(rng.randint(20, 280)):
                assert job.stdout.readline()
            time.sleep(rng.random() / 200)
            job.kill()
        with Store(tmp_path / "data") as store:
            unsaved += len(read_log(store, "pipeline word-count")[1])
        if kill == 3:
            shutil.rmtree(tmp_path / "data/state")
    subprocess.run([*COMMAND, "--drain"], cwd=tmp_path, check=True)
    assert unsaved, "no kill came between a step and its checkpoint"
    assert counts_in(tmp_path) == counts_of(sentences)
