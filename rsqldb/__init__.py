"""RSQLDB: a SQL stream database. Start with `connect()`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rsqldb.errors import SqlError
from rsqldb.marks import nondeterministic
from rsqldb_storage.errors import Error

if TYPE_CHECKING:
    from rsqldb.connection import Connection, connect
    from rsqldb.results.rows import Change, Result, Row, Subscription

__all__ = ["Change", "Connection", "Error", "Result", "Row", "SqlError", "Subscription", "connect", "nondeterministic"]


def __getattr__(name: str) -> Any:
    """Polars and the planner are loaded at first use."""
    if name not in __all__:
        raise AttributeError(f"module 'rsqldb' has no attribute '{name}'")
    return getattr(
        import_module("rsqldb.connection" if name.lower().startswith("connect") else "rsqldb.results.rows"), name
    )
