"""RStreams: the stream engine. It knows no SQL. Start with `Pipeline`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rsqldb_engine.api.pipeline import Pipeline
    from rsqldb_engine.api.running import Report
    from rsqldb_engine.api.stream import KeyedStream, Stream, WindowedStream
    from rsqldb_engine.api.udf.context import Context
    from rsqldb_engine.api.udf.functions import per_batch, per_record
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

_MODULES = {
    "Context": ".api.udf.context",
    "Error": "rsqldb_storage.errors",
    "Pipeline": ".api.pipeline",
    "Report": ".api.running",
    **dict.fromkeys(("KeyedStream", "Stream", "WindowedStream"), ".api.stream"),
    **dict.fromkeys(("per_batch", "per_record"), ".api.udf.functions"),
}


def __getattr__(name: str) -> Any:
    """Polars is loaded at first use."""
    if name not in _MODULES:
        raise AttributeError(f"module 'rsqldb_engine' has no attribute '{name}'")
    return getattr(import_module(_MODULES[name], __name__), name)
