"""Tests for SQL jobs. Nothing heavy is imported here, as pytest loads the plug-in for every project."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rsqldb.testing.job import JobTest

__all__ = ["JobTest"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rsqldb.testing' has no attribute '{name}'")
    from rsqldb.testing.job import JobTest

    return JobTest
