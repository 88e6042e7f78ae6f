"""The members of nested types."""

import polars as pl


def instance(dtype: object) -> pl.DataType:
    """Polars may give a nested type's member as a class, on which `match` would fail."""
    member = dtype() if isinstance(dtype, type) else dtype
    assert isinstance(member, pl.DataType)
    return member
