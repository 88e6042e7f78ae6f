"""Change events of any shape give rows or a reject, whatever else is in their batch."""

import json
import random

import polars as pl
import pytest

from rsqldb_engine.formats.cdc.logical_types import NAMES
from tests.engine.formats.decoding import decode

DTYPES = [
    *(pl.Boolean, pl.Int8, pl.Int64, pl.Float64, pl.Decimal(9, 2), pl.String, pl.Binary, pl.Date, pl.Time),
    *(pl.Datetime("us"), pl.Datetime("us", "UTC"), pl.Duration("us"), pl.List(pl.Date), pl.Struct({"a": pl.Time})),
    pl.Map(pl.String, pl.Int32),
]
VALUES = [
    *(
        None,
        True,
        0,
        -1,
        1.5,
        1e300,
        86_400_000_000,
        2**63 - 1,
        -(2**63),
        10**30,
        "",
        "=",
        "1284",
        "B88=",
        "é",
        "\ud800",
    ),
    *(
        "/" * 60,
        "P1Y2M3DT4H5M6.78S",
        "P9999999999Y0M0DT0H0M0S",
        "2025-01-31Z",
        "[1]",
        '{"a": 1}',
        [],
        [1, "x"],
        [[]],
        {},
    ),
    *({"a": 1}, {"scale": 2, "value": "AQ=="}, {"scale": -(2**63), "value": "AQ=="}, {"scale": "x", "value": 1}),
]


def messages(chance, format_name):
    def any_value():
        return chance.choice(VALUES)

    def mostly(value):
        return value if chance.random() < 0.9 else any_value()

    def row():
        return mostly({"v": any_value()})

    for _ in range(12):
        parameters = mostly({"scale": mostly("2"), "length": mostly("9")})
        field = {"field": "v", "type": "bytes", "name": mostly(chance.choice(sorted(NAMES))), "parameters": parameters}
        field = chance.choice([field, field, {"field": "v", "type": "array", "items": mostly(field)}])
        schema = mostly({"type": "struct", "fields": mostly([{"field": "after", "type": "struct", "fields": [field]}])})
        for _ in range(6):
            if format_name == "debezium-json":
                event = {"before": row(), "after": row(), "op": mostly(chance.choice("ccudt"))}
                yield mostly(chance.choice([event, *[{"schema": schema, "payload": mostly(event)}] * 3]))
            elif format_name == "canal-json":
                kind = mostly(chance.choice(["INSERT", "UPDATE", "DELETE", "TRUNCATE"]))
                yield mostly({"data": mostly([row()]), "old": mostly([row()]), "type": kind, "mysqlType": any_value()})
            else:
                yield mostly({"data": row(), "old": row(), "type": mostly(chance.choice(["insert", "update"]))})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format_name", ["debezium-json", "canal-json", "maxwell-json"])
def test_a_message_reads_the_same_in_any_batch(format_name, dtype):
    chance = random.Random(f"{format_name} {dtype}")
    texts = list(map(json.dumps, messages(chance, format_name)))
    key = ("v",) if chance.random() < 0.5 else ()

    def read(some):
        return decode({"v": dtype}, some, {"format": format_name}, key=key, deleted="gone", zone="Asia/Tokyo")

    assert read(texts) == [result for start in range(0, len(texts), 9) for result in read(texts[start : start + 9])]
