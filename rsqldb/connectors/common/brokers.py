"""The outside brokers that a database's tables name, and which of them a server's users may reach."""

import re
import threading
from collections.abc import Mapping
from contextlib import ExitStack

from rsqldb.common.errors import SqlError
from rsqldb.connectors.file_access import FileAccess
from rsqldb.sql.ir.relations import Table
from rsqldb_storage.brokers.address import FROM_ENVIRONMENT, BrokerAddress, is_option, kind_named
from rsqldb_storage.brokers.broker import BrokerKind
from rsqldb_storage.brokers.store import BrokerStore
from rsqldb_storage.settings import StoreConfig

OFFSET_RESET = "properties.auto.offset.reset"

_PASSWORD = re.compile(r"sasl\.(password|jaas)")
_GUARDS_PASSWORD = re.compile(r"security\.protocol|sasl\.mechanism|ssl\.(ca|truststore)")


def kind_of(table: Table) -> BrokerKind:
    """For a table on an outside broker."""
    return kind_named(table.options["connector"].removeprefix("upsert-"))


def connection_options(table: Table) -> dict[str, str]:
    """The options that say how to reach the table's broker."""
    kind = kind_of(table)
    return {key: text for key, text in table.options.items() if key != OFFSET_RESET and is_option(kind, key)}


class Brokers:
    """Tables that reach a broker in the same way share their connections to it."""

    def __init__(self, config: StoreConfig) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._stores: dict[object, BrokerStore] = {}
        self._opened = ExitStack()

    def target_of(self, table: Table, access: FileAccess | None) -> BrokerAddress:
        """The config's options go only to the config's broker, so that no table can send its secrets elsewhere."""
        kind = kind_of(table)
        own, usual = (
            BrokerAddress(kind, connection_options(table)),
            BrokerAddress.configured(kind.name, self._config),
        )
        if not (own.address or usual.address):
            raise SqlError(f"{table.name} needs '{kind.address_option}': the address of {kind.title}, as host:port")
        is_usual = not own.address or own.url == usual.url
        if access is not None and access.confined:
            self._confine(table, own, usual if is_usual else None)
        return BrokerAddress(kind, {**usual.options, **own.options, **_address(usual)}) if is_usual else own

    def store_of(self, table: Table, access: FileAccess | None) -> BrokerStore:
        target = self.target_of(table, access)
        key = target.kind.name, frozenset(target.options.items())
        with self._lock:
            if key not in self._stores:
                self._stores[key] = self._opened.enter_context(BrokerStore(target))
            return self._stores[key]

    def close(self) -> None:
        self._opened.close()

    def _confine(self, table: Table, own: BrokerAddress, usual: BrokerAddress | None) -> None:
        """`usual` is the config's broker, if the table means that one."""
        kind = own.kind
        advice = f"set it under [message_storage.{kind.name}] in the server's config file"
        for key, text in own.options.items():
            if FROM_ENVIRONMENT.search(text):
                raise SqlError(f"'{key}' of {table.name} may not read this server's environment; {advice}")
            if key == "namespace" or not (key in (kind.address_option, "timeout") or kind.allowed_for_untrusted(key)):
                raise SqlError(f"SQL that is sent to a server may not set '{key}', as {table.name} does; {advice}")
            if usual and _exposes_password(usual, key, text):
                raise SqlError(f"'{key}' of {table.name} would change how this server sends its password; {advice}")
        if usual is None and own.url not in (BrokerAddress.of_url(url).url for url in self._config.allowed_brokers):
            raise SqlError(
                f"this server may not reach the broker of {table.name}; "
                f'its config file needs allowed_brokers = ["{own.url}"] under [message_storage]'
            )


def _exposes_password(usual: BrokerAddress, key: str, text: str) -> bool:
    is_changed = text.lower() != usual.options.get(key, "").lower()
    return bool(is_changed and _GUARDS_PASSWORD.search(key) and any(map(_PASSWORD.search, usual.options)))


def _address(target: BrokerAddress) -> Mapping[str, str]:
    return {target.kind.address_option: target.address or ""}
