"""The decoders and encoders, with kafka-python's as the oracle, and fuzzed."""

import json
import random
import struct
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from kafka.protocol.admin import CreateTopicsRequest
from kafka.protocol.consumer import JoinGroupRequest
from kafka.protocol.metadata import MetadataRequest

from rsqldb_server.protocols.common.rows import pack_headers
from rsqldb_server.protocols.kafka import apis
from rsqldb_server.protocols.kafka.codec import batches, frames, headers
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_server.protocols.kafka.codec.compression import Unpacker
from rsqldb_server.protocols.kafka.codec.records import Body, _record_bounds
from rsqldb_storage.common import varints
from rsqldb_storage.messages import Messages, Values
from tests.server.protocols.kafka import raw

CODECS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
NAMES = ["trace", "", "größe", 'q"', "$own", "$kafka.headers", "rsqldb.tag", "rsqldb.keys"]
PLAIN_TEXTS = [b"", b"a", "東京".encode(), b"x" * 200, b"{a:1},"]
ODD_TEXTS = [None, b"\xff", b'"', b"\\", b"a\nb", b"\xe6\x9d"]


def decoded(batch, limit_bytes=1 << 20):
    return batches.decode([batches.unpack(batch, Unpacker(limit_bytes))], now_ms=5)


def fetched(messages, max_bytes=1 << 30):
    times = np.zeros(len(messages), np.int64) if messages.times is None else messages.times
    stored = replace(messages, times=times, offsets=np.arange(len(messages)))
    return raw.records_of(b"".join(batches.encode(stored, 0, len(messages), max_bytes)[0]))


def random_records(rng):
    def blob():
        return rng.choice([None, rng.randbytes(rng.choice([0, 1, 55, 63, 64, 8190, 8192]))])

    names, texts = rng.choices(NAMES, k=rng.randrange(3)), PLAIN_TEXTS + ODD_TEXTS * (rng.random() < 0.3)
    is_mixed, has_keys, spread_ms = rng.random() < 0.2, rng.random() < 0.5, rng.choice([1, 100, 2**62])
    return [
        (
            rng.randrange(spread_ms),
            blob() if has_keys else None,
            blob(),
            [(name, rng.choice(texts)) for name in (rng.choices(NAMES, k=rng.randrange(3)) if is_mixed else names)],
        )
        for _ in range(rng.choice([1, 2, 20, 40, 70]))
    ]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        filler = rng.choice([rng.randbytes(1), b"\0", b"\x01", b"\xff" * rng.randint(1, 11), b"\x7f\xff\xff\xff", b""])
        data[at : at + rng.choice([0, 1, len(filler)])] = filler
    return bytes(data)


def test_random_batches_come_back_as_they_were():
    def comparable(records):  # The tag and the index keys come back after the other headers.
        return [(*r[:3], [h for h in r[3] if h[0][:7] != "rsqldb."], sorted(map(repr, r[3]))) for r in records]

    for seed in range(300):
        records = random_records(random.Random(seed))
        messages = decoded(raw.batch(records))
        assert messages.values.to_list() == [value for _, _, value, _ in records], seed
        assert comparable(record[1:] for record in fetched(messages)) == comparable(records), seed


def test_headers_in_columns_are_those_of_single_records():
    for seed in range(80):
        records = random_records(random.Random(seed))
        together, alone = decoded(raw.batch(records)), [decoded(raw.batch([record])) for record in records[:20]]
        for one, other in zip(together.text_columns, Messages.concat(alone).text_columns, strict=True):
            absent = Values.repeat(None, len(alone))
            assert (one or absent).to_list()[: len(alone)] == (other or absent).to_list(), seed


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (b'{"a":"1","$mqtt.qos":"1","":"","b":"$"}', [("a", b"1"), ("", b""), ("b", b"$")]),
        (b'{"$mqtt.qos":"1"}', []),
        (b'{"a": "\\u00e9\\"", "n": 5, "z": null}', [("a", 'é"'.encode()), ("n", b"5"), ("z", None)]),
        (b'{"a":"changed","$kafka.headers":"AgJhAv8="}', [("a", b"changed")]),
        (b'{"a":"1","$kafka.headers":"???"}', [("a", b"1")]),
        (b"{}", []),
        (b"[" * 5000, [("rsqldb.headers", b"[" * 5000)]),
    ],
    ids=range(7),
)
def test_headers_that_were_written_in_another_way(stored, shown):
    messages = Messages(
        Values.repeat("v", 2), tags=Values.from_list([None, "t"]), headers=Values.from_list([stored, None])
    )
    assert [record[4] for record in fetched(messages)] == [shown, [("rsqldb.tag", b"t")]]


@pytest.mark.parametrize("name_bytes", [0, 63, 64, 8191, 8192])
@pytest.mark.parametrize("text_bytes", [0, 64, 8191, 8192, 2**20 - 1, 2**20])
def test_plain_headers_of_any_length_are_fetched(name_bytes, text_bytes):
    objects = [{"n" * name_bytes: "t" * text_bytes, "a": ""}, {}, {"b": "1"}]
    messages = Messages(Values.repeat("v", 3), headers=Values.from_list(map(pack_headers, objects)))
    assert [record[4] for record in fetched(messages)] == [[(k, v.encode()) for k, v in o.items()] for o in objects]


@pytest.mark.parametrize("count", [63, 64, 200])
def test_a_count_of_headers_may_take_two_bytes(count):
    records = [(1, b"k", b"v", [(f"h{n}", b"x") for n in range(length)]) for length in (count, 1)]
    assert [record[1:] for record in fetched(decoded(raw.batch(records)))] == records


