import contextlib
import json
import random
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest

from rsqldb_storage.codecs.rocketmq import batches, bodies, compression, frames, ids, properties, stored
from rsqldb_storage.codecs.rocketmq import signatures as acl
from rsqldb_storage.codecs.rocketmq.codes import MalformedError
from rsqldb_storage.messages import Messages, Values

PLAIN, ODD = ["a", "b", ":", ",", " ", "{", "}", "é"], ['"', "\\", "\n", "\0"]


def random_messages(seed):
    rng = random.Random(seed)
    count, letters = rng.choice([0, 1, 3, 200]), PLAIN + ODD * (seed % 2)

    def text():
        return "".join(rng.choices(letters, k=rng.randint(1, 3)))

    def column():
        odd = [b"", b"\xff\1", b"\2"] * (seed % 2)
        return Values.from_list(rng.choice([None, text(), text(), *odd]) for _ in range(count))

    separators = rng.choice([(",", ":"), (", ", ": ")])
    objects = [{text(): text() for _ in range(rng.randint(0, 2))} for _ in range(count)]
    headers = [json.dumps(item, ensure_ascii=False, separators=separators) if item else None for item in objects]
    return Messages(column(), column(), column(), Values.from_list(headers))


def rows(messages):
    *texts, headers = ([None] * len(messages) if c is None else c.to_list() for c in messages.text_columns[:4])
    return list(zip(*texts, [item and json.loads(item) for item in headers], strict=True))


def as_stored(values, texts, topic="t", ip="127.0.0.1", **fields):
    numbers = {"queue_id": 1, "offsets": np.arange(len(values)), "positions": 7, "born_ms": 5, "stored_ms": 6}
    return stored.encode(topic, values, texts, host=ids.pack_host(ip, 256), **(numbers | fields))


@pytest.mark.parametrize("seed", range(60))
def test_messages_come_back_from_both_layouts(seed):
    messages = random_messages(seed)
    texts = properties.of_messages(messages)
    batch = batches.decode(batches.encode(messages.values, texts))
    assert rows(properties.to_messages(batch.bodies, batch.properties)) == rows(messages)
    topic, ip = [("t", "127.0.0.1"), ("t" * 200, "::1"), ("t" * 127, "::1")][seed % 3]
    pulled = stored.decode(as_stored(messages.values, texts, topic, ip))
    assert rows(properties.to_messages(pulled.bodies, pulled.properties)) == rows(messages)
    assert pulled.offsets.tolist() == list(range(len(messages)))
    assert (pulled.born_ms == 5).all() and (pulled.stored_ms == 6).all()


def test_a_batch_is_laid_out_as_java_does():
    messages = Messages.of(["hi"], ["k"])
    expected = struct.pack(">5i", 31, 0, 0, 0, 2) + b"hi\0\7KEYS\1k\2"
    assert batches.encode(messages.values, properties.of_messages(messages)) == expected


@pytest.mark.parametrize("seed", range(40))
def test_columns_of_properties_agree_with_reading_each_alone(seed):
    rng = random.Random(seed)
    pieces = ["KEYS\1", "TAGS\1", "a\1b\2", "\1", "\2", "\2", "x", *ODD * (seed % 2)]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 8))) for _ in range(rng.choice([1, 2, 30]))]
    expected = [
        (b"v", *(p.pop(n, "").encode() or None for n in ("KEYS", "TAGS")), p or None)
        for p in map(properties.parse, texts)
    ]
    assert rows(properties.to_messages(Values.repeat("v", len(texts)), Values.from_list(texts))) == expected


@pytest.mark.parametrize(("header", "fault"), [({"a": "\2"}, "U\\+0002"), ({"a": "x" * 40000}, "allows 32767")])
def test_headers_that_do_not_fit_are_refused(header, fault):
    messages = Messages(Values.from_list(["v"]), headers=Values.from_list([json.dumps(header)]))
    with pytest.raises(MalformedError, match=fault):
        batches.encode(messages.values, properties.of_messages(messages))


@pytest.mark.parametrize("is_binary", [True, False])
def test_frames_come_back_however_they_are_cut(is_binary):
    command = frames.Command(310, {"i": "a\1é😀\2", "e": "3"}, b"body", "why", -7, 2, is_binary=is_binary)
    reader = frames.FrameReader()
    assert [got for byte in frames.encode(command) * 2 for got in reader.feed(bytes([byte]))] == [command] * 2


def test_a_frame_past_the_limit_is_refused_by_its_first_bytes():
    with pytest.raises(MalformedError, match="the limit is 100"):
        list(frames.FrameReader(100).feed(frames.encode(frames.Command(1, body=bytes(200)))[:8]))


