"""The data folder that each release's server left when it was killed must open and finish."""

import shutil
from pathlib import Path

import mqtt5
import pytest

from rsqldb_engine.runtime.log.assignment import read_assignment
from rsqldb_storage.store import Store
from tests.compatibility import making, server_story, story
from tests.engine.cluster.conftest import workers_are_threads  # noqa: F401
from tests.server.protocols.mqtt.clients import Raw, publish
from tests.server.protocols.serving import wired
from tests.server.serving import until

ARCHIVES = sorted((Path(__file__).parent / "server_folders").glob("*.zip"))
assert ARCHIVES


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def parent(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path / "d")
    return tmp_path


@pytest.mark.parametrize("state", ["kept", "lost"])
def test_its_jobs_and_its_script_finish(parent, state):
    if state == "lost":
        shutil.rmtree(parent / "d" / "state")
    with wired(parent, config=server_story.CONFIG) as server:
        until(lambda: ("step_count",) in server.query("SELECT job FROM sys.jobs"))
        for post in server_story.REST:
            server.produce("posts", post, shard=post["id"] % 2)
        assert {query: sorted(server.query(query)) for query in server_story.SINKS} == server_story.SINKS
        assert server.query("SELECT shout('hi') AS loud") == [("HI!",)]
        assert server.java("queryById", jobId="bobs")["data"]["status"] == "RUNNING"


def test_its_mqtt_sessions_go_on(parent):
    with wired(parent, "mqtt", config=server_story.CONFIG) as server:
        watcher, reader, writer = (
            Raw(server, name, **server_story.MQTT_SESSION) for name in ("watcher", "reader", "writer")
        )
        assert watcher.receive().payload == b"gone"
        assert isinstance(reader.receive(), mqtt5.PubRelPacket)
        again = reader.receive()
        assert again == publish("chat", b"b", 2, again.packet_id, duplicate=True)
        writer.ask(publish("chat", b"b", 2, 2, duplicate=True))
        writer.ask(publish("chat", b"c", 2, 1))
        assert reader.receive().payload == b"c"
        writer.subscribe("lamp", 0)
        assert writer.receive() == publish("lamp", b"on", 0, retain=True)


def test_it_has_a_job_on_workers_and_pending_messages(parent):
    with Store(parent / "d", clock=lambda: story.DELAYED_UNTIL_MS, background=False) as store:
        assert store.verify() == []
        assert read_assignment(store, "on_workers").workers == 2
        (half,) = store.pending.transactions()
        store.pending.commit(half.transaction_id)
        assert store.read("mail", 0, 0).messages.values.to_list() == [b"delayed", b"half"]


def test_an_archive_that_exists_is_not_written_again(tmp_path):
    (archive := tmp_path / "0.1.0.zip").write_bytes(b"released")
    making.keep(archive, lambda parent: pytest.fail("the folder was made again"))
    assert archive.read_bytes() == b"released"
