"""The checks for tables that give no rows."""

from collections.abc import Iterator
from contextlib import suppress

from rsqldb.catalog.describing import quoted_text
from rsqldb.common.errors import near_miss
from rsqldb.session.diagnosis import words
from rsqldb.session.diagnosis.evidence import Evidence, SourceEvidence
from rsqldb.session.diagnosis.model import Finding
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb_engine.jobs.handle import counted
from rsqldb_storage.errors import AccessError
from rsqldb_storage.protocol import DatabaseStore

_MAX_TOPICS = 1_000


def nothing_read(evidence: Evidence) -> Iterator[Finding]:
    for each in evidence.inputs:
        if each.stage.counted.rows_in or each.sample.rows is not None or any(each.unread.values()):
            continue
        table = each.scan.table
        connector = descriptor_of(table)
        if topic := connector.topic(table):
            yield from _of_topic(evidence, evidence.database.store, each, topic)
        elif topic := connector.broker_topic(table):
            store = evidence.database.brokers.store_of(table, evidence.record.files)
            with suppress(AccessError):  # The job has failed for that, and says so.
                yield from _of_topic(evidence, store, each, topic)
        elif "path" in table.options and evidence.status != "failed":
            problem = f"There are no rows in {table.options['path']}."
            yield Finding(
                "empty-file",
                each.stage.place,
                problem,
                evidence.start_again(f"Fill the file or correct the 'path' of {table.name}"),
            )


def _of_topic(evidence: Evidence, store: DatabaseStore, read: SourceEvidence, topic: str) -> Iterator[Finding]:
    table, place, messages = read.scan.table, read.stage.place, _messages_in(store, topic)
    start = table_options.value_of(table, "scan.startup.mode")
    if table.view_key is not None:
        advice = f"EXPLAIN JOB {quoted_text(table.name)} says why."
        yield Finding("empty-topic", place, f"The view {table.name} has no rows.", advice)
    elif not messages:
        filled = [other.name for other in store.topics()[:_MAX_TOPICS] if _messages_in(store, other.name)]
        meant = near_miss(topic, filled)
        problem = f"The topic {topic} {'is empty' if store.has_topic(topic) else 'does not exist'}{meant or '.'}"
        advice = evidence.start_again(f"Produce to it. Or set the 'topic' of {table.name}, in which letter case counts")
        others = f" These have messages: {words.listed(filled, 10)}." if filled else ""
        yield Finding("misspelt-topic" if meant else "empty-topic", place, problem, advice + others)
    elif start not in (None, "earliest") and all(at.origin == at.position for at in read.offsets.shards.values()):
        problem = (
            f"{table.name} is read from '{start}', so the job began after the {counted(messages, 'message')} "
            f"in the topic {topic}, and none has come since."
        )
        advice = evidence.start_again(
            "Produce new messages. To read the old ones, set 'scan.startup.mode' = 'earliest'"
        )
        yield Finding("starts-at-latest", place, problem, advice)
    elif "tag" in table.options:
        problem = f"No message that the job has met in {topic} has the tag {quoted_text(table.options['tag'])}."
        yield Finding(
            "no-such-tag", place, problem, evidence.start_again("Produce with that tag. Or correct the option")
        )


def _messages_in(store: DatabaseStore, topic: str) -> int:
    return sum(store.distance(topic, *bounds) for bounds in store.shard_bounds(topic)) if store.has_topic(topic) else 0


def nothing_new(evidence: Evidence) -> Iterator[Finding]:
    """After 'keep' or 'rebuild' a job writes only for new input, and its counts have begun again."""
    sinks = [stage.counted for stage in evidence.stages if stage.counted.kind == "sink"]
    is_explained = evidence.record.error or any(finding.node is not None for finding in evidence.findings)
    # A view and a keyed sink are brought to the whole new result, even if that takes no write.
    is_whole = evidence.record.view or all(write.is_keyed for write in evidence.plan.writes)
    if is_explained or is_whole or any(sink.rows_out for sink in sinks):
        return
    has_read = any(at.origin != at.position for each in evidence.inputs for at in each.offsets.shards.values())
    is_behind = any(each.offsets.mute or any(each.unread.values()) for each in evidence.inputs)
    is_idle = not any(each.stage.counted.rows_in for each in evidence.inputs)
    if has_read and not is_behind and (is_idle or any(sink.rows_in for sink in sinks)):
        problem = "The job has been changed or rewound, so it writes only for new input, and none has come since."
        advice = f"Produce new messages. To have it write for its earlier input too: {evidence.rewind()}"
        yield Finding("no-new-input", None, problem, advice)
