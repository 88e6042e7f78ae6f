"""The routes for topics and consumer groups."""

from fastapi import APIRouter

from rsqldb.catalog import system, view_topics
from rsqldb.catalog.topics import check_name, statement_with_options
from rsqldb.common import option_types
from rsqldb_server.errors import HttpError
from rsqldb_server.http import models
from rsqldb_server.http.routes.inputs import TheService
from rsqldb_server.service import Service

router = APIRouter(tags=["topics"])


@router.get("/topics")
def list_topics(service: TheService) -> list[models.Topic]:
    names, rows = system.columns_of(system.TOPICS), system.topic_rows(service.database.store)
    return [models.Topic.model_validate(dict(zip(names, row, strict=True))) for row in rows]


@router.get("/topics/{topic:name}")
def describe_topic(service: TheService, topic: str) -> models.TopicDetail:
    check_name(topic)
    store = service.database.store
    offsets = [
        models.TopicShard(shard=shard, bytes=store.size_bytes(topic, shard), **store.bounds(topic, shard)._asdict())
        for shard in range(store.topic(topic).config.shards)
    ]
    config = store.topic(topic).config
    return models.TopicDetail(
        topic=topic,
        messages=sum(each.next_offset - each.first_offset for each in offsets),
        bytes=sum(each.bytes for each in offsets),
        offsets=offsets,
        **{key: getattr(config, key) for key in models.Topic.model_fields if hasattr(config, key)},
    )


@router.put("/topics/{topic:name}")
def create_topic(service: TheService, topic: str, body: models.TopicOptions | None = None) -> models.TopicDetail:
    """No error if it exists with these options."""
    sql, variables = statement_with_options("CREATE", topic, body.options if body else {})
    service.execute(sql, **variables)
    return describe_topic(service, topic)


@router.patch("/topics/{topic:name}")
def alter_topic(service: TheService, topic: str, body: models.TopicOptions) -> models.TopicDetail:
    service.database.store.topic(topic)
    if body.options:
        sql, variables = statement_with_options("ALTER", topic, body.options)
        service.execute(sql, **variables)
    return describe_topic(service, topic)


@router.delete("/topics/{topic:name}", status_code=204)
def drop_topic(service: TheService, topic: str) -> None:
    """Delete a topic and its messages."""
    service.database.store.topic(topic)
    service.execute("DROP TOPIC '${topic}'", topic=topic)


@router.get("/groups")
def list_groups(service: TheService) -> list[models.Group]:
    """The offsets and lag of consumer groups and jobs."""
    return [models.Group(**row._asdict()) for row in service.database.store.groups.describe()]


@router.put("/topics/{topic:name}/groups/{group:name}")
def move_group(service: TheService, topic: str, group: str, place: models.GroupPlace) -> list[models.Group]:
    """Move a consumer group to an offset or a time, creating it if need be."""
    check_group(service, topic, group)
    time_ms = None if place.time is None else option_types.read("time", place.time, option_types.instant_us) // 1000
    moved = service.database.store.groups.reset(group, topic, offset=place.offset, time_ms=time_ms, shard=place.shard)
    return [row for row in list_groups(service) if (row.group, row.topic) == (group, topic) and row.shard in moved]


@router.delete("/topics/{topic:name}/groups/{group:name}", status_code=204)
def delete_group(service: TheService, topic: str, group: str) -> None:
    check_group(service, topic, group)
    service.database.store.groups.delete(group, topic)


def check_group(service: Service, topic: str, group: str) -> None:
    if not topic.startswith(view_topics.PREFIX):
        check_name(topic)
    option_types.read("a group's name", group, option_types.name)
    if group in service.database.jobs.records:
        raise HttpError(400, f"{group} is a job, whose offsets belong to its state; use `rsqldb jobs rewind`")
