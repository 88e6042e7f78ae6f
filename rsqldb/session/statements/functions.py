"""CREATE, DROP and SHOW of Python functions."""

from functools import partial
from pathlib import Path

from rsqldb.common.errors import SqlError, near_miss
from rsqldb.jobs.record import JobRecord
from rsqldb.session.database import Database
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.binder.plain import check_function_name
from rsqldb.sql.functions.reference import Listed, listed_functions
from rsqldb.sql.parser import statements as s
from rsqldb.sql.udf.catalog import CatalogFunction
from rsqldb.sql.udf.declaring import declare, usage
from rsqldb.sql.udf.linking import functions_of
from rsqldb.sql.udf.modules import folder_with

_KINDS = {"row": "function", "batch": "function over batches", "table": "table function", "aggregate": "aggregate"}


def create(rehearsal: PreparedScript, statement: s.CreateFunction) -> None:
    creation, name = statement.creation, statement.creation.name
    if statement.language and statement.language.text.upper() != "PYTHON":
        raise SqlError(f"functions are written in PYTHON, not in {statement.language.text}", statement.language.start)
    if creation.replace and creation.if_absent:
        raise SqlError("OR REPLACE and IF NOT EXISTS exclude each other", name.start)
    check_function_name(name.text, name.start)
    old = _scope(rehearsal, creation.temporary).get(name.text.casefold())
    if old and old.path != statement.path.text and not creation.replace:
        if creation.if_absent:
            rehearsal.note(f"the function {old.name} exists as '{old.path}', which stays")
            return
        raise SqlError(f"the function {old.name} exists as '{old.path}'; use CREATE OR REPLACE", name.start)
    _define(rehearsal, name.text.casefold(), _found(rehearsal, statement), creation.temporary)


def register(database: Database, code: object, name: str | None = None) -> None:
    name = name or getattr(code, "__name__", None)
    if name is None:
        raise SqlError(f"{code!r:.100} has no name; give it one, as in function(code, 'name')")
    check_function_name(name)
    database.functions.register(declare(name, code))


def drop(rehearsal: PreparedScript, statement: s.DropFunction) -> None:
    name, key = statement.name, statement.name.text.casefold()
    temporary = statement.temporary or key in rehearsal.functions.temporary
    if key not in _scope(rehearsal, temporary):
        if key in rehearsal.database.functions.registered:
            raise SqlError(f"{name.text} was registered by the program, and lasts as long as it", name.start)
        if statement.if_present:
            return
        advice = near_miss(key, rehearsal.functions.names())
        raise SqlError(f"there is no {'temporary ' * temporary}Python function {name.text}{advice}", name.start)
    rehearsal.refuse_if_needed(f"the function {name.text}", partial(_calls, key), name.start)
    _define(rehearsal, key, None, temporary)


def listed(rehearsal: PreparedScript) -> list[Listed]:
    """The built-in ones too, but for those that are hidden."""
    own = [_listed(rehearsal, name) for name in rehearsal.functions.names()]
    return sorted({entry.name: entry for entry in (*listed_functions(), *own)}.values())


def _listed(rehearsal: PreparedScript, name: str) -> Listed:
    try:
        function = rehearsal.functions.find(name)
    except SqlError as fault:
        return Listed(name.upper(), "", f"A Python function that is missing: {fault.reason}")
    assert function is not None
    origin = f"'{function.path}'" if function.path else "registered by the program"
    volatile = "" if function.deterministic else " It is not deterministic."
    return Listed(name.upper(), usage(function), f"A Python {_KINDS[function.kind]}, {origin}.{volatile}")


def _found(rehearsal: PreparedScript, statement: s.CreateFunction) -> CatalogFunction:
    path, trusted = statement.path, rehearsal.session.trusted
    # A sender over the network names its script as it likes, and may be able to write into the working folder.
    folders = [Path(path.start.file).absolute().parent, Path.cwd()] if trusted else []
    try:
        created = CatalogFunction(statement.creation.name.text, path.text, folder_with(path.text, folders))
        rehearsal.database.functions.load(created, trusted=trusted)
    except SqlError as fault:
        raise SqlError(fault.reason, path.start) from None
    return created


def _calls(key: str, job: JobRecord) -> bool:
    return any(function.name.casefold() == key for function in functions_of(planner.unpack(job.plan).outputs))


def _scope(rehearsal: PreparedScript, temporary: bool) -> dict[str, CatalogFunction]:
    return rehearsal.functions.temporary if temporary else rehearsal.functions.lasting


def _define(rehearsal: PreparedScript, key: str, created: CatalogFunction | None, temporary: bool) -> None:
    _put(_scope(rehearsal, temporary), key, created)
    if temporary:
        rehearsal.later(partial(_put, rehearsal.session.temporary_functions, key, created))
    else:
        rehearsal.later(partial(rehearsal.database.functions.created.write, {key: created}))


def _put(functions: dict[str, CatalogFunction], key: str, created: CatalogFunction | None) -> None:
    if created:
        functions[key] = created
    else:
        functions.pop(key, None)
