"""Scalar functions: their type rules, what the optimizer may assume of them, and their Polars kernels.

The functions themselves stand in `library`, one registry entry each.
"""

from rsqldb.functions import library as library
from rsqldb.functions.calls import call
from rsqldb.functions.coercion import cast, common_type
from rsqldb.functions.compiler import compile_formula
from rsqldb.functions.folding import fold
from rsqldb.functions.properties import can_fail, is_strict, is_volatile
from rsqldb.functions.showing import show

__all__ = ["call", "can_fail", "cast", "common_type", "compile_formula", "fold", "is_strict", "is_volatile", "show"]
