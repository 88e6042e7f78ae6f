"""The optimizer: an ordered list of named passes, one a file."""

from collections.abc import Callable

from rsqldb.sql.optimizer.choose_join_keys import choose_join_keys
from rsqldb.sql.optimizer.derive_state_cleanup import derive_state_cleanup
from rsqldb.sql.optimizer.deterministic_order import deterministic_order
from rsqldb.sql.optimizer.find_semi_joins import find_semi_joins
from rsqldb.sql.optimizer.find_top_n import find_top_n
from rsqldb.sql.optimizer.fold_constants import fold_constants
from rsqldb.sql.optimizer.fuse_windows import fuse_windows
from rsqldb.sql.optimizer.infer_event_time import infer_event_time
from rsqldb.sql.optimizer.inline_clock import inline_clock
from rsqldb.sql.optimizer.key_revised_rows import key_revised_rows
from rsqldb.sql.optimizer.materialize_nondeterminism import materialize_nondeterminism
from rsqldb.sql.optimizer.merge_projections import merge_projections
from rsqldb.sql.optimizer.number_columns import number_columns
from rsqldb.sql.optimizer.order_state import order_state
from rsqldb.sql.optimizer.point_lookup import point_lookup
from rsqldb.sql.optimizer.prune_columns import prune_columns
from rsqldb.sql.optimizer.push_predicates import push_predicates
from rsqldb.sql.optimizer.reorder_joins import reorder_joins
from rsqldb.sql.optimizer.temporal_filter import temporal_filter
from rsqldb.sql.optimizer.upsert_materialize import upsert_materialize
from rsqldb.sql.plan.graph import Sinks

PASSES: tuple[Callable[[Sinks], Sinks], ...] = (
    inline_clock,
    fold_constants,
    push_predicates,
    reorder_joins,
    find_semi_joins,
    find_top_n,
    temporal_filter,
    choose_join_keys,
    infer_event_time,
    derive_state_cleanup,
    fuse_windows,
    key_revised_rows,
    upsert_materialize,
    materialize_nondeterminism,
    deterministic_order,
    point_lookup,
    prune_columns,
    order_state,
    merge_projections,
    number_columns,
)


def optimize(outputs: Sinks) -> Sinks:
    for step in PASSES:
        outputs = step(outputs)
    return outputs
