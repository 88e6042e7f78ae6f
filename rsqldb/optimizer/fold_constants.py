"""Compute once what is the same for every row.

Filter price > 2 * 50 AND TRUE   =>   Filter price > 100
"""

from rsqldb.functions import fold
from rsqldb.plan.graph import Outputs, map_expressions, transform


def fold_constants(outputs: Outputs) -> Outputs:
    return transform(outputs, lambda node: map_expressions(node, fold))
