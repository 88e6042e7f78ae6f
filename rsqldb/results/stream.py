"""A query's output as a series of frames: either its changes, or its final result."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType
from rsqldb.sql.connector_factory import SinkSpec
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.memory import BUDGET
from rsqldb_engine.core.ordering import sort
from rsqldb_engine.core.pieces import CELL_BYTES
from rsqldb_engine.formats.changes import OP, label_changes
from rsqldb_engine.runtime.report import JobReport

NOT_IN_ORDER = "this query never ends, so its rows come as they happen and not in the order of ORDER BY"

MAX_KEPT_WARNINGS = 100

_LEAST_ROWS_TO_CONSOLIDATE = 200_000


@dataclass(frozen=True)
class ResultStream:
    """The result of one statement. It can be read once."""

    shape: SinkSpec
    frames: Iterable[pl.DataFrame]
    close: Callable[[], None] = lambda: None
    """Ends the query, from any thread."""
    live: bool = True
    """It comes from a query, and so can be told as changes."""
    endless: bool = False
    """It follows its input, so there is no final result."""
    verbatim: bool = False
    """One text that is laid out already, such as a plan."""
    warnings: list[str] = field(default_factory=list)
    """What the result lacks, such as rejected rows. The list is complete once the frames have been read."""
    report: Callable[[], JobReport] = JobReport
    """What its query has done, if that runs in this process."""

    @classmethod
    def of(
        cls, columns: Mapping[str, SqlType], rows: Sequence[Sequence[object]], verbatim: bool = False
    ) -> "ResultStream":
        return cls(
            SinkSpec(None, columns, False, None, "UTC"), [frame_of(columns, rows)], live=False, verbatim=verbatim
        )

    def changes(self, also: Sequence[str] = ()) -> Iterator[pl.DataFrame]:
        """With `OP` as the first column. `also` names columns of an endless query's order, to come last."""
        shape = self.shape
        if OP in shape.columns:
            self.close()
            raise SqlError(f"a changelog has a column {OP} of its own; give the query's another name")
        frames = self.frames if shape.updating or self.endless else self.result()
        return (_only(label_changes(frame, shape.key), [OP, *shape.columns, *also]) for frame in frames)

    def appended(self) -> Iterable[pl.DataFrame]:
        """The frames of a result that only appends, for a reader that cannot take a row back."""
        for frame in self.frames:
            if WEIGHT in frame.columns and (frame[WEIGHT] < 0).any():
                raise SqlError("the query has ended, as its view was replaced and some rows are gone; run it again")
            yield frame

    def result(self) -> Iterator[pl.DataFrame]:
        """Rows come as soon as they are certain: at once, unless they can change or must be sorted."""
        shape = self.shape
        frames = _consolidated(self.frames, shape.key) if shape.updating else self.appended()
        if shape.order and not self.endless and (gathered := gather_frames(frames, "sorting the result")):
            frames = [sort(pl.concat(gathered), shape.order)]
        for frame in frames:
            yield _only(frame, shape.columns)


def gather_frames(frames: Iterable[pl.DataFrame], what: str, copies: int = 3) -> list[pl.DataFrame]:
    """All the frames, as far as the memory limit allows."""
    gathered, size_bytes = [], 0
    for frame in frames:
        gathered.append(frame)
        BUDGET.require(size_bytes := size_bytes + _size_bytes(frame), what, copies)
    return gathered


def _size_bytes(frame: pl.DataFrame) -> int:
    """Polars leaves out the view through which it holds each text."""
    return int(frame.estimated_size()) + CELL_BYTES * frame.height * frame.dtypes.count(pl.String())


def frame_of(columns: Mapping[str, SqlType], rows: Sequence[Sequence[object]]) -> pl.DataFrame:
    return pl.DataFrame(rows, schema={name: type_.dtype for name, type_ in columns.items()}, orient="row")


def _only(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Unlike `select`, it takes no name for a pattern."""
    return pl.DataFrame([frame.get_column(name) for name in names])


def _consolidated(frames: Iterable[pl.DataFrame], key: Sequence[str] | None) -> Iterator[pl.DataFrame]:
    """Changes are summed only once they outnumber the rows so far, so the cost follows the changes."""
    pending: list[pl.DataFrame] = []
    room, size_bytes = _LEAST_ROWS_TO_CONSOLIDATE, 0
    for frame in frames:
        pending.append(frame.sort(WEIGHT, maintain_order=True) if key is not None else frame)
        room -= frame.height
        size_bytes += _size_bytes(frame)
        if room < 0 or size_bytes > BUDGET.limit_bytes // 3:
            pending = [_net(pl.concat(pending), key)]
            BUDGET.require(size_bytes := _size_bytes(pending[0]), "a result whose rows can still change")
            room = max(pending[0].height, _LEAST_ROWS_TO_CONSOLIDATE)
    if pending:
        yield _net(pl.concat(pending), key)


def _net(changes: pl.DataFrame, key: Sequence[str] | None) -> pl.DataFrame:
    """The rows that are left, in their order of arrival. With a key, each step's removals must come first."""
    added = changes[WEIGHT] > 0
    if added.all():
        return changes
    if key is not None and not key:
        return changes.tail(1).filter(added.tail(1))
    names = [name for name in changes.columns if name != WEIGHT] if key is None else key
    rows = pl.DataFrame([changes[name].alias(f"c{number}") for number, name in enumerate(names)])
    if key is not None:
        return changes.filter(rows.select(pl.struct(pl.all()).is_last_distinct()).to_series() & added)
    # Of equal rows, the removals cancel the earliest.
    is_added = pl.col(WEIGHT)
    left = is_added & (is_added.cum_sum().over(rows.columns) > (~is_added).sum().over(rows.columns))
    return changes.filter(rows.with_columns(added).select(left).to_series())
