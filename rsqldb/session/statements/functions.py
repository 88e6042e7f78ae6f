"""CREATE, DROP and SHOW of Python functions."""

from functools import partial
from pathlib import Path

from rsqldb.common.errors import SqlError, near_miss
from rsqldb.jobs.record import JobRecord
from rsqldb.session.changes.dropping import refuse_if_needed
from rsqldb.session.database import Database
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.binder.exprs.plain import check_function_name
from rsqldb.sql.functions.reference import Listed, listed_functions
from rsqldb.sql.parser import statements as s
from rsqldb.sql.udf.catalog import CatalogFunction
from rsqldb.sql.udf.declaring import declare, usage
from rsqldb.sql.udf.linking import functions_of
from rsqldb.sql.udf.modules import folder_with

_KINDS = {"row": "function", "batch": "function over batches", "table": "table function", "aggregate": "aggregate"}


def create(prepared: PreparedScript, statement: s.CreateFunction) -> None:
    creation, name = statement.creation, statement.creation.name
    if statement.language and statement.language.text.upper() != "PYTHON":
        raise SqlError(f"functions are written in PYTHON, not in {statement.language.text}", statement.language.start)
    if creation.replace and creation.if_absent:
        raise SqlError("OR REPLACE and IF NOT EXISTS exclude each other", name.start)
    check_function_name(name.text, name.start)
    old = _scope(prepared, creation.temporary).get(name.text.casefold())
    if old and old.path != statement.path.text and not creation.replace:
        if creation.if_absent:
            prepared.note(f"the function {old.name} exists as '{old.path}', which stays")
            return
        raise SqlError(f"the function {old.name} exists as '{old.path}'; use CREATE OR REPLACE", name.start)
    _define(prepared, name.text.casefold(), _found(prepared, statement), creation.temporary)


def register(database: Database, code: object, name: str | None = None) -> None:
    name = name or getattr(code, "__name__", None)
    if name is None:
        raise SqlError(f"{code!r:.100} has no name; give it one, as in function(code, 'name')")
    check_function_name(name)
    database.functions.register(declare(name, code))


def drop(prepared: PreparedScript, statement: s.DropFunction) -> None:
    name, key = statement.name, statement.name.text.casefold()
    temporary = statement.temporary or key in prepared.functions.temporary
    if key not in _scope(prepared, temporary):
        if key in prepared.database.functions.registered:
            raise SqlError(f"{name.text} was registered by the program, and lasts as long as it", name.start)
        if statement.if_present:
            return
        advice = near_miss(key, prepared.functions.names())
        raise SqlError(f"there is no {'temporary ' * temporary}Python function {name.text}{advice}", name.start)
    refuse_if_needed(prepared, f"the function {name.text}", partial(_calls, key), name.start)
    _define(prepared, key, None, temporary)


def listed(prepared: PreparedScript) -> list[Listed]:
    """The built-in ones too, but for those that are hidden."""
    own = [_listed(prepared, name) for name in prepared.functions.names()]
    return sorted({entry.name: entry for entry in (*listed_functions(), *own)}.values())


def _listed(prepared: PreparedScript, name: str) -> Listed:
    try:
        function = prepared.functions.find(name)
    except SqlError as error:
        return Listed(name.upper(), "", f"A Python function that is missing: {error.reason}")
    assert function is not None
    origin = f"'{function.path}'" if function.path else "registered by the program"
    volatile = "" if function.deterministic else " It is not deterministic."
    return Listed(name.upper(), usage(function), f"A Python {_KINDS[function.kind]}, {origin}.{volatile}")


def _found(prepared: PreparedScript, statement: s.CreateFunction) -> CatalogFunction:
    path, trusted = statement.path, prepared.session.trusted
    # A sender over the network names its script as it likes, and may be able to write into the working folder.
    folders = [Path(path.start.file).absolute().parent, Path.cwd()] if trusted else []
    try:
        created = CatalogFunction(statement.creation.name.text, path.text, folder_with(path.text, folders))
        prepared.database.functions.load(created, trusted=trusted)
    except SqlError as error:
        raise SqlError(error.reason, path.start) from None
    return created


def _calls(key: str, job: JobRecord) -> bool:
    return any(function.name.casefold() == key for function in functions_of(planner.unpack(job.plan).outputs))


def _scope(prepared: PreparedScript, temporary: bool) -> dict[str, CatalogFunction]:
    return prepared.functions.temporary if temporary else prepared.functions.lasting


def _define(prepared: PreparedScript, key: str, created: CatalogFunction | None, temporary: bool) -> None:
    prepared.lock("function", key)
    _put(_scope(prepared, temporary), key, created)
    if temporary:
        prepared.defer(partial(_put, prepared.session.temporary_functions, key, created))
    else:
        prepared.defer(partial(prepared.database.functions.created.write, {key: created}))


def _put(functions: dict[str, CatalogFunction], key: str, created: CatalogFunction | None) -> None:
    if created:
        functions[key] = created
    else:
        functions.pop(key, None)
