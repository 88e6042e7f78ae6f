"""Refuses aggregates and window functions in row-by-row expressions, and reserves their names."""

from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.sql.binder.exprs.aggregates import AGGREGATES, NO_AGGREGATES
from rsqldb.sql.binder.exprs.over import NO_OVER, ONLY_OVER
from rsqldb.sql.binder.exprs.scalars import KEYWORD_FORMS
from rsqldb.sql.binder.exprs.windows import BOUND_FUNCTIONS, LENGTHS, NO_WINDOWS
from rsqldb.sql.functions.registry import FUNCTIONS

ROW_BY_ROW = (NO_AGGREGATES, NO_OVER, NO_WINDOWS)

_OF_THE_LANGUAGE = {*AGGREGATES, *ONLY_OVER, *LENGTHS, *BOUND_FUNCTIONS, *KEYWORD_FORMS}
_OF_THE_LANGUAGE |= {"grouping", "grouping_id", "descriptor", "unnest", "row"}


def check_function_name(name: str, place: SourceLocation | None = None) -> None:
    """A user's function may hide an ordinary built-in one, so that new built-in functions break no script."""
    entry = FUNCTIONS.get(name.casefold())
    if name.casefold() in _OF_THE_LANGUAGE or (entry is not None and entry.syntax):
        raise SqlError(f"{name.upper()} is a part of SQL; give the function another name", place)
    if not name.isidentifier():
        raise SqlError(f"a function's name has letters, digits and underscores only, unlike {name:.100}", place)
