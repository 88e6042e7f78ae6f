"""The Bloom filter of a run, over its keys' hashes.

On disk a false hit costs reading a block, and one batch may ask for 100,000 keys, so it is made for at most one false
hit in 10,000. A key sets six bits in each of two nearby words. These follow its hash's leading bits, so that sorted
hashes go through the filter from front to back.
"""

from typing import NamedTuple

import numpy as np

from rsqldb_engine import native
from rsqldb_engine.core.arrays import Indices
from rsqldb_engine.state.hashing import HASH_BITS, Hashes, mix

_LEAST_BITS_PER_KEY, _MAX_BITS_PER_KEY = 24, 64
_SHARE_OF_RUN = 1 / 64
_NEIGHBOURS = 64
_PLACE_BITS = 30


def _three_bit_patterns() -> Hashes:
    random, one = mix(np.arange(4096, dtype=np.uint64)), np.uint64(1)
    first, second, third = (one << ((random >> np.uint64(shift)) & np.uint64(63)) for shift in (0, 6, 12))
    patterns: Hashes = first | second | third
    return patterns


_PATTERNS = _three_bit_patterns()


class BloomProbe(NamedTuple):
    """What some hashes look like in a filter of any size."""

    places: Indices
    first_bits: Hashes
    random: Indices

    @staticmethod
    def of(hashes: Hashes) -> "BloomProbe":
        random = mix(hashes).view(np.int64)
        return BloomProbe(hashes.view(np.int64) >> (HASH_BITS - _PLACE_BITS), _six_bits(random), random >> 24)


def empty(keys: int, run_bytes: int) -> Hashes:
    """Wide rows can afford a larger filter, and need one, as they make for more runs."""
    bits = min(max(int(8 * run_bytes * _SHARE_OF_RUN), keys * _LEAST_BITS_PER_KEY), keys * _MAX_BITS_PER_KEY)
    return np.zeros((bits // (64 * _NEIGHBOURS) + 1) * _NEIGHBOURS, np.uint64)


def add(words: Hashes, hashes: Hashes) -> None:
    if native.library is not None:
        native.call("add_to_filter", words, len(words), hashes, len(hashes), _PATTERNS)
        return
    marks = BloomProbe.of(hashes)
    first = (marks.places * len(words)) >> _PLACE_BITS
    np.bitwise_or.at(words, first, marks.first_bits)
    np.bitwise_or.at(words, *_second(first, marks.random))


def might_contain(words: Hashes, marks: BloomProbe) -> Indices:
    """Which of the hashes may have been added."""
    first = (marks.places * len(words)) >> _PLACE_BITS
    (passed,) = (words[first] & marks.first_bits == marks.first_bits).nonzero()
    second, bits = _second(first[passed], marks.random[passed])
    confirmed: Indices = passed[words[second] & bits == bits]
    return confirmed


def _second(first: Indices, random: Indices) -> tuple[Indices, Hashes]:
    return first ^ ((random >> 24) & (_NEIGHBOURS - 1)), _six_bits(random)


def _six_bits(random: Indices) -> Hashes:
    bits: Hashes = _PATTERNS[random & 4095] | _PATTERNS[(random >> 12) & 4095]
    return bits
