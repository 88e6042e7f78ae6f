"""Keep only the first rows of each partition where a filter drops all the others.

Filter place <= 3                              =>     TopN 3 by price DESC
  Over place = ROW_NUMBER() by price DESC
"""

from typing import Literal as OneOf

from rsqldb.sql.ir.expressions import FALSE, MIRRORED, Call, Column, Expression, Literal, columns_of, conjuncts
from rsqldb.sql.plan.graph import Sinks, transform, where
from rsqldb.sql.plan.nodes import Filter, Node, Over, Sort, TopN
from rsqldb.sql.plan.properties.lineage import at_sources, is_processing_time

RANKINGS: tuple[OneOf["row_number", "rank", "dense_rank"], ...] = ("row_number", "rank", "dense_rank")


def find_top_n(outputs: Sinks) -> Sinks:
    return transform(outputs, _top_n)


def _top_n(node: Node) -> Node:
    if not (isinstance(node, Filter) and isinstance(over := node.input, Over) and len(over.calls) == 1):
        return node
    (call,) = over.calls
    ranking = next((name for name in RANKINGS if name == call.function), None)
    predicates = conjuncts(node.condition)
    limits = {part: limit for part in predicates if (limit := _highest_rank(part, call.output)) is not None}
    if ranking is None or not limits:
        return node
    limit = min(limits.values())
    if limit < 1:
        return Filter(TopN(over.input, over.partition, over.order, ranking, 1, call.output), FALSE)
    order, newest_first = over.order, False
    if ranking == "row_number" and len(order) == 1 and is_processing_time(over.input, order[0].column):
        newest_first, order = order[0].descending, ()
    elif ranking == "row_number" and limit == 1 and order:
        newest_first = _is_descending_time(over.input, order[0])
    top = TopN(over.input, over.partition, order, ranking, limit, call.output, newest_first)
    return where(top, (part for part in predicates if part not in limits or (_is_equality(part) and limits[part] > 1)))


def _highest_rank(predicate: Expression, rank: Column) -> int | None:
    match predicate:
        case Call("<" | "<=" | "=" as test, (column, Literal(int(bound)))) if column == rank:
            return bound - (test == "<")
        case Call(test, (Literal() as literal, column)) if test in MIRRORED and column == rank:
            return _highest_rank(Call(MIRRORED[test], (column, literal), predicate.type), rank)
    return None


def _is_equality(predicate: Expression) -> bool:
    return isinstance(predicate, Call) and predicate.function == "="


def _is_descending_time(node: Node, sort: Sort) -> bool:
    sources = at_sources(node, sort.column) or []
    names_event_time = any(scan.event_time and columns_of(scan.event_time.time) == {value} for scan, value in sources)
    return sort.descending and (sort.column.type.is_timestamp or (sort.column.type.is_integer and names_event_time))
