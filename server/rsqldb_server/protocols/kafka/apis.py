"""The table of supported Kafka requests, and the error reply for any request."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from rsqldb_server.protocols.kafka.call import KafkaCall
from rsqldb_server.protocols.kafka.codec.frames import Fields, KafkaRequest, Reply, Schema, key_of, schema
from rsqldb_server.protocols.kafka.handlers import configs, fetching, membership, offsets, producing, topics


class Api(NamedTuple):
    """One kind of request: its supported versions and its handler."""

    first_version: int
    last_version: int
    answer: Callable[[KafkaCall], Reply | Awaitable[Reply]] | None = None
    """The handler. A coroutine runs on the event loop, and a function on a thread.

    With None, the connection answers.
    """


# Most end where the protocol starts to name topics by ID, or adds something that is not here.
APIS = {
    "Produce": Api(0, 11),  # librdkafka compresses only if this starts at 0, so Kafka 4 says so too.
    "Fetch": Api(4, 12, fetching.fetch),
    "ListOffsets": Api(1, 6, fetching.list_offsets),
    "Metadata": Api(0, 12, topics.metadata),
    "OffsetCommit": Api(2, 8, offsets.commit),
    "OffsetFetch": Api(1, 8, offsets.fetch),
    "FindCoordinator": Api(0, 4, membership.find_coordinator),
    "JoinGroup": Api(0, 8, membership.join_group),
    "Heartbeat": Api(0, 4, membership.heartbeat),
    "LeaveGroup": Api(0, 5, membership.leave_group),
    "SyncGroup": Api(0, 5, membership.sync_group),
    "DescribeGroups": Api(0, 6, membership.describe_groups),
    "ListGroups": Api(0, 5, membership.list_groups),
    "SaslHandshake": Api(0, 1),
    "ApiVersions": Api(0, 4),
    "CreateTopics": Api(2, 7, topics.create_topics),
    "DeleteTopics": Api(1, 6, topics.delete_topics),
    "DeleteRecords": Api(0, 2, topics.delete_records),
    "InitProducerId": Api(0, 4, producing.init_producer_id),
    "DescribeConfigs": Api(1, 4, configs.describe_configs),
    "AlterConfigs": Api(0, 2, configs.alter_configs),
    "SaslAuthenticate": Api(0, 2),
    "CreatePartitions": Api(0, 3, topics.create_partitions),
    "DeleteGroups": Api(0, 2, offsets.delete_groups),
    "IncrementalAlterConfigs": Api(0, 1, configs.alter_configs_incrementally),
    "OffsetDelete": Api(0, 0, offsets.delete),
}


def is_supported(request: KafkaRequest) -> bool:
    api = APIS.get(request.api)
    return api is not None and api.first_version <= request.version <= api.last_version


def versions() -> Reply:
    keys = [{"api_key": key_of(name), "min_version": api[0], "max_version": api[1]} for name, api in APIS.items()]
    return {"api_keys": keys}


def refusal(request: KafkaRequest, fault: Reply) -> Reply:
    return _refusal(schema(request.api + "Response", request.version), request.body, fault)


def _refusal(layout: Schema, asked: Fields, fault: Reply) -> Reply:
    """A reply with no code of its own has one for each entry of the request's list, such as its topics."""
    codes = {field.name: fault["error_code"] for field, _ in layout.fields if field.name.endswith("error_code")}
    nested = next(((field.name, inner) for field, inner in layout.fields if inner and field.is_array()), None)
    if codes or nested is None:
        return fault | codes
    name, inner = nested
    entries = next((value for value in vars(asked).values() if value and isinstance(value, list)), [])
    return {name: [{**_identity(inner, entry), **_refusal(inner, entry, fault)} for entry in entries]}


def _identity(layout: Schema, entry: Any) -> Reply:
    """What a reply's entry repeats of the request's: the fields of the same name, and its first by type."""
    given = vars(entry) if hasattr(entry, "__dict__") else {"": entry}
    alike = {name: value for name, value in given.items() if not isinstance(value, list | None)}
    first = next((field for field, _ in layout.fields if not field.name.startswith("error_")), None)
    if first is None:
        return {}
    kind = type(layout.defaults[first.name])
    return {first.name: next((value for value in alike.values() if type(value) is kind), first.default), **alike}
