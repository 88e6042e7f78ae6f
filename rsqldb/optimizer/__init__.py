"""The optimizer: an ordered list of named passes, one a file."""

from collections.abc import Callable

from rsqldb.optimizer.avoid_products import avoid_products
from rsqldb.optimizer.choose_join_keys import choose_join_keys
from rsqldb.optimizer.close_by_time import close_by_time
from rsqldb.optimizer.find_semi_joins import find_semi_joins
from rsqldb.optimizer.find_top_n import find_top_n
from rsqldb.optimizer.fold_constants import fold_constants
from rsqldb.optimizer.fuse_windows import fuse_windows
from rsqldb.optimizer.infer_event_time import infer_event_time
from rsqldb.optimizer.keep_latest import keep_latest
from rsqldb.optimizer.look_up_keys import look_up_keys
from rsqldb.optimizer.merge_projections import merge_projections
from rsqldb.optimizer.number_columns import number_columns
from rsqldb.optimizer.prune_columns import prune_columns
from rsqldb.optimizer.push_predicates import push_predicates
from rsqldb.optimizer.remember_volatile import remember_volatile
from rsqldb.optimizer.settle_ties import settle_ties
from rsqldb.plan.graph import Outputs

PASSES: tuple[Callable[[Outputs], Outputs], ...] = (
    fold_constants,
    push_predicates,
    avoid_products,
    find_semi_joins,
    find_top_n,
    choose_join_keys,
    infer_event_time,
    close_by_time,
    fuse_windows,
    keep_latest,
    remember_volatile,
    settle_ties,
    look_up_keys,
    prune_columns,
    merge_projections,
    number_columns,
)


def optimize(outputs: Outputs) -> Outputs:
    for step in PASSES:
        outputs = step(outputs)
    return outputs
