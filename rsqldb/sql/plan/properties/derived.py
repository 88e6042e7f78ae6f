"""Facts that are derived from a node's inputs, once for each node."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from rsqldb.sql.plan.nodes import Node

Fact = TypeVar("Fact")


def derived(derive: Callable[[Node], Fact]) -> Callable[[Node], Fact]:
    """Without this, a view that is used twice by a view that is used twice would cost exponential time."""
    known: WeakKeyDictionary[Node, Fact] = WeakKeyDictionary()

    @wraps(derive)
    def look_up(node: Node) -> Fact:
        if node not in known:
            known[node] = derive(node)
        return known[node]

    return look_up
