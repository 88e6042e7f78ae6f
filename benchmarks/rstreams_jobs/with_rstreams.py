"""usage: with_rstreams.py words|readings expressions|functions. It keeps checkpoints, which the others are spared."""

import sys
from datetime import datetime

import polars as pl

from rsqldb_engine import Pipeline, per_record

workload, way = sys.argv[1:]
pipeline = Pipeline(workload, "data")


def split(record) -> list[str]:
    return record["text"].split(" ")


def add(so_far, record):
    value = record["value"]
    return {"count": so_far["count"] + 1, "total": so_far["total"] + value, "high": max(so_far["high"], value)}


if workload == "words":
    sentences = pipeline.from_file("../words.jsonl", {"text": str, "ts": datetime}, time="ts")
    words = sentences.flat_map(key=pl.col("text").str.split(" ") if way == "expressions" else split)
    results = words.key_by("key").tumble("1 min").count()
else:
    readings = pipeline.from_file("../readings.jsonl", {"key": str, "value": int, "ts": datetime}, time="ts")
    if way == "expressions":
        value = pl.col("value")
        windows = readings.filter(value >= 0).key_by("key").tumble("1 min")
        results = windows.aggregate(count=pl.len(), total=value.sum(), high=value.max())
    else:
        windows = readings.filter(lambda record: record["value"] >= 0).key_by("key").tumble("1 min")
        initial = {"count": 0, "total": 0, "high": 0}
        results = windows.aggregate(initial, per_record(add, dict.fromkeys(initial, int)))
results = results.map(minute=pl.col("window_start").dt.epoch("s") // 60)
results.select(*(name for name in results.schema if not name.startswith("window"))).to_file("out.jsonl")
pipeline.run()
