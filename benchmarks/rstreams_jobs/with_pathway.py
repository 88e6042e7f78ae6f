"""usage: with_pathway.py words|readings. It groups by the minute in static mode, which spares it a window's work."""

import sys

import pathway as pw

workload = sys.argv[1]
fields = {"text": str} if workload == "words" else {"key": str, "value": int}
rows = pw.io.jsonlines.read(f"../{workload}.jsonl", schema=pw.schema_from_types(ts=int, **fields), mode="static")
this, answers = pw.this, {"count": pw.reducers.count()}
if workload == "words":
    words = pw.apply_with_type(lambda text: text.split(" "), list[str], this.text)  # It has no expression for this.
    rows = rows.select(key=words, minute=this.ts // 60_000).flatten(this.key)
else:
    rows = rows.filter(this.value >= 0).select(this.key, this.value, minute=this.ts // 60_000)
    answers |= {"total": pw.reducers.sum(this.value), "high": pw.reducers.max(this.value)}
pw.io.jsonlines.write(rows.groupby(this.key, this.minute).reduce(this.key, this.minute, **answers), "out.jsonl")
pw.run(monitoring_level=pw.MonitoringLevel.NONE)
