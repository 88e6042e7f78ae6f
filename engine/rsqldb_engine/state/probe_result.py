"""The result of a look-up in indexed state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.core.arrays import Indices, Mask, gather


@dataclass(frozen=True, eq=False)
class ProbeResult:
    rows: pl.DataFrame
    probe: Indices
    """Which probe each row answers."""
    addresses: Indices
    """Where each row is, for `IndexedState.delete`. They are valid until the next insert, within the step."""
    generation: int

    def __len__(self) -> int:
        return len(self.probe)

    def take(self, indices: NDArray[Any] | pl.Series) -> "ProbeResult":
        which = indices.to_numpy() if isinstance(indices, pl.Series) else indices
        return ProbeResult(gather(self.rows, which), self.probe[which], self.addresses[which], self.generation)

    def filter(self, mask: Mask | pl.Series) -> "ProbeResult":
        """Keep the rows where `mask` is true; NULL is not."""
        if isinstance(mask, pl.Series):
            mask = (mask.fill_null(False) if mask.has_nulls() else mask).to_numpy()
        return self if mask.all() else self.take(np.flatnonzero(mask))
