"""Two clients: paho, as users have it, and one that sends exactly the packets of version 5 that a test gives it."""

import queue
import socket

import mqtt5
from mqtt5 import QoS
from paho.mqtt import client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from rsqldb_server.protocols.mqtt.packets.codec import frame_bytes

TIMEOUT_S = 60
VERSIONS = {"3.1.1": paho.MQTTv311, "5": paho.MQTTv5, "3.1": paho.MQTTv31}


class Paho:
    def __init__(self, server, client_id="", version="5", keep=False, login=None, will=None, ca_file=None):
        self.messages, self._answers = queue.Queue(), queue.Queue()
        old = {} if version == "5" else {"clean_session": not keep}
        self.client = client = paho.Client(
            paho.CallbackAPIVersion.VERSION2, client_id, protocol=VERSIONS[version], reconnect_on_failure=False, **old
        )
        client.on_message = lambda _, __, message: self.messages.put(message)
        client.on_connect = lambda _, __, flags, code, ___: self._answers.put((flags.session_present, code))
        client.on_subscribe = client.on_unsubscribe = lambda _, __, ___, codes, ____: self._answers.put(codes)
        if login:
            client.username_pw_set(*login)
        if will:
            client.will_set(*will)
        if ca_file:
            client.tls_set(str(ca_file))
        properties = Properties(PacketTypes.CONNECT)
        properties.SessionExpiryInterval = 3600 * keep
        new = {"clean_start": not keep, "properties": properties} if version == "5" else {}
        client.connect("127.0.0.1", server.ports["mqtt"], **new)
        client.loop_start()
        self.is_resumed, self.code = self._answers.get(timeout=TIMEOUT_S)

    def reconnect(self):
        """Once the server is back. After an attempt that fails, paho would publish again what it has released."""
        self.client.loop_stop()
        self.client.reconnect()
        self.client.loop_start()
        assert self._answers.get(timeout=TIMEOUT_S)[0]

    def subscribe(self, pattern, qos=2):
        self.client.subscribe(pattern, qos)
        return self._answers.get(timeout=TIMEOUT_S)[0]

    def unsubscribe(self, pattern):
        self.client.unsubscribe(pattern)
        self._answers.get(timeout=TIMEOUT_S)

    def publish(self, name, payload, qos=1, **options):
        sent = self.client.publish(name, payload, qos, **options)
        sent.wait_for_publish(TIMEOUT_S)
        assert sent.is_published()

    def take(self, count):
        return [self.messages.get(timeout=TIMEOUT_S) for _ in range(count)]

    def texts(self, count):
        return [(message.topic, message.payload.decode()) for message in self.take(count)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()


class Raw:
    def __init__(self, server, client_id=None, **fields):
        """Without `client_id`, nothing is sent."""
        self.socket = socket.create_connection(("127.0.0.1", server.ports["mqtt"]), timeout=TIMEOUT_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unread = b""
        if client_id is not None:
            self.accepted = self.ask(mqtt5.ConnectPacket(client_id, **fields))

    def send(self, *packets):
        self.socket.sendall(b"".join(packet if isinstance(packet, bytes) else packet.write() for packet in packets))

    def frame(self):
        """Empty once the server has closed the connection."""
        while (size := frame_bytes(self._unread, 0)) is None or size > len(self._unread):
            try:
                more = self.socket.recv(1 << 16)
            except ConnectionResetError:
                more = b""
            if not more:
                return b""
            self._unread += more
        frame, self._unread = self._unread[:size], self._unread[size:]
        return frame

    def receive(self):
        return mqtt5.read(memoryview(frame))[0] if (frame := self.frame()) else None

    def ask(self, *packets):
        self.send(*packets)
        return self.receive()

    def subscribe(self, pattern, qos=2, identifier=None, **options):
        wanted = mqtt5.TopicFilter(pattern, max_qos=QoS(qos), **options)
        return self.ask(mqtt5.SubscribePacket(1, [wanted], subscription_id=identifier)).reason_codes[0]

    def publish(self, name, payload, **fields):
        return self.ask(publish(name, payload, 1, **fields)).reason_code

    def leave(self, **fields):
        self.send(mqtt5.DisconnectPacket(**fields))
        while self.frame():
            pass
        self.close()

    def close(self):
        self.socket.close()

    __del__ = close


def publish(name, payload, qos, packet_id=1, **fields):
    return mqtt5.PublishPacket(name, payload, qos=QoS(qos), packet_id=packet_id if qos else None, **fields)
