"""Kafka's protocol by hand, with kafka-python's encoders, for what no well-behaved client would send."""

import socket
import struct

from crc32c import crc32c
from kafka.protocol.consumer import FetchRequest, FetchResponse
from kafka.protocol.producer import ProduceRequest, ProduceResponse
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.memory_records import MemoryRecords

TIME_MS = 1_700_000_000_000


def batch(records, producer=(-1, -1, -1), codec=0):
    """Each record is a value, or (time, key, value, headers). A producer is its ID, epoch and first sequence."""
    builder = DefaultRecordBatchBuilder(2, codec, False, *producer, batch_size=1 << 30)
    for offset, record in enumerate(records):
        builder.append(offset, *(record if isinstance(record, tuple) else (TIME_MS, None, record, [])))
    return bytes(builder.build())


def resealed(batch, records=None, codec=0):
    """With other records, and a length and CRC that fit."""
    checked = bytes([0, batch[22] | codec]) + batch[23:61] + (batch[61:] if records is None else records)
    return struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, crc32c(checked)) + checked


def records_of(data):
    """As (offset, time, key, value, headers)."""
    found = []
    for one in MemoryRecords(bytes(data)):
        assert one.validate_crc()
        found += [(r.offset, r.timestamp, r.key, r.value, r.headers) for r in one]
    return found


def frame(request, version, correlation_id=7):
    request.API_VERSION = version
    request.with_header(correlation_id)
    return bytes(request.encode(header=True, framed=True))


def produce_request(topic, records, partition=0, acks=-1):
    return ProduceRequest(acks=acks, timeout_ms=1000, topic_data=[(topic, [(partition, records)])])


def fetch_request(topic, offsets, max_wait_ms=0, min_bytes=1, max_bytes=1 << 30, partition_bytes=1 << 20):
    """In version 4. `offsets` is by partition."""
    partitions = [(partition, offset, partition_bytes) for partition, offset in offsets.items()]
    return FetchRequest(max_wait_ms=max_wait_ms, min_bytes=min_bytes, max_bytes=max_bytes, topics=[(topic, partitions)])


class Client:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self._reader = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._reader.close()
        self.socket.close()

    def send(self, request, version, correlation_id=7):
        self.socket.sendall(frame(request, version, correlation_id))

    def receive(self):
        """The next frame without its length, or None once the server has closed the connection."""
        try:
            length = self._reader.read(4)
        except ConnectionResetError:
            return None
        return self._reader.read(int.from_bytes(length)) if length else None

    def reply(self, kind, version):
        return kind.decode(self.receive(), version=version, header=True)

    def ask(self, request, version):
        self.send(request, version)
        return self.reply(request.header.get_response_class(), version)

    def produce(self, topic, records, partition=0):
        """The error code and the first offset."""
        self.send(produce_request(topic, records, partition), 8)
        (answer,) = self.reply(ProduceResponse, 8).responses[0].partition_responses
        return answer.error_code, answer.base_offset

    def fetch(self, topic, offsets, **limits):
        self.send(fetch_request(topic, offsets, **limits), 4)
        return self.reply(FetchResponse, 4).responses[0].partitions
