"""Makes the kept folder that a server writes: it is driven only through HTTP, MQTT and the command line."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import mqtt5

from tests.compatibility import server_story, story
from tests.server import serving
from tests.server.protocols.mqtt.clients import Raw, publish
from tests.server.protocols.serving import WiredProcess

HERE = Path(__file__).parent
COMMAND = [sys.executable, "-m", "tests.compatibility.workers_on_threads"]


def write_folder(parent, command=COMMAND, python_path=HERE.parents[1]):
    """Gives the data folder. `command` stands for `rsqldb`, and may be that of another release."""
    environment = {"PYTHONPATH": str(python_path), "RAY_ADDRESS": "127.0.0.1:1"}
    with patch.object(serving, "COMMAND", command), patch.dict(os.environ, environment):
        with WiredProcess(parent, "mqtt", config=server_story.CONFIG) as server:
            start_jobs(server)
            server.process.terminate()  # Every job takes a checkpoint.
            server.process.wait()
        with WiredProcess(parent, "mqtt", config=server_story.CONFIG) as server:
            feed_jobs(server, server_story.LOGGED)
            leave_pending_messages(server, command)
            clients = leave_mqtt_exchanges(server)
            kill_within_a_script(server)
            for client in clients:
                client.close()
    return parent / "d"


def start_jobs(server):
    server.submit((HERE / "server_jobs.sql").read_text())
    assert server.java("submit", server_story.JAVA_JOB, jobId="bobs")["success"]
    feed_jobs(server, server_story.CHECKPOINTED)


def feed_jobs(server, posts):
    for post in posts:
        server.produce("posts", post, shard=post["id"] % 2)
    for sink in ("shouts", "tagged", "words", "towns", "latest", "on_workers", "bobs_output"):
        server.query(f"SELECT * FROM {sink}")  # A query waits for the jobs that feed it.


def leave_pending_messages(server, command):
    for line, options in [("delayed", ["--deliver-at", str(story.DELAYED_UNTIL_MS)]), ("half", ["--transaction"])]:
        subprocess.run([*command, "produce", "mail", "--url", server.url, *options], input=line, text=True, check=True)


def leave_mqtt_exchanges(server):
    """A will, a retained message, and QoS 2 exchanges that are half done in both directions."""
    doomed = Raw(server, "doomed", will=mqtt5.Will("wills/doomed", payload=b"gone", qos=mqtt5.QoS(1)))
    watcher, reader, writer = (
        Raw(server, name, **server_story.MQTT_SESSION) for name in ("watcher", "reader", "writer")
    )
    watcher.subscribe("wills/#", 1)
    reader.subscribe("chat")
    writer.publish("lamp", b"on", retain=True)
    writer.ask(publish("chat", b"a", 2, 1))
    writer.ask(publish("chat", b"b", 2, 2))
    writer.ask(mqtt5.PubRelPacket(1))
    first, _ = reader.receive(), reader.receive()
    reader.ask(mqtt5.PubRecPacket(first.packet_id))
    return doomed, watcher, reader, writer


def kill_within_a_script(server):
    server.produce("padding", *[{"n": 1}] * 4000)
    with server.http.stream(
        "POST", "/api/v1/streams", content=server_story.UNFINISHED_SCRIPT, params={"var": "first=1"}
    ):
        serving.until(lambda: "steps" in [topic["topic"] for topic in server.get("/topics") if topic["messages"]])
        assert server.query("SELECT n FROM steps") == [(1,)]
        server.kill()
