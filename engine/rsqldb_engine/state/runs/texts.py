"""Copies texts out of shared buffers.

Polars keeps them as views, so a few rows can pin all the texts of their batch.
"""

import polars as pl

VIEW_BYTES = 16
_SLACK_BYTES = 64 << 10
_TEXTS = frozenset({pl.String, pl.Binary})
_PINNING = _TEXTS | {pl.List, pl.Array, pl.Struct, pl.Map}


def is_text(dtype: pl.DataType) -> bool:
    return type(dtype) in _TEXTS


def unpinned(frame: pl.DataFrame) -> pl.DataFrame:
    """The same rows, with texts copied where their buffers are mostly waste, or are so many that they slow things."""
    places = [place for place, dtype in enumerate(frame.dtypes) if type(dtype) in _PINNING]
    copies = [copy for place in places if (copy := _copy(frame.to_series(place))) is not None]
    return frame.with_columns(copies) if copies else frame


def _copy(column: pl.Series) -> pl.Series | None:
    dtype = column.dtype
    if is_text(dtype):
        buffers = column.to_arrow(compat_level=pl.CompatLevel.newest()).buffers()[2:]
        tight = sum(buffer.size for buffer in buffers) < 1.5 * column.estimated_size() + _SLACK_BYTES
        if tight and len(buffers) < 32 + len(column) // 512:
            return None
        # The oldest level has no views, so this puts the texts end to end in one buffer, which Polars then takes over.
        return pl.Series(column.name, column.to_arrow(compat_level=pl.CompatLevel.oldest()))
    encoded = column.to_frame().write_ipc_stream(None, compat_level=pl.CompatLevel.oldest())
    return pl.read_ipc_stream(encoded.getvalue()).to_series().rechunk()
