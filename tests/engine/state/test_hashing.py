"""Stored state is sorted by these hashes, so they may never change."""

import math

import numpy as np
import polars as pl
import pytest

from rsqldb_engine.state import bloom
from rsqldb_engine.state.hashing import hash_rows, mix
from tests.engine.state.model import VALUES

PINNED = {
    "bool": 2903021722,
    "int8": 2575097739,
    "int64": 3389864916,
    "small": 1480854871,
    "int128": 3041455482,
    "float32": 3310985097,
    "float64": 3053406115,
    "decimal": 1901737434,
    "string": 546283374,
    "binary": 2279019588,
    "date": 3758405642,
    "time": 2291069971,
    "timestamp": 3073749753,
    "instant": 2468049647,
    "interval": 2063091557,
    "null": 2833804842,
    "array": 1833579049,
    "row": 375122377,
    "nested": 4195725518,
    "map": 223510674,
}


def hashes(values, dtype=None):
    return hash_rows(pl.DataFrame([pl.Series("k", values, dtype)]), ["k"]).tolist()


@pytest.mark.parametrize("name", VALUES)
def test_hashes_are_those_of_the_first_release(name):
    dtype, values = VALUES[name]
    assert sum(hashes([*values, None], dtype)) % 2**32 == PINNED[name]


@pytest.mark.parametrize("name", VALUES)
def test_a_hash_does_not_depend_on_the_rest_of_the_batch(name):
    dtype, values = VALUES[name]
    frame = pl.DataFrame([pl.Series("k", [None, *values], dtype)])
    alone = [hashes([value], dtype)[0] for value in [None, *values]]
    assert hash_rows(frame.vstack(frame).slice(1), ["k"]).tolist() == alone[1:] + alone


def test_the_first_hash_is_that_of_splitmix64():
    assert hashes([0]) == [0xE220A8397B1DCDAF]


def test_values_that_sql_groups_together_hash_alike():
    assert hashes([0.0, math.nan]) == hashes([-0.0, -math.nan])
    assert hashes([-3, None], pl.Int8) == hashes([-3, None], pl.Int64)


def test_columns_do_not_cancel_each_other():
    pairs = pl.DataFrame({"a": [0, 1, 1, 2, None, 0], "b": [0, 1, 2, 1, 0, None]})
    assert len(set(hash_rows(pairs, ["a", "b"]).tolist())) == 6


def test_a_bloom_filter_passes_its_keys_and_few_others():
    keys = mix(np.arange(502_000, dtype=np.uint64)) >> np.uint64(11)
    words = bloom.empty(2000, 0)
    bloom.add(words, keys[:2000])
    passed = bloom.might_contain(words, keys)
    assert passed[:2000].tolist() == list(range(2000))
    assert len(passed) - 2000 < 200
    assert int(words.sum()) % 2**32 == 806433619  # Filters are stored, too.
