"""A cached property that may ask for the same of other objects, on several threads."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, TypeVar

Value = TypeVar("Value")


def cached(compute: Callable[[Any], Value]) -> "cached_property[Value]":
    """Python 3.11 holds one lock for a whole class meanwhile. Plans nest classes in any order, and would deadlock."""
    unlocked = cached_property(compute)
    vars(unlocked)["lock"] = nullcontext()
    return unlocked
