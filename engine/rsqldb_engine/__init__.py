"""RStreams: the stream engine. It knows no SQL. Start with `Pipeline`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rsqldb_engine.api.context import Context
    from rsqldb_engine.api.functions import per_batch, per_record
    from rsqldb_engine.api.handle import Report
    from rsqldb_engine.api.pipeline import Pipeline
    from rsqldb_engine.api.stream import KeyedStream, Stream, WindowedStream
    from rsqldb_storage.errors import Error

__all__ = [
    "Context",
    "Error",
    "KeyedStream",
    "Pipeline",
    "Report",
    "Stream",
    "WindowedStream",
    "per_batch",
    "per_record",
]

_HOMES = {
    "Context": ".api.context",
    "Error": "rsqldb_storage.errors",
    "Pipeline": ".api.pipeline",
    "Report": ".api.handle",
    **dict.fromkeys(("KeyedStream", "Stream", "WindowedStream"), ".api.stream"),
    **dict.fromkeys(("per_batch", "per_record"), ".api.functions"),
}


def __getattr__(name: str) -> Any:
    """Polars is loaded at first use."""
    if name not in _HOMES:
        raise AttributeError(f"module 'rsqldb_engine' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name], __name__), name)
