"""What connectors keep for as long as a database is open."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar, cast

from rsqldb.sql.ir.relations import Table


class Gauge(NamedTuple):
    """One sample of a metric, for the server's `/metrics`."""

    name: str
    description: str
    labels: Mapping[str, str]
    value: float


class ConnectorService(Protocol):
    def gauges(self) -> Iterable[Gauge]: ...

    def close(self) -> None: ...


S = TypeVar("S", bound=ConnectorService)


class ConnectorServices:
    """Has one instance of each kind of service, made at first use and closed with the database."""

    def __init__(
        self,
        *,
        persistent: bool = False,
        secret_urls: Mapping[str, str] | None = None,
        tables_in_use: Callable[[], Iterable[Table]] = tuple,
    ) -> None:
        self.persistent = persistent
        """The database outlasts this process."""
        self.secret_urls = secret_urls or {}
        """The config's `[secrets]`: environment variables, each with the one URL to which it may be sent."""
        self.tables_in_use = tables_in_use
        """Those of the catalog and of the stored jobs."""
        self._services: dict[object, ConnectorService] = {}
        self._lock = threading.Lock()

    def get(self, kind: Callable[["ConnectorServices"], S]) -> S:
        with self._lock:
            if kind not in self._services:
                self._services[kind] = kind(self)
            return cast(S, self._services[kind])

    def gauges(self) -> list[Gauge]:
        return [gauge for service in self._services.copy().values() for gauge in service.gauges()]

    def close(self) -> None:
        for service in self._services.copy().values():
            service.close()
