"""The catalog of one database's Python functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rsqldb.common.errors import SqlError
from rsqldb.common.metadata_table import MetadataTable
from rsqldb.common.serde import stored
from rsqldb.sql.ir.expressions import PythonFunction
from rsqldb.sql.udf import modules
from rsqldb.sql.udf.declaring import declare, usage
from rsqldb_engine.core.errors import JobError
from rsqldb_storage.protocol import DatabaseStore


@stored("Created")
@dataclass(frozen=True)
class CatalogFunction:
    """The stored record of CREATE FUNCTION. The types are read from the code whenever a query is planned."""

    name: str
    path: str
    folder: str | None = None
    """Where the module was found, unless on Python's own path."""


class FunctionCatalog:
    def __init__(self, store: DatabaseStore | None, allowed_modules: Sequence[str]) -> None:
        self.created: MetadataTable[CatalogFunction] = MetadataTable(store, "sys.functions", [CatalogFunction])
        self.registered: Mapping[str, PythonFunction] = {}
        """Those that the program has handed over. They are never stored."""
        self.confined = False
        """Whether it loads only the allowed modules, also for stored functions and jobs."""
        self._allowed_modules = allowed_modules

    def register(self, function: PythonFunction) -> None:
        self.registered = {**self.registered, function.name.casefold(): function}

    def load(self, created: CatalogFunction, *, trusted: bool = True) -> PythonFunction:
        allowed = None if trusted and not self.confined else self._allowed_modules
        function = declare(created.name, modules.load(created.path, created.folder, allowed))
        return replace(function, path=created.path, folder=created.folder)

    def code_of(self, planned: PythonFunction) -> Any:
        """For a function of a plan, which may have been made by an earlier process."""
        needs = f"it needs the Python function {planned.name}"
        try:
            created = planned.path and CatalogFunction(planned.name, planned.path, planned.folder)
            found = self.load(created) if created else self.registered.get(planned.name.casefold())
        except SqlError as error:
            raise JobError(f"{needs}: {error.reason}") from None
        if found is None:
            raise JobError(f"{needs}, which this program has not registered with Connection.function")
        if _contract(found) != _contract(planned):
            raise JobError(
                f"{needs} as {_described(planned)}, and it is now {_described(found)}; restore it, or run the job's"
                " statement again with SET 'pipeline.on-change' = 'rebuild' or 'afresh'"
            )
        return found.code


class SessionFunctions:
    """A session's working copy of the functions.

    A temporary function hides a registered one, and that a persistent one.
    """

    def __init__(self, known: FunctionCatalog, temporary: Mapping[str, CatalogFunction]) -> None:
        self._known = known
        self.lasting = dict(known.created.records)
        self.temporary = dict(temporary)
        self._loaded: dict[CatalogFunction, PythonFunction] = {}

    def names(self) -> list[str]:
        return sorted({*self.lasting, *self._known.registered, *self.temporary})

    def find(self, name: str) -> PythonFunction | None:
        """Without its code, which a plan must not hold."""
        key = name.casefold()
        if key not in self.temporary and key in self._known.registered:
            return replace(self._known.registered[key], code=None)
        if not (created := self.temporary.get(key) or self.lasting.get(key)):
            return None
        if created not in self._loaded:
            self._loaded[created] = replace(self._known.load(created), code=None)
        return self._loaded[created]


def _contract(function: PythonFunction) -> object:
    takes = [(each.type, each.takes_null) for each in function.parameters]
    return function.kind, takes, function.result, function.deterministic


def _described(function: PythonFunction) -> str:
    nulls = [parameter.name for parameter in function.parameters if parameter.takes_null]
    traits = [function.kind, *["nondeterministic"] * (not function.deterministic), *(f"{n} may be NULL" for n in nulls)]
    return f"{usage(function)} ({', '.join(traits)})"
