"""Runs a Python aggregate class. Its objects are sent and stored as msgpack of their attributes.

A call is three steps: `add` puts one row into a new object, so that a row that raises fails alone; the operator merges
the objects of a group; and `result` reads the last one.
"""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from rsqldb_engine.api.udf.packing import packer, unpack
from rsqldb_engine.core.errors import JobError

FORMAT = 1


class MergeError(Exception):
    """A merge raised earlier, so the group has no result."""


class Accumulator:
    """Calls one aggregate class on packed accumulators. Not thread-safe."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self._pack = packer()

    def add(self, *arguments: Any) -> bytes:
        accumulator = self.kind()
        accumulator.add(*arguments)
        return self._store(accumulator)

    def merge(self, stored: Sequence[bytes]) -> bytes:
        """It stores a failure in place of the attributes."""
        try:
            merged = self._load(stored[0])
            for other in stored[1:]:
                merged.merge(self._load(other))
            return self._store(merged)
        except JobError:
            raise
        except Exception as error:
            return self._pack(
                [FORMAT, str(error) if isinstance(error, MergeError) else f"{type(error).__name__}: {error}"]
            )

    def result(self, stored: bytes | None) -> Any:
        return (self.kind() if stored is None else self._load(stored)).result()

    def _store(self, accumulator: Any) -> bytes:
        if is_dataclass(accumulator) and not hasattr(accumulator, "__dict__"):
            return self._pack([FORMAT, {field.name: getattr(accumulator, field.name) for field in fields(accumulator)}])
        return self._pack([FORMAT, vars(accumulator)])

    def _load(self, stored: bytes) -> Any:
        version, attributes = unpack(stored)
        if version > FORMAT:
            raise JobError(f"an aggregate's state has format {version}, written by a newer RSQLDB; upgrade to run it")
        if isinstance(attributes, str):
            raise MergeError(attributes)
        accumulator = self.kind()
        for name, value in attributes.items():
            setattr(accumulator, name, value)
        return accumulator
