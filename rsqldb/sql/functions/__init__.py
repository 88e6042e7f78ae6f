"""Scalar functions: their type rules, what the optimizer may assume of them, and their Polars kernels.

The functions themselves stand in `library`, one registry entry each.
"""

from rsqldb.sql.functions import library as library
from rsqldb.sql.functions.calls import call
from rsqldb.sql.functions.coercion import cast, common_type
from rsqldb.sql.functions.compiler import compile_expressions
from rsqldb.sql.functions.folding import fold
from rsqldb.sql.functions.printer import show
from rsqldb.sql.functions.properties import can_fail, is_strict, is_volatile

__all__ = ["call", "can_fail", "cast", "common_type", "compile_expressions", "fold", "is_strict", "is_volatile", "show"]
