"""RSQLDB: a SQL stream database. Start with `connect()`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rsqldb.common.errors import SqlError
from rsqldb.sql.udf.decorators import nondeterministic
from rsqldb_storage.errors import Error

if TYPE_CHECKING:
    from rsqldb.client.asynchronous import AsyncConnection, AsyncSubscription, connect_async
    from rsqldb.client.connection import Connection, connect
    from rsqldb.client.results import Change, Result, Row, Subscription

__all__ = [
    "AsyncConnection",
    "AsyncSubscription",
    "Change",
    "Connection",
    "Error",
    "Result",
    "Row",
    "SqlError",
    "Subscription",
    "connect",
    "connect_async",
    "nondeterministic",
]


def __getattr__(name: str) -> Any:
    """Polars and the planner are loaded at first use."""
    if name not in __all__:
        raise AttributeError(f"module 'rsqldb' has no attribute '{name}'")
    lowered = name.lower()
    module = "asynchronous" if "async" in lowered else "connection" if lowered.startswith("connect") else "results"
    return getattr(import_module(f"rsqldb.client.{module}"), name)
