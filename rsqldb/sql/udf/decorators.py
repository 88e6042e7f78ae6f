"""The decorators by which a Python function describes itself to SQL. Imports no Polars."""

from collections.abc import Callable
from typing import Any, TypeVar

Code = TypeVar("Code", bound=Callable[..., Any])

_MARK = "_rsqldb_nondeterministic"


def nondeterministic(code: Code) -> Code:
    """Declare that a function may give another value when it is called again with the same arguments.

    Its values are then stored for the rows that can be retracted.
    """
    setattr(code, _MARK, True)
    return code


def is_deterministic(code: object) -> bool:
    return not getattr(code, _MARK, False)