def test_varints_in_columns_are_those_written_singly():
    edges = [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)]
    for numbers in [*([number] for number in edges), *(edges[:stop] for stop in range(2, 250, 7)), [-(2**63), 0]]:
        singly = [varints.write(number) for number in numbers]
        assert varints.interleave([varints.column(np.array(numbers))]).to_pylist() == singly
        bounds = np.cumsum([0, *map(len, singly)])
        found, ends = varints.VarintReader(b"".join(singly) + varints.PADDING).read(bounds[:-1], varints.LONG_BYTES)
        assert (found.tolist(), ends.tolist()) == (numbers, bounds[1:].tolist())


def test_headers_that_json_cannot_hold_are_still_readable():
    record = (1, None, b"v", [("a", b"1"), ("a", b"2"), ("raw", b"\xff"), ("null", None)])
    texts = json.loads(decoded(raw.batch([record])).headers[0])
    assert texts.pop(headers.EXACT)
    assert texts == {"a": "2", "raw": "\ufffd", "null": ""}


def test_a_record_without_a_time_gets_that_of_the_write():
    assert decoded(raw.batch([(-1, None, b"v", [])])).times.tolist() == [5]


def test_a_reply_is_cut_to_its_room_but_has_one_record():
    messages = Messages.of([b"x" * 93] * 10)
    assert [len(fetched(messages, room)) for room in (0, 366, 367)] == [1, 2, 3]


@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_that_unpacks_past_the_limit_is_refused(codec):
    plain = raw.batch([bytes(600_000)])
    batch, unpacker = (
        raw.resealed(plain, pa.compress(plain[61:], codec, asbytes=True), CODECS[codec]),
        Unpacker(1 << 20),
    )
    assert batches.decode([batches.unpack(batch, unpacker)], 0).values[0] == bytes(600_000)
    with pytest.raises(RefusedError) as raised:
        batches.unpack(batch, unpacker)
    assert raised.value.code == Code.MESSAGE_TOO_LARGE


@pytest.mark.parametrize("few", [0, 100], ids=["in columns", "one by one"])
def test_fuzzed_batches_are_refused_or_read_as_the_oracle_reads_them(few, monkeypatch):
    monkeypatch.setattr("rsqldb_server.protocols.kafka.codec.records.FEW", few)
    rng, taken = random.Random(1), 0
    samples = [
        raw.batch([(n, b"key", b"value", [("h", b"%d" % n)] * count) for n in range(length)])
        for count, length in ((0, 3), (2, 2), (1, 9))
    ]
    for _ in range(4000):
        sample = rng.choice(samples)
        batch = raw.resealed(sample, mutated(rng, sample[61:]))
        try:
            messages = decoded(batch)
        except RefusedError:
            continue
        records = batch[61:]
        starts = _record_bounds(records, [Body(records, len(messages))])[:-1].tolist()
        if any(records[varints.read(records, start)[1]] > 127 for start in starts):
            continue  # The oracle reads a record's byte of attributes as a varint.
        assert [record[2:] for record in fetched(messages)] == [record[2:] for record in raw.records_of(batch)]
        taken += 1
    assert taken > 100


@pytest.mark.parametrize("codec", CODECS)
def test_fuzzed_compression_and_batch_headers_raise_nothing_else(codec):
    rng, plain, refused = random.Random(2), raw.batch([b"text " * 30] * 5), 0
    packed = raw.resealed(plain, pa.compress(plain[61:], codec, asbytes=True), CODECS[codec])
    for _ in range(1000):
        try:
            decoded(rng.choice([raw.resealed, bytes])(mutated(rng, packed)))
        except RefusedError:
            refused += 1
    assert refused > 500


def test_fuzzed_requests_are_malformed_or_can_be_refused():
    requests = [
        (raw.produce_request("t", b"records"), (3, 9)),
        (raw.fetch_request("t", {0: 1, 1: 2}), (4,)),
        (MetadataRequest(topics=[MetadataRequest.MetadataRequestTopic(name="t")]), (1, 12)),
        (JoinGroupRequest(group_id="g", protocols=[("range", b"data")]), (0, 7)),
        (CreateTopicsRequest(topics=[("t", 1, 1, [(0, [1])], [("a", "b")])]), (2, 7)),
    ]
    samples = [raw.frame(request, version) for request, versions in requests for version in versions]
    rng, taken = random.Random(3), 0
    for _ in range(10_000):
        try:
            request = frames.decode_request(mutated(rng, rng.choice(samples)))
        except ValueError:
            continue
        taken += 1
        if request.body is not None:
            frames.encode_reply(request, apis.refusal(request, {"error_code": 35}))
    assert 500 < taken < 9000


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"\xff" * 1_000_000, "Invalid value"),
        (b"\xfe\xff\xff\xff\x07\x01\x00", "past the end"),
        (b"\xfe\xff\xff\xff\x07" + b"\x01\x00" * 1_000_000, "too many entries"),
        (b"\x02\x00\x00\x00\x00\x00\x00", "name is null"),
        (b"\x02\xc1\xb8\x02" + b"a" * 40_000 + bytes(5), "name is too long"),
    ],
    ids=["endless varint", "huge count", "many entries", "null", "long string"],
)
def test_lengths_that_would_take_long_are_refused(body, reason):
    with pytest.raises(ValueError, match=reason):
        frames.decode_request(struct.pack(">ihhihb", 0, frames.key_of("Metadata"), 9, 1, 0, 0) + body)
