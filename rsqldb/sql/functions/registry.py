"""The table of functions.

An entry is declared by a signature such as `LPAD(text STRING, length INTEGER, pad STRING = ' ') STRING`, which is both
its type rule and its heading in the reference. A parameter may have a default, be optional (`?`) or repeat (`...`).
All that are `T` or `ARRAY<T>` are brought to one type. The result is a type, `T`, `ARRAY<T>` or a parameter's name,
or anything at all where a `rule` works it out.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from rsqldb.sql.ir.expressions import Expression

Kernel = Callable[..., pl.Expr]
"""Takes a `KernelContext` and the arguments as columns or literals, which are free to use twice.

It never raises on data.
"""

Rule = Callable[..., Expression]
"""Takes a `TypeContext` and the arguments, already fitted to the signature, and gives the typed expression."""

_SIGNATURE = re.compile(r"(?P<name>\S+?)\((?P<parameters>.*)\) (?P<result>.+)")
_PARAMETER = re.compile(r"(\w+) ([A-Z_<>]+)(\?|\.\.\.| = ('[^']*'|\w+))?(?:, |$)")


@dataclass(frozen=True)
class Parameter:
    name: str
    takes: str
    optional: bool
    repeats: bool
    default: str | None


@dataclass(frozen=True)
class Function:
    """One scalar function: its signature, type rule, kernel and traits."""

    name: str
    parameters: tuple[Parameter, ...]
    result: str
    doc: str
    module: str
    kernel: Kernel | None = None
    """None where the rule rewrites every call in terms of other functions."""
    rule: Rule | None = None
    strict: bool = True
    """Whether any NULL argument makes the result NULL."""
    volatile: bool = False
    constant: tuple[str, ...] = ()
    """The parameters that must be constants."""
    per_value: tuple[str, ...] = ()
    """The parameters that the kernel needs as constants. Given a column, it runs once for each distinct value."""
    growth: float | Callable[..., float | pl.Expr] = 1
    """How many times larger than its arguments the result may be.

    A function, called like the kernel, gives that factor, or else the result's size in bytes as an expression.
    """
    aliases: tuple[str, ...] = ()
    syntax: str = ""
    """How a call is written, where that is not as the signature has it."""
    internal: bool = False

    def parameter(self, index: int) -> Parameter:
        return self.parameters[min(index, len(self.parameters) - 1)]


FUNCTIONS: dict[str, Function] = {}
"""By name and by alias, in lower case."""


def register(signature: str, doc: str, module: str, **traits: Any) -> None:
    parts = _SIGNATURE.fullmatch(signature)
    assert parts is not None and not _PARAMETER.sub("", parts["parameters"]), signature
    parameters = tuple(
        Parameter(name, takes, optional=bool(mark), repeats=mark == "...", default=default or None)
        for name, takes, mark, default in _PARAMETER.findall(parts["parameters"])
    )
    entry = Function(parts["name"].lower(), parameters, parts["result"], doc, module, **traits)
    for name in (entry.name, *map(str.lower, entry.aliases)):
        assert name not in FUNCTIONS, name
        FUNCTIONS[name] = entry


def function(signature: str, doc: str, **traits: Any) -> Callable[[Kernel], Kernel]:
    """Declare a function by its kernel. The traits are the further fields of `Function`."""

    def declare(kernel: Kernel) -> Kernel:
        register(signature, doc, kernel.__module__, kernel=kernel, **traits)
        return kernel

    return declare


def shorthand(signature: str, doc: str, **traits: Any) -> Callable[[Rule], Rule]:
    """Declare a function by the rule that writes it in terms of others."""

    def declare(rule: Rule) -> Rule:
        register(signature, doc, rule.__module__, rule=rule, **traits)
        return rule

    return declare
