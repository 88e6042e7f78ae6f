"""How long one message takes through one materialized view, and through three that are stacked.

usage: stacked_views.py [MESSAGES]
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

import rsqldb

TABLE = "CREATE TABLE v0 (n BIGINT, ts BIGINT, WATERMARK FOR ts AS ts)"


def main(messages: int = 300) -> None:
    latencies: dict[int, list[float]] = {1: [], 3: []}
    with ExitStack() as opened:
        pipelines = {}
        for depth in latencies:
            db = opened.enter_context(rsqldb.connect(opened.enter_context(tempfile.TemporaryDirectory())))
            views = (f"CREATE MATERIALIZED VIEW v{at + 1} AS SELECT n + 1 AS n, ts FROM v{at}" for at in range(depth))
            db.execute(";".join([TABLE, *views]))
            pipelines[depth] = db, iter(opened.enter_context(db.subscribe(f"SELECT n FROM v{depth}")))
        for number in range(messages):
            for depth, (db, changes) in pipelines.items():
                began_s = time.perf_counter()
                db.produce("v0", [{"n": number, "ts": number * 1000}])
                next(changes)
                latencies[depth].append(time.perf_counter() - began_s)
                time.sleep(0.005)  # So that each message finds the jobs at rest.
    one_s, three_s = (statistics.median(each) for each in latencies.values())
    print(f"median: one view {one_s * 1000:.2f} ms, three views {three_s * 1000:.2f} ms, ratio {three_s / one_s:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