def test_bodies_may_have_numbers_and_queues_as_keys():
    text = b'{"a":{0:"h:1",-1:"{1:2}"},"b":{{"brokerName":"x","queueId":2,"topic":"t"}:{"n":3}},"c":[{"d":1},2]}'
    value = {"a": {"0": "h:1", "-1": "{1:2}"}, "b": {bodies.Key("t", "x", 2): {"n": 3}}, "c": [{"d": 1}, 2]}
    assert bodies.loads(text) == value
    assert bodies.dumps(value | {"a": {0: "h:1", -1: "{1:2}"}}) == text


@pytest.mark.parametrize(("codec", "sys_flag"), [("zlib", 1), ("lz4", 0x101), ("zstd", 0x201), ("zlib", 0x301)])
def test_compressed_bodies_unpack_within_a_bound(codec, sys_flag):
    plain = b"abc" * 10000
    packed = zlib.compress(plain) if codec == "zlib" else pa.compress(plain, codec, asbytes=True)
    assert compression.unpack(packed, sys_flag, len(plain)) == plain
    with pytest.raises(MalformedError, match="more than 29999"):
        compression.unpack(packed, sys_flag, len(plain) - 1)
    with pytest.raises(MalformedError, match="damaged"):
        compression.unpack(packed[:-9], sys_flag)
    body = as_stored(Values.from_list([packed, b"damaged"]), Values.repeat("", 2), sys_flags=sys_flag)
    assert stored.unpacked(stored.decode(body)).bodies.to_list() == [plain, b"damaged"]


def test_a_batch_that_is_stored_whole_is_taken_apart():
    inner = batches.encode(Values.from_list("abc"), Values.repeat("", 3))
    numbers = {"sys_flags": np.array([192, 0]), "offsets": np.array([4, 7])}
    pulled = stored.unpacked(stored.decode(as_stored(Values.from_list([inner, "d"]), Values.repeat("", 2), **numbers)))
    assert (pulled.bodies.to_list(), pulled.offsets.tolist()) == ([b"a", b"b", b"c", b"d"], [4, 5, 6, 7])


def test_a_signature_covers_fields_and_body():
    request = frames.Command(10, {"topic": "t"}, b"x")
    acl.sign(request, "me", "secret")
    assert acl.is_signed_with(request, "secret") and not acl.is_signed_with(request, "other")
    assert not acl.is_signed_with(frames.Command(10, request.fields, b"y"), "secret")
    assert not acl.is_signed_with(frames.Command(10, request.fields | {"topic": "u"}, b"x"), "secret")


def test_a_message_id_holds_host_and_position():
    assert ids.message_id(ids.pack_host("127.0.0.1", 10911), 255) == "7F00000100002A9F00000000000000FF"
    assert ids.position_of("7F00000100002A9F00000000000000FF") == 255
    with pytest.raises(MalformedError):
        ids.position_of("7F")


def decoders():
    messages = Messages.of(["one", "two"], ["k", None], ["t", "u"])
    texts = properties.of_messages(messages)
    for is_binary in (True, False):
        frame = frames.encode(frames.Command(10, {"topic": "t", "n": "1"}, b"x", "r", is_binary=is_binary))
        yield frame, lambda data: [frames.encode(c.reply(0, c.fields)) for c in frames.FrameReader().feed(data)]
    yield batches.encode(messages.values, texts), lambda data: properties.to_messages(*batches.decode(data)[:2])
    yield as_stored(messages.values, texts), lambda d: properties.to_messages(*stored.unpacked(stored.decode(d))[:2])
    yield bodies.dumps({"a": {0: "x"}, "b": {bodies.Key("t", "b", 1): [1]}}), bodies.loads
    yield zlib.compress(b"abc" * 50), lambda data: compression.unpack(data, 1)
    yield pa.compress(b"abc" * 50, "lz4", asbytes=True), lambda data: compression.unpack(data, 0x101)
    yield pa.compress(b"abc" * 50, "zstd", asbytes=True), lambda data: compression.unpack(data, 0x201)


@pytest.mark.parametrize(("sound", "decode"), list(decoders()), ids=range(8))
def test_damaged_bytes_raise_nothing_but_the_one_error(sound, decode):
    rng, decoded = random.Random(len(sound)), 0
    for _ in range(800):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([1, 1, 1, 0, 4])] = [rng.choice([0, 1, 2, 255, 128, rng.randrange(256)])]
        with contextlib.suppress(MalformedError):
            decode(bytes(data))
            decoded += 1
    assert decoded < 800


def test_a_json_header_may_have_only_white_space_around_it():
    def frame(header):
        return (4 + len(header)).to_bytes(4, "big") + len(header).to_bytes(4, "big") + header

    assert frames.decode(frame(b' {"code":7}\r\n')).code == 7
    with pytest.raises(MalformedError, match="something follows"):
        frames.decode(frame(b'{"code":7} {}'))
