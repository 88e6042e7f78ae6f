"""Prepared statements, and portals: statements with values for their parameters, whose rows are read in parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from rsqldb.catalog.postgres.types import PgType
from rsqldb.session.reads.lookups import LookupText
from rsqldb_server.protocols.postgres.codec.messages import Field, formats_for
from rsqldb_server.protocols.postgres.codec.rows import RowWriter
from rsqldb_server.protocols.postgres.dialect.parameters import counting_parameters, literal
from rsqldb_server.protocols.postgres.dialect.tokens import Tokens
from rsqldb_server.protocols.postgres.session.execution import Execution

_ROWS_AT_A_TIME = 10_000


@dataclass
class Statement:
    tokens: Tokens
    parameter_types: Sequence[PgType] = ()
    inferred: frozenset[int] = frozenset()
    """The parameters whose types the client has left open."""
    lookup: LookupText | None = None
    fields: Sequence[Field] | None = None
    """As they were described to the client, which decodes the rows by them."""
    lookup_replies: dict[object, tuple[bytes, RowWriter]] = field(default_factory=dict)
    """The last look-up's RowDescription and writer, by its plan and formats."""

    def literals(self, values: Sequence[Any]) -> list[Tokens]:
        counts = counting_parameters(self.tokens) if values else set()
        pairs = enumerate(zip(values, self.parameter_types, strict=True))
        return [literal(value, pg, is_count=number in counts) for number, (value, pg) in pairs]


@dataclass
class Portal:
    statement: Statement
    values: Sequence[Any] = ()
    format_codes: tuple[int, ...] = ()
    outlasts_transaction: bool = False
    has_started: bool = False
    fields: Sequence[Field] | None = None
    """None for a statement that gives no rows."""
    tag: str = ""
    """For CommandComplete. Where it gives rows, `{}` stands for their number."""
    execution: Execution | None = None
    frames: Iterator[pl.DataFrame] = field(default_factory=lambda: iter(()))
    cursor: "Portal | None" = None
    """For a FETCH, the portal that it reads."""
    _rest: pl.DataFrame | None = None

    @property
    def formats(self) -> tuple[bool, ...]:
        """Whether each column is sent in binary."""
        return formats_for(self.format_codes, len(self.fields or ()))

    @property
    def is_running(self) -> bool:
        return self.execution is not None and not self.execution.has_ended

    @property
    def is_endless(self) -> bool:
        return self.execution is not None and self.execution.is_endless

    def read(self, max_rows: int | None) -> Iterator[pl.DataFrame]:
        """The next rows. Where they have no end, a limited read gives those that there are, and at least one."""
        left = max_rows
        while left != 0 and (frame := self._rest if self._rest is not None else next(self.frames, None)) is not None:
            count = min(frame.height, _ROWS_AT_A_TIME, left or frame.height)
            self._rest = frame.slice(count) if count < frame.height else None
            if count:
                yield frame.head(count)
                left = left and left - count
                if max_rows and self.is_endless and self._rest is None:
                    return

    def close(self) -> None:
        if self.execution:
            self.execution.close()
