"""The dataflow for the workload that the variable WORKLOAD names."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import bytewax.operators as op
import orjson
from bytewax.connectors.files import FileSink, FileSource
from bytewax.dataflow import Dataflow
from bytewax.operators.windowing import EventClock, TumblingWindower, fold_window

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
workload = os.environ["WORKLOAD"]


def words_of(line):
    record = orjson.loads(line)
    item = datetime.fromtimestamp(record["ts"] / 1000, UTC), None
    return [(word, item) for word in record["text"].split(" ")]


def reading_of(line):
    record = orjson.loads(line)
    if record["value"] >= 0:
        return record["key"], (datetime.fromtimestamp(record["ts"] / 1000, UTC), record["value"])
    return None


def add(so_far, item):
    return so_far[0] + 1, so_far[1] + item[1], max(so_far[2], item[1])


def line_of(result):
    key, (minute, answer) = result
    fields = {"count": answer} if workload == "words" else dict(zip(("count", "total", "high"), answer, strict=True))
    return key, orjson.dumps({"key": key, "minute": minute, **fields}).decode()


flow = Dataflow(workload)
lines = op.input("read", flow, FileSource(f"../{workload}.jsonl", batch_size=50_000))
# With the system's clock held still, time goes by the records alone, as in the other engines.
clock = EventClock(lambda item: item[0], timedelta(0), now_getter=lambda: EPOCH, to_system_utc=lambda time: None)
if workload == "words":
    keyed, initial, fold = op.flat_map("split", lines, words_of), int, lambda count, item: count + 1
else:
    keyed, initial, fold = op.filter_map("parse", lines, reading_of), lambda: (0, 0, 0), add
windows = TumblingWindower(timedelta(minutes=1), EPOCH)
results = fold_window(
    "fold", keyed, clock, windows, initial, fold, merger=None, ordered=False
).down  # Only sessions merge.
op.output("write", op.map("encode", results, line_of), FileSink(Path("out.jsonl")))
