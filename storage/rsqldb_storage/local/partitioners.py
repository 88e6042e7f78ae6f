"""The partitioners, which map a key to a shard."""

from typing import Literal, TypeAlias

import numpy as np

from rsqldb_storage.common.values import Integers, Values

Partitioner: TypeAlias = Literal["murmur2", "polynomial"]
"""A topic keeps the one that it was created with. Release 0.1.0 had only the polynomial hash."""


def shards_of(keys: Values, count: int, partitioner: Partitioner) -> Integers:
    if partitioner == "murmur2":
        return murmur2_partitions(keys, count)
    return (keys.hashes() % np.uint64(count)).astype(np.int64)


def murmur2_partitions(keys: Values, count: int) -> Integers:
    """Each key's partition, as Kafka's Java client chooses it: MurmurHash2, with Kafka's seed, without its sign."""
    factor = np.uint32(0x5BD1E995)
    order = np.argsort(-keys.lengths(), kind="stable")  # Longest first, so that each round works on a prefix.
    lengths, starts = keys.lengths()[order], keys.offsets[:-1][order]
    padded = np.concatenate((keys.data, np.zeros(3, np.uint8)))
    words = np.ndarray(len(keys.data), "<u4", padded, strides=(1,))
    hashes = np.uint32(0x9747B28C) ^ lengths.astype(np.uint32)
    places = np.arange(0, lengths[0] - 3, 4)
    for place, rows in zip(places.tolist(), (-lengths).searchsorted(-places - 3).tolist(), strict=True):
        word = words[starts[:rows] + place] * factor
        hashes[:rows] = (hashes[:rows] * factor) ^ ((word ^ (word >> 24)) * factor)
    rest = lengths & 3
    tail = words[starts + lengths - rest] & ((1 << 8 * rest) - 1).astype(np.uint32)
    hashes = np.where(rest > 0, (hashes ^ tail) * factor, hashes)
    hashes = (hashes ^ (hashes >> 13)) * factor
    partitions = np.empty(len(keys), np.int64)
    partitions[order] = ((hashes ^ (hashes >> 15)) & 0x7FFFFFFF) % count
    return partitions
