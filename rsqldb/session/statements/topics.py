"""CREATE, ALTER, DROP and DESCRIBE TOPIC."""

from dataclasses import replace
from functools import partial

from rsqldb.catalog import topics
from rsqldb.common.errors import SqlError, near_miss
from rsqldb.common.types import BIGINT, INT
from rsqldb.results.stream import ResultStream
from rsqldb.session.changes.dropping import refuse_if_needed
from rsqldb.session.cleanup import drop_topic
from rsqldb.session.database import Database
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.statements import rejects
from rsqldb.sql.parser import statements as s
from rsqldb_storage.errors import SettingError
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.settings import TopicConfig


def prepare(prepared: PreparedScript, command: s.TopicCommand) -> None:
    name, place = command.name.text, command.name.start
    if isinstance(command, s.AlterTopic) and name == prepared.database.rejects.topic:
        rejects.set_retention(prepared, command)
        return
    topics.check_name(name, place)
    prepared.lock("topic", name)
    try:
        if isinstance(command, s.CreateTopic):
            _create(prepared, command)
        elif name not in prepared.topics:
            if not (isinstance(command, s.DropTopic) and command.if_present):
                raise SqlError(f"there is no topic {name}{near_miss(name, prepared.topics)}", place)
        elif isinstance(command, s.AlterTopic):
            _alter(prepared, command)
        elif isinstance(command, s.DropTopic):
            _drop(prepared, command)
        else:
            prepared.wait_after(lambda: prepared.deliver(_shards(prepared.database.store, name)))
    except SettingError as error:
        raise SqlError(str(error), place) from None


def _shards(store: DatabaseStore, name: str) -> ResultStream:
    shards = range(store.topic(name).config.shards)
    columns = {"shard": INT, "first_offset": BIGINT, "next_offset": BIGINT, "bytes": BIGINT}
    return ResultStream.of(
        columns, [(shard, *store.bounds(name, shard), store.size_bytes(name, shard)) for shard in shards]
    )


def _create(prepared: PreparedScript, command: s.CreateTopic) -> None:
    name, given = command.name.text, topics.read_options(command.options, altering=False)
    config = prepared.database.store.check_config(TopicConfig(**given))
    if old := prepared.topics.get(name):
        repeated = replace(old, **given) == old or name in prepared.altered_topics
        if not (repeated or command.if_absent):
            raise SqlError(f"the topic {name} exists with other options; use ALTER TOPIC", command.name.start)
        return
    prepared.topics[name] = config
    prepared.defer(partial(prepared.database.store.create_topic, name, config, exist_ok=True))
    if unlimited := {field: None for field, value in given.items() if value is None}:
        prepared.defer(partial(topics.lift_broker_limits, prepared.database.store, name, unlimited))


def _alter(prepared: PreparedScript, command: s.AlterTopic) -> None:
    name, given = command.name.text, topics.read_options(command.options, altering=True)
    strategy, old = given.pop("strategy", None), prepared.topics[name]
    new = prepared.database.store.check_config(replace(old, **given))
    if new.shards < old.shards:
        raise SettingError(f"the topic {name} has {old.shards} shards, and their number can only grow")
    if new.storage_type != old.storage_type and not strategy:
        raise SettingError("a change of 'storage_type' needs 'strategy': 'migrate' the messages, or 'drop' them")
    if strategy and "storage_type" not in given:
        raise SettingError("'strategy' goes with a change of 'storage_type'")
    prepared.topics[name] = new
    if new != old:
        prepared.defer(partial(prepared.database.store.alter_topic, name, strategy=strategy, **given))


def _drop(prepared: PreparedScript, command: s.DropTopic) -> None:
    name = command.name.text
    refuse_if_needed(prepared, f"the topic {name}", lambda job: name in job.topics, command.name.start)
    del prepared.topics[name]
    for job in prepared.jobs.values():
        if name in job.topics:
            prepared.lock("job", job.name)
    prepared.jobs = {key: job for key, job in prepared.jobs.items() if name not in job.topics}
    prepared.defer(partial(_drop_with_its_jobs, prepared.database, name))


def _drop_with_its_jobs(database: Database, name: str) -> None:
    """The finished jobs that used it are forgotten, so that their script can fill it again."""
    for job in database.jobs.records.values():
        if name in job.topics:
            database.jobs.remove(job.name)
    database.queries.evict(name, f"the topic {name} was dropped")
    drop_topic(database.store, name)
