"""Following a value back to where it was made."""

from rsqldb.sql.functions import is_volatile
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal, columns_of, substitute
from rsqldb.sql.ir.plan.derived import derived
from rsqldb.sql.ir.plan.nodes import (
    Filter,
    LookupJoin,
    MaterializeNonDeterministic,
    Node,
    Project,
    Scan,
    TopN,
    Union,
    Unnest,
)

MILLISECOND_DIGITS = 3


def definition(node: Node, value: Expression, through: tuple[str, ...] = ()) -> Expression:
    """A column's expression where it was computed, through any renaming and through the named functions."""
    while True:
        if isinstance(value, Call) and value.function in through:
            value = value.arguments[0]
        elif not isinstance(value, Column):
            return value
        elif isinstance(node, Project):
            value, node = dict(node.outputs).get(value, value), node.input
        elif holder := next((source for source in node.inputs if value in source.columns), None):
            node = holder
        else:
            return value


def is_processing_time(node: Node, value: Expression) -> bool:
    made = definition(node, value)
    return isinstance(made, Call) and made.function == "proctime"


def at_sources(node: Node, value: Expression) -> list[tuple[Scan, Expression]] | None:
    """The value in terms of each scan whose rows reach the node in the step that reads them.

    None where an operator on the way holds rows back or takes them back, or where the value is made on the way.
    """
    if is_volatile(value) or not columns_of(value) <= set(node.columns):
        return None
    match node:
        case Scan():
            return [(node, value)]
        case Project():
            return at_sources(node.input, substitute(value, dict(node.outputs)))
        case Filter() | Unnest() | MaterializeNonDeterministic() | TopN(first_wins=True, closing=None):
            return at_sources(node.input, value)
        case LookupJoin():
            return at_sources(node.left, value)
        case Union():
            found = [at_sources(branch, value) for branch in node.branches]
            return None if None in found else [source for sources in found for source in sources or ()]
    return None


def without_time_casts(value: Expression, *, exact: bool = False) -> Expression:
    """A timestamp without the casts that leave it the same instant: to the millisecond, unless `exact`."""
    match value:
        case Call("cast", (time, Literal("UTC"))) if time.type.is_timestamp and value.type.is_timestamp:
            return without_time_casts(time, exact=exact)
        case Call("sized", (time, Literal(int(digits)), _)) if time.type.is_timestamp and not exact:
            return without_time_casts(time) if digits >= MILLISECOND_DIGITS else value
    return value


def is_event_time(node: Node, column: Column) -> bool:
    """Whether the column is its sources' event time, and no operator has judged the rows' lateness yet."""
    sources = at_sources(node, column)
    return sources is not None and all(
        scan.event_time and without_time_casts(scan.event_time.time) == without_time_casts(value)
        for scan, value in sources
    )


@derived
def free_columns(node: Node) -> set[Column]:
    """The columns of enclosing queries that a subquery reads."""
    provided = {column for source in node.inputs for column in source.columns}
    return (node.uses - provided).union(*map(free_columns, node.inputs))
