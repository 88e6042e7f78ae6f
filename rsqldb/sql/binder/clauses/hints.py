"""Binds the hints after SELECT."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from sqlglot import exp

from rsqldb.common import option_types
from rsqldb.common.errors import near_miss
from rsqldb.sql.binder.context import QueryContext
from rsqldb.sql.binder.scope import Relation

SPEED_HINTS = {"broadcast", "shuffle_hash", "shuffle_merge", "nest_loop", "lookup"}


@dataclass
class StateTtls:
    """The times to live of a STATE_TTL hint, by the table or alias whose rows they are for. Zero is for ever."""

    lengths_us: dict[str, int] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    def take(self, rows: Relation) -> int | None:
        """The time to live for an operator's input, if that is one table which the hint names."""
        tables = {(each.table or "").casefold() for each in rows.fields}
        if len(tables) != 1:
            return None
        (table,) = tables
        name = table if table in self.lengths_us else table.rpartition(".")[2]
        self._used.add(name)
        return self.lengths_us.get(name)

    def check_used(self, tables: Iterable[str | None], select: exp.Select, context: QueryContext) -> None:
        known = {table.casefold() for table in tables if table}
        for name in sorted(self.lengths_us.keys() - self._used):
            if name not in known:
                reason = f"STATE_TTL names {name}, which is no table or alias of this FROM{near_miss(name, known)}"
                raise context.error(reason, select.expressions[0])
            reason = f"STATE_TTL has no effect on {name}, which is no input of a regular join or a GROUP BY"
            context.warn(reason, select.expressions[0])


def bind_hints(select: exp.Select, context: QueryContext) -> StateTtls:
    ttls, place = StateTtls(), select.expressions[0] if select.expressions else select
    for hint in select.args["hint"].expressions if select.args.get("hint") else ():
        name = re.split(r"\W", (hint if isinstance(hint, str) else hint.name).strip())[0].upper()
        if name == "STATE_TTL":
            pairs = [] if isinstance(hint, str) else hint.expressions
            if not pairs or not all(isinstance(pair, exp.EQ) and pair.expression.is_string for pair in pairs):
                raise context.error("write the hint as STATE_TTL('table' = '1 d', ...)", place)
            with context.at(place):
                for pair in pairs:
                    length_us = option_types.read(pair.this.name, pair.expression.name, option_types.duration_us)
                    ttls.lengths_us[pair.this.name.casefold()] = length_us
        elif name.lower() in SPEED_HINTS:
            context.warn(f"the hint {name} has no effect here, as joins have one way to run", place)
        else:
            raise context.error(f"the hint {name} is not supported", place)
    return ttls
