"""The parsers and byte primitives that all layers share."""

import numpy as np
import pytest

from rsqldb_storage.brokers.address import timeout_s
from rsqldb_storage.common import varints
from rsqldb_storage.common.quantities import duration_us, size_bytes
from rsqldb_storage.common.suggestions import did_you_mean
from rsqldb_storage.errors import SettingError


@pytest.mark.parametrize(
    ("text", "expected_us"),
    [("1.5 s", 1_500_000), (" 2MIN ", 120_000_000), ("250", 250_000), ("0.5 ms", 500), ("1 day", 86_400_000_000)],
)
def test_durations(text, expected_us):
    assert duration_us(text) == expected_us


@pytest.mark.parametrize(("text", "expected"), [("1.5 KiB", 1536), ("2mb", 2 << 20), ("7", 7)])
def test_sizes(text, expected):
    assert size_bytes(text) == expected


@pytest.mark.parametrize("text", ["", "-1 s", "1 parsec", "1e3", "9" * 19 + " d", "1.5.2"])
@pytest.mark.parametrize("parse", [duration_us, size_bytes])
def test_what_is_no_quantity_is_refused(parse, text):
    with pytest.raises(ValueError, match="such as"):
        parse(text)


def test_a_brokers_timeout_is_any_duration_of_a_second_or_more():
    assert timeout_s("1.5 s") == 1.5
    with pytest.raises(SettingError, match="from '1 s'"):
        timeout_s("30")


def test_a_suggestion_ignores_case():
    assert did_you_mean("ORDRES", ["users", "Orders"]) == "; did you mean 'Orders'?"
    assert did_you_mean("x", ["Orders"]) == ""


@pytest.mark.parametrize("bits", range(64))
def test_a_column_of_varints_equals_its_single_ones(bits):
    numbers = [0, 2**bits - 1, -(2**bits), min(2**bits, 2**63 - 1)]
    for some in (numbers[:3], numbers):
        written = varints.interleave([varints.column(np.array(some, np.int64))]).to_pylist()
        assert written == [varints.write(number) for number in some]
        assert [varints.read(data, 0, varints.LONG_BYTES) for data in written] == [
            (number, len(data)) for number, data in zip(some, written, strict=True)
        ]
