"""The filter and the windowed count in Quix Streams. usage: with_quix.py ADDRESS filter|count OUTPUTS"""

import sys

from quixstreams import Application

address, job, outputs = sys.argv[1:]
app = Application(
    address,
    consumer_group=f"quix-{job}",
    auto_offset_reset="earliest",
    consumer_extra_config={"fetch.queue.backoff.ms": 10},
    loglevel="ERROR",
)
visits = app.dataframe(app.topic("visits", timestamp_extractor=lambda visit, *_: visit["at"]))
if job == "filter":
    visits = visits.filter(lambda visit: visit["page"] == 9)
else:
    counts = visits.tumbling_window(60_000).count().final()
    visits = counts.apply(lambda window, key, *_: {"visitor": key.decode(), "n": window["value"]}, metadata=True)
visits.to_topic(app.topic(f"{job}_quix"))
app.run(count=int(outputs), collect=False)
