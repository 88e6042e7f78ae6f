"""Compute once what is the same for every row.

Filter price > 2 * 50 AND TRUE   =>   Filter price > 100
"""

from rsqldb.sql.functions.folding import FoldBudget, fold
from rsqldb.sql.plan.graph import Sinks, map_expressions, transform


def fold_constants(outputs: Sinks) -> Sinks:
    budget = FoldBudget()
    return transform(outputs, lambda node: map_expressions(node, lambda expression: fold(expression, budget)))
