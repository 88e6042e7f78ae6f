"""A quick way past a resident run for the many probes that it has no rows for."""

import numpy as np

from rsqldb_engine.state.arrays import Indices
from rsqldb_engine.state.hashing import HASH_BITS, Hashes


class Presence:
    """One bit for each value of the hashes' leading bits. A test reads one byte, where a search reads twenty keys."""

    def __init__(self, hashes: Hashes) -> None:
        bits = len(hashes).bit_length() + 3
        self._shift = np.uint64(HASH_BITS - bits)
        present = np.zeros(1 << bits, np.bool_)
        present[(hashes >> self._shift).view(np.int64)] = True
        self._bytes = np.packbits(present, bitorder="little")

    def passing(self, hashes: Hashes) -> Indices:
        """Which of the hashes may be present."""
        bits = (hashes >> self._shift).view(np.int64)
        return np.flatnonzero(((self._bytes.take(bits >> 3) >> (bits.astype(np.uint8) & 7)) & 1).view(np.bool_))
