"""Bloom filters over key hashes, one for each block of a run on disk.

A false hit costs reading a block, and one batch may ask for 100,000 keys, so they are made for about one false hit in
10,000. A key sets six bits in each of two words, so that a test reads little memory.
"""

import numpy as np

from rsqldb_engine.state.arrays import Indices
from rsqldb_engine.state.hashing import Hashes, mix

_BITS_PER_KEY = 24
_SPREADS = np.uint64(0xD6E8FEB86659FD93), np.uint64(0xA0761D6478BD642F)


def _three_bit_patterns() -> Hashes:
    random, one = mix(np.arange(4096, dtype=np.uint64)), np.uint64(1)
    first, second, third = (one << ((random >> np.uint64(shift)) & np.uint64(63)) for shift in (0, 6, 12))
    patterns: Hashes = first | second | third
    return patterns


_PATTERNS = _three_bit_patterns()


def build(hashes: Hashes) -> Hashes:
    """The filter of one block, in which equal hashes are mostly neighbours."""
    hashes = hashes[np.append(True, hashes[1:] != hashes[:-1])]
    words = np.zeros(len(hashes) * _BITS_PER_KEY // 64 + 1, np.uint64)
    for spread in _SPREADS:
        np.bitwise_or.at(words, *_bits(hashes, spread, len(words)))
    return words


def passing(words: Hashes, word_starts: Indices, blocks: Indices, hashes: Hashes) -> Indices:
    """Which of the hashes may be in their blocks. `words` has all the filters end to end."""
    passed = np.arange(len(hashes))
    starts, sizes = word_starts[blocks], np.diff(word_starts)[blocks]
    for spread in _SPREADS:
        word, pattern = _bits(hashes, spread, sizes)
        (left,) = (words[starts + word] & pattern == pattern).nonzero()
        passed, hashes, starts, sizes = passed[left], hashes[left], starts[left], sizes[left]
    return passed


def _bits(hashes: Hashes, spread: np.uint64, size: int | Indices) -> tuple[Indices, Hashes]:
    # A product's top bits depend on all of the hash, whose own top bits are alike within a block.
    bits = ((hashes * spread) >> np.uint64(20)).view(np.int64)
    return ((bits >> 24) * size) >> 20, _PATTERNS[bits & 4095] | _PATTERNS[(bits >> 12) & 4095]
