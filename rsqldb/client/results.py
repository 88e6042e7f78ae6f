"""The results of the Python API: rows, final results and subscriptions."""

import html
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import polars as pl

from rsqldb.client.finalizer import close_when_dropped
from rsqldb.results.stream import ResultStream, frame_of, gather_frames
from rsqldb_storage.errors import Error

_FETCHED_ROWS = 1_000


class Row(tuple[Any, ...]):
    """A tuple whose values can also be had by name: `row["total"]`. `dict(row)` works too."""

    __slots__ = ()
    _places: ClassVar[dict[str, int]]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._places[key] if isinstance(key, str) else key)

    def keys(self) -> list[str]:
        return list(self._places)

    def __reduce__(self) -> tuple[Any, ...]:
        return _row, (self.keys(), tuple(self))


@lru_cache(256)
def _row_class(columns: tuple[str, ...]) -> type[Row]:
    return type("Row", (Row,), {"__slots__": (), "_places": {name: at for at, name in enumerate(columns)}})


def _row(columns: list[str], values: tuple[Any, ...]) -> Row:
    return _row_class(tuple(columns))(values)


class Change(NamedTuple):
    """One change to a query's result."""

    op: str
    """`+I` inserts and `-D` deletes; `-U` and `+U` are the old and the new row of an update."""
    row: Row


class Result:
    """The final result of a query. Iterate over it for its rows."""

    def __init__(self, result_stream: ResultStream) -> None:
        frames = gather_frames(result_stream.result(), "the result", copies=1)
        self._frame = (
            (pl.concat(frames) if frames[1:] else frames[0]) if frames else frame_of(result_stream.shape.columns, [])
        )
        self.warnings = list(result_stream.warnings)
        """What the result lacks: rows that were rejected, and the output of jobs that are not running."""

    @property
    def columns(self) -> list[str]:
        return self._frame.columns

    def to_polars(self) -> pl.DataFrame:
        return self._frame.clone()

    def to_arrow(self) -> Any:
        """A `pyarrow.Table`."""
        return self._frame.to_arrow()

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame`."""
        return self._frame.to_pandas()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Arrow's stream interface, by which pyarrow, Polars, DuckDB and others read a result."""
        return self._frame.__arrow_c_stream__(requested_schema)

    def _repr_html_(self) -> str:
        """The table that a notebook shows, with the warnings under it."""
        return self._frame._repr_html_() + "".join(f"<p>Warning: {html.escape(text)}</p>" for text in self.warnings)

    def __iter__(self) -> Iterator[Row]:
        return map(_row_class(tuple(self.columns)), self._frame.iter_rows())

    def __len__(self) -> int:
        return self._frame.height

    def __repr__(self) -> str:
        return repr(self._frame)


class Subscription:
    """The changes to a query's result: first for the data so far, then as more arrives, until it is closed."""

    def __init__(self, result_stream: ResultStream, connection: object) -> None:
        self._feed = result_stream
        self._connection = connection  # It would close if nothing referred to it.
        self._closer = close_when_dropped(self, result_stream.close)
        self._row = _row_class(tuple(result_stream.shape.columns))
        self._slices: Iterator[pl.DataFrame] = (
            part for frame in result_stream.changes() for part in frame.iter_slices(_FETCHED_ROWS)
        )
        self._fetched: deque[tuple[Any, ...]] = deque()

    @property
    def warnings(self) -> list[str]:
        """The latest warnings of what the changes lack, such as rows that were rejected."""
        return list(self._feed.warnings)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Change:
        if not (self._closer.alive and self.fetch()):
            raise StopIteration
        values = self._fetched.popleft()
        return Change(values[0], self._row(values[1:]))

    def ack(self) -> None:
        """Acknowledge every change that it has given so far."""
        raise Error("only a subscription with a name takes acknowledgements")

    @property
    def has_fetched(self) -> bool:
        """Whether the next change can be had without a wait."""
        return bool(self._fetched)

    def fetch(self) -> bool:
        """Wait until there is a next change. False if the subscription has ended."""
        while not self._fetched and (part := next(self._slices, None)) is not None:
            self._fetched.extend(part.rows())
        return bool(self._fetched)

    def close(self) -> None:
        """May be called from any thread."""
        self._closer.detach()
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
