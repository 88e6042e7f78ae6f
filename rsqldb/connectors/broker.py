"""The `kafka`, `upsert-kafka`, `rocketmq` and `pulsar` connectors: a table over a topic of an outside broker."""

from collections.abc import Mapping

from rsqldb.common import option_types as q
from rsqldb.common.errors import SqlError
from rsqldb.connectors.common.brokers import OFFSET_RESET, connection_options, kind_of
from rsqldb.connectors.common.format_options import key_columns, key_format, key_options, leaves_out_key
from rsqldb.connectors.common.schema_registry import check_registries
from rsqldb.connectors.spi import ConnectorContext, OptionLocations, OptionParser, Table
from rsqldb.connectors.topic import ONE_TOPIC, TopicConnector
from rsqldb_engine.formats import confluent, registry
from rsqldb_storage.brokers import address, names
from rsqldb_storage.errors import SettingError
from rsqldb_storage.protocol import JobStore

_ALWAYS_EXACT = q.one_of("exactly-once", "at-least-once", "none")
_OPTIONS: dict[str, OptionParser] = {
    "key.format": q.one_of("json", "raw", "avro-confluent"),
    **{f"key.{name}": str for name in (*confluent.option_names("avro-confluent"), "avro-confluent.schema")},
    "key.fields": str,
    "key.fields-prefix": str,
    "value.fields-include": q.one_of("all", "except_key"),
    OFFSET_RESET: q.one_of("earliest", "latest"),
    # Flink's scripts carry these. They change nothing.
    "sink.delivery-guarantee": _ALWAYS_EXACT,
    "sink.semantic": _ALWAYS_EXACT,
    "sink.transactional-id-prefix": str,
    "sink.partitioner": q.one_of("default", "fixed", "round-robin"),
    "sink.transaction-naming-strategy": str,
    "sink.parallelism": q.whole_number,
    "scan.parallelism": q.whole_number,
    "sink.buffer-flush.max-rows": q.whole_number,
    "sink.buffer-flush.interval": str,
    "scan.topic-partition-discovery.interval": str,
    "key.json.ignore-parse-errors": q.boolean,
    "key.json.fail-on-missing-field": q.one_of("false"),
    "key.json.timestamp-format.standard": str,
}


class BrokerConnector(TopicConnector):
    def options(self, table: Table) -> Mapping[str, OptionParser]:
        kind = kind_of(table)
        own = (option for option in kind.options if not option.endswith("."))
        connection = (*address.COMMON_OPTIONS, kind.address_option, *own, *connection_options(table))
        return {**dict.fromkeys(connection, str), **super().options(table), **_OPTIONS}

    def check_options(self, table: Table, locations: OptionLocations) -> None:
        super().check_options(table, locations)
        kind, place = kind_of(table), locations.table
        if ";" in table.options.get("topic", ""):
            raise SqlError(ONE_TOPIC, place)
        if names.OWN_PREFIX in table.options.get("group", ""):
            raise SqlError(f"groups with {names.OWN_PREFIX} in their names belong to the database", place)
        try:
            names.check_topic_name(kind, self.broker_topic(table))
            address.timeout_s(table.options.get("timeout", address.DEFAULT_TIMEOUT))
            if "${" not in (namespace := table.options.get("namespace", names.DEFAULT_NAMESPACE)):
                names.check_namespace(namespace)
        except SettingError as error:
            raise SqlError(str(error), place) from None
        if not kind.has_tags and ("tag" in table.options or any(column.metadata == "tag" for column in table.columns)):
            raise SqlError(f"messages on {kind.title} have no tags", place)
        if reason := self._key_error(table):
            raise SqlError(reason, place)

    def topic(self, table: Table) -> None:
        return None

    def topic_filter(self, table: Table) -> None:
        return None

    def broker_topic(self, table: Table) -> str:
        return table.options.get("topic", table.name)

    def message_key(self, table: Table) -> tuple[str, ...]:
        return key_columns(table)

    def identity_options(self, table: Table) -> Mapping[str, str]:
        login = connection_options(table).keys() - {kind_of(table).address_option}
        return {key: text for key, text in super().identity_options(table).items() if key not in login}

    def check_access(self, table: Table, context: ConnectorContext) -> None:
        assert context.brokers is not None
        check_registries(table, context.require_allowed)
        context.brokers.target_of(table, context.files)

    def store(self, table: Table, context: ConnectorContext) -> JobStore:
        assert context.brokers is not None
        return context.brokers.store_of(table, context.files)

    def _key_error(self, table: Table) -> str | None:
        return _key_options_error(table)


class UpsertKafkaConnector(BrokerConnector):
    def _key_error(self, table: Table) -> str | None:
        return super()._key_error(table) if table.primary_key else "the connector 'upsert-kafka' needs a PRIMARY KEY"


def _key_options_error(table: Table) -> str | None:
    key, physical = key_columns(table), [column.name for column in table.columns if column.type and not column.metadata]
    if not key:
        needs_key = "key.format" in table.options or leaves_out_key(table)
        return (
            "say which columns make up the key: give 'key.format', with 'key.fields' or a PRIMARY KEY"
            if needs_key
            else None
        )
    if unknown := [name for name in key if name not in physical]:
        return f"'key.fields' names '{unknown[0]}', which is not a physical column of {table.name}"
    if table.primary_key and set(key) != set(table.primary_key):
        return "the primary key is the message's key, so 'key.fields' cannot name other columns"
    if any(column.metadata == "key" and not column.virtual for column in table.columns):
        return "the key is written from its fields, so a column of the metadata 'key' must be VIRTUAL"
    if len(key) > 1 and key_format(table) == "raw":
        return "'key.format' = 'raw' is for a key of one column; use 'json'"
    if key_format(table) == "avro-confluent" and not confluent.registry_urls(key_options(table), "avro-confluent"):
        return "'key.format' = 'avro-confluent' needs 'key.avro-confluent.url', the address of the schema registry"
    if leaves_out_key(table) and (registry.is_changelog(table.options) or len(key) == len(physical)):
        return "'value.fields-include' = 'EXCEPT_KEY' needs a column besides the key, and a format that is no changelog"
    prefix = table.options.get("key.fields-prefix", "")
    if prefix and not (leaves_out_key(table) and all(name.startswith(prefix) and name != prefix for name in key)):
        return f"'key.fields-prefix' needs 'value.fields-include' = 'EXCEPT_KEY', and key columns that start {prefix}"
    return None
