"""Column lineage: traces a value back to where it was computed."""

from functools import partial

from rsqldb.sql.functions import is_volatile
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal, columns_of, substitute, walk
from rsqldb.sql.plan.graph import map_expressions
from rsqldb.sql.plan.nodes import (
    ChangelogNormalize,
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
from rsqldb.sql.plan.properties.derived import derived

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


def at_sources(
    node: Node, value: Expression, *, through_revisions: bool = False
) -> list[tuple[Scan, Expression]] | None:
    """The value in terms of each scan whose rows reach the node in the step that reads them.

    None where an operator on the way holds rows back or retracts them, or where the value is made on the way.
    `through_revisions` also looks into a stored result whose rows only stragglers change.
    """
    below = partial(at_sources, through_revisions=through_revisions)
    if is_volatile(value) or not columns_of(value) <= set(node.columns):
        return None
    match node:
        case Scan():
            return [(node, value)]
        case Project():
            return below(node.input, substitute(value, dict(node.outputs)))
        case Filter() | Unnest() | MaterializeNonDeterministic() | TopN(first_wins=True, closing=None):
            return below(node.input, value)
        case ChangelogNormalize(input=Scan(table=table)) if through_revisions:
            return below(node.input, value) if any(time.revisable for time in table.time_columns) else None
        case LookupJoin():
            return below(node.left, value)
        case Union():
            found = [below(branch, value) for branch in node.branches]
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


def underlying_time(value: Expression) -> Expression:
    """A time without what leaves it the same instant: casts, NOT NULL, and the change to or from epoch milliseconds."""
    while isinstance(value := without_time_casts(value), Call):
        widens = value.function == "cast" and value.type.is_integer and value.arguments[0].type.is_integer
        if not (widens or value.function in ("require", "from_epoch_millis", "epoch_millis")):
            break
        value = value.arguments[0]
    return value


def is_event_time(node: Node, column: Expression) -> bool:
    """Whether the column is its sources' event time, and no operator has judged the rows' lateness yet."""
    sources = at_sources(node, column)
    return sources is not None and all(
        scan.event_time
        and scan.event_time.strategy != "revisable"
        and underlying_time(scan.event_time.time) == underlying_time(value)
        for scan, value in sources
    )


def watermarks_read(value: Expression) -> list[Expression]:
    """The arguments of its calls of CURRENT_WATERMARK."""
    return [
        part.arguments[0] for part in walk(value) if isinstance(part, Call) and part.function == "current_watermark"
    ]


def watermarks_read_by(node: Node) -> list[Expression]:
    found: list[Expression] = []

    def note(value: Expression) -> Expression:
        found.extend(watermarks_read(value))
        return value

    map_expressions(node, note)
    return found


@derived
def free_columns(node: Node) -> set[Column]:
    """The columns of enclosing queries that a subquery reads."""
    provided = {column for source in node.inputs for column in source.columns}
    return (node.uses - provided).union(*map(free_columns, node.inputs))
