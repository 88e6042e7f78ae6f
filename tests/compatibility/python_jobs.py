"""The parts of the kept folders that are written in Python: an aggregate for SQL, and a pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta


@dataclass
class Spread:
    seen: set = field(default_factory=set)

    def add(self, value: int) -> None:
        self.seen.add(value)

    def merge(self, other: "Spread") -> None:
        self.seen |= other.seen

    def result(self) -> int:
        return max(self.seen) - min(self.seen)


def add_id(so_far, event) -> str:
    return f"{so_far}{event['id']}"


def on_event(event, context) -> Iterator[int]:
    context.state = (*(context.state or ()), event["v"])
    context.set_timer(timedelta(seconds=30))
    yield from ()


def on_quiet(name, context):
    yield sum(context.state)
    context.state = None


def pipeline_of(db):
    # Functions count by their bytecode, which differs between versions of Python.
    pipeline = db.pipeline("kept", on_change="keep")
    events = pipeline.from_sql("SELECT id, k, v, ts FROM events WHERE id < 10", time="ts").key_by("k")
    pipeline.create_table("folded", events.aggregate("", add_id))
    pipeline.create_table("folded_minutes", events.tumble("1 min").aggregate("", add_id).select("k", "value"))
    pipeline.create_table("folded_sessions", events.session("25 s").aggregate("", add_id).select("k", "value"))
    pipeline.create_table("bursts", events.process(on_event, on_quiet))
    return pipeline
